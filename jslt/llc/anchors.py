"""Turn to SVRG's control variate where the labels' noise makes a step average many batches."""

import jax
import jax.numpy as jnp

from jslt.core import batches, jaxprs, tracing, trees
from jslt.core.builders import Posterior
from jslt.core.gradients import potential_gradient
from jslt.core.streams import Stream
from jslt.core.trees import PyTree
from jslt.llc.run import Run
from jslt.runtime.programs import program
from jslt.samplers.adaptation import PASS_SHARE, LangevinAdaptation
from jslt.samplers.statistics import STATISTICS_GRADIENTS, WINDOW

FEWEST_BATCHES = 24  # in a pass
STEP_COST = 2 + PASS_SHARE  # with anchors, in gradients for each batch
SAMPLES = 8  # batches, that show the noise at the mode


def would_pay(run: Run) -> bool:
    """Only noise that is there at the mode is cancelled. The rest grows with the distance."""
    target, adaptation = run.target, run.tuning.adaptation
    if not isinstance(adaptation, LangevinAdaptation) or not adaptation.least_batches:
        return False
    sampler = adaptation.sampler
    return bool(
        sampler.anchor_period is None
        and not (target.own_labels or isinstance(target.posterior.data, Stream))
        and target.per_pass >= FEWEST_BATCHES
        and sampler.batches >= 3 * STEP_COST * adaptation.least_batches
        and run.steps_left >= 16 * _least_steps(run)
        and not jaxprs.has_reverse_rule(tracing.program_of(target.posterior.loss_fn).jaxpr)
        and _noise(run.mapper.key, run.plan.sampled, run.plan.origin, target.batch_size)
        > adaptation.noise / 2
    )


def anchored(run: Run) -> Run:
    """Its chains must start again."""
    adaptation = run.tuning.adaptation
    assert isinstance(adaptation, LangevinAdaptation)
    return run.tuned(adaptation=adaptation.anchored(), least_steps=_least_steps(run))


def _least_steps(run: Run) -> int:
    return STEP_COST * WINDOW + run.target.per_pass + STATISTICS_GRADIENTS


@program(static_argnames="batch_size")
def _noise(key: jax.Array, posterior: Posterior, mode: PyTree, batch_size: int) -> jax.Array:
    def square(index: jax.Array) -> jax.Array:
        rows = batches.random_rows(key, posterior.data, batch_size, index)
        return trees.dot(gradient := potential_gradient(posterior, mode, rows), gradient)

    return jax.lax.map(square, jnp.arange(SAMPLES)).mean()
