"""What a page is made of. All text is plain text: the page escapes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    text: str
    style: Literal["plain", "note", "warning"] = "plain"


@dataclass(frozen=True)
class Stat:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Stats:
    """A few large numbers, in half the page's width."""

    stats: Sequence[Stat]


@dataclass(frozen=True)
class Card:
    """Something to do or decide."""

    label: str
    title: str
    text: str


@dataclass(frozen=True)
class Terms:
    """Names, each with its meaning."""

    title: str
    meanings: Mapping[str, str]


@dataclass(frozen=True)
class TableBlock:
    """After the first column, the bracket that ends a cell is set in small type."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    marked: int | None = None
    """The row that stands out."""
    narrow: bool = False
    """Half the page's width will do."""
    bold: Sequence[tuple[int, int]] = ()
    """The (row, column) of cells to stress; so is `underlined`."""
    underlined: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Mark:
    """One point or bar."""

    x: str
    y: float
    low: float | None = None
    high: float | None = None
    detail: str = ""
    """Shown on hovering: the sample size."""
    faint: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    marks: Sequence[Mark]
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    sentence: str
    """What it shows."""
    x: Sequence[str]
    """The labels, in order. Bars and dots run down the page."""
    views: Mapping[str, Sequence[Series]]
    """Several are switched between by name."""
    x_title: str = ""
    y_title: str = ""
    unit: Literal["share", "number"] = "share"
    kind: Literal["lines", "bars", "dots"] = "lines"
    reference: float | None = None
    """A level to draw a rule at."""
    source: str = ""
    note: str = ""
    from_zero: bool = True
    """Whether the value axis of lines starts at 0, or fits the data."""


Block = Headline | Sentence | Stats | Card | Terms | TableBlock | Chart


@dataclass(frozen=True)
class Section:
    title: str
    """Empty for the first screen."""
    blocks: Sequence[Block]
