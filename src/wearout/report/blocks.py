"""The building blocks of a report page. They hold plain text, which the template escapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["plain", "good", "bad", "unsure"]


@dataclass(frozen=True)
class Headline:
    """The answer, in large type."""

    title: str
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Sentence:
    """A paragraph of its own."""

    text: str
    style: Literal["plain", "note", "warning"] = "plain"


@dataclass(frozen=True)
class Stat:
    """A key number in large type, with a label above it and a detail below."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Stats:
    """A few large numbers, in half the page's width."""

    stats: Sequence[Stat]


@dataclass(frozen=True)
class Card:
    """A recommendation, in a panel of its own."""

    label: str
    title: str
    text: str = ""
    points: Mapping[str, str] = field(default_factory=dict)
    """Sentences by their labels. A card that has any takes the page's whole width, and not half."""
    command: str = ""
    """A shell command to copy."""


@dataclass(frozen=True)
class Bullets:
    """A list of sentences, in a panel."""

    title: str
    sentences: Sequence[str]


@dataclass(frozen=True)
class Snippet:
    """A command or a file's text, with a button that copies it."""

    title: str
    text: str
    note: str = ""


@dataclass(frozen=True)
class Terms:
    """A list of terms, each with its definition."""

    title: str
    meanings: Mapping[str, str]


@dataclass(frozen=True)
class TableBlock:
    """A table. Outside the first column, a closing parenthesis such as an interval is set in small type."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    marked: int | None = None
    """The index of a row to highlight."""
    narrow: bool = False
    """Whether the table takes half the page's width."""
    bold: Sequence[tuple[int, int]] = ()
    """`bold` and `underlined` list cells as (row, column)."""
    underlined: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Mark:
    """One point or bar."""

    x: str
    y: float
    low: float | None = None
    high: float | None = None
    detail: str = ""
    """Text shown on hovering, usually the sample size."""
    faint: bool = False
    """Whether the mark rests on little data. It is then grey, and its interval shows only on hovering."""


@dataclass(frozen=True)
class Series:
    """One line of a chart, or one set of bars or dots."""

    name: str
    marks: Sequence[Mark]
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart, which `chart.js` draws from these fields."""

    title: str
    sentence: str
    """The caption: one sentence on what the chart shows."""
    x: Sequence[str]
    """The labels of the x axis, in order. For bars and dots that axis is vertical."""
    views: Mapping[str, Sequence[Series]]
    """Alternative sets of series. If there are several, the reader picks one by name."""
    x_title: str = ""
    y_title: str = ""
    unit: Literal["share", "number"] = "share"
    kind: Literal["lines", "bars", "dots"] = "lines"
    reference: float | None = None
    """The value at which to draw a reference line."""
    source: str = ""
    """The figure of a paper that the chart reproduces."""
    note: str = ""
    from_zero: bool = True
    """Whether the value axis of lines starts at 0, or fits the data."""
    captions: Mapping[str, str] = field(default_factory=dict)
    """The captions of the views that `sentence` does not describe."""
    raw: bool = False
    """Whether the rates are unadjusted. The chart, its image and its CSV then say so."""


Block = Headline | Sentence | Stats | Card | Bullets | Snippet | Terms | TableBlock | Chart


@dataclass(frozen=True)
class Section:
    """A part of the page, with an entry in its menu."""

    title: str
    """Empty for the first screen."""
    blocks: Sequence[Block]
    folded: bool = False
    """Whether it is closed until the reader opens it, as an appendix is."""
