"""N_eff = d − tr (I + H/z)⁻¹ on much data, if H has no negative eigenvalue.

A sketch from a few of the rows preconditions the inverse. Probes over all rows then measure only
what the sketch gets wrong, in a few steps, so the choice of rows adds no bias.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.tree_util import Partial

from jslt.core import trees
from jslt.curvature import blocks
from jslt.curvature.blocks import Block
from jslt.curvature.products import BLOCK, Multiply, Products
from jslt.curvature.quadrature import Lanczos, Rule
from jslt.curvature.sketches import Sketch, sketches, thinned
from jslt.curvature.sums import FEW_PRODUCTS, MARGIN, NOISE, Sums
from jslt.runtime.driver import Report
from jslt.stats.results import Series

MOST_STEPS = 12  # of a probe. More would show that the sketch is a poor one
LEAST_Z = 256  # roundings of the largest eigenvalue


def resolvent_sums(
    products: Products,
    levels: np.ndarray,
    rng: np.random.Generator,
    precision: float,
    budget: float,
    report: Report,
) -> Sums | None:
    """None where it does not apply, or would cost more than `spectral_sums` does."""
    most = min(FEW_PRODUCTS, budget / 2)
    if products.dense_cost <= FEW_PRODUCTS or 4 * BLOCK * len(levels) > most:
        return None
    if (thin := thinned(products, rng)) is None:
        return None
    for sketch in _usable(products, thin, levels.min(), rng, most):
        report(f"a sketch of {len(sketch.ritz.values)} vectors", None)
        values, coefficients, _ = sketch.ritz
        vectors = blocks.combined(coefficients, sketch.space.state.rows)
        # Probes may cost twice what a larger sketch would, and all that is left after the last.
        share = 2 * thin.work / products.cost if sketch.space.room else most
        found = []
        for z in levels:
            limit = min(products.count + max(share, 8 * BLOCK), most)
            if not (sums := _at(products, values.clip(0), vectors, z, rng, precision, limit)):
                break
            found.append(sums)
        else:
            value, stderr, probes = map(np.array, zip(*found, strict=True))
            spent = products.gradient_evaluations + thin.gradient_evaluations
            rule = Rule(values, np.ones(len(values)))
            return Sums(Series(value, stderr), rule, (), int(probes.max()), spent)
    products.count += math.ceil(thin.gradient_evaluations / products.curvature.rows)
    products.work += thin.work
    return None


def _usable(
    products: Products, thin: Products, z: float, rng: np.random.Generator, most: float
) -> Iterator[Sketch]:
    """Those that reach well below z, and show that no eigenvalue is negative."""
    epsilon = float(np.finfo(products.dtype).eps)
    for sketch in sketches(thin, thin.multiply, rng):
        values, _, residuals = sketch.ritz
        noise, spent = NOISE * epsilon * values[0], products.count + thin.work / products.cost
        if values[-1] < -noise or z < LEAST_Z * epsilon * values[0] or spent > most:
            return
        if np.quantile(values, 0.25) > z / 4 and sketch.space.room:
            continue
        if products.curvature.definite or residuals[-1] < values[-1] / 4:
            yield sketch
        elif residuals[-1] < noise:
            if not _is_as_flat(products, thin, sketch, noise, rng):
                return
            yield sketch


def _is_as_flat(
    products: Products, thin: Products, sketch: Sketch, noise: float, rng: np.random.Generator
) -> bool:
    """Whether the other rows leave the sketch's null space alone, which they could bend down."""
    values, coefficients, _ = sketch.ritz
    curved = blocks.combined(coefficients[values > noise], sketch.space.state.rows)
    probes = blocks.without(products.random(rng, BLOCK), curved)
    whole, part = (
        x.read(blocks.normalized(blocks.without(x.multiply(probes), curved))[1], BLOCK).mean()
        for x in (products, thin)
    )
    return bool(whole <= 2 * part)


def _at(
    products: Products,
    values: np.ndarray,
    vectors: Block,
    z: float,
    rng: np.random.Generator,
    precision: float,
    limit: float,
) -> tuple[float, float, int] | None:
    """N_eff, its error, and the probes, unless they would take the products past `limit`.

    With T = (I + sketch/z)^−½ and A = T (I + H/z) T, N_eff is the sketch's plus tr T (I − A⁻¹) T.
    """
    known, shrink = (values / (values + z)).sum(), (z / (values + z)) ** 0.5
    multiply = Partial(_preconditioned, products.multiply, vectors, shrink, z)
    readings, gaps, began = list[float](), [], products.count
    while True:
        probes = _shrunk(vectors, shrink, products.random(rng, BLOCK, signs=True))
        lanczos = Lanczos(products, probes, multiply)
        masses = np.asarray(blocks.dots(probes, probes)) / products.dimension
        for steps in range(2, MOST_STEPS + 1):
            # A is at least T², so Gauss's rule and Radau's from there are bounds.
            quadrature = lanczos.advanced(steps)
            rules = quadrature.rule(), quadrature.rule(shrink.min() ** 2 / 2)
            high, low = (known + masses * (w * (1 - 1 / x)).sum(axis=1) for x, w in rules)
            if (gap := abs(high - low).mean() / 2) <= precision * abs(high.mean()) / 4:
                break
        else:
            return None
        readings += list((high + low) / 2)
        gaps.append(gap)
        value, noise = np.mean(readings), np.std(readings, ddof=1) / math.sqrt(len(readings))
        # A lone block of probes gives too rough a variance to stop narrowly.
        excess = (MARGIN * noise / (precision * abs(value))) ** 2
        if excess <= (1 if len(gaps) > 1 else 0.25):
            return float(value), math.hypot(noise, np.mean(gaps)), len(readings)
        if not began + (products.count - began) * max(excess, 1 + 1 / len(gaps)) <= limit:
            return None


def _shrunk(vectors: Block, shrink: Any, block: Block) -> Block:
    along = blocks.overlaps(block, vectors) * (shrink - 1)
    return trees.add(block, 1.0, blocks.combined(along, vectors))


def _preconditioned(multiply: Multiply, vectors: Block, shrink: Any, z: Any, block: Block) -> Block:
    inner = _shrunk(vectors, shrink, block)
    return _shrunk(vectors, shrink, trees.add(inner, 1 / z, multiply(inner)))
