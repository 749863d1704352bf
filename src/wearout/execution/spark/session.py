"""Finding or starting a Spark session. This module imports without the `spark` extra."""

import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wearout.errors import InputError
from wearout.runtime.threads import cores

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def is_spark_table(source: Any) -> bool:
    """Whether `source` is a Spark DataFrame, found without importing PySpark."""
    return any(
        kind.__name__ == "DataFrame" and kind.__module__.startswith("pyspark.sql")
        for kind in type(source).__mro__
    )


def running_session() -> "SparkSession | None":
    """A session on the SparkContext that any thread of this process has started, if there is one."""
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    # The public `getActiveSession` misses other threads' sessions, and a context that has no session.
    return SparkSession.builder.getOrCreate() if SparkContext._active_spark_context else None


@contextmanager
def new_session(
    master: str, folder: Path, settings: Mapping[str, str] | None = None
) -> Iterator["SparkSession"]:
    """A session that ends with the block. A local one listens on loopback only, and works under `folder`."""
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise InputError("--spark needs Java 17 or later. Install it, or set JAVA_HOME.")
    from pyspark.sql import SparkSession

    with tempfile.TemporaryDirectory(prefix="wearout-", dir=folder, ignore_cleanup_errors=True) as scratch:
        chosen = {
            "spark.ui.showConsoleProgress": "false",
            "spark.executorEnv.POLARS_MAX_THREADS": "1",
            "spark.driver.maxResultSize": "0",
        }
        environment = {}
        if master.startswith("local"):
            environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
            chosen |= {
                "spark.driver.host": "127.0.0.1",
                "spark.driver.bindAddress": "127.0.0.1",
                "spark.ui.enabled": "false",
                "spark.log.level": "OFF",
                "spark.local.dir": scratch,
                "spark.driver.memory": f"{1024 + 512 * _local_tasks(master)}m",
            }
        builder = SparkSession.builder.master(master).appName("wearout")
        with _environment(environment), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # We use Arrow.
            try:
                session = builder.config(map={**chosen, **(settings or {})}).getOrCreate()
            except Exception as error:
                reason = next((line for line in str(error).splitlines() if "Exception: " in line), str(error))
                reason = reason.rpartition("Exception: ")[2].rstrip(".")
                raise InputError(
                    f"Cannot start Spark with the master '{master}': {reason}. "
                    "Give one such as 'local[2]', yarn or spark://HOST:7077."
                ) from None
        try:
            yield session
        finally:
            session.stop()


@contextmanager
def batches_by_rows(session: "SparkSession") -> Iterator[None]:
    """Limit Arrow batches by their rows alone. Measuring a batch after every row triples Java's work."""
    key = "spark.sql.execution.arrow.maxBytesPerBatch"
    if session.conf.get(key, None) is not None:
        yield
        return
    session.conf.set(key, str(2**31 - 1))
    try:
        yield
    finally:
        session.conf.unset(key)


def _local_tasks(master: str) -> int:
    """How many tasks run inside the driver's own JVM."""
    asked = master.removeprefix("local[").removesuffix("]").partition(",")[0]
    if asked == "*":
        return cores()
    return int(asked) if asked.isdecimal() else 1


@contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables that are not set yet, until the block ends."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
