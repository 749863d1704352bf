"""The main job: from a log to a verdict, a comparison and a saved ranker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wearout.api.compare import noting_sample, usual_models
from wearout.api.diagnose import Diagnosis, diagnose_buckets
from wearout.api.model import Model
from wearout.api.training import check_outcomes, rows_to_train
from wearout.api.workspace import open_workspace, split_protocol
from wearout.data.log import Log
from wearout.evaluation.compare import Comparison
from wearout.evaluation.importance import importance
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults
from wearout.execution.budget import TRAINING
from wearout.execution.local.workspace import Source
from wearout.io.options import ReadOptions
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import write_ranker
from wearout.rankers.model_history import ModelHistory
from wearout.rankers.registry import AUTO
from wearout.rankers.trees.base import Trees
from wearout.report.page import in_notebook, render
from wearout.runtime.outputs import new_folder
from wearout.runtime.progress import task
from wearout.training.model_selector import Auto, ModelSpec, recipes, training_on_all


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The result of `run`. It shows as the report in a notebook."""

    diagnosis: Diagnosis
    results: ComparisonResults
    """Everything in `results.json`."""
    model: Model
    """The ranker that validation data chose, fitted again on the whole log, or on all of its sample."""

    def __repr__(self) -> str:
        return f"<Run: {self.diagnosis.summary} {self.results.conclusion}>"

    def html(self) -> str:
        return render(self.diagnosis, self.results)

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    def save(self, folder: str | Path) -> None:
        """Write `report.html`, `diagnosis.json`, `results.json` and `model/`."""
        with task("Writing the report"), new_folder(folder, "run") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "diagnosis.json").write_text(self.diagnosis.to_json(), encoding="utf-8")
            (draft / "results.json").write_text(self.results.to_json(), encoding="utf-8")
            write_ranker(self.model.ranker, draft / "model")
            ModelHistory(Path(folder).expanduser() / "model").prepare_replacement()


def run(
    log: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **protocol: Any,
) -> Run:
    """Diagnose a log, compare rankers on it, and fit the one that validation data prefers on all of it.

    `settings` and the further keywords are those of `compare`.
    """
    rules, reading, resources = split_protocol(protocol, reading)
    folder = None if checkpoints is None else Path(checkpoints)
    with open_workspace(resources, log) as space:
        (whole,) = space.read(TRAINING, Source(log, reading))
        log = rows_to_train(space, whole, settings or {}, seed)
        check_outcomes(log, AUTO)
        entries = recipes([*usual_models(log), AUTO], log, settings or {})
        auto = entries.pop(AUTO)
        assert isinstance(auto, Auto)
        diagnosis = diagnose_buckets(whole, auto.candidates[0].settings.retention, space.budget)
        results, chosen = _compare(log, entries, auto, rules, seed, folder)
        with task(f"Refitting {chosen.name}"):
            model = Model(chosen.refit(training_on_all(log, seed, folder)))
    return Run(diagnosis, noting_sample(results, log), model)


def _compare(
    log: Log,
    entries: dict[str, ModelSpec | Auto],
    auto: Auto,
    rules: Protocol,
    seed: int,
    checkpoints: Path | None,
) -> tuple[ComparisonResults, Ranker]:
    # Trees are grown again sooner than they are checked in and out.
    contest = Comparison(log, rules, seed, None if log.has_non_clicks else checkpoints)
    fitter = contest.fitters[0]
    choice = fitter.choose(auto)
    chosen = fitter.fit(choice).ranker
    entries = entries | {recipe.name: recipe for recipe in auto.candidates if fitter.has_fitted(recipe)}
    if not isinstance(chosen, Trees):
        contest.enter(entries)
        return contest.comparison(choice.name), chosen

    blind, label = (
        ModelSpec(choice.name, choice.settings.model_copy(update=chosen.without_fatigue())),
        "ctr-context",
    )
    if choice.name != "far":
        entries[label := f"{choice.name} without fatigue"] = blind
    contest.enter(entries)
    results = contest.comparison(choice.name, rivals=("ctr-context", label))
    gain = results.models[choice.name].gains.get(label, {}).get(results.headline)
    return replace(results, importance=importance(chosen, contest.exam), fatigue_gain=gain), chosen
