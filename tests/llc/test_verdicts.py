"""A run that cannot be right says why."""

import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from jslt.core import precision
from jslt.llc import mode
from jslt.llc.run import Run
from tests.known import (
    KEY,
    assert_right,
    deepest_linear_network,
    linear_network_loss,
    problem_names,
    regression,
    squared_error,
)

PROBLEM = regression()
LIMIT = 4 / (PROBLEM.nbeta * np.linalg.eigvalsh(PROBLEM.hessian).max() + 1)  # of a stable SGLD step


def llc(loss_fn=squared_error, params=PROBLEM.fit, data=PROBLEM.data, **settings):
    return jslt.estimate_llc(loss_fn, params, data, key=KEY, **{"localization": 1.0} | settings)


def test_an_unstable_step_diverges_and_gives_no_number():
    estimate = llc(sampler=jslt.SGLD(1.2 * LIMIT))
    assert problem_names(estimate) == {"diverged"}
    assert re.search(r"Chain \d+ diverged at step \d+", estimate.problems[0].cause)
    assert np.isnan(estimate.value)
    assert "NOT RELIABLE" in str(estimate)
    assert llc(sampler=jslt.SGLD(0.02 * LIMIT), precision=0.05).reliable  # the cure


@pytest.mark.parametrize("sampler", [jslt.SGLD(0.6 * LIMIT), jslt.SGLD(0.05 * LIMIT, batch_size=4)])
def test_a_large_step_or_a_small_batch_overheats(sampler):
    estimate = llc(sampler=sampler)
    assert problem_names(estimate) == {"overheated"}
    assert llc().reliable  # the cure leaves the sampler to jslt
    assert estimate.value == pytest.approx(PROBLEM.llc(), abs=3 * estimate.stderr)


def test_a_tiny_step_has_not_explored():
    assert "false plateau" in problem_names(llc(sampler=jslt.SGLD(1e-9), max_steps=2000))
    assert llc(sampler=jslt.SGLD(0.02 * LIMIT), precision=0.05).reliable  # the cure


def test_a_run_that_ends_just_short_of_a_verdict_says_so_and_more_steps_cure_it():
    settings = {"sampler": jslt.SGLD(0.02 * LIMIT), "precision": 0.2}
    (problem,) = llc(max_steps=290, **settings).problems
    assert re.fullmatch(
        r"\d+ steps gave 224 draws a chain, and a verdict needs 256\.", problem.cause
    )
    assert llc(max_steps=5000, **settings).reliable


def test_a_flat_trace_at_the_hessians_answer_is_not_believed():
    layers, data = deepest_linear_network([16, 24, 16], 3, 2000)
    estimate = llc(
        linear_network_loss,
        layers,
        data,
        nbeta=1e9,
        sampler=jslt.SGLD(5e-12, 2000),
        max_steps=1000,
        precision=0.05,
    )
    assert estimate.value == pytest.approx(43.5, rel=0.1)
    assert "false plateau" in problem_names(estimate)


def test_soft_directions_behind_a_gap_in_the_spectrum_are_not_taken_for_flat_ones(monkeypatch):
    curvature = np.repeat([1e9, 30.0], 300)
    problem = lambda w: curvature @ w**2 / 2, np.zeros(600), None
    preconditioned = llc(*problem, nbeta=1.0, max_steps=5000)
    assert preconditioned.value == pytest.approx(150 + 150 * 30 / 31, rel=0.02)
    monkeypatch.setattr("jslt.llc.low_rank.LIMIT", 0)
    estimate = llc(*problem, nbeta=1.0, max_steps=5000)
    assert estimate.value == pytest.approx(150, rel=0.05)  # of 295
    assert "false plateau" in problem_names(estimate)


@pytest.mark.parametrize(
    "potential",
    [
        lambda w: (w[0] ** 2 - 1) ** 2 / 30 + (w[1:] ** 2).sum(),
        lambda w: w[0] ** 2 * (w[0] - 1) * (w[0] - 1.5) / 10 + (w[1:] ** 2).sum(),
    ],
    ids=["saddle", "deeper basin"],
)
def test_lower_ground_is_found_even_when_the_estimate_stays_positive(potential):
    estimate = llc(potential, np.zeros(30), None, nbeta=200.0, localization=0.1)
    assert estimate.value > 0
    assert "left the basin" in problem_names(estimate)
    assert llc(potential, np.zeros(30), None, nbeta=200.0, localization=100).reliable  # the cure


def test_a_loss_that_is_unbounded_below_is_not_reliable():
    estimate = llc(lambda w: w[0] ** 2 - w[1] ** 2, np.zeros(2), None, nbeta=100.0)
    assert problem_names(estimate) & {"diverged", "left the basin"}


def test_a_strong_localization_is_a_remark():
    estimate = llc(localization=1e4)
    assert [remark.name for remark in estimate.remarks] == ["localization dominates"]
    assert "localization dominates" in str(estimate)
    assert_right(estimate, PROBLEM.llc(1e4))
    assert not llc().remarks


@pytest.mark.slow
def test_weights_that_the_loss_ignores_read_zero():
    estimate = llc(lambda w, batch: batch[1] ** 2, localization=None)
    assert estimate.value == pytest.approx(0, abs=1e-5)
    assert "localization dominates" in str(estimate)


@pytest.mark.slow
def test_a_constant_that_swamps_float32_is_named_where_there_is_no_float64(monkeypatch):
    def run():
        return llc(lambda w, b: squared_error(w, b) + 1e7, max_steps=20_000)

    assert_right(run(), regression().llc())
    monkeypatch.setattr(precision, "has_float64", lambda: False)
    assert "rounding" in problem_names(run())


@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize("max_steps", [1, 100, 400])
def test_max_steps_is_a_hard_limit_and_is_named(max_steps, batch_size):
    estimate = llc(params=PROBLEM.fit + 1, max_steps=max_steps, batch_size=batch_size)
    used = estimate.settings
    assert "out of steps" in problem_names(estimate)
    assert estimate.gradient_evaluations <= max_steps * used.chains * used.batch_size


def test_a_budget_below_one_pass_gives_a_value_but_no_mode():
    problem = regression(n=100_000)
    estimate = llc(params=problem.fit, data=problem.data, batch_size=32, max_steps=500)
    assert np.isfinite(estimate.value)
    assert "mode not found" in problem_names(estimate)
    cured = llc(params=problem.fit, data=problem.data, batch_size=32, precision=0.2)
    assert cured.reliable


def test_ctrl_c_keeps_what_was_measured(monkeypatch):
    advanced = Run.advanced

    def interrupted(run, until):
        if run.tuning.windows == 4:
            raise KeyboardInterrupt
        return advanced(run, until)

    monkeypatch.setattr(Run, "advanced", interrupted)
    estimate = llc()
    assert "interrupted" in problem_names(estimate)
    assert estimate.traces.energy.shape[1] == 4 * 32
    assert estimate.value == pytest.approx(PROBLEM.llc(), abs=4 * estimate.stderr)


def test_ctrl_c_in_the_search_for_the_mode_keeps_the_descent_so_far(monkeypatch):
    search, calls = mode._line_search, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return search(*arguments)

    monkeypatch.setattr(mode, "_line_search", interrupted)
    estimate = llc(params=PROBLEM.fit + 1)
    at_center, least = (squared_error(PROBLEM.fit + x, PROBLEM.data).mean() for x in (1, 0))
    assert problem_names(estimate) == {"interrupted"}
    assert np.isnan(estimate.value)
    assert estimate.center_loss == pytest.approx(at_center, rel=1e-5)
    assert least < estimate.loss < at_center


@pytest.mark.slow
def test_the_default_sampler_cools_itself_on_a_loss_with_kinks():
    """Each weight is Laplace distributed, with a mean energy of one. Uncooled, it reads 1,016."""
    estimate = llc(lambda w: abs(w).sum(), np.zeros(600), None, nbeta=100.0, localization=1e-3)
    assert estimate.reliable, estimate
    assert estimate.value == pytest.approx(600, abs=3 * estimate.stderr)


def test_the_default_sampler_recovers_from_a_wall_it_could_not_see():
    """The curvature is 1 at the centre and 10⁴ beyond |w| = 1, in each of 600 directions."""

    def potential(w):
        return (w**2 / 2 + 5e3 * jnp.maximum(abs(w) - 1, 0) ** 2).sum()

    w = np.linspace(-1.2, 1.2, 24_001)
    energy = w**2 / 2 + 5e3 * np.maximum(abs(w) - 1, 0) ** 2
    answer = 600 * np.average(energy, weights=np.exp(-energy - 0.01 * w**2 / 2))
    estimate = llc(potential, np.zeros(600), None, nbeta=1.0, localization=0.01, max_steps=50_000)
    assert estimate.reliable, estimate
    assert estimate.value == pytest.approx(answer, abs=4 * estimate.stderr)
