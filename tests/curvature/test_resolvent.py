"""N_eff on many rows, where a sketch from a few of them does most of the work."""

import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from tests.curvature.test_spectra import assert_near
from tests.known import KEY
from tests.known_spectra import n_eff

pytestmark = pytest.mark.slow
N, D, Z = 32_768, 640, np.array([0.3, 1e-3])


def rows(rank, decay):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(D, rank)))[0] * np.arange(1, rank + 1) ** -decay
    return rng.standard_t(5, (N, rank)) @ axes.T


def signed_squares(w, batch):
    return batch[1] * (batch[0] @ w) ** 2 / 2


def check(x, signs):
    found = jslt.effective_dimension(signed_squares, np.zeros(D), (x, signs), key=KEY, z=Z)
    assert_near(found, n_eff(np.linalg.eigvalsh(x.T * signs @ x / N), Z))
    return found.gradient_evaluations / N


@pytest.mark.parametrize("on_device", [False, True])
def test_a_singular_hessian_takes_few_passes(on_device, request):
    on_device and request.getfixturevalue("accelerator")
    assert check(rows(100, 0.7), np.ones(N)) < D / 3


def test_a_fisher_information_with_a_long_tail():
    x = rows(D, 1.0)
    matrix = jslt.fisher(lambda w, x: x @ w, jnp.zeros(D), x, likelihood="gaussian")
    found = jslt.effective_dimension(matrix, key=KEY, z=Z)
    assert_near(found, n_eff(np.linalg.eigvalsh(x.T @ x / N), Z))
    assert found.gradient_evaluations / N < D / 2


@pytest.mark.parametrize("sign", [1, -1])
def test_rare_rows_that_the_sketch_has_not_seen_still_count(sign):
    """Each curves a new direction by 0.8 of the least z. Downwards, that adds nothing."""
    x, signs = rows(100, 0.7), np.ones(N)
    x[:3], signs[:3] = np.random.default_rng(1).normal(size=(3, D)) * (0.8e-3 * N / D) ** 0.5, sign
    check(x, signs)
