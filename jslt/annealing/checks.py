"""Faults that only particles can show."""

import dataclasses

import numpy as np

from jslt.annealing import gaussians
from jslt.annealing.model import Model
from jslt.annealing.stages import Crossing, Stage
from jslt.annealing.swarm import Swarm

MOST_SHIFT = 6.0  # standard errors; chance passes this once in thirty million


class EmptyRegionError(ValueError):
    pass


def some_have_weight(swarm: Swarm) -> None:
    if np.count_nonzero(swarm.pooled()[1]) < swarm.count / 8:
        raise EmptyRegionError(
            "The basin holds too little of the prior for particles to start in it. Give its "
            "centre and a radius."
        )


def sample_fits_log_prob(swarm: Swarm, first: Stage) -> None:
    """Under a reversible kernel, true draws are as likely to move one way as back."""
    frame = gaussians.scaled(first.flow, 0.0)
    stage = dataclasses.replace(Stage.at_prior(frame), step_size=first.step_size)
    crossing = stage.build(swarm.model)

    def features() -> np.ndarray:
        z = gaussians.coordinates(frame, swarm.pooled()[0])
        log_prob = swarm.probe(crossing.bridge, 1.0, z)[0]
        return np.c_[z, np.abs(z), log_prob]

    before, weights = features(), swarm.weights.ravel()
    if np.ptp(weights) > 0:  # weighted draws are not meant to follow the density
        return
    for _ in swarm.dwell(crossing, 8):
        pass
    change = np.tanh(features() - before)
    if (np.abs(change.sum(axis=0)) > MOST_SHIFT * np.sqrt(1 + (change**2).sum(axis=0))).any():
        raise ValueError(
            "The prior's sample and log_prob describe different distributions. Check their "
            "scales, and that log_prob has the Jacobian of any change of variables."
        )


def rounding(crossing: Crossing, model: Model) -> float:
    """The error in βnL from the floating-point grids of the losses and the weights."""
    stage, epsilon = crossing.stage, float(np.finfo(model.dtype).eps)
    # A constant in the loss rounds the same way in every row.
    losses = stage.target.beta * epsilon / 8 * np.abs(crossing.baseline).sum(dtype=float)
    widths = 1 / np.linalg.norm(stage.at_rest().flow.inverse, axis=0)
    return float(losses + ((epsilon * stage.reference / widths) ** 2).sum() / 24)
