"""`fixed_cost_llc`: a pure estimate, for use inside `jit`, `scan` and `vmap`.

There is no host to search for the mode. So each chain has a twin that sees the same batches and
gets no noise. The twin sinks to the mode, and its loss is the baseline of the same rows.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jslt.chains.probes import read_gauges, roughness
from jslt.chains.run import advance
from jslt.data import batches, bits, checks, parameters, trees
from jslt.data.losses import LossFn
from jslt.data.trees import PyTree, Scalar, pytree_dataclass
from jslt.estimators.averages import traced_average
from jslt.estimators.llc import HEAT_DOUBT, VAGUE
from jslt.posteriors.builders import Posterior, local_posterior
from jslt.samplers.kinetic import KineticLangevin, KineticState
from jslt.samplers.protocol import Info
from jslt.tuning.faults import rows_are_independent
from jslt.tuning.langevin import best_damping, within_heat
from jslt.tuning.programs import make_room, program
from jslt.tuning.runs import WINDOW
from jslt.tuning.target import BATCH_ROWS, half_epsilon, of_weights

LEAST_STEPS = 16 * WINDOW
HEAT_SHARE = 0.1
CALIBRATIONS = 8


class FixedCostLLC(NamedTuple):
    value: jax.Array
    stderr: jax.Array
    reliable: jax.Array


def fixed_cost_llc(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    localization: Scalar,
    nbeta: Scalar | None = None,
    mask: PyTree = None,
    steps: int = 2048,
    chains: int = 4,
    batch_size: int = BATCH_ROWS,
    precision: Scalar = 0.1,
) -> FixedCostLLC:
    """The LLC of `estimate_llc`, from a self-tuned run of a fixed length, as JAX scalars.

    A step takes two gradients for each chain. `precision` is the largest relative error that
    counts as reliable. Under `jit`, `mask`, `steps`, `chains` and `batch_size` are static.
    """
    if (steps := checks.count("steps", steps)) < LEAST_STEPS:
        raise ValueError(f"steps must be at least {LEAST_STEPS}, not {steps}.")
    for name, value in {
        "localization": localization,
        "nbeta": nbeta,
        "precision": precision,
    }.items():
        if not isinstance(value, jax.core.Tracer) and (value is not None or name != "nbeta"):
            checks.positive(name, value)
    center, frozen = parameters.split(params, mask)
    posterior = local_posterior(
        of_weights(loss_fn, frozen), center, data, nbeta=nbeta, localization=localization
    )
    size = batches.rows_per_batch(data, checks.count("batch_size", batch_size))
    sizes = steps // WINDOW, checks.count("chains", chains), size
    make_room((posterior.loss_fn, center, data), sizes)
    return _estimate(checks.prng_key(key), posterior, center, localization, precision, *sizes)


@pytree_dataclass
class _Twins:
    """A sampler of pairs: the chain, then its twin. It reports the difference of their losses."""

    inner: KineticLangevin

    @property
    def batch_size(self) -> int | None:
        return self.inner.batch_size

    def init(self, key: jax.Array, position: PyTree, posterior: Posterior) -> KineticState:
        kick = self.inner.init(key, jax.tree.map(lambda w: w[0], position), posterior).momentum
        return KineticState(position, jax.tree.map(lambda p: jnp.stack([p, 0 * p]), kick))

    def step(self, key: jax.Array, state: Any, posterior: Posterior) -> tuple[Any, Info]:
        move = jax.vmap(self.inner.move, (None, 0, None, 0))
        state, info = move(key, state, posterior, jnp.array([1.0, 0.0]))
        return state, Info(info.loss[0] - info.loss[1], *(x[0] for x in info[1:]))


class _Tuning(NamedTuple):
    curvature: jax.Array
    reach: jax.Array
    longest_step: jax.Array
    noise: jax.Array
    spread: jax.Array
    energy: jax.Array


class _Window(NamedTuple):
    """A value for each chain."""

    energy: jax.Array
    heat: jax.Array
    excess_heat: jax.Array  # the chain's over its twin's
    fever: jax.Array
    virial: jax.Array
    spread: jax.Array
    undone: jax.Array


@program(static_argnames=("windows", "chains", "batch_size"))
def _estimate(
    key: jax.Array,
    posterior: Posterior,
    center: PyTree,
    localization: Scalar,
    precision: Scalar,
    windows: int,
    chains: int,
    batch_size: int,
) -> FixedCostLLC:
    dtype = trees.dtype(center)
    pairs = jax.tree.map(lambda w: jnp.broadcast_to(w, (chains, 2, *w.shape)), center)
    state = KineticState(pairs, optax.tree.zeros_like(pairs))
    reach = 1e-3 / localization**0.5
    tuning = _Tuning(*jnp.array([localization, reach, jnp.inf, 0, 0, 0], dtype))
    # The first rounds do not move: they find the curvature that the first step needs.
    rounds = jnp.arange(1 - CALIBRATIONS, windows + 1)
    one_round = partial(_round, posterior, localization, chains, batch_size)
    start = state, bits.signs(key, pairs), tuning
    (state, _, _), record = jax.lax.scan(
        one_round, start, (jax.random.split(key, len(rounds)), rounds)
    )

    mode = jax.tree.map(lambda w: w[0, 1], state.position)
    losses = partial(posterior.losses, rows=batches.random_rows(key, posterior.data, batch_size))
    rounding = jnp.finfo(dtype).eps * jnp.abs(losses(mode)).mean()
    if epsilon := half_epsilon(posterior, center):
        rounding += roughness(losses, mode, epsilon)
    record = jax.tree.map(lambda series: series[CALIBRATIONS:].T, record)
    value, stderr, settled = _judge(record, trees.size(center), localization, precision)
    stderr = jnp.hypot(stderr, posterior.nbeta * rounding)
    sound = settled & rows_are_independent(posterior, center, batch_size)
    return FixedCostLLC(value, stderr, sound & (stderr <= precision * value))


def _round(
    posterior: Posterior,
    localization: Scalar,
    chains: int,
    batch_size: int,
    carry: Any,
    inputs: Any,
) -> tuple[Any, _Window]:
    """Steer, move every pair for a window, and read the gauges. Undo a window that blows up."""
    (before, stiffest, tuning), (key, number) = carry, inputs
    dimension, moving = trees.size(before.position) // (2 * chains), number > 0
    step = jnp.minimum(tuning.curvature**-0.5, tuning.longest_step)
    damping = best_damping(step, dimension, tuning.spread, jnp)
    demand = step**2 * tuning.noise / (8 * HEAT_SHARE * jnp.maximum(tuning.energy, 0.5))
    step, damping = within_heat(step, damping, demand, 1, jnp)
    twins = _Twins(KineticLangevin(step, damping / step, batch_size))
    move_keys, gauge_keys, kick_keys = jax.random.split(key, (3, chains))

    def move(key: jax.Array, state: Any) -> tuple[Any, jax.Array]:
        state, info, _ = advance(key, twins, posterior, state, lambda _: None, WINDOW)
        return state, posterior.nbeta * info.loss.mean()

    def gauge(key: jax.Array, pair: Any, stiffest: PyTree) -> Any:
        mode = jax.tree.map(lambda w: w[1], pair.position)
        read = partial(read_gauges, key, twins.inner, posterior)
        return jax.vmap(lambda one, along: read(one, mode, along, tuning.reach, batch_size))(
            pair, stiffest
        )

    resting = before, jnp.zeros(chains, step.dtype)
    state, energy = jax.lax.cond(moving, jax.vmap(move), lambda *_: resting, move_keys, before)
    both, stiffest = jax.vmap(gauge)(gauge_keys, state, stiffest)
    gauges = jax.tree.map(lambda x: x[:, 0], both)
    top = jnp.maximum(both.curvature.max(), localization)
    sound = (
        (jnp.abs(energy).max() < 10 * (dimension + 10))
        & (step**2 * top < 16)
        & jnp.isfinite(gauges.noise.sum())
    )
    undone = moving & ~sound
    restarted = jax.vmap(twins.init, (0, 0, None))(kick_keys, before.position, posterior)
    state = optax.tree.where(undone | ~moving, restarted, state)

    gain = 4 / (jnp.maximum(number, 1) + 3)
    rate = jnp.where(top > tuning.curvature, jnp.maximum(gain, 0.25), gain)
    learnt = _Tuning(
        tuning.curvature * (top / tuning.curvature) ** rate,
        jnp.sqrt(tuning.reach / jnp.sqrt(top)),
        jnp.where(moving, jnp.minimum(tuning.longest_step, 2 * step) * (1 + gain), 0.5 * top**-0.5),
        *(
            old + gain * (new.mean() - old)
            for old, new in zip(tuning[3:], (gauges.noise, gauges.spread, energy), strict=True)
        ),
    )
    shrunk = tuning._replace(longest_step=step / 4, reach=tuning.reach / 4)
    tuning = optax.tree.where(undone | ~jnp.isfinite(top), shrunk, learnt)
    excess = gauges.heat - both.heat[:, 1]
    window = _Window(
        energy,
        gauges.heat,
        excess,
        gauges.fever,
        gauges.virial,
        gauges.spread,
        jnp.full(chains, undone),
    )
    return (state, stiffest, optax.tree.cast_like(tuning, carry[2])), window


def _judge(record: _Window, dimension: int, localization: Scalar, precision: Scalar) -> Any:
    """The value, its error, and whether the chains settled, by the rules in docs/methods.md."""
    half = record.energy.shape[1] // 2
    kept = _Window(*(series[:, half:] for series in record))
    cooled = record.energy - record.excess_heat
    value, noise = traced_average(cooled[:, half:])
    earlier, earlier_noise = traced_average(cooled[:, half // 2 : half])
    drift, drift_noise = value - earlier, jnp.hypot(noise, earlier_noise)

    virial, virial_noise = traced_average(kept.virial - 2 * kept.excess_heat)
    deficit, excused = dimension - virial, kept.spread.mean() * localization
    owed = deficit - 2 * virial_noise - precision * jnp.abs(value) / 2
    owed = jnp.where(virial_noise > VAGUE * dimension, jnp.maximum(deficit, 0), owed)
    fever, fever_noise = traced_average(kept.fever)
    errors = [
        noise,
        jnp.where(
            owed > 0,
            1.25 * jnp.hypot(drift, drift_noise),
            jnp.sqrt(jnp.maximum(drift**2 - (1.5 * drift_noise) ** 2, 0)),
        ),
        jnp.maximum(deficit - virial_noise - excused, 0) / 2,
        HEAT_DOUBT * kept.heat.mean()
        + jnp.where(jnp.abs(fever) > 3 * fever_noise, jnp.abs(fever * value), 0),
    ]
    return value, jnp.linalg.norm(jnp.array(errors)), (owed <= excused) & ~kept.undone.any()
