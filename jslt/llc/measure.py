"""The steps of an LLC for the driver: find the mode, and sample until the verdict is final."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from jslt.core import precision
from jslt.llc import anchors, baseline, low_rank, preconditioner
from jslt.llc.baseline import Steps
from jslt.llc.result import LLCEstimate, Settings
from jslt.llc.run import Run
from jslt.llc.windows import is_wild
from jslt.runtime.driver import Report, Step, drive
from jslt.samplers.adaptation import LangevinAdaptation
from jslt.samplers.statistics import WINDOW
from jslt.stats import traces, verdict
from jslt.stats.averages import UNKNOWN, Measurement
from jslt.stats.baseline_free import baseline_free_estimates
from jslt.stats.llc import LEAST_DRAWS
from jslt.stats.traces import Traces

GROWTH = 1.25  # of the run between two chances to end it
COOLINGS = 5


def measure(
    run: Run,
    report: Report,
    checkpoint: Callable[[Run], None] | None = None,
    keep_chains: bool = False,
) -> tuple[LLCEstimate, Run]:
    """A new run, or one from a checkpoint. `keep_chains` is for a caller that runs them on."""
    run, interrupted = drive(_steps(run, keep_chains), report, checkpoint)
    if interrupted:
        run = run._replace(problems=(verdict.INTERRUPTED,))
    return _estimate(run), run


def _steps(run: Run, keep_chains: bool) -> Steps[None]:
    if run.chains is None:
        run.prepare()
        run = yield from baseline.find(run)
        yield Step(run, "warming up")
        if run.steps_left >= WINDOW:
            run = preconditioner.restarted(run._replace(starts=None), run.starts)
    done = False
    while run.chains and not done:
        yield _shown(run._replace(resumable=True))
        if not run.can_go_on:
            run = _checked_for_rounding(run)
            break
        refit = run.next_refit if run.preconditioner == "dense" else 0
        run = run.advanced(min(run.next_look, refit or run.next_look))
        if run.tuning.diverged:
            yield Step(run._replace(summary=None, problems=(_divergence(run),)))
            return
        if anchors.would_pay(run):
            run = anchors.anchored(run).started(run.positions())
        if (windows := int(run.tuning.windows)) == refit > 0:
            run = preconditioner.refitted(run)
        if windows >= run.next_look:
            run = run._replace(next_look=4 * math.ceil(GROWTH * windows / 4))
            if windows * WINDOW >= LEAST_DRAWS:
                run, done = yield from _conclude(run)
            if not done and low_rank.is_due(run):
                yield Step(run, "looking for a preconditioner")
                run, positions = low_rank.refitted(run)
                run = run if positions is None else preconditioner.restarted(run, positions)

    if run.summary and any(map(run.summary.flags.get, verdict.OTHER_NETWORK)):
        yield Step(run)
        return
    if run.traces and not run.problems:
        last, run = [run], run._replace(chains=None)  # so that the chains can be freed
        run = yield from baseline.look_lower(last.pop(), keep_chains)
    if not done and (run.summary is None or run.summary.flags["out of steps"]):
        spent = math.ceil(run.steps), int(run.tuning.windows) * WINDOW
        short = verdict.out_of_steps(_measured(run), run.setup.precision, *spent)
        run = run._replace(problems=(*run.problems, short))
    yield Step(run)


def _conclude(run: Run) -> Steps[tuple[Run, bool]]:
    """Mend what can be mended, and say whether there is nothing left to wait for."""
    if (run := _checked_for_rounding(run)).summary is None:
        return run, False
    run = yield from baseline.refine(run)
    summary, adaptation, windows = run.summary, run.tuning.adaptation, int(run.tuning.windows)
    assert summary is not None
    if summary.flags["overheated"] and isinstance(adaptation, LangevinAdaptation):
        # The verdict reads the last half of the run, so a cooling shows once the run has doubled.
        if run.cooled_at and windows < 2 * run.cooled_at[-1]:
            return run, False
        if len(run.cooled_at) < COOLINGS:
            run = run.tuned(adaptation=adaptation.cooled())
            return run._replace(cooled_at=(*run.cooled_at, windows)), False
    if not summary.done and summary.value < 0:
        run = yield from baseline.look_lower(run, keep_chains=True)
    return run, summary.done or bool(run.problems)


def _checked_for_rounding(run: Run) -> Run:
    """Compare the loss with float64 where the chains are, the lowest of them above all.

    If a shortlist is too coarse, the run forgets its draws and goes on without one.
    """
    target, before = run.target, run.inner_rounding
    if run.summary is None or target.half_epsilon:
        return run
    if target.reference and (target.is_quick or target.plain):
        order = run.traces[-1].energy[:, -1].argsort().tolist()
        at = (
            run.weights(run.position_of(i)) for i in {order[0], order[len(order) // 2], order[-1]}
        )
        run = run._replace(inner_rounding=target.inner_rounding(at))
        if abs(run.inner_rounding - before) > run.allowed / 20:
            run = run.advanced(0)
    if run.summary and run.summary.diagnostics.rounding_error > run.allowed / 2:
        if target.shortlisted:
            return run.exact()
        precision.widen()
    return run


def _divergence(run: Run) -> verdict.Problem:
    last = run.traces[-1]
    lost = is_wild(last.energy, run.target.dimension)
    lost[:, -1] |= ~np.isfinite(np.hstack(last)).all(axis=1) | ~lost.any()
    draw, chain = np.argwhere(lost.T)[0]
    return verdict.divergence(int(chain), draw + run.tuning.windows * WINDOW - lost.shape[1])


def _measured(run: Run) -> Measurement:
    return Measurement(run.summary.value, run.summary.stderr) if run.summary else UNKNOWN


def _shown(run: Run) -> Step[Run]:
    if run.summary is None:
        return Step(run)
    measured, least = _measured(run), run.tuning.windows * WINDOW / LEAST_DRAWS
    done = min(run.allowed / measured.stderr, 2) ** 2 / 2 if measured.stderr > 0 else 0.0
    done = min(max(min(done, least), run.steps / run.max_steps), 1)
    return Step(run, f"LLC {measured} after {run.steps:,.0f} steps", float(done))


def _estimate(run: Run) -> LLCEstimate:
    target, summary, free = run.target, run.summary, (UNKNOWN, UNKNOWN)
    whole = traces.join(
        [Traces(*[np.empty((run.mapper.chains, 0))] * len(Traces._fields)), *run.traces]
    )
    whole = whole._replace(energy=whole.energy - run.mode.energy)
    if summary is not None:
        free = baseline_free_estimates(whole, summary.value, summary.diagnostics)
    paired = np.asarray(target.posterior.baseline).mean(dtype=float)
    sampler = run.sampler
    if run.tuning.adaptation is not None:
        sampler = run.tuning.adaptation.sampler
        numbers = {k: x.item() for k, x in vars(sampler).items() if hasattr(x, "item")}
        sampler = dataclasses.replace(sampler, **numbers)
    assert sampler is not None
    return LLCEstimate(
        problems=(
            *(verdict.explain(summary, run.tuning.windows * WINDOW) if summary else ()),
            *run.problems,
        ),
        value=_measured(run).value,
        stderr=_measured(run).stderr,
        dimension=target.dimension,
        gradient_evaluations=run.gradients * target.batch_size,
        loss=float(paired + run.mode.energy / target.nbeta),
        descent=run.center_energy - run.mode.energy,
        from_variance=free[0],
        from_two_temperatures=free[1],
        steps=math.ceil(run.steps),
        settings=Settings(
            nbeta=target.nbeta,
            localization=target.localizations,
            precision=float(run.setup.precision),
            max_steps=run.max_steps,
            chains=run.mapper.chains,
            batch_size=target.batch_size,
            sampler=sampler,
            preconditioner=run.preconditioner,
            labels="own" if target.own_labels else "data",
            **run.asked,
        ),
        diagnostics=summary.diagnostics if summary else None,
        traces=whole,
    )
