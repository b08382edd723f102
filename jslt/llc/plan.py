"""Choose the sampler, the chains and the budget from the problem's shapes alone.

No value enters these choices, so a call with new parameters runs the code already compiled.
"""

import dataclasses

import jax
import numpy as np

from jslt.samplers.protocol import Sampler
from jslt.tuning.ensemble import Ensemble
from jslt.tuning.exact import ExactRun
from jslt.tuning.frames import Frame, WhitenedFrame
from jslt.tuning.langevin import LangevinRun
from jslt.tuning.runs import Run
from jslt.tuning.target import DENSE_LIMIT, LARGE, Target

SMALL = 2**19  # rows × numbers a row, up to which exact HMC beats minibatches
HEAT_PER_PRECISION = 3.0  # so that the doubt about the heat takes 60% of the error allowed


def plan_run(
    target: Target,
    key: jax.Array,
    thermal_width: float,
    *,
    precision: float,
    max_steps: int | None,
    chains: int | None,
    minibatches: bool,
    sampler: Sampler | None,
) -> Run:
    """`minibatches` says that the user asked for batches smaller than the data."""
    on_cpu = jax.default_backend() == "cpu"
    work = target.rows * max(target.dimension, target.activations)
    dense = sampler is None and target.dimension <= DENSE_LIMIT

    if dense and work <= SMALL and not minibatches:
        target.batch_size = target.rows
        chains = chains or int(np.clip(2 ** int(np.log2(SMALL / work)), 8, 256))
        group = chains // 2 if on_cpu and chains % 2 == 0 else chains
        ensemble = Ensemble(key, chains, group, threaded=on_cpu)
        return ExactRun(WhitenedFrame(target, thermal_width), ensemble, max_steps or 2_000_000)

    chains = chains or (2 if target.dimension > LARGE else 4)
    # XLA spreads a large batch over the cores by itself, and each thread would hold its own.
    threaded = on_cpu and target.batch_size * target.activations < max(SMALL, target.dimension)
    ensemble = Ensemble(key, chains, 1 if on_cpu else chains, threaded)
    frame = (WhitenedFrame if dense else Frame)(target, thermal_width)
    max_steps = max_steps or max(1_000_000, 20_000 * target.per_pass)
    if sampler is None:
        return LangevinRun(frame, ensemble, max_steps, min(HEAT_PER_PRECISION * precision, 0.15))
    if hasattr(sampler, "batch_size"):
        sampler = dataclasses.replace(sampler, batch_size=target.batch_size)
    return Run(frame, ensemble, sampler, max_steps)
