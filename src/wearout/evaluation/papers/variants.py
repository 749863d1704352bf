"""One ranker under several settings: the FRec paper's ablations (Figure 5) and sweeps (Figure 9)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wearout.data.log import Log
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.figures import StudyFigure, StudyResults
from wearout.evaluation.results import ComparisonResults, ResultsTable, metric_title
from wearout.evaluation.summary import STAR, estimate, interval_note, percent, split_note, with_margin
from wearout.metrics.intervals import Estimate
from wearout.rankers.registry import AUTO
from wearout.training.search_space import listed
from wearout.training.specs import ModelSpec, ranker_specs

ABLATIONS: dict[str, dict[str, Any]] = {
    "w/o Fusion": {"fusion": False},
    "w/o FRU": {"fatigue_gates": False},
    "w/o Cross": {"cross": False},
    "w/o CL": {"alpha": 0},
}
_LEGEND = (
    "w/o Fusion takes the mean of the interests, w/o FRU a plain GRU, w/o Cross dense layers for cross "
    "layers, and w/o CL has no contrastive loss."
)

PAPER_SWEEPS = {"kernel_width": (1, 3, 5, 7, 9), "window": (10, 20, 30, 40, 50, 60)}


def ablated(log: Log, values: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """FRec, and FRec without each of its parts."""
    whole = _variant("frec", log, values, {})
    specs = {label: _variant("frec", log, values, change) for label, change in ABLATIONS.items()}
    for label, spec in specs.items():
        if spec == whole:
            raise InputError(f"The study sets {', '.join(ABLATIONS[label])} itself: leave that setting out.")
    return {"frec": whole, **specs}


def ablations(comparison: Comparison) -> StudyResults:
    """The study's results, from a comparison to which the `ablated` models were added."""
    found = comparison.results("frec", baseline="frec")
    labels, metric = list(found.models), found.headline
    figures = tuple(
        StudyFigure(
            f"{metric_title(name)} without each part",
            "",
            metric_title(name),
            tuple(labels),
            {"frec": tuple(_point(found, label, name) for label in labels)},
            "dots",
            interval_note(found),
        )
        for name in _charted(found)
    )
    changes: dict[str, list[str]] = {"lowers": [], "raises": []}
    for label, model in found.models.items():
        if (gain := model.gains.get("frec", {}).get(metric)) and gain.is_clear and gain.relative:
            part = f"{label.removeprefix('w/o ')} ({gain.relative:+.1%})"
            changes["lowers" if gain.relative < 0 else "raises"].append(part)
    title = metric_title(metric)
    sentences = [
        f"Taking out {' or '.join(parts)} clearly {how} {title}." for how, parts in changes.items() if parts
    ]
    conclusion = " ".join(sentences) or f"Taking out any one part makes no clear difference to {title}."
    if "frec" not in found.models:
        conclusion = "The whole model failed, so there is nothing to compare the rest with."
    table = _table("Each part taken out", found, labels, found.baseline)
    return StudyResults("FRec's ablations", conclusion, figures, (table,), found, (_LEGEND, *found.notes))


class Sweep:
    """Each of some settings over its values, while the others keep theirs."""

    def __init__(self, model: str, log: Log, values: Mapping[str, Any], vary: Mapping[str, Any]):
        if model == AUTO:
            raise InputError(
                "'auto' has no settings of its own to sweep. Name a ranker, such as far or frec."
            )
        if not vary and model != "frec":
            raise InputError(f"Name a setting of '{model}' to sweep, as in --vary KEY=A,B,C.")
        self.model = model
        self.specs: dict[str, ModelSpec] = {}
        self._points: dict[str, dict[str, str]] = {}
        """By setting, then by the text of its value: the label in `specs`."""
        for key, given in (vary or PAPER_SWEEPS).items():
            setting = key.removeprefix(f"{model}.")
            points = self._points[setting] = {}
            for value in listed(given):
                spec = _variant(model, log, values, {setting: value})
                text = _text(spec.settings.model_dump(mode="json")[setting])
                points[text] = f"{setting}={text}"
                self.specs[points[text]] = spec
            if len(points) < 2:
                raise InputError(f"A sweep needs two values or more, as in --vary {key}=A,B; not '{given}'.")

    def results(self, comparison: Comparison) -> StudyResults:
        """The study's results, from a comparison to which `specs` were added."""
        found = comparison.results(rivals=[next(iter(points.values())) for points in self._points.values()])
        metric, figures, tables, sentences = found.headline, [], [], []
        for setting, points in self._points.items():
            figures += [
                StudyFigure(
                    f"{metric_title(name)} by {setting}",
                    setting,
                    metric_title(name),
                    tuple(points),
                    {self.model: tuple(_point(found, label, name) for label in points.values())},
                    "lines",
                    interval_note(found),
                )
                for name in _charted(found)
            ]
            labels = list(points.values())
            tables.append(_table(f"'{self.model}' by {setting}", found, labels, labels[0]))
            values = {label: _point(found, label, metric).value for label in labels}
            known = {label: value for label, value in values.items() if not math.isnan(value)}
            if known:
                low, high = min(known, key=known.__getitem__), max(known, key=known.__getitem__)
                sentences.append(
                    f"{metric_title(metric)} runs from {known[low]:.3f} at {low} "
                    f"to {known[high]:.3f} at {high}."
                    if known[low] < known[high]
                    else f"{metric_title(metric)} is {known[low]:.3f} for every {setting}."
                )
        conclusion = " ".join(sentences) or "There are too few test clicks to measure anything."
        note = (
            "These are test rows, so do not choose a setting from them: 'wearout tune' uses validation rows."
        )
        title = f"How '{self.model}' depends on its settings"
        return StudyResults(title, conclusion, tuple(figures), tuple(tables), found, (note, *found.notes))


def _variant(model: str, log: Log, values: Mapping[str, Any], change: Mapping[str, Any]) -> ModelSpec:
    changed = {f"{model}.{setting}": value for setting, value in change.items()}
    return ranker_specs([model], log, {**values, **changed})[model]


def _text(value: Any) -> str:
    """A setting's value, written as `--set` takes it."""
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).lower()


def _charted(found: ComparisonResults) -> list[str]:
    """The metric that conclusions rest on, then others of the paper's where the log has them."""
    known = found.models[found.baseline].metrics
    return [name for name in dict.fromkeys((found.headline, "ndcg@2", "auc", "gauc")) if name in known]


def _point(found: ComparisonResults, label: str, metric: str) -> Estimate:
    return estimate(found.models[label], metric) if label in found.models else Estimate(math.nan)


def _table(title: str, found: ComparisonResults, labels: Sequence[str], reference: str) -> ResultsTable:
    metrics, rows = _charted(found), []
    for label in labels:
        if model := found.models.get(label):
            gain = model.gains.get(reference, {}).get(found.headline)
            rows.append((label, *(with_margin(estimate(model, metric)) for metric in metrics), percent(gain)))
        else:
            rows.append((label, *["failed"] * len(metrics), ""))
    header = ("Variant", *map(metric_title, metrics), f"{metric_title(found.headline)} over {reference}")
    return ResultsTable(title, header, tuple(rows), f"{interval_note(found)} {STAR} {split_note(found)}")
