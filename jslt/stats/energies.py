"""The mean energy E = βnL of weighted particles, and the two estimates of λ that it gives.

It traces.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jslt.core import arrays
from jslt.stats import replicates
from jslt.stats.averages import UNKNOWN, Measurement
from jslt.stats.baseline_free import cooling_step
from jslt.stats.replicates import jackknife

ONE, ENERGY, COLDER, CONTROLS = 0, 1, 2, slice(3, None)  # rows and columns of a table of moments


class Energies(NamedTuple):
    mean: Measurement
    from_variance: Measurement
    from_two_temperatures: Measurement
    trace: np.ndarray  # (replicates, moves): each one's mean energy

    @classmethod
    def unknown(cls) -> "Energies":
        return cls(UNKNOWN, UNKNOWN, UNKNOWN, np.full((2, 1), np.nan))


class Moments(NamedTuple):
    """All that is kept of a stay."""

    center: Any  # of the energies
    cooling: Any  # the relative rise in β, for the second temperature
    series: Any  # (replicates, moves, terms, terms)


def gather(
    windows: Iterable[Any], weights: Any, log_evidence: Any, earlier: Moments | None = None
) -> Moments:
    """A window is (1 + controls, replicates, particles, moves). The controls' means are zero."""
    xp, alive = arrays.namespace(weights), (weights > 0)[..., None]
    center, t, *tables = earlier or (0.0, 0.0)
    for window in windows:
        energy, *controls = xp.where(alive, window, 0).astype(float)
        if not tables:
            pooled = replicates.shares(log_evidence)[:, None] * weights
            center = (pooled * energy[..., 0]).sum()
            t = cooling_step((pooled * (energy[..., 0] - center) ** 2).sum() ** 0.5)
        energy = xp.where(alive, energy - center, 0)
        with arrays.quietly():
            terms = xp.stack([xp.ones_like(energy), energy, xp.exp(-t * energy), *controls], -1)
            tables.append(xp.einsum("rp,rpmi,rpmj->rmij", weights, terms, terms, optimize=True))
    return Moments(center, t, xp.concatenate(tables, axis=1))


def measure(moments: Moments, log_evidence: Any, use_controls: Any) -> Energies:
    (center, t, series), shares = moments, replicates.shares(log_evidence)
    xp, means = arrays.namespace(series), series.mean(axis=1)

    def correction(m: Any) -> Any:
        covariance = xp.nan_to_num(m - xp.outer(m[ONE], m[ONE]), posinf=0, neginf=0)
        fit = xp.linalg.lstsq(covariance[CONTROLS, CONTROLS], covariance[CONTROLS, ENERGY])[0]
        return fit @ m[ONE, CONTROLS]

    offsets = (jackknife(xp.asarray, mean, shares) for mean in means[:, ONE, CONTROLS].T)
    controlled = use_controls & xp.array([abs(x) <= 4 * error for x, error in offsets]).all()

    def mean(m: Any) -> Any:
        return m[ONE, ENERGY] - xp.where(controlled, correction(m), 0)

    def cooled(m: Any) -> Any:
        return (m[ONE, ENERGY] - m[COLDER, ENERGY] / m[ONE, COLDER]) * (1 + t) / t

    value, noise = jackknife(mean, means, shares)
    halves = xp.stack([half.mean(axis=1) for half in xp.array_split(series, 2, axis=1)], axis=1)
    drift = jackknife(lambda m: xp.diff(arrays.each(mean, m))[0], halves, shares)
    errors = [
        noise,
        xp.maximum(drift.value**2 - (3 * drift.stderr) ** 2, 0) ** 0.5,
        replicates.disagreement(means[:, ONE, ENERGY], log_evidence),
        # A control that is off shows either lag or an unseen wall. Only lag would be corrected.
        xp.where(use_controls & ~controlled, correction(xp.tensordot(shares, means, 1)), 0),
    ]
    return Energies(
        Measurement.of(center + value, xp.linalg.norm(xp.array(errors))),
        jackknife(lambda m: m[ENERGY, ENERGY] - m[ONE, ENERGY] ** 2, means, shares),
        jackknife(cooled, means, shares),
        center + series[..., ONE, ENERGY],
    )
