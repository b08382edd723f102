"""Occasional measurements at a chain's position, from first derivatives alone.

Curvature comes from differences of gradients a thermal distance apart. Unlike the Hessian, those
see the kinks of a ReLU and the walls around a singular point.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jslt.core import batches, bits, trees
from jslt.core.builders import Posterior
from jslt.core.gradients import accumulate, potential_gradient
from jslt.core.trees import PyTree, Scalar
from jslt.samplers.heat import heat
from jslt.samplers.kinetic import AnchoredState
from jslt.samplers.protocol import Sampler

WINDOW = 32  # draws between two updates of the adaptation
STATISTICS_GRADIENTS = 3


class Statistics(NamedTuple):
    curvature: jax.Array  # the top eigenvalue of ∇²U
    noise: jax.Array  # E‖∇U − ∇U on one batch‖²
    virial: jax.Array  # (w − ŵ)·∇U, whose mean at equilibrium is the dimension
    spread: jax.Array  # ‖w − ŵ‖²
    heat: jax.Array
    noise_heat: jax.Array
    possible_heat: jax.Array
    excess_temperature: jax.Array


class Window(NamedTuple):
    """What one chain reports of a window. Adaptation sees all chains', stacked."""

    energy: jax.Array  # at each draw
    energy_noise: jax.Array  # likewise
    virial: jax.Array  # likewise, or only at the end
    statistics: Statistics
    distance: jax.Array  # ‖w − ŵ‖ of the weights, whatever the chain's coordinates
    squares: jax.Array | None  # of each coordinate, for HMC
    acceptance: jax.Array
    gradients: jax.Array
    undone: jax.Array  # it blew up, and the chain is back where it began
    diverged: jax.Array


def most_energy(dimension: int, lowest: Any) -> Any:
    """A thermal energy is below the dimension; noise swings it as far up as it was seen down."""
    return 10.0 * (dimension + 10) + 10 * (abs(lowest) - lowest)


def read_statistics(
    key: jax.Array,
    sampler: Sampler,
    posterior: Posterior,
    state: Any,
    mode: PyTree,
    eigenvector: PyTree,
    reach: Scalar,
    batch_size: int,
) -> tuple[Statistics, PyTree]:
    """Also improve the top `eigenvector` by a power iteration over the distance `reach`."""
    position = state.position
    if isinstance(state, AnchoredState):
        posterior = dataclasses.replace(posterior, anchor=state.anchor)
    step = reach / jnp.sqrt(trees.dot(eigenvector, eigenvector))

    # One loop over the three gradients compiles the loss once, and holds one at a time:
    # nudged on the first batch, in place on the first batch, in place on the second.
    def take_gradient(carry: tuple[PyTree, PyTree], turn: jax.Array) -> tuple[Any, Any]:
        direction, previous = carry
        at = trees.add(position, jnp.where(turn == 0, step, 0), direction)
        rows = batches.random_rows(key, posterior.data, batch_size, turn // 2)
        gradient = potential_gradient(posterior, at, rows)
        change = trees.add(previous, -1.0, gradient)
        square = trees.dot(change, change)
        usable = (turn == 1) & (square > 0) & (square < jnp.inf)
        return (optax.tree.where(usable, change, direction), gradient), square

    start = eigenvector, optax.tree.zeros_like(position)
    (eigenvector, gradient), squares = jax.lax.scan(
        take_gradient, start, jnp.arange(STATISTICS_GRADIENTS)
    )
    curvature, noise = jnp.sqrt(squares[1]) / reach, squares[2] / 2
    if isinstance(state, AnchoredState):  # a step that moves the anchor has none
        noise *= state.countdown > 0

    offset = trees.add(position, -1.0, mode)
    prior_slope = jax.grad(posterior.prior.log_prob)
    pull = trees.add(prior_slope(mode), -1.0, prior_slope(position))
    per_pass = batches.batches_per_pass(posterior.data, batch_size)
    *heats, in_prior = map(jnp.asarray, heat(sampler, state, gradient, pull, noise, per_pass))
    virial = trees.dot(offset, gradient) - 2 * in_prior
    return Statistics(curvature, noise, virial, trees.dot(offset, offset), *heats), eigenvector


def roughness(losses: Callable[[PyTree], jax.Array], at: PyTree, epsilon: float) -> jax.Array:
    """What a half-precision grid does to a mean loss, from nudges that round every weight anew."""

    def nudged(turn: jax.Array) -> jax.Array:
        nudges = bits.signs(jax.random.key(turn // 2), at, epsilon / 3)
        side = jnp.where(turn < 8, 1 - 2 * (turn % 2), 0)
        return losses(jax.tree.map(lambda w, nudge: w * (1 + side * nudge), at, nudges))

    values = jax.lax.map(nudged, jnp.arange(9))
    # Opposite nudges cancel the slope.
    return jnp.linalg.norm((values[:8] - values[8]).reshape(4, -1).mean(axis=1)) / 2


def energy_curvature(
    key: jax.Array,
    posterior: Posterior,
    positions: jax.Array,
    nudges: jax.Array,
    batch_size: int,
    count: int | jax.Array,
    lanes: int | None = None,
) -> jax.Array:
    """∇²(nβL) at each flat position times its nudge, from two gradients on `count` batches.

    All are on the same rows, so that they differ by position alone. `lanes` go side by side.
    """

    def gradient(at: jax.Array) -> jax.Array:
        zero = jnp.zeros_like(at)
        return accumulate(posterior, at, zero, posterior.nbeta, key, batch_size, count)[1]

    ends = jnp.concatenate([positions + nudges, positions - nudges])
    ahead, behind = jnp.split(jax.lax.map(gradient, ends, batch_size=lanes), 2)
    return (ahead - behind) / 2
