"""One step of blackjax's sequential Monte Carlo: resample, then anneal along a bridge by HMC."""

import math
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.smc import base, ess, resampling

from jslt.core import bits
from jslt.core.bridges import Bridge
from jslt.core.trees import Scalar
from jslt.samplers.conditional import BlockUpdate
from jslt.samplers.full_batch import HMC

BLOCK = 128  # particles that move side by side on a CPU


class Particles(NamedTuple):
    position: jax.Array
    log_weight: jax.Array


class Moves(NamedTuple):
    """The first `used` entries are used. Entry 0 is where the particles are, and has length 0."""

    times: Any
    lengths: Any  # of the trajectories, in leapfrog steps
    used: int | jax.Array
    step_size: Scalar
    resample_below: Scalar  # the effective share of the particles
    block_update: BlockUpdate | None  # follows each trajectory
    heading: Any  # the direction of the recorded slope


class Record(NamedTuple):
    """Every array is (particles, moves)."""

    energy: Any  # Σ βᵢ ℓᵢ, less the baseline
    virial: Any  # −z·∇ log density, whose mean is the dimension if there are no walls
    slope: Any  # of the log density along the heading, whose mean is then zero
    acceptance: Any


def smc_start(key: jax.Array, draw: Any, size: int) -> tuple[Particles, jax.Array]:
    """Weighted draws with a mean weight of one, and the log of their mean weight before."""
    position, log_weight = jax.vmap(draw)(jax.random.split(key, size))
    gain = jax.nn.logsumexp(log_weight) - math.log(size)
    return Particles(position, _or_zero_weight(log_weight - gain)), gain


def smc_step(
    key: jax.Array, bridge: Bridge, moves: Moves, particles: Particles, lanes: int
) -> tuple[Particles, jax.Array, Record]:
    """The particles with a mean weight of one, the log of their mean weight before, and a record.

    Weights grow by the density's change at fixed coordinates, and each change is followed by a
    trajectory that keeps the new density. So the mean weight is unbiased however poor the moves.
    """
    key, count = bits.cheap_key(key), len(particles.log_weight)
    uneven = ess.ess(particles.log_weight) < moves.resample_below * count

    def resample(key: jax.Array, weights: jax.Array, count: int) -> jax.Array:
        return jnp.where(uneven, resampling.systematic(key, weights, count), jnp.arange(count))

    def update(keys: jax.Array, chosen: Particles, _: None) -> tuple[Particles, Record]:
        chosen = chosen._replace(log_weight=jnp.where(uneven, 0, chosen.log_weight))
        return base.map_kernel(lambda k, one: _anneal(k, bridge, moves, one), min(count, lanes))(
            keys, chosen
        )

    state = base.SMCState(particles, jax.nn.softmax(particles.log_weight), None)
    state, info = base.step(key, state, update, lambda moved: moved.log_weight, resample)
    position, log_weight = state.particles
    gain = info.log_likelihood_increment
    return Particles(position, _or_zero_weight(log_weight - gain)), gain, info.update_info


def _anneal(
    key: jax.Array, bridge: Bridge, moves: Moves, particle: Particles
) -> tuple[Particles, Record]:
    dtype, flow = particle.position.dtype, bridge.flow

    def updated(
        position: jax.Array, time: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        assert moves.block_update is not None
        position, density = moves.block_update(
            key, lambda w: bridge.at(w, time), position, flow.origin
        )
        return flow.locate(position, time).astype(float), density

    def move(index: jax.Array, carry: Any) -> Any:
        z, before, log_weight, record = carry
        time, (first, second) = moves.times[index], jax.random.split(jax.random.fold_in(key, index))

        def density(z: jax.Array) -> jax.Array:  # with x64 on, blackjax works in float64
            return bridge(z.astype(dtype), time).astype(float)

        state = blackjax.hmc.init(z, density)
        log_weight += jnp.where(index > 0, state.logdensity - before, 0)
        sampler = HMC(moves.step_size, moves.lengths[index], warmup=0)
        state, _, acceptance = sampler.move(first, state, density, {})
        z, before, gradient = state
        position = flow.place(z.astype(dtype), time)
        energy = bridge.log_prior(position, time) - before
        now = Record(energy, -z @ gradient, moves.heading @ gradient, acceptance)
        if moves.block_update is not None:
            z, before = jax.lax.cond(
                index > 0, updated, lambda *_: (z, before), position, time, second
            )
        return z, before, log_weight, jax.tree.map(lambda a, x: a.at[index].set(x), record, now)

    z = flow.locate(particle.position, moves.times[0]).astype(float)
    blank = Record(*jnp.zeros((len(Record._fields), len(moves.times))))
    start = z, jnp.zeros(()), particle.log_weight.astype(float), blank
    z, _, log_weight, record = jax.lax.fori_loop(0, moves.used, move, start)
    position = flow.place(z.astype(dtype), moves.times[moves.used - 1])
    return Particles(position, _or_zero_weight(log_weight).astype(dtype)), record


def _or_zero_weight(log_weight: jax.Array) -> jax.Array:
    """A particle that was ever at zero density has NaN or an infinity here."""
    return jnp.where(jnp.isfinite(log_weight), log_weight, -jnp.inf)
