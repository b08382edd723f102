"""The local posterior of a user's problem, checked and ready to sample."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jslt.data import batches, checks, memory, parameters, trees
from jslt.data.losses import LossFn
from jslt.data.parameters import Frozen, Weights
from jslt.data.trees import PyTree
from jslt.posteriors.builders import Posterior, local_posterior
from jslt.posteriors.priors import localizing_prior
from jslt.tuning import faults
from jslt.tuning.programs import program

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
    frozen: Frozen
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
        baseline = every_loss(plain, position, self.batch_size)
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

    activations = activations_per_row(posterior, center)
    if batch_size is None:
        wanted = STEP_ROWS if trees.size(center) <= DENSE_LIMIT else BATCH_ROWS
        most = min(wanted, max(BATCH_ACTIVATIONS // activations, 1))
        batch_size = batches.even_batch_size(data, most)
    batch_size = batches.rows_per_batch(data, batch_size)
    target = Target(posterior, center, frozen, 0.0, batch_size, activations)
    memory.require(
        target.bytes_per_row * target.batch_size,
        f"A batch of {target.batch_size:,} rows",
        "Lower batch_size.",
    )
    faults.check_rows_are_independent(posterior, center, target.batch_size)
    target.rebase(center)
    faults.check_losses_are_finite(target.posterior)
    return target


def _loss_of_weights(
    loss_fn: LossFn, frozen: Frozen, weights: Weights, *batch: PyTree
) -> jax.Array:
    # nβ magnifies any rounding, and accelerators round matrix products coarsely by default.
    with jax.default_matmul_precision("float32"):
        return loss_fn(frozen.merge(weights), *batch)


@program(static_argnames="batch_size")
def every_loss(posterior: Posterior, position: Weights, batch_size: int) -> jax.Array:
    def batch_losses(index: jax.Array) -> jax.Array:
        return posterior.losses(position, batches.ordered_rows(batch_size, index))

    indices = jnp.arange(batches.batches_per_pass(posterior.data, batch_size))
    return jax.lax.map(batch_losses, indices).ravel()[: batches.row_count(posterior.data)]


def activations_per_row(posterior: Posterior, center: PyTree) -> int:
    one, two = (trees.size(_backward_pass.eval_shape(posterior, center, rows)) for rows in (2, 3))
    return max(two - one, 1)


@program(static_argnames="rows")
def _backward_pass(posterior: Posterior, weights: Weights, rows: int) -> list[jax.Array]:
    """The arrays that differentiation keeps."""
    pullback = jax.vjp(lambda w: posterior.losses(w, jnp.zeros(rows, int)), weights)[1]
    return jax.tree.leaves(pullback)
