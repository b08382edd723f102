"""Where float32 rounds too much inside the loss or on the way in, the answer is still right."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jslt
from jslt.core import precision, sources
from jslt.io import checkpoints
from jslt.llc import measure
from jslt.runtime.mapper import Mapper
from tests import known_evidence
from tests.known import KEY, assert_right, problem_names, regression, squared_error

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(2e6, 30)
START = 1.7e9 + 600.0 * np.arange(50)
TIMES = START, START + RNG.normal(size=50)
GAPS = regression()._replace(data=((TIMES[1] - START)[:, None], None))


def poisson(log_rate, counts):
    return -jax.scipy.stats.poisson.logpmf(counts, jnp.exp(log_rate))


def of_gaps(w, times):
    return (w * (times[1] - times[0])) ** 2 / 2


def on_a_line(log_prior, total_loss, line, beta=1.0):
    """F and E[nL]."""
    log_weight = log_prior + np.log(np.gradient(line)) - beta * total_loss
    return -special.logsumexp(log_weight), special.softmax(log_weight) @ total_loss


def counts_on_a_line(beta):
    line = np.log(COUNTS.mean()) + np.linspace(-3e-3, 3e-3, 2001)
    total = -stats.poisson.logpmf(COUNTS[:, None], np.exp(line)).sum(axis=0)
    return on_a_line(stats.norm.logpdf(line, 14), total, line, beta)


@pytest.mark.slow
def test_the_evidence_of_large_counts():
    curve = jslt.free_energy_curve(poisson, jslt.normal_prior(14.0), COUNTS, key=KEY, sizes=[30])
    known_evidence.assert_right(curve, counts_on_a_line(1)[0])


@pytest.mark.slow
def test_the_wbic_of_large_counts():
    found = jslt.estimate_wbic(poisson, jslt.normal_prior(14.0), COUNTS, key=KEY)
    known_evidence.assert_right(found, counts_on_a_line(1 / np.log(30))[1])


@pytest.mark.slow
def test_the_local_wbic_of_large_counts():
    found = jslt.estimate_local_wbic(
        poisson, np.log(COUNTS.mean()), COUNTS, key=KEY, localization=1
    )
    assert found.reliable
    known_evidence.assert_within_errors(found, counts_on_a_line(1 / np.log(30))[1])


@pytest.mark.slow
@pytest.mark.parametrize("width", [5.0, 10.0, 50.0])
def test_a_negative_binomial_with_a_wide_prior_on_its_dispersion(width):
    """Under the widest, most of the posterior is beyond the reach of float64 too."""
    y = np.random.default_rng(0).negative_binomial(20, 0.8, 60)

    def loss_fn(log_size, y):
        size, gammaln = jnp.exp(log_size), jax.scipy.special.gammaln
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1.0)
        return -ways - size * jnp.log(size / (size + 5)) - y * jnp.log(5 / (size + 5))

    line = np.linspace(-5, 5, 20_001) * width
    size = np.exp(line)
    rising = np.array([np.log((size + np.arange(k)[:, None]) / (size + 5)).sum(axis=0) for k in y])
    total = (special.gammaln(y + 1) - y * np.log(5)).sum() - rising.sum(axis=0)
    total += len(y) * size * np.log1p(5 / size)
    curve = jslt.free_energy_curve(loss_fn, jslt.normal_prior(0.0, width), y, key=KEY, sizes=[60])
    assert problem_names(curve) == ({"rounding"} if width == 50 else set())
    exact, _ = on_a_line(stats.norm.logpdf(line, 0, width), total, line)
    known_evidence.assert_within_errors(curve, exact)


QUESTION = {"key": KEY, "localization": 10}


@pytest.mark.parametrize(
    "times", [TIMES, tuple(np.int64(t * 1000) for t in TIMES)], ids=["seconds", "whole ms"]
)
def test_the_llc_of_timestamps(times):
    answer = GAPS._replace(data=((times[1] - times[0])[:, None], None)).llc(10)
    assert_right(jslt.estimate_llc(of_gaps, 0.0, times, **QUESTION), answer)
    assert not jax.enable_x64.value


def test_the_curvature_of_timestamps_is_right_wherever_it_is_used():
    matrix, exact = jslt.hessian(of_gaps, 0.0, TIMES), pytest.approx(GAPS.hessian.item())
    assert jslt.dense_matrix(matrix).item() == exact
    assert jslt.top_eigenpairs(matrix, 1, key=KEY).values[0] == exact
    assert float(matrix @ 1.0) == float(jax.jit(lambda m: m @ 1.0)(matrix)) == exact


def test_a_monitor_on_timestamps():
    monitor = jslt.Monitor(of_gaps, TIMES, **QUESTION)
    for w in (0.0, 1.0):
        monitor(w)
        assert_right(monitor.latest, GAPS.llc(10))


@pytest.mark.slow
def test_the_other_local_calls_on_timestamps():
    assert_right(jslt.refined_llcs(of_gaps, 0.0, TIMES, **QUESTION)["all"], GAPS.llc(10))
    seen = jslt.observe(of_gaps, 0.0, TIMES, observable=lambda w: w**2, **QUESTION)
    known_evidence.assert_within_errors(seen, 1 / (10 + GAPS.nbeta * GAPS.hessian.item()))
    call = partial(jslt.fixed_cost_llc, of_gaps, data=TIMES, **QUESTION)
    found = call(0.0)
    assert found.reliable
    known_evidence.assert_within_errors(found, GAPS.llc(10))
    jitted = jax.jit(lambda key: call(0.0, key=key))
    assert not any(jitted(key).reliable for key in jax.random.split(KEY, 20))


@pytest.mark.slow
def test_streamed_timestamps(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "RESIDENT_BYTES", 0)
    np.save(tmp_path / "times.npy", TIMES)
    times = tuple(np.load(tmp_path / "times.npy", mmap_mode="r"))
    found = jslt.estimate_llc(of_gaps, 0.0, times, precision=0.05, **QUESTION)
    assert_right(found, GAPS.llc(10))


def test_a_device_with_no_float64_says_that_the_answer_is_rounded(monkeypatch):
    monkeypatch.setattr(precision, "has_float64", lambda: False)
    assert "rounding" in problem_names(jslt.estimate_llc(of_gaps, 0.0, TIMES, **QUESTION))
    with pytest.raises(ValueError, match="in row 0, which int32 cannot hold"):
        jslt.estimate_llc(of_gaps, 0.0, tuple(np.int64(t * 1000) for t in TIMES), **QUESTION)
    with pytest.raises(ValueError, match="in row 0, which float32 cannot hold"):
        jslt.estimate_llc(of_gaps, 0.0, tuple(t * 1e60 for t in TIMES), **QUESTION)


def test_a_loss_that_insists_on_32_bits_is_widened_but_its_integers_never_wrap():
    def loss_fn(w, times):
        assert {leaf.dtype.itemsize for leaf in (w, *times)} == {4}
        return of_gaps(w, times)

    assert jslt.dense_matrix(jslt.hessian(loss_fn, 0.0, TIMES)) == pytest.approx(GAPS.hessian)
    with pytest.raises(ValueError, match="The loss at params is NaN"):
        jslt.hessian(loss_fn, 0.0, tuple(np.int64(t * 1000) for t in TIMES))


def test_timestamps_that_the_loss_closes_over():
    def potential(w):
        return ((w + TIMES[1] - TIMES[0]) ** 4).mean() / 12

    matrix = jslt.hessian(potential, 0.0)
    assert jslt.dense_matrix(matrix) == pytest.approx(GAPS.hessian)


def ran_in_float32(estimate):
    return (estimate.traces.virial == np.float32(estimate.traces.virial)).all()


@pytest.mark.slow
def test_a_run_that_turns_to_float64_late_keeps_its_checkpoint(tmp_path, monkeypatch):
    """The weights' own grid is too coarse, which only the error bar shows."""
    call = partial(jslt.estimate_llc, lambda w: (w - 2.0**17) ** 2, 2.0**17, nbeta=1e3, **QUESTION)
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    found = call(checkpoint=tmp_path / "run.nc")
    assert_right(found, 1000 / 2010)
    assert not ran_in_float32(found)
    monkeypatch.setattr(measure, "_steps", None)
    assert call(checkpoint=tmp_path / "run.nc").value == found.value


def test_with_x64_on_python_floats_are_float64():
    with jax.enable_x64(True):
        assert jslt.normal_prior(0.0).sample(KEY).dtype == np.float64
        assert jslt.uniform_prior(0, 1).sample(KEY).dtype == np.float64
        assert jslt.normal_prior(np.float32(0)).sample(KEY).dtype == np.float32


def test_jax_contexts_reach_the_threads_of_chains_and_of_sweeps():
    def seen(*_):
        return [jax.enable_x64.value, jax.numpy_rank_promotion.value == "raise"]

    def program(*_):
        return np.array([seen()])

    program.chosen, program.lower = lambda: program, lambda *_: jax.jit(abs).lower(1)
    ensemble = Mapper(KEY, 4, 1, threaded=True, meshed=False)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), ThreadPoolExecutor(1) as pool:
        assert np.all(ensemble.map(program, ()))
        found = jslt.sweep(
            lambda data: sum(seen()), {"data": 0}, {"seed": [0]}, key=KEY, executor=pool
        )
    assert found.value.item() == 2
    ensemble.close()


def test_ordinary_problems_stay_in_float32():
    found = jslt.estimate_llc(squared_error, *regression(), **QUESTION)
    assert ran_in_float32(found)
    assert jslt.hessian(squared_error, *regression()).dtype == "float32"
