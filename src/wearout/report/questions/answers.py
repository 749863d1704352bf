"""The one rule that turns a diagnosis into an answer for each key.

Every sentence about fatigue, on the page and in the terminal, branches on `KeyFinding.answer` and never on
the estimates behind it. That is why no two of them can disagree.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Literal, NamedTuple

from wearout.data.schema import SIMILAR
from wearout.diagnosis.exposure import ITEM, VOLUME
from wearout.diagnosis.fatigue.members import Wear
from wearout.diagnosis.results import DiagnosisResults, Fatigue, by_key
from wearout.diagnosis.verdict import NONE_ABOVE
from wearout.metrics.intervals import Estimate
from wearout.report.wording import (
    capitalized,
    change,
    counted,
    interval,
    percent,
    quoted,
    short,
    uncapitalized,
    with_interval,
)

Answer = Literal["yes", "in places", "slightly", "no", "confounded", "unknown"]

_WEEK = "week"
_MANY_CLICKS = 100
_NEGLIGIBLE_LOSS = 0.005
"""A share of clicks that is not worth a larger log."""

_VERDICTS: dict[Answer, str] = {
    "yes": "Users tire of {}.",
    "in places": "Users tire of {} in places.",
    "slightly": "Users hardly tire of {}.",
    "no": "Users do not tire of {}.",
    "confounded": "This log cannot tell whether users tire of {}.",
    "unknown": "There is too little data to tell whether users tire of {}.",
}


class KeyWords(NamedTuple):
    """How sentences name a key."""

    subject: str
    """What users may tire of."""
    exposed: str
    """An impression that follows such exposure, and `fresh` one that does not."""
    fresh: str = "a fresh one"
    exposure: str = "earlier impression"
    """What the key's curve counts."""


_WORDS = {
    ITEM: KeyWords("repeats", "A repeat", "a first impression"),
    SIMILAR: KeyWords("near-duplicates", "A near-duplicate of an item seen before", "a fresh item"),
    VOLUME: KeyWords(
        "volume",
        "Whatever it holds, a slate that follows others within three days",
        "the first",
        "earlier slate",
    ),
}


@dataclass(frozen=True)
class Place:
    """One key's fatigue in one segment, such as a surface or a country."""

    column: str
    value: str
    fatigue: Fatigue
    tires: bool
    """Whether its verdict is `fatigue`, and that is no accident of how many segments were examined."""

    @property
    def name(self) -> str:
        return f"{short(self.column)} {quoted(self.value)}"

    @property
    def rate(self) -> Estimate | None:
        """The pooled rate, unless its interval is too wide to tell the reader anything."""
        pooled = self.fatigue.pooled
        return pooled if pooled and (self.fatigue.verdict == "fatigue" or is_precise(pooled)) else None


@dataclass(frozen=True)
class Standouts:
    """The values of one column that clearly wear out faster than the rest, or are wanted again."""

    column: str
    title: str
    """What is measured, as in "Repeats, by author"."""
    worn: tuple[Wear, ...]
    wanted: tuple[Wear, ...]

    @classmethod
    def of(cls, column: str, title: str, worn: tuple[Wear, ...], wanted: tuple[Wear, ...]) -> "Standouts":
        """Keeps the values whose rate also differs clearly from that of a first impression."""
        return cls(
            column,
            title,
            tuple(each for each in worn if each.rate.below(1)),
            tuple(each for each in wanted if each.rate.above(1)),
        )


@dataclass(frozen=True)
class KeyFinding:
    """What the report says about one key."""

    key: str
    fatigue: Fatigue
    places: tuple[Place, ...]
    """The segments of every column that has several, except for weeks."""
    standouts: tuple[Standouts, ...]

    @cached_property
    def answer(self) -> Answer:
        """Whether users tire of this key.

        It is the diagnosis's verdict, unless a segment, a value or a late repeat clearly tires users where
        the pooled rate does not show it.
        """
        verdict, pooled = self.fatigue.verdict, self.fatigue.pooled
        if pooled is None:
            return "unknown"
        if verdict == "fatigue":
            return "yes"
        if self.tiring_places or self.late_from or any(each.worn for each in self.standouts):
            return "in places"
        if verdict == "none":
            return "slightly" if pooled.below(1) else "no"
        return "confounded" if verdict == "confounded" or _is_beyond_more_data(self.fatigue) else "unknown"

    @property
    def tires(self) -> bool:
        return self.answer in ("yes", "in places")

    @property
    def is_open(self) -> bool:
        """Whether the log leaves the question unanswered."""
        return self.answer in ("confounded", "unknown")

    @cached_property
    def tiring_places(self) -> list[Place]:
        """The segments in which users tire, the worst first."""
        tiring = (place for place in self.places if place.tires)
        return sorted(tiring, key=lambda place: place.rate.value if place.rate else 1)

    @cached_property
    def worst_places(self) -> list[Place]:
        """For each column, its worst tiring segment, if another of its segments clearly does better."""
        worst: dict[str, Place] = {}
        for place in self.tiring_places:
            worst.setdefault(place.column, place)
        return [
            place
            for place in worst.values()
            if any(
                other.column == place.column and other.rate and place.rate and other.rate.above(place.rate)
                for other in self.places
            )
        ]

    @cached_property
    def late_from(self) -> int | None:
        """With the verdict `none`: the exposure from which the curve is nevertheless clearly down."""
        curve = zip(self.fatigue.views, self.fatigue.high, strict=True)
        late = (views for views, high in curve if high < NONE_ABOVE)
        return next(late, None) if self.fatigue.verdict == "none" else None

    @property
    def subject(self) -> str:
        """What users may tire of, as in "near-duplicates"."""
        return self._words.subject

    @property
    def title(self) -> str:
        return capitalized(self.subject)

    @property
    def exposure(self) -> str:
        """The unit of the curve's axis, in the singular."""
        return self._words.exposure

    @property
    def verdict(self) -> str:
        """The answer as a sentence."""
        return _VERDICTS[self.answer].format(self.subject)

    @property
    def evidence(self) -> str:
        """The figures behind the answer. It is empty if the log gives none."""
        pooled, exposed, fresh = self.fatigue.pooled, self._words.exposed, self._words.fresh
        if pooled is None or pooled.low is None:
            return ""
        if self.answer == "yes":
            return (
                f"{exposed} gets {percent(1 - pooled.value)} fewer clicks than {fresh}, other things being "
                f"equal (95% interval {interval(pooled.complement())})."
            )
        if self.fatigue.verdict == "none":
            overall = f"{exposed} gets {with_interval(pooled)} of the clicks of {fresh}"
        else:
            overall = f"{exposed} gets anywhere from {interval(pooled)} of the clicks of {fresh}"
        if self.answer == "in places":
            return f"{self._clearest_place()} Over the whole log, {uncapitalized(overall)}."
        return overall + (", a fall too small to call fatigue." if self.answer == "slightly" else ".")

    def _clearest_place(self) -> str:
        if self.tiring_places:
            place = self.tiring_places[0]
            return f"For {place.name}, the click rate changes by {with_interval(place.rate, change)}."
        if self.late_from:
            return f"The click rate is clearly down after {counted(self.late_from, self.exposure)}."
        column, worn = next((each.column, each.worn[0]) for each in self.standouts if each.worn)
        return (
            f"For {short(column)} {quoted(worn.name)}, the click rate changes by "
            f"{with_interval(worn.rate, change)}."
        )

    @property
    def _words(self) -> KeyWords:
        subject = f"the same {short(self.key)}"
        return _WORDS.get(self.key) or KeyWords(subject, f"An item with {subject} as earlier ones")


@dataclass(frozen=True)
class Answers:
    """A diagnosis, with the finding for each of its keys. The item's comes first."""

    results: DiagnosisResults
    findings: tuple[KeyFinding, ...]

    @classmethod
    def of(cls, results: DiagnosisResults) -> "Answers":
        places = _places(results)
        findings = (
            KeyFinding(key, fatigue, places[key], tuple(_standouts(results, key, fatigue)))
            for key, fatigue in by_key(results).items()
        )
        return cls(results, tuple(findings))

    @property
    def clicks_only(self) -> bool:
        """Whether the log lacks ignored impressions, so that there is no verdict on anything."""
        return self.results.item_fatigue.verdict is None

    @property
    def item(self) -> KeyFinding:
        return self.findings[0]

    @property
    def tiring(self) -> list[KeyFinding]:
        """The keys that tire users, with those that do so over the whole log first."""
        return sorted((each for each in self.findings if each.tires), key=lambda each: each.answer != "yes")

    @property
    def only_volume_tires(self) -> bool:
        """Whether users tire of how much they are shown, and of nothing that a ranker could reorder."""
        return [each.key for each in self.tiring] == [VOLUME]

    @property
    def cost_of_rare_repeats(self) -> float | None:
        """The most that repeats can cost, as a share of clicks, if they are too rare to need a verdict.

        It is None unless theirs is the only question that is open, and nothing else tires users.
        """
        lost = self.results.metrics.clicks_lost
        if not self.item.is_open or any(each.tires or each.is_open for each in self.findings[1:]):
            return None
        return max(lost.high or 0, 1e-4) if lost and lost.below(_NEGLIGIBLE_LOSS) else None

    @property
    def lead(self) -> KeyFinding:
        """The key that the headline and the first screen are about."""
        return next(iter(self.tiring), self.item)


def is_precise(rate: Estimate) -> bool:
    """Whether a rate is worth showing. A vast interval would also flatten the rest of its chart."""
    return rate.low is not None and (rate.below(2.5 * rate.low) or rate.below(rate.low + 0.25))


def lacks_comparison(fatigue: Fatigue) -> bool:
    """Whether the interval is vast despite many clicks: repeats have nothing like them to compare with."""
    pooled = fatigue.pooled
    is_vast = bool(pooled and pooled.low and not pooled.below(10 * pooled.low))
    return is_vast and fatigue.repeat_clicks > _MANY_CLICKS


def _is_beyond_more_data(fatigue: Fatigue) -> bool:
    """Whether a key lacks a verdict for a reason that a larger log would not remove."""
    has_interval = fatigue.pooled is not None and fatigue.pooled.low is not None
    may_be_biased = has_interval and fatigue.data_needed is None and fatigue.repeat_clicks > _MANY_CLICKS
    return may_be_biased or lacks_comparison(fatigue)


def _places(results: DiagnosisResults) -> dict[str, tuple[Place, ...]]:
    """Each key's segments.

    Among dozens of segments, one may get the verdict `fatigue` by chance. So a segment overrules the whole
    log only if its fall is still clear after a correction for their number.
    """
    # A week's rate falls as earlier impressions pile up, so weeks are compared by the trend alone.
    segments = [
        (column, value, by_key(segment))
        for column, values in results.segments.items()
        if column != _WEEK and len(values) > 1
        for value, segment in values.items()
    ]
    rates = (fatigue.pooled for *_, keys in segments for fatigue in keys.values())
    tests = sum(rate is not None and rate.high is not None for rate in rates)

    def tires(local: Fatigue, whole: Fatigue) -> bool:
        return local.verdict == "fatigue" and (
            whole.verdict == "fatigue" or _falls_among(local.pooled, tests)
        )

    return {
        key: tuple(
            Place(column, value, keys[key], tires(keys[key], whole)) for column, value, keys in segments
        )
        for key, whole in by_key(results).items()
    }


def _falls_among(rate: Estimate | None, tests: int) -> bool:
    """Whether a rate's interval stays under 1 when it is widened for this many tests (Bonferroni)."""
    if rate is None or not rate.high:
        return False
    widening = NormalDist().inv_cdf(0.025 / tests) / NormalDist().inv_cdf(0.025)
    # On the log scale: value + widening * (high - value) < 0.
    return rate.value > 0 and widening * math.log(rate.high) < (widening - 1) * math.log(rate.value)


def _standouts(results: DiagnosisResults, key: str, fatigue: Fatigue) -> Iterator[Standouts]:
    if key == VOLUME or fatigue.pooled is None:
        return
    if key != ITEM:
        title = "Near-duplicates, by story" if key == SIMILAR else f"New items, by {short(key)}"
        yield Standouts.of(_column_name(key), title, fatigue.fastest_wearing, fatigue.wanted_again)
    elif fatigue.verdict != "confounded":
        # With that verdict, a steep fall may only mark the items that users dislike.
        worn, wanted = results.fastest_wearing, results.wanted_again
        lists = {ITEM: (worn.items, wanted.items)}
        if results.category_fatigue:
            lists["category"] = worn.categories, wanted.categories
        lists |= {name: (values, wanted.groups.get(name, ())) for name, values in worn.groups.items()}
        for name, sides in lists.items():
            yield Standouts.of(_column_name(name), f"Repeats, by {short(_column_name(name))}", *sides)


def _column_name(key: str) -> str:
    """A set of near-duplicates is called a story, and takes the id of one of its items."""
    return "story" if key == SIMILAR else key
