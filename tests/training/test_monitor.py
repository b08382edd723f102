import json

import jax
import numpy as np
import pytest

import jslt
from jslt.stats.plateaus import find_plateaus
from tests.known import KEY, regression, squared_error

PROBLEM = regression(d=4)


def gated(params, batch):
    """The gain sets the curvature, and so the LLC. It is state, so it is never sampled."""
    return squared_error(params["batch_stats"] * params["w"], batch)


def checkpoint(gain):
    return {"w": PROBLEM.fit / gain + 0.01, "batch_stats": np.float32(gain)}


def answer(gain):
    return PROBLEM.llc(localization=10 / gain**2)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 64}], ids=["exact", "minibatches"])
def test_later_checkpoints_are_right_and_compile_nothing(settings, caplog):
    monitor = jslt.Monitor(gated, PROBLEM.data, key=KEY, localization=10, **settings)
    gains = [0.3, 0.4, 0.6, 100.0, 0.3]  # with a leap each way, where the old tuning is far off
    logs = [monitor(checkpoint(gains[0]))]
    with jax.log_compiles():
        logs += [monitor(checkpoint(gain)) for gain in gains[1:]]
    assert [r.getMessage() for r in caplog.records if "Compiling" in r.getMessage()] == []
    for log, gain in zip(logs, gains, strict=True):
        assert log["llc_reliable"] == 1
        assert abs(log["llc"] - answer(gain)) < 4 * log["llc_stderr"] <= 4 * 0.03 * log["llc"]
        assert log["llc_loss"] == pytest.approx(gated(checkpoint(gain), PROBLEM.data).mean(), 1e-4)
        assert {type(value) for value in log.values()} == {float}
    assert monitor.trajectory.steps.tolist() == [0, 1, 2, 3, 4]


def test_the_question_is_held_and_a_bad_checkpoint_does_not_end_the_run():
    monitor = jslt.Monitor(gated, PROBLEM.data, key=KEY)
    with pytest.raises(ValueError, match="has NaN"):  # nothing has worked yet, so fail at once
        monitor(checkpoint(np.nan))
    logs = [monitor(checkpoint(gain), step) for step, gain in [(5, 1), (6, np.nan), (9, 30)]]
    first, lost, last = monitor.trajectory.estimates
    assert (first.nbeta, first.localization) == (last.nbeta, last.localization)
    assert lost is None
    assert [log["llc_reliable"] for log in logs] == [1, 0, 1]
    assert "not measured: (step 6) params['w'] has NaN" in str(monitor.trajectory)
    json.dumps(logs)
    assert jslt.plot(monitor.trajectory).axes


@pytest.mark.parametrize("seed", range(5))
def test_plateaus_are_the_treads_of_a_stair_and_a_ramp_has_none(seed):
    noise, error = np.random.default_rng(seed).normal(size=60) * 0.1, np.full(60, 0.1)
    stair = np.interp(np.arange(60), [0, 14, 20, 34, 40, 59], [2, 2, 6, 6, 12, 12])
    found = find_plateaus(stair + noise, error)
    assert np.abs(np.array(found) - [(0, 14), (20, 34), (40, 59)]).max() <= 1
    assert find_plateaus(np.linspace(2, 12, 60) + noise, error) == []
    assert find_plateaus(10 + noise, error) == [(0, 59)]
