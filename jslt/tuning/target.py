"""The local posterior of a user's problem, checked and ready to sample."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jslt.data import batches, checks, memory, parameters, trees
from jslt.data.losses import LossFn, as_array, per_example
from jslt.data.parameters import Frozen, Weights
from jslt.data.trees import PyTree
from jslt.posteriors.builders import Posterior, local_posterior
from jslt.posteriors.gradients import loss_gradient
from jslt.posteriors.priors import localizing_prior

DENSE_LIMIT = 512  # the most weights that get a dense preconditioner
LARGE = 50_000  # weights, beyond which memory counts, and two chains are enough
BATCH_ROWS = 256
STEP_ROWS = 1024  # enough to dwarf the cost of a step's noise, momentum and preconditioner
BATCH_ACTIVATIONS = 2**26  # numbers that one batch may keep for the backward pass


@dataclasses.dataclass
class Target:
    """A posterior over the sampled weights, and the count of the gradients spent on it."""

    posterior: Posterior  # its baseline is the loss of each row at the mode found so far
    center: Weights
    localization: float
    batch_size: int
    activations: int  # numbers that a row keeps for the backward pass
    gradients: int = 0  # each over one batch

    @property
    def dimension(self) -> int:
        return trees.size(self.center)

    @property
    def rows(self) -> int:
        return batches.row_count(self.posterior.data)

    @property
    def per_pass(self) -> int:
        return batches.batches_per_pass(self.posterior.data, self.batch_size)

    @property
    def nbeta(self) -> float:
        return float(self.posterior.nbeta)

    @property
    def bytes_per_row(self) -> int:
        return self.activations * trees.dtype(self.center).itemsize

    def localize(self, localization: float) -> None:
        self.localization = localization
        prior = localizing_prior(self.center, localization)
        self.posterior = dataclasses.replace(self.posterior, prior=prior)

    def rebase(self, position: Weights) -> None:
        """Pair every loss with the same row's at `position`."""
        plain = dataclasses.replace(self.posterior, baseline=None)
        baseline = _every_loss(plain, position, self.batch_size)
        self.posterior = dataclasses.replace(plain, baseline=baseline)


def prepare(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree,
    mask: PyTree,
    nbeta: float | None,
    batch_size: int | None,
) -> Target:
    """Check the problem. The target has no localization yet, and is based at the centre."""
    center, frozen = parameters.split(params, mask)
    if fault := checks.first_not_finite(center):
        raise ValueError(f"{fault}.")
    if data is not None:
        data = checks.clean_data(data, trees.dtype(center))
    loss = Partial(_loss_of_weights, trees.as_pytree(loss_fn), frozen)
    posterior = local_posterior(loss, center, data, nbeta=nbeta, localization=0.0)

    activations = _activations_per_row(posterior, center)
    if batch_size is None:
        wanted = STEP_ROWS if trees.size(center) <= DENSE_LIMIT else BATCH_ROWS
        most = min(wanted, max(BATCH_ACTIVATIONS // activations, 1))
        # Even batches waste no rows at the end of a pass.
        batch_size = math.ceil(batches.row_count(data) / batches.batches_per_pass(data, most))
    target = Target(posterior, center, 0.0, batches.rows_per_batch(data, batch_size), activations)
    memory.require(
        target.bytes_per_row * target.batch_size,
        f"A batch of {target.batch_size:,} rows",
        "Lower batch_size.",
    )
    if target.rows > 1:
        _check_rows_are_independent(target)
    target.rebase(center)
    losses = np.asarray(target.posterior.baseline)
    for row in np.flatnonzero(~np.isfinite(losses))[:1]:
        raise ValueError(f"The loss at params is {checks.spell(losses[row])}{_in_row(data, row)}.")
    return target


def explain_bad_gradient(target: Target) -> ValueError:
    """Find the first row, and its leaf, whose gradient at the centre is not finite."""

    @jax.jit
    def gradient(posterior: Posterior, weights: Weights, rows: jax.Array) -> Weights:
        return loss_gradient(posterior, weights, rows)[1]

    def fault(rows: Any) -> str | None:
        rows = np.broadcast_to(rows, target.batch_size)
        return checks.first_not_finite(gradient(target.posterior, target.center, rows))

    for first in range(0, target.rows, target.batch_size):
        batch = np.minimum(first + np.arange(target.batch_size), target.rows - 1)
        for row in batch if fault(batch) else ():
            if leaf := fault(row):
                where = _in_row(target.posterior.data, row)
                return ValueError(f"The gradient of the loss is not finite{where}: {leaf}.")
    return ValueError("The gradient of nbeta times the loss overflows at params.")


def _loss_of_weights(
    loss_fn: LossFn, frozen: Frozen, weights: Weights, *batch: PyTree
) -> jax.Array:
    # nβ magnifies any rounding, and accelerators round matrix products coarsely by default.
    with jax.default_matmul_precision("float32"):
        return loss_fn(frozen.merge(weights), *batch)


@partial(jax.jit, static_argnames="batch_size")
def _every_loss(posterior: Posterior, position: Weights, batch_size: int) -> jax.Array:
    def batch_losses(index: jax.Array) -> jax.Array:
        return posterior.losses(position, batches.ordered_rows(batch_size, index))

    indices = jnp.arange(batches.batches_per_pass(posterior.data, batch_size))
    return jax.lax.map(batch_losses, indices).ravel()[: batches.row_count(posterior.data)]


def _activations_per_row(posterior: Posterior, center: Weights) -> int:
    one, two = (trees.size(_backward_pass.eval_shape(posterior, center, rows)) for rows in (2, 3))
    return max(two - one, 1)


@partial(jax.jit, static_argnames="rows")
def _backward_pass(posterior: Posterior, weights: Weights, rows: int) -> list[jax.Array]:
    """The arrays that differentiation keeps."""
    pullback = jax.vjp(lambda w: posterior.losses(w, jnp.zeros(rows, int)), weights)[1]
    return jax.tree.leaves(pullback)


def _check_rows_are_independent(target: Target) -> None:
    count = min(max(target.batch_size, 2), target.rows, 8)
    rows = np.linspace(0, target.rows - 1, count).astype(np.int32)
    usual, regrouped = jax.device_get(_regrouped_losses(target.posterior, target.center, rows))
    rounding = 100 * np.finfo(usual.dtype).eps * np.abs(usual).max()
    with np.errstate(invalid="ignore"):
        tolerance = np.nan_to_num(rounding + 1e-2 * np.abs(usual - usual.mean()).mean())
    if not any(np.allclose(usual, x, rtol=1e-3, atol=tolerance, equal_nan=True) for x in regrouped):
        raise ValueError(
            "An example's loss depends on the rest of its batch, so batches do not estimate one "
            "mean loss. The usual causes are batch norm or dropout in training mode, shapes that "
            "broadcast to (batch, batch), and a mean over unequal numbers of tokens. Use "
            "evaluation mode and return one loss per example."
        )


@jax.jit
def _regrouped_losses(
    posterior: Posterior, center: Weights, rows: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Losses of a few rows, and what they should equal if each row stands alone."""

    def nudged(w: jax.Array) -> jax.Array:
        """Off the minimum, where the losses are more than rounding error."""
        return w * (1 + 0.1 * jnp.cos(jnp.arange(w.size, dtype=w.dtype)).reshape(w.shape))

    weights = jax.tree.map(nudged, center)
    batch = batches.take(posterior.data, rows)
    whole = as_array(posterior.loss_fn(weights, batch))
    losses = per_example(posterior.loss_fn, weights, batch)
    if whole.size == 1:  # `losses` came from one row at a time: their mean or their sum will do
        return whole.reshape(1), [losses.mean()[None], losses.sum()[None]]
    half = len(rows) // 2
    moved = posterior.losses(
        weights, jnp.concatenate([rows[:1].repeat(len(rows) - half), rows[:half]])
    )
    return losses[:half], [moved[-half:]]


def _in_row(data: PyTree, row: int) -> str:
    return "" if data is None else f" in row {row}"
