"""Look for basins that every replicate missed, which their agreement cannot reveal.

A basin that is light early on can lose all its particles before the data come to favour it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from jslt.core import arrays
from jslt.evidence.annealing import gaussians
from jslt.evidence.annealing.gaussians import Probe
from jslt.evidence.annealing.population import Population
from jslt.evidence.annealing.stages import Stage
from jslt.stats import replicates
from jslt.stats.averages import Measurement

DRAWS = 2048  # from the prior, among which starts are chosen
STARTS = 24  # from the prior, and as many from the pilot's particles
CLIMB = 12  # rough steps of every draw
DESCENT = 60  # gradients
WEIGHED = 6  # of the lowest distinct ends
LEAST_DUE = 20  # effective particles, below which a basin may be empty by chance
COVERED = 0.99  # of a Gaussian, by the ellipsoid that stands for its basin


class Basin(NamedTuple):
    """An ellipsoid around a mode, and a cautious estimate of the evidence inside it."""

    frame: Any  # in whose coordinates the ellipsoid is the unit ball
    log_evidence: Any

    def share(self, free_energy: Any) -> Any:
        """Of the evidence that the particles found."""
        xp = arrays.namespace(self)
        return xp.exp(xp.minimum(self.log_evidence + free_energy, 30))

    def holds(self, positions: Any) -> Any:
        return (gaussians.coordinates(self.frame, positions) ** 2).sum(axis=-1) < 1

    def missed(self, positions: Any, weights: Any, free: Measurement, precision: Any) -> Any:
        """Its share of the evidence, if that matters and the particles in it hold far less.

        No basin can hold more than all the evidence, so that counts too.
        """
        xp, due = arrays.namespace(self), self.share(free.value)
        empty = (weights @ self.holds(positions) < due / 3) & (due > LEAST_DUE * weights @ weights)
        exceeds, share = self.share(free.value - 4 * free.stderr) > 1.3, due / (1 + due)
        return xp.where((empty | exceeds) & (share > xp.minimum(precision, 0.05) / 2), share, 0)


def leaders(probe: Probe, frame: Any, draws: Any, alive: Any, count: int) -> Any:
    """All draws step uphill at once. Leaders end farthest from any better one. It traces."""
    xp = arrays.namespace(draws)

    def climb(carry: Any, _: Any) -> Any:
        z, density, uphill, stride = carry
        found, slope = probe(frame, 1.0, tried := z + stride[:, None] * uphill)
        slope = xp.nan_to_num(slope / xp.linalg.norm(slope, axis=1, keepdims=True))
        z, uphill = xp.where(
            (found > density)[:, None], xp.stack([tried, slope]), xp.stack([z, uphill])
        )
        return z, xp.fmax(found, density), uphill, stride * xp.where(found > density, 1.3, 0.4)

    z, ones = gaussians.coordinates(frame, draws), xp.ones_like(draws[:, 0])
    with arrays.quietly():
        start = z, -np.inf * ones, 0 * z, 0.3 / 1.3 * ones
        z, density, *_ = arrays.scan(climb, start, xp.arange(1 + CLIMB))
        density, z32 = xp.where(alive, density, -np.inf), z.astype("float32")
        squares = (z32**2).sum(axis=1)
        to_better = xp.where(density > density[:, None], squares - 2 * z32 @ z32.T, np.inf).min(
            axis=1
        )
    order = xp.argsort(xp.where(density > -np.inf, -to_better - squares, np.inf))
    return gaussians.placed(frame, z[order[:count]])


def weigh(probe: Probe, mode: Any, axes: Any, z: Any, constant: Any) -> Basin:
    """Fit a Gaussian at a mode, and importance-sample the evidence with normal draws. It traces.

    `constant` is what the probe's log densities have too much.
    """
    xp, dimension = arrays.namespace(z), z.shape[1]

    def fit(carry: Any, row: Any) -> Any:
        frame, points = gaussians.still(mode, carry[0]), row[0] * z
        density, gradient = probe(frame, 1.0, points)
        usable = xp.isfinite(density) & xp.isfinite(gradient).all(axis=1)
        gradient, weights = xp.where(usable[:, None], gradient, 0), 1.0 * (usable | ~usable.any())
        flow = gaussians.follow(frame, gaussians.placed(frame, points), gradient, weights)
        return flow.axes / abs(flow.stiffening).clip(0.1) ** 0.5, frame.axes, density

    # Ever further out, since the Hessian alone would miss the walls of a flat direction.
    reaches = xp.array([0.03, 0.3, 1, 1], z.dtype)
    _, axes, density = arrays.scan(fit, (axes, axes, z[:, 0]), reaches)
    most, squares = float(scipy.special.chdtri(dimension, 1 - COVERED)), (z**2).sum(axis=1)
    log_weight = xp.where(squares < most, density + squares / 2, -np.inf)
    # With its largest weights capped, it errs on the low side.
    cap = xp.sort(log_weight)[-len(z) // 20]
    volume = xp.log(abs(axes)).sum() if axes.ndim == 1 else xp.linalg.slogdet(axes)[1]
    volume += dimension * math.log(2 * math.pi) / 2
    with arrays.quietly():
        log_mean = cap + xp.log(xp.exp((log_weight - cap).clip(None, 0)).mean())
    log_evidence = xp.where(cap > -np.inf, log_mean + volume - constant, -np.inf)
    return Basin(gaussians.still(mode, most**0.5 * axes), log_evidence)


class MultiStart:
    """Descents of the last posterior from draws of the prior. The population serves as probes."""

    def __init__(self, population: Population, last: Stage, seed: int) -> None:
        self.population, self.rng = population, np.random.default_rng(seed)
        self.rest = last.at_rest().build(population.model)
        self.probe, draws, masses = population.probe(self.rest.bridge), [], []
        for _ in range(math.ceil(DRAWS / population.count)):
            population.start()
            draws.append(population.pooled())
            masses.append(population.log_evidence)
        self.draws, weights = map(np.concatenate, zip(*draws, strict=True))
        self.alive = weights > 0
        self.prior_frame = gaussians.enclose(self.draws, self.alive)
        self.log_normaliser = self._log_normaliser(weights / weights.sum())
        self.log_normaliser += replicates.free_energy(np.concatenate(masses)).value

    def search(self, count: int, extra: np.ndarray) -> list[Basin]:
        """Descend from the `extra` positions, and from `count` draws that lead different ways."""
        population, (stage, bridge, offsets, _) = self.population, self.rest
        starts = np.vstack(
            [leaders(self.probe, self.prior_frame, self.draws, self.alive, count), extra]
        )
        parts = [
            population.descend(bridge, x, DESCENT)
            for x in starts.reshape(-1, 2 * STARTS, len(starts.T))
        ]
        ends, potentials = (np.concatenate(series) for series in list(zip(*parts, strict=True))[:2])
        basins: list[Basin] = []
        for mode in ends[potentials.argsort()][: np.isfinite(potentials).sum()]:
            if len(basins) < WEIGHED and not any(basin.holds(mode) for basin in basins):
                z = self.rng.normal(size=(population.count, len(mode)))
                basins.append(
                    weigh(self.probe, mode, stage.flow.axes, z, offsets[1] + self.log_normaliser)
                )
        return basins

    def catchment(self, basin: Basin, known: list[Basin]) -> Any:
        """The frame of a wider ellipsoid, out to where the density stops sloping to the mode."""
        origin, (count, dimension) = (
            basin.frame.origin,
            (self.population.count, len(basin.frame.axes)),
        )
        turn, widths, _ = np.linalg.svd(self.prior_frame.inverse @ basin.frame.axes)
        most = np.maximum(widths, math.sqrt(dimension) + 2)  # the prior's own reach
        # In many dimensions no random direction leads to another mode, so aim at those too.
        others = np.array([b.frame.origin for b in known if not basin.holds(b.frame.origin)])
        others = others.reshape(-1, dimension)[: count // 2]
        random, frame = self.rng.normal(size=(count - len(others), dimension)), basin.frame
        while (widths < most).any():
            widths = np.minimum(1.5 * widths, most)
            wider = gaussians.still(origin, self.prior_frame.axes @ turn * widths)
            directions = np.vstack([gaussians.coordinates(wider, others), random])
            lengths = np.linalg.norm(directions, axis=1, keepdims=True)
            density, gradient = self.probe(wider, 1.0, directions / lengths)
            outward = np.isfinite(density) & ((gradient * directions).sum(axis=1) > 0)
            if outward.mean() > 0.02 or (outward | (lengths[:, 0] < 1.5))[: len(others)].any():
                break
            frame = wider
        return frame

    def _log_normaliser(self, weights: np.ndarray) -> float:
        """Of the prior's `log_prob`, by reciprocal importance sampling, which errs high.

        Its Gaussian is fitted to other draws, or in many dimensions it would err low.
        """
        population, fitted = self.population, self.alive & (self.alive.cumsum() % 2 == 1)
        frame, used = gaussians.enclose(self.draws, fitted), self.alive & ~fitted
        widths = gaussians.diagonal(frame.axes)
        squares = ((self.draws - frame.origin) / widths) ** 2
        guess = -(squares + np.log(2 * np.pi * widths**2)).sum(axis=1) / 2
        probe = population.probe(Stage.at_prior(frame).build(population.model).bridge)
        ratio = guess - probe(frame, 1.0, gaussians.coordinates(frame, self.draws))[0]
        return float(-scipy.special.logsumexp(ratio[used], b=weights[used] / weights[used].sum()))
