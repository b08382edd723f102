"""The default call against closed forms and quadrature."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jslt
from jslt.llc.run import Run
from jslt.runtime import programs
from tests.known import (
    KEY,
    assert_right,
    by_quadrature,
    deepest_linear_network,
    linear_network_loss,
    regression,
    squared_error,
)

POTENTIALS = {
    "sextic": (lambda w: w[0] ** 6, 1),
    "normal crossing": (lambda w: w[0] ** 2 * w[1] ** 4, 2),
    "degenerate valley": (lambda w: (w[0] + w[1]) ** 2 + w[1] ** 4, 2),
}


@pytest.mark.parametrize("name", POTENTIALS)
def test_singular_potentials(name):
    potential, dimension = POTENTIALS[name]
    estimate = jslt.estimate_llc(
        potential, np.zeros(dimension), key=KEY, nbeta=3e3, localization=2.0
    )
    assert_right(estimate, by_quadrature(potential, dimension, 3e3, 2.0))


@pytest.mark.slow
def test_a_wide_potential_gets_few_chains_since_each_pays_for_the_preconditioner():
    curvature = np.geomspace(1, 100, 256)
    estimate = jslt.estimate_llc(
        lambda w: curvature @ w**2 / 2, np.zeros(256), key=KEY, nbeta=1.0, localization=1.0
    )
    assert estimate.settings.chains == 8
    assert_right(estimate, (curvature / (curvature + 1)).sum() / 2)


@pytest.mark.parametrize(
    ("n", "scales", "sampler", "preconditioner"),
    [
        (500, np.geomspace(1e-2, 1e2, 4), jslt.HMC, "dense"),
        (20_000, np.geomspace(1e-2, 1e1, 40), jslt.KineticLangevin, "dense"),
        (3000, np.geomspace(0.1, 1, 600), jslt.KineticLangevin, "none"),
    ],
)
@pytest.mark.slow
def test_ill_conditioned_regression_off_its_minimum_by_each_route(
    n, scales, sampler, preconditioner
):
    problem = regression(n, len(scales), scales)
    center = problem.fit + 0.05
    estimate = jslt.estimate_llc(squared_error, center, problem.data, key=KEY, localization=3.0)
    assert isinstance(estimate.settings.sampler, sampler)
    assert estimate.settings.preconditioner == preconditioner
    assert (estimate.nbeta, estimate.localization) == (problem.nbeta, 3.0)
    assert_right(estimate, problem.llc(3.0))

    curvature, offset = problem.nbeta * problem.hessian, center - problem.fit
    mode = np.linalg.solve(curvature + 3 * np.eye(len(scales)), 3 * offset)
    descent = (offset @ curvature @ offset - mode @ curvature @ mode) / 2
    assert estimate.descent == pytest.approx(descent, abs=0.005 * estimate.value, rel=1e-4)


@pytest.mark.slow
def test_the_loss_is_charged_only_its_share_of_the_heat():
    problem = regression(20_000, 600)
    estimate = jslt.estimate_llc(
        squared_error,
        problem.fit,
        problem.data,
        key=KEY,
        nbeta=50.0,
        localization=100.0,
        precision=0.05,
    )
    assert estimate.diagnostics.data_share == pytest.approx(1 / 3, abs=0.05)
    assert estimate.traces.heat[:, -1].mean() > 0.05 * estimate.value
    assert estimate.value == pytest.approx(
        problem.llc(100.0, 50.0), abs=4 * estimate.diagnostics.monte_carlo_error
    )


def test_baseline_free_estimates_come_from_the_same_run():
    problem = regression(scales=0.2)
    estimate = jslt.estimate_llc(
        squared_error, problem.fit, problem.data, key=KEY, localization=1.0
    )
    variance = (problem.shares(1.0) ** 2).sum() / 2
    assert estimate.from_variance.value == pytest.approx(
        variance, abs=4 * estimate.from_variance.stderr
    )
    t = 0.5 / max(variance**0.5, 1)
    slope = (problem.llc() - problem.llc(nbeta=(1 + t) * problem.nbeta) / (1 + t)) * (1 + t) / t
    assert estimate.from_two_temperatures.value == pytest.approx(
        slope, abs=4 * estimate.from_two_temperatures.stderr
    )


@pytest.mark.parametrize("scale", [0.1, 1000.0])
def test_with_no_settings_a_regular_model_reads_half_its_dimension(scale):
    problem = regression(3000, 8, scale)
    assert_right(jslt.estimate_llc(squared_error, problem.fit, problem.data, key=KEY), 4.0)


@pytest.mark.slow
def test_with_no_settings_a_deepest_linear_network_reads_aoyagis_value():
    # Widths 16, 24, 16 and rank 3: 43.5 + 47²/8 + 1/8 − (13² + 13² + 21²)/4. The Hessian sees 43.5.
    layers, data = deepest_linear_network([16, 24, 16], 3, 50_000)
    estimate = jslt.estimate_llc(linear_network_loss, layers, data, key=KEY)
    assert estimate.reliable
    assert estimate.value == pytest.approx(125.0, rel=0.05)


def test_a_mask_samples_only_its_leaves():
    problem = regression(d=6)
    x, y = problem.data

    def loss_fn(params, batch):
        return squared_error(jnp.concatenate([params["head"], *params["rest"]]), batch)

    params = {"head": problem.fit[:2], "rest": [problem.fit[2:4], problem.fit[4:]]}
    estimate = jslt.estimate_llc(
        loss_fn, params, (x, y), key=KEY, localization=1.0, mask={"head": False, "rest": True}
    )
    assert estimate.dimension == 4
    assert_right(estimate, problem._replace(data=(x[:, 2:], y)).llc())


@pytest.mark.parametrize(
    "sampler",
    [
        jslt.SGLD(1e-3, 128),
        jslt.KineticLangevin(0.03, 10.0, 128),
        jslt.MALA(),
        jslt.NUTS(warmup=100),
        jslt.MCLMC(),
        jslt.SGNHT(0.005, friction=10.0),
        jslt.RMSpropSGLD(1e-3),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
@pytest.mark.slow
def test_samplers_set_by_hand(sampler):
    problem = regression()
    estimate = jslt.estimate_llc(
        squared_error,
        problem.fit,
        problem.data,
        key=KEY,
        localization=1.0,
        sampler=sampler,
        precision=0.05,
    )
    assert estimate.settings.sampler.step_size == sampler.step_size
    assert_right(estimate, problem.llc())


@pytest.mark.slow
def test_a_finer_precision_costs_more_and_is_met():
    problem = regression(3000, 600)
    coarse, fine = (
        jslt.estimate_llc(
            squared_error, problem.fit, problem.data, key=KEY, localization=1.0, precision=precision
        )
        for precision in (0.05, 0.004)
    )
    assert_right(fine, problem.llc())
    assert_right(coarse, problem.llc())
    assert coarse.gradient_evaluations < fine.gradient_evaluations


@pytest.mark.parametrize(("n", "d"), [(500, 4), (20_000, 40), (3000, 600)])
@pytest.mark.slow
def test_a_second_call_with_other_parameters_compiles_nothing(n, d):
    def new_loss():  # like no other test's, so that the first call has everything to compile
        return lambda w, batch: 1.0001 * squared_error(w, batch)

    problem, counts = regression(n, d), []
    for center in (problem.fit, problem.fit + 0.5):
        events = []

        def listen(event, *_, events=events, **__):
            events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            jslt.estimate_llc(new_loss(), center, problem.data, key=KEY, precision=0.03)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        counts.append(sum(event.endswith("backend_compile_duration") for event in events))
    assert counts[0] > 0
    assert counts[1] == 0


@pytest.mark.slow
def test_with_no_settings_logistic_regression_reads_half_its_dimension():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 5))
    y = rng.random(8000) < expit(x.sum(axis=1) / 3)

    def loss_fn(w, batch):
        return jnp.logaddexp(0, batch[0] @ w) - batch[1] * (batch[0] @ w)

    estimate = jslt.estimate_llc(loss_fn, np.full(5, 1 / 3), (x, y), key=KEY)
    assert estimate.reliable
    assert estimate.value == pytest.approx(2.5, rel=0.015)


@pytest.mark.slow
def test_a_loop_over_new_functions_does_not_hoard_their_compiled_code(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROBLEMS", 2)
    monkeypatch.setattr(programs, "_problems", [])
    client, alive = jax.devices()[0].client, []
    for k in range(2, 7):
        jslt.estimate_llc(lambda w, k=k: k * w @ w, np.zeros(2), key=KEY, nbeta=10.0, max_steps=200)
        gc.collect()
        alive.append(len(client.live_executables()))
    assert alive[2] == alive[4] < alive[3]


def test_a_chain_that_leaves_the_rails_in_a_windows_last_step_is_brought_back(monkeypatch):
    problem, advanced = regression(), Run.advanced

    def derailed(run, until):
        if run.tuning.windows == 4:
            run = run.started([position + 100 for position in run.positions()])
            monkeypatch.undo()
        return advanced(run, until)

    monkeypatch.setattr(Run, "advanced", derailed)
    settings = {"localization": 1, "batch_size": 64, "precision": 0.03}
    assert_right(jslt.estimate_llc(squared_error, *problem, key=KEY, **settings), problem.llc())
    assert Run.advanced is advanced


def test_a_model_that_its_loss_cannot_hold_is_localized_before_it_is_scrambled():
    def loss_fn(w):  # levels off at about a nudge of 0.01, far below half a nat a weight
        return jnp.log1p(jnp.mean((w - 1) ** 2) / 0.01**2)

    found = jslt.estimate_llc(loss_fn, jnp.ones(20_000), key=KEY, nbeta=1, max_steps=1)
    assert 0.002 < found.radius == found.localization**-0.5 < 0.05
