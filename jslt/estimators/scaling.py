"""Fit  y = λ x − (m − 1) log(x + c) + constant,  where x is log n or log(1/ε)."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

OFFSETS = np.linspace(-1, 5, 13)  # the values of c that are allowed for
LEVEL = 0.95
DOUBT = 0.01  # an m is ruled out when its curvature is this unlikely


class Scaling(NamedTuple):
    value: float
    interval: tuple[float, float]  # over all the m that are not ruled out
    multiplicities: tuple[int, ...]  # those m; none if the law does not fit
    fitted: np.ndarray


def fit(
    x: np.ndarray, y: np.ndarray, covariance: np.ndarray, freedom: float, orders: range
) -> Scaling:
    """`covariance` is that of y, estimated with `freedom` degrees of freedom.

    With five points or more, a term in e⁻ˣ takes up the corrections at the small end.
    """
    basis = [x, np.ones_like(x), *([np.exp(x[0] - x)] if len(x) > 4 else [])]
    line = np.linalg.pinv(np.transpose(basis))
    bend = np.linalg.pinv(np.transpose([*basis, np.log(x + 1)]))[-1]
    slope_error, bend_error = (math.sqrt(row @ covariance @ row) for row in (line[0], bend))

    def straightened(m: int, c: float) -> np.ndarray:
        return y + (m - 1) * np.log(np.maximum(x + c, 0.5))

    misfit = {(m, c): abs(bend @ straightened(m, c)) for m in orders for c in OFFSETS}
    limit = bend_error * stats.t.isf(DOUBT / 2, freedom) if len(x) > len(basis) else math.inf
    allowed = [pair for pair, size in misfit.items() if size <= limit]
    candidates = allowed or [min(misfit, key=misfit.__getitem__)]
    # The least m that fits gives the value, at the offset nearest to zero.
    best = min(candidates, key=lambda pair: (pair[0], abs(pair[1])))
    slopes = [line[0] @ straightened(*pair) for pair in candidates]
    margin = slope_error * stats.t.isf((1 - LEVEL) / 2, freedom)
    coefficients = line @ straightened(*best)
    return Scaling(
        float(coefficients[0]),
        (float(min(slopes) - margin), float(max(slopes) + margin)),
        tuple(sorted({m for m, _ in allowed})),
        coefficients @ basis + y - straightened(*best),
    )
