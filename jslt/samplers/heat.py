"""Heat: how much a sampler's step size and gradient noise add to the mean energy nβL.

The formulas are exact on a quadratic, and are listed in docs/methods.md.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jslt.core import trees
from jslt.core.trees import PyTree
from jslt.samplers.full_batch import HMC, MALA, NUTS
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Sampler
from jslt.samplers.sgld import SGLD, RMSpropSGLD
from jslt.samplers.sgnht import SGNHT


class Heat(NamedTuple):
    total: jax.Array | float = 0.0
    from_noise: jax.Array | float = 0.0  # the part of the total that the prior takes a share of
    possible: jax.Array | float = 0.0  # a bound on any more, which can only widen the error bar
    excess_temperature: jax.Array | float = 0.0  # kinetic and relative, beyond the heat's
    in_prior: jax.Array | float = 0.0  # step-size bias that raises U but not the energy


def is_adjusted(sampler: Sampler) -> bool:
    """Whether a Metropolis test removes all bias."""
    return isinstance(sampler, MALA | HMC | NUTS)


def is_accounted_for(sampler: Sampler) -> bool:
    """Whether `heat` covers all of the sampler's bias on a quadratic, if it has any."""
    return is_adjusted(sampler) or isinstance(sampler, SGLD | KineticLangevin)


def heat(
    sampler: Sampler, state: Any, gradient: PyTree, pull: PyTree, noise: jax.Array, per_pass: int
) -> Heat:
    """One draw of the heat.

    `gradient` is ∇U on one batch, `pull` is γ(w − ŵ), `noise` is one batch's share of
    E‖gradient‖², and `per_pass` batches cover the data.
    """
    match sampler:
        case KineticLangevin(step_size=h, friction=friction, batches=batches):
            noise = jnp.where(batches < per_pass, noise / batches, 0)
            total = h**2 * noise / (8 * jnp.tanh(h * friction / 2))
            # The momentum is a thermometer, which also shows the heat from kinks and walls.
            dimension = trees.size(state.momentum)
            excess = trees.dot(state.momentum, state.momentum) - dimension
            measured = excess * (1 + jnp.exp(jnp.minimum(h * friction, 10))) ** 2 / 8
            fever = (measured - total) / (dimension / 2)
            if sampler.anchor_period is None:
                return Heat(total, total, excess_temperature=fever)
            # What an anchor leaves is also in flat directions, so any share may reach the energy.
            return Heat(total / 2, total / 2, total / 5, fever)
        case SGLD(step_size=size):
            return _overdamped(trees.scale(size, gradient), gradient, pull)._replace(
                from_noise=size / 8 * noise
            )
        case RMSpropSGLD():
            sizes = sampler.step_sizes(state.mean_square)
            return _overdamped(jax.tree.map(jnp.multiply, sizes, gradient), gradient, pull)
        case SGNHT(step_size=h):
            # The thermostat takes this heat out evenly, though the stiff directions gained it.
            return Heat(possible=h * noise / (4 * jnp.maximum(state.xi, sampler.friction)))
    return Heat()


def _overdamped(move: PyTree, gradient: PyTree, pull: PyTree) -> Heat:
    in_prior = trees.dot(move, pull) / 8
    return Heat(trees.dot(move, gradient) / 8 - in_prior, in_prior=in_prior)
