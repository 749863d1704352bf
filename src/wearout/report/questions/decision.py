"""The one rule that decides what to do: serve the ranker, the rules, both, or neither."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wearout.diagnosis.policy_search.results import PolicyAdvice, RuleFields
from wearout.evaluation.results import ComparisonResults
from wearout.report.questions.answers import Answers
from wearout.report.wording import capitalized, counted, interval, percent, roughly, signed

RANKER = "Ranker"

_LONGEST_RULE = 240
"""In characters. A rule may list thousands of values, and the policy file has them all."""


@dataclass(frozen=True)
class Decision:
    """What to do, given a diagnosis and, from `run`, a ranker's comparison with production."""

    answers: Answers
    comparison: ComparisonResults | None = None
    log_arguments: Sequence[str] = ()
    """The log's paths and options, as `run` takes them. A page may be shared, and so is given none."""

    @property
    def policy(self) -> PolicyAdvice:
        return self.answers.results.policy

    @property
    def uses_rules(self) -> bool:
        return bool(self.policy.rules)

    @property
    def uses_ranker(self) -> bool:
        return self.comparison is not None and self.comparison.beats_baseline

    @property
    def title(self) -> str:
        rules = counted(len(self.policy.rules), "rule")
        if self.comparison and self.uses_ranker:
            # Beating a stand-in does not show that the ranker beats what is live.
            is_proven = self.comparison.baseline_role == "production"
            action = "Serve the ranker" if is_proven else "Test the ranker against production"
            if self._rules_may_lose:
                return f"{action}, and test {rules} with it."
            return f"{action}, with {rules if self.uses_rules else 'no rules'}."
        if self.uses_rules:
            return f"Keep production's ranker, and {'test' if self._rules_may_lose else 'add'} {rules}."
        return self._without_change()[0]

    @property
    def points(self) -> dict[str, str]:
        """The grounds for the decision, by label: the ranker's gain, the rules and theirs, and advice."""
        rules = [f"{rule_in_words(rule)}." for rule in self.policy.rules]
        points = {RANKER: self.ranker_sentence}
        if len(rules) == 1:
            points["Rule"] = f"{rules[0]} {self.rules_sentence}"
        else:
            points |= {f"Rule {number}": rule for number, rule in enumerate(rules, 1)}
            points["Rules"] = self.rules_sentence
        points["Advice"] = " ".join(self.advice())
        return {label: text for label, text in points.items() if text}

    @property
    def ranker_sentence(self) -> str:
        """How the ranker does against production. It is empty if none was trained."""
        return self.comparison.conclusion.removeprefix("Keep production. ") if self.comparison else ""

    @property
    def rules_sentence(self) -> str:
        """What the rules gain, or why there are none."""
        change = self.policy.expected_change
        if self.uses_rules:
            subject = "The rule is" if len(self.policy.rules) == 1 else "The rules are"
            return (
                f"{subject} expected to get {percent(change.value)} more clicks than production in the week "
                f"after the log (95% interval {interval(change, signed)})."
            )
        if self.answers.clicks_only:
            return ""
        if self.answers.tiring:
            return "No rule was found that clearly gains clicks."
        if self.answers.lead.is_open:
            return "This log cannot show that a rule would help."
        return "Nothing here calls for a rule."

    def advice(self) -> Iterator[str]:
        """What to bear in mind, or what to do next if nothing should be served."""
        if not (self.uses_ranker or self.uses_rules):
            yield from filter(None, [self._without_change()[1]])
            return
        if self.uses_ranker and not self.answers.tiring and not self.answers.clicks_only:
            yield "The ranker also learns taste, so its gain is no sign of fatigue."
        if self.uses_ranker and self.answers.only_volume_tires:
            yield "The ranker shows users as much as before, so its gain does not come from easing volume."
        if self.uses_rules and not self.answers.tiring:
            yield "A rule can gain clicks without a verdict of fatigue, by making room for better items."
        if self.uses_ranker and self.uses_rules:
            yield "The two gains overlap, so do not add them."
        if self._rules_may_lose:
            yield "Rules could also lose clicks here, so start with an A/B test."
        else:
            yield "Confirm the gain in an A/B test."

    def command(self, folder: Path = Path()) -> str:
        """The next command, for results that are saved in `folder`. It is empty if there is none to run."""
        if self.uses_ranker or self.uses_rules:
            model = _argument(folder / "model") if self.uses_ranker else "upstream"
            policy = f" --policy {_argument(folder / 'policy.toml')}" if self.uses_rules else ""
            return f"wearout serve {model}{policy}"
        log = shlex.join(self.log_arguments) or "LOG"
        return f"wearout run {log} --out {_argument(folder)}" if self._ranker_is_worth_trying else ""

    @property
    def _rules_may_lose(self) -> bool:
        """The search also suggests rules whose gain is likely, but not certain."""
        return self.uses_rules and not self.policy.expected_change.above(0)

    @property
    def _ranker_is_worth_trying(self) -> bool:
        return self.comparison is None and bool(self.answers.tiring) and not self.answers.only_volume_tires

    def _without_change(self) -> tuple[str, str]:
        """The title and the advice, where neither the ranker nor a rule should be served."""
        if self._ranker_is_worth_trying:
            with_log = "" if self.log_arguments else " with this log and its options in place of LOG"
            return (
                "Keep production for now, and try a ranker.",
                "A ranker can demote just the items that each user is tired of. To train one and forecast "
                f"its gain, run the command below{with_log}.",
            )
        if self.answers.clicks_only:
            return (
                "Keep production, and log impressions too.",
                "Record a row for every item shown, clicked or not, and run this again.",
            )
        if self.answers.only_volume_tires:
            return (
                "Keep production, or test showing less.",
                "Showing less gives up clicks at once. Only an A/B test can tell if it keeps more users.",
            )
        if (most := self.answers.cost_of_rare_repeats) is not None:
            return (
                "Keep production: repeats are too rare to matter.",
                f"Even if users tire of them, they cost at most {percent(most)} of clicks.",
            )
        answer = self.answers.lead.answer
        if answer == "confounded":
            return (
                "Keep production, and run an experiment.",
                "A larger log would not settle it. Cap repeats for a random share of users, record each "
                "user's 'arm', and give that log to 'wearout abtest'.",
            )
        if answer == "unknown":
            times = self.answers.item.fatigue.data_needed
            more = (
                f"About {roughly(times)} times as many users would probably" if times else "A larger log may"
            )
            return "Keep production, and collect more data.", f"{more} give a verdict on repeats."
        if self.answers.tiring:
            return (
                "Keep production for now.",
                "Run this again on a larger log, which can show a smaller gain.",
            )
        return "Keep production as it is.", ""


def rule_in_words(fields: RuleFields) -> str:
    words = fields.rule.in_words()
    if len(words) > _LONGEST_RULE:
        words = words[:_LONGEST_RULE] + "\N{HORIZONTAL ELLIPSIS}"
    return capitalized(words)


def _argument(path: Path) -> str:
    """A path as one shell word, which cannot be taken for an option."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
