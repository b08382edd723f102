"""One loss per example, whatever shape the user's function returns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jslt.data import trees
from jslt.data.batches import row_count
from jslt.data.trees import PyTree

LossFn = Callable[..., jax.Array]


def per_example(loss_fn: LossFn, params: PyTree, batch: PyTree) -> jax.Array:
    """The loss of each row of the batch; a potential (`batch` is None) gives one value.

    Further axes, such as tokens, are averaged. A function that reduces its batch to one number
    is mapped over one-row batches, where a mean and a sum are the same thing.
    """
    if batch is None:
        value = as_array(loss_fn(params))
        if value.size != 1:
            raise ValueError(
                f"With data=None, loss_fn(params) must return one number, not shape {value.shape}."
            )
        return value.reshape(1)

    rows = row_count(batch)
    shape = jax.eval_shape(lambda: as_array(loss_fn(params, batch))).shape
    if shape[:1] == (rows,):
        return as_array(loss_fn(params, batch)).reshape(rows, -1).mean(axis=1)
    if any(length != 1 for length in shape):
        raise ValueError(
            f"loss_fn returned shape {shape} for a batch of {rows} rows. Return one loss per "
            "example, with the batch as the first axis, or their mean."
        )
    one_row_batches = jax.tree.map(lambda leaf: leaf[:, None], batch)
    return jax.vmap(lambda row: as_array(loss_fn(params, row)).reshape(()))(one_row_batches)


def as_array(loss: object) -> jax.Array:
    if loss is None or isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"loss_fn returned a {type(loss).__name__}. Return the loss alone, as an array."
        )
    return jnp.asarray(loss, trees.dtype(loss))
