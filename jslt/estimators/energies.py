"""The mean energy E = βnL of weighted particles, and the two estimates of λ that it gives."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jslt.estimators import replicates
from jslt.estimators.averages import UNKNOWN, Measurement
from jslt.estimators.baseline_free import cooling_step
from jslt.estimators.replicates import jackknife


class Energies(NamedTuple):
    mean: Measurement
    from_variance: Measurement
    from_two_temperatures: Measurement
    trace: np.ndarray  # (replicates, moves): each one's mean energy

    @classmethod
    def unknown(cls) -> "Energies":
        return cls(UNKNOWN, UNKNOWN, UNKNOWN, np.full((2, 1), np.nan))


def measure(
    windows: Iterable[np.ndarray],
    weights: np.ndarray,
    log_evidence: np.ndarray,
    use_virial: bool,
) -> Energies:
    """From windows of energies and of virials less their known mean.

    A window is (2, replicates, particles, moves), and only its moments are kept.
    """
    shares, alive = replicates.shares(log_evidence), (weights > 0)[..., None]
    moments: list[np.ndarray] = []
    for window in windows:
        energy, virial = (np.where(alive, series, 0).astype(float) for series in window)
        if not moments:
            pooled = shares[:, None] * weights
            center = float((pooled * energy[..., 0]).sum())
            t = cooling_step(math.sqrt((pooled * (energy[..., 0] - center) ** 2).sum()))
        energy = np.where(alive, energy - center, 0)
        with np.errstate(all="ignore"):
            colder = np.exp(-t * energy)
            terms = [energy, energy**2, virial, virial**2, energy * virial, colder, colder * energy]
            moments.append(np.stack([np.vecmat(weights, term) for term in terms], axis=-1))
    series = np.concatenate(moments, axis=1)
    means = series.mean(axis=1)

    virial_mean = jackknife(lambda m: m[2], means, shares)
    controlled = use_virial and abs(virial_mean.value) < 4 * virial_mean.stderr

    def correction(m: np.ndarray) -> float:
        return m[2] * (m[4] - m[0] * m[2]) / (m[3] - m[2] ** 2)

    def mean(m: np.ndarray) -> float:
        return center + m[0] - (correction(m) if controlled else 0.0)

    value, noise = jackknife(mean, means, shares)
    halves = np.stack([half.mean(axis=1) for half in np.array_split(series, 2, axis=1)], axis=1)
    drift = jackknife(lambda m: mean(m[1]) - mean(m[0]), halves, shares)
    bias = math.hypot(
        math.sqrt(max(drift.value**2 - (3 * drift.stderr) ** 2, 0)),
        replicates.disagreement(means[:, 0], log_evidence),
        # A virial that is off shows either lag or an unseen wall. Only lag would be corrected.
        jackknife(correction, means, shares).value if use_virial and not controlled else 0.0,
    )
    return Energies(
        Measurement(value, math.hypot(noise, bias)),
        jackknife(lambda m: m[1] - m[0] ** 2, means, shares),
        jackknife(lambda m: (m[0] - m[6] / m[5]) * (1 + t) / t, means, shares),
        center + series[..., 0],
    )
