import tracemalloc

import numpy as np
import pytest

from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.poisson import fit
from wearout.diagnosis.click_model.prior import LowRank
from wearout.runtime.draws import signs
from wearout.runtime.partitions import MemoryPartitions

USERS, CELLS = 40, 6


def second_against_first(expected):
    return [np.array([-1.0, 1.0])]


@pytest.fixture(scope="module")
def problem():
    """A small design, its fit, and the same model as a dense matrix."""
    random = np.random.default_rng(0)
    sizes = np.append(random.integers(20, 120, USERS - 1), 2500)
    user = np.repeat(np.arange(USERS), sizes)
    cell = random.integers(0, CELLS, len(user))
    level = random.random(len(user)) < (1 + cell + user % 3) / 10
    events = random.random(len(user)) < (1 + user % 4) * (3 + cell) / 50 * np.where(level, 0.6, 1)
    keys = random.integers(-(2**62), 2**62, USERS)
    design = Design.of(keys, np.cumsum([0, *sizes]), events, [(level, 2)], 1000 * cell)
    buckets = MemoryPartitions.of([design.take(user < 15), design.take(user >= 15)])
    matrix = np.column_stack([level, np.eye(CELLS)[cell, 1:], np.eye(USERS)[user]])
    logs = np.zeros(matrix.shape[1])
    for _ in range(30):
        rates = np.exp(matrix @ logs)
        curvature = matrix.T @ (rates[:, None] * matrix)
        logs += np.linalg.solve(curvature, matrix.T @ (events - rates))
    scores = np.eye(USERS)[user].T @ (matrix * (events - rates)[:, None])
    influence = np.linalg.solve(curvature, scores.T)[0]
    fitted = fit(
        buckets, [LowRank.covariance(np.full(2, 1e4))], 1000 * CELLS, lanes=32, contrast=second_against_first
    )
    return fitted, logs[0], influence @ signs(design.user_keys, 31)


def test_the_fit_equals_newtons_method_with_a_column_for_each_user(problem):
    fitted, log_effect, _ = problem
    assert np.diff(fitted.log_effects[0][:, 0]) == pytest.approx(log_effect, abs=2e-3)


def test_replicates_equal_the_signed_sums_of_the_users_exact_influence(problem):
    fitted, _, moves = problem
    first, second = fitted.log_effects[0]
    assert (second - first)[1:] == pytest.approx(moves[1:], abs=2e-3)


def test_a_low_rank_matrix_inverts_and_multiplies_as_its_dense_form():
    random = np.random.default_rng(0)
    matrix = LowRank.covariance(random.uniform(0.1, 2, 30), (np.arange(30) % 4 - 1, random.normal(size=30)))
    columns = random.normal(size=(30, 3))
    loadings = matrix.loadings.toarray()
    assert not loadings[::4].any() and (np.count_nonzero(loadings[1::4], axis=0) == [8, 0, 0]).all()
    dense = np.diag(matrix.diagonal) + loadings @ loadings.T
    assert matrix.inverse @ columns == pytest.approx(np.linalg.solve(dense, columns))


def test_cells_without_events_take_no_room_in_the_replicates():
    random, cells = np.random.default_rng(0), 200_000
    cell = np.append(np.arange(cells), random.integers(0, 50, 5000))
    events, level = (cell < 50) & (random.random(len(cell)) < 0.3), random.random(len(cell)) < 0.5
    design = Design.of(np.arange(205), np.arange(206) * 1000, events, [(level, 2)], cell)
    arguments = MemoryPartitions.of([design]), [LowRank.covariance(np.ones(2))], cells
    fit(*arguments, lanes=64, contrast=second_against_first)  # Compiles.
    tracemalloc.start()
    try:
        fit(*arguments, lanes=64, contrast=second_against_first)
        assert tracemalloc.get_traced_memory()[1] < 120 * cells  # One row of replicates has 512 bytes.
    finally:
        tracemalloc.stop()


def test_the_fit_is_the_same_to_the_last_bit_however_users_are_bucketed():
    random = np.random.default_rng(1)
    user, level, cell = np.arange(3000) // 60, random.integers(0, 9, 3000), random.integers(0, 400, 3000)
    design = Design.of(np.arange(50), np.arange(51) * 60, random.random(3000) < 0.1, [(level, 9)], cell)
    splits = (
        MemoryPartitions.of([design.take(user % count == part) for part in range(count)]) for count in (1, 11)
    )
    whole, apart = (
        fit(each, [LowRank.covariance(np.ones(9))], 400, lanes=32, contrast=second_against_first)
        for each in splits
    )
    assert all(np.array_equal(value, vars(apart)[name]) for name, value in vars(whole).items())
