import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

from jslt.core import batches, bits
from tests.known import KEY

DRAWS = 20_000
KEYS = jax.random.split(KEY, DRAWS)
TREE = {"a": jnp.zeros((33, 3)), "twin": jnp.zeros((33, 3)), "b": jnp.zeros(70), "c": jnp.zeros(())}


@pytest.mark.parametrize("noise", [bits.signs, bits.near_normal])
def test_noise_is_white_within_and_between_leaves(noise):
    z = np.asarray(jax.vmap(lambda key: ravel_pytree(noise(key, TREE))[0])(KEYS), float)
    assert np.abs(z.mean(axis=0)).max() < 5 / DRAWS**0.5
    scores = (z.T @ z / DRAWS**0.5)[np.triu_indices(z.shape[1], 1)]
    assert np.abs(scores).max() < 5.5
    assert scores.std() == pytest.approx(1, abs=0.02)


def test_near_normal_has_a_normals_moments():
    z = np.asarray(bits.near_normal(KEY, jnp.zeros((1000, 1000))), float)
    for power, moment in enumerate([0, 1, 0, 3, 0], start=1):
        assert (z**power).mean() == pytest.approx(moment, abs=4 * (z**power).std() / 1000)


def test_signs_of_a_large_leaf_add_up_like_independent_ones():
    totals = jax.lax.map(lambda key: bits.signs(key, jnp.zeros((256, 256))).sum(), KEYS[:2000])
    assert stats.kstest(np.asarray(totals) / 256, "norm").pvalue > 1e-3


@pytest.mark.parametrize("n", [37, 1024])
def test_rows_are_uniform_and_batches_independent(n):
    def two_batches(key):
        return jnp.stack([batches.random_rows(key, jnp.zeros(n), 16, index) for index in (0, 1)])

    rows = np.asarray(jax.vmap(two_batches)(KEYS))
    assert stats.chisquare(np.bincount(rows.ravel(), minlength=n)).pvalue > 1e-3
    means = np.random.default_rng(0).normal(size=n)[rows]
    assert means.mean(axis=(1, 2)).var() == pytest.approx(
        means.var() / 32, rel=4 * (2 / DRAWS) ** 0.5
    )


@pytest.mark.parametrize("wide", [False, True])
def test_cheap_keys_give_independent_normals_however_they_are_derived(wide):
    def family(key):
        children = [*jax.random.split(key := bits.cheap_key(key), 3), key]
        keys = [jax.random.fold_in(child, index) for child in children[:3] for index in (0, 1, 7)]
        return jnp.concatenate([jax.random.normal(own, (5,)) for own in keys])

    with jax.enable_x64(wide):  # from seeds that differ in few bits
        z = np.asarray(jax.jit(jax.vmap(family))(jax.vmap(jax.random.key)(np.arange(DRAWS))), float)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    for powers in (z, (z**2 - 1) / 2**0.5):
        both = np.hstack([powers[1:], powers[:-1]])
        scores = (both.T @ both / DRAWS**0.5)[np.triu_indices(both.shape[1], 1)]
        assert np.abs(scores).max() < 5
        assert scores.std() == pytest.approx(1, abs=0.06)
