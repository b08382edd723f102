"""A preconditioner for many weights, where it pays: a scale for each, and a few stiff directions.

Candidates are fitted at some chains, and judged at the others on other rows. So stiff directions
that turn as the chains move, as in most networks, earn nothing.
"""

import dataclasses
import math

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jslt.core.coordinates import Coordinates, LowRank
from jslt.llc.run import Run
from jslt.runtime.mapper import Groups
from jslt.runtime.programs import program
from jslt.runtime.target import DENSE_LIMIT
from jslt.samplers.adaptation import LangevinAdaptation
from jslt.samplers.statistics import energy_curvature

LIMIT = 2**18  # weights
RANK = 32
REACH = 0.3  # of a nudge, in thermal widths
BALANCINGS, ITERATIONS = 4, 3  # products for the scales, and for the directions
PRODUCTS = BALANCINGS + 2 * ITERATIONS + 4  # with one to judge each candidate
MOST_BATCHES = 8  # in a product
GAIN = 9.0  # in foreseen cost. An exact gradient realises only its root
PATIENCE = 4  # times the cost of a try, that a run must have spent before it, and still need
INTERVAL = 8  # by which the run grows between two tries

curvature = program(static_argnames=("batch_size", "lanes"))(energy_curvature)


def is_due(run: Run) -> bool:
    target, cost, error = run.target, _cost(run), run.summary.stderr if run.summary else math.inf
    foreseen = run.gradients * (min(error / run.allowed, 10) ** 2 - 1)
    return (
        isinstance(run.tuning.adaptation, LangevinAdaptation)
        and DENSE_LIMIT < target.dimension <= LIMIT
        and not target.posterior.meshed
        and run.tuning.windows >= run.next_refit > 0
        and min(run.gradients, foreseen, run.steps_left * run.mapper.chains) >= PATIENCE * cost
    )


def refitted(run: Run) -> tuple[Run, Groups | None]:
    """If the coordinates have changed, the chains' positions come with the run."""
    run = run.spending(_cost(run))._replace(next_refit=INTERVAL * int(run.tuning.windows))
    positions = [*map(run.position_of, range(run.mapper.chains)), run.mode.position]
    origin = np.asarray(ravel_pytree(run.origin)[0], float)
    offsets = np.array([ravel_pytree(run.weights(x))[0] for x in positions], float) - origin
    with np.errstate(all="ignore"):
        axes = _Sketch(run, offsets[:-1]).better_axes()
    if axes is None:
        return run, None
    moved = axes.stretched(offsets / axes.scales, -1).astype(run.tuning.reach.dtype)
    run = run._replace(axes=axes, mode=run.mode._replace(position=moved[-1]), cooled_at=())
    adaptation = run.tuning.adaptation
    assert isinstance(adaptation, LangevinAdaptation)
    run = run.tuned(adaptation=adaptation.afresh(run.least_curvature), reach=1.0)
    return run, run.mapper.split(moved[:-1])


def _batches(run: Run) -> int:
    target = run.target
    return min(math.ceil(2 * target.dimension / target.batch_size), target.per_pass, MOST_BATCHES)


def _cost(run: Run) -> int:
    return 2 * RANK * PRODUCTS * _batches(run)


def _diagonal(scales: np.ndarray) -> LowRank:
    return LowRank(scales, np.zeros((0, len(scales))), np.zeros(0))


class _Sketch:
    """The potential's Hessian P, as products with `RANK` vectors at a time show it."""

    def __init__(self, run: Run, offsets: np.ndarray) -> None:
        self.run, self.offsets, self.dtype = run, offsets, run.tuning.reach.dtype
        sites = np.vstack([0 * offsets[0], offsets])
        self.fitted_at, self.judged_at = sites[::2], sites[1::2]
        self.rng = np.random.default_rng(int(run.tuning.windows))
        unit = jax.device_put(_diagonal(np.ones(sites.shape[1], self.dtype)))
        self.flat = Coordinates(run.origin, unit).pull_back(run.target.posterior)

    def better_axes(self) -> LowRank | None:
        plain = _diagonal(np.full(self.run.target.dimension, self.run.setup.thermal_width))
        balanced = self._balanced(plain)
        if not np.isfinite(balanced.scales).all():
            return None
        now = self.run.axes if isinstance(self.run.axes, LowRank) else plain
        candidates = [now, balanced, self._deflated(plain), self._deflated(balanced)]
        # Weights that only the prior holds carry no energy, however slow they are.
        share = (1 - self.run.target.localization * balanced.scales**2).clip(0)
        signs = self._signs()
        costs = [self._foreseen_cost(axes, signs, share * self.offsets) for axes in candidates]
        # Directions cost time in every step, so they must gain as much again.
        best = np.nan_to_num(np.multiply(costs, [1 / GAIN, 1, 2, 2]), nan=np.inf).argmin()
        return candidates[best] if best else None

    def _balanced(self, axes: LowRank) -> LowRank:
        """Ruiz's iteration, towards rows of norm one."""
        for _ in range(BALANCINGS):
            squares = (self._times(axes, self._signs()) ** 2).mean(axis=0)
            axes = _diagonal(axes.scales * squares**-0.25)
        return axes

    def _deflated(self, axes: LowRank) -> LowRank:
        """Subspace iteration. The stiffest directions come down to the last one's curvature."""
        vectors, values = self._signs(), np.ones(RANK)
        for _ in range(ITERATIONS):
            if not np.isfinite(product := self._times(axes, vectors)).all():
                return axes
            _, values, vectors = np.linalg.svd(product, full_matrices=False)
        return dataclasses.replace(
            axes,
            scales=axes.scales / values[-1] ** 0.5,
            vectors=vectors,
            stretch=(values[-1] / values) ** 0.5,
        )

    def _foreseen_cost(self, axes: LowRank, signs: np.ndarray, offsets: np.ndarray) -> float:
        """Stiffness, as the Frobenius norm of P, times the square of the way that chains go."""
        stiffness = np.linalg.norm(self._times(axes, signs, judging=True))
        return float(stiffness * (axes.stretched(offsets / axes.scales, -1) ** 2).sum())

    def _signs(self) -> np.ndarray:
        return self.rng.choice([-1.0, 1.0], (RANK, self.run.target.dimension))

    def _times(self, axes: LowRank, vectors: np.ndarray, judging: bool = False) -> np.ndarray:
        """P in the coordinates of `axes` times each row of `vectors`, at the sites in turn."""
        run, nudges = self.run, REACH * (axes @ vectors)
        sites = np.resize(self.judged_at if judging else self.fitted_at, nudges.shape)
        key, given = jax.random.fold_in(run.mapper.key, judging), (sites, nudges)
        found = curvature(
            key, self.flat, *np.array(given, self.dtype), run.target.batch_size, _batches(run)
        )
        pulls = np.asarray(found, float) + run.target.localization * nudges
        return axes.stretched(axes.scales * pulls) / REACH
