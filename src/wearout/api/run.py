"""The main job: from a log to a verdict, a comparison and a saved ranker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from wearout.api.compare import noting_sample
from wearout.api.diagnose import Diagnosis, diagnose_buckets
from wearout.api.model import Model
from wearout.api.saved_models import ModelArgument, NamedModels
from wearout.api.training import ProtocolKeywords, check_outcomes, rows_to_train
from wearout.api.workspace import open_workspace, split_protocol
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison, Entry
from wearout.evaluation.importance import importance
from wearout.evaluation.production.baseline import Baseline
from wearout.evaluation.production.verdict import against_production
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import DIAGNOSING, LOG_ROW_BYTES, TRAINING, Budget
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions
from wearout.rankers.bundle import write_ranker
from wearout.rankers.model_history import ModelHistory
from wearout.rankers.registry import AUTO
from wearout.rankers.rules.discount import Multipliers
from wearout.rankers.trees.boosting import boosts_on_one_thread, import_lightgbm
from wearout.report.page import in_notebook, render
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.progress import task
from wearout.runtime.threads import cores, one_blas_thread, side_by_side
from wearout.training.model_selector import Choice, training_on_all
from wearout.training.specs import Auto, ModelSpec, models_with_settings, specs_with_auto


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
        """Write `report.html`, `diagnosis.json`, `policy.toml`, `results.json`, `discount.csv`, `model/`."""
        with task("Writing the report"), new_folder(folder, "run") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "diagnosis.json").write_text(self.diagnosis.to_json(), encoding="utf-8")
            (draft / "policy.toml").write_text(self.diagnosis.policy.to_toml(), encoding="utf-8")
            (draft / "results.json").write_text(self.results.to_json(), encoding="utf-8")
            Multipliers.of(self.diagnosis.item_fatigue).write(draft)
            write_ranker(self.model.ranker, draft / "model")
            ModelHistory(Path(folder).expanduser() / "model").prepare_replacement()


@documents_keywords(Protocol, ReadOptions, Resources)
def run(
    log: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    baseline: ModelArgument | None = None,
    seed: int = 0,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **options: Unpack[ProtocolKeywords],
) -> Run:
    """Diagnose a log, fit a ranker on it, and forecast that ranker's gain over production.

    Args:
        log: Anything that `read_log` takes. A log that is too large to train on is sampled by user.
        settings: The rankers' settings. `trees` applies to every model that has it, and `far.trees` to one.
            `time_budget` limits the seconds spent on choosing, at the price of a repeatable result.
        baseline: The model that stands for production: a ranker's name, a saved model's folder, or a
            `Model`. By default `upstream` if the log has a `base_score`, else the logged order, else `ctr`.
        seed: Fixes every random draw.
        checkpoints: A folder in which to save finished fits, so that a second call resumes after a kill.
        reading: The reading keywords, as one object.

    Returns:
        The diagnosis, the comparison and the model. `save` writes them all to a folder. There is always a
        model; serve it only if `results.beats_baseline`.

    Raises:
        InputError: If the log or a setting cannot be used, or a column leaks the label.
    """
    protocol, reading, resources = split_protocol(options, reading)
    folder = None if checkpoints is None else Path(checkpoints)
    named = NamedModels(None, baseline)
    if AUTO in named.to_fit:
        raise InputError(f"'{AUTO}' is what run sets against the baseline. Name another model for that.")
    with open_workspace(resources, log) as space:
        (whole,) = space.read(TRAINING, Source(log, named.reading(reading)))
        log = rows_to_train(space, whole, settings or {}, seed)
        check_outcomes(log, AUTO)
        production = Baseline.of(log, named.baseline)
        named.add([production.label, *sorted(models_with_settings(settings or {}) - {AUTO})])
        named.check_inputs(log)
        specs, auto = specs_with_auto(named.to_fit, log, settings or {})

        def diagnose() -> Diagnosis:
            return diagnose_buckets(whole, auto.candidates[0].settings.retention, space.budget)

        def fit_and_test() -> tuple[ComparisonResults, Model]:
            # Tree models get no checkpoints: refitting is faster than saving and loading them.
            checkpoints = None if log.has_non_clicks else folder
            comparison = Comparison(log, protocol, seed, checkpoints, named.trained_until)
            selector = comparison.selectors[0]
            choice = selector.choose(auto)
            results = _test(comparison, named.entries(specs), production, choice)
            on_all_rows = training_on_all(log, seed, folder).with_history(comparison.evaluator.history)
            return results, Model(selector.refit(choice, on_all_rows))

        if _can_diagnose_meanwhile(whole, auto, space.budget):
            import_lightgbm()  # Two threads that import at once can get each other's unfinished modules.
            with one_blas_thread():
                fitted, diagnosis = side_by_side(fit_and_test, diagnose)
        else:
            diagnosis, fitted = diagnose(), fit_and_test()
    results, model = fitted
    return Run(diagnosis, noting_sample(results, log), model)


def _can_diagnose_meanwhile(log: BucketedLog, auto: Auto, budget: Budget) -> bool:
    """Whether training trees leaves a core idle, and the memory holds both jobs. The results are the same."""
    leaves_a_core = log.outline.has_non_clicks and cores() > 1 and boosts_on_one_thread()
    needed = budget.training_bytes(log.rows) + log.rows * (DIAGNOSING + LOG_ROW_BYTES)
    return leaves_a_core and auto.time_budget is None and log.is_whole and needed <= budget.room


def _test(
    comparison: Comparison, named: Mapping[str, Entry], production: Baseline, choice: Choice
) -> ComparisonResults:
    """Test the models, and measure how much the chosen one owes to each feature and to fatigue."""
    name = choice.spec.name
    ranker = comparison.selectors[0].fit(choice.spec).ranker
    entries = {**named, **{spec.name: spec for spec in choice.tried}}
    ablation = None
    if (changes := ranker.without_fatigue()) is not None:
        ablation = f"{name} without fatigue"
        entries[ablation] = ModelSpec(name, choice.spec.settings.model_copy(update=changes))
    comparison.add(entries)
    results = against_production(comparison, production, name, [ablation] if ablation else [])
    results = replace(results, notes=tuple(dict.fromkeys((*results.notes, *choice.notes))))
    if ablation is None:
        return results
    gain = results.models[name].gains.get(ablation, {}).get(results.headline)
    return replace(results, importance=importance(ranker, comparison.evaluator), fatigue_gain=gain)
