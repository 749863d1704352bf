"""Tables as Markdown and LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from wearout.evaluation.results import ResultsTable

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # After a line break, these would start its arguments.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


def write_tables(tables: Sequence[ResultsTable], folder: Path) -> None:
    """Write `tables.md` and `tables.tex`."""
    preamble = "% Needs \\usepackage{booktabs,graphicx}.\n\n"
    (folder / "tables.md").write_text("\n".join(map(markdown, tables)), encoding="utf-8")
    (folder / "tables.tex").write_text(preamble + "\n".join(map(latex, tables)), encoding="utf-8")


def markdown(table: ResultsTable) -> str:
    """In GitHub's dialect, which has italics in place of underlining."""
    header, *rows = _cells(table, _markdown_text, "**{}**", "_{}_")
    rule = [":--", *["--:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    note = ["", _markdown_text(table.note)] if table.note else []
    return "\n".join([f"## {_markdown_text(table.title)}", "", *lines, *note, ""])


def latex(table: ResultsTable) -> str:
    """A float that shrinks to the page if it is wider."""
    cells = _cells(table, _latex_text, r"\textbf{{{}}}", r"\underline{{{}}}")
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{_latex_text(table.title)}. {_latex_text(table.note)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
            "",
        ]
    )


def _cells(table: ResultsTable, escape: Callable[[str], str], bold: str, underlined: str) -> list[list[str]]:
    """The header, then the rows."""
    rows = [[escape(cell) for cell in row] for row in table.rows]
    for style, places in ((bold, table.bold), (underlined, table.underlined)):
        for row, column in places:
            rows[row][column] = style.format(rows[row][column])
    return [[escape(cell) for cell in table.header], *rows]


def one_line(text: str) -> str:
    """With a space for each line break and control character."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text))


def _latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", one_line(text).translate(_LATEX))
