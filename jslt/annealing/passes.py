"""The host loop: find a route, then send replicates along it with more and more effort."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jslt.annealing import checks
from jslt.annealing.model import Model
from jslt.annealing.pilot import Pilot
from jslt.annealing.scouts import Basin, Scouts, missed_share
from jslt.annealing.stages import Crossing, Stage, Station
from jslt.annealing.swarm import Budget, OutOfGradientsError, Swarm, steer
from jslt.estimators import replicates, verdict
from jslt.estimators.averages import UNKNOWN, Measurement
from jslt.estimators.verdict import Problem
from jslt.samplers.smc import BLOCK
from jslt.tuning.progress import Report

REPLICATES = 16
MARGIN = 1.25  # an error that is itself estimated would stop the run whenever it came out small
MOST_GROWTH = 16.0  # of the work from one pass to the next
MOST_NUMBERS = 2**22  # in a replicate's positions and records


class Reading(NamedTuple):
    """What was read at a station. `goal` is the number whose error ends the run."""

    goal: Measurement
    extras: Any = None
    scale: float = 1.0  # of the goal, for each nat of βnL


Reader = Callable[[Swarm, Crossing, float], Reading]  # the last argument is the effort


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the last pass was made."""

    precision: float
    max_gradients: int
    replicates: int
    particles: int  # in each replicate
    stages: int
    moves: int  # over all stages


class Outcome(NamedTuple):
    readings: list[Reading]  # for each station; empty if no pass was finished
    problems: tuple[Problem, ...]
    settings: Settings
    gradient_evaluations: int

    def readings_or(self, extras: Any, count: int) -> list[Reading]:
        return self.readings or [Reading(UNKNOWN, extras)] * count


@dataclasses.dataclass
class _Pass:
    readings: list[Reading]
    noise: float  # the largest error, before any comparison with the pass before
    rounding: np.ndarray
    missed: float
    cost: int
    size: int
    moves: int


class Annealer:
    def __init__(
        self,
        model: Model,
        stations: list[Station],
        read: Reader,
        *,
        key: jax.Array,
        precision: float,
        max_gradients: int | None,
        report: Report,
    ) -> None:
        self.model, self.stations, self.read = model, stations, read
        self.key, self.precision, self.report = key, precision, report
        work = max(station.rows for station in stations) * max(model.activations, 4)
        self.budget = Budget(max_gradients or int(np.clip(2**38 / work, 2**23, 2**28)))
        self.route: list[Stage] = []
        self.basins: list[Basin] = []
        self.passes: list[_Pass] = []
        self.swarms = 0

    def run(self) -> Outcome:
        problems = []
        try:
            self._explore()
            self._refine()
        except OutOfGradientsError:
            pass
        except KeyboardInterrupt:
            if not self.passes:
                raise
            problems.append(verdict.INTERRUPTED)
        return self._outcome(problems)

    def _swarm(self, copies: int, size: int) -> contextlib.closing[Swarm]:
        self.swarms += 1
        key = jax.random.fold_in(self.key, self.swarms)
        return contextlib.closing(Swarm(self.model, key, copies, size, self.budget))

    def _explore(self) -> None:
        self.report("finding a route", None)
        with self._swarm(max(4, math.ceil(6 * self.model.dimension / BLOCK)), BLOCK) as swarm:
            checks.some_have_weight(swarm)
            scouts = Scouts(swarm)
            for stage in Pilot(swarm).route(self.stations):
                self.route.append(stage)
                scouts.recruit()
            self.report("looking for other basins", None)
            self.basins = scouts.search(self.route[-1])
        with self._swarm(REPLICATES, BLOCK) as swarm:
            checks.sample_fits_log_prob(swarm, self.route[0])

    def _refine(self) -> None:
        """More moves cure poor mixing, and more particles the chance shares of separate basins.

        Whichever was raised last is raised again, for as long as that pays.
        """
        effort, size, by_size, growth = 1.0, BLOCK, False, 1.0
        while True:
            self.passes.append(last := self._make_pass(effort, size))
            worst = max(reading.goal.stderr for reading in last.readings)
            wanted = max(self.precision, float(last.rounding.max()) * 2)
            if MARGIN * worst <= wanted:
                return
            if len(self.passes) > 1 and not last.noise < self.passes[-2].noise * growth**-0.25:
                by_size = not by_size
            affordable = 0.9 * (self.budget.most - self.budget.gradients) / last.cost
            needed = 1.5 * (MARGIN * min(worst, 1e3) / wanted) ** 2
            if (growth := min(max(needed, 2.0), MOST_GROWTH, affordable)) < 1.5:
                return
            room = MOST_NUMBERS / (size * (self.model.dimension + 100))
            doublings = int(math.log2(max(min(growth, room), 1))) if by_size else 0
            effort, size = effort * growth / 2**doublings, size * 2**doublings

    def _make_pass(self, effort: float, size: int) -> _Pass:
        spent, readings, rounding, spreads = self.budget.gradients, [], [], []
        counts = [math.ceil(effort * stage.moves) for stage in self.route]
        with self._swarm(REPLICATES, size) as swarm:
            for index, (stage, moves) in enumerate(zip(self.route, counts, strict=True)):
                self.report(self._status(), index / len(self.route))
                crossing = stage.build(self.model)
                swarm.cross(crossing, moves)
                step_size = steer(stage.step_size, swarm.acceptance)
                self.route[index] = dataclasses.replace(stage, step_size=step_size)
                if stage.arrives:
                    spreads.append(replicates.spread(swarm.log_evidence))
                    readings.append(self.read(swarm, crossing, effort))
                    rounding.append(readings[-1].scale * checks.rounding(crossing, self.model))
            missed = max((missed_share(basin, swarm) for basin in self.basins), default=0.0)

        noise = max(np.nan_to_num(r.goal.stderr, nan=math.inf) for r in readings)
        before = self.passes[-1].readings if self.passes else [None] * len(readings)
        readings = list(map(_with_bias, readings, before, spreads, rounding))
        cost = self.budget.gradients - spent
        return _Pass(readings, noise, np.array(rounding), missed, cost, size, sum(counts))

    def _status(self) -> str:
        if not self.passes:
            return "first pass"
        worst = max(reading.goal.stderr for reading in self.passes[-1].readings)
        return f"pass {len(self.passes) + 1}; the error so far is {worst:.2g} nats"

    def _outcome(self, problems: list[Problem]) -> Outcome:
        last = self.passes[-1] if self.passes else _Pass([], 0.0, np.zeros(1), 0.0, 0, 0, 0)
        worst = max((reading.goal.stderr for reading in last.readings), default=math.inf)
        if last.missed > self.precision:
            problems.append(verdict.missed_basin(last.missed))
        if last.rounding.max() > 0.7 * self.precision:
            problems.append(verdict.rounding(last.rounding.max()))
        elif worst > self.precision and not problems:
            problems.append(verdict.out_of_gradients(worst, self.precision, self.budget.gradients))
        settings = Settings(
            self.precision, self.budget.most, REPLICATES, last.size, len(self.route), last.moves
        )
        return Outcome(last.readings, tuple(problems), settings, self.budget.row_gradients)


def _with_bias(now: Reading, before: Reading | None, spread: float, rounding: float) -> Reading:
    """Count the change since the last pass as bias, as far as it stands out from noise.

    Replicates whose evidences differ widely have lagged behind the posterior, and may all lag
    alike. Then only two passes that agree are believed, and all of their difference counts.
    """
    change, noise = math.inf, math.inf
    if before is not None and math.isfinite(before.goal.value):
        change = abs(now.goal.value - before.goal.value)
        noise = math.hypot(now.goal.stderr, before.goal.stderr)
    if spread <= replicates.EVEN_SPREAD:
        change = math.sqrt(change**2 - (3 * noise) ** 2) if change > 3 * noise else 0.0
    error = math.hypot(now.goal.stderr, change, rounding)
    return now._replace(goal=Measurement(now.goal.value, math.inf if math.isnan(error) else error))
