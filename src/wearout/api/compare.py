"""Comparing rankers on one log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

from wearout.api.saved_models import ModelArgument, NamedModels
from wearout.api.training import ProtocolKeywords, training_log
from wearout.api.workspace import split_protocol
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.far_tables import far_tables
from wearout.evaluation.papers.frec_tables import NETWORKS, accuracy_table, cost_table
from wearout.evaluation.papers.typeset import write_tables
from wearout.evaluation.production.baseline import Baseline
from wearout.evaluation.production.verdict import against_production
from wearout.evaluation.protocol import Protocol
from wearout.evaluation.results import ComparisonResults, ModelResult
from wearout.execution.options import Resources
from wearout.features.batch import UserSample
from wearout.io.options import ReadOptions
from wearout.io.tables import as_kind
from wearout.metrics.ranking import has_slates
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.training.specs import model_specs


@dataclass(frozen=True, eq=False, repr=False)
class Compared:
    """The result of `compare`. It shows as the report in a notebook."""

    results: ComparisonResults
    """Everything in `results.json`."""
    _comparison: Comparison

    def __repr__(self) -> str:
        return f"<Comparison: {self.results.conclusion}>"

    @property
    def models(self) -> dict[str, ModelResult]:
        """Each model's metrics, intervals and gains, by name."""
        return self.results.models

    def scores(self) -> Any:
        """The test rows, with a column of scores for each model."""
        return as_kind(self._comparison.scores(), self._comparison.log.reading.table_kind)

    def html(self) -> str:
        """The report, as one self-contained page."""
        from wearout.report.page import render

        return render(comparison=self.results, simulated=self._comparison.log.reading.simulated)

    def _repr_html_(self) -> str:
        from wearout.report.page import in_notebook

        return in_notebook(self.html())

    def save(self, folder: str | Path) -> None:
        """Write `report.html`, `results.json`, `scores.parquet`, `tables.md` and `tables.tex`."""
        with new_folder(folder, "comparison") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "results.json").write_text(self.results.to_json(), encoding="utf-8")
            self._comparison.scores().write_parquet(draft / "scores.parquet")
            write_tables(self.results.tables, draft)


def usual_models(log: Log) -> list[str]:
    """The rankers that `compare` fits unless it is given others."""
    if not log.has_non_clicks:
        return ["popular", "frec", "frec-plus"]
    logged = ["logged"] if log.position is not None and has_slates(log) else []
    return [*logged, "popular", "ctr", "cap", "discount", "ctr-context", "far", "far-plus"]


def noting_sample(results: ComparisonResults, log: Log) -> ComparisonResults:
    """The results, with a note if they rest on a sample of the users."""
    return replace(results, notes=(log.note, *results.notes)) if isinstance(log, UserSample) else results


@documents_keywords(Protocol, ReadOptions, Resources)
def compare(
    log: Any,
    models: Sequence[ModelArgument] | Mapping[str, ModelArgument] | ModelArgument | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    baseline: ModelArgument | None = None,
    seed: int = 0,
    paper: Literal["far", "frec"] | None = None,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **options: Unpack[ProtocolKeywords],
) -> Compared:
    """Fit several rankers on the same rows of a log, and test them all on the same held-out rows.

    Args:
        log: Anything that `read_log` takes. A log that is too large to train on is sampled by user.
        models: A list, or text such as "ctr,far", of rankers to fit and of saved models: their folders, or
            `Model` objects. A mapping gives each a label. By default, the rules and the trees.
        settings: The rankers' settings. `trees` applies to every model that has it, and `far.trees` to one.
        baseline: The model that stands for production, given like one of `models`. By default `upstream`
            if the log has a `base_score`, else the logged order, else `ctr`.
        seed: Fixes every random draw.
        paper: "far" gives that paper's Tables 2 to 4. "frec" gives that paper's Tables 3 and 5, and takes
            its protocol and networks wherever you give none.
        checkpoints: A folder in which to save finished fits, so that a second call resumes after a kill.
        reading: The reading keywords, as one object.

    Returns:
        The metrics, tests, scores and report. A model that fails is named in `results.failures`.

    Raises:
        InputError: If the log, a name or a setting cannot be used, or a column leaks the label.
    """
    protocol, reading, resources = split_protocol(options, reading)
    folder = None if checkpoints is None else Path(checkpoints)
    if paper not in (None, "far", "frec"):
        raise InputError(f"There is no paper named '{paper}'. Use far or frec.")
    if paper == "far" and (
        models is not None or baseline is not None or protocol.split is not None or protocol.fractions
    ):
        raise InputError(
            "--paper far chooses its own models and splits: "
            "give no --models, --baseline, --split or --fractions."
        )
    named = NamedModels(models, baseline)
    with training_log(log, named.reading(reading), resources, settings or {}, seed) as log:
        if paper == "far":
            comparison, results = far_tables(log, settings or {}, protocol, seed, folder)
            return Compared(noting_sample(results, log), comparison)
        if models is None:
            named.add(NETWORKS if paper else usual_models(log))
        # A paper's tables compare with the best of the other models, and need no production.
        production = None if paper and baseline is None else Baseline.of(log, named.baseline)
        if production is not None:
            named.add_first(production.label)
        named.check_inputs(log)
        specs = model_specs(named.to_fit, log, settings or {}) if named.to_fit else {}
        protocol = protocol.following(paper, log.has_non_clicks)
        comparison = Comparison(log, protocol, seed, folder, named.trained_until)
        comparison.add(named.entries(specs))
        results = comparison.results() if production is None else against_production(comparison, production)
        results = noting_sample(results, log)
    if paper or protocol.seeds > 1:
        results = replace(results, tables=(accuracy_table(results), cost_table(results), *results.tables))
    return Compared(results, comparison)
