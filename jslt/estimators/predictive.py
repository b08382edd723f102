"""Training loss, WAIC and their kin, from each example's moments over the posterior."""

import numpy as np

from jslt.estimators.averages import Measurement
from jslt.estimators.replicates import jackknife


def losses(moments: np.ndarray, shares: np.ndarray, beta: float) -> dict[str, Measurement]:
    """`moments` is (replicates, 3, rows): log E[exp(−ℓ)], E[ℓ] and Var[ℓ] of every row."""
    log_likelihood, mean, variance = moments.astype(float).swapaxes(0, 1)
    rows, alive = mean.shape[1], shares > 0
    with np.errstate(all="ignore"):
        top = log_likelihood[alive].max(axis=0, initial=-np.inf)
        means = np.stack([np.exp(log_likelihood - top), mean, variance + mean**2], axis=1)

    def training_loss(m: np.ndarray) -> float:
        return -(top + np.log(m[0])).mean()

    def fluctuation(m: np.ndarray) -> float:
        return beta * (m[2] - m[1] ** 2).sum() / 2

    statistics = {
        "mean_loss": lambda m: m[1].mean(),
        "training_loss": training_loss,
        "singular_fluctuation": fluctuation,
        "waic": lambda m: training_loss(m) + 2 * fluctuation(m) / rows,
    }
    return {name: jackknife(f, means, shares) for name, f in statistics.items()}
