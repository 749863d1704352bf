"""The range of values that tuning searches for each setting."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wearout.errors import InputError
from wearout.rankers.base import Settings
from wearout.runtime.settings import comma_separated, parse_settings


@dataclass(frozen=True)
class Span:
    """A numeric range: of integers if both ends are integers, and on a log scale if it lies above 0."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


Range = Span | tuple[Any, ...]
"""A span, or the values to choose among."""

HELD = frozenset(
    {
        # What a fit may spend, and how it stops.
        *("trees", "max_rows", "epochs", "patience", "validation_negatives", "validation_examples"),
        # What a fair comparison keeps equal for all networks.
        *("width", "category_width", "history_length", "batch_size", "negatives", "augmentations"),
    }
)
"""The settings that are searched only if `--vary` names them."""

FACTOR = 4
"""A setting with a positive default is searched from default / FACTOR to default * FACTOR."""

RANGES: dict[str, int | Range] = {
    "l2": 100,
    "dropout": Span(0.0, 0.6),
    "id_dropout": Span(0.0, 0.4),
    "feature_share": Span(0.4, 1.0),
    "network_share": Span(0.3, 0.8),
    "cap": Span(1, 10),
    "cooldown_minutes": Span(1.0, 1440.0),
    "heads": (1, 2, 4),
    "layers": 2,
    "cross_layers": 2,
    "interests": 2,
    "kernel_width": 2,
    "window": 2,
}
"""The exceptions, by setting: another factor, or an explicit range."""


def ranges(kind: type[Settings]) -> dict[str, Range]:
    """The default search space. It has `retention_days` only for a ranker with no other setting."""
    found: dict[str, Range] = {}
    for name, field in kind.model_fields.items():
        rule, default = RANGES.get(name, FACTOR), field.default
        if name in HELD:
            continue
        if not isinstance(rule, int):
            found[name] = rule
        elif type(default) in (int, float) and default > 0:
            whole = field.annotation in (int, int | None)
            low, high = (max(default // rule, 1) if whole else default / rule), default * rule
            for bound in field.metadata:
                low = max(low, getattr(bound, "ge", low))
                high = min(high, getattr(bound, "le", high), getattr(bound, "lt", high))
            found[name] = Span(int(low), int(high)) if whole else Span(float(low), float(high))
    return {name: span for name, span in found.items() if name != "retention_days"} or found


def listed(values: Any) -> tuple[Any, ...]:
    """Values given as a sequence, or as text: `1,3,5`, or `20,40;40,80` where each holds commas itself."""
    if isinstance(values, str):
        values = [part.strip() for part in values.split(";") if part.strip()] if ";" in values else values
    return tuple(comma_separated(values))


def parse_range(kind: type[Settings], model: str, fixed: Mapping[str, Any], name: str, given: Any) -> Range:
    """A user's range, as `LOW..HIGH`, a `Span`, or what `listed` takes. Each value is checked."""

    def checked(value: Any) -> Any:
        return getattr(parse_settings(kind, {**fixed, name: value}, model), name)

    if isinstance(given, str) and ".." in given:
        low, high = map(checked, given.split("..", 1))
    elif isinstance(given, Span):
        low, high = checked(given.low), checked(given.high)
    elif choices := tuple(dict.fromkeys(map(checked, listed(given)))):
        return choices
    else:
        low = high = None
    if type(low) not in (int, float) or type(high) not in (int, float) or low >= high:
        raise InputError(
            f"Cannot search {name}={given}. Write {name}=LOW..HIGH for numbers, or {name}=A,B,C."
        )
    return Span(low, high)
