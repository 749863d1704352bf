"""Results as one HTML page that needs no network."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path

import jinja2

from wearout.diagnosis.experiment import Experiment
from wearout.diagnosis.results import Findings, plain
from wearout.evaluation.results import Comparison
from wearout.report import comparison as compared
from wearout.report import experiment as tested
from wearout.report import fatigue, summary
from wearout.report.blocks import Block, Chart, Section
from wearout.report.wording import counted

DIAGNOSIS_SECTIONS: tuple[Callable[[Findings], Iterable[Section]], ...] = (
    fatigue.caps,
    fatigue.adjusted,
    fatigue.metrics,
    fatigue.raw,
)
COMPARISON_SECTIONS: tuple[Callable[[Comparison], Iterable[Section]], ...] = (compared.rankers,)

_ASSETS = Path(__file__).parent / "assets"


def render(
    diagnosis: Findings | None = None,
    comparison: Comparison | None = None,
    simulated: bool = False,
    *,
    extra: Sequence[Section] = (),
) -> str:
    """The report on a diagnosis, a comparison or both. `extra` sections follow the comparison's."""
    first: list[Block | None] = []
    sections: list[Section] = []
    about = ""
    if diagnosis:
        first += [*summary.summary(diagnosis), summary.cap_card(diagnosis)]
        log = diagnosis.log
        simulated = simulated or log.simulated
        counts = ((log.rows, "row"), (log.users, "user"), (log.items, "item"), (log.clicks, "click"))
        about = ", ".join(counted(*each) for each in counts)
        about += f"; {log.start[:10]} to {log.end[:10]}" if log.start and log.end else ""
    if comparison:
        first.append(compared.ranker_card(comparison) if diagnosis else compared.headline(comparison))
        sections += [section for build in COMPARISON_SECTIONS for section in build(comparison)]
    sections += extra
    if diagnosis:
        sections += [section for build in DIAGNOSIS_SECTIONS for section in build(diagnosis)]
    opening = Section("", [block for block in first if block])
    return page(
        "Fatigue report" if diagnosis else "Ranker comparison", about, [opening, *sections], simulated
    )


def render_experiment(experiment: Experiment) -> str:
    users = sum(arm.users for arm in experiment.arms.values())
    about = f"{counted(users, 'user')} in {len(experiment.arms)} arms"
    return page("A/B test", about, [Section("", list(tested.results(experiment)))], experiment.simulated)


def page(title: str, about: str, sections: Sequence[Section], simulated: bool = False) -> str:
    """Any sections as a page."""
    charts = [block for section in sections for block in section.blocks if isinstance(block, Chart)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"kind": lambda block: type(block).__name__, "plain": plain}
    assets = {name: (_ASSETS / f"page.{name}").read_text(encoding="utf-8") for name in ("css", "js")}
    return environment.get_template("page.html").render(
        title=title,
        about=about,
        sections=sections,
        simulated=simulated,
        plotly=_plotly() if charts else "",
        **assets,
    )


def in_notebook(html: str) -> str:
    """A page in a frame of its own, so that its styles and the notebook's stay apart."""
    style = "width:100%;height:820px;border:0"
    return f'<iframe title="Report" sandbox="allow-scripts" style="{style}" srcdoc="{escape(html)}"></iframe>'


def _plotly() -> str:
    """Plotly's script, read without the time it takes to import the package."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
