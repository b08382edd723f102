"""One step of SMC through shrinking sublevel sets, with blackjax's slice sampler.

A slice finds its own length in a few halvings, so it serves the thin arms of a singularity and
its wide centre alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from blackjax.mcmc import slice as slices
from blackjax.smc import resampling

WIDTH = 3.0  # of the first bracket, in distances between two particles


class Point(NamedTuple):
    position: jax.Array
    logdensity: jax.Array  # of the prior
    height: jax.Array


def sink(
    key: jax.Array,
    point_at: Callable[[jax.Array], Point],
    points: Point,
    level: jax.Array,
    guides: jax.Array,
    moves: jax.Array,
    lanes: int,
) -> tuple[Point, jax.Array]:
    """Copy the points below `level` over the others, and move them all under the prior there.

    A move follows the difference of two `guides`, or one coordinate of it. Also returns the
    evaluations that a point took on average.
    """
    kernel = slices.build_kernel(slices.stepping_out, max_expansions=1)

    def line(key: jax.Array, position: jax.Array, _: None) -> Any:
        *pair, axis = jax.random.bits(key, (3,), jnp.uint32)
        first, second = (guides[index % len(guides)] for index in pair)
        axes = jnp.arange(len(position))
        direction = jnp.where((axis & 1 == 0) | (axes == axis // 2 % len(axes)), first - second, 0)

        def along(t: jax.Array) -> tuple[Point, jax.Array]:
            point = point_at(position + t.astype(position.dtype) * direction)
            return point, point.height < level

        return along

    def move(arguments: tuple[jax.Array, Point]) -> tuple[Point, jax.Array]:
        key, point = arguments

        def step(index: jax.Array, carry: Any) -> Any:
            point, info = kernel(jax.random.fold_in(key, index), carry[0], None, line, WIDTH)
            return point, carry[1] + info.num_shrink

        return jax.lax.fori_loop(0, moves, step, (point, 0))

    below, count = points.height < level, len(points.height)
    keys = jax.random.split(key, count + 1)
    # Those below come first, so that rounding in the weights' sum cannot choose another.
    order = jnp.argsort(~below)
    chosen = resampling.systematic(keys[0], below[order] / below.sum(), count)
    chosen = order[jnp.minimum(chosen, below.sum() - 1)]
    copies = jax.tree.map(lambda leaf: leaf[chosen], points)
    moved, evaluations = jax.lax.map(move, (keys[1:], copies), batch_size=lanes)
    return moved, evaluations.mean()
