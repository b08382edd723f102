"""What the particles can read at a target."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jslt.core import batches
from jslt.core.builders import Posterior
from jslt.core.trees import PyTree
from jslt.evidence.annealing.multistart import STARTS
from jslt.evidence.annealing.population import Population
from jslt.evidence.annealing.stages import BuiltStage, Tempered, along
from jslt.runtime.mapper import chain_program, gather
from jslt.samplers.smc import BLOCK, Particles
from jslt.stats import energies, predictive, replicates
from jslt.stats.averages import Measurement

DESCENT = 600  # gradients, in the search for the least loss
DRAW_MOVES = 8  # between two sets of draws from the same particles
MOST_RECORDS = 2**22  # particles × moves, that a stay may grow to
LEVEL = 0.05  # a slope, in nats for each width of the posterior


class Sample(NamedTuple):
    """A population for each region of the weights, at one target. Usually there is one region."""

    populations: list[Population]
    stages: list[BuiltStage]
    effort: float
    spare: float = 0.0  # gradients that a stay may grow to

    @property
    def target(self) -> Tempered:
        return self.stages[0].stage.target

    @property
    def log_evidence(self) -> np.ndarray:
        return special.logsumexp(
            [population.log_evidence for population in self.populations], axis=0
        )

    @property
    def free_energy(self) -> Measurement:
        return replicates.free_energy(self.log_evidence)

    @property
    def weights(self) -> np.ndarray:
        """(replicates, the particles of all regions)."""
        return np.hstack([share[:, None] * s.weights for share, s in self._regions()])

    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        positions = np.hstack([population.positions for population in self.populations])
        return replicates.pool(positions, self.weights, self.log_evidence)

    def energies(self, moves: float, wanted: float = math.inf) -> energies.Energies:
        """Stay at the target, and average βnL over the moves.

        The stay goes on towards an error of `wanted` for as long as that pays. It does not where
        the error comes from the shares of separate basins, which only annealing changes.
        """
        budget, walled = self.populations[0].budget, any(x.stage.walled for x in self.stages)
        began, moments, grown, first, more = budget.gradients, None, 1.0, None, moves
        while True:
            moments = energies.gather(self._stay(more), self.weights, self.log_evidence, moments)
            found = energies.measure(moments, self.log_evidence, not walled)
            first, error = first or found.mean.stderr, found.mean.stderr
            affordable = self.spare / (budget.gradients - began)
            room = MOST_RECORDS / (grown * moves * self.weights.size)
            # In small steps, the stay would end whenever its error came out small.
            growth = min(max(2 * (error / wanted) ** 2, 4), 16, affordable, room)
            if not (wanted < error <= first * grown**-0.25 and growth >= 2):
                return found
            more, grown = (growth - 1) * grown * moves, grown * growth

    def losses(self, posterior: Posterior, rows: int, beta: float) -> dict[str, Any]:
        """The predictive losses of the first rows of `posterior.data`, a batch at a time."""
        most = None if posterior.dependent else self.populations[0].model.batch_size
        size = batches.rows_per_batch(posterior.data, most)
        shared = posterior, np.int32(rows)
        regions = [
            (share, gather(s.mapper.map(_moments, shared, s.groups, batch_size=size))[..., :rows])
            for share, s in self._regions()
        ]
        return predictive.losses(regions, replicates.shares(self.log_evidence), beta)

    def draws(self, count: int) -> tuple[PyTree, np.ndarray]:
        """Of equal weight: the parameters, and each row's log likelihood."""
        model, rng, chosen = self.populations[0].model, np.random.default_rng(0), []
        rounds = math.ceil(4 * count / self.weights.size)
        for _ in range(rounds):
            for population, built in zip(self.populations, self.stages, strict=True):
                list(population.rejuvenate(built, DRAW_MOVES, resample=True))
            positions, weights = self.pooled()
            places = (rng.random() + np.arange(size := math.ceil(count / rounds))) / size
            chosen.append(positions[np.searchsorted(weights.cumsum() / weights.sum(), places)])
        positions = rng.permutation(np.vstack(chosen))[:count].astype(model.dtype)
        losses = np.array([model.losses(position)[: self.target.rows] for position in positions])
        return jax.device_get(jax.jit(jax.vmap(model.described))(positions)), -losses

    def least_loss(self) -> float:
        """The least nL that descents from the particles find, inside the prior's support.

        Ends with no slope come first, since a mixture's likelihood has spikes of any height.
        """
        ends = []
        for population, built in zip(self.populations, self.stages, strict=True):
            positions, weights = population.pooled()
            starts = np.random.default_rng(0).choice(positions, 2 * STARTS, p=weights)
            bridge = along(built.bridge, built.stage.at_rest().flow)
            for end, potential, slope, _ in zip(
                *population.descend(bridge, starts, DESCENT, 0.0), strict=True
            ):
                loss = population.model.losses(end)[: self.target.rows].sum(dtype=float)
                ends.append((potential == np.inf, slope > LEVEL, float(loss)))
        return min(ends)[-1]

    def _stay(self, moves: float) -> Iterator[np.ndarray]:
        def stay(population: Population, built: BuiltStage) -> Iterator[np.ndarray]:
            for energy, virial, slope, _ in population.rejuvenate(built, 2 * math.ceil(moves / 2)):
                series = [energy + built.offsets[1], virial - population.model.dimension, slope]
                yield np.stack(series)[..., 1:]

        stays = zip(*map(stay, self.populations, self.stages), strict=True)
        return (np.concatenate(regions, axis=2) for regions in stays)

    def _regions(self) -> Iterator[tuple[np.ndarray, Population]]:
        """Each population, and its share of each replicate's evidence."""
        total = self.log_evidence
        for population in self.populations:
            yield (
                np.exp(population.log_evidence - np.where(np.isfinite(total), total, 0)),
                population,
            )


@chain_program()
def _moments(
    key: jax.Array, posterior: Posterior, rows: jax.Array, particles: Particles, batch_size: int
) -> jax.Array:
    log_weight = jax.nn.log_softmax(particles.log_weight)[:, None]

    def add_batch(index: jax.Array, table: jax.Array) -> Any:
        batch = batches.ordered_rows(batch_size, index)
        losses = jax.lax.map(
            lambda position: posterior.losses(position, batch),
            particles.position,
            batch_size=min(len(log_weight), BLOCK),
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
