import math

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jslt
from jslt.core.gradients import accumulate
from jslt.stats.averages import average
from tests.known import KEY, regression, squared_error

PROBLEM = regression(n=50, d=3)
DATA = X, Y = PROBLEM.data
W = np.array([0.3, -0.2, 0.5])
LOSS = 0.5 * ((X @ W - Y) ** 2).mean()
PRIOR = jslt.normal_prior(np.zeros(3), 2.0)
LOG_PRIOR = stats.norm(0, 2).logpdf(W).sum()


def test_densities_match_their_definitions():
    assert jslt.log_posterior(squared_error, PRIOR, DATA)(W) == pytest.approx(LOG_PRIOR - 50 * LOSS)
    assert jslt.tempered_posterior(squared_error, PRIOR, DATA, 0.1)(W) == pytest.approx(
        LOG_PRIOR - 5 * LOSS
    )
    local = jslt.local_posterior(squared_error, W + 1, DATA, localization=4.0)
    assert local(W) == pytest.approx(-50 / math.log(50) * LOSS - 6)
    potential = jslt.local_posterior(lambda w: w**4, 0.0, nbeta=10.0, localization=2.0)
    assert potential(0.5) == pytest.approx(-10 / 16 - 0.25)


def test_minibatch_densities_average_to_the_full_one():
    posterior = jslt.log_posterior(squared_error, PRIOR, DATA)
    values = jax.vmap(posterior, (None, 0))(W, (X.reshape(5, 10, 3), Y.reshape(5, 10)))
    assert values.mean() == pytest.approx(float(posterior(W)), rel=1e-5)


def test_grad_and_vmap_reach_every_argument():
    def local(nbeta, localization, center, data):
        return jslt.local_posterior(
            squared_error, center, data, nbeta=nbeta, localization=localization
        )(W)

    slopes = jax.jit(jax.grad(local, (0, 1, 2, 3)))(7.0, 4.0, W + 1, DATA)
    for found, exact in zip(
        (*slopes[:3], slopes[3][1]),
        (-LOSS, -1.5, -4 * np.ones(3), 7 / 50 * (X @ W - Y)),
        strict=True,
    ):
        np.testing.assert_allclose(found, exact, rtol=1e-4)

    cases = [(7.0, 4.0, W + 1, DATA), (2.0, 0.5, -W, (2 * X, -Y))]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *cases)
    np.testing.assert_allclose(jax.vmap(local)(*stacked), [local(*c) for c in cases], rtol=1e-5)
    betas = np.array([0.1, 1.0])
    built = jax.vmap(lambda beta: jslt.tempered_posterior(squared_error, PRIOR, DATA, beta))(betas)
    np.testing.assert_allclose(
        jax.vmap(lambda p: p(W))(built), LOG_PRIOR - 50 * betas * LOSS, rtol=1e-5
    )


def test_new_values_do_not_retrace():
    traces = []

    @jax.jit
    def evaluate(posterior):
        traces.append(1)
        return posterior(W)

    for scale in (1.0, 2.0):
        evaluate(
            jslt.local_posterior(
                squared_error, scale * W, (scale * X, Y), nbeta=scale, localization=scale
            )
        )
    assert len(traces) == 1


def test_a_stock_blackjax_kernel_samples_the_conjugate_posterior():
    nuts = blackjax.nuts(jslt.log_posterior(squared_error, PRIOR, DATA), 0.1, jnp.ones(3))

    def step(state, key):
        state = nuts.step(key, state)[0]
        return state, state.position

    draws = np.asarray(jax.lax.scan(step, nuts.init(jnp.zeros(3)), jax.random.split(KEY, 4000))[1])
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    for column, mean, variance in zip(
        draws[200:].T, covariance @ X.T @ Y, np.diag(covariance), strict=True
    ):
        for series, exact in ((column, mean), ((column - mean) ** 2, variance)):
            value, stderr = average(series[None].astype(float))
            assert value == pytest.approx(exact, abs=4 * stderr)


def test_priors_over_a_tree():
    low = {"a": np.zeros(2000), "b": np.ones(2000)}
    box = jslt.uniform_prior(low, {"a": 2.0, "b": 5.0})
    inside = box.sample(KEY)
    assert stats.kstest(inside["b"], stats.uniform(1, 4).cdf).pvalue > 1e-3
    assert box.log_prob(inside) == pytest.approx(-2000 * math.log(8), rel=1e-5)
    assert box.log_prob(inside | {"a": inside["a"].at[0].set(2.1)}) == -np.inf

    draw = jslt.normal_prior(low, 3.0).sample(KEY)
    assert stats.kstest(draw["b"], stats.norm(1, 3).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(draw["a"], draw["b"])[0, 1]) < 4 / 2000**0.5


def test_a_users_own_prior_passes_through_jit():
    posterior = jslt.log_posterior(
        squared_error, jslt.Prior(log_prob=lambda w: -jnp.abs(w).sum()), DATA
    )
    assert jax.jit(lambda p: p(W))(posterior) == pytest.approx(-1 - 50 * LOSS)


def test_accumulated_gradients_are_exact_over_a_pass_and_know_their_noise():
    posterior = jslt.log_posterior(squared_error, PRIOR, DATA)
    w, exact = jnp.asarray(W), X.T @ (X @ W - Y) / 50

    reading, total = accumulate(posterior, w, jnp.ones(3), 2.0, KEY, 16, 4)  # 16 does not divide 50
    np.testing.assert_allclose([*reading, *total], [LOSS, 0, *(1 + 2 * exact)], rtol=1e-5)

    keys = jax.random.split(KEY, 20_000)
    readings, totals = jax.vmap(lambda key: accumulate(posterior, w, jnp.zeros(3), 1.0, key, 8, 3))(
        keys
    )
    assert np.all(np.abs(totals.mean(0) - exact) < 4 * totals.std(0) / len(keys) ** 0.5)
    assert readings.variance.mean() == pytest.approx(squared_error(W, DATA).var() / 24, rel=0.02)


@pytest.mark.parametrize("spelling", ["multi_dot", "transposed"])
def test_the_sum_of_a_large_chain_of_products_is_right(spelling):
    """jaxlib 0.12.2 fuses these into a kernel that loses most of the sum."""

    def loss(w, xp=jnp):
        a, b, c = w
        product = xp.linalg.multi_dot(w) if spelling == "multi_dot" else xp.tanh(a @ b).T @ c
        return ((product - 0.01) ** 2).sum()

    weights = list(np.random.default_rng(0).normal(0, 0.05, (3, 400, 400)).astype("float32"))
    posterior = jslt.local_posterior(loss, weights, nbeta=1.0, localization=1.0)
    assert jax.jit(posterior)(weights) == pytest.approx(-loss(weights, np), rel=1e-4)
    product = jslt.hessian(loss, weights) @ weights
    exact = jax.jvp(jax.grad(loss), (weights,), (weights,))[1]
    np.testing.assert_allclose(product, exact, atol=1e-4 * np.abs(exact).max())
