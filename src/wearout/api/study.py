"""The FRec paper's studies, on any log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from wearout.api.training import training_log
from wearout.api.workspace import split_protocol
from wearout.errors import InputError
from wearout.evaluation.compare import Comparison
from wearout.evaluation.papers.case_study import case, choose_case
from wearout.evaluation.papers.figures import Findings
from wearout.evaluation.papers.proxy import Lists, by_proxy
from wearout.evaluation.papers.typeset import write_tables
from wearout.evaluation.papers.variants import Sweep, ablated, ablations
from wearout.evaluation.protocol import Protocol
from wearout.features.batch import UserSample
from wearout.io.options import ReadOptions
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import comma_separated
from wearout.training.model_selector import recipes

Name = Literal["ablations", "sweep", "proxy", "case"]

_MODELS = {"proxy": ("sasrec", "clsr", "frec"), "case": ("sli-rec", "frec")}
"""The paper's, where it has more than FRec."""


@dataclass(frozen=True, eq=False, repr=False)
class Studied:
    """The result of `study`. It shows as the report in a notebook."""

    results: Findings
    """Everything in `study.json`."""
    simulated: bool = False

    def __repr__(self) -> str:
        return f"<Study: {self.results.conclusion}>"

    def html(self) -> str:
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
    **protocol: Any,
) -> Studied:
    """Run one of the paper's studies. The arguments that `compare` has too mean the same.

    - `ablations` (Figure 5): FRec without each of its parts.
    - `sweep` (Figure 9): one model over the values in `vary`, as in `{"window": [10, 40]}`.
    - `proxy` (Figure 7): each model's accuracy by how much fatigue should matter.
    - `case` (Figure 6): one list, of `user` if given, as each model orders it.
    """
    rules, reading, resources = split_protocol(protocol, reading)
    names = list(_MODELS.get(name, ["frec"]) if models is None else comma_separated(models))
    _check(name, names, vary, user, rules)
    values, folder = settings or {}, None if checkpoints is None else Path(checkpoints)
    with training_log(log, reading, resources, values, seed, None if user is None else str(user)) as log:
        contest = Comparison(log, rules.following(paper, log.has_non_clicks), seed, folder)
        if name == "ablations":
            contest.enter(ablated(log, values))
            found = ablations(contest)
        elif name == "sweep":
            sweep = Sweep(names[0], log, values, vary or {})
            contest.enter(sweep.entries)
            found = sweep.findings(contest)
        else:
            entries, lists = recipes(names, log, values), Lists.of(contest)
            chosen = choose_case(contest, lists, user) if name == "case" else None
            contest.enter(entries)
            found = by_proxy(contest, lists) if chosen is None else case(contest, lists, chosen)
    if isinstance(log, UserSample):
        found = replace(found, notes=(log.note, *found.notes))
    return Studied(found, log.reading.simulated)


def _check(name: str, models: Sequence[str], vary: object, user: object, rules: Protocol) -> None:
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
    if name == "case" and rules.seeds > 1:
        raise InputError(
            "A case shows one fit of each model: leave out --seeds, and choose the fit with --seed."
        )
