"""The pure core of every LLC: `move` takes one chain through a window, and `adapt` joins them."""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jslt.core import batches, bits, trees
from jslt.core.builders import Posterior
from jslt.core.coordinates import Coordinates, LowRank
from jslt.core.parameters import Weights
from jslt.core.trees import PyTree, pytree_dataclass, static
from jslt.runtime.target import DENSE_LIMIT
from jslt.samplers.adaptation import Adaptation, HMCAdaptation, LangevinAdaptation
from jslt.samplers.chains import advance
from jslt.samplers.kinetic import Coupled
from jslt.samplers.protocol import Info, Sampler, batch_rows
from jslt.samplers.statistics import (
    STATISTICS_GRADIENTS,
    WINDOW,
    Statistics,
    Window,
    most_energy,
    read_statistics,
)
from jslt.stats.llc import HEAT_DOUBT
from jslt.stats.traces import Record, Traces

MOST_UNDONE = 12  # windows in a row, beyond which no step is small enough


@pytree_dataclass
class Plan:
    """What stays as it is from one window to the next. The host may change its leaves."""

    posterior: Posterior
    mode: Weights | None  # with none, a coupled noise-free chain finds it
    axes: jax.Array | LowRank | None  # the preconditioner: w = mode + axes · z, for chains in z
    sampler: Sampler | None  # one that is set by hand
    batch_size: int = static()

    @property
    def sampled(self) -> Posterior:
        """In the chains' coordinates."""
        if self.axes is None:
            return self.posterior
        return Coordinates(self.mode, self.axes).pull_back(self.posterior)

    @property
    def origin(self) -> PyTree:
        """The mode in the chains' coordinates."""
        return self.mode if self.axes is None else np.zeros(len(self.axes), trees.dtype(self.axes))

    def weights(self, position: PyTree) -> Weights:
        return position if self.axes is None else Coordinates(self.mode, self.axes)(position)

    def kernel(self, adaptation: Any) -> Any:
        if adaptation is None:
            return self.sampler
        return Coupled(adaptation.sampler) if self.mode is None else adaptation.sampler

    def cost(self, sampler: Sampler) -> int:
        """In batches, of one of its gradients."""
        whole = sampler is self.sampler and batch_rows(sampler, self.posterior) > self.batch_size
        return batches.batches_per_pass(self.posterior.data, self.batch_size) if whole else 1


class Chain(NamedTuple):
    state: Any
    eigenvector: PyTree  # the top one of ∇²U, by power iteration


class Tuning(NamedTuple):
    """What the chains share."""

    adaptation: Adaptation | None
    reach: Any  # the distance over which curvature is measured
    calibrations: Any  # windows to come in which chains rest, and only statistics are read
    most_gradients: Any  # for one draw
    least_steps: Any = WINDOW + STATISTICS_GRADIENTS  # that the next window may take
    windows: Any = 0  # that are in the record
    tick: Any = 0  # counts all windows, for their keys
    undone: Any = 0  # windows in a row
    diverged: Any = False

    def typed(self, dtype: np.dtype) -> "Tuning":
        """With the types that a loop keeps."""

        def cast(leaf: Any) -> Any:
            leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
            return leaf.astype({"b": bool, "i": "int32"}.get(leaf.dtype.kind, dtype))

        return jax.tree.map(cast, self)

    def planned(self, steps_left: Any) -> Any:
        allowance = jnp.minimum((steps_left - STATISTICS_GRADIENTS) // WINDOW, self.most_gradients)
        return self.adaptation and self.adaptation.planned(self.windows, allowance)

    def can_go_on(self, steps_left: Any) -> Any:
        return (self.least_steps <= steps_left) & ~self.diverged


class Readings(NamedTuple):
    """A window of all chains."""

    traces: Traces
    kept: Any
    gradients: Any  # of each chain
    steps: Any  # their mean, rounded up


def start(key: jax.Array, plan: Plan, tuning: Tuning, position: PyTree) -> Chain:
    adaptation, (key, vector_key) = tuning.adaptation, jax.random.split(key)
    state = plan.kernel(adaptation).init(key, position, plan.sampled)
    exact = isinstance(adaptation, HMCAdaptation)
    return Chain(state, None if exact else bits.signs(vector_key, position))


def move(
    key: jax.Array, plan: Plan, tuning: Tuning, steps_left: Any, chain: Chain
) -> tuple[Chain, Window]:
    """LAPACK must stay out of this, since it can deadlock threads."""
    adaptation, dtype = tuning.planned(steps_left), tuning.reach.dtype
    if adaptation is not None and plan.mode is not None:  # a user's sampler may need threefry
        key = bits.cheap_key(key)
    kernel, (draw_key, statistics_key, key) = plan.kernel(adaptation), jax.random.split(key, 3)
    exact, langevin = (isinstance(adaptation, x) for x in (HMCAdaptation, LangevinAdaptation))
    none = jnp.zeros(WINDOW, dtype)
    at_rest = Info(none, none, none.astype("int32"), none), none

    dimension = trees.size(chain.state.position) // (2 if plan.mode is None else 1)
    # Few weights cost little to record.
    at_draws = dimension <= DENSE_LIMIT and (plan.axes is not None or plan.mode is None)

    def draw(state: Any) -> Any:
        state, info, virial = _draws(draw_key, plan, kernel, state, exact, at_draws)
        return state, optax.tree.cast_like((info, none if virial is None else virial), at_rest)

    resting = tuning.calibrations > 0
    state, (info, virial) = (
        jax.lax.cond(resting, lambda x: (x, at_rest), draw, chain.state)
        if langevin
        else draw(chain.state)
    )
    read, vector = Statistics(*none[: len(Statistics._fields)]), None
    if not exact:
        read, vector = _statistics(statistics_key, plan, kernel, state, chain, tuning.reach)
    read, nbeta = optax.tree.cast(read, dtype), jnp.asarray(plan.posterior.nbeta, dtype)
    energy, noise = nbeta * info.loss, nbeta**2 * info.loss_variance
    virial, undone = virial if at_draws else read.virial[None], False
    spread = read.spread if plan.axes is None else ((plan.axes @ state.position) ** 2).sum()
    distance = jnp.sqrt(spread)
    sound = jnp.isfinite(jnp.hstack([noise, virial, distance, *read[2:]])).all()
    sound &= ~is_wild(energy, dimension).any()
    if langevin:
        calm = jnp.maximum(energy.max(), read.heat) <= most_energy(dimension, energy.min())
        stable = (adaptation.sampler.step_size**2 * read.curvature <= 16) & (read.noise < jnp.inf)
        undone, lost = (
            ~(resting | sound & calm & stable),
            ~(energy[0] < most_energy(dimension, 0) / 2),
        )
        before = _recalled(plan, chain.state.position, lost)
        state = optax.tree.where(undone, kernel.init(key, before, plan.sampled), state)
    return Chain(state, vector), Window(
        energy=energy,
        energy_noise=noise,
        virial=virial,
        statistics=read,
        distance=distance,
        squares=state.position**2 if exact else None,
        acceptance=info.acceptance,
        gradients=info.gradients.sum() * plan.cost(kernel) + STATISTICS_GRADIENTS * (not exact),
        undone=jnp.asarray(undone),
        diverged=~sound,
    )


def adapt(
    tuning: Tuning, record: Record, window: Window, steps_left: Any
) -> tuple[Tuning, Record, Readings]:
    read, resting, failed = window.statistics, tuning.calibrations > 0, window.undone.any()
    hopeless = failed & (tuning.undone + 1 == MOST_UNDONE)
    kept = ~resting & (~failed | hopeless)
    steps = jnp.ceil(window.gradients.mean()).astype("int32")
    adaptation, least_steps = tuning.planned(steps_left), tuning.least_steps
    if adaptation is None:
        least_steps = steps
    else:
        adaptation = adaptation.updated(tuning.windows + 1, window)
    if isinstance(tuning.adaptation, LangevinAdaptation):
        calibrated = tuning.adaptation.calibrated(window, tuning.reach)
        adaptation = optax.tree.where(resting, calibrated, adaptation)
    top = read.curvature.max()
    # Only halfway, lest it oscillate.
    reach = jnp.where(top > 0, (tuning.reach * top**-0.5) ** 0.5, tuning.reach)
    tuning = tuning._replace(
        adaptation=adaptation,
        reach=jnp.where(jnp.isfinite(top), reach, tuning.reach / 4),
        calibrations=tuning.calibrations - resting,
        least_steps=least_steps,
        windows=tuning.windows + kept,
        tick=tuning.tick + 1,
        undone=(tuning.undone + 1) * failed,
        diverged=tuning.diverged | hopeless | kept & window.diverged.any(),
    ).typed(tuning.reach.dtype)

    distance = jnp.where(hopeless & window.undone, jnp.inf, window.distance)
    once: Any = (x[:, None] for x in (*read[-4:], distance))
    traces = Traces(*(window.energy, window.energy_noise, window.virial), *once)  # type: ignore[arg-type]
    record = optax.tree.where(kept, record.extended(traces), record)
    return tuning, record, Readings(traces, kept, window.gradients, steps)


def is_wild(energy: Any, dimension: int) -> Any:
    """Whether an energy is not finite, or is beyond any thermal fluctuation."""
    return ~(abs(energy) < 1e6 * dimension + 1e9)


def _mode_beside(plan: Plan, position: PyTree) -> PyTree:
    return jax.tree.map(operator.itemgetter(1), position) if plan.mode is None else plan.origin


def _recalled(plan: Plan, position: PyTree, lost: jax.Array) -> PyTree:
    """A chain that was lost before its window began goes halfway back to the mode."""
    mode = _mode_beside(plan, position)
    return jax.tree.map(lambda w, to: jnp.where(lost, (w + to) / 2, w), position, mode)


def _draws(key: jax.Array, plan: Plan, sampler: Any, state: Any, exact: bool, virial: bool) -> Any:
    """The last state, the reports, and if asked the virial at each draw."""
    run = partial(advance, key, sampler, plan.sampled, state, draws=WINDOW)
    if exact:
        return run(lambda state: -trees.dot(state.position, state.inner.logdensity_grad))
    if not virial:
        return run(lambda _: None)
    last, info, before = run(lambda state: state)
    after = jax.tree.map(lambda path, end: jnp.concatenate([path[1:], end[None]]), before, last)
    return last, info, jax.vmap(sampler.virial)(before, after)


def _statistics(
    key: jax.Array, plan: Plan, kernel: Any, state: Any, chain: Chain, reach: jax.Array
) -> tuple[Statistics, PyTree]:
    mode = _mode_beside(plan, state.position)

    def read(sampler: Sampler, one: Any, vector: PyTree) -> tuple[Statistics, PyTree]:
        return read_statistics(
            key, sampler, plan.sampled, one, mode, vector, reach, plan.batch_size
        )

    if plan.mode is not None:
        return read(kernel, state, chain.eigenvector)
    both, vectors = jax.vmap(partial(read, kernel.inner))(state, chain.eigenvector)
    # On a quadratic, the noise-free chain's heat cancels that of the other.
    excess = both.heat[0] - both.heat[1]
    return jax.tree.map(operator.itemgetter(0), both)._replace(
        curvature=both.curvature.max(),
        heat=excess,
        noise_heat=excess,
        possible_heat=HEAT_DOUBT * both.heat[1],
    ), vectors
