"""Problems for the comparison, with answers that owe nothing to jslt's samplers."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

from jslt.zoo import digits as digits_example
from scripts.peers import losses


@dataclasses.dataclass(eq=False)
class Problem:
    loss: str
    weights: list
    data: tuple
    localization: float
    solve: Callable  # (problem) -> the LLC, its error, and the mean loss at the mode
    batch_size: int = 256  # of the peers

    def __post_init__(self):
        self.weights, self.data = jax.device_put((self.weights, self.data))
        self.nbeta = len(self.data[0]) / math.log(len(self.data[0]))

    def loss_fn(self, weights, batch):
        return getattr(losses, self.loss)(jnp, weights, *batch)


def by_closed_form(problem):
    x, y = (np.float64(part) for part in problem.data)
    curvature = problem.nbeta * np.linalg.eigvalsh(x.T @ x / len(x))
    least = ((x @ np.linalg.lstsq(x, y)[0] - y) ** 2).mean() / 2
    return (curvature / (curvature + problem.localization)).sum() / 2, 0.0, least


def with_error(energies):
    blocks = np.reshape(energies[len(energies) // 5 :], (20, -1)).mean(axis=1)
    return blocks.mean(), stats.sem(blocks)


def by_gibbs(problem):
    """With the others held, a layer is Gaussian, with a Kronecker product as its precision."""
    rng, x = np.random.default_rng(0), np.float64(problem.data[0])
    root = np.linalg.cholesky(problem.nbeta * x.T @ x / len(x)).T
    centers = [np.float64(w) for w in problem.weights]
    layers, target, energies = list(centers), functools.reduce(np.matmul, centers, root), []
    for _ in range(10_000):
        for index, center in enumerate(centers):
            left = functools.reduce(np.matmul, layers[:index], root)
            right = functools.reduce(np.matmul, layers[index + 1 :], np.eye(center.shape[1]))
            (a, u), (b, v) = np.linalg.eigh(left.T @ left), np.linalg.eigh(right @ right.T)
            variance = 1 / (np.outer(a, b).clip(0) + problem.localization)
            force = u.T @ (left.T @ target @ right.T + problem.localization * center) @ v
            layers[index] = u @ rng.normal(variance * force, np.sqrt(variance)) @ v.T
        energies.append(((functools.reduce(np.matmul, layers, root) - target) ** 2).sum() / 2)
    return *with_error(energies), 0.0


def by_hmc(problem, trajectories=5000, size=1e-3):
    """blackjax's adjusted HMC on all the data, from the mode that SciPy finds."""
    center, unravel = ravel_pytree(problem.weights)

    def energy(w):
        return problem.nbeta * problem.loss_fn(unravel(w), problem.data).mean()

    def potential(w):
        return energy(w) + problem.localization / 2 * ((w - center) ** 2).sum()

    slope = jax.jit(jax.value_and_grad(potential))
    options = {"jac": True, "method": "L-BFGS-B", "tol": 1e-12}
    mode = jnp.asarray(
        optimize.minimize(lambda w: jax.tree.map(np.float64, slope(w)), center, **options).x
    )

    @jax.jit
    def move(key, state, size):
        steps = jax.random.randint(
            key, (), 1, 2 + (2.5 * problem.localization**-0.5 // size).astype(int)
        )
        kernel = blackjax.hmc.build_kernel()
        state, info = kernel(
            key, state, lambda w: -potential(w), size, jnp.ones_like(center), steps
        )
        return state, info.acceptance_rate, energy(state.position)

    state, energies = blackjax.hmc.init(mode, lambda w: -potential(w)), []
    for index, key in enumerate(jax.random.split(jax.random.key(0), trajectories)):
        state, accepted, found = move(key, state, size)
        size *= math.exp(0.05 * (float(accepted) - 0.7) * (index < trajectories // 10))
        energies.append(float(found))
    floor = float(energy(mode))
    value, error = with_error(energies)
    return value - floor, error, floor / problem.nbeta


def ill_conditioned():
    rng, n, d = np.random.default_rng(1), 16_000, 160
    x = rng.normal(size=(n, d)) * np.geomspace(2, 0.02, d) @ stats.ortho_group.rvs(d, 1, rng)
    y = x @ rng.normal(size=(d, 1)) + rng.normal(size=(n, 1))
    return Problem("linear_network", [np.linalg.lstsq(x, y)[0]], (x, y), 1.0, by_closed_form)


def tanh():
    rng, in_use = np.random.default_rng(2), np.arange(7) < 2
    weights = [rng.normal(size=(5, 7)) * in_use, 1.5 * in_use]
    x = rng.normal(size=(1200, 5))
    solve = functools.partial(by_hmc, trajectories=50_000)
    return Problem("tanh_network", weights, (x, np.tanh(x @ weights[0]) @ weights[1]), 25.0, solve)


def digits():
    _, params, data = digits_example.problem()
    layers = (layer for _, layer in sorted(params["params"].items()))
    weights = [layer[part] for layer in layers for part in ("kernel", "bias")]
    solve = functools.partial(by_hmc, trajectories=20_000)
    return Problem("classifier", weights, data, 100.0, solve)


def transformer():
    sys.path.append(str(Path(__file__).parents[2] / "experiments"))
    import induction_heads as experiment

    keys = jax.random.split(jax.random.key(0), 3)
    params, data = experiment.initial(keys[0]), experiment.sequences(keys[1], 256)
    params, _ = experiment.train(keys[2], params, experiment.OPTIMIZER.init(params), 0, 1280)
    solve = functools.partial(by_hmc, trajectories=1500, size=4e-3)
    problem = Problem("transformer", jax.tree.leaves(params), data, 1000.0, solve, batch_size=32)
    own = experiment.loss_fn(params, data).mean(axis=1)
    np.testing.assert_allclose(problem.loss_fn(problem.weights, data), own, atol=1e-4)
    return problem


def deep_linear(widths, rank, deepest):
    """At the deepest point every layer has the product's rank. At a generic one, only the first."""
    rng = np.random.default_rng(3)
    weights = [
        np.eye(a, b) * (np.arange(b) < rank)
        if deepest or not index
        else rng.normal(0, a**-0.5, (a, b))
        for index, (a, b) in enumerate(itertools.pairwise(widths))
    ]
    x = rng.normal(0, 5, (80_000, widths[0]))
    data = x, functools.reduce(np.matmul, weights, x)
    return Problem("linear_network", weights, data, 1.0, by_gibbs)


PROBLEMS = {
    "ill-conditioned": ill_conditioned,
    "tanh": tanh,
    "digits": digits,
    "transformer": transformer,
    "linear-generic": functools.partial(deep_linear, [28, 22, 32, 24, 26], 9, deepest=False),
    "linear-deepest": functools.partial(deep_linear, [18, 26, 28, 22], 4, deepest=True),
}
