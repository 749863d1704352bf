import numba
import numpy as np
import pytest

from wearout.rankers.neural.kernels.simd import (
    add_outer_products,
    empty_vectors,
    exp,
    floats_of,
    matvec,
    sigmoid,
    tanh,
    vectors_of,
)


def rows(values):
    aligned = empty_vectors(*values.shape[:-1])
    aligned[:] = values
    return aligned


@numba.njit
def activations(x, out):
    for i in range(len(x)):
        value, into = vectors_of(x)[i], vectors_of(out) + 3 * i
        into[0], into[1], into[2] = sigmoid(value), tanh(value), exp(value)


@numba.njit
def products(matrix, x, y, gradient, m, k):
    add_outer_products(floats_of(gradient), m, k, vectors_of(y), m, vectors_of(x), k, len(x))
    matvec(vectors_of(y), vectors_of(y), floats_of(matrix), k, 1, m, k, vectors_of(x))


def test_activations_are_accurate_and_stay_finite_at_the_extremes():
    x = rows(np.append(np.linspace(-20, 20, 1596), [-1e30, -200, 200, 1e30]).reshape(-1, 16))
    out, exact = empty_vectors(len(x), 3), x.astype(float)
    activations(x, out)
    assert out[:, 0] == pytest.approx((1 + np.tanh(exact / 2)) / 2, abs=3e-7)
    assert out[:, 1] == pytest.approx(np.tanh(exact), abs=3e-7)
    assert out[:-1, 2] == pytest.approx(np.exp(exact[:-1]), rel=3e-6)
    assert np.isfinite(out).all()


@pytest.mark.parametrize(("m", "k"), [(1, 1), (2, 3), (5, 4), (7, 9), (11, 6), (40, 100)])
def test_products_of_any_size_equal_numpys(m, k):
    rng = np.random.default_rng(0)
    matrix, gradient = rng.normal(size=(m, k)).astype(np.float32), np.ones(m * k + 3, np.float32)
    x, y = rng.normal(size=(3, k, 16)), rng.normal(size=(3, m, 16))
    found = rows(y)
    products(matrix, rows(x), found, gradient, m, k)
    assert gradient == pytest.approx(1 + np.append(np.einsum("tml,tkl->mk", y, x), [0, 0, 0]), abs=1e-4)
    assert found == pytest.approx(np.concatenate((y[:1] + matrix @ x[0], y[1:])), abs=1e-4)
