"""Choosing where a job runs: on this machine, within its memory, or on Spark."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import fields
from typing import Any

from wearout.errors import require_extra
from wearout.evaluation.protocol import Protocol
from wearout.execution.local.workspace import Workspace
from wearout.execution.options import Resources
from wearout.execution.spark.session import is_spark_table
from wearout.io.options import ReadKeywords, ReadOptions
from wearout.io.read import read_options
from wearout.runtime.forks import check_not_forked


class JobKeywords(ReadKeywords, total=False):
    """The keywords that `split_options` takes, for use as `**options: Unpack[JobKeywords]`."""

    memory: int | str | None
    spill_dir: Any
    spark: Any
    options: ReadOptions | None


def split_options(keywords: Mapping[str, Any]) -> tuple[ReadOptions, Resources]:
    """A caller's keywords: `memory`, `spill_dir` and `spark`, and those of `read_log`."""
    reading = dict(keywords)
    resources = Resources.taken_from(reading)
    return read_options(reading.pop("options", None), reading), resources


def split_protocol(
    keywords: Mapping[str, Any], reading: ReadOptions | None
) -> tuple[Protocol, ReadOptions, Resources]:
    """A caller's keywords: the fields of `Protocol`, and those of `split_options`."""
    rest = dict(keywords)
    given = {field.name: rest.pop(field.name) for field in fields(Protocol) if field.name in rest}
    return Protocol(**given), *split_options({"options": reading, **rest})


def open_workspace(resources: Resources, *sources: Any) -> closing[Workspace]:
    """On Spark if the caller asks for it, or gives a Spark DataFrame."""
    check_not_forked()
    if resources.spark is None and not any(map(is_spark_table, sources)):
        return closing(Workspace(resources))
    require_extra("spark", "Working on Spark", "pyspark", "pyarrow", "pandas")
    from wearout.execution.spark.workspace import SparkWorkspace

    return closing(SparkWorkspace(resources, sources))
