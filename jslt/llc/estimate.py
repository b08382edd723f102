"""`estimate_llc`."""

import contextlib

import jax

from jslt.data import checks
from jslt.data.losses import LossFn
from jslt.data.trees import PyTree, as_pytree
from jslt.llc.measure import Measurer
from jslt.llc.plan import plan_run
from jslt.llc.result import LLCEstimate
from jslt.samplers.protocol import Sampler
from jslt.tuning.programs import make_room
from jslt.tuning.progress import reporter
from jslt.tuning.target import prepare
from jslt.tuning.widths import Ladder


def estimate_llc(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    nbeta: float | None = None,
    localization: float | None = None,
    mask: PyTree = None,
    precision: float = 0.01,
    max_steps: int | None = None,
    chains: int | None = None,
    batch_size: int | None = None,
    sampler: Sampler | None = None,
    progress: bool | None = None,
) -> LLCEstimate:
    """The local learning coefficient at `params`:  nβ (E[L] − L(ŵ)).

    The mean is under  exp(−nβ L(w) − (γ/2)‖w − params‖²),  and ŵ is that density's mode.

    Args:
        loss_fn: `loss_fn(params, batch)`, one loss per example or their mean. With no data, a
            potential `loss_fn(params)`.
        params: Any pytree. Its floating-point arrays are sampled.
        data: Any pytree of arrays that share their leading axis, of length n.
        key: A JAX random key. The same key gives the same answer.
        nbeta: nβ. The default is n / log n; it is required with no data.
        localization: γ. The default follows the rule in docs/llc.md, and is reported.
        mask: Booleans shaped like `params` or a prefix of it: which leaves are sampled.
        precision: Stop at this relative standard error.
        max_steps: The most gradients, of one batch each, for each chain. Tuning is included.
        chains: The number of chains.
        batch_size: The rows in one gradient. A step may average several gradients.
        sampler: A sampler to run as it is. By default one is chosen and tuned.
        progress: Whether to show progress. By default, only in a terminal or a notebook.

    Returns:
        The estimate, with its standard error and verdict.
    """
    key, precision = checks.prng_key(key), checks.positive("precision", precision)
    nbeta = None if nbeta is None else checks.positive("nbeta", nbeta)
    localization = None if localization is None else checks.positive("localization", localization)
    max_steps = None if max_steps is None else checks.count("max_steps", max_steps)
    chains = None if chains is None else checks.count("chains", chains)
    batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
    if sampler is not None:
        batch_size = _check_sampler(sampler, batch_size)

    make_room((as_pytree(loss_fn), params, data, sampler), (repr(mask), chains, batch_size))
    with reporter(progress) as report:
        report("checking the problem", None)
        target = prepare(loss_fn, params, data, mask, nbeta, batch_size)
        ladder = Ladder(target)
        target.localize(localization or ladder.default_localization())
        run = plan_run(
            target,
            key,
            ladder.thermal_width(target.localization),
            precision=precision,
            max_steps=max_steps,
            chains=chains,
            minibatches=batch_size is not None and batch_size < target.rows,
            sampler=sampler,
        )
        with contextlib.closing(run.ensemble):
            return Measurer(run, ladder, precision, report).measure()


def _check_sampler(sampler: Sampler, batch_size: int | None) -> int | None:
    """Check a hand-set sampler, and return the batch size to use."""
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be one such as jslt.SGLD(step_size=1e-4), not {sampler!r}.")
    for name in ("step_size", "friction", "batches", "integration_steps"):
        if hasattr(sampler, name):
            checks.positive(name, getattr(sampler, name))
    own = getattr(sampler, "batch_size", None)
    if own is None:
        return batch_size
    if batch_size not in (None, own):
        raise ValueError(f"batch_size is {batch_size}, but the sampler's is {own}. Give only one.")
    return checks.count("batch_size", own)
