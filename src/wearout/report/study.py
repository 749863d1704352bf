"""The report page for one of the FRec paper's studies."""

import math

from wearout.evaluation.papers.figures import StudyFigure, StudyResults
from wearout.report.blocks import Block, Chart, Headline, Mark, Section, Sentence, Series
from wearout.report.comparison import table_block, tested_on
from wearout.report.page import page


def render_study(findings: StudyResults, simulated: bool = False) -> str:
    blocks: tuple[Block, ...] = (
        Headline(findings.title, findings.conclusion),
        *(Sentence(note, "note") for note in findings.notes),
        *filter(None, map(_chart, findings.figures)),
        *map(table_block, findings.tables),
    )
    return page("Study", tested_on(findings.comparison.split), [Section("", blocks)], simulated)


def _chart(figure: StudyFigure) -> Chart | None:
    some_are_sure = any(point.low is not None for points in figure.series.values() for point in points)
    series = [
        Series(
            name,
            [
                Mark(x, p.value, p.low, p.high, faint=some_are_sure and p.low is None)
                for x, p in zip(figure.x, points, strict=True)
                if not math.isnan(p.value)
            ],
        )
        for name, points in figure.series.items()
    ]
    if not any(each.marks for each in series):
        return None
    return Chart(
        figure.title,
        figure.note,
        figure.x,
        {"": series},
        figure.x_title,
        figure.y_title,
        "number",
        figure.kind,
        from_zero=False,
    )
