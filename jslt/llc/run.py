"""The state of a run on the host, and the dispatches that move it on."""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import arrays
from jslt.core.coordinates import LowRank
from jslt.core.parameters import Weights
from jslt.core.streams import raise_any_fault
from jslt.core.trees import PyTree
from jslt.llc import windows
from jslt.llc.mode import Mode
from jslt.llc.windows import Plan, Readings, Tuning
from jslt.runtime.devices import on_cpu
from jslt.runtime.mapper import Groups, Mapper, chain_program, gather, unzip
from jslt.runtime.programs import program
from jslt.runtime.target import Target
from jslt.samplers.protocol import Sampler
from jslt.samplers.statistics import WINDOW
from jslt.stats.llc import LEAST_VALUE, Setup, Summary, summarize
from jslt.stats.traces import Record, Traces
from jslt.stats.verdict import Problem

RESERVE = 0.05  # of the steps, for the last check of the mode
MOST_DRAWS = 2**24  # over all chains, which bounds the traces' memory
LOOK_DRAWS = 2**18  # over all chains, between two looks
LOOK_STEPS = 2**15  # likewise, for each chain
LOOK_WORK = 2**34  # likewise, in rows × numbers a row, on a CPU


class Pretuned(NamedTuple):
    adaptation: Any
    axes: np.ndarray | None
    positions: Groups | None


class Run(NamedTuple):
    target: Target
    mapper: Mapper
    sampler: Sampler | None  # one that is set by hand
    max_steps: int
    setup: Setup
    tuning: Tuning
    record: Record
    origin: Weights  # where chains start and rows are paired: the mode, once it is found
    axes: np.ndarray | LowRank | None  # the preconditioner, in float64
    mode: Mode  # in the chains' coordinates, and a little off the origin if it was refined
    center_energy: float = 0.0
    refinable: bool = True
    grid_rounding: float = 0.0  # of the energy, from the floating-point grids
    inner_rounding: float = 0.0  # likewise, as float64 shows it
    chains: Groups | None = None
    traces: tuple[Traces, ...] = ()  # of each look
    summary: Summary | None = None  # at the last look
    gradients: int = 0  # over all chains, each of one batch
    next_look: int = 4  # the window at which the run may next end
    next_refit: int = 1
    cooled_at: tuple[int, ...] = ()
    resumable: bool = False
    problems: tuple[Problem, ...] = ()  # beside the summary's
    starts: Groups | None = None  # of the chains, if not at the origin
    asked: dict[str, Any] = {}  # noqa: RUF012 (the question, as the result states it)

    @property
    def plan(self) -> Plan:
        axes = jax.tree.map(lambda part: part.astype(self.tuning.reach.dtype), self.axes)
        target = self.target
        return Plan(
            target.posterior, self.origin, jax.device_put(axes), self.sampler, target.batch_size
        )

    @property
    def width(self) -> float:
        """The thermal width in the chains' coordinates."""
        return float(self.setup.thermal_width) if self.axes is None else 1.0

    @property
    def least_curvature(self) -> float:
        """The prior's, in the chains' coordinates."""
        axes, shortest = self.axes, 1.0
        if isinstance(axes, LowRank):
            shortest = axes.scales.min() * axes.stretch.min(initial=1)
        elif axes is not None:
            shortest = np.linalg.norm(axes, -2)
        return self.target.localization * float(shortest) ** 2

    @property
    def preconditioner(self) -> str:
        if isinstance(self.axes, LowRank):
            return "low rank" if len(self.axes.stretch) else "diagonal"
        return "none" if self.axes is None else "dense"

    @property
    def steps(self) -> float:
        return self.gradients / self.mapper.chains

    @property
    def steps_left(self) -> float:
        return (1 - RESERVE) * self.max_steps - self.steps

    @property
    def most_windows(self) -> int:
        return math.ceil(MOST_DRAWS / WINDOW / self.mapper.chains)

    @property
    def can_go_on(self) -> bool:
        return self.tuning.windows < self.most_windows and self.tuning.can_go_on(self.steps_left)

    @property
    def allowed(self) -> float:
        """The error that the precision allows."""
        return (
            self.setup.precision * max(abs(self.summary.value), LEAST_VALUE)
            if self.summary
            else math.nan
        )

    def spending(self, gradients: Any) -> "Run":
        return self._replace(gradients=self.gradients + int(gradients))

    def tuned(self, **fields: Any) -> "Run":
        return self._replace(tuning=self.tuning._replace(**fields).typed(self.tuning.reach.dtype))

    def tuned_to(self, with_chains: bool = False) -> "Pretuned | None":
        adaptation = self.tuning.adaptation
        if adaptation is None or isinstance(self.axes, LowRank):  # that suits one problem only
            return None
        return Pretuned(adaptation, self.axes, self.positions() if with_chains else None)

    def following(self, earlier: "Pretuned | None") -> "Run":
        """Start from what a run on a nearby problem found."""
        if earlier is None or self.tuning.adaptation is None:
            return self
        run = self._replace(axes=earlier.axes, starts=earlier.positions)
        adaptation = self.tuning.adaptation.following(earlier.adaptation, run.least_curvature)
        return run.tuned(adaptation=adaptation)

    def exact(self) -> "Run":
        """With no shortlist and no draws. The chains stay where they are."""
        empty = Record.empty(self.mapper.chains, self.tuning.reach.dtype)
        target = self.target.shortcuts.shortened(self.target, self.target.batch_size, exact=True)
        run = self._replace(target=target, record=empty)
        run = run._replace(traces=(), summary=None, inner_rounding=0.0, cooled_at=())
        return run._replace(next_look=4, next_refit=0).tuned(windows=0)

    def positions(self) -> Groups:
        return [chain.state.position for chain in self.chains or []]

    def position_of(self, chain: int) -> PyTree:
        groups = self.positions()
        group, member = divmod(chain, self.mapper.chains // len(groups))
        on_host: Any = (lambda leaf: leaf) if self.mapper.meshed else np.asarray
        return jax.tree.map(lambda leaf: on_host(leaf)[member], groups[group])

    def weights(self, position: PyTree) -> Weights:
        return position if self.axes is None else _weights(self.plan, position)

    def prepare(self) -> None:
        """Start to compile the programs of a window, side by side with whatever comes first."""
        if not (mapper := self.mapper).can_prepare:
            return
        plan, tuning, left = self.plan, self.tuning, np.int32(0)
        positions = mapper.prepare(_copy, (plan.origin,))
        chains = mapper.prepare(_start, (plan, tuning), positions)
        window = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((mapper.chains, *x.shape[1:]), x.dtype),
            mapper.prepare(_move, (plan, tuning, left), chains)[1],
        )
        _adapt.prepare(tuning, self.record, window, left)

    def started(self, positions: Groups | None = None) -> "Run":
        """With new chains, by default at the origin."""
        plan, tick = self.plan, self.tuning.tick
        positions = positions or self.mapper.map(_copy, (plan.origin,), tick=tick)
        chains = self.mapper.map(_start, (plan, self.tuning), positions, tick=tick)
        run = self._replace(chains=chains).tuned(tick=tick + 1)
        if not hasattr(chains[0].state, "warmup_gradients"):
            return run
        spent = gather([chain.state.warmup_gradients for chain in chains]).sum(dtype=int)
        return run.spending(spent * plan.cost(plan.kernel(self.tuning.adaptation)))

    def advanced(self, until: int) -> "Run":
        """One look: move on towards that many windows, for some seconds at most, and sum up."""
        mapper, target, left = self.mapper, self.target, int(min(self.steps_left, 2**31 - 1))
        work = mapper.chains * target.batch_size * target.row_work / (1 if on_cpu() else 2**8)
        steps = int(min(LOOK_WORK / work, LOOK_STEPS))
        limits = _Limits(*np.int32([min(until, self.most_windows), left, max(left - steps, 0)]))
        setup = dataclasses.replace(
            self.setup,
            descent=self.center_energy - self.mode.energy,
            mode_energy=self.mode.energy,
            mode_error=self.mode.error,
            rounding=self.grid_rounding + self.inner_rounding,
        )
        capacity = int(np.clip(LOOK_DRAWS // (WINDOW * mapper.chains), 1, 256))
        if mapper.fuses:
            shared = mapper.key, self.plan, setup
            *shared, record = mapper.copied(
                mapper.mesh, _fused, (*shared, jax.device_put(self.record))
            )
            layout = mapper.mesh, mapper.group_size == 1
            group, record, seen = _fused(
                *shared, self.tuning, limits, *self.chains, record, layout, capacity
            )  # type: ignore[misc]
            chains, (tuning, readings, summary) = [group], jax.device_get(seen)
        else:
            chains, record, tuning, readings = self._in_groups(limits, capacity)
            summary = summarize(*jax.device_get((record, setup)))
        raise_any_fault(target.posterior.data)
        run = self._replace(chains=chains, record=record, tuning=tuning)
        if readings is not None:
            run = run.spending(readings.gradients.sum(dtype=int))
        if tuning.windows > self.tuning.windows:
            kept = (np.hstack(series[readings.kept]) for series in readings.traces)
            run = run._replace(traces=(*self.traces, Traces(*kept)))
        return run._replace(summary=jax.tree.map(_item, summary) if run.traces else None)

    def _in_groups(self, limits: "_Limits", capacity: int) -> Any:
        """The same loop as `_fused`, since threads cannot run inside a program."""
        plan, chains, record, tuning = self.plan, self.chains or [], self.record, self.tuning
        left, seen = limits.steps_left, list[Readings]()
        while len(seen) < capacity and limits.allow(tuning, left):
            chains, parts = unzip(
                self.mapper.map(_move, (plan, tuning, left), chains, tick=tuning.tick)
            )
            tuning, record, readings = _adapt(tuning, record, gather(parts), left)
            tuning, readings = jax.tree.map(np.asarray, (tuning, readings))
            seen.append(readings)
            left = left - readings.steps
        return chains, record, tuning, arrays.stack(seen) if seen else None


class _Limits(NamedTuple):
    windows: Any
    steps_left: Any
    pause: Any  # when this many steps are left

    def allow(self, tuning: Tuning, left: Any) -> Any:
        return (tuning.windows < self.windows) & (left >= self.pause) & tuning.can_go_on(left)


_start = chain_program(donate=True)(windows.start)
_move = chain_program(donate=True)(windows.move)
_adapt = program(brief=True, donate_argnames="record")(windows.adapt)
_item = operator.methodcaller("item")
_weights = program()(Plan.weights)


@chain_program()
def _copy(key: jax.Array, position: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, position)


def step(
    key: jax.Array,
    plan: Plan,
    chains: windows.Chain,
    tuning: Tuning,
    record: Record,
    steps_left: Any,
    layout: tuple[Any, bool] = (None, False),
) -> tuple[windows.Chain, Tuning, Record, Readings]:
    """Both halves of a window, for a trace."""
    ids = jnp.arange(record.energies.shape[0], dtype="uint32")
    chains, window = _move(
        key, tuning.tick, ids, (plan, tuning, steps_left), (chains,), (), layout, ()
    )
    if layout[0] is not None:
        window = jax.lax.with_sharding_constraint(window, jax.NamedSharding(layout[0], jax.P()))
    return chains, *windows.adapt(tuning, record, window, steps_left)


@program(static_argnames=("layout", "capacity"), donate_argnames="chains")
def _fused(
    key: jax.Array,
    plan: Plan,
    setup: Setup,
    tuning: Tuning,
    limits: _Limits,
    chains: windows.Chain,
    record: Record,
    layout: tuple[Any, bool],
    capacity: int,
) -> Any:
    def one_window(carry: Any) -> Any:
        count, left, seen, chains, tuning, record = carry
        *state, readings = step(key, plan, chains, tuning, record, left, layout)
        seen = jax.tree.map(lambda rows, row: rows.at[count].set(row), seen, readings)
        return count + 1, left - readings.steps, seen, *state

    shapes = jax.eval_shape(
        lambda: step(key, plan, chains, tuning, record, limits.steps_left, layout)
    )
    blank = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes[-1])
    *_, seen, chains, tuning, record = jax.lax.while_loop(
        lambda carry: (carry[0] < capacity) & limits.allow(carry[4], carry[1]),
        one_window,
        (0, limits.steps_left, blank, chains, tuning, record),
    )
    return chains, record, (tuning, seen, summarize(record, setup))
