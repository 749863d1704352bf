"""Choosing rankers' settings on validation data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack

import polars as pl
import tomli_w

from wearout.api.training import ProtocolKeywords, training_log
from wearout.api.workspace import split_protocol
from wearout.data.log import TableKind
from wearout.errors import InputError, require_extra
from wearout.evaluation.compare import Comparison
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ResultsTable, metric_title
from wearout.evaluation.summary import number
from wearout.execution.options import Resources
from wearout.features.batch import UserSample
from wearout.io.options import ReadOptions
from wearout.io.tables import as_kind, write_table
from wearout.rankers.registry import AUTO
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import comma_separated
from wearout.training.search_space import Range, parse_range, ranges
from wearout.training.specs import ModelSpec, auto_candidates, ranker_specs
from wearout.training.tuning import Search, search

NEEDS = ("optuna",)
"""The modules of the `tune` extra."""


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """The result of `tune`."""

    searches: dict[str, Search]
    """Each model's search."""
    sampled: str | None
    """A note, if the log was so large that the search used a sample of its users."""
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
        """A table of each model's validation metric, untuned and at its best."""
        metric = metric_title(next(iter(self.searches.values())).metric)
        return ResultsTable(
            f"{metric} on the validation rows",
            ("Model", "Trials", "Failed", "Untuned", "Best", "In trial"),
            tuple(
                (
                    model,
                    str(len(found.trials)),
                    str(sum(trial.value is None for trial in found.trials)),
                    number(found.trials[0].value),
                    number(found.best.value),
                    str(found.trials.index(found.best) + 1),
                )
                for model, found in self.searches.items()
            ),
            "The best of many trials is flattered by the choice. 'wearout compare' tests it on other rows."
            + (f" {self.sampled}" if self.sampled else ""),
        )

    def toml(self, *models: str) -> str:
        """The best settings of some models, or of all, for `--config`."""
        best = tomli_w.dumps({model: self.searches[model].settings for model in models or self.searches})
        return f"# {self.sampled}\n{best}" if self.sampled else best

    def save(self, folder: str | Path) -> None:
        """Write `best.toml` and `trials.csv`; for several models also a file for each, such as `far.toml`."""
        with new_folder(folder, "tuning") as draft:
            (draft / "best.toml").write_text(self.toml(), encoding="utf-8")
            if len(self.searches) > 1:
                for model in self.searches:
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


@documents_keywords(Protocol, ReadOptions, Resources)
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
    **options: Unpack[ProtocolKeywords],
) -> Tuned:
    """Search rankers' settings on the validation rows of a split. This needs the `tune` extra.

    Give `compare` the same split keywords, and its test rows are ones that tuning never saw.

    Args:
        log: Anything that `read_log` takes. A log that is too large to train on is sampled by user.
        model: One ranker's name, or several. "auto" stands for each of its candidates.
        settings: Settings to hold fixed. `trees` applies to every model that has it, and `far.trees` to one.
        trials: How many combinations to try for each model. The first is the untuned one.
        vary: Ranges that add to the default ones or replace them, as in
            `{"leaves": "8..64", "anchored": [True, False]}`.
        seed: Fixes every random draw.
        paper: "frec" takes that paper's split and k-core wherever you give none.
        checkpoints: A folder in which to save finished fits, so that a second call resumes after a kill.
        reading: The reading keywords, as one object.

    Returns:
        Every trial, and the best `settings`, which `train` and `compare` take as they are.

    Raises:
        InputError: If the log, a name, a setting or a range cannot be used.
    """
    require_extra("tune", "Tuning", *NEEDS)
    if trials < 1:
        raise InputError(f"--trials must be at least 1, not {trials}.")
    protocol, reading, resources = split_protocol(options, reading)
    values, folder = settings or {}, None if checkpoints is None else Path(checkpoints)
    with training_log(log, reading, resources, values, seed) as log:
        names: list[str] = []
        for name in comma_separated(model):
            names += (
                [own for own in auto_candidates(log, values) if own != "upstream"] if name == AUTO else [name]
            )
        starts = ranker_specs(names, log, values)
        spaces = _spaces(starts, vary or {})
        comparison = Comparison(log, protocol.following(paper, log.has_non_clicks), seed, folder)
        selectors, metric = comparison.selectors, comparison.validation.metric_to_tune()
        found = {
            name: search(start, spaces[name], selectors, trials, metric) for name, start in starts.items()
        }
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
