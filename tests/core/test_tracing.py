"""Programs are told apart by what they compute, and rewritten without changing that."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import jslt
from jslt.core import jaxprs, precision
from jslt.core.tracing import by_program, program_of, rewritten
from tests.known import KEY

W = np.float32([0.3, 0.7])


def with_rule(slope):
    @jax.custom_vjp
    def same(w):
        return w

    same.defvjp(lambda w: (w, None), lambda _, g: (slope * g,))
    return lambda w: same(w).sum()


def calling(function):
    return lambda w: jax.pure_callback(function, w, w)


def in_a_long_array(number):
    array = np.zeros(5000)
    array[2500] = number
    return lambda w: jax.jit(lambda w: w[0] * array)(w)


FAMILIES = [
    lambda k: lambda w: k * w,
    lambda k: lambda w: w**k,
    lambda k: lambda w: jax.lax.fori_loop(0, 3, lambda _, w: k * jax.nn.relu(w), w),
    lambda k: lambda w: jax.lax.cond(w[0] > 0, lambda: w, lambda: w + k),
    lambda k: (lambda key: lambda w: w + jax.random.normal(key))(jax.random.key(k)),
    in_a_long_array,
    with_rule,
]


@pytest.mark.parametrize("family", FAMILIES)
@given(st.integers(2, 4), st.integers(2, 4))
def test_functions_are_equal_just_if_their_settings_are(family, one, other):
    first, second = (program_of(by_program(family(k), W)) for k in (one, other))
    assert (first == second) == (one == other)


def test_callbacks_are_told_apart():
    sine, again, cosine = (program_of(by_program(calling(f), W)) for f in (np.sin, np.sin, np.cos))
    assert sine == again != cosine


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_array_that_changes_in_place_is_read_anew_and_is_left_fit_for_other_code(shape, dtype):
    closed, bound, data = (np.ones(size, dtype) for size in (shape, shape, (3, 2)))

    def loss_fn(bound, w, x):
        inner = jax.lax.scan(lambda c, _: (c * closed, None), w, length=1)[0]
        return (jax.nn.relu(closed * bound * x) * inner * w).sum(axis=1) / 2

    made = []
    for k in (1, 2, 3):
        closed[...] = bound[...] = data[...] = k
        made.append(jslt.hessian(jax.tree_util.Partial(loss_fn, bound), W, data))
        np.testing.assert_allclose(jslt.dense_matrix(made[-1]), k**4 * np.eye(2))
    assert jax.jit(lambda w: w * closed)(W).dtype == np.float32


COUNT = np.int32(10**6)
WRAPPERS = {
    "plain": lambda f, w: f(w),
    "cast": lambda f, w: f(w.astype(jnp.float32)),
    "scan": lambda f, w: jax.lax.scan(lambda _, x: (f(x), None), jnp.float32(0), w[None])[0],
    "cond": lambda f, w: jax.lax.cond(w > 0, f, lambda w: jnp.float32(0), w),
    "remat": lambda f, w: jax.checkpoint(f)(w.astype(jnp.float32)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_widened_program_is_float64_throughout(name):
    def cancelling(w):
        return jax.scipy.special.xlogy(jnp.float32(COUNT), 2 + w) - jax.lax.lgamma(
            jnp.float32(COUNT) / 13
        )

    def function(w):
        return WRAPPERS[name](cancelling, w[0])

    with precision.widened():
        value, slope = jax.value_and_grad(by_program(function, W))(np.float64(W))
        exact = 1e6 * np.log(2 + float(W[0])) - special.gammaln(1e6 / 13)
        assert float(value) == pytest.approx(exact, abs=1e-6)
        assert float(slope[0]) == pytest.approx(1e6 / 2.3, rel=1e-6)
    assert abs(float(function(W)) - exact) > 1e-3


def coarse(w, x=None):
    def product(w):
        return jnp.dot(w, w, precision="default")

    with jax.default_matmul_precision("bfloat16"):
        return jax.lax.cond(w[0] > 0, jax.jit(product), lambda w: w @ w, w)


def plain(w, x=None):
    return w @ w


@pytest.mark.parametrize("function", [plain, coarse])
@pytest.mark.parametrize("place", ["loss", "prior", "observe"])
def test_every_matrix_product_is_at_full_precision(function, place):
    parts = dict.fromkeys(["loss", "prior", "observe"], lambda w, *_: w.sum()) | {place: function}

    def run():
        posterior = jslt.log_posterior(parts["loss"], jslt.Prior(parts["prior"]), np.ones(3))
        sampler = jslt.SGLD(0.1)
        return jslt.run_chains(KEY, sampler, posterior, W, draws=2, observe=parts["observe"])

    equations = jaxprs.equations(jax.make_jaxpr(run)())
    assert {e.params["precision"] for e in equations if "precision" in e.params} == {jaxprs.HIGHEST}


@pytest.mark.parametrize(
    "subscripts", ["ij,jk->ik", "ij,kj->ik", "ji,jk->ki", "j,j->", "ijk,j->ik", "j,ijk->ki"]
)
def test_tiny_products_become_sums_with_the_same_values(subscripts):
    rng, sizes = np.random.default_rng(0), {"i": 2, "j": 3, "k": 4}
    operands = [rng.normal(size=[*map(sizes.get, x)]) for x in subscripts.split("->")[0].split(",")]

    def in_a_loop(*given):
        return jax.lax.map(lambda scale: scale * jnp.einsum(subscripts, *given), jnp.ones(1))[0]

    summed = partial(rewritten, jaxprs.with_summed_products, in_a_loop)
    assert "dot_general" not in str(jax.make_jaxpr(summed)(*operands))
    np.testing.assert_allclose(summed(*operands), np.einsum(subscripts, *operands), atol=1e-5)
