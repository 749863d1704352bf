"""The report page for a simulated trial: the paired comparison, then the same rows as an A/B test."""

from collections.abc import Iterator, Mapping

from wearout.experiments.experiment import Experiment
from wearout.report import experiment as tested
from wearout.report.blocks import Block, Chart, Headline, Mark, Section, Sentence, Series, TableBlock, Tone
from wearout.report.page import page
from wearout.report.wording import counted, number, percent, short, signed, with_interval
from wearout.simulation.pairing import METRICS, Outcome


def render_trial(outcomes: Mapping[str, Outcome], experiment: Experiment, days: float) -> str:
    users = experiment.arms[experiment.control].users
    about = f"{counted(users, 'simulated user')}, each in all {len(outcomes)} arms, for {days:g} days"
    caution = Sentence(
        "The same rows, read as a real experiment is: each copy of a user counts as another person. "
        "The intervals show what a real test with this many users in each arm could tell.",
        "note",
    )
    sections = [
        Section("", list(_paired(outcomes))),
        Section("As an A/B test would see it", [caution, *tested.results(experiment)]),
    ]
    return page("Closed-loop trial", about, sections, simulated=True)


def headline(outcomes: Mapping[str, Outcome]) -> Headline:
    control = short(next(iter(outcomes)))
    clicks = {name: change for name, arm in outcomes.items() if (change := arm.changes.get("clicks"))}
    text = " ".join(f"Clicks in '{short(name)}': {with_interval(c, signed)}." for name, c in clicks.items())
    clear = [name for name, change in clicks.items() if change.above(0) or change.below(0)]
    if not clear:
        return Headline(
            f"In this simulation, no arm clearly differs from '{control}' in clicks.", text, "unsure"
        )
    best = max(clear, key=lambda name: clicks[name].value)
    tone: Tone = "good" if clicks[best].value > 0 else "bad"
    more = "more" if tone == "good" else "fewer"
    return Headline(f"In this simulation, '{short(best)}' gets {more} clicks than '{control}'.", text, tone)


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
        "The expected change adds up the true chances of a click, so it holds less luck. "
        "The 95% intervals are paired, and allow for the number of arms.",
    )


def _paired(outcomes: Mapping[str, Outcome]) -> Iterator[Block]:
    yield headline(outcomes)
    yield table(outcomes)
    control, *others = outcomes
    series = [
        Series(
            short(name),
            [Mark(METRICS[m], c.value, c.low, c.high) for m, c in outcomes[name].changes.items() if c],
        )
        for name in others
    ]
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
