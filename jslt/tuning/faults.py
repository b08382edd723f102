"""Find what is wrong with a user's loss, and say where."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.data import batches, bits, checks
from jslt.data.losses import as_array
from jslt.data.parameters import Weights
from jslt.posteriors.builders import Posterior
from jslt.posteriors.gradients import loss_gradient
from jslt.tuning.programs import program


def check_losses_are_finite(posterior: Posterior) -> None:
    losses = np.asarray(posterior.baseline)
    if (bad := np.flatnonzero(~np.isfinite(losses))).size:
        raise ValueError(
            f"The loss at params is {checks.spell(losses[bad[0]])}{in_row(posterior, bad[0])}."
        )


def check_rows_are_independent(posterior: Posterior, center: Weights, batch_size: int) -> None:
    if not rows_are_independent(posterior, center, batch_size):
        raise ValueError(
            "An example's loss depends on the rest of its batch, so batches do not estimate one "
            "mean loss. The usual causes are batch norm or dropout in training mode, shapes that "
            "broadcast to (batch, batch), a mean over unequal numbers of tokens, and a summed "
            "loss with a term added once. Use evaluation mode and return one loss per example."
        )


def explain_bad_gradient(posterior: Posterior, center: Weights, batch_size: int) -> ValueError:
    """Find the first row, and its leaf, whose gradient at the centre is not finite."""

    def fault(rows: Any) -> str | None:
        return checks.first_not_finite(
            _gradient(posterior, center, np.broadcast_to(rows, batch_size))
        )

    n = batches.row_count(posterior.data)
    for first in range(0, n, batch_size):
        batch = np.minimum(first + np.arange(batch_size), n - 1)
        for row in batch if fault(batch) else ():
            if leaf := fault(row):
                return ValueError(
                    f"The gradient of the loss is not finite{in_row(posterior, row)}: {leaf}."
                )
    return ValueError("The gradient of nbeta times the loss overflows at params.")


@program()
def _gradient(posterior: Posterior, weights: Weights, rows: jax.Array) -> Weights:
    return loss_gradient(posterior, weights, rows)[1]


@program(static_argnames="batch_size")
def rows_are_independent(posterior: Posterior, center: Weights, batch_size: int) -> jax.Array:
    """Whether a few rows have the same losses in other company."""
    if (n := batches.row_count(posterior.data)) == 1:
        return jnp.array(True)
    count = min(max(batch_size, 2), n, 8)
    rows = jnp.asarray(np.linspace(0, n - 1, count + -count % posterior.row_parts), jnp.int32)
    weights = nudged(center)
    batch = posterior.batch(rows)
    returned = posterior.loss_fn(weights, batch)
    whole, losses = as_array(returned), posterior.losses(weights, rows)
    if whole.size == 1:  # `losses` came from one row at a time: their mean or their sum will do
        usual, regrouped = whole.reshape(1), [losses.mean()[None], losses.sum()[None]]
    else:
        half = len(rows) // 2
        others = jnp.concatenate([rows[:1].repeat(len(rows) - half), rows[:half]])
        usual, regrouped = losses[:half], [posterior.losses(weights, others)[-half:]]
    rounding = max(4 * float(jnp.finfo(jnp.result_type(returned, 1.0)).eps), 1e-5)
    tolerance = jnp.nan_to_num(rounding * jnp.abs(usual).max() + 1e-2 * losses.std())
    return jnp.array(
        [jnp.allclose(usual, x, 0, tolerance, equal_nan=True) for x in regrouped]
    ).any()


def nudged(weights: Weights) -> Weights:
    """Off the minimum, where the losses are more than rounding error."""
    shares = bits.near_normal(jax.random.key(0, impl="threefry2x32"), weights)
    return jax.tree.map(lambda w, share: w * (1 + 0.07 * share), weights, shares)


def in_row(posterior: Posterior, row: int) -> str:
    return "" if posterior.data is None else f" in row {row}"
