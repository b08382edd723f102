import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from tests.known import KEY, by_quadrature, regression, squared_error

PROBLEM = regression(d=8)


def assert_hold(found, answers):
    assert found.reliable.all(), found
    assert (np.abs(found.value - np.array(answers)) < 4 * found.stderr).all(), (found, answers)


@pytest.mark.slow
def test_an_ensemble_of_any_scale_under_vmap():
    gains = np.array([0.1, 1.0, 1000.0])

    def measure(gain, key):
        data = gain * PROBLEM.data[0], PROBLEM.data[1]
        weights = (PROBLEM.fit + 0.2) / gain  # off the minimum
        return jslt.fixed_cost_llc(
            squared_error, weights, data, key=key, localization=1.0, batch_size=64, steps=8192
        )

    found = jax.jit(jax.vmap(measure))(gains, jax.random.split(KEY, 3))
    assert_hold(found, [PROBLEM.llc(1 / gain**2) for gain in gains])


@pytest.mark.slow
def test_inside_a_scanned_training_loop_with_a_mask():
    def train(weights, _):
        weights -= 0.5 * jax.grad(lambda w: squared_error(w, PROBLEM.data).mean())(weights)
        settings = {"key": KEY, "localization": 20.0, "mask": jslt.select("*")[:5]}
        return weights, jslt.fixed_cost_llc(squared_error, weights, PROBLEM.data, **settings)

    found = jax.lax.scan(train, jnp.zeros(8), length=3)[1]
    part = PROBLEM._replace(data=(PROBLEM.data[0][:, :5], PROBLEM.data[1]))
    assert_hold(found, [part.llc(20)] * 3)


def test_a_singular_point_with_no_curvature():
    def potential(w):
        return w[0] ** 4 + w[1] ** 4

    found = jslt.fixed_cost_llc(
        potential, jnp.zeros(2), key=KEY, nbeta=1e4, localization=1.0, steps=8192
    )
    assert_hold(found, by_quadrature(potential, 2, 1e4, 1.0))


def test_what_is_wrong_is_not_called_reliable():
    stiff = regression(d=8, scales=np.array([1000.0] * 2 + [1.0] * 6))
    broken = PROBLEM.data[0] * np.nan, PROBLEM.data[1]
    for weights, data in [stiff, (PROBLEM.fit, broken)]:
        assert not jslt.fixed_cost_llc(
            squared_error, weights, data, key=KEY, localization=1.0
        ).reliable


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"steps": 100}, "at least 512"), ({"localization": 0}, "localization must be a positive")],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        jslt.fixed_cost_llc(squared_error, *PROBLEM, **{"key": KEY, "localization": 1} | settings)
