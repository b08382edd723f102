"""What a swarm can read at a station."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.annealing.stages import Crossing
from jslt.annealing.swarm import Swarm
from jslt.data import batches
from jslt.estimators import energies, predictive, replicates
from jslt.estimators.averages import Measurement
from jslt.posteriors.builders import Posterior
from jslt.samplers.smc import BLOCK, Particles
from jslt.tuning.ensemble import chain_program, gather


def read_energies(swarm: Swarm, crossing: Crossing, moves: int) -> energies.Energies:
    """Stay at the station, and average βnL over the moves."""
    offset, dimension = crossing.offsets[1], swarm.model.dimension
    windows = (
        (record.energy[..., 1:] + offset, record.virial[..., 1:] - dimension)
        for record in swarm.dwell(crossing, 2 * math.ceil(moves / 2))
    )
    return energies.measure(windows, swarm.weights, swarm.log_evidence, not crossing.stage.walled)


def read_losses(
    swarm: Swarm, posterior: Posterior, rows: int, beta: float
) -> dict[str, Measurement]:
    """The predictive losses of the first rows of `posterior.data`, a batch at a time."""
    batch_size = batches.rows_per_batch(posterior.data, swarm.model.batch_size)
    moments = swarm.ensemble.map(
        _moments, (posterior, np.int32(rows)), swarm.groups, batch_size=batch_size
    )
    shares = replicates.shares(swarm.log_evidence)
    return predictive.losses(gather(moments)[..., :rows], shares, beta)


@chain_program()
def _moments(
    key: jax.Array, posterior: Posterior, rows: jax.Array, particles: Particles, batch_size: int
) -> jax.Array:
    log_weight = jax.nn.log_softmax(particles.log_weight)[:, None]

    def add_batch(index: jax.Array, table: jax.Array) -> Any:
        batch = batches.ordered_rows(batch_size, index)
        losses = jax.lax.map(
            lambda position: posterior.losses(position, batch), particles.position, batch_size=BLOCK
        )
        losses = jnp.where(log_weight > -jnp.inf, losses, 0)
        mean = (jnp.exp(log_weight) * losses).sum(axis=0)
        variance = (jnp.exp(log_weight) * (losses - mean) ** 2).sum(axis=0)
        moments = jnp.stack([jax.nn.logsumexp(log_weight - losses, axis=0), mean, variance])
        return table.at[index].set(moments.astype(table.dtype))

    shape = batches.batches_per_pass(posterior.data, batch_size), 3, batch_size
    table = jnp.zeros(shape, log_weight.dtype)
    table = jax.lax.fori_loop(0, -(-rows // batch_size), add_batch, table)
    return table.swapaxes(0, 1).reshape(3, -1)
