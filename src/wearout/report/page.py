"""Renders results as one HTML page that works offline."""

import re
from collections.abc import Sequence
from functools import cache
from html import escape
from pathlib import Path

import jinja2

from wearout.diagnosis.results import DiagnosisResults, Overview
from wearout.evaluation.results import ComparisonResults
from wearout.experiments.experiment import Experiment
from wearout.report import chart_data
from wearout.report import comparison as compared
from wearout.report import experiment as tested
from wearout.report.blocks import Chart, Section
from wearout.report.questions import actions, appendix, cost, first_screen, where, whether
from wearout.report.questions.answers import Answers
from wearout.report.questions.decision import Decision
from wearout.report.wording import counted

_ASSETS = Path(__file__).parent / "assets"


def render(
    diagnosis: DiagnosisResults | None = None,
    comparison: ComparisonResults | None = None,
    simulated: bool = False,
) -> str:
    """The report on a diagnosis, a comparison or both. A diagnosis knows whether its log is simulated."""
    if diagnosis is None:
        assert comparison is not None
        blocks = [
            compared.headline(comparison),
            *compared.gain_charts(comparison),
            *compared.details(comparison),
        ]
        return page("Ranker comparison", "", [Section("", blocks)], simulated)
    sections = report_sections(diagnosis, comparison)
    return page("Fatigue report", _about(diagnosis.log), sections, simulated or diagnosis.log.simulated)


def report_sections(
    diagnosis: DiagnosisResults, comparison: ComparisonResults | None = None
) -> list[Section]:
    """The first screen, the four questions and the appendices."""
    answers = Answers.of(diagnosis)
    decision = Decision(answers, comparison)
    return [
        Section("", list(first_screen.blocks(answers, decision))),
        whether.section(answers),
        where.section(answers),
        cost.section(answers),
        actions.section(decision),
        *appendix.sections(answers, comparison),
    ]


def _about(log: Overview) -> str:
    rows = [(log.rows, "row")] * log.has_non_clicks
    counts = (
        counted(*each) for each in (*rows, (log.users, "user"), (log.items, "item"), (log.clicks, "click"))
    )
    days = " to ".join(dict.fromkeys(end[:10] for end in (log.start, log.end) if end))
    return ", ".join(counts) + (f"; {days}" if days else "")


def render_experiment(experiment: Experiment) -> str:
    users = sum(arm.users for arm in experiment.arms.values())
    about = f"{counted(users, 'user')} in {len(experiment.arms)} arms"
    return page("A/B test", about, [Section("", list(tested.results(experiment)))], experiment.simulated)


def page(title: str, about: str, sections: Sequence[Section], simulated: bool = False) -> str:
    """Render sections as a page."""
    charts = [block for section in sections for block in section.blocks if isinstance(block, Chart)]
    return _template().render(
        title=title,
        about=about,
        sections=sections,
        simulated=simulated,
        greyed=any(
            m.faint for chart in charts for view in chart.views.values() for s in view for m in s.marks
        ),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "anchor": _anchor,
        "parts": _parts,
        "drawing": chart_data.drawing,
        "height": chart_data.height,
    }
    assets = {name: (_ASSETS / name).read_text("utf-8") for name in ("page.css", "chart.js", "page.js")}
    return environment.get_template("page.html", globals={"assets": assets})


def in_notebook(html: str) -> str:
    """A page in a frame of its own, so that its styles and the notebook's stay apart."""
    style = "width:100%;height:820px;border:0"
    sandbox = "allow-scripts allow-downloads"
    return f'<iframe title="Report" sandbox="{sandbox}" style="{style}" srcdoc="{escape(html)}"></iframe>'


def _anchor(title: str) -> str:
    """A title as the fragment of an address, or as a file's name."""
    return "-".join(re.findall(r"[a-z0-9]+", title.lower())) or "summary"


def _parts(cell: str) -> tuple[str, ...]:
    """Split a table's cell into its value, its significance star and its closing parenthesis."""
    found = re.fullmatch(r"(.*?)(\*?)(?: (\([^()]*\)))?", cell, re.DOTALL)
    assert found
    return found.groups("")
