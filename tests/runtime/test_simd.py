import numba
import numpy as np
import pytest

from wearout.runtime.simd import doubles_of, empty_vectors, exp, sigmoid, splat64, tanh, vectors_of


def rows(values):
    aligned = empty_vectors(*values.shape[:-1])
    aligned[:] = values
    return aligned


@numba.njit
def activations(x, out):
    for i in range(len(x)):
        value, into = vectors_of(x)[i], vectors_of(out) + 3 * i
        into[0], into[1], into[2] = sigmoid(value), tanh(value), exp(value)


def test_activations_are_accurate_and_stay_finite_at_the_extremes():
    x = rows(np.append(np.linspace(-20, 20, 1596), [-1e30, -200, 200, 1e30]).reshape(-1, 16))
    out, exact = empty_vectors(len(x), 3), x.astype(float)
    activations(x, out)
    assert out[:, 0] == pytest.approx((1 + np.tanh(exact / 2)) / 2, abs=3e-7)
    assert out[:, 1] == pytest.approx(np.tanh(exact), abs=3e-7)
    assert out[:-1, 2] == pytest.approx(np.exp(exact[:-1]), rel=3e-6)
    assert np.isfinite(out).all()


def test_float64_vectors_keep_their_precision():
    @numba.njit
    def weighted_sum(x, weights, out):
        total = splat64(0.0)
        for i in range(len(x)):
            total += weights[i] * doubles_of(x)[i]
        doubles_of(out)[0] = total

    rng, x, out = (
        np.random.default_rng(0),
        empty_vectors(5, dtype=np.float64),
        empty_vectors(dtype=np.float64),
    )
    x[:], weights = rng.normal(size=x.shape), rng.normal(size=5)
    weighted_sum(x, weights, out)
    assert out == pytest.approx(weights @ x, abs=1e-14, rel=0)
