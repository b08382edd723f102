import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jslt.stats import energies, integration, replicates, scaling


@pytest.mark.parametrize("spread", [0.1, 0.6, 2.0])
def test_errors_of_a_free_energy_cover_log_normal_evidences(spread):
    draws = np.random.default_rng(0).normal(-(spread**2) / 2, spread, (400, 16))
    value, stderr = np.transpose([replicates.free_energy(logs) for logs in draws])
    assert (np.abs(value) < 2 * stderr).mean() > (0.9 if spread < 1 else 0.75)
    assert stderr.mean() < 1.5 * np.sqrt(np.mean(value**2))


@given(st.floats(-1e7, 1e7), st.integers(0, 99))
def test_a_free_energy_moves_with_its_evidences_and_counts_dead_replicates(shift, seed):
    logs = np.random.default_rng(seed).normal(size=8)
    halved = replicates.free_energy(np.append(logs + shift, [-np.inf] * 8))
    assert halved.value + shift == pytest.approx(-math.log(np.exp(logs).mean() / 2), abs=1e-6)


def test_one_replicate_in_a_heavier_basin_is_counted_as_bias():
    values, logs = np.arange(16) == 0, np.random.default_rng(0).normal(size=16) / 10
    logs[0] = 12
    kept = replicates.shares(logs) @ values
    assert kept + replicates.disagreement(values * 1.0, logs) == pytest.approx(1, abs=1e-3)


@given(st.floats(-1e4, 1e4), st.integers(1, 50))
def test_integration_is_right_on_a_gaussian_whatever_the_constant(constant, d):
    betas = 2.0 ** np.arange(-8, 8)
    share = betas / (1 + betas)
    energies = np.tile(d / 2 * share + constant * betas, (2, 1))
    found = integration.integrate(betas, energies, d / 2 * share**2)
    exact = d / 2 * np.log1p(betas) + constant * betas
    assert (np.abs(found.value - exact + exact[0]) <= found.stderr + 1e-9).all()
    assert found.stderr[-1] < 0.005 * d


@given(st.floats(0.1, 50), st.integers(1, 3))
def test_a_wide_exact_curve_gives_its_own_law(slope, m):
    x = np.linspace(4, 40, 19)
    found = scaling.fit(x, slope * x - (m - 1) * np.log(x) + 3, 1e-6 * np.eye(19), 99, range(1, 7))
    assert found.multiplicities == (m,)
    assert found.value == pytest.approx(slope, abs=1e-9)


def test_particles_that_all_lag_alike_get_an_error_that_covers_it():
    squares = np.random.default_rng(0).normal(0, 0.9, (16, 128, 8)) ** 2
    window, weights = np.stack([squares / 2, squares - 1]), np.full((16, 128), 1 / 128)
    moments = energies.gather([window], weights, np.zeros(16))
    found = energies.measure(moments, np.zeros(16), use_controls=True).mean
    assert found.stderr == pytest.approx(0.5 - found.value, rel=0.05)


def test_a_curve_that_bends_the_wrong_way_fits_no_multiplicity():
    x = np.linspace(3, 9, 7)
    assert not scaling.fit(x, x - x**2 / 20, 1e-6 * np.eye(7), 99, range(1, 7)).multiplicities


def test_a_nearby_pole_is_not_taken_for_a_multiplicity():
    x = np.linspace(3, 8, 8)
    y = -np.log(np.exp(-0.8 * x) - 0.95 * np.exp(-1.05 * x))
    found = scaling.fit(x, y, 1e-4 * np.eye(8), 99, range(1, 7))
    assert 1 in found.multiplicities
    assert found.interval[0] < 0.8 < found.interval[1]
