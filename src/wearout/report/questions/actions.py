"""The section "What do we do now?": the command, the rules and their file, and the ranker's gain."""

from collections.abc import Iterator

from wearout.diagnosis.policy_search.results import PolicyAdvice
from wearout.report import comparison
from wearout.report.blocks import Block, Bullets, Headline, Section, Sentence, Snippet, TableBlock
from wearout.report.questions.decision import Decision, rule_in_words
from wearout.report.wording import percent, roughly, short, signed, with_interval


def section(decision: Decision) -> Section:
    return Section("What do we do now?", list(_blocks(decision)))


def _blocks(decision: Decision) -> Iterator[Block]:
    policy = decision.policy
    yield Headline(decision.title, decision.summary)
    if decision.uses_rules:
        yield _rules_table(policy)
        note = "It is saved beside this report. A server picks up edits to it."
        yield Snippet("policy.toml", policy.to_toml().rstrip(), note)
    if decision.uses_rules or decision.uses_ranker:
        yield Snippet("The command", decision.command(), _command_note(decision))
    if found := decision.comparison:
        yield from comparison.gain_charts(found)
    if caveats := list(_caveats(decision)):
        yield Bullets("Before you rely on it", caveats)
    if policy.volume_limits:
        yield _volume_table(policy)
    for cap in policy.production_caps:
        reset = ", afresh at midnight UTC" if cap.calendar_day else ""
        yield Sentence(f"Production seems to have this cap already{reset}. {rule_in_words(cap)}.", "note")


def _command_note(decision: Decision) -> str:
    note = (
        "Run it in the folder that holds this report. Add --history LOG to load what users have seen so far, "
        "and --items FILE if the items' columns are in a file of their own."
    )
    if not decision.uses_ranker:
        note += " 'upstream' keeps your ranker's order: send its score with each candidate, as 'base_score'."
    return note


def _rules_table(policy: PolicyAdvice) -> TableBlock:
    outcomes = list(policy.outcome_changes)
    rows = [
        (
            rule_in_words(rule),
            "Leaves out" if rule.action == "drop" else "Puts last",
            percent(rule.impressions_held),
            with_interval(rule.expected_change, signed),
            *(with_interval(rule.outcome_changes.get(name), signed) for name in outcomes),
        )
        for rule in policy.rules
    ]
    note = "Changes are against production, in the week after the log."
    if len(rows) > 1:
        changes = (policy.expected_change, *policy.outcome_changes.values())
        cells = (with_interval(each, signed) for each in changes)
        rows.append(("All together", "", percent(policy.impressions_held), *cells))
        note += " A rule's row is what it adds to the others."
    if outcomes:
        note += " For outcomes that do not follow a click, such as hides, they rest on associations."
    header = ("Rule", "Action", "Impressions held", "Clicks", *map(short, outcomes))
    return TableBlock("The rules", header, rows, note, marked=len(rows) - 1 if len(rows) > 1 else None)


def _caveats(decision: Decision) -> Iterator[str]:
    policy, found = decision.policy, decision.comparison
    if found and decision.uses_ranker:
        yield f"The ranker: {found.covers[0].lower()}{found.covers[1:]}"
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


def _volume_table(policy: PolicyAdvice) -> TableBlock:
    outcomes = list(policy.volume_limits[0].outcomes_saved)
    rows = [
        (
            rule_in_words(limit),
            percent(limit.messages_held),
            with_interval(limit.expected_change, signed),
            roughly(limit.clicks_given_up),
            *(roughly(limit.outcomes_saved.get(name, 0)) for name in outcomes),
            roughly(limit.users_per_arm) if limit.users_per_arm else with_interval(None),
        )
        for limit in policy.volume_limits
    ]
    saved = (f"Less {short(name)} a week" for name in outcomes)
    header = ("Limit", "Messages held", "All clicks", "Clicks given up a week", *saved, "Users per arm")
    note = (
        "Each limit is on its own. Sending less may also keep more users, which a log cannot show: an "
        f"experiment of {policy.volume_limits[0].experiment_days:.0f} days with that many users would. The "
        "outcomes rest on associations."
    )
    return TableBlock("Sending fewer messages: a trade-off to test", header, rows, note)
