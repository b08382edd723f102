"""Choose the sampler, the chains and the budget from the problem's shapes alone.

No value enters these choices, so a call with new parameters runs the code already compiled.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import memory, sharding, trees
from jslt.core.streams import Stream
from jslt.core.trees import Scalar
from jslt.llc.length_scales import LengthScales
from jslt.llc.mode import Mode
from jslt.llc.run import Run
from jslt.llc.windows import Tuning
from jslt.runtime.devices import LANES, free_devices, lanes, on_cpu
from jslt.runtime.mapper import Mapper
from jslt.runtime.target import DENSE_LIMIT, LARGE, Target
from jslt.samplers.adaptation import Adaptation, HMCAdaptation, LangevinAdaptation
from jslt.samplers.full_batch import HMC
from jslt.samplers.heat import is_accounted_for, is_adjusted
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.protocol import Sampler, batch_rows
from jslt.samplers.statistics import WINDOW
from jslt.stats.llc import SHORT_BURN_INS, Setup
from jslt.stats.traces import Record

SMALL = 2**19  # rows × numbers a row, up to which exact HMC beats minibatches
COPIES = 8  # of the weights, that a chain may hold


def heat_share(precision: Scalar, most: float = 0.15) -> Scalar:
    """Of the energy. The doubt about the heat then takes 60% of the error allowed."""
    return (jnp.minimum if isinstance(precision, jax.Array) else min)(3 * precision, most)


def plan_run(
    target: Target,
    scales: LengthScales,
    key: jax.Array,
    *,
    precision: float,
    heat: Scalar,
    max_steps: int | None,
    chains: int | None,
    minibatches: bool,
    sampler: Sampler | None,
) -> Run:
    """`minibatches` says that the user asked for batches smaller than the data."""
    dimension, dtype = target.dimension, trees.dtype(target.center)
    dense = dimension <= DENSE_LIMIT and not target.is_split
    small = dense and not isinstance(target.posterior.data, Stream)
    exact = sampler is None and not minibatches and small and target.rows * target.row_work <= SMALL
    if exact:
        target = dataclasses.replace(target, batch_size=target.rows)
    if sampler is not None and hasattr(sampler, "batch_size"):
        sampler = dataclasses.replace(sampler, batch_size=target.batch_size)  # type: ignore[type-var]
    rows = target.batch_size if sampler is None else batch_rows(sampler, target.posterior)
    if isinstance(target.posterior.data, Stream) and rows > target.batch_size:
        raise ValueError(
            f"{type(sampler).__name__} needs all the data at once, and it is streamed."
        )
    tiny = exact or (sampler is not None and small and rows * target.row_work <= SMALL)
    mapper = _mapper(key, target, rows, chains, tiny, exact)

    max_steps = max_steps or max(2_000_000 if exact else 1_000_000, 20_000 * target.per_pass)
    thermal_width = scales.thermal_width(target.localization)
    axes = thermal_width * np.eye(dimension) if dense and sampler is None else None
    width = thermal_width if axes is None else 1.0
    adaptation: Adaptation | None = None
    if exact:
        adaptation = HMCAdaptation(HMC(0.5, 4, warmup=0), np.ones(dimension), np.zeros(4))
    elif sampler is None:
        adaptation = LangevinAdaptation(
            KineticLangevin(width / 4, 1 / width, target.batch_size),
            heat,
            target.localization * (thermal_width / width) ** 2,
            dimension,
            target.per_pass,
            target.least_batches if on_cpu() else None,
        )
    # The budget holds at least 16 windows of HMC, or 8 of Langevin.
    most = np.clip(max_steps // WINDOW // (16 if exact else 8), 1 + exact, 2**24)
    kernel = sampler if adaptation is None else adaptation.sampler
    assert kernel is not None
    setup = Setup(
        localization=target.localization,
        precision=precision,
        prior_energy=scales.rise_at(target.localization**-0.5),
        learned=math.inf if scales.is_convex_on_ray else scales.learned,
        dimension=dimension,
        thermal_width=thermal_width,
        bend_width=scales.bend_width,
        adjusted=is_adjusted(kernel),
        accounted_for=is_accounted_for(kernel),
        burn_ins=SHORT_BURN_INS,
        virial_at_draws=axes is not None,
    )
    tuning, record = (
        Tuning(adaptation, width, 0, most).typed(dtype),
        Record.empty(mapper.chains, dtype),
    )
    start = target.center if axes is None else np.zeros(dimension, dtype)
    unknown = Mode(start, 0.0, math.inf, math.inf, 0)
    return Run(
        target, mapper, sampler, max_steps, setup, tuning, record, target.center, axes, unknown
    )


def _mapper(
    key: jax.Array, target: Target, rows: int, chains: int | None, tiny: bool, exact: bool
) -> Mapper:
    """`tiny` gradients cost less than their dispatch, so many chains share one."""
    meshed, dimension = target.posterior.meshed, target.dimension
    devices = 1 if meshed else len(free_devices())
    cores = LANES.get() if on_cpu() else 1
    least, most = (8, 256) if tiny else (2 if target.row_work > LARGE else 4, 64)
    if not (on_cpu() or meshed):
        wanted = devices * lanes(max(rows * target.activations, COPIES * dimension), least, most)
    elif tiny:
        work = max(rows * target.row_work, dimension**2 * exact)  # or the preconditioner's
        wanted = max(int(np.clip(2 ** int(np.log2(SMALL / work)), least, most)), cores)
    else:
        wanted = least if target.row_work > LARGE else max(least, cores)
    chains = chains or math.ceil(min(wanted, max(most, cores)) / devices) * devices
    side_by_side = tiny or not (on_cpu() or meshed)
    group = chains // math.gcd(chains, cores) if side_by_side else 1
    # XLA spreads a large batch over the cores by itself, and each thread would hold its own.
    threaded = on_cpu() and (
        tiny or bool(target.plain) or rows * target.activations < max(SMALL, dimension)
    )
    held = math.ceil(chains / devices)
    memory.require(
        held * COPIES * sharding.local_size(target.center) * trees.dtype(target.center).itemsize
        + min(group, held) * rows * target.bytes_per_row,
        f"{chains:,} chains on {rows:,} rows at a time",
        "Lower chains, take minibatches, or sample fewer weights with mask.",
    )
    return Mapper(key, chains, group, threaded, meshed)
