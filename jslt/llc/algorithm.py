"""`llc_algorithm` and `fixed_cost_llc`: the LLC inside `jit`, `scan` and `vmap`."""

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jslt.core import arrays, batches, checks, likelihoods, tables, trees
from jslt.core.builders import Posterior
from jslt.core.losses import LossFn
from jslt.core.parameters import Frozen, Weights
from jslt.core.precision import has_float64, widen, widening
from jslt.core.priors import localizing_prior
from jslt.core.tracing import is_tracing
from jslt.core.trees import PyTree, Scalar, pytree_dataclass, static
from jslt.core.weights import Split, at_blank, in_units
from jslt.llc import run, units, windows
from jslt.llc.length_scales import RAY, convex_on_ray, learned, rises
from jslt.llc.plan import heat_share
from jslt.llc.windows import Chain, Plan, Tuning
from jslt.runtime.faults import false_gradients
from jslt.runtime.independence import MOST_BATCHES, fault_in_rows
from jslt.runtime.programs import make_room, program
from jslt.runtime.reference import every_loss
from jslt.runtime.target import BATCH_ROWS, OUTLIER, half_epsilon, open_problem, over, reference_for
from jslt.samplers.adaptation import LangevinAdaptation
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.statistics import WINDOW, roughness
from jslt.stats.llc import Setup, Summary, summarize
from jslt.stats.results import FixedCostEstimate
from jslt.stats.traces import Record

CALIBRATIONS = 8  # steps in which the chains rest, while the curvature is found
LEAST_DRAWS = 512  # more than on the host, since these chains must also find the mode
UNLIMITED = np.int32(2**30)


@dataclass(frozen=True, eq=False)
class _Mask:
    """Compiled in, and known by its address, since a mask of arrays has no hash."""

    value: PyTree


@pytree_dataclass
class LLCState:
    """Its size is fixed. It holds the weights, but not the data."""

    posterior: Posterior
    center: Weights
    units: Weights | None
    frozen: Frozen
    setup: Setup
    faults: dict[str, jax.Array]
    chains: Chain
    tuning: Tuning
    record: Record
    fixed: frozenset[str] = static()  # as in a `Split`


@pytree_dataclass
class LLCAlgorithm:
    """See `llc_algorithm`."""

    loss_fn: LossFn
    data: PyTree
    nbeta: Scalar | None
    radius: Scalar | None
    localization: PyTree
    precision: Scalar
    labels: str = static()
    mask: _Mask | None = static()
    chains: int = static()
    batch_size: int = static()

    def init(self, key: jax.Array, params: PyTree, *, checked: int = MOST_BATCHES) -> LLCState:
        """Chains at `params`. The loss is checked on at most `checked` batches."""
        mask = self.mask and self.mask.value
        loss_fn = self._loss(params)
        posterior, split = open_problem(loss_fn, params, self.data, mask, self.nbeta)
        center, size = split.center, self.batch_size
        make_room((split.loss, center, posterior.data), (self.chains, size))
        rows = fault_in_rows(posterior, center, size, half_epsilon(split.loss), checked)
        slopes = jnp.array([False, *false_gradients(posterior, center, size).values()])
        faults = {"dependent rows": jnp.asarray(rows != 0), "false gradient": slopes.any()}
        found, localization = None, self.localization
        if self.radius is not None:
            found = units.leaf_sizes(loss_fn, params, posterior, split, size)
            localization = self.radius**-2
        elif checks.is_tree(localization):
            found, localization = units.widths(localization, params, split), 1.0
        center = center if found is None else over(center, found)
        prior, loss = localizing_prior(center, localization), in_units(split.loss, found)
        posterior = replace(posterior, prior=prior, loss_fn=loss)
        blank = in_units(at_blank(loss_fn, split), found) if split.frozen.trained else None
        numbers = localization, self.precision
        setup, chains, tuning, record = _init(
            checks.prng_key(key), posterior, blank, center, *numbers, self.chains, size
        )
        bare = jax.tree.map(jnp.asarray, replace(posterior, data=None))
        return LLCState(
            bare, center, found, split.frozen, setup, faults, chains, tuning, record, split.fixed
        )

    def step(self, key: jax.Array, state: LLCState) -> LLCState:
        """One window of 32 draws, and its adaptation. The key may be the same at every step."""
        return _steps(checks.prng_key(key), self.data, state, self.batch_size, 1)

    def summary(self, state: LLCState) -> Summary:
        """The estimate so far, and its verdict. It reads all the data twice."""
        return self._summary(
            state, in_units(Partial(Frozen.merge, state.frozen), state.units)(state.center)
        )

    def _loss(self, params: PyTree) -> LossFn:
        loss_fn = likelihoods.for_data(self.loss_fn, self.data)
        return likelihoods.with_labels(loss_fn, self.labels, params)

    def _summary(self, state: LLCState, params: PyTree) -> Summary:
        posterior, size = replace(state.posterior, data=self.data), self.batch_size
        pair = _farthest(state.chains.state.position)
        losses, rounding = _at_end(posterior, pair, half_epsilon(posterior.loss_fn), size)
        given = self._loss(params), params, self.data, self.mask and self.mask.value
        split = Split(state.center, state.frozen, posterior.loss_fn, state.fixed)
        if has_float64() and (reference := reference_for(given, posterior, split, size)):
            end = jax.tree.map(operator.itemgetter(0), pair)
            rounding += reference.in_units(state.units).error(end, losses[0])
        descent = state.setup.descent - posterior.nbeta * losses[1].mean()
        setup = replace(state.setup, rounding=posterior.nbeta * rounding, descent=descent)
        flags = state.faults | {"diverged": state.tuning.diverged}
        arguments = state.record, setup, flags, posterior.nbeta * losses, size < losses.shape[1]
        if is_tracing():
            return _compiled_verdict(*arguments)
        return jax.device_put(_verdict(*jax.device_get(arguments)))


def llc_algorithm(
    loss_fn: LossFn,
    data: PyTree = None,
    *,
    radius: Scalar | None = None,
    localization: PyTree = None,
    labels: str = "data",
    nbeta: Scalar | None = None,
    mask: PyTree = None,
    precision: Scalar = 0.1,
    chains: int = 4,
    batch_size: int = BATCH_ROWS,
) -> LLCAlgorithm:
    """The LLC as a pytree with pure `init`, `step` and `summary`. It tunes and judges itself.

    The arguments are those of `estimate_llc`, but `radius` or `localization` is required. `labels`,
    `mask`, `chains` and `batch_size` are static. See docs/pure.md.

    Example:
        >>> algorithm = jslt.llc_algorithm(loss_fn, data, localization=1.0)
        >>> state = algorithm.init(key, params)
        >>> state = jax.lax.fori_loop(0, 100, lambda _, x: algorithm.step(key, x), state)
        >>> bool(algorithm.summary(state).reliable)
        True

    References:
        Lau et al. (2023); Leimkuhler and Matthews (2013).
    """
    checks.one_hold(localization, radius, required=True)
    if not (localization is None or checks.is_tree(localization)):
        localization = checks.positive_if_known("localization", localization)
    if (data := tables.as_arrays(data)) is not None:
        checks.same_length(data)
    return LLCAlgorithm(
        trees.as_pytree(loss_fn),
        data,
        nbeta=None if nbeta is None else checks.positive_if_known("nbeta", nbeta),
        radius=None if radius is None else checks.positive_if_known("radius", radius),
        localization=localization,
        labels=likelihoods.checked_labels(labels),
        precision=checks.positive_if_known("precision", precision),
        mask=None if mask is None else _Mask(mask),
        chains=checks.count("chains", chains),
        batch_size=batches.rows_per_batch(data, checks.count("batch_size", batch_size)),
    )


@widening
def fixed_cost_llc(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    radius: Scalar | None = None,
    localization: PyTree = None,
    labels: str = "data",
    nbeta: Scalar | None = None,
    mask: PyTree = None,
    steps: int = 2048,
    chains: int = 4,
    batch_size: int = BATCH_ROWS,
    precision: Scalar = 0.1,
) -> FixedCostEstimate:
    """`llc_algorithm`, run for a fixed number of steps, as three JAX scalars.

    A step takes two gradients for each chain. `precision` is the largest relative error that
    counts as reliable. Under `jit`, `mask`, `steps`, `chains` and `batch_size` are static.

    Example:
        >>> measure = lambda w: jslt.fixed_cost_llc(loss_fn, w, data, key=key, localization=1.0)
        >>> jax.vmap(measure)(jnp.stack([params, params + 0.1])).value.shape
        (2,)

    References:
        Lau et al. (2023); Leimkuhler and Matthews (2013).
    """
    if (steps := checks.count("steps", steps)) < LEAST_DRAWS:
        raise ValueError(f"steps must be at least {LEAST_DRAWS}, not {steps}.")
    question = {"radius": radius, "localization": localization, "labels": labels, "nbeta": nbeta}
    algorithm = llc_algorithm(
        loss_fn,
        data,
        **question,
        mask=mask,
        precision=precision,
        chains=chains,
        batch_size=batch_size,
    )
    first, second = jax.random.split(checks.prng_key(key))
    state, count = (
        algorithm.init(first, params, checked=steps // 32),
        CALIBRATIONS + steps // WINDOW,
    )
    state = _steps(second, algorithm.data, state, algorithm.batch_size, count)
    found = algorithm._summary(state, params)
    coarse: Any = found.diagnostics.rounding_error > precision * abs(found.value) / 10
    if (
        not (isinstance(coarse, jax.core.Tracer) or half_epsilon(state.posterior.loss_fn))
        and coarse
    ):
        widen()
    return FixedCostEstimate(*found[:3])


@program(static_argnames=("chains", "batch_size"))
def _init(
    key: jax.Array,
    posterior: Posterior,
    blank: Partial | None,
    center: Weights,
    localization: Scalar,
    precision: Scalar,
    chains: int,
    batch_size: int,
) -> tuple[Setup, Chain, Tuning, Record]:
    dimension, dtype, width = trees.size(center), trees.dtype(center), localization**-0.5
    paired = replace(posterior, baseline=(losses := every_loss(posterior, center, batch_size)))
    points = [(1, width), *((factor, 0) for factor in RAY[:-1])]
    read = jax.lax.map(lambda x: rises(paired, center, *x, batch_size), jnp.array(points, dtype))
    prior_energy = jnp.nan_to_num(read[0].mean(), nan=jnp.inf)
    ray, at_center = read[1:], posterior.nbeta * losses
    zeros = (
        ray[1] if blank is None else rises(replace(paired, loss_fn=blank), center, 0, 0, batch_size)
    )
    convex = convex_on_ray(ray, 100 * jnp.finfo(dtype).eps * abs(at_center).mean())
    adaptation = LangevinAdaptation(
        KineticLangevin(width, 1 / width, batch_size),
        heat_share(precision, most=0.1),
        localization,
        dimension,
        batches.batches_per_pass(posterior.data, batch_size),
        least_batches=None,
    )
    tuning = Tuning(adaptation, 1e-3 * width, CALIBRATIONS, 1).typed(dtype)
    pair = jax.tree.map(lambda w: jnp.stack([w, w]), center)
    plan = _plan(posterior, batch_size)
    start = partial(windows.start, plan=plan, tuning=tuning, position=pair)
    states = jax.vmap(start)(jax.random.split(key, chains))
    # The virial is no control variate here: in a short run it would hide ground not yet covered.
    setup = Setup(
        localization,
        precision,
        prior_energy,
        dimension,
        learned=jnp.where(convex, jnp.inf, learned(zeros, len(at_center))),
        descent=at_center.mean(),  # the summary subtracts the mode's
        least_draws=LEAST_DRAWS,
    )
    return setup, states, tuning, Record.empty(chains, dtype)


def _plan(posterior: Posterior, batch_size: int) -> Plan:
    return Plan(posterior, None, None, None, batch_size)


@program(static_argnames=("batch_size", "count"))
def _steps(key: jax.Array, data: PyTree, state: LLCState, batch_size: int, count: int) -> LLCState:
    plan = _plan(replace(state.posterior, data=data), batch_size)

    def one(_: int, carry: Any) -> Any:
        return run.step(key, plan, carry[0], carry[1], carry[2], UNLIMITED)[:3]

    moved = jax.lax.fori_loop(0, count, one, (state.chains, state.tuning, state.record))
    return replace(state, chains=moved[0], tuning=moved[1], record=moved[2])


@program()
def _farthest(pairs: PyTree) -> PyTree:
    """The pair that is farthest apart. A chain that ends near its mode would show no rounding."""
    gaps = jax.tree.map(lambda w: w[:, 0] - w[:, 1], pairs)
    index = jax.vmap(trees.dot)(gaps, gaps).argmax()
    return jax.tree.map(lambda w: w[index], pairs)


@program(static_argnames=("epsilon", "batch_size"))
def _at_end(posterior: Posterior, pair: PyTree, epsilon: float, batch_size: int) -> Any:
    """Each row's loss at a chain and at its noise-free one, and the rounding of their mean."""
    losses = jax.lax.map(lambda at: every_loss(posterior, at, batch_size), pair)
    rounding = jnp.finfo(trees.dtype(pair)).eps * jnp.abs(losses[1]).mean()
    if epsilon:
        rows = batches.random_rows(jax.random.key(0), posterior.data, batch_size)
        mode = jax.tree.map(operator.itemgetter(1), pair)
        rounding += roughness(partial(posterior.losses, rows=rows), mode, epsilon)
    return losses, rounding


def _verdict(
    record: Record, setup: Setup, flags: dict[str, jax.Array], energies: jax.Array, batched: Any
) -> Summary:
    xp, found = arrays.namespace(record), summarize(record, setup)
    # Batches seldom show a lone row that holds a direction.
    shares = abs(energies[0] - energies[1]) / energies.shape[1]
    most = xp.maximum(OUTLIER * shares.mean(), setup.precision * found.value / 2)
    flags = flags | {"heavy rows": batched & (shares.max() > most)}
    failed = xp.array(list(flags.values())).any()
    return found._replace(
        reliable=found.reliable & ~failed,
        done=found.done | (failed & (record.draws >= LEAST_DRAWS)),
        flags=found.flags | flags,
    )


_compiled_verdict = program()(_verdict)
