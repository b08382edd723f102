"""The steps of annealing for the driver: find a schedule, and follow it with ever more effort."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jslt.core import precision
from jslt.evidence.annealing import checks, regions
from jslt.evidence.annealing.gaussians import points_to_fit
from jslt.evidence.annealing.model import REPLICATES, Model
from jslt.evidence.annealing.multistart import STARTS, Basin, MultiStart
from jslt.evidence.annealing.pilot import Pilot
from jslt.evidence.annealing.population import Budget, OutOfGradientsError, Population, adapted_step
from jslt.evidence.annealing.samples import Sample
from jslt.evidence.annealing.stages import Stage, Tempered
from jslt.io.checkpoints import Offer
from jslt.runtime.driver import Report, Step, drive
from jslt.stats import replicates, verdict
from jslt.stats.averages import UNKNOWN, Measurement
from jslt.stats.verdict import Problem

VAGUE = 0.15  # nats of error in a first pass
NORMALISED = 0.15  # how near to zero the log of a prior's mass must seem
MARGIN = 1.25  # an error that is itself estimated would stop the run whenever it came out small
ROUNDING_SHARE = 0.3  # of the precision, beyond which the run starts again in float64
MOST_GROWTH = 16.0  # of the work from one pass to the next
FIRST_GROWTH = 4.0  # likewise. From so few moves, errors fall much faster than the work's root
DEFAULT_WORK = 2**40  # gradients × numbers in one, which is some minutes of two cores
MOST_NUMBERS = 2**22  # in a replicate's positions and records
COSTLY = 2**33  # numbers in the pilot's gradients, from which a smaller pass repays its compilation


class Reading(NamedTuple):
    """What was read at a target. `goal` is the number whose error ends the run."""

    goal: Measurement
    extras: Any = None
    scale: float = 1.0  # of the goal, for each nat of βnL


Reader = Callable[[Sample], Reading]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the last pass was made."""

    precision: float
    max_gradients: int
    replicates: int
    particles: int  # in each replicate and region
    regions: int
    stages: int
    moves: int  # over all stages


class Outcome(NamedTuple):
    readings: list[Reading]  # for each target; empty if no pass was finished
    problems: tuple[Problem, ...]
    settings: Settings
    gradient_evaluations: int
    progress: "Progress"

    def readings_or(self, extras: Any, count: int) -> list[Reading]:
        return self.readings or [Reading(UNKNOWN, extras)] * count


class Pass(NamedTuple):
    effort: float
    size: int
    margin: float  # that its error must leave
    first: bool  # on its schedules, so that only the pilot comes before it
    cost: int  # while it is under way, minus the gradients before it
    readings: tuple[Reading, ...] = ()
    noise: float = 0.0  # the largest error, before any comparison with the pass before
    rounding: float = 0.0
    free_energy: Measurement = UNKNOWN  # at the last target
    missed: tuple[float, ...] = ()  # each basin's share of the evidence, or zero

    @property
    def error(self) -> float:
        return max((reading.goal.stderr for reading in self.readings), default=math.inf)


@dataclasses.dataclass
class Progress:
    """All that a checkpoint holds of a run, beside its particles."""

    budget: Budget
    schedules: list[list[Stage]] = dataclasses.field(default_factory=list)  # for each region
    frames: list[Any] | None = None  # of the basins that are regions of their own, once known
    basins: list[Basin] = dataclasses.field(default_factory=list)
    log_normaliser: float = 0.0  # of the prior
    piloted: list[Reading] = dataclasses.field(default_factory=list)  # for each target, or none
    passes: list[Pass] = dataclasses.field(default_factory=list)
    current: Pass | None = None
    by_size: bool = False  # whether particles grow, and not moves
    keys: int = 0


def default_budget(model: Model, targets: list[Tempered]) -> int:
    work = max(target.rows for target in targets) * max(model.activations, 4)
    # For the same error in nats, more weights need more moves.
    return max(DEFAULT_WORK // (work + 2000), 2**20 * int(np.clip(model.dimension, 32, 128)))


@dataclasses.dataclass
class Annealer:
    model: Model
    targets: list[Tempered]
    read: Reader
    key: jax.Array
    precision: float
    particles: int  # in each replicate of the first pass
    pilot_particles: int
    most_gradients: int
    means: bool = False  # whether the goals are posterior means, which the pilot can read too
    adjustable: bool = False  # whether the first pass may take fewer particles

    def run(self, report: Report, saved: dict[str, Any] | None, offer: Offer) -> Outcome:
        self.state = state = saved["progress"] if saved else Progress(Budget(0))
        state.budget.most, self.populations = self.most_gradients, list[Population]()

        def snapshot() -> dict[str, Any]:
            return {"progress": state, "populations": [x.saved() for x in self.populations]}

        steps = self._steps(saved["populations"] if saved else [])
        with contextlib.closing(steps):
            _, interrupted = drive(steps, report, lambda whole: offer(snapshot) if whole else None)
        if interrupted and not state.passes:
            raise KeyboardInterrupt
        outcome = self._outcome([verdict.INTERRUPTED] * interrupted)
        if outcome.problems and state.passes and not interrupted:
            state.current, self.populations = None, []
            offer(snapshot, last=True)
        return outcome

    def _steps(self, saved: list[dict[str, Any]]) -> Generator[Step[bool]]:
        """A step says whether the run could be resumed from there."""
        state = self.state
        yield Step(False)
        with contextlib.suppress(OutOfGradientsError):
            if not state.schedules:
                yield from self._explore()
            while state.current or (yield from self._plan_a_pass()):
                yield from self._follow(saved)
                saved = []

    def _widen_for(self, rounding: float) -> None:
        if rounding > ROUNDING_SHARE * self.precision:
            precision.widen()

    def _population(self, model: Model, copies: int, size: int, number: int = 0) -> Population:
        """Each has a new key, unless it has a number."""
        self.state.keys += not number
        key = jax.random.fold_in(self.key, number or self.state.keys)
        return Population(model, key, copies, size, self.state.budget)

    def _pilot(self, model: Model) -> Population:
        copies = max(4, math.ceil(points_to_fit(model.dimension) / self.pilot_particles))
        return self._population(model, copies, self.pilot_particles)

    def _schedule(self, model: Model) -> Generator[Step[bool], None, tuple[list[Stage], Any]]:
        """The stages, and some positions met along them."""
        stages, met, rng = [], [], np.random.default_rng(0)
        checked = self.targets if self.means and model is self.model else []
        with self._pilot(model) as population:
            checks.some_have_weight(population)
            for stage in Pilot(population, self.means).schedule(self.targets):
                positions, weights = population.pooled()
                if not precision.is_widened():
                    self._widen_for(checks.inside_loss(stage, population))
                if stage.arrives and stage.target in checked:
                    sample = Sample([population], [stage.build(model)], 1.0)
                    self.state.piloted.append(self.read(sample))
                stages.append(stage)
                met.append(rng.choice(positions, STARTS, p=weights))
                yield Step(False, "finding a schedule")
        return stages, rng.choice(np.vstack(met), STARTS, replace=False)

    def _explore(self) -> Iterator[Step[bool]]:
        self.state.piloted = []
        stages, met = yield from self._schedule(self.model)
        with self._population(self.model, REPLICATES, self.particles) as population:
            checks.sample_fits_log_prob(population, stages[0])
        yield Step(False, "looking for other basins")
        with self._pilot(self.model) as population:
            search = MultiStart(population, stages[-1], seed=0)
            self.state.basins = search.search(STARTS, met)
        self.state.schedules, self.state.log_normaliser = [stages], search.log_normaliser

    def _plan_a_pass(self) -> Generator[Step[bool], None, bool]:
        """Whether there is one to make."""
        state, first = self.state, not self.state.passes
        if state.passes and state.frames is None:
            first = yield from self._carve()
        plan = (1.0, self._first_size(), MARGIN) if first else self._more_effort()
        state.current = plan and Pass(*plan, first, -state.budget.gradients)
        state.keys += len(state.schedules)
        return plan is not None

    def _first_size(self) -> int:
        """As few in all as the pilot's, where those were ample and there is only one basin."""
        state = self.state
        costly = state.budget.row_gradients * self.model.activations >= COSTLY
        errors = [reading.goal.stderr for reading in state.piloted] or [math.inf]
        ample = len(state.basins) == 1 and all(x <= self.precision for x in errors)
        return self.particles // 4 if self.adjustable and costly and ample else self.particles

    def _carve(self) -> Generator[Step[bool], None, bool]:
        """Basins that the first pass neglected get particles of their own."""
        state, chosen = self.state, self._neglected()
        if chosen and chosen[0].frame.axes.ndim == 2 and abs(state.log_normaliser) <= NORMALISED:
            with self._pilot(self.model) as population:
                search = MultiStart(population, state.schedules[0][-1], seed=1)
                frames = [search.catchment(basin, state.basins) for basin in chosen]
                # One such basin hints at more, so later passes answer to a wider search.
                state.basins += search.search(8 * STARTS, np.zeros((0, self.model.dimension)))
            with contextlib.suppress(checks.EmptyRegionError):
                schedules = []
                for part in regions.carve(self.model, frames):
                    schedules.append((yield from self._schedule(part))[0])
                state.schedules, state.frames, state.piloted = schedules, frames, []
        state.frames = state.frames or []
        return bool(state.frames)

    def _neglected(self) -> list[Basin]:
        """Those missed outright, or the few that hold most of an evidence that is still vague."""
        first, basins = self.state.passes[0], self.state.basins
        shares = [basin.share(first.free_energy.value) for basin in basins]
        heavy = [basin for basin, share in zip(basins, shares, strict=True) if share > 0.05]
        if len(basins) > 1 and sum(shares) > 0.5 and not first.free_energy.stderr < VAGUE:
            return heavy if len(heavy) <= 3 else []
        return list(itertools.compress(basins, first.missed))

    def _more_effort(self) -> tuple[float, int, float] | None:
        """More moves cure poor mixing, and more particles the chance shares of separate basins.

        Whichever was raised last is raised again, for as long as that pays.
        """
        state, budget, (*earlier, last) = self.state, self.state.budget, self.state.passes
        # A first pass that rests on the pilot may have too vague an evidence to weigh basins by.
        doubted = last.first and bool(state.piloted) and any(last.missed)
        wanted = max(self.precision, 2 * last.rounding)
        if last.margin * last.error <= wanted and not doubted:
            return None
        error = last.error if math.isfinite(last.error) else 2 * last.noise
        needed = 1.5 * (MARGIN * min(error / wanted, MOST_GROWTH)) ** 2
        pays = True
        for before in earlier[-1:]:
            grown = last.effort * last.size / (before.effort * before.size)
            pays = last.noise < before.noise * grown**-0.25
            # An error that has fallen faster than the work's root will partly go on so.
            if 0 < last.noise * grown**0.5 < before.noise:
                needed /= min(before.noise / last.noise / grown**0.5, 2)
        affordable = 0.9 * (budget.most - budget.gradients) / last.cost
        most = MOST_GROWTH if earlier else FIRST_GROWTH
        if (growth := min(max(needed, 2.0), most, affordable)) < 1.5:
            return None
        state.by_size ^= not pays
        room = MOST_NUMBERS / (last.size * (self.model.dimension + 100))
        doublings = int(math.log2(max(min(growth, room), 1))) if state.by_size else 0
        margin = MARGIN if growth < needed else 1.0  # a pass of the needed size has it already
        return last.effort * growth / 2**doublings, last.size * 2**doublings, margin

    def _follow(self, saved: list[dict[str, Any]]) -> Iterator[Step[bool]]:
        """Make the current pass, or the rest of it. The step sizes are tuned again for the next."""
        state, now, status = self.state, self.state.current, "first pass"
        assert now is not None
        if not now.first:
            status = f"pass {len(state.passes) + 1}, from an error of {state.passes[-1].error:.2g}"
        models = regions.carve(self.model, state.frames) if state.frames else [self.model]
        with contextlib.ExitStack() as stack:
            self.populations = populations = [
                stack.enter_context(self._population(model, REPLICATES, now.size, state.keys - i))
                for i, model in enumerate(models)
            ]
            for population, own in zip(populations, saved, strict=False):
                population.restore(own)
            for target in self.targets[len(now.readings) :]:
                ends = []
                for population, stages in zip(populations, state.schedules, strict=True):
                    built, last = None, max(i for i, x in enumerate(stages) if x.target == target)
                    for index in range(population.stages, last + 1):
                        yield Step(True, status, _share_done(populations, state.schedules))
                        built = (stage := stages[index]).build(population.model)
                        population.anneal(built, math.ceil(now.effort * stage.moves))
                        step_size = adapted_step(stage.step_size, population.acceptance)
                        stages[index] = dataclasses.replace(stage, step_size=step_size)
                    ends.append(
                        stages[last].build(population.model)
                        if built is None
                        else built._replace(stage=stages[last])
                    )
                spare = (state.budget.most - state.budget.gradients) / (4 * len(self.targets))
                sample = Sample(populations, ends, now.effort, spare)
                state.current = now = self._with_reading(now, sample)
            found = *sample.pooled(), sample.free_energy, self.precision
        missed = tuple(float(basin.missed(*found)) for basin in state.basins)
        now = now._replace(cost=now.cost + state.budget.gradients, missed=missed)
        state.passes, state.current = [now] if now.first else [*state.passes, now], None

    def _with_reading(self, now: Pass, sample: Sample) -> Pass:
        spread, reading = replicates.spread(sample.log_evidence), self.read(sample)
        rounding = reading.scale * max(map(checks.rounding, sample.stages, sample.populations))
        self._widen_for(rounding)
        earlier = self.state.piloted if now.first else self.state.passes[-1].readings
        before = earlier[len(now.readings)] if earlier else None
        return now._replace(
            readings=(*now.readings, _with_bias(reading, before, spread, rounding)),
            noise=max(now.noise, float(np.nan_to_num(reading.goal.stderr, nan=math.inf))),
            rounding=max(now.rounding, rounding),
            free_energy=sample.free_energy,
        )

    def _outcome(self, problems: list[Problem]) -> Outcome:
        state, stages = self.state, [x for stages in self.state.schedules for x in stages]
        last = state.passes[-1] if state.passes else Pass(0.0, 0, MARGIN, True, 0)
        if any(last.missed):
            problems.append(verdict.missed_basin(max(last.missed)))
        if last.rounding > 0.7 * self.precision:
            problems.append(verdict.rounding(last.rounding))
        elif last.error > self.precision and not problems:
            spent = state.budget.gradients
            problems.append(verdict.out_of_gradients(last.error, self.precision, spent))
        settings = Settings(
            precision=self.precision,
            max_gradients=self.most_gradients,
            replicates=REPLICATES,
            particles=last.size,
            regions=len(state.schedules),
            stages=len(stages),
            moves=sum(math.ceil(last.effort * stage.moves) for stage in stages),
        )
        return Outcome(
            [*last.readings], tuple(problems), settings, state.budget.row_gradients, state
        )


def _share_done(populations: list[Population], schedules: list[list[Stage]]) -> float:
    costs = [[stage.moves * stage.target.rows for stage in stages] for stages in schedules]
    done = (sum(own[: x.stages]) for x, own in zip(populations, costs, strict=True))
    return sum(done) / sum(map(sum, costs))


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
