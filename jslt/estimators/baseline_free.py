"""Two estimators of λ that need no baseline loss, from the energies of one run."""

import numpy as np

from jslt.estimators.averages import Measurement, average


def from_variance(energy: np.ndarray, noise: np.ndarray) -> Measurement:
    """β² Var[nL], less the variance `noise` that minibatches add to each reading."""
    deviation = energy - energy.mean()
    variance = average(deviation**2 - noise)
    return variance._replace(value=variance.value + average(energy).stderr ** 2)


def from_two_temperatures(energy: np.ndarray, noise: np.ndarray) -> Measurement:
    """(E₁ − E₂)[nL] / (1/β₁ − 1/β₂), with E₂ from reweighting the draws to β₂ = (1 + t) β₁.

    t is 1/2, or smaller where the weights would be too uneven.
    """
    deviation = energy - energy.mean()
    t = 0.5 / max(float(deviation.std()), 1.0)
    weights = np.exp(-t * (deviation - deviation.min()))
    weights /= weights.mean()
    colder = (weights * deviation).mean()
    # To first order, each draw's effect on E₁ − E₂. Noise shifts E₂ by −t times its variance.
    effect = deviation - weights * (deviation - colder) - colder - t * weights * noise
    return average(effect * (1 + t) / t)
