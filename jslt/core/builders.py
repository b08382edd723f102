"""The posterior, and the three ways to build one."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import Partial

from jslt.core import batches, checks, likelihoods, sharding, sizes, tables, trees
from jslt.core.distributions import as_prior
from jslt.core.losses import LossFn, per_example
from jslt.core.priors import Prior, localizing_prior
from jslt.core.streams import Stream
from jslt.core.tracing import at_full_precision
from jslt.core.trees import PyTree, Scalar, pytree_dataclass, static


class Anchor(NamedTuple):
    """A position, with the mean loss of all rows there, and its gradient."""

    position: PyTree
    loss: jax.Array
    gradient: PyTree


@pytree_dataclass
class Posterior:
    """The log density  log prior(w) − nβ L(w),  up to its normalising constant.

    Call it with parameters for the exact value, or with parameters and a batch for an unbiased
    estimate. It is a pytree: pass it to `jit` or `vmap` as an argument, and new data, centres
    and temperatures reuse the compiled code.

    Example:
        >>> posterior = jslt.log_posterior(loss_fn, prior, data)
        >>> jax.grad(posterior)(params, (data[0][:10], data[1][:10])).shape
        (3,)
    """

    loss_fn: Partial
    prior: Prior
    data: PyTree
    nbeta: Scalar
    baseline: jax.Array | None = None
    """Per-example losses to subtract, so that the same rows cancel each other's noise."""
    row_sharding: NamedSharding | None = static(default=None)
    """A batch is split over the devices as the data's rows are."""
    heavy: jax.Array | None = None
    """Rows too rare and too weighty to be left to chance, padded with −1. All rows share their
    losses evenly, which keeps the mean and puts them in every batch."""
    dependent: bool = static(default=False)
    """A row's loss may read other rows, so the loss always sees all the data."""
    anchor: Anchor | None = None
    """Each row's tangent here gives way to the mean tangent, which keeps the mean and cancels most
    of a batch's noise nearby."""

    def __call__(self, params: PyTree, batch: PyTree = None) -> jax.Array:
        if batch is None:
            losses = self.losses(params)
        else:
            losses = per_example(self.loss_fn, params, tables.as_arrays(batch, "batch"))
        return self.prior.log_prob(params) - self.nbeta * losses.mean()

    def losses(self, params: PyTree, rows: jax.Array | None = None) -> jax.Array:
        """The losses of the given rows (all by default), less their baseline."""
        if (anchor := self.anchor) is None:
            return self._shared_losses(params, rows)
        shift = trees.add(params, -1.0, anchor.position)
        own = jax.jvp(lambda w: self._shared_losses(w, rows), (anchor.position,), (shift,))
        mean = anchor.loss + trees.dot(anchor.gradient, shift)
        return self._shared_losses(params, rows) - own[0] - own[1] + mean

    def _shared_losses(self, params: PyTree, rows: jax.Array | None) -> jax.Array:
        if self.heavy is None:
            return self._own_losses(params, rows)
        n = batches.row_count(self.data)
        rows = jnp.arange(n) if rows is None else rows
        both = self._own_losses(params, jnp.concatenate([rows, self.heavy.clip(0)]))
        shared = jnp.where(self.heavy >= 0, both[len(rows) :], 0).sum() / n
        return jnp.where((rows[:, None] == self.heavy).any(axis=1), 0, both[: len(rows)]) + shared

    def _own_losses(self, params: PyTree, rows: jax.Array | None) -> jax.Array:
        if self.dependent:
            losses = batches.take(per_example(self.loss_fn, params, self.data), rows)
        else:
            losses = sharding.whole(per_example(self.loss_fn, params, self.batch(rows)))
            losses = losses if rows is None else losses[: len(rows)]
        return losses if self.baseline is None else losses - batches.take(self.baseline, rows)

    @property
    def meshed(self) -> bool:
        return sharding.on_mesh(self)

    @property
    def row_parts(self) -> int:
        return sharding.parts(self.row_sharding)

    def batch(self, rows: jax.Array | None) -> PyTree:
        """The given rows, and as many more as it takes to split them evenly over the devices."""
        if rows is None or self.row_sharding is None:
            return batches.take(self.data, rows)
        batch = batches.take(self.data, jnp.pad(rows, (0, -len(rows) % self.row_parts)))
        mesh, (axes,) = self.row_sharding.mesh, self.row_sharding.spec
        return jax.tree.map(lambda leaf: sharding.lay_out(leaf, mesh, axes), batch)

    def example(self) -> tuple[PyTree, ...]:
        """The shapes of what the loss takes after the weights: a few rows, or nothing."""
        if self.data is None:
            return ()
        rows: Any = None if self.dependent else np.zeros(2 * self.row_parts, int)
        return (jax.eval_shape(lambda: self.batch(rows)),)

    def expecting(self, rows: Callable[[], jax.Array | None]) -> "Posterior":
        """Tell streamed data which rows will be wanted after the next ones."""
        if not isinstance(self.data, Stream):
            return self
        return dataclasses.replace(self, data=self.data.expecting(rows()))


def log_posterior(loss_fn: LossFn, prior: Prior, data: PyTree) -> Posterior:
    """log prior(w) − n L(w), where L is the mean of `loss_fn` over the n rows of `data`.

    Example:
        >>> posterior = jslt.log_posterior(loss_fn, prior, data)
        >>> np.allclose(posterior(params), prior.log_prob(params) - loss_fn(params, data).sum())
        True
    """
    return tempered_posterior(loss_fn, prior, data, 1.0)


def tempered_posterior(loss_fn: LossFn, prior: Prior, data: PyTree, beta: Scalar) -> Posterior:
    """log prior(w) − nβ L(w). β tempers the likelihood alone. With no data, n is 1.

    Example:
        >>> print(jslt.tempered_posterior(loss_fn, prior, data, beta=0.5).nbeta)
        50.0
    """
    prior = as_prior(prior)
    prior = Prior(Partial(at_full_precision, prior.log_prob), prior.sample, prior.bounded)
    data = tables.as_arrays(data)
    return _build(loss_fn, prior, data, _rows(data) * beta)


def local_posterior(
    loss_fn: LossFn,
    center: PyTree,
    data: PyTree = None,
    *,
    nbeta: Scalar | None = None,
    localization: PyTree = None,
    radius: Scalar | None = None,
    labels: str = "data",
) -> Posterior:
    """−nβ L(w) − (γ/2)‖w − center‖². The settings are those of `estimate_llc`, and may be traced.

    One of `localization` and `radius` is required.

    Example:
        >>> print(f"{jslt.local_posterior(loss_fn, params, data, localization=1.0).nbeta:.1f}")
        21.7

    References:
        Lau et al. (2023).
    """
    checks.one_hold(localization, radius, required=True)
    rows = _rows(data := tables.as_arrays(data))
    if nbeta is None:
        if data is None:
            raise ValueError("nbeta is required when data is None: there is no n to take it from.")
        if rows == 1:
            raise ValueError("data has one row, so the default nbeta, n / log n, is infinite.")
        nbeta = rows / math.log(rows)
    loss_fn = likelihoods.with_labels(loss_fn, labels, center)
    posterior = _build(loss_fn, localizing_prior(center, localization), data, nbeta)
    if radius is None:
        return posterior
    radius = checks.positive_if_known("radius", radius)
    found = sizes.leaf_sizes(posterior, trees.widen(center), min(rows, 256))
    localization = jax.tree.map(lambda size: (radius * size) ** -2, found)
    return dataclasses.replace(posterior, prior=localizing_prior(center, localization))


def _rows(data: PyTree) -> int:
    return 1 if data is None else checks.same_length(data)


def _build(loss_fn: LossFn, prior: Prior, data: PyTree, nbeta: Scalar) -> Posterior:
    loss_fn = trees.as_pytree(likelihoods.for_data(loss_fn, data))
    return Posterior(loss_fn, prior, data, nbeta, None, sharding.of_rows(data))
