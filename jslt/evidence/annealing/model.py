"""A user's Bayesian model, with its weights flattened."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jslt.core import arrays, batches, checks, jaxprs, memory, precision, trees
from jslt.core.batches import Observations
from jslt.core.builders import Posterior, log_posterior
from jslt.core.distributions import as_prior
from jslt.core.losses import LossFn, summed_over_outputs, with_rounding
from jslt.core.priors import Prior, Reparameterized, after
from jslt.core.tracing import by_program, is_tracing, program_of, rewritten
from jslt.core.trees import PyTree, pytree_dataclass, static
from jslt.runtime.devices import lanes, on_cpu, step_work
from jslt.runtime.programs import make_room
from jslt.runtime.reference import Reference, every_loss
from jslt.runtime.target import activations_per_row
from jslt.samplers.smc import BLOCK

REPLICATES = 16
BATCH_ROWS = 128  # on a CPU, so that a block's activations stay in the cache
BATCH_ACTIVATIONS = 2**17  # likewise, for each particle
MOST_PARAMETERS = 20_000


@pytree_dataclass
class Model:
    posterior: Posterior  # over a flat vector
    draw: Partial  # key -> (a vector, its log weight as a draw from the prior)
    template: PyTree  # the parameters that are sampled, all zero
    batch_size: int = static()
    particles: int = static()  # in a replicate, that fill the device
    activations: int = static()  # numbers that a row keeps for the backward pass
    prior_program: Partial
    prior_spread: float = 0.0  # of the summed loss over draws from the prior
    reference: Reference | None = None
    constrain: Partial | None = None  # to the user's parameters, if the template is not of those
    report: Partial | None = None  # likewise, to all that a draw shows

    @property
    def dimension(self) -> int:
        return trees.size(self.template)

    @property
    def dtype(self) -> np.dtype:
        return trees.dtype(self.template)

    @property
    def rows(self) -> int:
        return batches.row_count(self.posterior.data)

    @property
    def functions(self) -> tuple[Any, ...]:
        """The user's, known by their programs."""
        return self.posterior.loss_fn, self.prior_program

    @property
    def leaf_edges(self) -> tuple[int, ...]:
        sizes = (leaf.size for leaf in jax.tree.leaves(self.template) if leaf.size)
        return tuple(itertools.accumulate(sizes, initial=0))

    @property
    def lone_batch_size(self) -> int:
        """For one position, which can take as many rows as a block of particles does in all."""
        return batches.even_batch_size(self.posterior.data, BLOCK * self.batch_size)

    def losses(self, position: Any) -> Any:
        """Every row's loss at one position, in NumPy or in JAX as that is."""
        losses = every_loss(self.posterior, position.astype(self.dtype), self.lone_batch_size)
        return arrays.namespace(position).asarray(losses)

    def rounding(self, position: Any, rows: Any) -> Any:
        """The error in the summed loss of the first rows, as float64 shows it."""
        if self.reference is None:
            return 0.0
        error = self.reference.error(position.astype(self.dtype), self.losses(position), rows)
        return rows * arrays.namespace(position).asarray(error)

    def shuffled(self, cuts: list[int]) -> "Model":
        """The same rows before each cut, in an order that makes any first rows fair samples."""
        order, rng = np.arange(self.rows), np.random.default_rng(0)
        for part in np.split(order, cuts):
            rng.shuffle(part)
        data = batches.take(self.posterior.data, jnp.asarray(order))
        posterior = dataclasses.replace(self.posterior, data=data)
        reference = self.reference and dataclasses.replace(self.reference, rows=np.argsort(order))
        return dataclasses.replace(self, posterior=posterior, reference=reference)

    def params(self, position: Any) -> PyTree:
        """As the user has them."""
        return of_vector(self.constrain or _same, self.template, jnp.asarray(position, self.dtype))

    def described(self, position: jax.Array) -> PyTree:
        return of_vector(self.report or _same, self.template, position)


def open_model(
    loss_fn: LossFn,
    prior: Prior,
    data: PyTree,
    likelihood: bool = True,
    referenced: bool = True,
    dependent: bool = False,
) -> Model:
    """A `likelihood` adds up the outputs of a row. Any other loss averages them. This traces."""
    plain = log_posterior(loss_fn, prior := as_prior(prior), data)
    constrain = report = None
    if likelihood and isinstance(prior, Reparameterized):
        loss_fn = Partial(after, trees.as_pytree(loss_fn), prior.constrain)
        constrain, report = prior.constrain, prior.report
        prior = prior.free
    if prior.sample is None:
        raise ValueError("The particles start from the prior, so it needs `sample(key) -> params`.")
    template, given = _template(prior), plain.data
    vector = np.zeros(trees.size(template), trees.dtype(template))
    if isinstance(given, Observations) and not given.separable:
        dependent, given = True, _read_whole(given)
    data = given if data is None or is_tracing() else checks.clean_data(given, vector.dtype)
    loss_fn = summed_over_outputs(loss_fn) if likelihood else trees.as_pytree(loss_fn)

    def make_loss(example: tuple[PyTree, ...]) -> Partial:
        return by_program(Partial(_for_particles, loss_fn, template), vector, *example)

    log_prob = by_program(Partial(_log_prob, prior.log_prob, template), vector)
    draw = by_program(Partial(_draw, prior.sample), jax.random.key(0))
    posterior = log_posterior(loss_fn, Prior(log_prob), data)
    posterior = dataclasses.replace(posterior, dependent=dependent)
    loss = make_loss(example := posterior.example())
    if guarded := likelihood and precision.is_widened():
        most = 1 / batches.row_count(data)
        loss = by_program(Partial(_where_sound, loss, most), vector, *example)
    posterior = dataclasses.replace(posterior, loss_fn=loss)
    make_room((posterior.loss_fn, log_prob, draw, data), None)

    activations = activations_per_row(posterior, vector)
    room = min(BATCH_ACTIVATIONS, BATCH_ROWS * activations) if on_cpu() else step_work() // 256
    most_rows = batches.row_count(data) if dependent else max(room // activations, 1)
    batch_size = batches.even_batch_size(data, most_rows)
    particles = BLOCK if on_cpu() else lanes(REPLICATES * batch_size * activations, BLOCK, 1024)
    memory.require(
        REPLICATES * BLOCK * batch_size * activations * trees.dtype(template).itemsize,
        "The particles' gradients",
        "Use estimate_local_wbic, which runs a few chains.",
    )
    model = Model(
        posterior,
        draw,
        template,
        batch_size,
        particles,
        activations,
        log_prob,
        constrain=constrain,
        report=report,
    )
    coarse = jaxprs.coarsest_epsilon(program_of(posterior.loss_fn).jaxpr) > np.finfo(float).eps
    if guarded or (referenced and coarse and not precision.is_widened()):
        reference = Reference.of(posterior, make_loss, given, model.rows, model.lone_batch_size)
        model = dataclasses.replace(model, reference=reference)
    return model


def _read_whole(data: Observations) -> Observations:
    whole = not is_tracing() and np.array_equal(data.rows, np.arange(data.count))
    return dataclasses.replace(data, in_order=whole)


def _same(params: PyTree) -> PyTree:
    return params


def of_vector(
    function: Callable[..., jax.Array], template: PyTree, vector: jax.Array, *rest: PyTree
) -> jax.Array:
    return function(ravel_pytree(template)[1](vector), *rest)


def _for_particles(loss_fn: LossFn, *arguments: PyTree) -> jax.Array:
    rewrite = jaxprs.with_summed_products if on_cpu() else _same
    return rewritten(rewrite, of_vector, loss_fn, *arguments)


def _where_sound(loss_fn: LossFn, most: float, *arguments: PyTree) -> jax.Array:
    """Where even float64 rounds the rows by a nat in all, particles would find false basins."""
    losses, error = with_rounding(loss_fn, *arguments)
    return jnp.where(error > jnp.maximum(most, 1e-9 * jnp.abs(losses)), jnp.inf, losses)


def _log_prob(log_prob: Partial, template: PyTree, vector: jax.Array) -> jax.Array:
    value = jnp.asarray(of_vector(log_prob, template, vector), vector.dtype)
    if value.size != 1:
        raise ValueError(
            f"The prior's log_prob returned shape {value.shape}. Sum it to one number."
        )
    return value.reshape(())


def _draw(sample: Partial, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    vector = ravel_pytree(trees.widen(sample(key)))[0]
    return vector, jnp.zeros((), vector.dtype)


def _template(prior: Prior) -> PyTree:
    shapes = jax.eval_shape(lambda sample, key: sample(key), prior.sample, jax.random.key(0))
    for path, leaf in jax.tree.leaves_with_path(shapes):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise ValueError(
                f"The prior's sample has {leaf.dtype} values in params{jax.tree_util.keystr(path)}."
                " Every parameter must be real: sum discrete ones out in the loss."
            )
    if not 0 < (dimension := trees.size(shapes)) <= MOST_PARAMETERS:
        raise ValueError(
            f"The prior has {dimension:,} parameters, and the global posterior is limited to 1 to "
            f"{MOST_PARAMETERS:,}. For more, use estimate_local_wbic around trained parameters."
        )
    dtype = precision.working_type([leaf.dtype for leaf in jax.tree.leaves(shapes)])
    return jax.device_put(jax.tree.map(lambda leaf: np.zeros(leaf.shape, dtype), shapes))
