"""Comparing rankers on one log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from wearout.api.training import training_log
from wearout.api.workspace import split_protocol
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.far_tables import far_tables
from wearout.evaluation.papers.frec_tables import NETWORKS, accuracy_table, cost_table
from wearout.evaluation.papers.typeset import write_tables
from wearout.evaluation.results import ComparisonResults, ModelResult
from wearout.features.batch import UserSample
from wearout.io.options import ReadOptions
from wearout.io.tables import as_kind
from wearout.metrics.ranking import has_lists
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import comma_separated
from wearout.training.model_selector import auto_candidates, recipes


@dataclass(frozen=True, eq=False, repr=False)
class Compared:
    """The result of `compare`. It shows as the report in a notebook."""

    results: ComparisonResults
    """Everything in `results.json`."""
    _contest: Comparison

    def __repr__(self) -> str:
        return f"<Comparison: {self.results.conclusion}>"

    @property
    def models(self) -> dict[str, ModelResult]:
        return self.results.models

    def scores(self) -> Any:
        """The test rows, with a column of scores for each model."""
        return as_kind(self._contest.scores(), self._contest.log.reading.table_kind)

    def html(self) -> str:
        from wearout.report.page import render

        return render(comparison=self.results, simulated=self._contest.log.reading.simulated)

    def _repr_html_(self) -> str:
        from wearout.report.page import in_notebook

        return in_notebook(self.html())

    def save(self, folder: str | Path) -> None:
        """Write `report.html`, `results.json`, `scores.parquet`, `tables.md` and `tables.tex`."""
        with new_folder(folder, "comparison") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "results.json").write_text(self.results.to_json(), encoding="utf-8")
            self._contest.scores().write_parquet(draft / "scores.parquet")
            write_tables(self.results.tables, draft)


def usual_models(log: Log) -> list[str]:
    """The baselines that the log allows, and what `auto` chooses among."""
    logged = ["logged"] if log.has_non_clicks and log.position is not None and has_lists(log) else []
    models = list(dict.fromkeys([*logged, "popular", *auto_candidates(log)]))
    if "far" in models:
        models.insert(models.index("far"), "ctr-context")
    return models


def noting_sample(results: ComparisonResults, log: Log) -> ComparisonResults:
    return replace(results, notes=(log.note, *results.notes)) if isinstance(log, UserSample) else results


def compare(
    log: Any,
    models: Sequence[str] | str | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    paper: Literal["far", "frec"] | None = None,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **protocol: Any,
) -> Compared:
    """Fit each model on the same rows of a log, and test all on the same others.

    A key of `settings` applies to every model that has it, and `far.trees` to `far` alone. `paper="far"`
    gives that paper's Tables 2-4. `paper="frec"` takes that paper's protocol and networks wherever none are
    given; it, or several `seeds`, gives its Tables 3 and 5. With a `checkpoints` folder, a second call takes
    up the trials that the first finished. A model that fails is named in `results.failures`.

    Further keywords are the fields of `Protocol`, such as `split` and `seeds`, those of `read_log`, `memory`,
    `spill_dir` and `spark`. A log that exceeds the memory is sampled, and `results.notes` says so.
    """
    rules, reading, resources = split_protocol(protocol, reading)
    folder = None if checkpoints is None else Path(checkpoints)
    if paper not in (None, "far", "frec"):
        raise InputError(f"There is no paper named '{paper}'. Use far or frec.")
    if paper == "far" and (models is not None or rules.split is not None or rules.fractions):
        raise InputError(
            "--paper far chooses its own models and splits: give no --models, --split or --fractions."
        )
    with training_log(log, reading, resources, settings or {}, seed) as log:
        if paper == "far":
            contest, results = far_tables(log, settings or {}, rules, seed, folder)
            return Compared(noting_sample(results, log), contest)
        if models is None:
            models = NETWORKS if paper else usual_models(log)
        entries = recipes(comma_separated(models), log, settings or {})
        contest = Comparison(log, rules.following(paper, log.has_non_clicks), seed, folder)
        contest.enter(entries)
        results = noting_sample(contest.comparison(), log)
    if paper or rules.seeds > 1:
        results = replace(results, tables=(accuracy_table(results), cost_table(results), *results.tables))
    return Compared(results, contest)
