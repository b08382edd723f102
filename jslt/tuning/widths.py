"""Length scales of a loss, from how it rises under random nudges of every weight.

The nudges are the same on every call, so the default localization does not depend on the key.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jslt.data import batches, bits, trees
from jslt.data.parameters import Weights
from jslt.posteriors.builders import Posterior
from jslt.tuning.target import Target

OCTAVES = 60  # the search covers widths within a factor 2^60 of the weights' own size


def thermal_width(target: Target) -> float:
    """The nudge that adds half a nat a weight to U: a safe first scale for any sampler."""
    unit, rise = _ladder(target)
    half = target.dimension / 2

    def too_wide(rung: int) -> bool:
        return not rise(rung) + half * target.localization * (unit * 2.0**rung) ** 2 <= half

    return unit * 2.0 ** _last_before(too_wide, -4)


def prior_energy(target: Target) -> float:
    """The mean rise of nβL under the localization alone."""
    unit, rise = _ladder(target)
    energy = rise(math.log2(target.localization**-0.5 / unit))
    return math.inf if math.isnan(energy) else energy


def default_localization(target: Target) -> float:
    """1 / width², by the rule in docs/llc.md.

    The width is the weights' own size, which keeps chains in their basin. It grows where the
    loss keeps one power law further out than that, and never grows beyond the point at which
    localization has become negligible.
    """
    unit, rise = _ladder(target)
    half = target.dimension / 2
    baseline = np.asarray(target.posterior.baseline)
    resolution = 100 * np.finfo(baseline.dtype).eps * target.nbeta * np.abs(baseline).mean()

    def reaching(level: float, start: int) -> int:
        return _last_before(lambda rung: not rise(rung) < level, start) + 1

    def power(rung: int) -> float:
        low, high = rise(rung), rise(rung + 1)
        return math.log2(high / low) if 0 < low < math.inf and 0 < high < math.inf else math.nan

    if not any(rise(rung) for rung in (0, 8)):  # the loss ignores these weights
        return float(f"{unit**-2:.2g}")
    first = min(reaching(half, -6), -6) if _weight_size(target) else reaching(half, 0) - 1
    if rise(first) < resolution:
        first = reaching(resolution, first)
    bend = first + 1
    while abs(power(bend) - power(first)) < 0.25 and rise(bend) < 1e6 * half and bend < OCTAVES:
        bend += 1

    if all(abs(power(rung) - 2) < 0.02 for rung in range(first + 1, bend + 1)):
        chosen = reaching(1e6 * half, bend)  # a quadratic has no basin to leave
    else:
        chosen = max(bend, 0) if _weight_size(target) else bend
        if rise(chosen) >= half:  # the data outweighs the localization, so let it decide
            chosen = max(chosen, bend + 4)
        if not rise(chosen) < 1e4 * half:
            chosen = reaching(1e4 * half, chosen)
    return float(f"{(unit * 2.0**chosen) ** -2:.2g}")


def _weight_size(target: Target) -> float:
    norm = math.hypot(*(np.linalg.norm(np.asarray(w)) for w in target.center.values()))
    return norm / math.sqrt(target.dimension)


def _ladder(target: Target) -> tuple[float, Callable[[float], float]]:
    """A unit of width, and the rise of nβL at unit · 2^rung."""
    unit = _weight_size(target) or 1.0
    directions = int(np.clip(2**15 // target.dimension, 2, 64))

    @functools.cache
    def rise(rung: float) -> float:
        width = unit * 2.0**rung
        return float(_rise(target.posterior, target.center, width, target.batch_size, directions))

    return unit, rise


def _last_before(condition: Callable[[int], bool], rung: int) -> int:
    """Walk from `rung` to the last one below those where the condition holds."""
    while condition(rung) and rung > -OCTAVES:
        rung -= 1
    while not condition(rung + 1) and rung < OCTAVES:
        rung += 1
    return rung


@functools.partial(jax.jit, static_argnames=("batch_size", "directions"))
def _rise(
    posterior: Posterior, center: Weights, width: float, batch_size: int, directions: int
) -> jax.Array:
    """Nudges come in opposite pairs on the same rows, so that the slope at the centre cancels."""
    seeds = np.random.default_rng(0).integers(2**32, size=(directions, 2), dtype=np.uint32)
    keys = jax.random.wrap_key_data(jnp.repeat(seeds, 2, axis=0), impl="threefry2x32")

    def nudged_loss(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        key, side = inputs
        # Signs alone would all lie on the diagonals, where a valley may run.
        nudge = bits.near_normal(key, center)
        rows = batches.random_rows(key, posterior.data, batch_size)
        return posterior.losses(trees.add(center, side * width, nudge), rows).mean()

    return posterior.nbeta * jax.lax.map(nudged_loss, (keys, np.tile([1, -1], directions))).mean()
