"""The local posterior of a user's problem, checked and ready to sample."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jslt.data import batches, checks, memory, parameters, sharding, trees
from jslt.data.losses import LossFn
from jslt.data.parameters import Frozen, Weights
from jslt.data.sources import open_data
from jslt.data.trees import PyTree
from jslt.posteriors.builders import Posterior, local_posterior
from jslt.posteriors.priors import localizing_prior
from jslt.tuning import faults
from jslt.tuning.programs import make_room, program
from jslt.tuning.progress import Report

DENSE_LIMIT = 512  # the most weights that get a dense preconditioner
LARGE = 50_000  # weights, beyond which memory counts, and two chains are enough
BATCH_ROWS = 256
STEP_ROWS, STEP_ACTIVATIONS = 1024, 2**23  # either is enough work for one step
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
    half_epsilon: float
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
    def least_batches(self) -> int:
        """Enough to dwarf the cost of a step's noise, momentum and preconditioner."""
        rows = min(STEP_ROWS, max(STEP_ACTIVATIONS, self.dimension) / self.activations)
        return min(round(rows / self.batch_size), 8) or 1

    @property
    def nbeta(self) -> float:
        return float(self.posterior.nbeta)

    @property
    def bytes_per_row(self) -> int:
        """On each device."""
        return self.activations * trees.dtype(self.center).itemsize // self.posterior.row_parts

    @property
    def is_split(self) -> bool:
        return any(map(sharding.is_split, self.center.values()))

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
    report: Report = lambda text, done: None,
    variant: Any = None,
) -> Target:
    """Check the problem. The target has no localization yet, and is based at the centre.

    `variant` stands for any other setting that will change the compiled code.
    """
    center, frozen = parameters.split(params, mask)
    if fault := checks.first_not_finite(center):
        raise ValueError(f"{fault}.")
    data = open_data(data, trees.dtype(center), on_progress=partial(report, "checking the data"))
    report("checking the problem", 0.0)
    loss = of_weights(loss_fn, frozen)
    make_room((loss, center, data), (variant, batch_size))
    posterior = local_posterior(loss, center, data, nbeta=nbeta, localization=0.0)

    activations = activations_per_row(posterior, center)
    if batch_size is None:
        wanted = STEP_ROWS if trees.size(center) <= DENSE_LIMIT else BATCH_ROWS
        room = BATCH_ACTIVATIONS
        if jax.default_backend() == "cpu":  # where larger batches make a row no cheaper
            room = min(room, max(2 * STEP_ACTIVATIONS, trees.size(center)))
        most = min(wanted, max(room // activations, 1))
        batch_size = batches.even_batch_size(data, most)
    batch_size = batches.rows_per_batch(data, batch_size)
    epsilon = half_epsilon(posterior, center)
    target = Target(posterior, center, frozen, 0.0, batch_size, activations, epsilon)
    memory.require(
        target.bytes_per_row * target.batch_size,
        f"A batch of {target.batch_size:,} rows",
        "Lower batch_size.",
    )
    faults.check_rows_are_independent(posterior, center, target.batch_size)
    target.rebase(center)
    faults.check_losses_are_finite(target.posterior)
    return target


def of_weights(function: LossFn, frozen: Frozen) -> Partial:
    """A function of the user's parameters, as one of the sampled weights."""
    return Partial(_loss_of_weights, trees.as_pytree(function), frozen)


def _loss_of_weights(
    loss_fn: LossFn, frozen: Frozen, weights: Weights, *batch: PyTree
) -> jax.Array:
    return loss_fn(frozen.merge(weights), *batch)


@program(static_argnames="batch_size")
def every_loss(posterior: Posterior, position: Weights, batch_size: int) -> jax.Array:
    return batches.over_all_rows(partial(posterior.losses, position), posterior.data, batch_size)


def half_epsilon(posterior: Posterior, center: Weights) -> float:
    """The largest ε of the half-precision types inside the loss; zero if there are none."""
    return _coarsest_grid(_backward_pass.trace(posterior, center, 2).jaxpr)


def _coarsest_grid(jaxpr: Any) -> float:
    grids = [0.0]
    for equation in jaxpr.eqns:
        types = [getattr(made.aval, "dtype", None) for made in equation.outvars]
        grids += [float(jnp.finfo(t).eps) for t in (jnp.bfloat16, jnp.float16) if t in types]
        inner = jax.tree.leaves(list(equation.params.values()))
        grids += [_coarsest_grid(part) for part in inner if hasattr(part, "eqns")]
    return max(grids)


def activations_per_row(posterior: Posterior, center: PyTree) -> int:
    unit = posterior.row_parts
    one, two = (trees.size(_backward_pass.eval_shape(posterior, center, k * unit)) for k in (2, 3))
    return max((two - one) // unit, 1)


@program(static_argnames="rows")
def _backward_pass(posterior: Posterior, weights: Weights, rows: int) -> list[jax.Array]:
    """The arrays that differentiation keeps."""
    pullback = jax.vjp(lambda w: posterior.losses(w, jnp.zeros(rows, int)), weights)[1]
    return jax.tree.leaves(pullback)
