"""Turning model names and a user's settings into checked specifications, before any long work starts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from wearout.data.log import Log
from wearout.data.schema import SIMILAR
from wearout.errors import InputError
from wearout.rankers.base import Ranker, Settings
from wearout.rankers.leaks import refuse_leaks
from wearout.rankers.registry import AUTO, ranker_type
from wearout.runtime.progress import notes
from wearout.runtime.settings import parse_settings

AUTO_EXAMPLES = 2_000_000
"""The work budget of a network in `auto`: it gets the fewest whole epochs that see this many clicks."""
_CAP_SETTINGS = frozenset({"cap", "cap_minutes", "cooldown_minutes"})


@dataclass(frozen=True)
class ModelSpec:
    """A ranker's name and settings."""

    name: str
    settings: Settings


class AutoSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    time_budget: float | None = Field(None, gt=0, description="The most seconds that choosing may take.")


@dataclass(frozen=True)
class Auto:
    """Whichever of some candidates, listed simplest first, does best on validation data."""

    candidates: tuple[ModelSpec, ...]
    time_budget: float | None = None
    """In seconds. With None, the clock has no effect on the result."""


def auto_candidates(log: Log, values: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """The rankers that `auto` chooses among, simplest first.

    `far-plus` has the inputs of `cap`, `discount` and `far`, so those join only if `values` has a setting
    of theirs. The same goes for `frec-plus` and `frec`.
    """
    keys = values or {}
    if not log.has_non_clicks:
        named = ["frec"] if "frec" in models_with_settings(keys) else []
        return ("popular", *named, "frec-plus")
    wanted = models_with_settings(keys) | ({"cap"} if _CAP_SETTINGS.intersection(keys) else set())
    upstream = ["upstream"] if log.base_score is not None else []
    return (*upstream, "ctr", *(name for name in ("cap", "discount", "far") if name in wanted), "far-plus")


def models_with_settings(values: Mapping[str, Any]) -> set[str]:
    """The models that keys such as `far.trees` name."""
    return {key.rpartition(".")[0] for key in values if "." in key}


def model_specs(names: Sequence[str], log: Log, values: Mapping[str, Any]) -> dict[str, ModelSpec | Auto]:
    """Like `ranker_specs`, but `auto` may be among the names."""
    if AUTO not in names:
        return dict(ranker_specs(names, log, values))
    rankers, auto = specs_with_auto([name for name in names if name != AUTO], log, values)
    return {name: auto if name == AUTO else rankers[name] for name in names}


def specs_with_auto(
    names: Sequence[str], log: Log, values: Mapping[str, Any]
) -> tuple[dict[str, ModelSpec], Auto]:
    """The specifications of some rankers, and that of `auto`, from one set of settings."""
    values = dict(values)
    given = values.pop("auto.time_budget", values.pop("time_budget", None))
    time_budget = parse_settings(AutoSettings, {"time_budget": given}, AUTO).time_budget
    specs = ranker_specs([*names, *auto_candidates(log, values)], log, values)
    candidates = [specs[name] for name in auto_candidates(log, values)]
    if time_budget is None:
        candidates = [_within_work_budget(spec, log) for spec in candidates]
    return {name: specs[name] for name in names}, Auto(tuple(candidates), time_budget)


def ranker_specs(names: Sequence[str], log: Log, values: Mapping[str, Any]) -> dict[str, ModelSpec]:
    """Each named ranker with its settings.

    A key of `values` applies to every ranker that has such a setting, and `model.key` to that one alone.

    Raises:
        InputError: If a name or setting is wrong, a ranker cannot learn from the log, or a column that a
            ranker would read leaks the label.
    """
    if not names:
        raise InputError("Name at least one model, as in --models ctr,far.")
    kinds = {name: ranker_type(name) for name in names}
    specs = {
        name: ModelSpec(name, parse_settings(kinds[name].settings_type, own, name))
        for name, own in _values_by_ranker(kinds, values).items()
    }
    for kind in kinds.values():
        kind.check(log)
    read = {column for kind in kinds.values() for column in kind.reads(log)}
    refuse_leaks(log, read)
    for flag, columns in (("--feature", log.features), ("--group", log.groups)):
        for unread in sorted(columns.keys() - read - {SIMILAR}):  # Embeddings give `similar` unasked.
            notes.warning("%s %s is no input of %s.", flag, unread, " or ".join(map(repr, kinds)))
    return specs


def _values_by_ranker(
    kinds: Mapping[str, type[Ranker]], values: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    fields = {name: kind.settings_type.model_fields for name, kind in kinds.items()}
    by_ranker: dict[str, dict[str, Any]] = {name: {} for name in kinds}
    for key in sorted(values, key=lambda key: "." in key):  # `model.key` comes last, and so wins.
        owner, _, setting = key.rpartition(".")
        if owner and owner not in kinds:
            raise InputError(
                f"The setting '{key}' is for '{owner}', but the models here are: {', '.join(kinds)}."
            )
        owners = [owner] if owner else [name for name in kinds if setting in fields[name]]
        if not owners:  # The ranker with the most settings will refuse it, with the best suggestions.
            owners = [max(kinds, key=lambda name: len(fields[name]))]
        for name in owners:
            by_ranker[name][setting] = values[key]
    return by_ranker


def _within_work_budget(spec: ModelSpec, log: Log) -> ModelSpec:
    """The specification with fewer `epochs` on a large log, unless the user has set them."""
    defaults = spec.settings.model_dump(exclude=spec.settings.model_fields_set)
    epochs = math.ceil(AUTO_EXAMPLES / max(len(log), 1))
    if "epochs" not in defaults or defaults["epochs"] <= epochs:
        return spec
    return ModelSpec(spec.name, spec.settings.model_copy(update={"epochs": epochs}))
