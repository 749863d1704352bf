"""`Policy`: the rules that every slate must respect, and the TOML file that holds them.

This module imports no array library, because the command line's options derive from it.
"""

import re
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from datetime import timedelta
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

import tomli_w

from wearout.data.schema import HISTORY_COLUMNS, SCHEMA
from wearout.errors import InputError
from wearout.policies.durations import duration_text, microseconds, parse_duration
from wearout.policies.rule import CLICK, ITEM, LONGEST_WINDOW, MAX_COUNT, USER, Rule
from wearout.runtime.options import option

MAX_RULES, MAX_FILE_BYTES = 100, 1 << 20
LONGEST_RESERVATION = timedelta(days=7)
_OUTCOME_DELAY = timedelta(days=1)
"""An outcome is stored with its impression, so a rule that counts it reads this much further back."""
_SETTINGS = ("reserve", "similar_threshold", "decay", "decay_by")
"""The fields of a file besides its rules."""
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class Policy:
    """What a slate must respect, whatever the scores say. The default changes nothing.

    Attributes:
        cap: Shorthand for a rule named "cap": at most this many impressions of an item in `cap_minutes`.
        cap_minutes: The window of `cap`.
        cooldown_minutes: Shorthand for a rule named "cooldown": the least time between two impressions.
        decay: A score is multiplied by this for each better item of its kind in the slate.
        decay_by: The kind for `decay`: "category", or a group.
        rules: Any number of `Rule`s, up to 100.
        reserve: A time such as "10m". What a live rank returns then counts as shown, until it is reported
            or this time has passed.
        similar_threshold: The cosine similarity from which two items are near-duplicates, for rules by
            "similar". By default it is chosen from the embeddings.
    """

    cap: int | None = option(
        None, "--cap", "N", "Show an item to a user at most N times within --cap-minutes."
    )
    cap_minutes: float = option(1440.0, "--cap-minutes", "MINUTES", "The window of --cap.")
    cooldown_minutes: float | None = option(
        None, "--cooldown-minutes", "MINUTES", "The least time between two impressions of an item."
    )
    decay: float | None = option(
        None, "--decay", "FACTOR", "Scale a score by this for each better item of its kind in the slate."
    )
    decay_by: str = option("category", "--decay-by", "COLUMN", "The kind for --decay: category, or a group.")
    _: KW_ONLY
    rules: Sequence[Rule] = ()
    reserve: str | timedelta | None = None
    similar_threshold: float | None = None

    def __post_init__(self) -> None:
        self._check_shorthand()
        if not isinstance(self.rules, list | tuple) or not all(isinstance(r, Rule) for r in self.rules):
            raise InputError("'rules' must be a list of rules, such as [Rule(max=2, per='7d')].")
        _check_count(len(self.rules))
        object.__setattr__(self, "rules", tuple(self.rules))
        if self.reserve is not None:
            try:
                object.__setattr__(self, "reserve", parse_duration(self.reserve, LONGEST_RESERVATION))
            except ValueError as error:
                raise InputError(f"'reserve' {error}, not {self.reserve!r:.80}.") from None
        threshold = self.similar_threshold
        if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold <= 1):
            raise InputError(f"'similar_threshold' must be over 0 and at most 1, not {threshold!r:.80}.")
        for name, count in Counter(name for name, _ in self._with_names()).items():
            if count > 1:
                raise InputError(f"{count} rules have the name '{name}'. Give each its own 'name'.")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a policy file, such as the `policy.toml` that `diagnose` writes.

        Args:
            path: A TOML file with a `[[rule]]` table for each rule.

        Returns:
            The policy as the file is now. To follow later edits, give `Reranker` the path itself.

        Raises:
            InputError: If the file cannot be read or is not valid. The message names the rule and the field.
        """
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the policy {path}: {error.strerror}.") from None
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"The policy {path} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        try:
            document = tomllib.loads(content.decode("utf-8-sig"))
        except UnicodeError:
            raise InputError(f"The policy {path} is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"The policy {path} is not valid TOML: {error}.") from None
        try:
            return cls._from_document(document)
        except InputError as error:
            raise InputError(f"In the policy {path}: {error}") from None

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> Self:
        _check_fields(document, ("rule", *_SETTINGS))
        tables = document.pop("rule", [])
        if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            raise InputError("Each rule must be a table that begins with [[rule]], in double brackets.")
        _check_count(len(tables))
        rules = []
        for number, table in enumerate(tables, 1):
            try:
                if misplaced := table.keys() & _SETTINGS:
                    raise InputError(f"'{min(misplaced)}' belongs above the first [[rule]].")
                _check_fields(table, [field.name for field in fields(Rule)], required=("max", "per"))
                rules.append(Rule(**table))
            except InputError as error:
                name = f" ({table['name']!r:.80})" if "name" in table else ""
                raise InputError(f"rule {number}{name}: {error}") from None
        return cls(**document, rules=rules)

    def to_toml(self) -> str:
        """The text of a policy file that means the same. Shorthand is written out as rules."""
        settings: dict[str, Any] = {}
        if isinstance(self.reserve, timedelta):
            settings["reserve"] = duration_text(self.reserve)
        if self.similar_threshold is not None:
            settings["similar_threshold"] = float(self.similar_threshold)
        if self.decay is not None:
            settings |= {"decay": float(self.decay), "decay_by": self.decay_by}
        blocks = [_toml_lines(settings)] if settings else []
        blocks += ["[[rule]]\n" + _toml_lines(rule.as_table()) for rule in (*self.rules, *self._shorthand())]
        return "\n".join(blocks)

    def with_file(self, path: str | PathLike[str] | None) -> Self:
        """This policy with that of a file added, if there is one. This one's settings win."""
        if path is None:
            return self
        loaded = self.load(path)
        unset = [name for name in _SETTINGS if getattr(self, name) == getattr(Policy, name)]
        settings = {name: getattr(loaded, name) for name in unset}
        return replace(self, rules=(*loaded.rules, *self.rules), **settings)

    @cached_property
    def named_rules(self) -> dict[str, Rule]:
        """Every rule, the shorthand last, under the name that `held_by` gives."""
        return dict(self._with_names())

    @cached_property
    def groups(self) -> frozenset[str]:
        """The keys that are no column of the schema, such as `similar` or `creator`."""
        keys = {rule.by for rule in self.rules} | ({self.decay_by} if self.decay is not None else set())
        return frozenset(keys - {ITEM, USER, *SCHEMA})

    @cached_property
    def segments(self) -> frozenset[str]:
        """The columns of `where` and `count`, other than `groups` and those that past events keep anyway."""
        return self.inputs.difference(self.groups, HISTORY_COLUMNS)

    @cached_property
    def outcomes(self) -> frozenset[str]:
        """The outcomes that rules count, other than clicks."""
        return frozenset(rule.of for rule in self.rules if rule.of) - {CLICK}

    @cached_property
    def inputs(self) -> frozenset[str]:
        """The optional columns that candidates must have."""
        named = [name for rule in self.rules for name in (rule.by, *rule.where, *rule.count)]
        return frozenset(named if self.decay is None else [*named, self.decay_by]) - {ITEM, USER}

    @cached_property
    def history_inputs(self) -> frozenset[str]:
        """The optional columns of labels that past events must have."""
        return frozenset(name for rule in self.rules for name in (rule.by, *rule.count)) - {ITEM, USER}

    @cached_property
    def memory(self) -> int:
        """How far back it looks, in microseconds."""
        windows = [rule.per + (_OUTCOME_DELAY if rule.of else -_TICK) for rule in self.named_rules.values()]
        return microseconds(max(windows, default=timedelta()))

    @cached_property
    def reserve_time(self) -> int:
        """`reserve` in microseconds; 0 without it."""
        return microseconds(self.reserve) if isinstance(self.reserve, timedelta) else 0

    def first_use(self, column: str) -> str:
        """For an error message: the first rule and field that name a column."""
        for name, rule in self.named_rules.items():
            uses: dict[str, list[Any]] = {
                "by": [rule.by],
                "of": [rule.of],
                "where": [*rule.where],
                "count": [*rule.count],
            }
            for field, columns in uses.items():
                if column in columns:
                    return f"'{field}' of {name if rule.name is None else f'the rule {name!r}'}"
        return "'decay_by'"

    def _with_names(self) -> list[tuple[str, Rule]]:
        rules = enumerate((*self.rules, *self._shorthand()), 1)
        return [(rule.name or f"rule {number}", rule) for number, rule in rules]

    def _shorthand(self) -> list[Rule]:
        rules = []
        if self.cap is not None:
            # Unlike `per`, the window of `cap` includes an impression that is exactly `cap_minutes` old.
            window = min(timedelta(minutes=float(self.cap_minutes)) + _TICK, LONGEST_WINDOW)
            rules.append(Rule(name="cap", max=min(self.cap, MAX_COUNT), per=window))
        if self.cooldown_minutes is not None:
            window = max(timedelta(minutes=float(self.cooldown_minutes)), _TICK)
            rules.append(Rule(name="cooldown", max=1, per=window))
        return rules

    def _check_shorthand(self) -> None:
        if self.cap is not None and not (isinstance(self.cap, Integral) and self.cap >= 1):
            raise InputError(f"The cap must be a whole number of at least 1, not {self.cap!r}.")
        for name, minutes in (("cap's window", self.cap_minutes), ("cooldown", self.cooldown_minutes)):
            if minutes is not None and not 0 < minutes <= LONGEST_WINDOW.days * 1440:
                raise InputError(f"The {name} must be over 0 minutes and at most 100 years, not {minutes}.")
        if self.decay is not None and not (isinstance(self.decay, Real) and 0 < self.decay <= 1):
            raise InputError(f"The decay must be over 0 and at most 1, not {self.decay!r:.80}.")
        if not isinstance(self.decay_by, str):
            raise InputError(f"'decay_by' must be the name of a column, not {self.decay_by!r:.80}.")
        if self.cap is None and self.cap_minutes != Policy.cap_minutes:
            raise InputError("A window was given without a cap. Add the cap, as in --cap 3.")
        if self.decay is None and self.decay_by != Policy.decay_by:
            raise InputError("A column to decay by was given without a decay. Add it, as in --decay 0.8.")


def as_policy(policy: "Policy | str | PathLike[str] | None") -> Policy:
    """What a `policy` argument stands for: itself, the file that it names, or no rules."""
    if isinstance(policy, str | PathLike):
        return Policy.load(policy)
    if not isinstance(policy, Policy | None):
        raise InputError(f"A policy is a Policy or the path of its file, not a {type(policy).__name__}.")
    return policy or Policy()


def _check_count(rules: int) -> None:
    if rules > MAX_RULES:
        raise InputError(f"There are {rules:,} rules, and the limit is {MAX_RULES}.")


def _check_fields(table: Mapping[str, Any], known: Collection[str], required: Sequence[str] = ()) -> None:
    for name in table:
        if name not in known:
            guess = "".join(f" Did you mean '{close}'?" for close in get_close_matches(name[:80], known, 1))
            raise InputError(f"{name!r:.80} is not a field.{guess} The fields are: {', '.join(known)}.")
    for name in required:
        if name not in table:
            raise InputError(f"'{name}' is missing. Every rule needs it, as in max = 2, per = \"7d\".")


def _toml_lines(table: Mapping[str, Any]) -> str:
    return "".join(f"{name} = {_inline_toml(value)}\n" for name, value in table.items())


def _inline_toml(value: Any) -> str:
    """A value on one line. tomli-w quotes the text, but would spread lists and tables over many lines."""
    if isinstance(value, dict):
        names = (name if re.fullmatch("[A-Za-z0-9_-]+", name) else _inline_toml(name) for name in value)
        pairs = (f"{name} = {_inline_toml(each)}" for name, each in zip(names, value.values(), strict=True))
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline_toml, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")
