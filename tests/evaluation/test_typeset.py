import shutil
import subprocess
from html import escape

import pytest
from markdown_it import MarkdownIt

from wearout.evaluation.papers.typeset import latex, markdown, write_tables
from wearout.evaluation.results import ResultsTable

AWKWARD = ("[a](b) *c* _d_ `e`", r"<b>&amp; | \| ~~f~~", r"\input{x} 5% $ # ^ --", "two\nlines")
TABLE = ResultsTable(
    "50% <of> a_b", ("Name", "x|y"), tuple((t, "1 ± 2") for t in AWKWARD), "* & more", ((0, 1),), ((1, 1),)
)


def test_markdown_renders_every_cell_as_the_text_that_it_was():
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown(TABLE))
    for text in (*AWKWARD, "x|y", TABLE.title, TABLE.note):
        assert f">{escape(text.replace(chr(10), ' '))}</" in html
    assert html.count("<td") == 8 and "<strong>1 ± 2</strong>" in html and "<em>1 ± 2</em>" in html


def test_latex_holds_no_command_of_the_users():
    lines = latex(TABLE).splitlines()
    assert r"{[}a](b) {*}c{*} \_d\_ \textasciigrave{}e\textasciigrave{} & \textbf{1 $\pm$ 2} \\" in lines
    assert r"\textbackslash{}input\{x\} 5\% \$ \# \textasciicircum{} -{}- & 1 $\pm$ 2 \\" in lines
    assert r"\caption{50\% \textless{}of\textgreater{} a\_b. {*} \& more}" in lines


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(tmp_path):
    write_tables([TABLE, TABLE], tmp_path)
    paper = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()
