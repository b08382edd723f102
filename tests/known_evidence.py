"""Bayesian models whose free energies follow from mathematics alone."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

import jslt

HALF_LOG_TAU = math.log(2 * math.pi) / 2


def normal_loss(w, batch):
    x, y = batch
    return (x @ w - y) ** 2 / 2 + HALF_LOG_TAU


class Conjugate(NamedTuple):
    """Linear regression with unit noise and a standard normal prior."""

    x: Any
    y: Any

    @classmethod
    def of(cls, n=300, d=3, seed=0):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n, d))
        return cls(x, x @ rng.normal(size=d) + rng.normal(size=n))

    @property
    def problem(self):
        return normal_loss, jslt.normal_prior(np.zeros(self.x.shape[1])), tuple(self)

    def first(self, n):
        return Conjugate(self.x[:n], self.y[:n])

    def posterior(self, beta=1.0):
        covariance = np.linalg.inv(beta * self.x.T @ self.x + np.eye(self.x.shape[1]))
        return beta * covariance @ self.x.T @ self.y, covariance

    def free_energy(self, beta=1.0):
        mean, covariance = self.posterior(beta)
        at_mean = beta * normal_loss(mean, self).sum() + mean @ mean / 2
        return at_mean - np.linalg.slogdet(covariance)[1] / 2

    def rows(self, other, beta=1.0):
        """For each row of `other`: −log E[exp(−ℓ)], E[ℓ] and Var[ℓ]."""
        mean, covariance = self.posterior(beta)
        miss, spread = other.y - other.x @ mean, (other.x @ covariance * other.x).sum(axis=1)
        predictive = -stats.norm.logpdf(miss, scale=np.sqrt(1 + spread))
        return predictive, (miss**2 + spread) / 2 + HALF_LOG_TAU, spread * (miss**2 + spread / 2)

    def total_loss(self, beta):
        return self.rows(self, beta)[1].sum()

    def wbic(self):
        return self.total_loss(1 / math.log(len(self.y)))


def on_a_grid(energy, reach=5.0):
    """F and the mean and variance of `energy((a, b))` under a standard normal prior on the plane.

    The grid is finest on the axes.
    """
    line = reach * np.linspace(-1, 1, 1200) ** 3
    log_mass = stats.norm.logpdf(line) + np.log(np.gradient(line))
    energies = energy((line[:, None], line))
    log_weight = np.add.outer(log_mass, log_mass) - energies
    weight = special.softmax(log_weight)
    mean = (weight * energies).sum()
    return -special.logsumexp(log_weight), mean, (weight * (energies - mean) ** 2).sum()


def assert_within_errors(found, answers):
    """Four standard errors, and the rounding of a float32 sum."""
    value, stderr = np.asarray(found.value), np.asarray(found.stderr)
    assert np.isfinite(stderr).all(), found
    margin = 4 * stderr + 1e-6 * np.abs(answers) + 1e-5
    assert (np.abs(value - answers) <= margin).all(), (found, answers)


def assert_right(result, answers):
    assert result.reliable, result
    assert np.max(result.stderr) <= result.settings.precision
    assert_within_errors(result, answers)
