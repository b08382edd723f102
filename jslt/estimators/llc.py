"""The local learning coefficient of a record, with every part of its error."""

import dataclasses
import math

import numpy as np

from jslt.estimators import baseline_free
from jslt.estimators.averages import Measurement, average, blocks, r_hat
from jslt.estimators.traces import Window, between

BURN_IN = 0.5  # the share of the run that is dropped
HEAT_DOUBT = 0.2  # the share of the heat correction that may be wrong, off a quadratic
FAR = 1000.0  # squared travel, in thermal widths, beyond which a steady estimate is believed


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the estimator must know of the problem and the sampler."""

    dimension: int
    localization: float
    thermal_width: float
    precision: float
    adjusted: bool  # a Metropolis test removes all bias
    accounted_for: bool  # the heat formula covers all bias on a quadratic


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """The parts of an estimate's error, in nats, and the evidence of equilibrium."""

    monte_carlo_error: float
    drift_error: float  # the bias that is left if the estimate is still moving
    heat_error: float  # the bias that may be left by the step size and gradient noise
    baseline_error: float  # from rounding, and from not having found the mode exactly
    heat: float  # what was subtracted from the mean energy
    drift: Measurement  # the second half of the run less the quarter before it
    virial_ratio: Measurement  # E[(w − ŵ)·∇U] / d: one at equilibrium
    explored: bool  # at equilibrium, or steady although the chains have travelled far
    r_hat: float
    effective_draws: float

    @property
    def stderr(self) -> float:
        return math.hypot(self.monte_carlo_error, self.drift_error, self.heat_error, self.baseline_error)


def local_learning_coefficient(
    record: Window, setting: Setting, baseline_error: float
) -> tuple[float, Diagnostics]:
    kept = Window(*(between(series, BURN_IN) for series in record))
    earlier = Window(*(between(series, BURN_IN / 2, BURN_IN) for series in record))
    virial = average(kept.virial - 2 * _like(kept.virial, kept.heat))
    deficit = setting.dimension - virial.value

    weight = 0.0
    if kept.virial.shape == kept.energy.shape and abs(deficit) < 4 * virial.stderr:
        weight = _control_weight(kept)

    def corrected(part: Window) -> Measurement:
        heat = _like(part.energy, part.heat)
        control = weight * (part.virial - 2 * heat - setting.dimension) if weight else 0.0
        return average(part.energy - heat - control)

    estimate, before = corrected(kept), corrected(earlier)
    drift = Measurement(estimate.value - before.value, math.hypot(estimate.stderr, before.stderr))

    # Directions that are short of equilibrium owe the virial one each, and hold the distance.
    owed = deficit - 2 * virial.stderr - 2 * setting.precision * abs(estimate.value)
    far = min(FAR * setting.thermal_width**2, 1 / setting.localization)
    explored = owed <= float((kept.distance**2).mean()) / far

    heat = float(kept.heat.mean())
    heat_error = HEAT_DOUBT * abs(heat) + float(kept.possible_heat.mean())
    if not setting.accounted_for:  # on a quadratic, the bias of U is half that of the virial
        heat_error += math.hypot(deficit, virial.stderr) / 2

    # What nears its limit as 1 / time has one more drift to go. At equilibrium that counts only
    # where it stands out from noise; short of it, any drift that the noise could hide counts too.
    if owed > 0:
        drift_error = 1.25 * math.hypot(*drift)
    else:
        drift_error = math.sqrt(max(drift.value**2 - (1.5 * drift.stderr) ** 2, 0))
    raw = average(kept.energy)
    return estimate.value, Diagnostics(
        monte_carlo_error=estimate.stderr,
        drift_error=drift_error,
        heat_error=heat_error,
        baseline_error=baseline_error,
        heat=heat,
        drift=drift,
        virial_ratio=Measurement(*(x / setting.dimension for x in virial)),
        explored=explored,
        r_hat=r_hat(kept.energy),
        effective_draws=float(kept.energy.var()) / raw.stderr**2 if raw.stderr else 0.0,
    )


def baseline_free_estimates(record: Window, value: float) -> tuple[Measurement, Measurement]:
    """λ from the variance and from two temperatures. Heat scales both as temperature squared."""
    energy, noise = between(record.energy, BURN_IN), between(record.energy_noise, BURN_IN)
    heat = float(between(record.heat, BURN_IN).mean())
    cooling = (value / (value + heat)) ** 2 if value > 0 and heat > 0 else 1.0

    def cooled(raw: Measurement) -> Measurement:
        doubt = HEAT_DOUBT * (1 - cooling) * raw.value
        return Measurement(cooling * raw.value, math.hypot(cooling * raw.stderr, doubt))

    return (
        cooled(baseline_free.from_variance(energy, noise)),
        cooled(baseline_free.from_two_temperatures(energy, noise)),
    )


def _control_weight(kept: Window) -> float:
    """The multiple of the virial, whose mean is known, that best cancels the energy's noise."""
    covariance = np.cov(blocks(kept.energy).ravel(), blocks(kept.virial).ravel())
    return float(covariance[0, 1] / covariance[1, 1])


def _like(series: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """`coarse` with each reading repeated, to the length of `series`."""
    return coarse[:, np.arange(series.shape[1]) * coarse.shape[1] // series.shape[1]]
