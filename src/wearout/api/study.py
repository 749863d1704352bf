"""The FRec paper's studies, on any log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

from wearout.api.training import ProtocolKeywords, training_log
from wearout.api.workspace import split_protocol
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.case_study import case, choose_case
from wearout.evaluation.papers.figures import StudyResults
from wearout.evaluation.papers.proxy import ProxySlates, by_proxy
from wearout.evaluation.papers.typeset import write_tables
from wearout.evaluation.papers.variants import Sweep, ablated, ablations
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.features.batch import UserSample
from wearout.io.options import ReadOptions
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import comma_separated
from wearout.training.specs import model_specs

Name = Literal["ablations", "sweep", "proxy", "case"]

_MODELS = {"proxy": ("sasrec", "clsr", "frec"), "case": ("sli-rec", "frec")}
"""The paper's models, for the studies that have more than FRec."""


@dataclass(frozen=True, eq=False, repr=False)
class Studied:
    """The result of `study`. It shows as the report in a notebook."""

    results: StudyResults
    """Everything in `study.json`."""
    simulated: bool = False

    def __repr__(self) -> str:
        return f"<Study: {self.results.conclusion}>"

    def html(self) -> str:
        """The report, as one self-contained page."""
        from wearout.report.study import render_study

        return render_study(self.results, self.simulated)

    def _repr_html_(self) -> str:
        from wearout.report.page import in_notebook

        return in_notebook(self.html())

    def save(self, folder: str | Path) -> None:
        """Write `report.html`, `study.json`, `tables.md` and `tables.tex`."""
        with new_folder(folder, "study") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "study.json").write_text(self.results.to_json(), encoding="utf-8")
            write_tables(self.results.tables, draft)


@documents_keywords(Protocol, ReadOptions, Resources)
def study(
    name: Name,
    log: Any,
    models: Sequence[str] | str | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Any] | None = None,
    user: str | int | None = None,
    seed: int = 0,
    paper: Literal["frec"] | None = None,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **options: Unpack[ProtocolKeywords],
) -> Studied:
    """Run one of the FRec paper's studies on a log.

    Args:
        name: "ablations" (Figure 5) fits FRec without each of its parts. "sweep" (Figure 9) fits one model
            with each value in `vary`. "proxy" (Figure 7) measures accuracy by how much fatigue should
            matter. "case" (Figure 6) shows one slate as each model orders it.
        log: Anything that `read_log` takes. A log that is too large to train on is sampled by user.
        models: The rankers' names, as a list or as "ctr,far". By default, the paper's.
        settings: The rankers' settings. `trees` applies to every model that has it, and `far.trees` to one.
        vary: For "sweep": each setting's values, as in `{"window": [10, 40]}`.
        user: For "case": whose slate to show. By default, the one in which fatigue should matter most.
        seed: Fixes every random draw.
        paper: "frec" takes that paper's split and k-core wherever you give none.
        checkpoints: A folder in which to save finished fits, so that a second call resumes after a kill.
        reading: The reading keywords, as one object.

    Returns:
        The study's figures, tables and report.

    Raises:
        InputError: If the log, a name or a setting cannot be used, or an argument is for another study.
    """
    protocol, reading, resources = split_protocol(options, reading)
    names = list(_MODELS.get(name, ["frec"]) if models is None else comma_separated(models))
    _check(name, names, vary, user, protocol)
    values, folder = settings or {}, None if checkpoints is None else Path(checkpoints)
    with training_log(log, reading, resources, values, seed, None if user is None else str(user)) as log:
        comparison = Comparison(log, protocol.following(paper, log.has_non_clicks), seed, folder)
        if name == "ablations":
            comparison.add(ablated(log, values))
            found = ablations(comparison)
        elif name == "sweep":
            sweep = Sweep(names[0], log, values, vary or {})
            comparison.add(sweep.specs)
            found = sweep.results(comparison)
        else:
            specs, slates = model_specs(names, log, values), ProxySlates.of(comparison)
            chosen = choose_case(comparison, slates, user) if name == "case" else None
            comparison.add(specs)
            found = by_proxy(comparison, slates) if chosen is None else case(comparison, slates, chosen)
    if isinstance(log, UserSample):
        found = replace(found, notes=(log.note, *found.notes))
    return Studied(found, log.reading.simulated)


def _check(name: str, models: Sequence[str], vary: object, user: object, protocol: Protocol) -> None:
    if name not in get_args(Name):
        raise InputError(f"There is no study named '{name}'. The studies are: {', '.join(get_args(Name))}.")
    if vary and name != "sweep":
        raise InputError("--vary is for the 'sweep' study.")
    if user is not None and name != "case":
        raise InputError("--user is for the 'case' study.")
    if name == "ablations" and list(models) != ["frec"]:
        raise InputError(
            "The ablations are FRec's: leave out --models. For FAR's, use 'compare --paper far'."
        )
    if name == "sweep" and len(models) != 1:
        raise InputError("A sweep is of one model, as in --models far --vary leaves=8,16,32.")
    if name == "case" and protocol.seeds > 1:
        raise InputError(
            "A case shows one fit of each model: leave out --seeds, and choose the fit with --seed."
        )
