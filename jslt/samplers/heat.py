"""Heat: how much a sampler's step size and gradient noise add to the mean energy nβL.

The formulas are exact on a quadratic, and are derived in docs/methods.md.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jslt.data import trees
from jslt.data.trees import PyTree
from jslt.samplers.full_batch import HMC, MALA, NUTS
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Sampler
from jslt.samplers.sgld import SGLD, RMSpropSGLD
from jslt.samplers.sgnht import SGNHT


class Heat(NamedTuple):
    total: jax.Array | float = 0.0
    from_noise: jax.Array | float = 0.0  # the part of the total that the prior takes a share of
    possible: jax.Array | float = 0.0  # a bound on any more, which can only widen the error bar


def is_accounted_for(sampler: Sampler) -> bool:
    """Whether `heat` covers all of the sampler's bias on a quadratic, if it has any."""
    return isinstance(sampler, MALA | HMC | NUTS | SGLD | KineticLangevin)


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
            return Heat(total, total)
        case SGLD(step_size=size):
            return Heat(
                size / 8 * trees.dot(gradient, trees.add(gradient, -1.0, pull)), size / 8 * noise
            )
        case RMSpropSGLD():
            scaled = jax.tree.map(jnp.multiply, sampler.step_sizes(state.mean_square), gradient)
            return Heat(trees.dot(scaled, trees.add(gradient, -1.0, pull)) / 8)
        case SGNHT(step_size=h):
            # The thermostat takes this heat out evenly, though the stiff directions gained it.
            return Heat(possible=h * noise / (4 * jnp.maximum(state.xi, sampler.friction)))
    return Heat()
