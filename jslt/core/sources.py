"""Open a user's data: arrays, memory-mapped arrays, or sources that give a row for an index."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import arrays, batches, checks, memory, tables
from jslt.core.streams import Reader, Stream, rows_per_chunk
from jslt.core.trees import PyTree

RESIDENT_BYTES = 2**26  # of data on disk, up to which it is simply loaded
MOST_ROWS = 10**8  # beyond this, 32 random bits would draw rows unevenly


def open_data(
    data: PyTree,
    dtype: jnp.dtype,
    name: str = "data",
    on_progress: Callable[[float], None] = lambda share: None,
    sampled: bool = False,
) -> PyTree:
    """The checked data: on the device if it is small or was in memory and fits, else a `Stream`.

    `sampled` is as for a `Reader`.
    """
    if data is None or isinstance(data, Stream):
        return data
    data = tables.as_arrays(data, name)
    rows, leaves = checks.same_length(data, name), jax.tree.leaves(data)
    on_disk = any(checks.is_source(leaf) or isinstance(leaf, np.memmap) for leaf in leaves)
    on_host = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
    if not on_disk and on_host <= memory.device_capacity() / 4:
        return checks.clean_data(data, dtype, name)
    if rows > MOST_ROWS:
        raise ValueError(f"{name} has {rows:,} rows, and the limit is {MOST_ROWS:,}. Take fewer.")

    data = jax.tree.map(lambda leaf: leaf if checks.is_source(leaf) else np.asarray(leaf), data)
    first = read_rows(data, np.arange(1), name)
    types = jax.tree.map(np.asarray, checks.clean_data(first, dtype, name))
    row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(types))
    resident, kept = rows * row_bytes <= RESIDENT_BYTES, []
    for start, chunk in chunks(data, name) if resident or not sampled else ():
        on_progress(start / rows)
        _same_kind(first, chunk, name, start)
        checks.clean_data(chunk, dtype, name, first_row=start)
        kept += [chunk] * resident
    if resident:
        return checks.clean_data(jax.tree.map(lambda *x: np.concatenate(x), *kept), dtype, name)

    def read(rows: np.ndarray) -> PyTree:
        batch = read_rows(data, rows, name)
        if sampled:
            _same_kind(first, batch, name, rows.max())
        with arrays.quietly():
            cast = jax.tree.map(lambda x, kind: x.astype(kind.dtype, copy=False), batch, types)
        if sampled:
            jax.tree.map_with_path(partial(_check_cast, name, rows), batch, cast)
        return cast

    form = jax.tree.structure(types), np.dtype(dtype)
    return Stream(Reader(read, rows, leaves, form, sampled))


def chunks(data: PyTree, name: str = "data") -> Iterator[tuple[int, PyTree]]:
    """All rows on the host, a few at a time, each part with the number of its first row."""
    rows = checks.same_length(data, name)
    size = rows_per_chunk(read_rows(data, np.arange(1), name))
    for start in range(0, rows, size):
        yield start, read_rows(data, np.arange(start, min(start + size, rows)), name)


def rows_of(data: PyTree, rows: np.ndarray) -> PyTree:
    """Some distinct rows in rising order, of data that has been checked, in its own types."""
    if isinstance(data, Stream):
        return data.reader.read(rows)

    def of_leaf(leaf: Any) -> PyTree:
        if isinstance(leaf, jax.Array):
            return leaf if len(rows) == len(leaf) else batches.take(leaf, jnp.asarray(rows))
        return jax.tree.map(jnp.asarray, read_rows(leaf, rows))

    return jax.tree.map(of_leaf, tables.as_arrays(data))


def read_rows(data: PyTree, rows: np.ndarray, name: str = "data") -> PyTree:
    def read_leaf(leaf: Any) -> PyTree:
        if not checks.is_source(leaf):
            return (leaf if isinstance(leaf, jax.Array) else np.asarray(leaf))[rows]
        fetch = getattr(leaf, "__getitems__", lambda rows: [leaf[row] for row in rows])
        records = fetch(rows.tolist())
        if (gone := next((i for i, r in enumerate(records) if r is None), None)) is not None:
            raise ValueError(f"{name} has nothing in row {rows[gone]}. Filter it before use.")
        for record in jax.tree.leaves(records, lambda x: x is not records and _is_list(x)):
            tables.unmasked(record, name)
        try:
            return jax.tree.map(lambda *x: np.asarray(x), *records, is_leaf=_is_list)
        except ValueError as error:
            raise _unequal(name, rows.min(), rows.max()) from error

    return jax.tree.map(read_leaf, data)


def _check_cast(name: str, rows: np.ndarray, path: Any, given: Any, cast: np.ndarray) -> None:
    """In NumPy alone, since compiled code waits for it."""
    if (bad := ~np.isfinite(cast) if cast.dtype.kind in "fc" else cast != given).any():
        where = np.unravel_index(bad.argmax(), bad.shape)
        raise ValueError(
            f"{name}{jax.tree_util.keystr(path)} has {checks.spell(given[where])} in row "
            f"{rows[where[0]]}, which is no finite {cast.dtype}."
        )


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _same_kind(first: PyTree, chunk: PyTree, name: str, start: int) -> None:
    if checks.row_form(first) != checks.row_form(chunk):
        raise _unequal(name, 0, start)
    for one, many in zip(jax.tree.leaves(first), jax.tree.leaves(chunk), strict=True):
        if one.dtype.kind != "f" and many.dtype.kind == "f":
            raise ValueError(
                f"{name} has integers in row 0 where later rows have floats. Give it one type."
            )


def _unequal(name: str, first: int, last: int) -> ValueError:
    return ValueError(
        f"The rows of {name} differ in shape or in their fields, between rows {first} and {last}. "
        "Pad or cut them to one length."
    )
