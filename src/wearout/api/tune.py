"""Choosing rankers' settings on validation data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl

from wearout.api.training import training_log
from wearout.api.workspace import split_protocol
from wearout.data.log import TableKind
from wearout.errors import InputError, require_extra
from wearout.evaluation.compare import Comparison
from wearout.evaluation.results import ResultsTable, metric_title
from wearout.evaluation.summary import number
from wearout.features.batch import UserSample
from wearout.io.options import ReadOptions
from wearout.io.tables import as_kind, write_table
from wearout.rankers.registry import AUTO
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import comma_separated
from wearout.training.model_selector import ModelSpec, auto_candidates, recipes
from wearout.training.search_space import Range, parse_range, ranges
from wearout.training.tuning import Search, search, validation_metric

NEEDS = ("optuna", "tomli_w")
"""The modules of the `tune` extra."""


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """The result of `tune`."""

    searches: dict[str, Search]
    """By model."""
    sampled: str | None
    """Says so if the search was on a sample of the users, because the log exceeds the memory."""
    _table_kind: TableKind

    def __repr__(self) -> str:
        return f"<Tuned: {self.settings}>"

    @property
    def settings(self) -> dict[str, Any]:
        """The best settings, under keys such as `far.leaves`, as `train` and `compare` take them."""
        return {
            f"{model}.{k}": v for model, found in self.searches.items() for k, v in found.settings.items()
        }

    def trials(self) -> Any:
        """A table with a row for each trial: its validation metric, its time and the settings searched."""
        return as_kind(self._trials(), self._table_kind)

    def summary(self) -> ResultsTable:
        metric = metric_title(next(iter(self.searches.values())).metric)
        return ResultsTable(
            f"{metric} on the validation rows",
            ("Model", "Trials", "Failed", "Untuned", "Best", "In trial"),
            tuple(
                (
                    *(model, str(len(found.trials)), str(sum(trial.value is None for trial in found.trials))),
                    *(number(found.trials[0].value), number(found.best.value)),
                    str(found.trials.index(found.best) + 1),
                )
                for model, found in self.searches.items()
            ),
            "The best of many trials is flattered by the choice. 'wearout compare' tests it on other rows."
            + (f" {self.sampled}" if self.sampled else ""),
        )

    def toml(self, *models: str) -> str:
        """The best settings of some models, or of all, for `--config`."""
        import tomli_w

        best = tomli_w.dumps({model: self.searches[model].settings for model in models or self.searches})
        return f"# {self.sampled}\n{best}" if self.sampled else best

    def save(self, folder: str | Path) -> None:
        """Write `best.toml` and `trials.csv`; for several models also a file for each, such as `far.toml`."""
        with new_folder(folder, "tuning") as draft:
            (draft / "best.toml").write_text(self.toml(), encoding="utf-8")
            for model in self.searches if len(self.searches) > 1 else ():
                (draft / f"{model}.toml").write_text(self.toml(model), encoding="utf-8")
            write_table(self._trials(), draft / "trials.csv")

    def _trials(self) -> pl.DataFrame:
        rows = [
            {"model": model, "trial": place, found.metric: trial.value, "seconds": trial.seconds}
            | {"error": trial.error, **trial.settings}
            for model, found in self.searches.items()
            for place, trial in enumerate(found.trials, 1)
        ]
        return pl.DataFrame(
            rows, schema_overrides={"error": pl.String}, infer_schema_length=None, strict=False
        )


def tune(
    log: Any,
    model: Sequence[str] | str,
    settings: Mapping[str, Any] | None = None,
    *,
    trials: int = 30,
    vary: Mapping[str, Any] | None = None,
    seed: int = 0,
    paper: Literal["frec"] | None = None,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **protocol: Any,
) -> Tuned:
    """Search the settings of one model or several, with `trials` for each, on the validation rows of a split.

    `settings` are held as given. `vary` adds or replaces ranges: `{"leaves": "8..64", "anchored": [True,
    False]}`. With a `checkpoints` folder, a second call takes up the trials that the first finished. Further
    keywords are those of `compare`: give it the same, and its test rows are ones that tuning never saw.
    """
    require_extra("tune", "Tuning", *NEEDS)
    if trials < 1:
        raise InputError(f"--trials must be at least 1, not {trials}.")
    rules, reading, resources = split_protocol(protocol, reading)
    values, folder = settings or {}, None if checkpoints is None else Path(checkpoints)
    with training_log(log, reading, resources, values, seed) as log:
        names = [
            n for name in comma_separated(model) for n in (auto_candidates(log) if name == AUTO else [name])
        ]
        starts = {name: r for name, r in recipes(names, log, values).items() if isinstance(r, ModelSpec)}
        spaces = _spaces(starts, vary or {})
        fitters = Comparison(log, rules.following(paper, log.has_non_clicks), seed, folder).fitters
        metric = validation_metric(fitters[0])
        found = {name: search(start, spaces[name], fitters, trials, metric) for name, start in starts.items()}
    return Tuned(found, log.note if isinstance(log, UserSample) else None, log.reading.table_kind)


def _spaces(starts: Mapping[str, ModelSpec], vary: Mapping[str, Any]) -> dict[str, dict[str, Range]]:
    """What to search for each model. A key of `vary` applies as one of `settings` does."""
    spaces, unused = {}, set(vary)
    for name, start in starts.items():
        kind, held = type(start.settings), start.settings.model_dump(exclude_unset=True)
        space = {setting: within for setting, within in ranges(kind).items() if setting not in held}
        for key in sorted(vary, key=lambda key: "." in key):
            owner, _, setting = key.rpartition(".")
            if owner == name or (not owner and (setting in kind.model_fields or len(starts) == 1)):
                space[setting] = parse_range(kind, name, held, setting, vary[key])
                unused.discard(key)
        if not space:
            raise InputError(
                f"Every setting that '{name}' would search is held. Name one with --vary KEY=LOW..HIGH."
            )
        spaces[name] = space
    if unused:
        raise InputError(f"'{min(unused)}' is not a setting of any model here: {', '.join(starts)}.")
    return spaces
