"""Comparing the arms of an experiment."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wearout.abtest.experiment import Experiment, compare_arms
from wearout.api.workspace import open_workspace, split_options
from wearout.diagnosis.results import plain
from wearout.execution.budget import DIAGNOSING
from wearout.execution.local.workspace import Source
from wearout.features.sweep import RETENTION_DAYS
from wearout.rankers.base import Settings
from wearout.report.experiment import headline
from wearout.report.page import in_notebook, render_experiment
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
        return render_experiment(self)

    def to_json(self) -> str:
        return json.dumps(plain(self), indent=1, allow_nan=False) + "\n"

    def save(self, folder: str | Path) -> None:
        """Write `report.html` and `abtest.json`."""
        with new_folder(folder, "abtest") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "abtest.json").write_text(self.to_json(), encoding="utf-8")


def abtest(
    log: Any,
    *,
    control: str | int | None = None,
    planned: Mapping[Any, float] | None = None,
    retention_days: float = RETENTION_DAYS,
    **options: Any,
) -> ABTest:
    """Compare each arm of a log's `arm` column with the control, with users as the unit.

    The `control` is by default the arm named like one, else the first by name. `planned` gives each arm's
    share of users, if they were not meant to be equal. `log` and further keywords are as for `diagnose`.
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
