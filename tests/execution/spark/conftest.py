import shutil
from pathlib import Path

import polars as pl
import pytest

MASTER = "local-cluster[2,1,700]"
# The jobs are tiny, so Java's optimising compiler would take longer than it saves.
QUICK_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """Two executor processes, on loopback."""
    pyspark = pytest.importorskip("pyspark")
    if not shutil.which("java"):
        pytest.skip("Java is not installed")
    from wearout.execution.spark.session import new_session

    home = tmp_path_factory.mktemp("spark")  # Executors keep their logs under SPARK_HOME.
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    settings = {
        "spark.executor.memory": "700m",
        "spark.default.parallelism": "2",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.locality.wait": "0",
        "spark.driver.extraJavaOptions": QUICK_START,
        "spark.executor.extraJavaOptions": QUICK_START,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(home))
        with new_session(MASTER, home, settings) as session:
            yield session


@pytest.fixture
def to_spark(spark, tmp_path_factory):
    """Makes a Spark DataFrame of two partitions. Spark 3.5 takes no Arrow table, so it uses Parquet."""

    def convert(frame):
        folder = tmp_path_factory.mktemp("table")
        for number, half in enumerate(frame.iter_slices(len(frame) // 2 + 1)):
            half.write_parquet(folder / f"{number}.parquet")
        return spark.read.parquet(str(folder))

    return convert


@pytest.fixture
def from_spark(tmp_path_factory):
    """Collects a Spark DataFrame as a Polars one."""

    def convert(table):
        folder = tmp_path_factory.mktemp("table") / "rows"
        table.write.parquet(str(folder))
        return pl.read_parquet(folder / "*.parquet")

    return convert
