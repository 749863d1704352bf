"""Training, saving, loading and using one model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Unpack

from wearout.api.rank import rank
from wearout.api.workspace import JobKeywords, split_options
from wearout.execution.options import Resources
from wearout.features.far import GROUPS
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy, as_policy
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker, save_ranker
from wearout.rankers.registry import AUTO
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.settings import comma_separated


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted ranker that takes and returns tables. `train` and `load` give one."""

    ranker: Ranker

    def __repr__(self) -> str:
        return f"<Model '{self.name}'>"

    @property
    def name(self) -> str:
        """The kind of ranker, such as `far`; after `auto`, the one that it chose."""
        return self.ranker.name

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load`, `Reranker` and the commands open. It holds no user histories.

        Args:
            folder: Where to write. An earlier model there is replaced.

        Raises:
            InputError: If the folder cannot be written.
        """
        save_ranker(self.ranker, folder)

    @documents_keywords(ReadOptions, Resources)
    def rank(
        self,
        candidates: Any,
        history: Any,
        policy: Policy | str | Path | None = None,
        *,
        out: str | Path | None = None,
        **options: Unpack[JobKeywords],
    ) -> Any:
        """Score candidates, and rank them within each slate.

        Args:
            candidates: A log that needs no clicks. Attributes that it lacks, such as the category, are taken
                from the history.
            history: A log of what users have seen and clicked. Each candidate sees only the events strictly
                before its own time.
            policy: The rules to apply, or the path of their file.
            out: A .parquet or .csv file to write the table to, without holding it in memory.

        Returns:
            The candidates' rows, in their order, with `score` and `rank` (1 is best), in the kind of table
            that was given. A Spark DataFrame has no set order. With `out`, the number of rows instead.
            With rules, `held_by` names those that demoted a row, and dropped rows are left out.

        Raises:
            InputError: If a table cannot be read, or lacks a column that the model was trained with.
        """
        return rank(self.ranker, candidates, history, as_policy(policy), *split_options(options), out)

    @documents_keywords(ReadOptions, Resources)
    def recommend(
        self,
        history: Any,
        k: int = 10,
        *,
        skip_clicked: bool = False,
        exact: bool = False,
        surface: str | None = None,
        policy: Policy | str | Path | None = None,
        out: str | Path | None = None,
        **options: Unpack[JobKeywords],
    ) -> Any:
        """Find each user's best items in the whole catalogue.

        The catalogue is every item in the history, in its `items` table, or known to a network. Scores are
        those that `rank` gives in the minute after the history ends.

        Args:
            history: A log of what users have seen and clicked. Every user in it gets recommendations.
            k: How many items to give each user.
            skip_clicked: Leave out the items that a user has clicked.
            exact: Score every item. Otherwise, past 2,000 items, `frec`, `frec-plus` and `mgnm` rank only a
                retrieved shortlist.
            surface: Where the items will be shown, for a model or a rule that reads it.
            policy: The rules to apply, or the path of their file. The table then has `held_by` too.
            out: A .parquet or .csv file to write the table to, without holding it in memory.

        Returns:
            A table of `user_id`, `item_id`, `score` and `rank`. With `out`, the number of rows instead.

        Raises:
            InputError: If the history cannot be read or is empty, or the model needs a column, such as
                `base_score`, that a catalogue does not have.
        """
        from wearout.api.recommend import recommend

        return recommend(
            self.ranker,
            history,
            k,
            skip_clicked=skip_clicked,
            exact=exact,
            surface=surface,
            policy=as_policy(policy),
            out=out,
            **options,
        )


@documents_keywords(ReadOptions, Resources)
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
    """Fit a ranker on a log. The same log, settings and seed give the same model.

    The newest tenth of the log serves for early stopping and for `auto`'s choice.

    Args:
        log: Anything that `read_log` takes. A log that is too large to train on is sampled by user.
        model: A ranker's name, such as "far-plus". "auto" chooses one on validation data.
        settings: The ranker's settings. They may also be keywords, as in `train(log, "far", trees=100)`. For
            "auto", `time_budget` limits the seconds spent on choosing, at the price of a repeatable result.
        seed: Fixes every random draw.
        checkpoints: A folder in which a network saves its progress, so as to resume after a kill.
        reading: The reading keywords, as one object.

    Returns:
        The fitted model.

    Raises:
        InputError: If the log, the name or a setting cannot be used, or a column leaks the label.
    """
    from wearout.api.training import check_outcomes, training_log
    from wearout.evaluation.protocol import Protocol
    from wearout.evaluation.validation import ValidationRows
    from wearout.training.model_selector import ModelSelector, training_on_all
    from wearout.training.specs import model_specs

    options = {key: keywords.pop(key) for key in list(keywords) if _is_option(key, keywords[key])}
    reading, resources = split_options({"options": reading, **options})
    values = {**(settings or {}), **keywords}
    with training_log(log, reading, resources, values, seed) as rows:
        spec = model_specs([model], rows, values)[model]
        training = training_on_all(rows, seed, None if checkpoints is None else Path(checkpoints))
        check_outcomes(rows, model)
        return Model(ModelSelector(training, ValidationRows(training, Protocol())).fit(spec).ranker)


def _is_option(key: str, value: Any) -> bool:
    """Whether a keyword of `train` is an option for reading or for resources, rather than a setting."""
    if key == "groups" and value:  # Both `read_log`'s columns and the trees' feature groups have this name.
        return not GROUPS.keys() >= set(comma_separated(value))
    return any(key == field.name for group in (ReadOptions, Resources) for field in fields(group))


def load(folder: str | Path) -> Model:
    """Open a saved model.

    Args:
        folder: What `Model.save`, `wearout train` or `wearout run` wrote. The word "upstream" gives the
            model that ranks by `base_score`, which needs no training.

    Returns:
        The model.

    Raises:
        InputError: If the folder holds no model, a damaged one, or one from a newer version.
    """
    return Model(load_ranker(folder))
