import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from jslt.core import precision
from jslt.evidence.annealing import passes, pilot
from jslt.samplers.conditional import BlockUpdate
from tests.evidence.test_free_energy import PLANE, crossing
from tests.known import KEY
from tests.known_evidence import (
    Conjugate,
    assert_right,
    assert_within_errors,
    normal_loss,
    on_a_grid,
)


def test_conjugate_regression_at_one_size_and_over_sizes():
    model = Conjugate.of()
    estimate = jslt.estimate_wbic(*model.problem, key=KEY)
    assert_right(estimate, model.wbic())
    assert isinstance(estimate, jslt.Estimate)
    slope = (model.total_loss(0.999 * estimate.beta) - model.wbic()) / 0.001 * estimate.beta
    assert_within_errors(estimate.from_variance, slope)
    assert estimate.from_two_temperatures.value == pytest.approx(slope, rel=0.1)

    curve = jslt.wbic_curve(*model.problem, key=KEY, sizes=[300, 40])
    for found, n in zip(curve.estimates, [300, 40], strict=True):
        assert_right(found, model.first(n).wbic())


def test_a_prior_that_pulls_against_the_data_costs_no_more_particles():
    """The energy then has a term that is linear in the weights, which the virial cannot cancel."""
    x, y = Conjugate.of(n=300, d=3)
    model = Conjugate(x, y + x @ np.full(3, 30.0))
    estimate = jslt.estimate_wbic(*model.problem, key=KEY, precision=0.01, max_gradients=1e6)
    assert_right(estimate, model.wbic())


@pytest.mark.slow
def test_a_costly_pass_is_smaller_only_with_one_basin_and_no_particles_given(monkeypatch):
    monkeypatch.setattr(passes, "COSTLY", 0)
    model = Conjugate.of()
    for given, used in [(None, 32), (128, 128)]:
        estimate = jslt.estimate_wbic(*model.problem, key=KEY, particles=given)
        assert_right(estimate, model.wbic())
        assert estimate.settings.particles == used
    two_wells = lambda w: (w**2 - 1) ** 2, jslt.normal_prior(0.0), None
    assert jslt.wbic_curve(*two_wells, key=KEY, sizes=[1000]).settings.particles >= 128


def test_a_singular_potential_matches_quadrature():
    (estimate,) = jslt.wbic_curve(crossing, PLANE, None, key=KEY, sizes=[5000]).estimates
    nbeta = 5000 * estimate.beta
    _, mean, variance = on_a_grid(lambda w: nbeta * crossing(w))
    assert_right(estimate, mean / estimate.beta)
    assert_within_errors(estimate.from_variance, variance)
    colder = on_a_grid(lambda w: 1.5 * nbeta * crossing(w))[1] / 1.5
    assert_within_errors(estimate.from_two_temperatures, (mean - colder) / (1 - 1 / 1.5))


def wbic_of_the_crossing(key=KEY, **settings):
    """At so small an n, particles pass freely between its arms."""
    found = jslt.wbic_curve(crossing, PLANE, None, key=key, sizes=[20], **settings).estimates[0]
    return found, on_a_grid(lambda w: 20 * found.beta * crossing(w))[1] / found.beta


def test_a_finer_precision_lengthens_the_stay_and_seldom_anneals_again():
    """It does where the first error came out so small that the stay seems not to pay."""
    efforts = []
    for key in jax.random.split(KEY, 5):
        coarse, answer = wbic_of_the_crossing(key, precision=1.0)
        fine, _ = wbic_of_the_crossing(key, precision=coarse.stderr / 2)
        assert_right(fine, answer)
        assert fine.traces.shape[1] > 3 * coarse.traces.shape[1]
        efforts.append([x.settings.moves * x.settings.particles for x in (coarse, fine)])
    assert sum(first == second for first, second in efforts) >= 3


def test_a_stay_that_cannot_reach_the_precision_leaves_a_flagged_answer():
    found, answer = wbic_of_the_crossing(precision=1e-4, max_gradients=3_000_000)
    assert not found.reliable
    assert_within_errors(found, answer)


def test_uneven_replicates_are_checked_against_the_pilot(monkeypatch):
    even, answer = wbic_of_the_crossing(precision=2.0)
    monkeypatch.setattr(passes, "replicates", mock.Mock(EVEN_SPREAD=1.0, spread=lambda _: 2.0))
    uneven, _ = wbic_of_the_crossing(precision=2.0)
    assert_right(uneven, answer)
    assert (uneven.value, uneven.gradient_evaluations) == (even.value, even.gradient_evaluations)
    assert uneven.stderr > even.stderr


@pytest.mark.slow
def test_the_local_form_equals_the_global_one_under_the_same_prior_and_compiles_once(caplog):
    model, zero = Conjugate.of(n=500, d=4), np.zeros(4)
    estimate = jslt.estimate_local_wbic(normal_loss, zero, tuple(model), key=KEY, localization=1)
    assert estimate.reliable
    assert_within_errors(estimate, model.wbic())

    def curve(sizes):
        return jslt.local_wbic_curve(
            normal_loss, zero, tuple(model), key=KEY, sizes=sizes, localization=1
        )

    curve([500])
    with jax.log_compiles():
        found = curve([70, 500, 333])
    assert "Compiling" not in caplog.text
    assert found.reliable
    assert_within_errors(found, [model.first(n).wbic() for n in (70, 500, 333)])


def test_a_sweep_keeps_a_stiff_bilinear_density_and_forgets_its_energy():
    """a·b is pinned at 0 to within 0.001. Given b, a is normal, so exact draws are easy."""
    rng, count, stiffness = np.random.default_rng(0), 4000, 1e6
    b = rng.normal(size=(40 * count, 3))
    weights = (1 + stiffness * (b**2).sum(axis=1)) ** -0.5
    b = rng.choice(b, count, p=weights / weights.sum())
    precision = np.eye(3) + stiffness * b[:, :, None] * b[:, None]
    a = np.linalg.solve(np.linalg.cholesky(precision).mT, rng.normal(size=(count, 3, 1)))[..., 0]
    start = jnp.asarray(np.hstack([a, b]))

    def energy(w):
        return stiffness * (w[..., :3] * w[..., 3:]).sum(axis=-1) ** 2 / 2

    def move(key, w):
        sweep = BlockUpdate((0, 3, 6), jnp.ones(6), readings=2)
        return sweep(key, lambda w: -energy(w) - w @ w / 2, w, jnp.zeros(6))[0]

    lowered = jax.jit(jax.vmap(move)).lower(keys := jax.random.split(KEY, count), start)
    assert "@lapack" not in lowered.as_text()  # which would keep the replicates on one core
    end = lowered.compile()(keys, start)
    for feature in (energy, lambda w: (w[:, :3] ** 2).sum(1), lambda w: (w[:, 3:] ** 2).sum(1)):
        change = np.asarray(feature(end) - feature(start))
        assert abs(change.mean()) < 4 * change.std() / math.sqrt(count)
    assert np.corrcoef(energy(start), energy(end))[0, 1] < 0.2


@pytest.mark.slow
def test_reduced_rank_regression_under_a_wide_prior_reads_its_learning_coefficient():
    model = jslt.zoo.reduced_rank(2, 1, 2, rank=1, prior_scale=10.0)

    def divergence(layers):
        return ((layers[0] * layers[1] - np.diag([0.3, 0.0])) ** 2).sum() * 450

    curve = jslt.wbic_curve(
        divergence, model.prior, None, key=KEY, sizes=[500], particles=32, precision=0.3
    )
    assert curve.reliable
    assert_within_errors(curve, float(model.learning_coefficient) * math.log(500))


@pytest.mark.slow
def test_a_very_stiff_product_is_swept_over_its_spread_and_its_rounding_is_named(monkeypatch):
    """It reads about 14.6, where λ log n is 12.4. Its stiff directions turn, and are 10⁻⁵ wide."""
    truth, sweeps = np.diag([0.3, 0]), []

    def divergence(layers):
        return ((layers[0] @ layers[1] - truth) ** 2).sum() * 1e10 / 2 * math.log(500) / 500

    monkeypatch.setattr(precision, "has_float64", lambda: False)
    monkeypatch.setattr(
        pilot, "BlockUpdate", lambda *parts: sweeps.append(BlockUpdate(*parts)) or sweeps[-1]
    )
    prior = jslt.normal_prior([np.zeros_like(truth)] * 2, 10.0)
    curve = jslt.wbic_curve(
        divergence, prior, None, key=KEY, sizes=[500], particles=16, precision=1, max_gradients=3e6
    )
    assert "rounding" in {problem.name for problem in curve.problems}
    assert sweeps[-1].spreads.min() > 1e-3


STIFFNESS, TRUTH = 1e7, np.diag([0.3, 0.1, 0, 0])


def gibbs_draws(chains, sweeps):
    """Of two matrices under a prior of scale 10, whose product is held to the truth."""
    rng = np.random.default_rng(0)

    def given(b, target):
        values, vectors = np.linalg.eigh(STIFFNESS * b @ b.mT)
        precision = values[:, None] + 0.01
        mean = STIFFNESS * target @ b.mT @ vectors / precision
        return (mean + rng.normal(size=b.shape) / np.sqrt(precision)) @ vectors.mT

    b = rng.normal(size=(chains, 4, 4))
    for _ in range(sweeps):
        a = given(b, TRUTH)
        b = given(a.mT, TRUTH.T).mT
        yield a, b


def stiff_wbic():
    def divergence(layers):
        return ((layers[0] @ layers[1] - TRUTH) ** 2).sum() * STIFFNESS / 2 * math.log(500) / 500

    prior = jslt.normal_prior([np.zeros_like(TRUTH)] * 2, 10.0)
    settings = {"sizes": [500], "particles": 16, "precision": 0.5, "max_gradients": 2e7}
    return jslt.wbic_curve(divergence, prior, None, key=KEY, **settings)


@pytest.mark.slow
def test_the_wbic_of_a_stiff_and_singular_product_matches_gibbs_sampling():
    energies = [((a @ b - TRUTH) ** 2).sum(axis=(1, 2)) for a, b in gibbs_draws(200, 1500)]
    curve = stiff_wbic()
    assert curve.reliable
    assert_within_errors(curve, STIFFNESS / 2 * np.mean(energies[500:]) * math.log(500))


def test_a_sweep_of_a_stiff_and_singular_product_agrees_with_gibbs_sampling():
    """In float32, a curvature that is read over less than the draws' spread drowns in rounding."""
    *_, last = gibbs_draws(1000, 500)
    start = np.hstack(last).reshape(-1, 32)

    def energy(w):
        return STIFFNESS / 2 * ((w[:16].reshape(4, 4) @ w[16:].reshape(4, 4) - TRUTH) ** 2).sum()

    def move(key, w):
        sweep = BlockUpdate((0, 16, 32), start.std(axis=0), readings=2)
        return energy(sweep(key, lambda w: -energy(w) - w @ w / 200, w, jnp.zeros(32))[0])

    before = np.array([energy(w) for w in start])
    after = jax.jit(jax.vmap(move))(jax.random.split(KEY, len(start)), start)
    assert abs((after - before).mean()) < 4 * (after - before).std() / math.sqrt(len(start))
    assert np.corrcoef(before, after)[0, 1] < 0.2
