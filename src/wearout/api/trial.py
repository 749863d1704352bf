"""A closed-loop trial of rankers on simulated users."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from wearout.api.abtest import ABTest, abtest
from wearout.diagnosis.results import plain
from wearout.errors import InputError
from wearout.experiments.assignments import MOST_ARMS
from wearout.features.sweep import RETENTION_DAYS
from wearout.policies.policy import Policy
from wearout.report.page import in_notebook
from wearout.report.trial import headline, render_trial
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import parse_settings
from wearout.simulation.files import write_simulated
from wearout.simulation.loop import UPSTREAM, Arm, play
from wearout.simulation.pairing import Outcome, outcomes
from wearout.simulation.sequel import sequel_to
from wearout.simulation.settings import TRIAL_DAYS, FeedSettings
from wearout.simulation.table import OUTCOMES, impression_id


@dataclass(frozen=True, eq=False, repr=False)
class Trial:
    """The result of `trial`. It shows as the report in a notebook."""

    settings: FeedSettings
    days: float
    arms: dict[str, Outcome]
    """The control first."""
    frame: pl.DataFrame
    """The trial's log. Each arm's copy of a user has a `user_id` of its own; `feed_user_id` links them."""
    assignments: pl.DataFrame
    """`user_id` and `arm` of everyone who came, including those to whom an arm showed nothing."""

    def __repr__(self) -> str:
        return f"<Trial: {self.summary}>"

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    @property
    def summary(self) -> str:
        """The outcome in plain words."""
        words = headline(self.arms)
        return f"{words.title} {words.text}"

    @cached_property
    def abtest(self) -> ABTest:
        """`frame` as a real experiment's log would be read, with no pairing."""
        return abtest(
            self.frame,
            assignments=self.assignments,
            control=next(iter(self.arms)),
            retention_days=max(self.days, RETENTION_DAYS),
            outcomes=OUTCOMES if self.settings.is_app else (),
        )

    def html(self) -> str:
        return render_trial(self.arms, self.abtest, self.days)

    def to_json(self) -> str:
        about = {"simulated": True, "settings": self.settings.model_dump(), "trial_days": self.days}
        results = {"control": self.abtest.control, "arms": plain(self.arms), "abtest": plain(self.abtest)}
        return json.dumps(about | results, indent=1, allow_nan=False) + "\n"

    def save(self, folder: str | Path) -> None:
        """Write `report.html` and `trial.json`."""
        with new_folder(folder, "trial") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "trial.json").write_text(self.to_json(), encoding="utf-8")

    def write(self, path: str | Path) -> None:
        """Write `frame` as Parquet or CSV."""
        write_simulated([self.frame], self.settings, path)


def trial(arms: Mapping[str, Any], trial_days: float = TRIAL_DAYS, **settings: Any) -> Trial:
    """Let rankers choose the slates for simulated users, and compare the outcomes user by user.

    Args:
        arms: Each arm's name, and its model: a fitted one, its folder, "upstream", "oracle", or an `Arm`,
            which adds a policy. The first is the control. A lone arm is compared with the feed's own order.
        trial_days: How long the trial runs after the simulated log ends.
        **settings: The settings of that log, as for `simulate`.

    Returns:
        Each arm's outcomes with paired intervals, and the trial's log. It shows as a report in a notebook.

    Raises:
        InputError: If an arm needs a column that the feed lacks, or the trial is too large for memory.
    """
    return run_trial(arms, trial_days, parse_settings(FeedSettings, settings))


def run_trial(arms: Mapping[str, Any], days: float, settings: FeedSettings) -> Trial:
    if settings.arms:
        raise InputError("A trial makes its own arms. Leave out the setting 'arms'.")
    opened = {
        name: (arm if isinstance(arm, Arm) else Arm(arm)).opened(settings, name)
        for name, arm in _with_control(arms).items()
    }
    sequel = sequel_to(settings, days)
    frames = {name: play(sequel, arm, name) for name, arm in opened.items()}
    if not all(map(len, frames.values())):
        raise InputError("No user came during the trial. Ask for more rows or trial days.")
    stride = 10 ** len(str(len(sequel.scenario.users)))
    log = _as_one_log(frames, stride)
    came = log.select(user_id=pl.col("feed_user_id").unique().sort())
    assignments = (
        came.with_columns(pl.col("user_id") + place * stride, arm=pl.lit(name))
        for place, name in enumerate(frames)
    )
    return Trial(settings, days, outcomes(frames), log, pl.concat(assignments))


def _with_control(arms: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(arms, Mapping) or not all(isinstance(name, str) and name.strip() for name in arms):
        raise InputError("Give each arm a name, as in {'old': 'upstream', 'new': model}.")
    if list(arms) == [UPSTREAM] and getattr(arms[UPSTREAM], "policy", Policy()) != Policy():
        arms = {"policy": arms[UPSTREAM]}
    arms = {UPSTREAM: UPSTREAM, **arms} if len(arms) == 1 else arms
    if not 2 <= len(arms) <= MOST_ARMS:
        raise InputError(
            f"A trial needs 2 to {MOST_ARMS} arms, not {len(arms)}. "
            f"A lone arm is compared with the feed's own order, and so needs another name than '{UPSTREAM}'."
        )
    return arms


def _as_one_log(frames: Mapping[str, pl.DataFrame], stride: int) -> pl.DataFrame:
    """All arms' rows. Each arm's user ids are `stride` above those of the one before."""
    user = pl.col("user_id")
    return pl.concat(
        frame.with_columns(
            user_id=user + place * stride,
            impression_id=pl.col("impression_id") + impression_id(place * stride, 0),
            arm=pl.lit(name, pl.Enum(list(frames))),
            feed_user_id=user,
            simulated=True,
        )
        for place, (name, frame) in enumerate(frames.items())
    )
