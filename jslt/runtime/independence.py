"""Check that a loss is a mean or a sum of independent rows, so that batches can estimate it."""

import dataclasses
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import batches, bits, sharding, tracing, trees
from jslt.core.builders import Posterior
from jslt.core.losses import as_array
from jslt.core.trees import PyTree
from jslt.runtime.programs import program
from jslt.samplers.chains import for_each_chain

GROUP = 8  # rows. In a small batch, one row with a weight of its own stands out
MOST_BATCHES = 1024  # that are compared for a loss of one number, since such a row may be rare
FEW_BATCHES, FEW_GROUPS = 4, 64  # for a loss of each row, whose faults are those of its code
NUDGE = 3e-5  # of the weights: enough to round everything anew, and too little to show curvature

CURES = (
    "Return one loss per example that reads only its own row. The usual causes: batch norm or "
    "dropout in training mode (use evaluation mode), shapes that broadcast to (batch, batch), a "
    "division by the batch's size, and rows that read their neighbours (store each row's lagged "
    "values beside it: data = (y[1:], y[:-1]) ).",
    "The batch's value is not the mean of its rows' values. For a mean over unpadded tokens or "
    "with class weights, return each row's weighted sum, divided by the mean weight of a row in "
    "all the data: (losses * weights).reshape(len(weights), -1).sum(1) / (all_weights.sum() / n). "
    "Batch norm needs evaluation mode, and a row that reads its neighbours needs their values in "
    "the data. Any other loss can close over its rows, with data=None and nbeta.",
    "The batch's value is not the sum of its rows' values, as in a summed loss with a penalty that "
    "is added once. Return one loss per example, and add penalty / n to each, where n counts all "
    "the rows. A row that reads its neighbours needs their values in the data.",
)


def check_rows(
    posterior: Posterior, center: PyTree, batch_size: int, epsilon: float, name: str = "loss"
) -> None:
    """`epsilon` is that of any half-precision type inside the loss."""
    if fault := fault_in_rows(posterior, center, batch_size, epsilon):
        refuse_rows(fault, name)


def refuse_rows(fault: Any, name: str = "loss") -> NoReturn:
    raise ValueError(
        f"An example's {name} depends on the rest of its batch, so batches do not estimate one "
        f"mean. {CURES[int(fault) - 1]}"
    )


def is_sequential(posterior: Posterior, position: PyTree) -> bool:
    """Whether it has a loss for each row, which but for a few does not read the later rows."""
    count = batches.row_count(posterior.data)
    whole, half = _with_half(posterior, position, count // 2)
    if whole.shape != (count,) or half.shape != (count // 2,):
        return False
    whole = np.asarray(whole)[: len(half)]
    close = np.isclose(half, whole, rtol=1e-4, atol=1e-5 * np.median(abs(whole)))
    return bool(close.mean() >= 0.9 or (~close).sum() <= 1 < close.sum())


@program(static_argnames="rows")
def _with_half(posterior: Posterior, position: PyTree, rows: int) -> list[jax.Array]:
    parts = posterior.data, posterior.batch(jnp.arange(rows))
    return [as_array(posterior.loss_fn(position, part)) for part in parts]


def fault_in_rows(
    posterior: Posterior, center: PyTree, batch_size: int, epsilon: float, most: int = MOST_BATCHES
) -> Any:
    """Zero, or the number of a cure. It reads rows in order, then shuffled in small groups."""
    if (n := batches.row_count(posterior.data)) == 1 or posterior.dependent:
        return 0
    posterior = dataclasses.replace(posterior, baseline=None)
    size, parts = batch_size, posterior.row_parts
    group = math.ceil((GROUP if size > GROUP else 2 + (size == 2)) / parts) * parts
    returned = jax.eval_shape(lambda f, *x: f(*x), posterior.loss_fn, center, *posterior.example())
    reduced = trees.size(returned) == 1
    count = min(math.ceil(n / size), most if reduced else FEW_BATCHES)
    ordered = np.linspace(0, n - size, count).round()[:, None].astype(np.int32) + np.arange(size)
    groups = math.ceil(ordered.size / group)
    lanes = max(size // group, 1) if reduced else 1
    shape = math.ceil((groups if reduced else min(groups, FEW_GROUPS)) / lanes), lanes, group
    shuffled = np.resize(np.random.default_rng(0).permutation(ordered.size), shape)
    if reduced:  # one more group, of one row: a mean of any kind gives that row's own value
        shuffled = np.concatenate([np.zeros_like(shuffled[:1]), shuffled])
    return _compare(posterior, center, ordered, shuffled, epsilon, reduced=reduced)


@program(brief=True, static_argnames="reduced")
def _compare(
    posterior: Posterior,
    center: PyTree,
    ordered: jax.Array,
    shuffled: jax.Array,
    epsilon: float,
    reduced: bool,
) -> jax.Array:
    """`shuffled` indexes `ordered`, where a `reduced` loss is read one row at a time."""

    def misfits(position: PyTree) -> tuple[jax.Array, jax.Array]:
        signs = bits.signs(jax.random.key(0, impl="threefry2x32"), position)

        def in_order(side: jax.Array) -> jax.Array:
            step = side * jnp.maximum(NUDGE, epsilon)
            at = jax.tree.map(lambda w, s: (w * (1 + step * s)).astype(w.dtype), position, signs)
            return jax.lax.map(lambda rows: posterior.losses(at, rows), ordered).ravel()

        def in_group(rows: jax.Array) -> jax.Array:
            if not reduced:
                return posterior.losses(position, rows)
            value = tracing.at_full_precision(posterior.loss_fn, position, posterior.batch(rows))
            return sharding.whole(as_array(value)).reshape(())

        own, up, down = jax.lax.map(in_order, jnp.array([0, 1, -1]))
        rows = batches.take(ordered.ravel(), shuffled)
        together = jax.lax.map(lambda lanes: for_each_chain(in_group, lanes), rows)
        grid = 32 * jnp.finfo(own.dtype).eps + 4 * epsilon
        noise = 8 * jnp.abs(up + down - 2 * own) + grid * jnp.abs(own)
        typical = jnp.sqrt(jnp.nanmean(jnp.where(jnp.isfinite(noise), noise, jnp.nan) ** 2))
        own, slack = batches.take((own, noise + 2 * typical), shuffled)
        readings = [(own, slack)]
        if reduced:
            readings = [(own.mean(-1), slack.mean(-1)), (own.sum(-1), slack.sum(-1))]
        wrong = [
            (jnp.abs(together - value) > allowed) | (jnp.isnan(value) != jnp.isnan(together))
            for value, allowed in readings
        ]
        return jnp.array([groups.any() for groups in wrong]), wrong[0][0].any()

    both = jax.tree.map(lambda *x: jnp.stack(x), center, off_center(center))
    wrong, no_mean = jax.lax.map(misfits, both)
    return jnp.where(wrong.any(axis=0).all(), 2 + no_mean.any() if reduced else 1, 0)


@program()
def off_center(weights: PyTree) -> PyTree:
    """A fixed point nearby, where no weight is zero and the losses are more than rounding."""

    def nudged(tree: PyTree) -> PyTree:
        shares = bits.near_normal(jax.random.key(0, impl="threefry2x32"), tree)
        return jax.tree.map(lambda w, share: w * (1 + 0.07 * share), tree, shares)

    return jax.tree.map(
        lambda w, moved: jnp.where(w == 0, nudged(jnp.full_like(w, 0.1)), moved),
        weights,
        nudged(weights),
    )
