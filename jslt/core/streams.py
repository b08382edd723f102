"""Data that stays on the host or on disk, and reaches compiled code one batch at a time."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jslt.core.trees import PyTree, pytree_dataclass, static

MOST_AHEAD = 16  # batches that may wait in host memory, over all chains
CHUNK_BYTES, CHUNK_ROWS = 2**22, 4096  # the most that the host reads at a time


class Reader:
    """Reads rows in one thread of its own, so the source need not be thread-safe.

    Readers of the same `sources` in the same `form` are equal, so that they share compiled code.
    A `sampled` one is never read whole, so its rows are checked as they come. An error cannot pass
    through compiled code, so it waits for `raise_any_fault`.
    """

    def __init__(
        self,
        read: Callable[[np.ndarray], PyTree],
        rows: int,
        sources: list[Any],
        form: Any,
        sampled: bool,
    ) -> None:
        self.sampled, self.faults = sampled, list[ValueError]()
        self.read, self.rows, self.sources = read, rows, sources  # held, so that their ids last
        self.identity = tuple(map(id, sources)), rows, form, sampled
        self.first = read(np.zeros(1, int))
        self.thread, self.lock = ThreadPoolExecutor(1), threading.Lock()
        self.ahead: dict[bytes, Future[PyTree]] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reader) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def serve(self, rows: np.ndarray, upcoming: np.ndarray | None) -> PyTree:
        """Return `rows`, and start on the batch that will be wanted next."""
        rows = np.asarray(rows)
        if rows.size > 1 and (np.diff(rows) == 1).all():  # a pass goes on in order
            upcoming = (rows + rows.shape[-1]) * (rows.max() + 1 < self.rows)
        with self.lock:
            batch = self.ahead.pop(rows.tobytes(), None) or self._start(rows)
            if upcoming is not None and (upcoming := np.asarray(upcoming)).any():
                if upcoming.tobytes() not in self.ahead:
                    self.ahead[upcoming.tobytes()] = self._start(upcoming)
                if len(self.ahead) > MOST_AHEAD:
                    self.ahead.pop(next(iter(self.ahead))).cancel()
        if self.sampled and isinstance(error := batch.exception(), ValueError):
            self.faults.append(error)
            batch = self._start(0 * rows)
        return jax.tree.map(
            lambda x: _in_halves(x.reshape(rows.shape + x.shape[1:])), batch.result()
        )

    def chunks(self) -> Iterator[PyTree]:
        """All rows. If it is `sampled`, the first of them are a fair sample."""
        size = rows_per_chunk(self.first)
        order = np.random.default_rng(0).permutation if self.sampled else np.arange
        for rows in np.array_split(order(self.rows), -(-self.rows // size)):
            yield self._start(np.sort(rows)).result()

    def _start(self, rows: np.ndarray) -> Future[PyTree]:
        return self.thread.submit(self.read, np.minimum(rows.ravel(), self.rows - 1))


@pytree_dataclass
class Stream:
    """Stands in for the data in compiled code."""

    reader: Reader = static()
    upcoming: jax.Array | None = None

    def expecting(self, rows: jax.Array | None) -> "Stream":
        """A stream whose next `take` also starts to read `rows`. A wrong guess costs only time."""
        return dataclasses.replace(self, upcoming=rows)

    def take(self, rows: jax.Array) -> PyTree:
        first = self.reader.first
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(rows.shape + x.shape[1:], x.dtype),
            jax.tree.map(_in_halves, first),
        )
        served = jax.pure_callback(
            self.reader.serve, shapes, rows, self.upcoming, vmap_method="broadcast_all"
        )
        return jax.tree.map(
            lambda x, like: (
                jax.lax.bitcast_convert_type(x, like.dtype) if like.itemsize == 8 else x
            ),
            served,
            first,
        )


def rows_per_chunk(row: PyTree) -> int:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(row))
    return int(np.clip(CHUNK_BYTES // max(size, 1), 1, CHUNK_ROWS))


def is_sampled(data: PyTree) -> bool:
    return isinstance(data, Stream) and data.reader.sampled


def raise_any_fault(data: PyTree) -> None:
    if is_sampled(data) and data.reader.faults:
        raise data.reader.faults[0]


def _in_halves(array: np.ndarray) -> np.ndarray:
    """JAX rounds 64 bits from a callback that runs in a thread outside `jax.enable_x64`."""
    return np.ascontiguousarray(array)[..., None].view("uint32") if array.itemsize == 8 else array
