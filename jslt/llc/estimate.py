"""`estimate_llc`."""

import os
from functools import partial

import jax

from jslt.core.losses import LossFn
from jslt.core.precision import widening
from jslt.core.trees import PyTree
from jslt.io.checkpoints import Checkpoint
from jslt.llc.checkpoint import identity, measure_from
from jslt.llc.request import Request
from jslt.llc.result import LLCEstimate
from jslt.runtime.driver import Report, reporter
from jslt.samplers.protocol import Sampler


def estimate_llc(
    loss_fn: LossFn,
    params: PyTree,
    data: PyTree = None,
    *,
    key: jax.Array,
    nbeta: float | None = None,
    radius: float | None = None,
    localization: PyTree = None,
    labels: str = "data",
    mask: PyTree = None,
    precision: float = 0.01,
    max_steps: int | None = None,
    chains: int | None = None,
    batch_size: int | None = None,
    sampler: Sampler | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> LLCEstimate:
    """The local learning coefficient at `params`:  nβ (E[L] − L(ŵ)).

    The mean is under  exp(−nβ L(w) − (γ/2)‖w − params‖²),  and ŵ is that density's mode.

    Args:
        loss_fn: `loss_fn(params, batch)`, one loss per example or their mean. With no data, a
            potential `loss_fn(params)`.
        params: Any pytree, or a Flax or Equinox model. Its trained weights are sampled.
        data: Any pytree of arrays or indexable sources that share one length, n.
        key: A JAX random key. On a CPU, the same key gives the same answer.
        nbeta: nβ. The default is n / log n; it is required with no data.
        radius: Each leaf has γ = 1 / (radius × its size)². The default is in docs/llc.md:
            the level of the LLC if it has one, and otherwise a round radius.
        localization: γ, in place of `radius`: a number, or a prefix of `params`.
        labels: With "own", L is the KL divergence from the predictions at `params`. It needs `nll`.
        mask: What is sampled: a pattern, a `select`, or booleans shaped like `params`.
        precision: Stop at this relative standard error.
        max_steps: The most gradients, of one batch each, for each chain. Tuning is included.
        chains: The number of chains.
        batch_size: The rows in one gradient. A step may average several gradients.
        sampler: A sampler to run as it is. By default one is chosen and tuned.
        progress: Whether to show progress. By default, only in a terminal or a notebook.
        checkpoint: A file that keeps the chains, and at last the result. The same call goes on
            from it, also with a larger `max_steps`.

    Returns:
        The estimate, with its standard error and verdict.

    Example:
        >>> print(f"{jslt.estimate_llc(loss_fn, params, data, key=key).value:.1f}")
        1.5

    References:
        Lau et al. (2023).
    """
    effort = precision, max_steps, chains, batch_size, sampler, progress
    request = Request(key, nbeta, localization, mask, *effort, radius, labels)
    files: list[Checkpoint] = []  # the first knows the run from before any later turn to float64

    @widening
    def attempt(report: Report) -> LLCEstimate:
        with request.locate(loss_fn, params, data, report).run() as run:
            identify = partial(identity, vars(request), run.target, run.mapper.chains)
            files.append(Checkpoint(checkpoint, identify))
            return measure_from(files[0], run, report)

    with reporter(progress) as report:
        return attempt(report)
