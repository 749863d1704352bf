"""The report page for a simulated trial: the paired comparison, then the same rows as an A/B test."""

from collections.abc import Iterator, Mapping

from wearout.experiments.experiment import Experiment
from wearout.metrics.intervals import Estimate
from wearout.report import experiment as tested
from wearout.report.blocks import (
    Block,
    Card,
    Chart,
    Headline,
    Mark,
    Section,
    Sentence,
    Series,
    TableBlock,
    Tone,
)
from wearout.report.page import page
from wearout.report.wording import counted, listed, number, percent, quoted, short, signed, with_interval
from wearout.simulation.pairing import METRICS, Outcome

_NEGLIGIBLE = 0.01


def render_trial(outcomes: Mapping[str, Outcome], experiment: Experiment, days: float) -> str:
    users = experiment.arms[experiment.control].users
    about = f"{counted(users, 'simulated user')}, each in every arm, for {days:g} days"
    caution = Sentence(
        "The same rows are read here as a real experiment: each copy of a user is another person. This "
        "shows what a real test with this many users in each arm could tell. For the effect itself, believe "
        "the paired figures above.",
        "warning",
    )
    # A second verdict, from a noisier reading of the same rows, would only argue with the first.
    verdicts = (
        tested.headline(experiment),
        tested.next_step(experiment),
        tested.figure_to_believe(experiment),
    )
    unpaired = [block for block in tested.results(experiment) if block not in verdicts]
    sections = [
        Section("", list(_paired(outcomes))),
        Section("Appendix: as a real A/B test would see it", [caution, *unpaired], folded=True),
    ]
    return page("Closed-loop trial", about, sections, simulated=True)


def headline(outcomes: Mapping[str, Outcome]) -> Headline:
    control, clicks = quoted(next(iter(outcomes))), _click_changes(outcomes)
    text = " ".join(
        f"Expected clicks in {quoted(name)}: {with_interval(c, signed)}." for name, c in clicks.items()
    )
    clear = [name for name, change in clicks.items() if _is_clear(change)]
    if not clear:
        return Headline(
            f"In this simulation, no arm clearly differs from {control} in clicks.", text, "unsure"
        )
    best = max(clear, key=lambda name: clicks[name].value)
    tone: Tone = "good" if clicks[best].value > 0 else "bad"
    more = "more" if tone == "good" else "fewer"
    return Headline(f"In this simulation, {quoted(best)} gets {more} clicks than {control}.", text, tone)


def figure_to_believe() -> Card:
    return Card(
        "Which figure to believe",
        "Believe the paired change in expected clicks.",
        "It adds up the true chances of a click, for the same users in every arm, so it is the least noisy.",
    )


def size_verdict(outcomes: Mapping[str, Outcome]) -> Card:
    """Whether the trial settles every arm: its change is clear, or is too small to matter."""
    label, clicks = "Is the trial large enough?", _click_changes(outcomes)
    settled = [
        name
        for name, change in clicks.items()
        if _is_clear(change) or (change.above(-_NEGLIGIBLE) and change.below(_NEGLIGIBLE))
    ]
    limit = f"{_NEGLIGIBLE:.0%}"
    if unsettled := [quoted(name) for name in list(outcomes)[1:] if name not in settled]:
        text = f"A change of {limit} is neither shown nor ruled out. Simulate more rows or more trial days."
        return Card(label, f"The trial is too small to judge {listed(unsettled)}.", text)
    return Card(label, "The trial is large enough.", f"Every arm's change is clear, or is under {limit}.")


def _click_changes(outcomes: Mapping[str, Outcome]) -> dict[str, Estimate]:
    return {name: change for name, arm in outcomes.items() if (change := arm.changes.get("expected_clicks"))}


def _is_clear(change: Estimate) -> bool:
    return change.above(0) or change.below(0)


def table(outcomes: Mapping[str, Outcome]) -> TableBlock:
    rows = []
    for name, arm in outcomes.items():
        clicks, repeats = number(arm.metrics["clicks"]), percent(arm.metrics["repeat_rate"])
        gains = (with_interval(arm.changes.get(metric), signed) for metric in ("clicks", "expected_clicks"))
        rows.append((short(name), clicks, *gains, repeats))
    return TableBlock(
        "Simulated users, each compared with themselves",
        ("Arm", METRICS["clicks"], "Change", "Expected change", METRICS["repeat_rate"]),
        rows,
        "The 95% intervals are paired, and allow for the number of arms.",
    )


def _paired(outcomes: Mapping[str, Outcome]) -> Iterator[Block]:
    yield headline(outcomes)
    yield figure_to_believe()
    yield size_verdict(outcomes)
    yield table(outcomes)
    control, *others = outcomes
    series = [
        Series(
            short(name),
            [Mark(METRICS[m], c.value, c.low, c.high) for m, c in outcomes[name].changes.items() if c],
        )
        for name in others
    ]
    if not any(each.marks for each in series):
        return
    yield Chart(
        f"Paired change against '{short(control)}'",
        "Every arm meets the same users, sessions, candidates and luck.",
        list(METRICS.values()),
        {"": series},
        y_title="Relative change",
        kind="dots",
        reference=0,
        note="Simulated users follow formulas. This says nothing of how strongly your own users tire.",
    )
