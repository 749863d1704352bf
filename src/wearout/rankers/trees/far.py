"""FAR (Ma, Liu and Shen, WWW 2016): boosted trees on the 34 fatigue features, and its trained baseline."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from wearout.data.log import Log
from wearout.errors import InputError
from wearout.features.batch import Batch
from wearout.features.encoding import EXTRA_PREFIX, Context, fit_extra_features
from wearout.features.far import GROUPS, MEASURED, SOURCES, measure
from wearout.rankers.base import Training
from wearout.rankers.trees.base import FeatureEncoder, Trees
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


def available_features(log: Log, groups: Iterable[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The features in these groups that the log has columns for, and the optional columns that they read."""
    # `item_age` does without `published`: it then counts from the item's first impression.
    absent_columns = SOURCES.keys() - log.columns - {"published"}
    absent = {name for column in absent_columns for name in SOURCES[column]}
    features = tuple(
        name for group in GROUPS if group in groups for name in GROUPS[group] if name not in absent
    )
    if not features:
        raise InputError(
            f"The log has no column for the feature group '{', '.join(groups)}'. Add another group."
        )
    inputs = [column for column in log.columns & SOURCES.keys() if set(SOURCES[column]) & set(features)]
    return features, frozenset(inputs)


@dataclass(frozen=True)
class FarEncoder(FeatureEncoder):
    anchored: bool

    def measure(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        measured = dict(zip(MEASURED, measure(batch, retention, self.feature_set).T, strict=True))
        context = self.context.columns(batch, measured["user_clicks_before"])
        return measured | context | self.extra_columns(batch)

    def init_score(self, columns: np.ndarray) -> np.ndarray:
        """Halfway between the item's click rate and the mean, so that with no trees it ranks like `ctr`."""
        if not self.anchored:
            return np.full(columns.shape[1], self.mean_log_odds)
        ctr = columns[self.features.index("ctr")].astype(np.float64)
        rate = np.clip((self.context.click_rate + ctr) / 2, 1e-9, 1 - 1e-9)
        return np.log(rate / (1 - rate))


class Far(Trees):
    """LambdaMART on the paper's features."""

    name = "far"
    settings_type = FarSettings
    encoder_type = FarEncoder
    monotone_features = frozenset({"ctr"})

    @classmethod
    def reads(cls, log: Log) -> frozenset[str]:
        return log.columns & {*SOURCES, *log.features}

    @classmethod
    def prepare(
        cls, training: Training, settings: FarSettings, context: Context
    ) -> tuple[FeatureEncoder, frozenset[str]]:
        features, inputs = available_features(training.log, settings.groups)
        extra_features = fit_extra_features(training.log, training.train)
        features += tuple(EXTRA_PREFIX + name for name in extra_features)
        anchored = settings.anchored and "ctr" in features
        return FarEncoder(features, context, anchored, extra_features=extra_features), inputs.union(
            extra_features
        )

    def without_fatigue(self) -> dict[str, Any]:
        return {"groups": ("ctr", "context")}


class CtrContext(Far):
    """The paper's baseline: the same trees, on the click rate and context features alone."""

    name = "ctr-context"
    settings_type = CtrContextSettings
