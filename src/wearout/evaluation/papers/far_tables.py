"""Tables 2, 3 and 4 of the FAR paper, for any log."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wearout.data.log import DAY, Log
from wearout.data.splits import split_log
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults, ResultsTable, metric_title
from wearout.evaluation.summary import STAR, number, percent
from wearout.metrics.groups import GROUP_NAMES
from wearout.metrics.ranking import has_slates
from wearout.training.specs import ranker_specs

_MAIN = ("ctr", "ctr-context", "far")


def far_tables(
    log: Log, values: Mapping[str, Any], protocol: Protocol, seed: int, checkpoints: Path | None = None
) -> tuple[Comparison, ComparisonResults]:
    """Run the paper's rankers on both of its splits. Returns the second split's comparison."""
    main = ranker_specs(_MAIN, log, values)
    specs = {name: main[name] for name in _MAIN[:2]}
    notes = []
    for group in ("category", "position", "item", "temporal"):
        if group in ("category", "position") and group not in log.columns:
            notes.append(f"The log has no '{group}' column, so Table 4 has no ctr+{group} row.")
        else:
            own = {key: value for key, value in values.items() if key.rpartition(".")[0] in ("", "far")}
            specs[f"ctr+{group}"] = ranker_specs(["far"], log, own | {"far.groups": ("ctr", group)})["far"]
    specs["far"] = main["far"]

    splits, metrics = ["leave-one-out", "last-week"], ("mrr", "map")
    if not has_slates(log):
        splits[0], metrics = "per-user", ("item_auc", "auc")
        notes.append(
            "Slates hold one item, so item AUC, AUC and 'per-user' stand in for MRR, MAP and 'leave-one-out'."
        )
    if np.ptp(log.time[log.shown]) < 14 * DAY:
        splits[1] = "time"
        notes.append("The log is shorter than two weeks, so the 'time' split stands in for 'last-week'.")

    for split in splits:  # So that a log which is too short for the second is refused before any fit.
        try:
            split_log(log, split)
        except InputError:
            raise InputError(
                f"The log is too small for the paper's '{split}' split. Use more of it, or no --paper."
            ) from None
    found: dict[str, ComparisonResults] = {}
    failures: dict[str, str] = {}
    for split in splits:
        comparison = Comparison(log, replace(protocol, split=split, fractions=()), seed, checkpoints)
        comparison.add(specs)
        found[split] = comparison.results()
        failures |= comparison.failures
        notes += [f"Split '{split}': {failure}" for failure in found[split].notes]
    caveats = [f"{split}: {result.split.caveat}" for split, result in found.items() if result.split.caveat]
    note = " ".join([STAR, *caveats])
    tables = [_by_user_group(place, metric, found, note) for place, metric in enumerate(metrics, 2)]
    tables.append(_by_feature_group(metrics, found, note))
    last = found[splits[-1]]
    return comparison, replace(last, tables=(*tables, *last.tables), notes=tuple(notes), failures=failures)


def _by_user_group(
    place: int, metric: str, found: Mapping[str, ComparisonResults], note: str
) -> ResultsTable:
    rows = []
    for split, result in found.items():
        for group in (*GROUP_NAMES, "all"):
            cards = {name: model.groups.get(group, model) for name, model in result.models.items()}
            values = (number(cards[name].metrics[metric]) if name in cards else "failed" for name in _MAIN)
            gains = cards["far"].gains if "far" in cards else {}
            rows.append((split, group, *values, *(percent(gains.get(n, {}).get(metric)) for n in _MAIN[:2])))
    header = ("Split", "Users", *_MAIN, *(f"far over {name}" for name in _MAIN[:2]))
    return ResultsTable(
        f"FAR's Table {place}: {metric_title(metric)} by user group", header, tuple(rows), note
    )


def _by_feature_group(
    metrics: tuple[str, str], found: Mapping[str, ComparisonResults], note: str
) -> ResultsTable:
    rows = []
    for split, result in found.items():
        for label, model in result.models.items():
            cells = [(number(model.metrics[m]), percent(model.gains.get("ctr", {}).get(m))) for m in metrics]
            rows.append((split, label, *cells[0], *cells[1]))
    header = ("Split", "Model", *(title for m in metrics for title in (metric_title(m), "Over ctr")))
    return ResultsTable("FAR's Table 4: each feature group added to CTR", header, tuple(rows), note)
