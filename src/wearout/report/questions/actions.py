"""The section "What do we do now?": the command, the rules and their file, and the ranker's gain."""

from collections.abc import Iterator, Sequence

from wearout.diagnosis.exposure import VOLUME
from wearout.diagnosis.policy_search.results import PolicyAdvice, VolumeLimit
from wearout.report import comparison
from wearout.report.blocks import Block, Bullets, Card, Section, Sentence, Snippet, TableBlock
from wearout.report.questions.answers import Answers
from wearout.report.questions.decision import Decision, rule_in_words
from wearout.report.questions.where import is_worth_watching
from wearout.report.wording import percent, quoted, roughly, signed, uncapitalized, with_interval


def section(decision: Decision) -> Section:
    return Section("What do we do now?", list(_blocks(decision)))


def _blocks(decision: Decision) -> Iterator[Block]:
    policy = decision.policy
    yield Card("", decision.title, points=decision.points, command=decision.command())
    if decision.uses_rules or decision.uses_ranker:
        yield Sentence(_command_note(decision), "note")
    if decision.uses_rules:
        yield _rules_table(policy)
        note = "It is saved beside this report. A server picks up edits to it."
        yield Snippet("policy.toml", policy.to_toml().rstrip(), note)
    if found := decision.comparison:
        yield from comparison.gain_charts(found)
    if caveats := list(_caveats(decision)):
        yield Bullets("Before you rely on it", caveats)
    if limits := limits_worth_testing(decision.answers):
        yield volume_table("Sending fewer messages: a trade-off to test", limits)
    for cap in policy.production_caps:
        words = uncapitalized(rule_in_words(cap)) + ", afresh at midnight UTC" * cap.calendar_day
        yield Sentence(f"Production seems to apply a cap already: {words}.", "note")


def limits_worth_testing(answers: Answers) -> list[VolumeLimit]:
    """The limits that may buy something: they save an outcome, or volume lowers clicks there."""
    volume = next((each for each in answers.findings if each.key == VOLUME), None)
    surfaces = {p.value: p for p in volume.places if p.column == "surface"} if volume else {}

    def eases_volume(limit: VolumeLimit) -> bool:
        places = [surfaces[name] for name in limit.where.get("surface", ()) if name in surfaces]
        if not places:
            return volume is not None and volume.tires
        return any(place.tires or is_worth_watching(place) for place in places)

    return [
        each for each in answers.results.policy.volume_limits if each.outcomes_saved or eases_volume(each)
    ]


def _command_note(decision: Decision) -> str:
    note = (
        "Run the command in the folder that holds this report. Add --history LOG to load what users have "
        "seen so far, and --items FILE if the items' columns are in a file of their own."
    )
    if not decision.uses_ranker:
        note += " 'upstream' keeps your ranker's order: send its score with each candidate, as 'base_score'."
    return note


def _rules_table(policy: PolicyAdvice) -> TableBlock:
    outcomes = list(policy.outcome_changes)
    rows = [
        (
            rule_in_words(rule),
            with_interval(rule.expected_change, signed),
            *(with_interval(rule.outcome_changes.get(name), signed) for name in outcomes),
            percent(rule.impressions_held),
            "Left out" if rule.action == "drop" else "Put last",
        )
        for rule in policy.rules
    ]
    note = "Changes are against production, in the week after the log."
    if len(rows) > 1:
        changes = (policy.expected_change, *policy.outcome_changes.values())
        cells = (with_interval(each, signed) for each in changes)
        rows.append(("All together", *cells, percent(policy.impressions_held), ""))
        note += " A rule's row is what it adds to the others."
    if outcomes:
        note += " For outcomes that need no click, such as hides, they rest on correlations in the log."
    header = ("Rule", "Clicks", *map(quoted, outcomes), "Impressions affected", "They are")
    return TableBlock("The rules", header, rows, note, marked=len(rows) - 1 if len(rows) > 1 else None)


def _caveats(decision: Decision) -> Iterator[str]:
    policy, found = decision.policy, decision.comparison
    if found and decision.uses_ranker:
        yield f"The ranker: {uncapitalized(found.covers)}"
    if not decision.uses_rules:
        return
    source = "extrapolated from the log's slates" if policy.replacements_measured else "assumed"
    yield (
        f"The rules were chosen on {policy.choosing_users:,} users, and forecast on "
        f"{policy.forecast_users:,} others. The appeal of the items shown instead is {source}, and the "
        "interval includes that doubt."
    )
    if any(rule.through_taste for rule in policy.rules):
        yield (
            "Part of the rules' gain is taste and not fatigue: production withdraws clicked items, so those "
            "that repeat are the ones that users like less."
        )
    if policy.users_per_arm:
        yield (
            f"To confirm the rules' gain, an A/B test as long as this log needs about "
            f"{roughly(policy.users_per_arm)} users in each arm. 'wearout serve --config' runs one."
        )


def volume_table(title: str, limits: Sequence[VolumeLimit]) -> TableBlock:
    outcomes = list(limits[0].outcomes_saved)
    rows = [
        (
            rule_in_words(limit),
            percent(limit.messages_held),
            with_interval(limit.expected_change, signed),
            roughly(-limit.clicks_given_up),
            *(roughly(-limit.outcomes_saved.get(name, 0)) for name in outcomes),
            roughly(limit.users_per_arm) if limit.users_per_arm else with_interval(None),
        )
        for limit in limits
    ]
    weekly = (f"{name} a week" for name in ("Clicks", *map(quoted, outcomes)))
    header = ("Limit", "Not sent", "Change in all clicks", *weekly, "Users per arm")
    note = (
        "Each row is one limit on its own. Sending less may also keep more users, which a log cannot show. "
        f"An A/B test of {limits[0].experiment_days:.0f} days, with that many users in each arm, could."
    )
    if outcomes:
        note += " The changes in outcomes rest on correlations in the log."
    return TableBlock(title, header, rows, note)
