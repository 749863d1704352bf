"""`wearout.abtest`: comparing the arms of an experiment."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from wearout.api.workspace import JobKeywords, open_workspace, split_options
from wearout.data.build import LONE_OUTCOMES
from wearout.data.log import Log
from wearout.data.times import TimeFormat, parse_time
from wearout.diagnosis.results import plain
from wearout.errors import InputError
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import DIAGNOSING
from wearout.execution.local.spill_files import spill_folder
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.experiments.assignments import Assignments, read_assignments
from wearout.experiments.experiment import EFFECT, Experiment, compare_arms, usual_control
from wearout.experiments.user_metrics import METRICS
from wearout.features.sweep import RETENTION_DAYS
from wearout.io.options import ReadOptions
from wearout.rankers.base import Settings
from wearout.report.experiment import cards, headline
from wearout.report.page import in_notebook, render_experiment
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.progress import task
from wearout.runtime.settings import parse_settings
from wearout.serving.arms.stored import stored_experiment
from wearout.serving.export import export
from wearout.serving.migration import in_current_format
from wearout.serving.reranker import Reranker
from wearout.serving.state.layout import HEADER, MIN_TIME, decode_header
from wearout.serving.stores import is_store, open_store
from wearout.serving.stores.base import Store


@dataclass(frozen=True, repr=False)
class ABTest(Experiment):
    """The result of `abtest`. Its fields are those of `abtest.json`. A notebook shows its report."""

    def __repr__(self) -> str:
        return f"<ABTest: {self.summary}>"

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    @property
    def summary(self) -> str:
        """The outcome in plain words."""
        words = headline(self)
        return f"{words.title} {words.text}"

    @property
    def advice(self) -> dict[str, str]:
        """In plain words: the `next_step`, the `figure` to believe, the test's `size`, and `side_effects`."""
        return {key: f"{card.title} {card.text}" for key, card in cards(self).items()}

    def html(self) -> str:
        """The report, as one HTML page that works offline."""
        return render_experiment(self)

    def to_json(self) -> str:
        """The text of `abtest.json`."""
        in_words = {"summary": self.summary, "advice": self.advice}
        return json.dumps(in_words | plain(self), indent=1, allow_nan=False) + "\n"

    def save(self, folder: str | Path) -> None:
        """Write `report.html` and `abtest.json`."""
        with new_folder(folder, "abtest") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "abtest.json").write_text(self.to_json(), encoding="utf-8")


@dataclass(frozen=True, eq=False)
class _TestInputs:
    """A log to read, and what else its source knows about the test."""

    source: Source
    assignments: Assignments | None = None
    control: str | None = None
    end: int | None = None
    horizon: int = MIN_TIME
    """The events before this time have expired."""


@documents_keywords(ReadOptions, Resources)
def abtest(
    log: Any,
    *,
    assignments: Any = None,
    control: str | int | None = None,
    planned: Mapping[Any, float] | None = None,
    effect: float = EFFECT,
    start: Any = None,
    end: Any = None,
    retention_days: float = RETENTION_DAYS,
    **options: Unpack[JobKeywords],
) -> ABTest:
    """Compare each arm of an experiment with the control, with users as the unit.

    Args:
        log: Anything that `read_log` takes, or a Spark DataFrame. Or a store, as a path, a URL or an open
            `Reranker`: it has the events, and the assignments of the last experiment that was served.
        assignments: Files or a table with the `user_id` and `arm` of everyone assigned, and optionally
            `assigned_at`. Without it, the log needs an `arm` column, and users with no rows are missed.
        control: The arm to compare the others with. By default it is the arm named `control`, `baseline`,
            `ctrl` or `holdout`, or else the first: by name, or in a store as configured.
        planned: Each arm's planned share of users, in any unit, if the arms were not meant to be equal. A
            store knows them.
        effect: The smallest relative change in clicks that matters; 0.05 means 5%. It decides how many users
            the test needs.
        start: When the test began, as a datetime, as text or as a number. Rows before it, or before their
            user's `assigned_at`, are no result. They serve to narrow the intervals.
        end: When the test ended. Later rows are ignored.
        retention_days: How far back earlier activity counts, for the intervals and for the repeat rate.

    Returns:
        Each arm's metrics and outcomes, their changes against the control with 95% intervals and p-values,
        and whether the test is sound and large enough.

    Raises:
        InputError: If an input cannot be read, if no arms are given, if there are fewer than 2 or more than
            20, or if more than a fifth of the users are in several.
    """
    retention = parse_settings(Settings, {"retention_days": retention_days}).retention
    if not 0.0001 <= effect < 1:
        raise InputError(f"The effect is a share from 0.0001 to under 1, such as 0.05 or 5%; not {effect}.")
    reading, resources = split_options(options)
    start_time, end_time = _time("start", start, reading), _time("end", end, reading)
    listed = None if assignments is None else read_assignments(assignments, reading)

    with _inputs(log, reading, resources) as inputs, open_workspace(resources, log) as space:
        (events,) = space.read(DIAGNOSING, inputs.source)
        if clashes := sorted(events.outline.outcomes.keys() & METRICS.keys()):
            raise InputError(
                f"'{clashes[0]}' is the name of a built-in metric. Give the outcome another name."
            )
        if listed is not None:
            given = Assignments.of(listed, identities=events.outline.identities)
            inputs = replace(inputs, assignments=given, control=None, end=None)
        assigned = inputs.assignments or _from_user_table(events)
        with task("Comparing the arms"):
            found = compare_arms(
                events.slices,
                assigned,
                retention=retention,
                control=inputs.control if control is None else str(control),
                planned={str(name): share for name, share in (planned or {}).items()},
                effect=effect,
                start=start_time,
                end=inputs.end if end_time is None else end_time,
            )
    began = MIN_TIME if assigned is None or assigned.time is None else int(assigned.time.min())
    expired = max(began, start_time or MIN_TIME) < inputs.horizon
    found = replace(
        found,
        simulated=events.outline.reading.simulated,
        results_expired=expired,
        clicks_without_impression=events.outline.reading.set_aside.get("clicks with no showing", 0),
    )
    return ABTest(**vars(found))


def _time(name: str, value: Any, reading: ReadOptions) -> int | None:
    try:
        return parse_time(value, TimeFormat.of(reading.timezone, None))
    except ValueError:
        raise InputError(f"The {name} {value!r} is not a time. Write it as in 2025-01-31T12:00.") from None


@contextmanager
def _inputs(log: Any, reading: ReadOptions, resources: Resources) -> Iterator[_TestInputs]:
    """A log as it is, or a store's events as a temporary file, which is read within the memory budget."""
    place = log[0] if isinstance(log, list | tuple) and len(log) == 1 else log
    if isinstance(place, Log) and (lone := place.reading.set_aside.get(LONE_OUTCOMES)):
        raise InputError(
            f"This Log lacks {lone:,} {LONE_OUTCOMES}, and a test must count them. Give abtest the files or "
            "the table that the Log was read from."
        )
    if not (isinstance(place, Reranker) or is_store(place)):
        yield _TestInputs(Source(log, reading, all_outcomes=True))
        return
    opened = (
        nullcontext(place.store) if isinstance(place, Reranker) else closing(open_store(place, create=False))
    )
    with tempfile.TemporaryDirectory(prefix="wearout-", dir=spill_folder(resources.spill_dir)) as folder:
        with opened as store:
            inputs = _from_store(store, Path(folder) / "events.parquet", reading)
        yield inputs


def _from_store(store: Store, path: Path, reading: ReadOptions) -> _TestInputs:
    with in_current_format(store) as current:
        experiment, events = stored_experiment(current), export(current, path).events
        header = decode_header(current.read([HEADER], patient=True)[0])
    if not events:
        raise InputError(f"The store {store.name} holds no events. Report what is shown to /events.")
    # An export has wearout's own column names. An `arm` in it is not that of the server's experiment.
    outcomes = [name for name in header.outcomes if name not in METRICS]
    options = ReadOptions(
        users=reading.users, outcomes=reading.outcomes or outcomes, columns={"arm": ""} if experiment else {}
    )
    horizon = header.horizon if header.oldest < header.horizon else MIN_TIME
    inputs = _TestInputs(Source(path, options, all_outcomes=True), horizon=horizon)
    if experiment is None:
        return inputs
    if experiment.table.is_empty():
        raise InputError(f"The store {store.name} has not assigned any user to one of several arms yet.")
    assignments = Assignments.of(experiment.table, experiment.shares)
    return replace(
        inputs, assignments=assignments, control=usual_control(experiment.arms), end=experiment.end
    )


def _from_user_table(events: BucketedLog) -> Assignments | None:
    """The arms in `--users`, if they cover everyone who has an arm in the log."""
    table = events.outline.user_table
    if table is None or "arm" not in table.columns or table["arm"].drop_nulls().n_unique() < 2:
        return None
    assignments = Assignments.of(table.select("user_id", "arm"), identities=events.outline.identities)

    def unlisted_rows(log: Log) -> int:
        is_unlisted = assignments.find(log.user.vocabulary.keys)[log.user.codes] < 0
        return 0 if log.arm is None else int(np.count_nonzero(is_unlisted & (log.arm.codes >= 0)))

    return None if events.slices.reduce(unlisted_rows) else assignments
