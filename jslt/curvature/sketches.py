"""Approximate top eigenpairs, and the two ways in which they make a spectral sum cheaper."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jslt.curvature import blocks
from jslt.curvature.blocks import Block
from jslt.curvature.krylov import Krylov, Ritz
from jslt.curvature.products import BLOCK, Multiply, Products
from jslt.curvature.quadrature import Function

FEWEST, MOST = 4 * BLOCK, 4096  # vectors
MOST_NUMBERS = 2**28
THIN_ROWS = 4096  # of a cheap sketch


class Deflation(NamedTuple):
    """Settled eigenpairs, which are taken out of the matrix so that Lanczos needs fewer steps."""

    values: np.ndarray
    vectors: Block = None
    error: np.ndarray | float = 0.0  # of the sums, from the pairs' residuals
    reach: float = np.inf  # the size of the largest eigenvalue that is left

    def of(self, products: Products) -> Multiply:
        multiply = products.multiply
        return Partial(_deflated, multiply, self.vectors) if len(self.values) else multiply


def _deflated(multiply: Multiply, vectors: Block, block: Block) -> Block:
    return blocks.without(multiply(blocks.without(block, vectors)), vectors)


class Sketch(NamedTuple):
    ritz: Ritz
    space: Krylov  # which may have grown since

    def foretell(self, function: Function, probes: Block) -> np.ndarray:
        """A control variate: each probe's vᵀ f(H) v on the sketch, less its known mean."""
        values, coefficients, _ = self.ritz
        basis = blocks.filled(self.space.state.rows, len(values))
        along = np.asarray(blocks.overlaps(probes, basis))[:, : len(values)]
        return ((along @ coefficients.T) ** 2 - 1) @ function(values).T

    def deflation(self, function: Function, precision: float) -> Deflation:
        """As many pairs as the precision allows. Each moves the rest by residual² / |value|."""
        values, coefficients, residuals = self.ritz
        shifts = residuals**2 / np.maximum(np.abs(values), residuals).clip(1e-300)
        order = np.argsort(shifts)
        errors = function(shifts[order]).cumsum(axis=1) + function(shifts[order].cumsum())
        allowed = precision * np.abs(function(values)).sum(axis=1, keepdims=True)
        count = np.count_nonzero((errors <= allowed).all(axis=0))
        taken, left = order[:count], order[count:]
        return Deflation(
            values[taken],
            blocks.combined(coefficients[taken], self.space.state.rows),
            errors[:, count - 1] if count else 0.0,
            float((np.abs(values) + residuals)[left].max(initial=0)),
        )


def thinned(products: Products, rng: np.random.Generator) -> Products | None:
    """Of a few of the rows, if there are many."""
    if (rows := products.curvature.rows) < 4 * THIN_ROWS:
        return None
    chosen = rng.choice(rows, max(THIN_ROWS, rows // 32), replace=False)
    return Products(products.curvature.thinned(chosen))


def sketches(products: Products, multiply: Multiply, rng: np.random.Generator) -> Iterator[Sketch]:
    """Each is twice the last. The host's share of the work is charged to `products`."""
    d = products.dimension
    if (capacity := min(d, MOST, MOST_NUMBERS // d)) <= FEWEST:
        return
    space = Krylov(products, BLOCK, capacity, rng, multiply)
    while space.room:
        space.grow(max(before := space.size, FEWEST) // BLOCK)
        sizes = np.arange(before, space.size, BLOCK) + BLOCK
        products.work += float((BLOCK * sizes * (8.0 * d + 30 * sizes)).sum())
        yield Sketch(space.ritz(), space)
