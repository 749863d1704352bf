"""Chooses rules greedily: the best one, improved step by step, and then another while that pays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from wearout.diagnosis.exposure import ITEM
from wearout.policies.rule import Rule
from wearout.runtime.threads import in_threads

MOST_RULES = 3
SMALLEST_GAIN = 0.005
"""A rule that raises clicks by a smaller share is not worth having."""
_SMALLEST_STEP = 0.002
_MOST_STEPS = 6
_LIMITS = (1, 2, 3, 5, 8, 13, 20)
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
WINDOWS = (_HOUR / 2, 2 * _HOUR, 6 * _HOUR, _DAY, 3 * _DAY, 7 * _DAY, 28 * _DAY)
_LONG_WINDOW, _LONG_WINDOW_MARGIN = 7 * _DAY, 0.01
"""A rule with a longer window must gain this much more. The click model tells no rests of over three days
apart, so it overstates what remains of impressions that are weeks old."""


@dataclass(frozen=True)
class SearchSpace:
    """The rules that may be chosen."""

    keys: Sequence[str]
    """The keys that users tire of."""
    windows: Sequence[timedelta]
    """Ascending."""
    surfaces: Sequence[str]
    """Empty if the log has none."""
    segments: Mapping[str, Sequence[str]]
    """The values of each other column, from the one where users tire least."""

    def starts(self, *, by_surface: bool) -> Iterator[Rule]:
        """A coarse grid over the keys: for all surfaces together, and if asked for each one too."""
        for key in self.keys:
            is_narrow = key in (ITEM, "similar")
            sizes = [(1, 2 * _HOUR), (1, _DAY), (1, 7 * _DAY), (2, 7 * _DAY), (5, 7 * _DAY)]
            for limit, window in sizes if is_narrow else [(2, 2 * _HOUR), (3, _DAY), (8, 7 * _DAY)]:
                yield Rule(by=key, max=limit, per=self._nearest(window))
        narrowest = [key for key in ("similar", ITEM) if key in self.keys][:1]
        for key in narrowest if by_surface and len(self.surfaces) > 1 else ():
            for surface in self.surfaces[:4]:
                for window in (_DAY, 7 * _DAY):
                    yield Rule(by=key, max=1, per=self._nearest(window), where={"surface": [surface]})

    def other_sizes(self, rule: Rule) -> Iterator[Rule]:
        """The rule with the next limit or window, or with the other of `item` and `similar`."""
        limit, window = _LIMITS.index(rule.max), self.windows.index(rule.per)
        for more, longer in ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)):
            if 0 <= limit + more < len(_LIMITS) and 0 <= window + longer < len(self.windows):
                yield changed(rule, max=_LIMITS[limit + more], per=self.windows[window + longer])
        twin = {ITEM: "similar", "similar": ITEM}.get(rule.by)
        if twin in self.keys:
            yield changed(rule, by=twin)

    def other_scopes(self, rule: Rule) -> Iterator[Rule]:
        """The rule with one surface more or less, or sparing more of the values where users tire least."""
        surfaces = rule.where.get("surface", self.surfaces)
        for toggled in self.surfaces[:6]:
            kept = [each for each in self.surfaces if (each in surfaces) != (each == toggled)]
            yield from self._scoped(rule, "surface", kept, self.surfaces)
        for column, values in self.segments.items():
            held = rule.where.get(column, values)
            ordered = [value for value in values if value in held]
            for spared in {1, len(ordered) // 3} - {0}:
                yield from self._scoped(rule, column, ordered[spared:], values)

    def _scoped(
        self, rule: Rule, column: str, values: Sequence[str], everything: Sequence[str]
    ) -> Iterator[Rule]:
        where = {name: own for name, own in rule.where.items() if name != column}
        if values:
            yield changed(
                rule, where=where if len(values) == len(everything) else where | {column: sorted(values)}
            )

    def _nearest(self, window: timedelta) -> timedelta:
        return min(self.windows, key=lambda each: max(each / window, window / each))


def changed(rule: Rule, **fields: Any) -> Rule:
    """A copy of a rule with some other fields."""
    return Rule(**rule.as_table() | fields)


def choose_rules(space: SearchSpace, gain: Callable[[Sequence[Rule]], float]) -> list[Rule]:
    """The few rules with the highest `gain`, which is the relative change in clicks that some rules give."""
    known: dict[tuple[Rule, ...], float] = {}

    def worth(rules: Sequence[Rule]) -> float:
        return gain(rules) - _LONG_WINDOW_MARGIN * sum(rule.per > _LONG_WINDOW for rule in rules)

    def best_of(options: Iterator[Rule], others: Sequence[Rule]) -> tuple[float, Rule | None]:
        policies = [(*others, rule) for rule in dict.fromkeys(options) if rule not in others]
        unknown = [policy for policy in policies if policy not in known]
        known.update(zip(unknown, in_threads(worth, unknown), strict=True))
        best = max(policies, key=known.__getitem__, default=None)
        return (known[best], best[-1]) if best else (-1.0, None)

    def improved(rule: Rule, value: float, others: Sequence[Rule]) -> tuple[float, Rule]:
        for _ in range(_MOST_STEPS):
            before = value
            for neighbours in (space.other_scopes, space.other_sizes):
                found, better = best_of(neighbours(rule), others)
                if better and found > value + _SMALLEST_STEP:
                    value, rule = found, better
            if value == before:
                break
        return value, rule

    rules: list[Rule] = []
    total = 0.0
    while len(rules) < MOST_RULES:
        value, rule = best_of(space.starts(by_surface=bool(rules)), rules)
        # The first rule is worth improving even if it loses, since a narrower scope may turn it into a gain.
        if rule is None or (rules and value < total + _SMALLEST_STEP):
            break
        value, rule = improved(rule, value, rules)
        if value < total + max(SMALLEST_GAIN, total / 20):
            break
        rules.append(rule)
        total = value
    return rules
