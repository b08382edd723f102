"""Which rows of the data a gradient sees."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jslt.core import bits, sharding
from jslt.core.streams import Stream
from jslt.core.trees import PyTree, pytree_dataclass, static


@pytree_dataclass
class Observations:
    """The data of a model that holds its own observations: the numbers of its terms."""

    rows: Any
    count: int = static()
    digest: str | None = static()  # of the observed values, if they are known
    in_order: bool = static(default=False)  # it is only ever read whole
    separable: bool = static(default=False)  # a row's term can be had without the others

    def are_like(self, other: "Observations") -> bool:
        digests = {self.digest, other.digest} - {None}
        return self.count == other.count and len(digests) < 2


def row_count(data: PyTree) -> int:
    """The length of the data's leading axis. A potential, with no data, counts as one row."""
    if isinstance(data, Stream):
        return data.reader.rows
    return 1 if data is None else jax.tree.leaves(data)[0].shape[0]


def rows_per_batch(data: PyTree, batch_size: int | None) -> int:
    return min(batch_size or row_count(data), row_count(data))


def batches_per_pass(data: PyTree, batch_size: int | None) -> int:
    return math.ceil(row_count(data) / rows_per_batch(data, batch_size))


def even_batch_size(data: PyTree, most: int) -> int:
    """The size that wastes the fewest rows at the end of a pass."""
    return math.ceil(row_count(data) / batches_per_pass(data, most))


def take(data: PyTree, rows: jax.Array | None) -> PyTree:
    """The given rows of every leaf; `None` stands for all of them."""
    if isinstance(data, Stream):
        return data.take(jnp.arange(row_count(data)) if rows is None else jnp.asarray(rows))
    if rows is None:
        return data
    arrays = jax.tree.map(jnp.asarray, data)
    return jax.tree.map(lambda x: x.at[rows].get(mode="clip", **sharding.gathered(x)), arrays)


def random_rows(
    key: jax.Array, data: PyTree, batch_size: int | None, index: int | jax.Array = 0
) -> jax.Array | None:
    """The key's `index`-th batch, drawn with replacement so that row order cannot matter."""
    if batch_size is None or batch_size >= row_count(data):
        return None
    drawn = bits.words(key, bits.ROWS, index * batch_size, batch_size)
    return (drawn % row_count(data)).astype(jnp.int32)


def over_all_rows(function: Callable[[jax.Array], PyTree], data: PyTree, size: int) -> PyTree:
    """`function(rows)` for one batch after another, joined into a result for each row."""
    indices = jnp.arange(batches_per_pass(data, size))
    results = jax.lax.map(lambda index: function(ordered_rows(size, index)), indices)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: row_count(data)], results)


def ordered_rows(batch_size: int, index: int | jax.Array) -> jax.Array:
    """The `index`-th batch of a pass. The last one may run past the end, where `take` clips."""
    return (index * batch_size + jnp.arange(batch_size)).astype(jnp.int32)
