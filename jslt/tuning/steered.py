"""What the two self-tuning runs share: restarts, and updates of the preconditioner."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.chains.probes import energy_hessian
from jslt.data.trees import PyTree
from jslt.posteriors.builders import Posterior
from jslt.samplers.protocol import Sampler
from jslt.tuning.ensemble import Groups, chain_program, gather
from jslt.tuning.frames import WhitenedFrame
from jslt.tuning.runs import Run

# The preconditioner changes after these windows, and is frozen before any draw that is kept.
WHITEN_AFTER = (1, 2, 3, 4, 6, 8)
HESSIAN_SITES = 8
HESSIAN_REACH = 0.3


class SteeredRun(Run):
    windows = 0

    def positions(self) -> Groups:
        return [state.position for state in self.states]

    def restart(self, positions: Groups) -> None:
        self.states = self.ensemble.map(_restart, (self.sampler, self.frame.posterior), positions)

    def start(self) -> None:
        self.restart(self.ensemble.map(_copy, (self.frame.origin,)))

    def whiten(self) -> bool:
        """Update a dense preconditioner, if one is due and its cost is small in the budget."""
        frame, target = self.frame, self.target
        if not isinstance(frame, WhitenedFrame) or frame.settled or self.windows not in WHITEN_AFTER:
            return False
        sites = min(self.ensemble.chains, HESSIAN_SITES)
        # A Hessian from fewer rows than a few for each weight would have false flat directions.
        count = min(math.ceil(8 * target.dimension / sites / target.batch_size), target.per_pass)
        cost = 2 * target.dimension * sites * count
        if cost > self.max_steps * self.ensemble.chains / 16:
            return False
        target.gradients += cost
        positions = gather(self.positions())
        hessians = _hessians(
            self.ensemble.key, self.windows, frame.posterior, positions[:sites], count, target.batch_size
        )
        positions = frame.whiten(np.mean(np.asarray(hessians), axis=0), positions)
        self.restart([jax.device_put(p) for p in np.split(positions, len(self.states))])
        return True


@chain_program()
def _copy(key: jax.Array, position: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, position)


@chain_program(donate=True)
def _restart(key: jax.Array, sampler: Sampler, posterior: Posterior, position: PyTree) -> Any:
    return sampler.init(key, position, posterior)


@partial(jax.jit, static_argnames="batch_size")
def _hessians(
    key: jax.Array, tick: int, posterior: Posterior, positions: jax.Array, count: int, batch_size: int
) -> jax.Array:
    keys = jax.random.split(jax.random.fold_in(key, 2**31 - 1 - tick), len(positions))
    return jax.lax.map(
        lambda site: energy_hessian(site[0], posterior, site[1], HESSIAN_REACH, batch_size, count),
        (keys, positions),
    )
