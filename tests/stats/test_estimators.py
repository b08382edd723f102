import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from jslt.stats.averages import Measurement, average, blocks, r_hat
from jslt.stats.baseline_free import from_two_temperatures, from_variance
from jslt.stats.llc import SHORT_BURN_INS, Setup, summarize
from jslt.stats.traces import Record, Traces
from jslt.stats.verdict import explain


@given(st.integers(1, 500))
def test_blocks_keep_the_mean_at_any_length(length):
    series = np.random.default_rng(length).normal(size=(2, length))
    np.testing.assert_allclose(blocks(series).mean(axis=1), series.mean(axis=1), atol=1e-12)


@pytest.mark.parametrize("memory", [0.0, 0.9, 0.99])
def test_the_error_of_an_autoregressive_mean(memory):
    series = lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(40, 4, 8000)))
    errors = [average(run).stderr for run in series]
    assert np.mean(errors) == pytest.approx(1 / (1 - memory) / 32_000**0.5, rel=0.15)


def test_unequal_chains_widen_the_error_and_raise_r_hat():
    series = np.random.default_rng(0).normal(size=(4, 1000))
    apart = series + np.array([[0], [0], [0], [3]])
    assert r_hat(series[:, :64]) < 1.05 < 1.4 < r_hat(apart[:, :64])
    assert average(apart).stderr > 0.3


@pytest.mark.parametrize("estimator", [from_variance, from_two_temperatures])
@pytest.mark.parametrize("learning_coefficient", [0.5, 300.0])
@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_baseline_free_estimators_on_gamma_energies(estimator, learning_coefficient, noise):
    rng, shape = np.random.default_rng(0), (4, 20_000)
    variance = np.full(shape, noise * learning_coefficient)
    energy = 1e4 + rng.gamma(learning_coefficient, size=shape) + rng.normal(0, variance**0.5)
    value, stderr = estimator(energy, variance)
    assert stderr < 0.03 * learning_coefficient
    assert value == pytest.approx(learning_coefficient, abs=4 * stderr)


@jax.jit
def recorded(energy):
    """As from ten quadratic directions, a window at a time."""

    def add(record, window):
        none = 0 * window
        return record.extended(Traces(window, none, none + 10, *[none] * 4, none + 0.1)), None

    windows = energy.reshape(len(energy), -1, 32).swapaxes(0, 1)
    return jax.lax.scan(add, Record.empty(len(energy), energy.dtype), windows)[0]


@pytest.mark.parametrize("windows", [1, 8, 9, 75])
def test_a_record_keeps_every_draws_share_and_one_draw_of_each_slot(windows):
    energy = np.random.default_rng(0).normal(size=(2, 32 * windows))
    record = recorded(energy)
    starts = np.arange(0, 32 * windows, record.span)
    assert record.draws == 32 * windows
    assert record.span == 1 or 128 < len(starts) <= 256
    sums = np.add.reduceat(energy, starts, axis=1)
    np.testing.assert_allclose(record.sums[0, :, : len(starts)], sums, atol=1e-5)
    np.testing.assert_allclose(record.energies[:, : len(starts)], energy[:, starts], atol=1e-6)


def verdict_on(change):
    """The verdict on ideal draws, after a change to their energy."""
    energy = change(np.random.default_rng(0).gamma(5, size=(4, 4096)))
    setup = Setup(1.0, 0.01, 1e4, 10, thermal_width=0.03, bend_width=1.0, adjusted=True)
    summary = jax.jit(summarize)(recorded(energy), setup)
    assert summary.value == pytest.approx(energy[:, 2048:].mean(), rel=1e-5)
    return {problem.name: problem.cause for problem in explain(summary, 4096)}


def test_the_verdict_names_each_fault_in_a_trace():
    assert verdict_on(lambda e: e) == {}
    assert (
        "Chain 2 is stuck"
        in verdict_on(lambda e: np.where(np.arange(4)[:, None] == 2, 5, e))["not mixed"]
    )
    assert "R-hat" in verdict_on(lambda e: e + np.array([[0], [0], [4], [4]]))["not mixed"]
    assert "still drifting" in verdict_on(lambda e: e + np.linspace(0, 2, 4096))


def test_a_value_is_printed_to_the_digits_of_its_error():
    assert str(Measurement(17034.4, 158.0)) == "17,034 ± 158"
    assert str(Measurement(0.40671, 0.00234)) == "0.4067 ± 0.0023"
    assert str(Measurement(np.nan, np.nan)) == "nan ± nan"


def summary_of(energy, dimension):
    """With over ten directions, the virial shows that some have yet to spread out."""
    setup = Setup(1.0, 0.01, 1e4, dimension, 1e-6, 1e-6, adjusted=True, burn_ins=SHORT_BURN_INS)
    return summarize(jax.device_get(recorded(energy)), setup)


def test_a_settled_run_drops_only_an_eighth_and_one_with_a_slow_start_more():
    energy = np.random.default_rng(0).gamma(5, size=(4, 4096))
    assert summary_of(energy, 10).value == pytest.approx(energy[:, 512:].mean(), rel=1e-5)
    assert summary_of(energy * (np.arange(4096) > 1000), 10).diagnostics.burn_in == 0.5
    assert summary_of(energy[:, :256], 10).diagnostics.burn_in == 0.5


@pytest.mark.parametrize(("power", "most"), [(0.5, 2), (1, 0.3), (2, 2)])
def test_short_of_equilibrium_the_drift_to_come_is_added_and_its_error_covers_the_limit(
    power, most
):
    lag = np.linspace(0, 1, 4097)[1:] ** -power
    found = summary_of(np.random.default_rng(0).gamma(500, size=(4, 4096)) - 20 * lag, 20)
    assert abs(found.value - 500) < most * found.stderr
