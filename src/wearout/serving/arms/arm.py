"""`ServedArm`: one arm of a live experiment, and the checks of a list of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Real
from typing import Any

from wearout.errors import InputError
from wearout.experiments.assignments import MOST_ARMS

_LONGEST_NAME = 64


@dataclass(frozen=True)
class ServedArm:
    """One arm of a live experiment.

    Attributes:
        name: What replies, metrics and `abtest` call it.
        share: Its part of the new users: a fraction, a percentage or any other weight. With 0 it keeps its
            users and takes no new ones. Leave it out of every arm for equal shares.
        model: A saved model's folder, a trained model, or `"upstream"`.
        policy: Its rules, or the path of their file.
    """

    name: str
    share: float | None = None
    model: Any = "upstream"
    policy: Any = None


def checked_arms(arms: Iterable[ServedArm | Mapping[str, Any]]) -> list[ServedArm]:
    """The arms, with shares that add up to 1. An `InputError` names the arm and the field at fault."""
    checked = [_checked(arm, number) for number, arm in enumerate(arms, 1)]
    if not 1 <= len(checked) <= MOST_ARMS:
        raise InputError(f"An experiment has 1 to {MOST_ARMS} arms, not {len(checked)}.")
    names = [arm.name for arm in checked]
    for name in names:
        if names.count(name) > 1:
            raise arm_error(name, "name", "Two arms have it. Give each its own.")
    return [
        ServedArm(arm.name, share, arm.model, arm.policy)
        for arm, share in zip(checked, _shares(checked), strict=True)
    ]


def arm_error(arm: object, field: str, reason: object) -> InputError:
    """The error for one field of the arm that has this name or number."""
    return InputError(f"Arm {arm!r}, {field}: {reason}")


def _checked(arm: ServedArm | Mapping[str, Any], number: int) -> ServedArm:
    if not isinstance(arm, ServedArm | Mapping):
        raise InputError(f"Arm {number} must have a name, a share, a model and a policy; it is {arm!r}.")
    values = dict(arm) if isinstance(arm, Mapping) else vars(arm)
    known, name, share = [field.name for field in fields(ServedArm)], values.get("name"), values.get("share")
    for key in values:
        if key not in known:
            guess = "".join(f" Did you mean '{close}'?" for close in get_close_matches(str(key), known, 1))
            raise arm_error(
                name or number, key, f"There is no such field.{guess} The fields are {', '.join(known)}."
            )
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise arm_error(number, "name", f'Give a text of 1 to {_LONGEST_NAME} characters, such as "control".')
    if share is not None and (
        isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < math.inf
    ):
        raise arm_error(name, "share", f"Give a number of at least 0, such as 0.5 or 50, not {share!r}.")
    return ServedArm(**values)


def _shares(arms: Sequence[ServedArm]) -> list[float]:
    lacking = [arm.name for arm in arms if arm.share is None]
    if 0 < len(lacking) < len(arms):
        raise arm_error(
            lacking[0], "share", "It is missing. Give every arm a share, or none for equal shares."
        )
    weights = [1.0 if arm.share is None else float(arm.share) for arm in arms]
    total = sum(weights)
    # With 0.1 and 0.1, someone may expect the other users to be outside the test. Each arm would get half.
    if max(weights) < 1 and not math.isclose(total, 1, abs_tol=0.011):
        listed = ", ".join(f"{arm.name!r} has {arm.share:g}" for arm in arms)
        raise InputError(
            f"Each arm's share is a fraction, and they add up to {total:g}, not 1: {listed}. Every user "
            "is in an arm, so give the rest to the control."
        )
    return [round(weight / total, 12) for weight in weights]
