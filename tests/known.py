"""Problems whose answers follow from mathematics alone."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

KEY = jax.random.key(0)


def squared_error(w, batch):
    x, y = batch
    return 0.5 * (x @ w - y) ** 2


class Regression(NamedTuple):
    fit: Any
    data: Any

    @property
    def nbeta(self):
        return len(self.data[0]) / math.log(len(self.data[0]))

    @property
    def hessian(self):
        x = self.data[0]
        return x.T @ x / len(x)

    def shares(self, localization, nbeta=None):
        """The loss's share of the curvature in each direction."""
        a = (nbeta or self.nbeta) * np.linalg.eigvalsh(self.hessian).clip(0)
        return a / (a + localization)

    def llc(self, localization=1.0, nbeta=None):
        return self.shares(localization, nbeta).sum() / 2


def regression(n=500, d=4, scales=1.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)) * scales
    y = x @ rng.normal(size=d) + rng.normal(size=n)
    return Regression(np.linalg.lstsq(x, y)[0], (x, y))


def linear_network_loss(layers, batch):
    x, y = batch
    for layer in layers:
        x = x @ layer
    return 0.5 * ((x - y) ** 2).sum(axis=1)


def deepest_linear_network(widths, rank, n):
    """Every layer is the identity on the first `rank` units and zero on the rest."""
    layers = [np.eye(a, b) * (np.arange(b) < rank) for a, b in itertools.pairwise(widths)]
    x = 5 * np.random.default_rng(0).normal(size=(n, widths[0]))
    return layers, (x, x @ np.linalg.multi_dot(layers))


def by_quadrature(potential, dimension, nbeta, localization):
    """The LLC at the origin, a zero of the potential, on a grid that is finest there."""
    t = np.linspace(-1, 1, 1501)
    line, step = 6 / math.sqrt(localization) * t**3, t**2
    axes, steps = (np.meshgrid(*[a] * dimension, sparse=True) for a in (line, step))
    energy = nbeta * potential(axes)
    weight = math.prod(steps) * np.exp(-energy - localization / 2 * sum(a**2 for a in axes))
    return (weight * energy).sum() / weight.sum()


def assert_right(estimate, answer):
    assert estimate.reliable, estimate
    assert estimate.stderr <= estimate.settings.precision * estimate.value
    assert abs(estimate.value - answer) <= 4 * estimate.stderr, (estimate, answer)


def problem_names(estimate):
    return {problem.name for problem in estimate.problems}
