"""What a study found: the contents of `study.json`."""

from dataclasses import dataclass
from typing import Literal

from wearout.evaluation.results import ComparisonResults, ResultsTable, results_json
from wearout.metrics.intervals import Estimate


@dataclass(frozen=True)
class StudyFigure:
    """Some series of values over the same labelled points."""

    title: str
    x_title: str
    y_title: str
    x: tuple[str, ...]
    series: dict[str, tuple[Estimate, ...]]
    kind: Literal["dots", "lines"]
    """`lines` joins points that have an order."""
    note: str = ""


@dataclass(frozen=True)
class StudyResults:
    title: str
    conclusion: str
    """The result in plain words."""
    figures: tuple[StudyFigure, ...]
    tables: tuple[ResultsTable, ...]
    comparison: ComparisonResults
    """Every model and variant that the study fitted, as in `results.json`."""
    notes: tuple[str, ...] = ()

    def to_json(self) -> str:
        return results_json(self)
