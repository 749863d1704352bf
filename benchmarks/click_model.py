"""The click model's Poisson solver beside pyfixest's `fepois`, on a design that both can fit.

pip install pyfixest
python -m benchmarks.click_model [ROWS]

The design has effects for the user, the item, the position and the number of earlier impressions. Both give
standard errors that are clustered by user.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import pyfixest

import wearout
from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.effects import variance
from wearout.diagnosis.click_model.poisson import fit, gathered
from wearout.diagnosis.click_model.prior import LowRank
from wearout.metrics.fatigue import previous_rows
from wearout.runtime.partitions import MemoryPartitions

LEVELS = 6


def table_of(log):
    previous = previous_rows(log.user_offsets, log.item.codes, log.time)
    views, earlier = np.zeros(len(log), np.int64), previous
    for _ in range(LEVELS - 1):
        views += earlier >= 0
        earlier = np.where(earlier >= 0, previous[earlier], -1)
    columns = {"user": log.user.codes, "item": log.item.codes, "position": log.position.astype(int)}
    return pd.DataFrame({**columns, "views": views, "clicked": log.clicked.astype(float)})


def ours(log, table):
    factors = [
        (table["views"].to_numpy(), LEVELS),
        (table["position"].to_numpy(), table["position"].max() + 1),
    ]
    users = log.user[log.user_offsets[:-1]].keys()
    design = Design.of(users, log.user_offsets, log.clicked, factors, log.item.codes)
    fitted = fit(
        gathered(MemoryPartitions.of([design]), 0),
        [LowRank.covariance(np.full(size, 1e4)) for _, size in factors],  # Flat priors.
        len(log.item.vocabulary),
        lanes=64,
        contrast=lambda _: [np.append(-1, np.full(LEVELS - 1, 1 / (LEVELS - 1)))],
    )
    logs = fitted.log_effects[0][1:] - fitted.log_effects[0][0]
    return logs[:, 0], np.sqrt(variance(logs))


def theirs(log, table):
    fitted = pyfixest.fepois("clicked ~ C(views) | user + item + position", table, vcov={"CRV1": "user"})
    return fitted.coef().to_numpy(), fitted.se().to_numpy()


def main(rows):
    warnings.simplefilter("ignore")  # `fepois` reports the users and items without clicks that it drops.
    small, log = (wearout.simulate(rows=size, seed=1000).log for size in (20_000, rows))
    results, table = {}, table_of(log)
    for solver in (ours, theirs):
        solver(small, table_of(small))  # Compiles.
        wall, cpu = time.perf_counter(), time.process_time()
        results[solver] = *solver(log, table), time.perf_counter() - wall, time.process_time() - cpu
    (logs, errors, wall, cpu), (their_logs, their_errors, their_wall, their_cpu) = results.values()
    print(f"{len(log):,} rows. Log effects at 1 to {LEVELS - 1}+ earlier impressions: {logs.round(4)}")
    print(f"largest difference from fepois: {np.abs(logs - their_logs).max():.5f}")
    print(f"our standard errors over theirs: {(errors / their_errors).round(2)}")
    print(f"{wall:.2f} s against {their_wall:.2f} s: {their_wall / wall:.1f} times as fast")
    print(f"in CPU time, {their_cpu / cpu:.1f} times")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
