"""SVRG's control variate, for data whose labels are noisy."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from jslt.core.builders import Anchor
from jslt.llc import baseline
from tests.io.dying import die_when
from tests.known import KEY, assert_right, regression, squared_error

ROWS = 60_000


def test_an_anchor_keeps_the_mean_loss_and_cancels_the_noise_of_rows_nearby():
    fit, data = regression(2000, 3)
    plain = jslt.local_posterior(squared_error, fit, data, localization=1.0)
    at = jnp.asarray(fit + 0.1)
    anchor = Anchor(at, *jax.value_and_grad(lambda w: plain.losses(w).mean())(at))
    anchored = dataclasses.replace(plain, anchor=anchor)
    np.testing.assert_allclose(anchored(at + 1), plain(at + 1), rtol=1e-5)
    curved = (data[0] @ np.full(3, 0.01)) ** 2 / 2
    assert anchored.losses(at + 0.01).std() == pytest.approx(curved.std(), rel=0.02)


def test_a_chain_with_anchors_has_no_heat_where_one_without_has_much():
    known = regression(4000, 2)
    posterior = jslt.local_posterior(squared_error, known.fit, known.data, localization=1.0)
    step = 0.5 * known.nbeta**-0.5

    def energy(**settings):
        sampler = jslt.KineticLangevin(step, 0.5 / step, batch_size=40, **settings)
        run = jslt.run_chains(KEY, sampler, posterior, known.fit, draws=4000, observe=lambda w: w)
        offsets = np.asarray(run.observed) - known.fit
        each = known.nbeta / 2 * ((offsets @ known.hessian) * offsets).sum(axis=-1)
        return each.mean(), run.info.gradients.mean()

    (anchored, cost), (plain, _) = energy(anchor_period=20), energy()
    assert anchored == pytest.approx(known.llc(), rel=0.1)  # 4 errors of 2,000 effective draws
    assert cost == pytest.approx(2 + 100 / 20, rel=0.05)
    assert plain > 3 * known.llc()


def unit_loss(w, batch):
    return (w[0] * jnp.tanh(w[1] * batch[0]) - batch[1]) ** 2 / 2


def noisy_unit():
    """A tanh unit at a zero truth, on few distinct inputs, with its LLC by quadrature."""
    rng, nbeta = np.random.default_rng(0), ROWS / np.log(ROWS)
    x, noise = rng.integers(1, 5, ROWS // 2) / 2, rng.normal(0, 8, ROWS // 2)
    a, b = np.linspace(-1, 1, 2001)[:, None], np.linspace(-1, 1, 2001)
    shares = zip(*np.unique(x, return_counts=True), strict=True)
    energy = nbeta * sum(count * (a * np.tanh(b * v)) ** 2 / 2 for v, count in shares) / len(x)
    answer = np.average(energy, weights=np.exp(-energy - 50 * (a**2 + b**2)))
    data = np.tile(x, 2), np.append(noise, -noise)
    return partial(jslt.estimate_llc, unit_loss, np.zeros(2), data, localization=100), answer


@pytest.mark.slow
def test_a_singular_model_on_many_noisy_rows_is_right_with_anchors():
    call, answer = noisy_unit()
    found = call(key=KEY, batch_size=1024, precision=0.05)
    assert found.settings.sampler.anchor_period is not None
    assert_right(found, answer)


@pytest.mark.slow
def test_a_run_with_anchors_takes_few_passes_and_resumes_and_is_stored(tmp_path, monkeypatch):
    known = regression(ROWS, 30)
    run = partial(jslt.estimate_llc, squared_error, *known, key=KEY, localization=1)
    whole = run()
    assert_right(whole, known.llc())
    assert whole.gradient_evaluations < ROWS * whole.traces.energy.size / 2
    die_when(lambda state: state()["anchored"], partial(run, checkpoint=tmp_path / "run.nc"))
    monkeypatch.setattr(baseline, "find", None)  # so it cannot start afresh
    np.testing.assert_array_equal(run(checkpoint=tmp_path / "run.nc").value, whole.value)
    assert vars(run(checkpoint=tmp_path / "run.nc").settings.sampler) == vars(
        whole.settings.sampler
    )
