"""Spark, with executors in processes of their own, gives the answers of one process."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

import wearout
from tests.execution.logs import (
    TINY,
    app,
    assert_same_diagnosis,
    assert_same_log,
    events,
    feed,
    skewed,
    tiring_app,
    with_strays,
)
from wearout.api.workspace import open_workspace
from wearout.execution import budget
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources

pytestmark = [
    pytest.mark.xdist_group("spark"),
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
]


@pytest.fixture(scope="module")
def log():
    return feed()


@contextmanager
def setting(spark, key, value):
    spark.conf.set(key, value)
    try:
        yield
    finally:
        spark.conf.unset(key)


def processes_of(spark):
    return psutil.Process(spark.sparkContext._gateway.proc.pid).children(recursive=True)


def test_the_command_writes_the_same_features_from_several_files(spark, command, tmp_path):
    (folder := tmp_path / "log").mkdir()
    with_strays(events())[:1500].write_csv(folder / "a.csv")
    with_strays(events())[1500:].write_parquet(folder / "b.parquet")
    status, _, said = command(
        "features", folder, "--out", tmp_path / "out.parquet", "--spark", spark.sparkContext.master
    )
    assert status == 0
    assert f"{(events()['event'] == 'share').sum()} 'share' events" in said
    assert "Set aside 3 rows with a timestamp" in said
    assert_frame_equal(
        pl.read_parquet(tmp_path / "out.parquet"), wearout.fatigue_features(folder), check_exact=True
    )


def test_a_bad_row_on_an_executor_is_named(spark, command, tmp_path):
    (tmp_path / "log.csv").write_text(
        "user_id,item_id,timestamp\nu,a,1700000000\nu,b,später\n", encoding="utf-8"
    )
    status, _, said = command("check", tmp_path / "log.csv", "--spark", spark.sparkContext.master)
    assert status == 2
    assert "line 3, column 'timestamp': 'später' is not a time" in said


def test_spark_tables_go_in_and_come_out(spark, to_spark, from_spark, log):
    # Only the last rows show that days come first.
    rows = (
        events()
        .sort("timestamp")
        .with_columns(pl.from_epoch(pl.col("timestamp") - 4 * 86_400).dt.strftime("%d/%m/%Y %H:%M:%S"))
    )
    table = to_spark(rows)
    with setting(spark, "spark.sql.execution.arrow.useLargeVarTypes", "true"):
        found = wearout.fatigue_features(table)
    assert_frame_equal(
        from_spark(found), wearout.fatigue_features(rows), check_row_order=False, check_exact=True
    )

    model = wearout.train(log, "far-plus", trees=10, patience=0, debias=False)
    asked = log.head(2000).select(
        "user_id", "item_id", "timestamp", row=pl.int_range(2000), tags=pl.lit(["x.y"])
    )
    ranked = model.rank(to_spark(asked), history=log)
    assert_frame_equal(from_spark(ranked).sort("row"), model.rank(asked, history=log), check_exact=True)


def test_an_app_is_the_same_log_on_spark(spark, to_spark):
    rows, reading = app()
    log, table = wearout.read_log(rows, reading), to_spark(rows)
    with open_workspace(Resources(spark=spark), table) as space:
        (buckets,) = space.read(budget.CHECKING, Source(table, reading))
        assert_same_log(buckets, log)


def test_run_gives_the_same_diagnosis_and_trains_on_the_same_sample(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_FEWEST_ROWS", 10_000)
    rows, reading = tiring_app()
    rows.write_parquet(path := tmp_path / "log.parquet")
    found = wearout.run(path.as_uri(), {"trees": 5}, reading=reading, spark=spark, memory=TINY)
    spilled = wearout.run(path, {"trees": 5}, reading=reading, memory=TINY)
    assert found.diagnosis.policy.rules
    assert_same_diagnosis(found.diagnosis, wearout.diagnose(rows, options=reading))
    assert "seeded sample" in found.results.notes[0]
    for name, result in spilled.results.models.items():
        assert found.results.models[name].metrics == result.metrics


def test_many_buckets_add_up_on_the_executors(spark, monkeypatch):
    from wearout.execution.spark import partitions as parts

    monkeypatch.setattr(parts, "_ADDED_TOGETHER", 2)
    three = parts.Cluster(spark.sparkContext).spread(np.full(2, 10**n) for n in range(3))
    assert three.reduce(lambda part: part).tolist() == [111, 111]
    late = [parts.record(0, number, "abcd"[number]) for number in (1, 3, 0, 2)]
    assert "".join(parts._by_number(late)) == "abcd"


def test_a_spelling_that_starts_late_is_settled_by_all_partitions(spark, from_spark):
    def table(*late):
        """The first 1,000 rows raise no question; each late time lies in a partition of its own."""
        times = [["2025-01-01 10:00:00"] * 1000, *([time] for time in late)]
        rows = spark.sparkContext.parallelize(times, len(times)).flatMap(
            lambda own: [("u", f"{time}#{n}", time, n % 2) for n, time in enumerate(own)]
        )
        return spark.createDataFrame(rows, "user_id string, item_id string, timestamp string, clicked int")

    found = from_spark(wearout.fatigue_features(table("03/04/2025 10:00", "25/04/2025 10:00")))
    assert sorted(set(found["timestamp"].dt.strftime("%B %d"))) == ["April 03", "April 25", "January 01"]
    with pytest.raises(wearout.InputError, match="row 1 of partition 2, column 'timestamp': 'soon'"):
        wearout.fatigue_features(table("2025-01-02 10:00:00", "soon"))
    with pytest.raises(wearout.InputError, match="row 1 of partition 2, column 'timestamp': 'soon'"):
        wearout.fatigue_features(table("2025-01-02 10:00:00", "soon").where("timestamp > '2025-01-02'"))


def test_candidates_keep_their_columns_in_a_zone_that_only_java_knows(spark, to_spark, log):
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql.functions import expr, when

    model = wearout.train(log, "discount")
    asked = log.head(50).select("user_id", "item_id", "timestamp", row=pl.int_range(50))
    with setting(spark, "spark.sql.session.timeZone", "GMT+8"):
        table = to_spark(asked).select(
            "*",
            expr("array(named_struct('at', timestamp))").alias("^r.*$"),
            expr("row / 2").alias("SCORE"),
            when(expr("row > 0"), array_to_vector(expr("array(1d)"))).alias("vector"),
        )
        ranked = model.rank(table, history=log)
        found, given = (sorted(each.collect(), key=lambda row: row[3]) for each in (ranked, table))
    assert ranked.columns[4:] == ["^r.*$", "input_SCORE", "vector", "score", "rank"]
    assert [row[:-2] for row in found] == given
    assert [row.score for row in found] == model.rank(asked, history=log)["score"].to_list()


def test_a_column_that_cannot_leave_spark_matters_only_if_it_is_used(spark):
    table = spark.sql("select 1 user_id, 2 item_id, 1700000000 timestamp, interval 1 month term")
    with pytest.raises(wearout.InputError, match="column 'term': Spark cannot hand interval month"):
        wearout.fatigue_features(table, groups=["term"])
    with pytest.raises(wearout.InputError, match="has no rows"):
        wearout.fatigue_features(table.limit(0))


def test_a_refusal_on_an_executor_can_be_read_with_or_without_the_driver():
    errors = pytest.importorskip("wearout.execution.spark.errors")

    def refuse():
        with errors.on_executor():
            raise wearout.InputError(message)

    message = 'Add the column "später\\".\nOr not.'
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(refuse).exception()
    assert "Add the column" in str(report)
    with pytest.raises(wearout.InputError) as caught, errors.on_driver():
        raise RuntimeError(f'Job aborted: {report} in "task 1"')
    assert str(caught.value) == message


def test_a_session_of_another_thread_is_used_and_left_running(spark):
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(wearout.fatigue_features, events(), spark=spark.sparkContext.master).result()
    assert_frame_equal(found, wearout.fatigue_features(events()), check_exact=True)
    assert spark.sparkContext.parallelize([1]).count() == 1


def test_everything_listens_on_loopback(spark):
    own = [psutil.Process(spark.sparkContext._gateway.proc.pid), *processes_of(spark)]
    listening = set()
    for process in own:
        with suppress(psutil.NoSuchProcess):  # A Python worker that has just ended.
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def is_executor(process):
    try:
        return any("ExecutorBackend" in word for word in process.cmdline())
    except psutil.NoSuchProcess:  # A Python worker that has just ended.
        return False


def test_a_skewed_log_survives_the_loss_of_an_executor(spark, tmp_path, caplog):
    skewed().write_parquet(path := tmp_path / "log.parquet")
    victim, _ = filter(is_executor, processes_of(spark))
    tracker, finished, killed = spark.sparkContext.statusTracker(), threading.Event(), threading.Event()

    def kill_once_it_holds_buckets():
        while not finished.is_set() and not killed.is_set():
            if "Columns of the log" in caplog.text and tracker.getActiveStageIds():
                victim.kill()
                killed.set()
            time.sleep(0.05)

    caplog.set_level(logging.INFO, "wearout")
    (killer := threading.Thread(target=kill_once_it_holds_buckets)).start()
    try:
        wearout.fatigue_features(path, spark=spark, out=tmp_path / "out.parquet")
    finally:
        finished.set()
        killer.join()
    assert killed.is_set()
    assert_frame_equal(
        pl.read_parquet(tmp_path / "out.parquet"), wearout.fatigue_features(path), check_exact=True
    )
