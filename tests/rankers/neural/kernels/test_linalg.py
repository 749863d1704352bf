import numba
import numpy as np
import pytest

from wearout.rankers.neural.kernels.linalg import add_outer_products, matvec
from wearout.runtime.simd import empty_vectors, floats_of, vectors_of


def rows(values):
    aligned = empty_vectors(*values.shape[:-1])
    aligned[:] = values
    return aligned


@numba.njit
def products(matrix, x, y, gradient, m, k):
    add_outer_products(floats_of(gradient), m, k, vectors_of(y), m, vectors_of(x), k, len(x))
    matvec(vectors_of(y), vectors_of(y), floats_of(matrix), k, 1, m, k, vectors_of(x))


@pytest.mark.parametrize(("m", "k"), [(1, 1), (2, 3), (5, 4), (7, 9), (11, 6), (40, 100)])
def test_products_of_any_size_equal_numpys(m, k):
    rng = np.random.default_rng(0)
    matrix, gradient = rng.normal(size=(m, k)).astype(np.float32), np.ones(m * k + 3, np.float32)
    x, y = rng.normal(size=(3, k, 16)), rng.normal(size=(3, m, 16))
    found = rows(y)
    products(matrix, rows(x), found, gradient, m, k)
    assert gradient == pytest.approx(1 + np.append(np.einsum("tml,tkl->mk", y, x), [0, 0, 0]), abs=1e-4)
    assert found == pytest.approx(np.concatenate((y[:1] + matrix @ x[0], y[1:])), abs=1e-4)
