"""`wearout.abtest`: comparing the arms of an experiment."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from wearout.api.workspace import JobKeywords, open_workspace, split_options
from wearout.diagnosis.results import plain
from wearout.execution.budget import DIAGNOSING
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.experiments.experiment import Experiment, compare_arms
from wearout.features.sweep import RETENTION_DAYS
from wearout.io.options import ReadOptions
from wearout.rankers.base import Settings
from wearout.report.experiment import headline
from wearout.report.page import in_notebook, render_experiment
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.progress import task
from wearout.runtime.settings import parse_settings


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

    def html(self) -> str:
        """The report, as one HTML page that works offline."""
        return render_experiment(self)

    def to_json(self) -> str:
        """The text of `abtest.json`."""
        return json.dumps(plain(self), indent=1, allow_nan=False) + "\n"

    def save(self, folder: str | Path) -> None:
        """Write `report.html` and `abtest.json`."""
        with new_folder(folder, "abtest") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "abtest.json").write_text(self.to_json(), encoding="utf-8")


@documents_keywords(ReadOptions, Resources)
def abtest(
    log: Any,
    *,
    control: str | int | None = None,
    planned: Mapping[Any, float] | None = None,
    retention_days: float = RETENTION_DAYS,
    **options: Unpack[JobKeywords],
) -> ABTest:
    """Compare each arm of a log's `arm` column with the control, with users as the unit.

    Args:
        log: Anything that `read_log` takes, or a Spark DataFrame. Users must have been randomised to arms.
        control: The arm to compare the others with. By default it is the arm named `control`, `baseline`,
            `ctrl` or `holdout`, or else the first by name.
        planned: Each arm's planned share of users, in any unit, if the arms were not meant to be equal.
        retention_days: How long an impression counts as an earlier one, for the repeat rate.

    Returns:
        Each arm's metrics, and their changes against the control with 95% intervals and p-values.

    Raises:
        InputError: If the log cannot be read, has no `arm` column, has fewer than 2 or more than 20 arms, or
            has more than a fifth of its users in several arms.
    """
    retention = parse_settings(Settings, {"retention_days": retention_days}).retention
    reading, resources = split_options(options)
    shares = {str(name): share for name, share in (planned or {}).items()}
    name = None if control is None else str(control)
    with open_workspace(resources, log) as space:
        (log,) = space.read(DIAGNOSING, Source(log, reading))
        with task("Comparing the arms"):
            found = compare_arms(log.slices, retention, name, shares, simulated=log.outline.reading.simulated)
    return ABTest(**vars(found))
