"""Look for basins that every replicate missed, which their agreement cannot reveal.

A basin that is light early on can lose all its particles before the data come to favour it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import optimize, special, stats

from jslt.annealing import gaussians
from jslt.annealing.stages import Crossing, Stage
from jslt.annealing.swarm import Swarm
from jslt.estimators import replicates
from jslt.posteriors.bridges import Bridge
from jslt.tuning.programs import program

SCOUTS = 48
DESCENT = 60  # gradients
WALL = 1e30  # stands for an infinite potential, which L-BFGS cannot take
LEVEL = 0.05  # a slope, in nats for each width of the posterior
WEIGHED = 6  # of the lowest distinct ends
COVERED = 0.99  # of a Gaussian, by the ellipsoid that stands for its basin


class Basin(NamedTuple):
    """An ellipsoid around a mode, and a cautious estimate of the evidence inside it."""

    frame: Any
    log_evidence: float

    def holds(self, positions: np.ndarray) -> np.ndarray:
        squares = (gaussians.coordinates(self.frame, positions) ** 2).sum(axis=-1)
        return squares < stats.chi2.ppf(COVERED, len(self.frame.origin))


class Scouts:
    """They set out from particles met along the pilot's route, and descend the last posterior."""

    def __init__(self, swarm: Swarm) -> None:
        self.swarm, self.rng = swarm, np.random.default_rng(0)
        self.log_normaliser = _log_normaliser(swarm)
        self.met = [self._pick(SCOUTS // 2)]

    def recruit(self) -> None:
        self.met.append(self._pick(SCOUTS // 2))

    def search(self, last: Stage) -> list[Basin]:
        rest = last.at_rest()
        later = np.concatenate(self.met[1:])
        starts = np.vstack([self.met[0], self.rng.choice(later, SCOUTS // 2, replace=False)])
        basins: list[Basin] = []
        for mode, _ in _descend(self.swarm, rest, starts, DESCENT, prior=1.0):
            if len(basins) < WEIGHED and not any(basin.holds(mode) for basin in basins):
                basins.append(self._weigh(dataclasses.replace(rest, reference=mode)))
        return basins

    def _pick(self, count: int) -> np.ndarray:
        positions, weights = self.swarm.pooled()
        return self.rng.choice(positions[weights > 0], count)

    def _weigh(self, stage: Stage) -> Basin:
        """Fit a Gaussian at the stage's reference, and importance-sample the evidence with it."""
        model, mode, axes = self.swarm.model, stage.reference, stage.flow.axes
        z = self.rng.normal(size=(self.swarm.count, model.dimension))
        # Ever further out, since the Hessian alone would miss the walls of a flat direction.
        for reach in (0.03, 0.3, 1.0, 1.0):
            frame = gaussians.still(mode, np.asarray(axes))
            crossing = dataclasses.replace(stage, flow=frame).build(model)
            density, gradient = self.swarm.probe(crossing.bridge, 1.0, reach * z)
            usable = np.isfinite(density) & np.isfinite(gradient).all(axis=1)
            if not usable.any():
                return Basin(frame, -math.inf)
            points = mode + reach * z[usable] @ frame.axes.T
            fit = gaussians.follow(frame, points, gradient[usable], np.ones(len(points)))
            axes = fit.axes / np.sqrt(np.abs(fit.stiffening).clip(0.1))

        log_weight = density - stats.norm.logpdf(z).sum(axis=1)
        log_weight[~Basin(frame, 0.0).holds(points := mode + z @ frame.axes.T)] = -np.inf
        # With its largest weights capped, it errs on the low side.
        capped = np.minimum(log_weight, np.sort(log_weight)[-len(z) // 20])
        log_mean = special.logsumexp(capped) - math.log(len(points))
        log_volume = np.linalg.slogdet(frame.axes)[1]
        return Basin(frame, log_mean + log_volume - crossing.offsets[1] - self.log_normaliser)


def missed_share(basin: Basin, swarm: Swarm) -> float:
    """The basin's share of the evidence, if the particles in it hold far less than that."""
    positions, weights = swarm.pooled()
    free_energy = replicates.free_energy(swarm.log_evidence).value
    due = float(special.expit(basin.log_evidence + free_energy))
    return due if weights @ basin.holds(positions) < due / 4 else 0.0


def least_loss(swarm: Swarm, crossing: Crossing) -> float:
    """The least nL that descents from the particles find, inside the prior's support.

    Ends with no slope come first, since a mixture's likelihood has spikes of any height.
    """
    positions, weights = swarm.pooled()
    starts = np.random.default_rng(0).choice(positions, SCOUTS, p=weights)
    ends = _descend(swarm, crossing.stage.at_rest(), starts, 10 * DESCENT, prior=0.0)
    best = next((end for end, slope in ends if slope < LEVEL), ends[0][0])
    return float(swarm.model.losses(best)[: crossing.stage.target.rows].sum(dtype=float))


def _descend(
    swarm: Swarm, rest: Stage, starts: np.ndarray, most: int, prior: float
) -> list[tuple[np.ndarray, float]]:
    """The ends of L-BFGS and their slopes, lowest first. `prior` weighs the log prior."""
    bridge, dtype = rest.build(swarm.model).bridge, swarm.model.dtype

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        swarm.budget.spend(1, rest.target.rows)
        value, gradient = jax.device_get(_potential(bridge, z.astype(dtype), prior))
        usable = np.isfinite(value) and np.isfinite(gradient).all()
        return (float(value), gradient.astype(float)) if usable else (WALL, np.zeros_like(z))

    options = {"maxfun": most, "ftol": 1e-7}
    ends = [
        optimize.minimize(objective, z, jac=True, method="L-BFGS-B", options=options)
        for z in gaussians.coordinates(rest.flow, starts)
    ]
    return [
        (rest.flow.origin + rest.flow.axes @ end.x, float(np.abs(end.jac).max()))
        for end in sorted(ends, key=lambda end: end.fun)
        if end.fun < WALL
    ]


def _log_normaliser(swarm: Swarm) -> float:
    """Of the prior's `log_prob`, from a fresh swarm. Where this fails, it is too high."""
    positions, weights = swarm.pooled()
    frame = gaussians.enclose(positions[weights > 0])
    z = gaussians.coordinates(frame, positions)
    log_prob, _ = swarm.probe(Stage.at_prior(frame).build(swarm.model).bridge, 1.0, z)
    ratio = stats.norm.logpdf(z).sum(axis=1) - np.log(np.diag(frame.axes)).sum() - log_prob
    log_mean = special.logsumexp(ratio[weights > 0], b=weights[weights > 0])
    return replicates.free_energy(swarm.log_evidence).value - log_mean


@program()
def _potential(bridge: Bridge, z: jax.Array, prior: float) -> Any:
    def potential(z: jax.Array) -> jax.Array:
        position = bridge.flow.place(z, 1.0)
        return (1 - prior) * bridge.log_prior(position, 1.0) - bridge.at(position, 1.0)

    return jax.value_and_grad(potential)(z)
