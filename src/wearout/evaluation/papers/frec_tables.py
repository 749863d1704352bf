"""Tables 3 and 5 of the FRec paper, for any comparison."""

from wearout.evaluation.results import ComparisonResults, Gain, ResultsTable, metric_title
from wearout.evaluation.summary import estimate, interval_note, p_value, split_note, with_margin

NETWORKS = (
    *("din", "dien", "gru4rec", "sasrec", "adamct", "caser", "sli-rec", "clsr"),
    *("sum", "comirec-dr", "comirec-sa", "mgnm", "dfn", "frec"),
)
"""The networks that the paper compares, in its order."""

_LEVEL = 0.001


def _metrics(found: ComparisonResults) -> list[str]:
    """The paper's metrics that the log allows, without any cutoff that every model is sure to reach.

    Where slates hold one item, item AUC comes first, because AUC and GAUC also reward knowing the user.
    """
    models = list(found.models.values())
    names = [name for name in models[0].metrics if name.startswith("hr@")]
    cutoffs = [name[2:] for name in names if any((m.metrics[name] or 0) < 1 - 1e-9 for m in models)]
    wanted = ["auc", "gauc", *(kind + cutoff for kind in ("hr", "ndcg") for cutoff in cutoffs), "mrr"]
    if found.headline == "item_auc":
        wanted.insert(0, found.headline)
    return [name for name in wanted if name in models[0].metrics]


def accuracy_table(found: ComparisonResults) -> ResultsTable:
    """Each model's means, and the tests of the challenger against the best baseline."""
    metrics, labels, challenger = _metrics(found), list(found.models), found.challenger
    rows = [
        [label, *(with_margin(estimate(model, m)) for m in metrics)] for label, model in found.models.items()
    ]
    rows += [[label, *["failed"] * len(metrics)] for label in found.failures]
    note, bold, underlined = [interval_note(found)], [], []
    if challenger is not None and found.best_baselines:
        rivals = [found.best_baselines.get(metric) for metric in metrics]
        gains = [
            found.models[challenger].gains[rival][metric] if rival else None
            for rival, metric in zip(rivals, metrics, strict=True)
        ]
        rows += _test_rows(challenger, rivals, gains, len(found.split.seeds) > 1)
        own = labels.index(challenger)
        others = [name for name in labels if name not in (challenger, "logged")]
        for column, (metric, gain) in enumerate(zip(metrics, gains, strict=True), 1):
            if gain is None:
                continue
            best = sorted(others, key=lambda label: -(found.models[label].metrics[metric] or 0))
            underlined += [(labels.index(label), column) for label in best[: min(2, len(best) - 1)]]
            if _wins(gain):
                rows[own][column] += "*"
                bold.append((own, column))
        note.append(
            f"* marks where {challenger} beats the best baseline with p < {_LEVEL} in every t-test shown: "
            "paired over users" + (", and Welch's over seeds." if len(found.split.seeds) > 1 else ".")
        )
    return ResultsTable(
        "FRec's Table 3: accuracy on the test rows",
        ("Model", *map(metric_title, metrics)),
        tuple(map(tuple, rows)),
        " ".join([*note, split_note(found)]),
        tuple(bold),
        tuple(underlined),
    )


def cost_table(found: ComparisonResults) -> ResultsTable:
    """What each model took to train."""

    def cell(value: float | None, digits: int) -> str:
        return "n/a" if value is None else f"{value:,.{digits}f}"

    models = found.models.values()
    note = (
        "An epoch's time is the median over all epochs and seeds, without validation. The whole fit includes "
        "preparation, validation and export. Memory is the training process's peak in main memory."
    )
    if any(model.epochs and not model.peak_memory for model in models):
        note += (
            " It is unknown on Windows, and where the caller has imported PyTorch and so trains in-process."
        )
    return ResultsTable(
        "FRec's Table 5: training time",
        ("Model", "Seconds an epoch", "Epochs", "Whole fit, s", "Peak memory, MB"),
        tuple(
            (
                *(label, cell(model.epoch_seconds, 2), cell(model.epochs, 1), cell(model.fit_seconds, 1)),
                cell(model.peak_memory and model.peak_memory / 1e6, 0),
            )
            for label, model in found.models.items()
        ),
        note,
    )


def _test_rows(
    challenger: str, rivals: list[str | None], gains: list[Gain | None], several_seeds: bool
) -> list[list[str]]:
    rows = [
        ["Best baseline", *(rival or "n/a" for rival in rivals)],
        [
            f"{challenger} over it",
            *("n/a" if not g or g.relative is None else f"{g.relative:+.2%}" for g in gains),
        ],
        ["p, over users", *(p_value(gain.p_value if gain else None) for gain in gains)],
    ]
    if several_seeds:
        rows.append(["p, over seeds", *(p_value(gain.seed_p_value if gain else None) for gain in gains)])
    return rows


def _wins(gain: Gain) -> bool:
    tests = [p for p in (gain.p_value, gain.seed_p_value) if p is not None]
    return gain.is_clear and gain.difference.value > 0 and max(tests, default=1) < _LEVEL
