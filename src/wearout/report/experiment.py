"""The report's blocks for an A/B test. The terminal and abtest.json give the same sentences."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from wearout.experiments.experiment import Experiment
from wearout.experiments.statistics import Change
from wearout.experiments.user_metrics import METRICS
from wearout.report.blocks import Block, Card, Chart, Headline, Mark, Sentence, Series, TableBlock
from wearout.report.raw_charts import breakdown_chart, not_drawn
from wearout.report.wording import (
    counted,
    interval,
    listed,
    number,
    outlier_warning,
    percent,
    quoted,
    roughly,
    short,
    signed,
    with_interval,
)

_SHARES = ("click_rate", "repeat_rate", "return_rate")


def headline(experiment: Experiment) -> Headline:
    """Which arms clearly differ from the control in clicks, or why the test cannot be trusted."""
    control = short(experiment.control)
    if experiment.users_seem_missing:
        return Headline(
            "Some users are missing from the log, so do not trust this test yet.",
            "Users who got only pushes or other messages are much rarer in one arm. Those whom it sent "
            "nothing have no rows, which makes the arm look better than it is. List everyone who was "
            "assigned, with --assignments FILE.",
            "bad",
        )
    if not experiment.sizes_as_planned:
        sizes = "; ".join(
            f"'{short(name)}' has {counted(arm.users, 'user')}, planned as {percent(arm.planned_share)}"
            for name, arm in experiment.arms.items()
        )
        remedy = "" if experiment.counts_everyone_assigned else " (list everyone with --assignments FILE)"
        return Headline(
            "The arms are not the planned sizes, so do not trust this test yet.",
            f"{sizes}. Chance does not explain that (p {_p(experiment.sizes_p_value)}). Either users were "
            f"lost from one arm{remedy}, or the plan was different: give it with --planned ARM=SHARE.",
            "bad",
        )
    changes = _click_changes(experiment)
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


def next_step(experiment: Experiment) -> Card | None:
    """Whether to launch an arm, keep the control or test on. None if the test cannot be trusted."""
    if not _is_sound(experiment):
        return None
    label, control, changes = "What to do now", quoted(experiment.control), _click_changes(experiment)
    clear = {name: change.difference.value for name, change in changes.items() if change.significant}
    if better := [name for name, gain in clear.items() if gain > 0]:
        best = max(better, key=clear.__getitem__)
        text = "It clearly gets more clicks than the control."
        if len(better) > 1:
            text = "It has the largest gain, though the test compares each arm with the control alone."
        if moved := _clear_side_effects(experiment.arms[best].changes):
            title = f"Weigh the side effects before you launch {quoted(best)}."
            return Card(label, title, f"{text} It also changes {listed(moved)}.")
        return Card(label, f"Launch {quoted(best)}.", text)
    if clear and len(clear) == len(changes):
        return Card(label, f"Keep {control}.", "Every other arm clearly loses clicks.")
    if experiment.power and experiment.power.large_enough:
        return Card(label, f"Clicks give no reason to leave {control}.", "No arm clearly gains any.")
    return Card(
        label,
        "Test on more users before you decide.",
        "Choose how many in advance: stopping at the first clear result makes false alarms likelier.",
    )


def figure_to_believe(experiment: Experiment) -> Card:
    """Which of the page's figures answers the question, and why others may seem to disagree."""
    label = "Which figure to believe"
    if not _is_sound(experiment):
        return Card(label, "Believe none of these figures yet.", "The arms hold different kinds of users.")
    changes, reasons = _click_changes(experiment), []
    if experiment.counts_everyone_assigned:
        title = "Believe the change in clicks per assigned user."
        idle = sum(arm.users_without_rows for arm in experiment.arms.values())
        reasons.append(
            f"It counts everyone assigned{f', including {idle:,} who saw nothing' if idle else ''}."
        )
    else:
        title = "Believe the change in clicks per user."
        reasons.append(
            "It counts only users who appear in the log. If an arm can show a user nothing, as by holding "
            "back pushes, list everyone assigned with --assignments FILE."
        )
    if removed := [change.variance_removed for change in changes.values() if change.unadjusted]:
        reasons.append(
            "It allows for each user's earlier activity (CUPED), which removes "
            f"{percent(sum(removed) / len(removed))} of the variance, so it differs from "
            "what the plain means suggest."
        )
    if lone := experiment.clicks_without_impression:
        reasons.append(
            f"It leaves out {counted(lone, 'click')} with no impression. An arm that shows less can "
            "therefore seem to lose clicks that only moved elsewhere."
        )
    if experiment.results_expired:
        reasons.append("It lacks the test's first days, which have expired: serve with a longer --keep-days.")
    if experiment.shares_changed:
        reasons.append(
            "The arms' shares changed during the test, so it compares users who joined at the same stage. "
            "The plain means do not."
        )
    for name, clicks in changes.items():
        rate = experiment.arms[name].changes.get("click_rate")
        agrees = rate and clicks.significant and rate.difference.value * clicks.difference.value > 0
        if rate and rate.significant and not agrees:
            reasons.append(
                f"The click rate {'rose' if rate.difference.value > 0 else 'fell'} in {quoted(name)}, but a "
                "rate also moves with how much is shown."
            )
    return Card(label, title, " ".join(reasons))


def size_verdict(experiment: Experiment) -> Card | None:
    """Whether the test has enough users, and how many more it needs. None if it cannot be trusted anyway."""
    label, power = "Is the test large enough?", experiment.power
    if not _is_sound(experiment):
        return None
    if power is None:
        return Card(
            label, "The test is too small.", "It has too few users or clicks to say how many it needs."
        )
    effect = f"{power.effect * 100:.3g}%"
    reach = f"It can detect a change of {percent(power.detectable)} in clicks, with 80% power."
    if power.large_enough:
        return Card(label, f"The test is large enough to find a change of {effect}.", reach)
    text = (
        f"{reach} For {effect} it needs about {roughly(power.more_users)} more users, observed for as long."
    )
    if any(change.significant for change in _click_changes(experiment).values()):
        title = "The direction is clear, but the test is too small to say by how much."
        return Card(label, title, f"Go by the interval. {text}")
    return Card(label, f"The test is too small to find a change of {effect}.", text)


def side_effects(experiment: Experiment) -> Card | None:
    """How the return rate and the outcomes changed. None if there are none, or the test cannot be trusted."""
    titles = _titles(experiment)
    sentences = [
        f"{titles[metric]} in {quoted(name)}: {_change_in_words(change)}."
        for name, arm in experiment.arms.items()
        for metric, change in arm.changes.items()
        if _is_side_effect(metric)
    ]
    if not sentences or not _is_sound(experiment):
        return None
    clear = dict.fromkeys(
        each for arm in experiment.arms.values() for each in _clear_side_effects(arm.changes)
    )
    title = f"The arms clearly differ in {listed(list(clear))}." if clear else "No side effect is clear."
    return Card("Return rate and outcomes", title, " ".join(sentences))


def cards(experiment: Experiment) -> dict[str, Card]:
    """The advice on a test, under the keys that it has in abtest.json."""
    made = {
        "next_step": next_step(experiment),
        "figure": figure_to_believe(experiment),
        "size": size_verdict(experiment),
        "side_effects": side_effects(experiment),
    }
    return {key: card for key, card in made.items() if card}


def _is_side_effect(metric: str) -> bool:
    return metric == "return_rate" or metric not in METRICS


def _clear_side_effects(changes: Mapping[str, Change]) -> list[str]:
    return [
        "the return rate" if metric == "return_rate" else quoted(metric)
        for metric, change in changes.items()
        if _is_side_effect(metric) and change.significant
    ]


def _is_sound(experiment: Experiment) -> bool:
    return experiment.sizes_as_planned and not experiment.users_seem_missing


def _click_changes(experiment: Experiment) -> dict[str, Change]:
    return {name: arm.changes["plays"] for name, arm in experiment.arms.items() if "plays" in arm.changes}


def _titles(experiment: Experiment) -> dict[str, str]:
    metrics = experiment.arms[experiment.control].metrics
    return {metric: METRICS.get(metric, f"{quoted(metric)} per user") for metric in metrics}


def _change_in_words(change: Change | None) -> str:
    """The relative change or, where that has no interval, the difference."""
    if change is None or (change.relative and (change.relative.low is not None or change.p_value is None)):
        return with_interval(change.relative if change else None, signed)
    return f"a difference of {with_interval(change.difference, number)}"


def results(experiment: Experiment) -> Iterator[Block]:
    """The whole report."""
    yield headline(experiment)
    yield from cards(experiment).values()
    if experiment.outsized_users:
        yield Sentence(outlier_warning(experiment.outsized_users, experiment.outsized_rows), "warning")
    others = {name: arm for name, arm in experiment.arms.items() if name != experiment.control}
    control = experiment.arms[experiment.control]
    long_titles = _titles(experiment)
    titles = {
        metric: title.partition(":")[0] if metric in METRICS else title
        for metric, title in long_titles.items()
    }
    series = [Series(short(name), list(_marks(arm.changes, titles))) for name, arm in others.items()]
    drawn = {mark.x for each in series for mark in each.marks}
    changes = [(titles[metric], change) for arm in others.values() for metric, change in arm.changes.items()]
    clear = [title for title, change in changes if change.significant]
    sentence = f"Significant at the 5% level: {len(clear)} of {len(changes)} differences"
    sentence += f", in {listed(list(dict.fromkeys(clear)))}." if clear else "."
    if any(each.marks for each in series):
        yield Chart(
            f"Change against '{short(experiment.control)}'",
            sentence,
            [title for title in titles.values() if title in drawn],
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
                _change_in_words(change),
                _p(change.p_value if change else None).lstrip("= "),
            )
            rows.append((long_titles[metric], *tested, *values))
        note = "As in FRec's Table 6, with users as the unit. Lower Concentration means more variety."
        if any(change.unadjusted for change in arm.changes.values()):
            note += " The changes allow for earlier activity; the arms' own columns are plain means."
        if len(others) > 1:
            note += " Intervals and p-values allow for the number of arms (Bonferroni)."
        header = ("Metric", "Change", "p", short(experiment.control), short(name))
        yield TableBlock(f"{quoted(name)} against {quoted(experiment.control)}", header, rows, note)
    yield from _checks(experiment)
    yield from undrawn


def _marks(changes: Mapping[str, Change], titles: Mapping[str, str]) -> Iterator[Mark]:
    """The changes to draw. A rare outcome's interval would squeeze all others, so it stays in the table."""
    for metric, change in changes.items():
        if (relative := change.relative) is None:
            continue
        is_vague = relative.low is None or relative.high is None or relative.high - relative.low > 2
        if metric in METRICS or change.significant or not is_vague:
            yield Mark(titles[metric], relative.value, relative.low, relative.high)


def _checks(experiment: Experiment) -> Iterator[Block]:
    rows = [
        (short(name), f"{arm.users:,}", f"{arm.users_without_rows:,}", percent(arm.planned_share))
        for name, arm in experiment.arms.items()
    ]
    fit = "fit" if experiment.sizes_as_planned else "do not fit"
    note = f"The sizes {fit} the plan (chi-square, p {_p(experiment.sizes_p_value)})."
    yield TableBlock(
        "Sizes of the arms", ("Arm", "Users", "Shown nothing", "Planned share"), rows, note, narrow=True
    )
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
