"""`Monitor`: the LLC at one checkpoint after another, under one question."""

import dataclasses
import functools
import math
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jslt.core import checks, likelihoods, precision, weights
from jslt.core.losses import LossFn
from jslt.core.trees import PyTree
from jslt.interop.pytorch import as_params
from jslt.llc.measure import measure
from jslt.llc.refined import checked_components
from jslt.llc.request import Located, Request
from jslt.llc.result import LLCEstimate
from jslt.llc.run import Pretuned
from jslt.runtime.driver import Report, reporter, within
from jslt.runtime.target import Target
from jslt.stats import verdict
from jslt.stats.traces import Traces
from jslt.stats.verdict import INTERRUPTED, Problem
from jslt.training.trajectory import Trajectory

PRECISION = 0.03


@dataclasses.dataclass
class _Curve:
    """Of the whole model or of one component."""

    mask: PyTree
    tuned: Pretuned | None = None
    found: list[LLCEstimate | None] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)


class Monitor:
    """Call it with the parameters in a training loop. See docs/training.md.

    The data, the random numbers and the question are the same at every call, so the results
    compare. Any part of the question that is not given is fixed at the first call.

    Args:
        components: Masks by name. Each gets a curve of its own, beside that of the whole.
        budget: The most time to take, as a share of that spent outside the monitor. A call that
            comes too soon measures nothing, and returns an empty dict.
        settings: Those of `estimate_llc`, except that `precision` is 0.03 by default.

    Example:
        >>> monitor = jslt.Monitor(loss_fn, data, key=key)
        >>> sorted(monitor(params, step=0))
        ['llc', 'llc_loss', 'llc_reliable', 'llc_stderr']

    References:
        Hoogland et al. (2024).
    """

    def __init__(
        self,
        loss_fn: LossFn,
        data: PyTree = None,
        *,
        key: jax.Array,
        components: Mapping[str, PyTree] | None = None,
        budget: float | None = None,
        **settings: Any,
    ) -> None:
        self._loss_fn, self._given = loss_fn, data
        self._data, self._widened = data, False  # checked once, and whether it is in float64
        self._request = Request.of(key, settings, precision=PRECISION)
        self._components = {} if components is None else checks.named("components", components)
        self._whole = _Curve(self._request.mask)
        self._parts = {name: _Curve(mask) for name, mask in self._components.items()}
        self._budget = math.inf if budget is None else checks.positive("budget", budget)
        self._pinned = self._interrupted = False
        self._due, self._calls = -math.inf, 0
        self._steps: list[int] = []
        self._losses: list[float] = []
        self.latest: LLCEstimate | None = None  # the last full estimate, with its traces

    def __call__(self, params: PyTree, step: int | None = None) -> dict[str, float]:
        """Measure, and return plain numbers for a logger. `step` defaults to the call's number.

        With a loss that is built on `from_torch`, `params` may be the live module.
        """
        step = self._calls if step is None else operator.index(step)
        if time.monotonic() < self._due:
            self._calls += 1
            return {}
        jax.block_until_ready(params)  # or training that is still under way would count here
        start = time.monotonic()
        load = functools.cache(lambda: as_params(params))
        with reporter(self._request.progress) as report:
            if not self._pinned:
                self._pin(load(), report)
            log = self._measure(load, step, report)
        self._due, self._calls = (
            (now := time.monotonic()) + (now - start) / self._budget,
            self._calls + 1,
        )
        if self._interrupted:  # the training loop must stop too
            raise KeyboardInterrupt
        return log

    @property
    def trajectory(self) -> Trajectory:
        """All that has been measured."""

        def of(curve: _Curve, **parts: Any) -> Trajectory:
            return Trajectory.of(self._steps, self._losses, curve.found, curve.problems, **parts)

        return of(self._whole, parts={name: of(curve) for name, curve in self._parts.items()})

    @precision.widening
    def _pin(self, params: PyTree, report: Report) -> None:
        if self._components:
            checked_components(params, self._components)
        # A level at one checkpoint says nothing of the others, unless the loss is convex.
        problem = self._loss_fn, params, self._given
        whole = self._request.locate(*problem, report, trials=False)
        self._request, self._data = whole.request, whole.data
        self._pinned, self._widened = True, precision.is_widened()

    def _measure(self, load: Callable[[], PyTree], step: int, report: Report) -> dict[str, float]:
        curves = {"": self._whole} | {f"/{name}": curve for name, curve in self._parts.items()}
        results: list[tuple[LLCEstimate | None, tuple[Problem, ...]]] = []
        params, loss, log, self._interrupted = None, math.nan, {}, False
        wholes: dict[bool, Located] = {}
        for name, curve in curves.items():
            if self._interrupted:
                results.append((None, (INTERRUPTED,)))
                continue
            try:
                params = load() if params is None else params
                shown = within(report, f"step {step:,}{name}")
                found, own_loss = self._estimate(params, curve, wholes, shown)
                results.append((found, found.problems))
                loss = loss if name else own_loss
            except (ValueError, OSError) as error:  # one bad checkpoint must not end a long run
                results.append((None, (verdict.not_measured(error),)))
            self._interrupted = INTERRUPTED in results[-1][1]

        self._steps.append(step)
        self._losses.append(loss)
        self.latest = results[0][0]
        for (name, curve), (own, problems) in zip(curves.items(), results, strict=True):
            curve.problems += [problem.of(f"step {step:,}") for problem in problems]
            curve.found.append(own and _without_traces(own))
            log[f"llc{name}"] = own.value if own else math.nan
            log[f"llc_stderr{name}"] = own.stderr if own else math.nan
            log[f"llc_reliable{name}"] = float(not problems)
        return log | {"llc_loss": loss}

    @precision.widening
    def _estimate(
        self, params: PyTree, curve: _Curve, wholes: dict[bool, Located], report: Report
    ) -> tuple[LLCEstimate, float]:
        """And the mean loss at the parameters. `wholes` keeps the checked model for its parts."""
        if self._widened:
            precision.widen()
        elif precision.is_widened():
            self._pin(params, report)
        if self._widened not in wholes:
            wholes[self._widened] = self._request.locate(self._loss_fn, params, self._data, report)
        with wholes[self._widened].part(curve.mask, report).run() as run:
            first, target = next(filter(None, curve.found), None), run.target
            if first and first.dimension != (now := target.dimension):
                raise ValueError(f"params has {now:,} weights, and had {first.dimension:,}.")
            found, run = measure(run.following(curve.tuned), report)
            curve.tuned = run.tuned_to() if found.diagnostics else None
        if target.own_labels and curve is self._whole:
            return found, self._labelled_loss(params, target)
        return found, found.center_loss

    def _labelled_loss(self, params: PyTree, target: Target) -> float:
        if not likelihoods.has_labels(data := target.given.data):
            return math.nan
        loss_fn, example = likelihoods.for_data(self._loss_fn, data), target.given.example()
        split = weights.split_with(loss_fn, params, self._whole.mask, example, target.fixed)
        losses = target.with_posterior(loss_fn=split.loss, data=data).losses(split.center)
        return float(np.asarray(losses)[target.sample].mean(dtype=float))


def _without_traces(estimate: LLCEstimate) -> LLCEstimate:
    empty = Traces(*(series[:, :0].copy() for series in estimate.traces))
    return dataclasses.replace(estimate, traces=empty)
