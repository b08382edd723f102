"""Bring chains to equilibrium as `estimate_llc` does, then run them on and read probes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import batches, memory
from jslt.core.streams import raise_any_fault
from jslt.llc.measure import measure
from jslt.llc.request import Located
from jslt.llc.run import Run
from jslt.llc.windows import Chain, Plan
from jslt.responses.probes import Probe
from jslt.runtime.driver import Report, Step
from jslt.runtime.mapper import chain_program, gather, unzip
from jslt.runtime.target import Target
from jslt.samplers.chains import advance
from jslt.samplers.heat import is_adjusted
from jslt.samplers.protocol import Info, Sampler, batch_rows
from jslt.samplers.statistics import WINDOW, most_energy
from jslt.stats import verdict
from jslt.stats.covariances import BLOCKS, MOST_MEMORY, Moments, Thinned
from jslt.stats.verdict import INTERRUPTED, Problem

PRECISION = 0.1  # the default, for the typical error over the typical value
NOISE_SHARE = 0.75  # of the precision, for Monte Carlo error; heat takes a quarter
FAINT = 0.1  # a correlation below this is measured only as closely as one of this size


class Draws(NamedTuple):
    """A window of (chains, draws, size) arrays, less their values at the mode."""

    probes: list[np.ndarray]
    losses: np.ndarray  # two readings of L, on independent batches


class Watch:
    def __init__(self, run: Run, report: Report) -> None:
        self.run, self.report = run, report
        self.stopped: Problem | None = None
        self.sampler: Any = None
        self.kept = Thinned(0)  # the probes' values

    @property
    def target(self) -> Target:
        return self.run.target

    def start(self, probes: list[Probe], sizes: Callable[..., int], outer: bool) -> None:
        """Check the probes, and settle the chains. `sizes` counts the covariances to keep."""
        chains, budget = self.run.mapper.chains, self.run.max_steps
        self.probes, self.moments = tuple(probes), Moments(chains, outer)
        shown = [probe.checked_at(self.target.center) for probe in probes]
        memory.require(
            4 * (8 * BLOCKS * sizes(*shown) + 3 * WINDOW * chains * sum(x.size for x in shown)),
            f"{sizes(*shown):,} covariances",
            "Use fewer probes or examples.",
            host=True,
        )
        settling = self.run._replace(max_steps=max(budget // 2, 1))
        self.llc, run = measure(settling, self.report, keep_chains=True)
        if INTERRUPTED in self.llc.problems:
            raise KeyboardInterrupt
        self.run, adaptation = run._replace(max_steps=budget), run.tuning.adaptation
        self.sampler = run.sampler if adaptation is None else adaptation.final()
        self.plan, self.window_steps = run.plan, float(run.tuning.least_steps)
        self.at_mode = [probe.checked_at(run.weights(run.mode.position)) for probe in probes]
        if self.llc.diagnostics is None:
            self.stopped = self.llc.problems[0]

        # Reading a row costs a third of its gradient. Spend no more on reading than on moving.
        work = sum(batches.row_count(probe.data) for probe in self.probes) / 3
        rows = batch_rows(self.sampler, self.target.posterior) * self.target.least_batches
        least = 1 if is_adjusted(self.sampler) else 4
        self.stride = max(2 ** math.ceil(math.log2(work / rows)), least)

    @property
    def heat(self) -> float:
        """The share by which the sampler may run too hot."""
        found = self.llc.diagnostics
        heat = math.nan if found is None else abs(found.heat) + found.heat_error
        return heat and heat / max(self.llc.value, heat)

    @property
    def mixed(self) -> bool:
        return self.moments.ready and self.moments.memory() < MOST_MEMORY

    def extend(self, pair: Callable[[Draws], tuple[np.ndarray, np.ndarray]]) -> None:
        """Add one slot of the two vectors that `pair` makes, unless the run has to stop."""
        while self.stopped is None:
            if (draws := self._window()) is not None and self.moments.add(*pair(draws)):
                return

    def problems(self, error: float, precision: float) -> tuple[Problem, ...]:
        found = list(self.llc.problems)
        if self.stopped is not None and self.stopped.name != "out of steps":
            found.append(self.stopped)
        elif not (self.mixed and error <= precision):
            found = [problem for problem in found if problem.name != "out of steps"]
            found.append(verdict.probes_unsettled(error, precision, self.moments.draws))
        return tuple(dict.fromkeys(found))

    def _window(self) -> Draws | None:
        run, target = self.run, self.target
        if self.window_steps > run.max_steps - run.steps:
            self.stopped = verdict.probes_unsettled(math.inf, 0, self.moments.draws)
            return None
        shared, tick = (self.plan, self.sampler, self.probes), run.tuning.tick
        moved = run.mapper.map(
            _move_and_read, shared, run.chains or [], tick=tick, stride=self.stride
        )
        chains, infos, readings = unzip(moved)
        (loss, _, gradients, _), (again, *values) = gather(infos), gather(readings)
        raise_any_fault(target.posterior.data)
        spent = gradients.sum(dtype=int) * self.plan.cost(self.sampler)
        self.run = run.spending(spent)._replace(
            chains=chains, tuning=run.tuning._replace(tick=tick + 1)
        )
        self.window_steps = self.run.steps - run.steps
        thermal = most_energy(target.dimension, target.nbeta * float(loss.min()))
        if not (target.nbeta * loss.max() < thermal and all(np.isfinite(x).all() for x in values)):
            self.stopped = verdict.PROBES_DIVERGED
            return None
        self.kept.add(values)
        pairs = zip(values, self.at_mode, strict=True)
        changes = [(value - base).reshape(*loss.shape, -1) for value, base in pairs]
        return Draws(changes, np.stack([loss, again], axis=-1))


def shown(error: float, precision: float) -> Step[float]:
    done = min(NOISE_SHARE * precision / (error or precision), 1) ** 2
    return Step(error, f"a typical error of {error:.1%}", done)


@contextlib.contextmanager
def watch(located: Located, report: Report, **changes: Any) -> Iterator[Watch]:
    asked = located.request.precision
    with located.run(asked / 4, precision=min(asked / 2, 0.05), **changes) as run:
        yield Watch(run, report)


@chain_program(donate=True)
def _move_and_read(
    key: jax.Array,
    plan: Plan,
    sampler: Sampler,
    probes: tuple[Probe, ...],
    chain: Chain,
    stride: int,
) -> tuple[Chain, Info, list[jax.Array]]:
    posterior = plan.sampled

    def draw(state: Any, key: jax.Array) -> tuple[Any, Any]:
        batch_key, key = jax.random.split(key)
        rows = batches.random_rows(batch_key, posterior.data, plan.batch_size)
        weights = plan.weights(state.position)
        readings = [posterior.losses(state.position, rows).mean(), *(p(weights) for p in probes)]
        state, info, _ = advance(key, sampler, posterior, state, lambda _: None, 1, stride)
        return state, (jax.tree.map(jnp.squeeze, info), readings)

    keys = jax.random.split(key, max(WINDOW // stride, 1))
    state, (info, readings) = jax.lax.scan(draw, chain.state, keys)
    return chain._replace(state=state), info, readings
