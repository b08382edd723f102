from functools import partial

import jax
import numpy as np
import pytest

import jslt
from jslt.io import checkpoints, files
from jslt.llc import baseline, measure
from tests.io.dying import die_after
from tests.known import KEY, assert_right, problem_names, regression, squared_error

ROUTES = {
    "exact": (regression(), {}),
    "whitened": (regression(), {"batch_size": 64, "precision": 0.03}),
    "plain": (regression(3000, 600), {"max_steps": 1500}),
    "by hand": (regression(), {"sampler": jslt.SGLD(1e-3, 64), "max_steps": 2000}),
}


def call(route, **changes):
    (fit, data), settings = ROUTES[route]
    named = {"loss_fn": squared_error, "params": fit + 0.01, "data": data, "key": KEY}
    return partial(jslt.estimate_llc, **named | {"localization": 1} | settings | changes)


@pytest.mark.parametrize("route", ROUTES)
def test_a_run_that_dies_twice_resumes_to_the_very_same_answer(route, tmp_path, monkeypatch):
    whole, run = call(route)(), call(route, checkpoint=tmp_path / "run.nc")
    die_after(1, run)
    monkeypatch.setattr(baseline, "find", None)  # so it cannot start afresh
    die_after(2, run)
    with pytest.raises(ValueError, match="unfinished run"):
        jslt.load(tmp_path / "run.nc")
    resumed = run()
    assert (repr(resumed), resumed.value, resumed.steps) == (repr(whole), whole.value, whole.steps)
    np.testing.assert_array_equal(resumed.traces.energy, whole.traces.energy)
    monkeypatch.setattr(measure, "_steps", None)
    assert run().value == jslt.load(tmp_path / "run.nc").value == whole.value


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"localization": 2}, "localization"),
        ({"params": regression().fit}, "params"),
        ({"data": regression(seed=1).data}, "data"),
        ({"loss_fn": lambda w, batch: 1.01 * squared_error(w, batch)}, "loss values"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(change, named, tmp_path):
    die_after(1, call("exact", checkpoint=tmp_path / "run.nc"))
    before = (tmp_path / "run.nc").read_bytes()
    with pytest.raises(ValueError, match=f"holds a run with other .*{named}"):
        call("exact", checkpoint=tmp_path / "run.nc", **change)()
    assert (tmp_path / "run.nc").read_bytes() == before


def test_a_file_of_another_kind_is_kept_and_a_missing_folder_is_named(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="not a netCDF"):
        call("exact", checkpoint=tmp_path / "notes")()
    with pytest.raises(ValueError, match="no folder"):
        call("exact", checkpoint=tmp_path / "absent" / "run.nc")()
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_full_disk_does_not_end_the_run(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full)
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    with pytest.warns(UserWarning, match="No space left"):
        estimate = call("exact", checkpoint=tmp_path / "run.nc")()
    assert estimate.value == call("exact")().value
    assert not list(tmp_path.iterdir())


def test_a_run_that_was_out_of_steps_goes_on_with_more(tmp_path, monkeypatch):
    run = partial(call, "whitened", checkpoint=tmp_path / "run.nc")
    short = run(max_steps=200)()
    assert "out of steps" in problem_names(short)
    with pytest.raises(ValueError, match=r"other max_steps \(200\)"):
        run(max_steps=150)()
    monkeypatch.setattr(baseline, "find", None)  # so it cannot start afresh
    longer = run(max_steps=100_000)()
    assert_right(longer, regression().llc())
    kept = short.traces.distance.shape[1]
    np.testing.assert_array_equal(longer.traces.distance[:, :kept], short.traces.distance)
    assert run(max_steps=200_000, precision=0.1)().value == longer.value


@pytest.mark.slow
def test_rows_of_high_leverage_stay_in_the_batches_after_a_death(tmp_path):
    fit, (x, _) = regression(4000)
    x[123] *= 1000
    settings = {"data": (x, x @ fit), "batch_size": 64}
    die_after(4, run := call("whitened", checkpoint=tmp_path / "run.nc", **settings))
    assert run().value == call("whitened", **settings)().value
