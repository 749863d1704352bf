"""What a page embeds for a chart: the data that `chart.js` draws, the range of its axis, and its CSV."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import polars as pl

from wearout.io.formulas import escape_formulas
from wearout.report.blocks import Chart, Series

_MARGIN = 0.06
"""The room beyond the outermost value, as a share of the axis."""


def drawing(chart: Chart) -> dict[str, Any]:
    """The chart as JSON data."""
    views = [
        {
            "name": name,
            "caption": chart.captions.get(name, chart.sentence),
            "range": value_range(chart, series),
            "series": [vars(each) | {"marks": list(map(vars, each.marks))} for each in series],
        }
        for name, series in chart.views.items()
    ]
    names = ("title", "x", "x_title", "y_title", "unit", "kind", "reference", "raw")
    return {name: getattr(chart, name) for name in names} | {"views": views, "csv": csv_text(chart)}


def value_range(chart: Chart, view: Sequence[Series]) -> tuple[float, float]:
    """The ends of the value axis. It holds every mark, every interval that is drawn, and the reference."""
    marks = [mark for series in view for mark in series.marks]
    values = [mark.y for mark in marks]
    values += [end for mark in marks if not mark.faint for end in (mark.low, mark.high) if end is not None]
    if chart.reference is not None:
        values.append(chart.reference)
    if chart.kind == "bars" or (chart.kind == "lines" and chart.from_zero):
        values.append(0)
    low, high = min(values, default=0), max(values, default=0)
    margin = _MARGIN * ((high - low) or abs(high) or 1)
    return low - (margin if low else margin / 3), high + margin


def height(chart: Chart) -> int:
    """The plot's height in pixels. It is fixed before drawing, so that the page does not jump."""
    if chart.kind == "lines":
        return 240
    label_lines = 1 + max(map(len, chart.x), default=0) // 22  # As on a phone.
    row = max(10 + 14 * label_lines, 12 * max(map(len, chart.views.values())))
    return max(70 + row * len(chart.x), 150)


def csv_text(chart: Chart) -> str:
    """A row for each mark of each view. No text in it is a formula to a spreadsheet."""
    marks = [
        (view, series.name, _csv_label(chart, mark.x), mark)
        for view, all_series in chart.views.items()
        for series in all_series
        for mark in series.marks
    ]
    texts = list({text for *names, mark in marks for text in (*names, mark.detail)})
    safe = dict(zip(texts, escape_formulas(pl.Series(texts, dtype=pl.String)), strict=True))
    value = "raw_value" if chart.raw else "value"
    rows = [["view", "series", "label", value, "low", "high", "detail", "too_little_data"]]
    for *names, mark in marks:
        numbers = ("" if each is None else f"{each:.6g}" for each in (mark.y, mark.low, mark.high))
        rows.append([*(safe[name] for name in names), *numbers, safe[mark.detail], str(mark.faint).lower()])
    text = io.StringIO()
    csv.writer(text).writerows(row if len(chart.views) > 1 else row[1:] for row in rows)
    return text.getvalue()


def _csv_label(chart: Chart, label: str) -> str:
    """The labels of a line chart are bins such as "6-7", which a spreadsheet would read as a date."""
    return re.sub(r"(?<=\d)-(?=\d)", " to ", label) if chart.kind == "lines" else label
