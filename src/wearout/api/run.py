"""The main job: from a log to a verdict, a comparison and a saved ranker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from wearout.api.compare import noting_sample, usual_models
from wearout.api.diagnose import Diagnosis, diagnose_buckets
from wearout.api.model import Model
from wearout.api.training import ProtocolKeywords, check_outcomes, rows_to_train
from wearout.api.workspace import open_workspace, split_protocol
from wearout.evaluation.compare import Comparison
from wearout.evaluation.importance import importance
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults
from wearout.execution.budget import TRAINING
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions
from wearout.rankers.bundle import write_ranker
from wearout.rankers.model_history import ModelHistory
from wearout.rankers.registry import AUTO
from wearout.report.page import in_notebook, render
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.progress import task
from wearout.training.model_selector import Choice, training_on_all
from wearout.training.specs import ModelSpec, specs_with_auto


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
        """The report, as one self-contained page."""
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


@documents_keywords(Protocol, ReadOptions, Resources)
def run(
    log: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **options: Unpack[ProtocolKeywords],
) -> Run:
    """Diagnose a log, compare rankers on it, and fit the one that validation data prefers on all of it.

    Args:
        log: Anything that `read_log` takes. A log that is too large to train on is sampled by user.
        settings: The rankers' settings. `trees` applies to every model that has it, and `far.trees` to one.
            `time_budget` limits the seconds spent on choosing, at the price of a repeatable result.
        seed: Fixes every random draw.
        checkpoints: A folder in which to save finished fits, so that a second call resumes after a kill.
        reading: The reading keywords, as one object.

    Returns:
        The diagnosis, the comparison and the model. `save` writes them all to a folder.

    Raises:
        InputError: If the log or a setting cannot be used, or a column leaks the label.
    """
    protocol, reading, resources = split_protocol(options, reading)
    folder = None if checkpoints is None else Path(checkpoints)
    with open_workspace(resources, log) as space:
        (whole,) = space.read(TRAINING, Source(log, reading))
        log = rows_to_train(space, whole, settings or {}, seed)
        check_outcomes(log, AUTO)
        specs, auto = specs_with_auto(usual_models(log), log, settings or {})
        diagnosis = diagnose_buckets(whole, auto.candidates[0].settings.retention, space.budget)
        # Tree models get no checkpoints: refitting is faster than saving and loading them.
        comparison = Comparison(log, protocol, seed, None if log.has_non_clicks else folder)
        selector = comparison.selectors[0]
        choice = selector.choose(auto)
        results = _test(comparison, specs, choice)
        model = Model(selector.refit(choice, training_on_all(log, seed, folder)))
    return Run(diagnosis, noting_sample(results, log), model)


def _test(comparison: Comparison, specs: Mapping[str, ModelSpec], choice: Choice) -> ComparisonResults:
    """Test the models, and measure how much the chosen one owes to each feature and to fatigue."""
    name = choice.spec.name
    ranker = comparison.selectors[0].fit(choice.spec).ranker
    specs = {**specs, **{spec.name: spec for spec in choice.tried}}
    ablation = None
    if (changes := ranker.without_fatigue()) is not None:
        settings = choice.spec.settings.model_copy(update=changes)
        # `far` without its fatigue features is `ctr-context`, which need not be fitted twice.
        same = [label for label, spec in specs.items() if dict(spec.settings) == dict(settings)]
        ablation = next((label for label in same if label != name), f"{name} without fatigue")
        specs.setdefault(ablation, ModelSpec(name, settings))
    comparison.add(specs)
    results = comparison.results(name, rivals=["ctr-context", ablation] if ablation else ["ctr-context"])
    results = replace(results, notes=tuple(dict.fromkeys((*results.notes, *choice.notes))))
    if ablation is None:
        return results
    gain = results.models[name].gains.get(ablation, {}).get(results.headline)
    return replace(results, importance=importance(ranker, comparison.evaluator), fatigue_gain=gain)
