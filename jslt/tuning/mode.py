"""Find the local posterior's mode by full-batch L-BFGS.

optax keeps the curvature pairs. The line search is here, on the host, because it must go by
slopes where float32 can no longer tell two values apart, and must compile the loss only once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jslt.data import batches, trees
from jslt.data.trees import PyTree
from jslt.posteriors.builders import Posterior
from jslt.posteriors.gradients import accumulate, with_prior

PATIENCE = 8  # iterations in which nothing may change before the search is believed


class Mode(NamedTuple):
    position: PyTree
    energy: float  # nβL, less the posterior's baseline
    potential: float  # energy − log prior
    error: float  # how far `energy` may still be from its value at the true mode
    passes: int


class BadGradientError(ArithmeticError):
    """The gradient at the starting point is not finite."""


class _Point(NamedTuple):
    position: PyTree
    gradient: PyTree
    energy: float
    potential: float
    slope: float  # along the direction that led here
    steepness: float  # ‖gradient‖²


def find_mode(
    posterior: Posterior,
    start: PyTree,
    *,
    batch_size: int,
    width: float,
    least_curvature: float,
    tolerance: float,
    max_passes: int,
    memory: int,
    on_pass: Callable[[], None],
) -> Mode:
    """Descend from `start` until the energy is settled to `tolerance` nats.

    The first step is as long as `width` allows. `least_curvature` is the prior's, which turns a
    small gradient into a bound on what is left to gain.
    """
    passes = 0

    def visit(position: PyTree, direction: PyTree, length: float) -> _Point:
        nonlocal passes
        passes += 1
        on_pass()
        position, gradient, numbers = _visit(posterior, position, direction, length, batch_size)
        return _Point(position, gradient, *np.asarray(numbers).tolist())

    def bound(point: _Point) -> float:
        """The prior can trade potential for energy, at first order in the distance left."""
        gap = point.steepness / (2 * least_curvature)
        return gap + 2 * math.sqrt(gap * abs(point.potential - point.energy))

    point = visit(start, start, 0.0)
    if not math.isfinite(point.steepness):
        raise BadGradientError
    pairs = _no_pairs(start, memory)
    history = [(point.energy, point.potential)]
    error, fresh = bound(point), True
    while True:
        direction, pairs, slope = _direction(point.gradient, pairs, point.position, memory)
        if error <= tolerance or passes >= max_passes:  # here, so that every call compiles alike
            break
        found = None
        if float(slope) < 0:
            # A first direction has a length of at most one.
            length = width * min(1, width * point.steepness**0.5) / min(1, point.steepness**0.5) if fresh else 1.0
            trials = min(20, max_passes - passes)
            found = _line_search(partial(visit, point.position, direction), point, float(slope), length, trials)
        del direction
        if found is None:
            if fresh:  # not even the gradient leads down: a kink, or the limit of precision
                error = _recent_change(history[-2:]) if passes < max_passes else error
                break
            pairs, fresh = _no_pairs(start, memory), True
            continue
        point, fresh = found, False
        history.append((point.energy, point.potential))
        error = bound(point)
        if len(history) > PATIENCE:
            error = min(error, _recent_change(history[-max(PATIENCE, len(history) // 3) :]))
    return Mode(point.position, point.energy, point.potential, error, passes)


def _recent_change(history: list[tuple[float, float]]) -> float:
    return float(np.ptp(history, axis=0).max())


def _line_search(
    visit: Callable[[float], _Point], start: _Point, slope: float, length: float, trials: int
) -> _Point | None:
    """A point that is no higher, with a flatter slope; or else the lowest one seen, if lower."""
    rounding = 1e-6 * (1 + abs(start.energy) + abs(start.potential))
    short, long, lowest = 0.0, math.inf, start.potential - rounding
    for trial in range(trials):
        point = visit(length)
        no_higher = math.isfinite(point.steepness) and point.potential <= start.potential + rounding
        if no_higher and point.slope >= 0.9 * slope:
            if point.potential < start.potential - rounding or point.slope <= -0.9 * slope:
                return point
            no_higher = False
        if no_higher and trial >= trials // 2 and point.potential < lowest:
            return point
        short, long = (length, long) if no_higher else (short, length)
        # Where the slope would vanish, were it linear.
        secant = length * slope / (slope - point.slope) if point.slope > slope else math.inf
        if long == math.inf:
            length = min(secant, 10 * length)
        else:
            length = float(np.clip(np.nan_to_num(secant, posinf=0), short + 0.1 * (long - short), (short + long) / 2))
        del point
    return None


@partial(jax.jit, static_argnames="batch_size")
def _visit(
    posterior: Posterior, position: PyTree, direction: PyTree, length: float, batch_size: int
) -> tuple[PyTree, PyTree, jax.Array]:
    position = trees.add(position, -length, direction)
    whole_pass = batches.batches_per_pass(posterior.data, batch_size)
    unused_key, zero = jax.random.key(0), optax.tree.zeros_like(position)
    reading, gradient = accumulate(posterior, position, zero, 1.0, unused_key, batch_size, whole_pass)
    gradient = with_prior(posterior, position, gradient)
    energy = posterior.nbeta * reading.loss
    potential = energy - posterior.prior.log_prob(position)
    slope, steepness = -trees.dot(gradient, direction), trees.dot(gradient, gradient)
    return position, gradient, jnp.stack([energy, potential, slope, steepness])


@partial(jax.jit, static_argnames="memory")
def _no_pairs(position: PyTree, memory: int) -> Any:
    return optax.scale_by_lbfgs(memory).init(position)


@partial(jax.jit, static_argnames="memory", donate_argnames="pairs")
def _direction(gradient: PyTree, pairs: Any, position: PyTree, memory: int) -> tuple[PyTree, Any, jax.Array]:
    direction, new = optax.scale_by_lbfgs(memory).update(gradient, pairs, position)
    new = jax.tree.map(lambda leaf, old: leaf.astype(old.dtype), new, pairs)
    return optax.tree.cast_like(direction, position), new, -trees.dot(gradient, direction)
