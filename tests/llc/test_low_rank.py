"""The preconditioner of models with too many weights for a dense one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslt
from jslt.core.coordinates import LowRank
from jslt.llc import baseline, low_rank
from tests.io.dying import die_when
from tests.known import KEY, Regression, assert_right, squared_error
from tests.known_evidence import assert_within_errors

ROWS, WEIGHTS = 1500, 520


def problem(spiked, scaled):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, WEIGHTS))
    x += spiked * rng.normal(size=(ROWS, 5)) @ rng.normal(size=(5, WEIGHTS))
    x *= np.geomspace(0.1, 30, WEIGHTS) ** scaled
    y = rng.normal(size=ROWS)
    return Regression(np.linalg.lstsq(x, y)[0], (x, y))


def call(known, **settings):
    fit, data = known
    return partial(jslt.estimate_llc, squared_error, fit, data, key=KEY, localization=1, **settings)


@pytest.mark.parametrize("rank", [0, 3])
def test_low_rank_axes_are_the_matrix_they_stand_for(rank):
    rng = np.random.default_rng(rank)
    vectors = np.linalg.qr(rng.normal(size=(7, 7)))[0][:rank]
    axes, z = LowRank(rng.random(7) + 0.1, vectors, rng.random(rank) + 0.1), rng.normal(size=7)
    matrix = np.diag(axes.scales) @ (np.eye(7) + vectors.T @ np.diag(axes.stretch - 1) @ vectors)
    np.testing.assert_allclose(axes @ z, matrix @ z)
    np.testing.assert_allclose(jax.jit(LowRank.__matmul__)(axes, z), matrix @ z, atol=1e-5)
    np.testing.assert_allclose(axes.stretched(matrix @ z / axes.scales, -1), z)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spiked", "scaled", "kind"),
    [(False, True, "diagonal"), (True, False, "low rank"), (True, True, "low rank")],
)
def test_an_ill_conditioned_regression_gets_the_preconditioner_it_needs(
    spiked, scaled, kind, monkeypatch
):
    if spiked:  # a few spikes alone would not keep the run going for long
        monkeypatch.setattr(low_rank, "PATIENCE", 1)
    known = problem(spiked, scaled)
    found = call(known, max_steps=60_000)()
    assert found.settings.preconditioner == kind
    assert_right(found, known.llc())


@pytest.mark.slow
def test_a_well_conditioned_regression_is_left_as_it_is(monkeypatch):
    tries, refitted = [], low_rank.refitted
    monkeypatch.setattr(low_rank, "refitted", lambda run: tries.append(0) or refitted(run))
    monkeypatch.setattr(low_rank, "PATIENCE", 0)
    found = call(known := problem(False, False))()
    assert tries
    assert found.settings.preconditioner == "none"
    assert_right(found, known.llc())


@pytest.mark.slow
def test_a_preconditioned_run_resumes_to_the_very_same_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(low_rank, "PATIENCE", 1)
    run = call(problem(True, False), max_steps=60_000)
    whole = run()
    die_when(
        lambda state: state()["axes"] is not None, partial(run, checkpoint=tmp_path / "run.nc")
    )
    monkeypatch.setattr(baseline, "find", None)  # so it cannot start afresh
    resumed = run(checkpoint=tmp_path / "run.nc")
    np.testing.assert_array_equal(resumed.traces.energy, whole.traces.energy)


@pytest.mark.slow
def test_leaves_masks_and_streams_are_preconditioned_too(tmp_path, monkeypatch):
    monkeypatch.setattr(low_rank, "PATIENCE", 0)
    known = problem(True, True)
    for name, array in zip("xy", known.data, strict=True):
        np.save(tmp_path / name, np.float32(array))
    data = tuple(np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy")
    params = {"a": known.fit[:20].reshape(4, 5), "b": known.fit[20:], "frozen": np.ones(3)}

    def loss_fn(w, batch):
        return squared_error(jnp.append(w["a"], w["b"]) * w["frozen"].mean(), batch)

    mask, settings = ~jslt.select("frozen"), {"localization": 1, "precision": 0.03}
    found = jslt.estimate_llc(loss_fn, params, data, key=KEY, mask=mask, **settings)
    assert found.settings.preconditioner == "low rank"
    assert_right(found, known.llc())


@pytest.mark.slow
def test_probes_follow_preconditioned_chains(monkeypatch):
    kept, refitted = [], low_rank.refitted
    monkeypatch.setattr(low_rank, "PATIENCE", 0)
    monkeypatch.setattr(low_rank, "refitted", lambda run: kept.append(refitted(run)) or kept[-1])
    fit, (x, y) = known = problem(True, False)
    found = jslt.observe(
        squared_error, fit, (x, y), key=KEY, localization=1, probes=(x[:4], y[:4]), precision=0.2
    )
    covariance = np.linalg.inv(known.nbeta * known.hessian + np.eye(WEIGHTS))
    rise = ((x[:4] @ covariance) * x[:4]).sum(axis=1) / 2
    assert kept[-1][0].preconditioner == "low rank"
    assert found.reliable
    assert_within_errors(found, squared_error(fit, (x[:4], y[:4])) + rise)
