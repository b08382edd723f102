"""The local posterior of a user's problem, checked and ready to sample."""

import dataclasses
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import (
    batches,
    checks,
    jaxprs,
    likelihoods,
    memory,
    parameters,
    precision,
    sharding,
    tracing,
    trees,
)
from jslt.core.builders import Posterior, local_posterior
from jslt.core.losses import LossFn
from jslt.core.parameters import Frozen, Weights
from jslt.core.priors import localizing_prior
from jslt.core.sources import open_data
from jslt.core.streams import Stream, is_sampled, raise_any_fault
from jslt.core.trees import PyTree
from jslt.core.weights import Split, in_units, split_by_use, split_with
from jslt.runtime import faults
from jslt.runtime.devices import on_cpu, step_work
from jslt.runtime.driver import Report
from jslt.runtime.independence import check_rows
from jslt.runtime.programs import make_room, program
from jslt.runtime.reference import Reference, every_loss

DENSE_LIMIT = 512  # the most weights that get a dense preconditioner
LARGE = 50_000  # weights, beyond which memory counts, and two chains are enough
BATCH_ROWS, MOST_ROWS = 256, 2**15
STEP_ROWS, STEP_ACTIVATIONS = 1024, 2**18  # either is enough work for one step
FEWEST_ROWS, FEWEST_TOKENS = 32, 64  # of a batch on a CPU. Either is enough
CPU_ACTIVATIONS = 2**24  # the most of such a batch
BATCH_ACTIVATIONS = 2**26  # numbers that one batch may keep for the backward pass
SAMPLED_BATCHES = 16
OUTLIER = 50  # times the mean row's curvature
REFERENCE_WORK = 2**24  # rows × numbers a row, that are compared with float64


@dataclasses.dataclass(frozen=True)
class Target:
    """A posterior over the sampled weights, and what is known of its cost and its rounding."""

    posterior: Posterior  # its baseline is the loss of each row at the mode found so far
    center: Weights
    frozen: Frozen
    fixed: frozenset[str]  # as in a `Split`
    localization: float
    batch_size: int
    activations: int  # numbers that a row keeps for the backward pass
    half_epsilon: float
    reference: Reference | None = None
    loss_fn: Any = None  # of the user's parameters, with its labels
    own_labels: bool = False  # then the centre is the mode
    units: Weights | None = None  # the user's weights are these times those that are sampled
    unit: float = 1.0  # the width of a radius of one
    plain: Posterior | None = None  # with the user's loss and data, if `posterior` has a shortcut
    shortcuts: Any = None  # what made it
    shortlisted: bool = False  # then its losses are not quite the user's

    @property
    def given(self) -> Posterior:
        return self.plain or self.posterior

    @property
    def dimension(self) -> int:
        return trees.size(self.center)

    @property
    def split(self) -> Split:
        return Split(self.center, self.frozen, self.given.loss_fn, self.fixed)

    @property
    def rows(self) -> int:
        return batches.row_count(self.posterior.data)

    @property
    def per_pass(self) -> int:
        return batches.batches_per_pass(self.posterior.data, self.batch_size)

    @property
    def least_batches(self) -> int:
        """Enough to dwarf the cost of a step's noise, momentum and preconditioner."""
        rows = _step_rows(self.dimension, self.activations)
        return min(round(rows / self.batch_size), 8) or 1

    @property
    def row_work(self) -> int:
        return max(self.dimension, self.activations)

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

    @property
    def localizations(self) -> Any:
        """In the user's units: one number, or an entry for each leaf by its path."""
        if self.units is None:
            return self.localization
        each = {k: self.localization / np.float64(x) ** 2 for k, x in self.units.items()}
        return {path: x if np.ndim(x) else float(x) for path, x in each.items()}

    def in_units(self, units: Weights) -> "Target":
        """A lone leaf needs no change of units, but only another localization."""
        if trees.size(units) == len(self.center) == 1:
            return dataclasses.replace(self, unit=np.asarray(jax.tree.leaves(units)[0]).item())
        units = jax.tree.map(jnp.asarray, units)
        return dataclasses.replace(
            self.with_posterior(loss_fn=in_units(self.posterior.loss_fn, units)),
            center=over(self.center, units),
            reference=self.reference and self.reference.in_units(units),
            units=units,
            plain=self.plain
            and dataclasses.replace(self.plain, loss_fn=in_units(self.plain.loss_fn, units)),
        )

    def at_radius(self, radius: float) -> "Target":
        return self.localized((radius * self.unit) ** -2)

    def localized(self, localization: float) -> "Target":
        localization = float(localization)  # or its type would compile anew
        target = self.with_posterior(prior=localizing_prior(self.center, localization))
        return dataclasses.replace(target, localization=localization)

    def rebased(self, position: Weights) -> "Target":
        """Pair every loss with the same row's at `position`."""
        return self.with_posterior(baseline=self.losses(position))

    def with_posterior(self, **fields: Any) -> "Target":
        return dataclasses.replace(self, posterior=dataclasses.replace(self.posterior, **fields))

    @property
    def sample(self) -> np.ndarray | None:
        """The rows that stand for a stream that is never read whole."""
        if not is_sampled(self.posterior.data):
            return None
        count = min(SAMPLED_BATCHES * self.batch_size, self.rows)
        return np.sort(np.random.default_rng(0).choice(self.rows, count, replace=False))

    def losses(self, position: Weights, rows: np.ndarray | None = None) -> jax.Array:
        """Of every row. Those outside `rows`, or else outside any `sample`, read zero."""
        plain = dataclasses.replace(self.posterior, baseline=None, heavy=None)
        if rows is None and (rows := self.sample) is None:
            return every_loss(plain, position, self.batch_size)
        return _some_losses(plain, position, rows, self.batch_size)

    def inner_rounding(self, positions: Iterable[Weights]) -> float:
        """Of the energy, as the reference shows it."""
        if self.reference is None:
            return 0.0
        rows = None if self.is_quick and self.sample is None else self.reference.rows
        errors = [float(self.reference.error(at, self.losses(at, rows))) for at in positions]
        return self.nbeta * math.hypot(*errors) / math.sqrt(len(errors))

    @property
    def is_quick(self) -> bool:
        """Whether a pass over the data costs little more than the reference does."""
        return self.rows * self.row_work <= 16 * REFERENCE_WORK


def prepare(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree,
    mask: PyTree,
    nbeta: float | None,
    batch_size: int | None,
    report: Report = lambda text, done: None,
    variant: Any = None,
    buffers: bool = False,
    labels: str = "data",
) -> Target:
    """Check the problem. The target has no localization yet, and is based at the centre.

    `variant` stands for any other setting that will change the compiled code. `buffers` is that of
    `split_by_use`.
    """
    tracing.refuse_tracing("fixed_cost_llc or llc_algorithm")
    dtype = trees.dtype(parameters.split(params, mask)[0])
    shown = partial(report, "checking the data")
    given, data = data, open_data(data, dtype, on_progress=shown, sampled=labels == "own")
    loss_fn = likelihoods.with_labels(likelihoods.for_data(loss_fn, data), labels, params)
    report("checking the problem", 0.0)
    posterior, split = open_problem(loss_fn, params, data, mask, nbeta, buffers)
    center, frozen = split.center, split.frozen
    if fault := checks.first_not_finite(center):
        raise ValueError(f"{fault}.")
    make_room((split.loss, center, data), (variant, batch_size))

    activations = activations_per_row(posterior, center)
    if batch_size is None:
        batch_size = default_batch_size(posterior, center, activations)
    batch_size = batches.rows_per_batch(data, batch_size)
    epsilon = half_epsilon(split.loss)
    target = Target(posterior, center, frozen, split.fixed, 0.0, batch_size, activations, epsilon)
    memory.require(
        target.bytes_per_row * target.batch_size,
        f"A batch of {target.batch_size:,} rows",
        "Lower batch_size.",
    )
    try:
        check_rows(posterior, center, batch_size, epsilon)
        target = target.rebased(center)
        faults.check_losses_are_finite(target.posterior)
        if not buffers:
            faults.check_gradient_is_true(posterior, center, batch_size)
    finally:  # a bad row of a stream would be the cause of any other fault
        raise_any_fault(data)
    return dataclasses.replace(
        target,
        reference=reference_for((loss_fn, params, given, mask), posterior, split, batch_size),
        loss_fn=loss_fn,
        own_labels=labels == "own",
    )


@program()
def over(weights: Weights, units: Weights) -> Weights:
    return jax.tree.map(lambda w, unit: (w / unit).astype(w.dtype), weights, units)


def _step_rows(dimension: int, activations: int, fewest: int = 1) -> int:
    """On a CPU. A dense preconditioner costs as much as d rows."""
    most = STEP_ROWS if dimension <= DENSE_LIMIT else BATCH_ROWS
    return min(most, max(max(STEP_ACTIVATIONS, 4 * dimension) // activations, fewest))


@program(static_argnames="size")
def _some_losses(posterior: Posterior, position: Weights, rows: jax.Array, size: int) -> jax.Array:
    """Zero for the other rows."""
    found = batches.over_all_rows(lambda i: posterior.losses(position, rows[i]), rows, size)
    return jnp.zeros(batches.row_count(posterior.data), found.dtype).at[rows].set(found)


def default_batch_size(posterior: Posterior, center: Weights, activations: int) -> int:
    dimension = trees.size(center)
    if on_cpu():  # where larger batches make a row no cheaper
        losses = jax.eval_shape(
            lambda f, *x: f(*x), posterior.loss_fn, center, *posterior.example()
        )
        tokens = trees.size(losses) / 2 if activations > LARGE else 1
        fewest = min(FEWEST_ROWS, math.ceil(FEWEST_TOKENS / tokens))
        wanted = _step_rows(dimension, activations, fewest)
        room = min(BATCH_ACTIVATIONS, max(CPU_ACTIVATIONS, dimension))
    else:  # eight chains fill the device, and two fit in it
        wanted = int(np.clip(step_work() // (8 * activations), BATCH_ROWS, MOST_ROWS))
        room = int(memory.device_capacity()) // 64
    return batches.even_batch_size(posterior.data, min(wanted, max(room // activations, 1)))


@precision.widening
def check_problem(loss_fn: LossFn, params: PyTree, data: PyTree, mask: PyTree) -> None:
    """For a caller that wraps the loss row by row, which would hide its faults."""
    prepare(loss_fn, params, data, mask, 1.0, None, buffers=True)


def open_problem(
    loss_fn: LossFn, params: PyTree, data: PyTree, mask: PyTree, nbeta: Any, buffers: bool = False
) -> tuple[Posterior, Split]:
    """The posterior over the sampled weights, with no localization. This traces."""
    plain = local_posterior(loss_fn, None, data, nbeta=nbeta, localization=0.0)
    split = split_by_use(
        likelihoods.for_data(loss_fn, plain.data), params, mask, plain.example(), buffers
    )
    prior = localizing_prior(split.center, 0.0)
    return dataclasses.replace(plain, loss_fn=split.loss, prior=prior), split


def half_epsilon(loss: LossFn) -> float:
    """The largest ε of the half-precision types inside a loss; zero if there are none."""
    epsilon = jaxprs.coarsest_epsilon(tracing.program_of(loss).jaxpr)
    return epsilon if epsilon > np.finfo(np.float32).eps else 0.0


def reference_for(
    problem: tuple[LossFn, PyTree, PyTree, PyTree], posterior: Posterior, split: Split, size: int
) -> Reference | None:
    """Of the user's loss, parameters, data and mask. None if it could show nothing, or not fit."""
    (loss_fn, params, data, mask), jaxpr = problem, tracing.program_of(split.loss).jaxpr
    copies = 8 * trees.size((split.center, split.frozen))
    if jaxprs.coarsest_epsilon(jaxpr) != np.finfo(np.float32).eps and not precision.is_widened():
        return None
    if copies > memory.device_capacity() / 8:
        return None
    work = max(trees.size(split.center), activations_per_row(posterior, split.center))
    most = max(REFERENCE_WORK // work, 8)
    if isinstance(posterior.data, Stream) or any(map(checks.is_source, jax.tree.leaves(data))):
        most = min(most, size)  # its rows are slow to read

    def make_loss(example: tuple[PyTree, ...]) -> LossFn:
        return split_with(loss_fn, params, mask, example, split.fixed).loss

    return Reference.of(posterior, make_loss, data, most, size)


def activations_per_row(posterior: Posterior, center: PyTree) -> int:
    unit = posterior.row_parts
    if posterior.dependent:
        kept = trees.size(_backward_pass.eval_shape(posterior, center, 1))
        return max(kept // batches.row_count(posterior.data), 1)
    one, two = (trees.size(_backward_pass.eval_shape(posterior, center, k * unit)) for k in (2, 3))
    return max((two - one) // unit, 1)


@program(static_argnames="rows")
def _backward_pass(posterior: Posterior, weights: Weights, rows: int) -> list[jax.Array]:
    """The arrays that differentiation keeps."""
    pullback = jax.vjp(lambda w: posterior.losses(w, jnp.zeros(rows, int)), weights)[1]
    return jax.tree.leaves(pullback)
