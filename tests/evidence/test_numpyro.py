import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jslt
from jslt.core.batches import take
from jslt.core.distributions import as_prior
from tests.known import KEY

numpyro = pytest.importorskip("numpyro")
dist = numpyro.distributions
RNG = np.random.default_rng(0)
Y = RNG.normal(0.5, 1, 12)


def assert_evidence(curve, answer):
    assert curve.reliable, curve
    assert abs(curve.value[-1] - answer) < 4 * curve.stderr[-1] + 1e-3


def normal_evidence(y, covariance):
    return -stats.multivariate_normal(cov=covariance).logpdf(y)


def every_kind():
    scale = numpyro.sample("scale", dist.InverseGamma(3.0, 2.0))
    numpyro.sample("bounded", dist.Uniform(0, scale))
    with numpyro.plate("pair", 2):
        numpyro.sample("effect", dist.StudentT(4, 1, scale))
        numpyro.sample("chance", dist.Beta(0.7, 2))
    numpyro.sample(
        "ordered",
        dist.TransformedDistribution(
            dist.Normal(np.zeros(3)).to_event(1), dist.transforms.OrderedTransform()
        ),
    )
    numpyro.sample(
        "joint", dist.MultivariateNormal(np.ones(2), scale * np.array([[2, 1.0], [1, 3]]))
    )
    numpyro.sample("walk", dist.GaussianRandomWalk(scale, 3))
    numpyro.sample("positive", dist.LogNormal(1.0, scale))
    numpyro.sample("shares", dist.Dirichlet(np.array([0.6, 2, 1.5])))
    numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    numpyro.deterministic("twice", 2 * scale)
    numpyro.sample("y", dist.Normal(0, scale), obs=Y)


def test_the_unconstrained_density_is_the_priors_times_the_jacobian():
    _, prior, _ = jslt.from_numpyro(every_kind)
    shapes = jax.eval_shape(prior.free.sample, KEY)
    numbers = jax.tree.map(lambda x: RNG.normal(0, 0.5, x.shape).astype("float32"), shapes)
    flat, unravel = jax.flatten_util.ravel_pytree(numbers)

    def coordinates(flat):  # of the surfaces that a simplex and a correlation factor lie on
        own = prior.constrain(unravel(flat))
        own |= {"shares": own["shares"][:-1], "correlation": own["correlation"][1, 0]}
        return jax.flatten_util.ravel_pytree(own)[0]

    @jax.jit
    def both(flat):
        volume = jnp.linalg.slogdet(jax.jacfwd(coordinates)(flat))[1]
        return prior.free.log_prob(unravel(flat)), prior.log_prob(
            prior.constrain(unravel(flat))
        ) + volume

    np.testing.assert_allclose(*both(flat), rtol=1e-4)
    assert jax.eval_shape(prior.report, numbers).keys() == numbers.keys() | {"twice"}


def test_vague_priors_are_drawn_in_logarithms():
    prior = as_prior({"rate": dist.Gamma(0.001, 1.0), "shares": dist.Dirichlet(np.full(3, 0.01))})
    numbers = jax.vmap(prior.free.sample)(jax.random.split(KEY, 4000))
    # As the shape a falls, −a log x becomes exponential.
    assert stats.kstest(-0.001 * numbers["rate"], "expon").pvalue > 1e-3
    assert np.isfinite(jax.vmap(prior.free.log_prob)(numbers)).all()
    shares = jax.vmap(prior.constrain)(numbers)["shares"]
    assert (shares > 0).all()
    np.testing.assert_allclose(shares.mean(axis=0), 1 / 3, atol=4 * 0.47 / 4000**0.5)


def test_rows_are_the_unmasked_terms_and_sites_of_one_plate_share_them():
    gappy = np.where(Y > 1, np.nan, Y)

    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.factor("penalty", -(mean**2))
        with numpyro.plate("rows", len(Y)):
            numpyro.sample("first", dist.Normal(mean), obs=Y)
            numpyro.factor("second", mean * Y)
        with numpyro.plate("others", len(Y)), numpyro.handlers.mask(mask=~np.isnan(gappy)):
            numpyro.sample("third", dist.Normal(mean, 2), obs=gappy)

    loss_fn, _, data = jslt.from_numpyro(model)
    terms = np.r_[stats.norm.logpdf(Y, 0.5) + Y / 2, stats.norm.logpdf(Y[Y <= 1], 0.5, 2)]
    terms[0] -= 0.25
    np.testing.assert_allclose(loss_fn({"mean": 0.5}, data), -terms, rtol=1e-5)


def normal_mean(y, scale=1.0):
    mean = numpyro.sample("mean", dist.Normal(0, scale))
    numpyro.deterministic("square", mean**2)
    numpyro.sample("y", dist.Normal(mean), obs=y)


def with_site(site):
    def model():
        site()
        normal_mean(Y)

    return model


def subsampled():
    with numpyro.plate("many", 9, subsample_size=3):
        pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            with_site(lambda: numpyro.sample("z", dist.Bernoulli(0.5))),
            "'z' is discrete. Sum it out",
        ),
        (
            with_site(
                lambda: numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), ()))
            ),
            "improper",
        ),
        (with_site(lambda: numpyro.sample("w", dist.Normal().mask(False))), "wholly masked"),
        (with_site(lambda: numpyro.param("w", 1.0)), "'w' is a numpyro.param"),
        (with_site(subsampled), "'many' subsamples"),
        (lambda: normal_mean(None), "Pass the observations"),
    ],
)
def test_models_with_no_evidence_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        jslt.from_numpyro(model)


def test_other_observations_do_not_pass_for_a_models_own():
    first, second = (jslt.from_numpyro(normal_mean, y) for y in (Y, 2 * Y))
    with pytest.raises(ValueError, match="a and b have different data"):
        jslt.compare({"a": first, "b": second}, key=KEY)
    with pytest.raises(ValueError, match="other observations"):
        jslt.free_energy_curve(*first[:2], second[2], key=KEY)
    with pytest.raises(ValueError, match="takes no held_out"):
        jslt.free_energy_curve(*first, key=KEY, held_out=first[2])


def grouped(x, group, y, count, mean=lambda x: x, least=lambda y: 0):
    slope, scale = numpyro.sample("slope", dist.Normal()), numpyro.sample("s", dist.LogNormal())
    effects = numpyro.sample("effects", dist.Normal().expand([3]))
    with numpyro.plate("rows", count):
        noise = jnp.maximum(scale, least(y))
        numpyro.sample("y", dist.Normal(slope * mean(x) + effects[group], noise), obs=y)


@pytest.mark.parametrize(
    ("changes", "separable"),
    [
        ({}, True),
        ({"mean": lambda x: x - x.mean()}, False),
        ({"mean": lambda x: jnp.roll(x, 1)}, False),
        ({"mean": lambda x: x + 1e-6 * jnp.arange(len(x))}, False),
        ({"mean": lambda x: x / len(x)}, False),
        ({"mean": np.tanh}, False),
        ({"least": lambda y: 1e-6 * y.std()}, False),
    ],
)
def test_many_rows_are_batched_only_where_no_term_changes(changes, separable):
    rng, rows = np.random.default_rng(1), np.array([1099, 0, 5])
    x, group, y = rng.normal(size=1100), rng.integers(3, size=1100), rng.normal(size=1100)
    loss_fn, _, data = jslt.from_numpyro(grouped, x, group, y, 1100, **changes)
    assert data.separable == separable
    params = {"slope": 0.5, "s": 2.0, "effects": jnp.arange(3.0)}
    terms = stats.norm.logpdf(y, 0.5 * changes.get("mean", lambda x: x)(x) + group, 2)
    np.testing.assert_allclose(loss_fn(params, take(data, rows)), -terms[rows], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1e7], ids=["float32", "float64"])
def test_the_evidence_of_many_rows_in_batches(offset):
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", dist.Normal(mean + offset), obs=y)

    y = np.random.default_rng(1).normal(0.5, 1, 10_000)
    problem = jslt.from_numpyro(model, y + offset)
    assert problem[2].separable
    curve = jslt.free_energy_curve(*problem, key=KEY, sizes=[12, len(y)])
    squares = y @ y - y.sum() ** 2 / (1 + len(y))
    assert_evidence(curve, (squares + math.log(1 + len(y)) + len(y) * math.log(2 * math.pi)) / 2)
    assert (
        abs(curve.value[0] - normal_evidence(y[:12], np.eye(12) + 1)) < 4 * curve.stderr[0] + 1e-3
    )


@pytest.mark.slow
def test_a_state_space_model_in_a_scan():
    from numpyro.contrib.control_flow import scan

    def model(y):
        def step(level, seen):
            level = numpyro.sample("level", dist.Normal(level, 0.5))
            numpyro.sample("y", dist.Normal(level), obs=seen)
            return level, None

        scan(step, 0.0, y)

    curve = jslt.free_energy_curve(*jslt.from_numpyro(model, Y), key=KEY, sizes=[5, 12])
    covariance = np.minimum.outer(*[np.arange(1, 13)] * 2) / 4 + np.eye(12)
    assert_evidence(curve, normal_evidence(Y, covariance))
    assert (
        abs(curve.value[0] - normal_evidence(Y[:5], covariance[:5, :5]))
        < 4 * curve.stderr[0] + 1e-3
    )


@pytest.mark.slow
def test_a_tree_of_distributions_is_a_prior_with_draws_on_their_own_scale():
    def loss_fn(params, batch):
        poisson = jax.scipy.stats.poisson.logpmf(batch[0], params["rate"])
        return -poisson - jnp.log(jnp.where(batch[1], params["chance"], 1 - params["chance"]))

    counts, wins = RNG.poisson(3, 20), np.ones(20, bool)
    prior = {"rate": dist.Gamma(0.1, 0.1), "chance": dist.Beta(0.3, 0.3)}
    curve = jslt.free_energy_curve(loss_fn, prior, (counts, wins), key=KEY, sizes=[20], draws=1000)
    shape = 0.1 + counts.sum()
    answer = (
        shape * math.log(20.1) - special.gammaln(shape) - 0.1 * math.log(0.1) + special.gammaln(0.1)
    )
    answer += (
        special.gammaln(counts + 1).sum() + special.betaln(0.3, 0.3) - special.betaln(20.3, 0.3)
    )
    assert_evidence(curve, answer)
    assert stats.kstest(curve.draws["rate"], stats.gamma(shape, scale=1 / 20.1).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_a_comparison_gives_bayes_factors_and_draws_that_arviz_reads(tmp_path):
    arviz, scales = pytest.importorskip("arviz"), {"narrow": 0.3, "wide": 10.0}
    models = {name: jslt.from_numpyro(normal_mean, Y, scale) for name, scale in scales.items()}
    jslt.save(jslt.compare(models, key=KEY, draws=1000), tmp_path / "table.nc")
    table = jslt.load(tmp_path / "table.nc")
    exact = np.array([normal_evidence(Y, np.eye(12) + scale**2) for scale in scales.values()])
    factor, chances = table.log_bayes_factor("narrow", "wide"), table.probabilities()
    assert table.reliable
    assert abs(factor.value - (exact[1] - exact[0])) < 4 * factor.stderr + 1e-3
    np.testing.assert_allclose(
        chances.value, special.softmax(-exact), atol=4 * chances.stderr[0] + 1e-4
    )

    def pointwise(scale, left_out=0):
        variance = 1 / (12 - left_out + scale**-2)
        mean = variance * (Y.sum() - left_out * Y)
        spread = variance * (Y - mean) ** 2 + variance**2 / 2
        return -stats.norm.logpdf(Y, mean, (1 + variance) ** 0.5) + (1 - left_out) * spread

    error = (pointwise(0.3) - pointwise(10)).std(ddof=1) * 12**0.5
    assert table.waic_differences().stderr.max() == pytest.approx(error, rel=0.1)
    tree = jslt.to_datatree(table.curves["narrow"])
    np.testing.assert_allclose(tree["posterior/square"], tree["posterior/mean"] ** 2, rtol=1e-5)
    # The sum of the rows' log likelihoods spreads by about a nat over the draws.
    assert abs(arviz.loo(tree).elpd + pointwise(0.3, left_out=1).sum()) < 4 / 1000**0.5
