"""Turn to SVRG's control variate where the labels' noise makes a step average many batches."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jslt.core import arrays, batches, jaxprs, tracing, trees
from jslt.core.builders import Posterior
from jslt.core.gradients import potential_gradient
from jslt.core.streams import Stream
from jslt.llc.run import Run
from jslt.runtime.programs import program
from jslt.samplers.adaptation import PASS_SHARE, LangevinAdaptation
from jslt.samplers.kinetic import KineticState
from jslt.samplers.statistics import STATISTICS_GRADIENTS, WINDOW

FEWEST_BATCHES = 24  # in a pass
MOST_WEIGHTS = 2**22  # an anchor is two more copies of them
STEP_COST = 2 + PASS_SHARE  # with anchors, in gradients for each batch
SAMPLES = 8  # batches, that show the noise
AGE, MOST_LEFT = 2, 1 / 8  # the share of the noise that may be left, so many steps from an anchor


def would_pay(run: Run) -> bool:
    target, adaptation = run.target, run.tuning.adaptation
    if not isinstance(adaptation, LangevinAdaptation) or not adaptation.least_batches:
        return False
    sampler = adaptation.sampler
    return bool(
        sampler.anchor_period is None
        and not (target.own_labels or isinstance(target.posterior.data, Stream))
        and target.per_pass >= FEWEST_BATCHES
        and target.dimension <= MOST_WEIGHTS
        and not target.posterior.meshed
        and sampler.batches >= 3 * STEP_COST * adaptation.least_batches
        and run.steps_left >= 16 * _least_steps(run)
        and not jaxprs.has_reverse_rule(tracing.program_of(target.posterior.loss_fn).jaxpr)
        and _noise_left(run, float(sampler.step_size)) < MOST_LEFT
    )


def anchored(run: Run) -> Run:
    """Its chains must start again."""
    adaptation = run.tuning.adaptation
    assert isinstance(adaptation, LangevinAdaptation)
    return run.tuned(adaptation=adaptation.anchored(), least_steps=_least_steps(run))


def _least_steps(run: Run) -> int:
    return STEP_COST * WINDOW + run.target.per_pass + STATISTICS_GRADIENTS


def _noise_left(run: Run, step: float) -> float:
    assert run.chains is not None
    state, size = arrays.at(run.chains[0].state, 0), run.target.batch_size
    return float(_noise_ratio(run.mapper.key, run.plan.sampled, state, AGE * step, size))


@program(static_argnames="size")
def _noise_ratio(
    key: jax.Array, posterior: Posterior, state: KineticState, time: float, size: int
) -> jax.Array:
    def gradients(index: jax.Array) -> tuple[jax.Array, ...]:
        rows = batches.random_rows(key, posterior.data, size, index)
        ends = state.position, trees.add(state.position, time, state.momentum)
        return tuple(ravel_pytree(potential_gradient(posterior, at, rows))[0] for at in ends)

    here, ahead = jax.lax.map(gradients, jnp.arange(SAMPLES))
    return (ahead - here).var(axis=0).sum() / here.var(axis=0).sum()
