"""Training, saving, loading and using one model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from wearout.api.rank import rank
from wearout.api.workspace import split_options
from wearout.execution.options import Resources
from wearout.features.far import GROUPS
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker, save_ranker
from wearout.rankers.registry import AUTO
from wearout.runtime.settings import comma_separated


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted ranker that takes and returns tables."""

    ranker: Ranker

    def __repr__(self) -> str:
        return f"<Model '{self.name}'>"

    @property
    def name(self) -> str:
        """The kind of ranker, such as `far`; after `auto`, the one that it chose."""
        return self.ranker.name

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load`, `Reranker` and the commands open. It holds no user histories."""
        save_ranker(self.ranker, folder)

    def rank(
        self,
        candidates: Any,
        history: Any,
        policy: Policy | None = None,
        *,
        out: str | Path | None = None,
        **options: Any,
    ) -> Any:
        """The candidates' rows, in their order, with `score` and `rank` (1 is best, within each list).

        Each row sees only the `history` strictly before its time. Attributes that the candidates lack, such
        as the category, are taken from the history. Spark DataFrames give one, in no set order. With `out=`,
        the table goes to that file, and the number of rows is returned. Further keywords are `memory`,
        `spill_dir`, `spark` and those of `read_log`.
        """
        return rank(self.ranker, candidates, history, policy or Policy(), *split_options(options), out)

    def recommend(self, history: Any, k: int = 10, **options: Any) -> Any:
        """Each user's top `k` items from the catalogue: `user_id`, `item_id`, `score` and `rank`."""
        from wearout.api.recommend import recommend

        return recommend(self.ranker, history, k, **options)


def train(
    log: Any,
    model: str = AUTO,
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    checkpoints: str | Path | None = None,
    reading: ReadOptions | None = None,
    **keywords: Any,
) -> Model:
    """Fit a ranker on anything that `read_log` takes. The newest tenth of the log serves for early stopping.

    Settings go in a mapping or as keywords: `train(log, "far", trees=100)`. A network that is given a
    `checkpoints` folder resumes from it after a kill. Further keywords are those of `read_log`, and `memory`,
    `spill_dir` and `spark`. A log that exceeds the memory is sampled.
    """
    from wearout.api.training import check_outcomes, training_log
    from wearout.evaluation.protocol import Protocol
    from wearout.training.model_selector import ModelSelector, recipes, training_on_all

    options = {key: keywords.pop(key) for key in list(keywords) if _is_option(key, keywords[key])}
    reading, resources = split_options({"options": reading, **options})
    values = {**(settings or {}), **keywords}
    with training_log(log, reading, resources, values, seed) as rows:
        recipe = recipes([model], rows, values)[model]
        training = training_on_all(rows, seed, None if checkpoints is None else Path(checkpoints))
        check_outcomes(rows, model)
        return Model(ModelSelector(training, Protocol()).fit(recipe).ranker)


def _is_option(key: str, value: Any) -> bool:
    """Whether a keyword of `train` is about the log or the machine, and so is no setting."""
    if key == "groups" and value:  # Both `read_log`'s columns and the trees' feature groups have this name.
        return not GROUPS.keys() >= set(comma_separated(value))
    return any(key == field.name for group in (ReadOptions, Resources) for field in fields(group))


def load(folder: str | Path) -> Model:
    """Open a folder that `Model.save`, `wearout train` or `wearout run` wrote."""
    return Model(load_ranker(folder))
