"""Annealing along a given schedule, inside a trace.

The schedule fixes the temperatures and the moves. The flows belong to one data set, so they are
fitted again at each stage, by a pilot whose replicates count for nothing else.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import arrays
from jslt.core.bridges import Bridge
from jslt.core.trees import pytree_dataclass, static
from jslt.evidence.annealing import checks, gaussians, multistart
from jslt.evidence.annealing.descents import descend
from jslt.evidence.annealing.gaussians import Probe
from jslt.evidence.annealing.model import REPLICATES, Model
from jslt.evidence.annealing.population import densities
from jslt.evidence.annealing.stages import Stage, along
from jslt.runtime.programs import program
from jslt.samplers.smc import Particles, smc_start, smc_step
from jslt.stats import energies, replicates

DRAWS, WEIGHING_DRAWS = 1024, 128  # of the search for other basins


@pytree_dataclass
class Schedule:
    """See `annealing_schedule`."""

    table: Stage  # each leaf has a row for each stage. Flows and positions are left out
    flowing: Any  # for each stage, whether it may use a flow
    slots: Any  # the stage at whose end each size is read
    scales: Any  # of each size's value, for each nat
    precision: Any
    log_normaliser: Any
    sizes: tuple[int, ...] = static()
    wbic: bool = static()
    particles: int = static()  # in each replicate
    most_moves: int = static()
    shape: tuple[int, int] = static()  # the rows that are needed, and the dimension
    dependent: bool = static()  # as for a `Posterior`

    @property
    def stages(self) -> int:
        return self.flowing.shape[-1]

    def __repr__(self) -> str:
        return (
            f"Schedule of {'WBIC' if self.wbic else 'Fₙ'} at n = {list(self.sizes)}: "
            f"{self.stages} stages, {REPLICATES} × {self.particles} particles"
        )


class Readings(NamedTuple):
    """At the end of a stage."""

    value: Any
    stderr: Any
    spread: Any  # of the replicates' log evidences
    rounding: Any
    position: Any  # a typical one


class AnnealingState(NamedTuple):
    """Its size is fixed. It holds no data."""

    particles: Particles  # the replicates, and then those of the pilot
    log_evidence: Any  # of each, less `offset`
    offset: Any
    frame: Any
    reference: Any
    stage: Any  # the next
    moved: Any
    readings: Readings  # for each stage
    missed: Any  # the largest share of the evidence that a basin with no particles holds


@program()
def start(key: jax.Array, model: Model, schedule: Schedule) -> AnnealingState:
    size, zero = schedule.particles, jnp.zeros((), model.dtype)
    copies = REPLICATES + -(-max(128, gaussians.points_to_fit(model.dimension)) // size)
    particles, gain = jax.vmap(lambda key: smc_start(key, model.draw, size))(
        jax.random.split(key, copies)
    )
    draws = particles.position[REPLICATES:].reshape(-1, model.dimension)
    frame = gaussians.enclose(draws, np.ones(len(draws), bool))
    unknown = jnp.full(schedule.stages, jnp.nan, model.dtype)
    readings = Readings(unknown, unknown, unknown, unknown, unknown[:, None] * frame.origin)
    count = jnp.zeros((), "int32")
    return AnnealingState(particles, gain, zero, frame, frame.origin, count, count, readings, zero)


@program()
def advance(key: jax.Array, model: Model, schedule: Schedule, state: Any, count: Any) -> Any:
    """By that many stages, or to the end."""

    def step(index: jax.Array, state: AnnealingState) -> AnnealingState:
        new = _stage(jax.random.fold_in(key, index), model, schedule, state, index)
        return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), new, state)

    last = jnp.minimum(state.stage + count, schedule.stages)
    moved = jax.lax.fori_loop(state.stage, last, step, state)
    due = (state.stage < last) & (last == schedule.stages)
    arguments = jax.random.fold_in(key, last), model, schedule, moved
    return moved._replace(missed=jax.lax.cond(due, _missed, lambda *_: moved.missed, *arguments))


def _stage(
    key: jax.Array, model: Model, schedule: Schedule, state: AnnealingState, index: jax.Array
) -> AnnealingState:
    stage = _placed(model, schedule, state, index)
    built, resting = stage.build(model), stage.span[0] == stage.span[1]
    probe, (positions, weights) = _probe(built.bridge), _pooled(state, slice(REPLICATES, None))
    found = gaussians.transport(probe, state.frame, positions, weights)
    flow = gaussians.scaled(found.flow, found.share)
    roughness = gaussians.roughness(probe, found, flow, positions)
    helps = schedule.flowing[index] & (roughness < gaussians.spread(found.gain, found.weights))
    flow = jax.tree.map(lambda x, y: jnp.where(helps, x, y).astype(model.dtype), flow, found.frame)

    times = jnp.arange(schedule.most_moves + 1) / stage.moves
    used, bridge = stage.moves.astype("int32") + 1, along(built.bridge, flow)
    moves = stage.window(times.clip(0, 1), used, state.moved, jnp.where(resting, 0, 0.5), model)
    particles, gain, record = jax.vmap(
        lambda key, own: smc_step(key, bridge, moves, own, model.particles)
    )(jax.random.split(key, len(state.log_evidence)), state.particles)
    state = state._replace(
        particles=particles,
        log_evidence=state.log_evidence + jnp.nan_to_num(gain, nan=-jnp.inf, neginf=-jnp.inf),
        offset=state.offset + built.offsets[1] - built.offsets[0],
        frame=gaussians.at_end(flow),
        reference=positions[
            jnp.where(found.weights > 0, found.density + found.gain, -jnp.inf).argmax()
        ],
        stage=index + 1,
        moved=state.moved + used - 1,
    )

    log_evidence, constant = state.log_evidence[:REPLICATES], state.offset
    if schedule.wbic:
        window = jnp.stack([record.energy, record.virial - model.dimension])[:, :REPLICATES, :, 1:]
        shares = replicates.weights(particles.log_weight[:REPLICATES])
        controls = ~stage.walled & (roughness < jnp.inf)
        moments = energies.gather([window], shares, log_evidence)
        value, stderr = energies.measure(moments, log_evidence, controls).mean
        constant = built.offsets[1]
    else:
        value, stderr = replicates.free_energy(log_evidence)
    epsilon = float(np.finfo(model.dtype).eps)
    rounding = checks.grid_rounding(built._replace(stage=replace(stage, flow=flow)), epsilon)
    rounding += epsilon * abs(constant)  # no float64 keeps the sums here
    spread, typical = replicates.spread(log_evidence), positions[weights.argmax()]
    now = Readings(value + constant, stderr, spread, rounding, typical)
    return state._replace(readings=arrays.put(state.readings, index, arrays.at(now, None)))


def _missed(key: jax.Array, model: Model, schedule: Schedule, state: AnnealingState) -> jax.Array:
    """The search of `MultiStart`, from fewer draws."""
    rest = _placed(model, schedule, state, schedule.stages - 1)
    _, bridge, offsets, _ = replace(rest, span=(rest.span[1],) * 2).build(model)
    probe, keys = _probe(bridge), jax.random.split(key)
    draws, alive = smc_start(keys[0], model.draw, DRAWS)[0].position, np.ones(DRAWS, bool)
    starts = multistart.leaders(
        probe, gaussians.enclose(draws, alive), draws, alive, multistart.STARTS
    )
    ends = descend(bridge, starts, multistart.DESCENT)
    found = _pooled(state, slice(REPLICATES))
    free = replicates.free_energy(state.log_evidence[:REPLICATES])
    constant = offsets[1] - state.offset + schedule.log_normaliser
    z = jax.random.normal(
        keys[1],
        (max(WEIGHING_DRAWS, gaussians.points_to_fit(model.dimension)), model.dimension),
        model.dtype,
    )

    def weigh_the_best(carry: Any) -> Any:
        count, potentials, most = carry
        best = potentials.argmin()
        basin = multistart.weigh(probe, ends.position[best], state.frame.axes, z, constant)
        potentials = (
            jnp.where(basin.holds(ends.position), jnp.inf, potentials).at[best].set(jnp.inf)
        )
        share = basin.missed(*found, free, schedule.precision).astype(model.dtype)
        return count + 1, potentials, jnp.fmax(most, share)

    def any_left(carry: Any) -> jax.Array:
        return (carry[0] < multistart.WEIGHED) & (carry[1].min() < jnp.inf)

    return jax.lax.while_loop(any_left, weigh_the_best, (0, ends.potential, state.missed))[2]


def _placed(model: Model, schedule: Schedule, state: AnnealingState, index: Any) -> Stage:
    stage = arrays.at(jax.tree.map(jnp.asarray, schedule.table), index)
    stage = jax.tree.map(lambda x: x.astype(model.dtype) if x.dtype.kind == "f" else x, stage)
    return replace(stage, flow=state.frame, reference=state.reference)


def _pooled(state: AnnealingState, which: slice) -> tuple[jax.Array, jax.Array]:
    (positions, log_weight), log_evidence = arrays.at((state.particles, state.log_evidence), which)
    return replicates.pool(positions, replicates.weights(log_weight), log_evidence)


def _probe(bridge: Bridge) -> Probe:
    def probe(flow: Any, time: Any, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = bridge.betas.dtype
        density, gradient = densities(
            along(bridge, flow), jnp.asarray(time, dtype), z.astype(dtype)
        )
        return density.astype(dtype), gradient

    return probe
