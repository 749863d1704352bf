"""FAR (Ma, Liu and Shen, WWW 2016): boosted trees on the 34 fatigue features, and its trained baseline."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from wearout.data.log import Log
from wearout.errors import InputError
from wearout.features.batch import Batch
from wearout.features.encoding import GIVEN, Context, fit_given
from wearout.features.far import GROUPS, MEASURED, SOURCES, measure
from wearout.rankers.base import Training
from wearout.rankers.trees.base import Encoder, Trees
from wearout.rankers.trees.boosting import TreeSettings
from wearout.runtime.settings import comma_separated

Group = Literal["ctr", "item", "category", "position", "temporal", "context"]
Groups = Annotated[
    tuple[Group, ...],
    BeforeValidator(comma_separated),
    Field(min_length=1, description="The feature groups to use."),
]


class FarSettings(TreeSettings):
    groups: Groups = get_args(Group)


class CtrContextSettings(FarSettings):
    groups: Groups = ("ctr", "context")


def supported(log: Log, groups: Iterable[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The features of some groups that a log can give, and the optional columns that those read."""
    absent = {name for column in SOURCES.keys() - log.columns - {"published"} for name in SOURCES[column]}
    features = tuple(
        name for group in GROUPS if group in groups for name in GROUPS[group] if name not in absent
    )
    if not features:
        raise InputError(
            f"The log has no column for the feature group '{', '.join(groups)}'. Add another group."
        )
    return features, frozenset(
        column for column in log.columns & SOURCES.keys() if set(SOURCES[column]) & set(features)
    )


@dataclass(frozen=True)
class FarEncoder(Encoder):
    anchored: bool

    def measure(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        measured = dict(zip(MEASURED, measure(batch, retention, self.wanted).T, strict=True))
        context = self.context.columns(batch, measured["user_clicks_before"])
        return measured | context | self.given_columns(batch)

    def start(self, columns: np.ndarray) -> np.ndarray:
        """Halfway between the item's click rate and the mean, so that no trees at all rank as `ctr` does."""
        if not self.anchored:
            return np.full(columns.shape[1], self.mean_log_odds)
        ctr = columns[self.features.index("ctr")].astype(np.float64)
        rate = np.clip((self.context.click_rate + ctr) / 2, 1e-9, 1 - 1e-9)
        return np.log(rate / (1 - rate))


class Far(Trees):
    name = "far"
    settings_type = FarSettings
    encoder_type = FarEncoder
    rising = frozenset({"ctr"})

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns & {*SOURCES, *log.features}

    @classmethod
    def prepare(
        cls, training: Training, settings: FarSettings, context: Context
    ) -> tuple[Encoder, frozenset[str]]:
        features, inputs = supported(training.log, settings.groups)
        given = fit_given(training.log, training.train)
        features += tuple(GIVEN + name for name in given)
        anchored = settings.anchored and "ctr" in features
        return FarEncoder(features, context, anchored, given=given), inputs.union(given)

    def without_fatigue(self) -> dict[str, Any]:
        return {"groups": ("ctr", "context")}


class CtrContext(Far):
    name = "ctr-context"
    settings_type = CtrContextSettings
