"""A problem's losses in float64, which show what its own type rounds away."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jslt.core import batches, precision, sources
from jslt.core.builders import Posterior
from jslt.core.losses import LossFn, with_rounding
from jslt.core.parameters import Frozen, Weights
from jslt.core.tracing import is_tracing
from jslt.core.trees import PyTree
from jslt.core.weights import in_units
from jslt.runtime.programs import program


@dataclasses.dataclass(frozen=True)
class Reference:
    """On a device with no float64, it runs on the CPU.

    For a problem that is in float64 already, it is the loss plus an estimate of its rounding.
    """

    posterior: Posterior  # of some rows, with the values that the user gave
    rows: np.ndarray  # their places in the problem
    batch_size: int
    lift: Partial | None = None  # from the weights of a part to those that its loss takes

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        make_loss: Callable[[tuple[PyTree, ...]], Any],
        data: PyTree,
        most_rows: int,
        batch_size: int,
    ) -> "Reference":
        """`make_loss(example)` builds the loss anew, since arrays in it may have been rounded."""
        n = batches.row_count(posterior.data)
        rows = np.sort(np.random.default_rng(0).choice(n, min(most_rows, n), replace=False))
        already = precision.is_widened()
        with in_float64():
            data = None if data is None else _placed(sources.rows_of(data, rows))
            split = posterior.row_sharding if precision.has_float64() else None
            posterior = dataclasses.replace(posterior, data=data, baseline=None, row_sharding=split)
            loss = make_loss(posterior.example())
            loss = Partial(_plus_rounding, loss) if already else loss
            posterior = dataclasses.replace(posterior, loss_fn=loss)
            return cls(_placed(posterior), rows, batches.even_batch_size(data, batch_size))

    def of_part(self, frozen: Frozen, whole: Weights) -> "Reference":
        """For some of the weights, with nothing more to compile."""
        return dataclasses.replace(self, lift=Partial(_lifted, frozen, whole))

    def in_units(self, units: PyTree) -> "Reference":
        if self.lift is not None:
            return dataclasses.replace(self, lift=in_units(self.lift, units))
        loss = in_units(self.posterior.loss_fn, _placed(units))
        return dataclasses.replace(
            self, posterior=dataclasses.replace(self.posterior, loss_fn=loss)
        )

    def error(self, position: PyTree, losses: Any, used: int | None = None) -> jax.Array:
        """In the mean of the problem's `losses` at a position, or of the first `used` of them."""
        position = position if self.lift is None else self.lift(position)
        with in_float64():
            at, losses = _placed((position, losses))
            used = len(losses) if used is None else used
            error = partial(_error, batch_size=self.batch_size)
            return _kept_wide(error)(self.posterior, at, losses, self.rows, used)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    device = jax.default_device.value if precision.has_float64() else jax.devices("cpu")[0]
    with precision.widened(), jax.default_device(device):
        yield


def _kept_wide(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A `vmap` of a caller's loop or `jit` comes later, when float64 would be off again."""
    if not is_tracing():
        return function
    kept = jax.custom_batching.custom_vmap(function)

    @kept.def_vmap
    def batched(size: int, mapped: list[PyTree], *arguments: PyTree) -> tuple[jax.Array, bool]:
        leaves, structure = jax.tree.flatten(arguments)
        axes = tuple(0 if x else None for x in jax.tree.leaves(mapped))
        with in_float64():
            each = jax.vmap(
                lambda *own: function(*jax.tree.unflatten(structure, own)), axes, axis_size=size
            )
            return _kept_wide(each)(*leaves), True

    return kept


def _lifted(frozen: Frozen, whole: Weights, part: Weights) -> Weights:
    return whole | frozen.filled(part)


def _plus_rounding(loss_fn: LossFn, *arguments: PyTree) -> jax.Array:
    return jnp.add(*with_rounding(loss_fn, *arguments))


def _placed(tree: PyTree) -> PyTree:
    return tree if precision.has_float64() else jax.device_get(tree)


@program(brief=True, static_argnames="batch_size")
def _error(
    posterior: Posterior,
    position: PyTree,
    losses: jax.Array,
    rows: jax.Array,
    used: int,
    batch_size: int,
) -> jax.Array:
    exact, own = every_loss(posterior, position, batch_size), batches.take(losses, rows)
    kept = rows < used
    errors = jnp.where(kept & jnp.isfinite(exact), own - exact, 0) / kept.sum()
    # Chance errors would average out further over the rows that were left out.
    square = errors.sum() ** 2 - (1 - len(rows) / len(losses)) * (errors**2).sum()
    lost = (kept & (jnp.isfinite(exact) != jnp.isfinite(own))).any()
    return jnp.where(lost, jnp.inf, jnp.sqrt(jnp.maximum(square, 0))).astype("float32")


@program(static_argnames="batch_size")
def every_loss(posterior: Posterior, position: PyTree, batch_size: int) -> jax.Array:
    return batches.over_all_rows(partial(posterior.losses, position), posterior.data, batch_size)
