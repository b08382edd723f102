"""One loss per example, whatever shape the user's function returns."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jslt.data import models, trees
from jslt.data.batches import row_count
from jslt.data.parameters import is_floating_array
from jslt.data.trees import PyTree

LossFn = Callable[..., jax.Array]


def at_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accelerators round float32 matrix products to 8 or 11 bits, and nβ would magnify that."""

    @functools.wraps(function)
    def precise(*arguments: Any, **named: Any) -> Any:
        with jax.default_matmul_precision("float32"):
            return function(*arguments, **named)

    return precise


@at_full_precision
def per_example(loss_fn: LossFn, params: PyTree, batch: PyTree) -> jax.Array:
    """The loss of each row, averaged over any tokens. A potential (`batch` is None) gives one."""
    if batch is None:
        value = as_array(loss_fn(params))
        if value.size != 1:
            raise ValueError(
                f"With data=None, loss_fn(params) must return one number, not shape {value.shape}."
            )
        return value.reshape(1)
    return per_token(loss_fn, params, batch).reshape(row_count(batch), -1).mean(axis=1)


def per_token(loss_fn: LossFn, params: PyTree, batch: PyTree) -> jax.Array:
    """An array with the batch as its first axis, and any further axes that `loss_fn` returns.

    A function that reduces its batch to one number is mapped over one-row batches, where a mean
    and a sum are the same thing.
    """
    rows = row_count(batch)
    shape = jax.eval_shape(lambda: as_array(loss_fn(params, batch))).shape
    if shape[:1] == (rows,):
        return as_array(loss_fn(params, batch))
    if any(length != 1 for length in shape):
        raise ValueError(
            f"loss_fn returned shape {shape} for a batch of {rows} rows. Return one loss per "
            "example, with the batch as the first axis, or their mean."
        )
    one_row_batches = jax.tree.map(lambda leaf: leaf[:, None], batch)
    return jax.vmap(lambda row: as_array(loss_fn(params, row)).reshape(()))(one_row_batches)


def in_bfloat16(loss_fn: LossFn) -> LossFn:
    """`loss_fn` on bfloat16 copies of its floating-point arguments.

    Positions, gradients and sums stay in float32, and the error bar covers the rounding.
    """
    return Partial(_in_bfloat16, trees.as_pytree(loss_fn))


def _in_bfloat16(loss_fn: LossFn, *arguments: PyTree) -> jax.Array:
    def narrow(leaf: PyTree) -> PyTree:
        return leaf.astype(jnp.bfloat16) if is_floating_array(leaf) else leaf

    tree, graph = models.take_apart(arguments[0])
    params = models.put_together(jax.tree.map(narrow, tree), graph)
    return loss_fn(params, *jax.tree.map(narrow, arguments[1:]))


def as_array(loss: object) -> jax.Array:
    if loss is None or isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"loss_fn returned a {type(loss).__name__}. Return the loss alone, as an array."
        )
    return jnp.asarray(loss, trees.dtype(loss))
