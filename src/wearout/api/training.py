"""Reading a log for training: all of it, or a sample of its users if it is too large."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wearout.api.workspace import JobKeywords, open_workspace
from wearout.data.log import Log
from wearout.data.samplers import Sampler
from wearout.errors import InputError
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import TRAINING
from wearout.execution.local.workspace import Source, Workspace
from wearout.execution.options import Resources
from wearout.execution.sample import sample_to_train
from wearout.io.options import ReadOptions
from wearout.rankers.base import Settings
from wearout.runtime.settings import parse_settings


class ProtocolKeywords(JobKeywords, total=False):
    """The keywords that `split_protocol` takes, for use as `**options: Unpack[ProtocolKeywords]`."""

    split: str | None
    fractions: Sequence[float]
    cutoffs: Sequence[int]
    seeds: int
    core: int | None
    negatives: int
    sampler: Sampler
    catalogue: bool


_NEED_NO_CLICKS = ("logged", "upstream", "cap")


def check_outcomes(log: Log, model: str) -> None:
    """Refuse a log with only one outcome, from which a model would learn to score all items alike."""
    if model in _NEED_NO_CLICKS:
        return
    if not log.clicked.any():
        raise InputError(
            "The log has no clicks to learn from. Check that they are recorded, with 'wearout check'."
        )
    if log.has_non_clicks and log.clicked.all() and model != "popular":
        column = "event" if log.layout == "events" else "clicked"
        raise InputError(
            "Every row of the log is a click, so nothing shows what users ignore. Add the impressions that "
            f"had no click, or read it as a log of clicks alone with --column {column}="
        )


def rows_to_train(
    space: Workspace, log: BucketedLog, settings: Mapping[str, Any], seed: int, user: str | None = None
) -> Log:
    """The whole log, or a `UserSample` of it, which is valid only while the workspace is open."""
    shared = {key: value for key, value in settings.items() if key in Settings.model_fields}
    return sample_to_train(space, log, seed, parse_settings(Settings, shared).retention, user)


@contextmanager
def training_log(
    source: Any,
    reading: ReadOptions | None,
    resources: Resources,
    settings: Mapping[str, Any],
    seed: int,
    user: str | None = None,
) -> Iterator[Log]:
    """Read a log, and yield its `rows_to_train`."""
    with open_workspace(resources, source) as space:
        (log,) = space.read(TRAINING, Source(source, reading))
        yield rows_to_train(space, log, settings, seed, user)
