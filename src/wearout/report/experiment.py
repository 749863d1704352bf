"""The report's blocks for an A/B test."""

from collections.abc import Iterator
from dataclasses import replace

from wearout.experiments.experiment import METRICS, Experiment
from wearout.report.blocks import Block, Chart, Headline, Mark, Sentence, Series, TableBlock
from wearout.report.curves import breakdown_chart, not_drawn
from wearout.report.summary import outlier_warning
from wearout.report.wording import (
    counted,
    interval,
    listed,
    number,
    percent,
    quoted,
    short,
    signed,
    with_interval,
)

_SHARES = ("click_rate", "repeat_rate")


def headline(experiment: Experiment) -> Headline:
    control = short(experiment.control)
    if not experiment.sizes_as_planned:
        sizes = "; ".join(
            f"'{short(name)}' has {counted(arm.users, 'user')}, planned as {percent(arm.planned_share)}"
            for name, arm in experiment.arms.items()
        )
        return Headline(
            "The arms are not the planned sizes, so do not trust this test yet.",
            f"{sizes}. Chance does not explain that (p {_p(experiment.sizes_p_value)}). Either users were "
            "lost from one arm, or the plan was different: give it with --planned ARM=SHARE.",
            "bad",
        )
    changes = {name: arm.changes["plays"] for name, arm in experiment.arms.items() if "plays" in arm.changes}
    text = " ".join(
        f"Clicks per user in {quoted(name)}: {signed(c.relative.value)} "
        f"(95% interval {interval(c.relative, signed)})."
        if c.relative and c.relative.low is not None
        else f"Clicks per user in {quoted(name)} differ by {with_interval(c.difference, number)}."
        for name, c in changes.items()
    )
    if not any(change.p_value is not None for change in changes.values()):
        return Headline("There are too few users to compare the arms.", text, "unsure")
    clear = [name for name, change in changes.items() if change.significant]
    if not clear:
        return Headline(f"No arm clearly differs from '{control}' in clicks.", text, "unsure")
    better = [name for name in clear if changes[name].difference.value > 0]
    named = listed([quoted(name) for name in better or clear])
    verb = "gets" if len(better or clear) == 1 else "get"
    if better:
        return Headline(f"{named} {verb} more clicks than '{control}'.", text, "good")
    return Headline(f"{named} {verb} fewer clicks than '{control}'.", text, "bad")


def results(experiment: Experiment) -> Iterator[Block]:
    yield headline(experiment)
    yield from outlier_warning(experiment.outsized_users, experiment.outsized_rows)
    others = {name: arm for name, arm in experiment.arms.items() if name != experiment.control}
    control = experiment.arms[experiment.control]
    titles = {metric: METRICS[metric].partition(":")[0] for metric in control.metrics}
    series = [
        Series(
            short(name),
            [Mark(titles[m], r.value, r.low, r.high) for m, c in arm.changes.items() if (r := c.relative)],
        )
        for name, arm in others.items()
    ]
    changes = [(titles[metric], change) for arm in others.values() for metric, change in arm.changes.items()]
    clear = [title for title, change in changes if change.significant]
    sentence = f"Significant at the 5% level: {len(clear)} of {len(changes)} differences"
    sentence += f", in {listed(list(dict.fromkeys(clear)))}." if clear else "."
    if any(each.marks for each in series):
        yield Chart(
            f"Change against '{short(experiment.control)}'",
            sentence,
            list(titles.values()),
            {"": series},
            y_title="Relative change",
            kind="dots",
            reference=0,
            note=(
                "Clicks per user decide the test. Of the other "
                "metrics, one in twenty will look significant by chance."
            ),
        )
    # With the control last, each arm has the same colour in both charts.
    lines = sorted(experiment.fatigue_curve.lines, key=lambda line: line.name == experiment.control)
    if not (undrawn := not_drawn([experiment.fatigue_curve])):
        yield breakdown_chart(replace(experiment.fatigue_curve, lines=tuple(lines)))
    for name, arm in others.items():
        rows = []
        for metric, mean in arm.metrics.items():
            spell, change = percent if metric in _SHARES else number, arm.changes.get(metric)
            values = (with_interval(control.metrics[metric], spell), with_interval(mean, spell))
            tested = (
                with_interval(change.relative if change else None, signed),
                _p(change.p_value if change else None).lstrip("= "),
            )
            rows.append((METRICS[metric], *tested, *values))
        note = "As in FRec's Table 6, with users as the unit. Lower Concentration means more variety."
        if len(others) > 1:
            note += " Intervals and p-values allow for the number of arms (Bonferroni)."
        header = ("Metric", "Change", "p", short(experiment.control), short(name))
        yield TableBlock(f"{quoted(name)} against {quoted(experiment.control)}", header, rows, note)
    yield from _checks(experiment)
    yield from undrawn


def _checks(experiment: Experiment) -> Iterator[Block]:
    rows = [
        (short(name), f"{arm.users:,}", percent(arm.planned_share)) for name, arm in experiment.arms.items()
    ]
    fit = "fit" if experiment.sizes_as_planned else "do not fit"
    note = f"The sizes {fit} the plan (chi-square, p {_p(experiment.sizes_p_value)})."
    yield TableBlock("Sizes of the arms", ("Arm", "Users", "Planned share"), rows, note, narrow=True)
    if crossing := experiment.users_in_several_arms:
        yield Sentence(
            f"Seen in several arms, and counted in their first: {counted(crossing, 'user')}.", "warning"
        )
    if armless := experiment.users_without_arm:
        yield Sentence(f"In no arm, and left out: {counted(armless, 'user')}.", "note")
    measured = experiment.arms[experiment.control].metrics
    for metric, text in (
        ("usage", "Usage needs a 'dwell'"),
        ("concentration", "#Category and Concentration need a 'category'"),
    ):
        if metric not in measured:
            yield Sentence(f"{text} column.", "note")


def _p(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else "< 0.001" if value < 0.001 else f"= {value:.3f}"
