"""On many rows, one long probe corrects the short ones."""

import jax
import numpy as np
import pytest
from scipy import stats

import jslt
from tests.curvature.test_spectra import RANKS, SPECTRA, D, assert_near
from tests.known import KEY
from tests.known_spectra import n_eff, padded, with_spectrum

pytestmark = pytest.mark.slow
ROWS = 1024
NETWORK = 10 * RANKS**-1.2 + 2e-3 * np.sin(RANKS)  # outliers above a bulk of both signs


@pytest.mark.parametrize("name", SPECTRA)
def test_every_kind_of_spectrum(name):
    values = SPECTRA[name]
    z = (np.abs(values).max() or 1) * np.array([1, 1e-2])
    found = jslt.effective_dimension(with_spectrum(values, ROWS), key=KEY, z=z, precision=0.02)
    assert_near(found, n_eff(values, z))


@pytest.mark.parametrize(
    ("values", "z"),
    [(NETWORK, 0.02), (padded(np.append(10 / RANKS[:300], [3e-4] * 3), D), 1e-4)],
    ids=["a bulk", "a few among zeros"],
)
def test_the_error_covers_the_answer(values, z):
    matrix, keys = with_spectrum(values, ROWS), jax.random.split(KEY, 10)
    found = [jslt.effective_dimension(matrix, key=key, z=z) for key in keys]
    assert all(x.reliable for x in found)
    squares = sum(((x.value - n_eff(values, z)) / x.stderr) ** 2 for x in found)
    assert squares < stats.chi2.isf(1e-3, len(keys))


def test_it_saves_products_where_the_bulk_counts():
    alone, found = (
        jslt.effective_dimension(with_spectrum(NETWORK, rows), key=KEY, z=0.003)
        for rows in (None, ROWS)
    )
    assert_near(found, n_eff(NETWORK, 0.003))
    assert found.gradient_evaluations / ROWS < alone.gradient_evaluations / 2


def test_on_the_device(accelerator):
    found = jslt.effective_dimension(with_spectrum(NETWORK, ROWS), key=KEY, z=0.02, precision=0.02)
    assert_near(found, n_eff(NETWORK, 0.02))


def test_a_rank():
    values = padded(np.geomspace(1e-3, 1, 900), D)
    assert_near(jslt.regularity(with_spectrum(values, ROWS), key=KEY), 900)
