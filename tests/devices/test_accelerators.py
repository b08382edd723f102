"""An accelerator's plans and programs, as far as a CPU can check them."""

import re
from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest
from jax._src import array, pjit
from jax._src.interpreters import pxla

import jslt
from jslt.llc.request import Request
from jslt.llc.run import Run
from jslt.runtime import programs
from jslt.runtime.driver import quiet
from tests.devices.watching import compiled_programs
from tests.known import KEY, assert_right, regression, squared_error
from tests.known_evidence import Conjugate, assert_within_errors

PROBLEM, WIDE, MODEL = regression(), regression(700, 600), Conjugate.of(50)
QUESTION = {"key": KEY, "localization": 1, "precision": 0.05}
llc = partial(jslt.estimate_llc, squared_error, *PROBLEM, **QUESTION)


def annealed():
    schedule = jslt.annealing_schedule(*MODEL.problem, key=KEY, sizes=[50])
    return jslt.anneal(*MODEL.problem, key=KEY, schedule=schedule)


def dimension(function):
    return function(jslt.hessian(squared_error, *WIDE), key=KEY, z=1.0)


CALLS = {
    "exact": (llc, PROBLEM.llc()),
    "minibatches": (partial(llc, batch_size=64), PROBLEM.llc()),
    "no preconditioner": (
        partial(jslt.estimate_llc, squared_error, *WIDE, **QUESTION | {"localization": 30}),
        WIDE.llc(30),
    ),
    "fixed cost": (
        partial(jslt.fixed_cost_llc, squared_error, *PROBLEM, **QUESTION),
        PROBLEM.llc(),
    ),
    "observables": (
        partial(jslt.observe, squared_error, *PROBLEM, observable=lambda w: w, **QUESTION),
        PROBLEM.fit,
    ),
    "wbic": (partial(jslt.estimate_wbic, *MODEL.problem, key=KEY), MODEL.wbic()),
    "curve": (
        partial(jslt.free_energy_curve, *MODEL.problem, key=KEY, sizes=[50]),
        MODEL.free_energy(),
    ),
    "anneal": (annealed, MODEL.free_energy()),
    "dimension": (partial(dimension, jslt.effective_dimension), WIDE.shares(1, 1).sum()),
    "fixed-length dimension": (
        partial(dimension, jslt.fixed_cost_dimension),
        WIDE.shares(1, 1).sum(),
    ),
}
QUICK = ("minibatches", "dimension")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CALLS]
)
def test_an_estimator_is_right_and_its_programs_export(name, accelerator, monkeypatch):
    """A TPU's programs are a GPU's, but for the check in float64, which it leaves to the CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    texts, plain = {}, programs._Jitted.__call__

    def exported(self, *arguments, **named):
        on_cpu = jax.default_device.value is not None
        if self not in texts and not (on_cpu or programs.is_tracing()):
            export = jax.export.export(self.plain, platforms=["cuda", "tpu"])
            texts[self] = export(*arguments, **named).mlir_module()
        return plain(self, *arguments, **named)

    monkeypatch.setattr(programs._Jitted, "__call__", exported)
    call, answer = CALLS[name]
    found = call()
    assert found.reliable
    assert_within_errors(found, answer)

    everything = "\n".join(texts.values())
    assert not re.search("callback|stablehlo.(send|recv|infeed|outfeed)", everything)
    assert not re.search(r"[<x]f64>", everything)
    products = re.findall(r"stablehlo.dot_general.*", everything)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    moves = [text for text in texts.values() if re.search("module @jit_(_fused|smc_step)", text)]
    assert bool(moves) == (name != "fixed cost" and "dimension" not in name)
    assert all(re.search("tf.aliasing_output|jax.buffer_donor", text) for text in moves)


def test_pure_chains_are_at_full_precision():
    posterior = jslt.local_posterior(squared_error, *PROBLEM, localization=1.0)
    with compiled_programs(optimised=False) as texts:
        jax.jit(lambda x: jslt.run_chains(KEY, jslt.SGLD(1e-3), x, np.zeros(4), draws=3))(posterior)
    products = re.findall(r"stablehlo.dot_general.*", "\n".join(texts))
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("settings", [{"batch_size": 64}, pytest.param({}, marks=pytest.mark.slow)])
def test_a_look_is_one_dispatch_and_one_read(settings, accelerator, monkeypatch):
    counts, looks = Counter(), []

    def counted(name, function):
        def count(*arguments):
            counts[name] += not counts["reading"]
            counts["reading"] += name == "read"
            found = function(*arguments)
            counts["reading"] -= name == "read"
            return found

        return count

    def look(run, until, plain=Run.advanced):
        counts.clear()
        after = plain(run, until)
        looks.append((counts["dispatch"], counts["read"]))
        on_host = jax.tree.leaves((after.tuning, after.summary, after.traces))
        assert not any(isinstance(leaf, jax.Array) for leaf in on_host)
        return after

    jax.clear_caches()
    monkeypatch.setattr(pjit, "_get_fastpath_data", lambda *_, **__: None)  # C++ would hide calls
    execute, value = pxla.ExecuteReplicated.__call__, array.ArrayImpl._value.fget
    monkeypatch.setattr(pxla.ExecuteReplicated, "__call__", counted("dispatch", execute))
    monkeypatch.setattr(array.ArrayImpl, "_value", property(counted("read", value)))
    monkeypatch.setattr(jax, "device_get", counted("read", jax.device_get))
    monkeypatch.setattr(Run, "advanced", look)
    estimate = llc(**settings, precision=0.01)
    assert_right(estimate, PROBLEM.llc())
    assert set(looks) == {(1, 1)}
    assert len(looks) < estimate.traces.energy.shape[1] / 32


@pytest.mark.slow
def test_chains_and_batches_grow_with_the_device(accelerator, monkeypatch):
    problem = np.zeros(64), (np.ones((40_000, 64), "float32"), np.zeros(40_000))

    def planned(capacity):
        monkeypatch.setattr("jslt.core.memory.device_capacity", lambda: capacity)
        request = Request(KEY, None, 1.0, None, 0.1, None, None, None, None, False)
        with request.locate(squared_error, *problem, quiet).run() as run:
            return run.mapper.chains, run.target.batch_size

    small, large = planned(2**29), planned(2**36)
    assert large[0] >= small[0] >= 8
    assert large[1] > small[1] > 256
