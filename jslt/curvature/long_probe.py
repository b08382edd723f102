"""One probe with a stored Lanczos basis, which lets all the others stop early.

Near zero, a network's spectrum takes hundreds of steps to resolve. What a short quadrature misses
there is a sum over many eigenvalues, so it is much the same for every probe.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jslt.core import arrays
from jslt.curvature.krylov import Krylov
from jslt.curvature.products import Products
from jslt.curvature.quadrature import Function, Lanczos, Others, Quadrature, Rule, bracket
from jslt.curvature.sketches import MOST_NUMBERS, Sketch

FEWEST_STEPS, MOST_STEPS = 16, 2048


def capacity(products: Products) -> int:
    """In steps. Making a vector orthogonal should cost less than its product."""
    d = products.dimension
    return min(MOST_STEPS, MOST_NUMBERS // d, d // 2, products.curvature.rows)


class LongProbe:
    def __init__(
        self, products: Products, function: Function, others: Others, rng: np.random.Generator
    ) -> None:
        self.products, self.function, self.others = products, function, others
        self.space = Krylov(products, 1, capacity(products), rng)
        self.short: Lanczos | None = None  # the same probe, run as the others are

    def grow(self, precision: float, allowed: Callable[[Rule, Any], Any]) -> bool:
        """By some steps. Returns whether it needs more, and has room for them."""
        space, d = self.space, self.products.dimension
        space.grow(max(FEWEST_STEPS - space.size, space.size // 6))
        self.products.work += 8.0 * d * space.size * (space.size / 7)
        diagonal, beside = (np.diag(space.matrix, k)[: space.size, None] for k in (0, -1))
        quadrature = Quadrature(diagonal, beside, d)
        rules, middle, self.gap = bracket(self.function, quadrature, self.others)
        rule, ritz = arrays.at(rules, 0), space.ritz()
        self.deflation = Sketch(ritz, space).deflation(self.function, precision / 8)
        settled = np.isin(ritz.values, self.deflation.values)
        terms, weights = self.function(ritz.values[settled]), d * ritz.coefficients[settled, 0] ** 2
        self.rest = middle[0] - terms @ weights  # its sum on the deflated matrix
        total = self.rest + terms.sum(axis=1)
        self.resolved = bool((self.gap <= allowed(rule, total) / 3).all())
        return space.room > 0 and not self.resolved

    def correction(self, quadrature: Quadrature) -> tuple[np.ndarray, np.ndarray]:
        """What probes of the deflated matrix miss in as many steps as these, and its error.

        The error is the larger of two. A sum of terms t varies by 2 Σ t² from probe to
        probe, and the bracket of f² holds those not yet resolved. And the later half of the steps
        changed this probe by another amount than the others.
        """
        if self.short is None:
            start = arrays.rows(self.space.state.rows, 0, 1)
            self.short = Lanczos(self.products, start, self.deflation.of(self.products))
        steps = len(quadrature.diagonal)
        own = self.short.advanced(max(steps, self.short.steps))
        (before, now), (own_before, own_now) = (
            [bracket(self.function, x.first(k), self.others)[1] for k in (steps // 2, steps)]
            for x in (quadrature, own)
        )
        squares = bracket(lambda h: self.function(h) ** 2, quadrature, self.others)[2]
        unlike = ((now - before - own_now + own_before) ** 2).mean(axis=0)
        return self.rest - own_now[0], np.sqrt(self.gap**2 + np.maximum(2 * squares, unlike))
