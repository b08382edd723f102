"""The default question: the level of the LLC, or else a round radius. See docs/llc.md."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jslt.llc.length_scales import LengthScales
from jslt.llc.measure import measure
from jslt.llc.result import LLCEstimate
from jslt.llc.run import Run
from jslt.runtime.driver import Report, within
from jslt.runtime.target import Target
from jslt.stats.llc import IDLE, MOST_LOST
from jslt.stats.verdict import INTERRUPTED, OTHER_NETWORK

ROUND_RADIUS = 1 / 16  # the widest
LEVEL = 1.05  # the most growth of a level LLC, as the radius doubles
FEW = 32  # weights, for which a level is always looked for
# Rises under nudges, in half nats a weight.
HOLDS, WIDE, NEGLIGIBLE = 1e2, 1e3, 1e6
TRIALS, TRIAL_PRECISION, TRIAL_STEPS = 4, 0.03, 40_000

type Planner = Callable[[Target, LengthScales], Run]


class Default(NamedTuple):
    """The radius, or else the localization at which the LLC is level."""

    radius: float | None
    localization: float | dict[str, float] | None = None
    gradients: int = 0  # of a row each, that the choice took


def default(
    sized: LengthScales, balanced: Callable[[], LengthScales], trial: Planner | None, report: Report
) -> Default:
    """`sized` is in units of the leaves' sizes. With no `trial`, only a convex loss has a level."""
    half, spent = sized.half, 0
    if sized.falls_outwards:  # as on data that a classifier separates
        return Default(round_radius(sized))
    if sized.is_convex:  # there is no basin to leave
        scales = balanced()
        rung = 4 + (max(scales.bend, 0) if scales.weight_size else scales.bend)
        if scales.first < scales.bend and scales.rise(rung) < WIDE * half:
            rung = scales.reaching(WIDE * half, rung)
        elif math.inf > scales.rise(rung) >= NEGLIGIBLE * half:
            rung = scales.reaching(NEGLIGIBLE * half, rung)
        return Default(None, _at(scales, rung).localizations)
    if trial and (2 * half <= FEW or sized.rise(max(sized.bend, 0)) >= HOLDS * half):
        scales, earlier = balanced(), None
        first = min(scales.bend - 2, scales.reaching(WIDE * half, scales.first))
        first = max(first, -4) if scales.weight_size and 2 * half > FEW else first
        rungs = range(first, first + 2 * TRIALS, 2)
        runs = (trial(_at(scales, rung), scales) for rung in rungs)
        for rung, found in zip(rungs, at_rising_radii(runs, within(report, "trial")), strict=True):
            if INTERRUPTED in found.problems:
                raise KeyboardInterrupt
            spent += found.gradient_evaluations
            if is_level(found, earlier, 4):
                # What an idle hold still hides falls as its square, and a wider one costs nothing.
                rung += 3 * _is_idle(found)
                return Default(None, _at(scales, rung).localizations, spent)
            if any(problem.name not in OTHER_NETWORK for problem in found.problems):
                break
            earlier = found
    return Default(round_radius(sized), None, spent)


def round_radius(scales: LengthScales) -> float:
    """The widest at which plain noise, which costs more than the chains do, keeps the function."""
    rungs = [ROUND_RADIUS / 2**halvings for halvings in range(9)]
    most = MOST_LOST * scales.learned or math.inf
    return next((r for r in rungs if scales.rise_at(r * scales.target.unit) <= most), rungs[-1])


def at_rising_radii(runs: Iterable[Run], report: Report) -> Iterator[LLCEstimate]:
    """Each run starts where the last one ended."""
    last = None
    for run in runs:
        run = run.following(last and last.tuned_to(with_chains=True))
        try:
            found, last = measure(run, report, keep_chains=True)
        finally:
            run.mapper.close()
        last = last if found.diagnostics else None
        yield found


def is_level(found: LLCEstimate, narrower: LLCEstimate | None, ratio: float) -> bool:
    """Whether the hold is idle, or a radius that is `ratio` times less reads alike."""
    most = LEVEL ** math.log2(ratio) - 1
    alike = narrower is not None and abs(found.value - narrower.value) <= most * narrower.value
    return found.reliable and (alike or _is_idle(found))


def _is_idle(found: LLCEstimate) -> bool:
    return found.diagnostics is not None and found.diagnostics.held < IDLE * found.value


def _at(scales: LengthScales, rung: int) -> Target:
    return scales.target.localized(float(f"{scales.width(rung) ** -2:.2g}"))
