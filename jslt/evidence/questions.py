"""Check what was asked of a Bayesian model, and put it to the annealer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jslt.core import checks, memory
from jslt.core.losses import LossFn
from jslt.core.precision import widening
from jslt.core.priors import Prior
from jslt.core.trees import PyTree
from jslt.evidence.annealing.model import REPLICATES, Model
from jslt.evidence.annealing.passes import Annealer, Outcome, Reader, default_budget
from jslt.evidence.annealing.preparation import prepare
from jslt.evidence.annealing.stages import Tempered, in_order_for
from jslt.io.checkpoints import Checkpoint, Offer, Snapshot
from jslt.io.fingerprints import fingerprint, of_problem
from jslt.runtime.devices import on_cpu, threads_for
from jslt.runtime.driver import Report, drive_parts, reporter, side_by_side
from jslt.samplers.smc import BLOCK
from jslt.stats.results import problems_of
from jslt.stats.verdict import Problem

DEFAULT_SIZES = 12
FEWEST_PARTICLES = 16
MOST_AT_ONCE = 3  # models


@dataclasses.dataclass
class Question:
    """The settings that every front door takes."""

    key: Any
    precision: Any  # None until a default that depends on the problem is known
    particles: int | None
    max_gradients: int | None
    progress: bool | None
    file: Checkpoint = dataclasses.field(default_factory=lambda: Checkpoint(None, dict))
    report: Report | None = None  # of a caller that shows the progress of several

    def __post_init__(self) -> None:
        self.key = checks.prng_key(self.key)
        if self.precision is not None:
            self.precision = checks.positive("precision", self.precision)
        if self.particles is not None:
            self.particles = checks.count("particles", self.particles)
            if self.particles < FEWEST_PARTICLES:
                raise ValueError(f"particles must be at least {FEWEST_PARTICLES}.")
        if self.max_gradients is not None:
            self.max_gradients = checks.count("max_gradients", self.max_gradients)

    def answer[Found](
        self,
        problem: tuple[LossFn, Prior, PyTree],
        measure: Callable[[Model], Found],
        checkpoint: Any,
        **asked: Any,
    ) -> Found:
        """Measure the checked problem, in float64 if need be. `asked` names it in a checkpoint."""
        named = dict(zip(("loss_fn", "prior", "data"), problem, strict=True))
        asked |= {"key": self.key, "particles": self.particles, "data": named["data"]}
        self.file = Checkpoint(checkpoint, lambda: fingerprint(asked) | of_problem(named))
        return widening(lambda: measure(prepare(*problem)))()

    def ask[Found](
        self,
        model: Model,
        targets: list[Tempered],
        read: Reader,
        finish: Callable[[Outcome], Found],
        pilot: int | None = None,
        means: bool = False,
    ) -> Found:
        """Read each target once, in order. `finish` gets the readings in the order given."""
        particles, ordered = self.particles or model.particles, sorted(set(targets))
        memory.require(
            8.0 * REPLICATES * particles * (model.dimension + 100),  # positions and records
            f"{REPLICATES} replicates of {particles:,} particles",
            "Lower particles: more are added if the precision needs them.",
        )
        most, pilot = (
            self.max_gradients or default_budget(model, ordered),
            pilot or self.particles or BLOCK,
        )
        model, self.precision = (
            in_order_for(model, ordered),
            checks.positive("precision", self.precision),
        )
        effort = self.precision, particles, pilot, most
        adjustable = self.particles is None and on_cpu()
        annealer = Annealer(model, ordered, read, self.key, *effort, means, adjustable)

        def run(saved: Snapshot | None, offer: Offer) -> Found:
            with reporter(not self.report and self.progress) as report:
                outcome = annealer.run(self.report or report, saved, offer)
            found = dict(zip(ordered, outcome.readings, strict=False))
            return finish(outcome._replace(readings=[found[x] for x in targets] if found else []))

        return self.file.resume({"max_gradients": most, "precision": self.precision}, run)


def each_named[Found: Any](
    models: Mapping[str, Model], question: Question, measure: Callable[[Model, Question], Found]
) -> tuple[dict[str, Found], tuple[Problem, ...]]:
    """Measure each model with a key of its own. After Ctrl-C, those not reached are absent."""

    def one(index: int, name: str, report: Report) -> Found:
        own = dataclasses.replace(
            question, key=jax.random.fold_in(question.key, index), report=report
        )
        try:
            return measure(models[name], own)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    jobs = {name: partial(one, index, name) for index, name in enumerate(models)}
    # A small model spends most of its time compiling, on one core.
    workers = min(threads_for(*model.functions) for model in models.values())
    with reporter(question.progress) as report:
        found, interrupted = drive_parts(side_by_side(jobs, report, min(workers, MOST_AT_ONCE)))
    return found, problems_of(found, interrupted)


def tempered(model: Model, size: int, beta: float) -> Tempered:
    """A potential is one row, counted `size` times."""
    return Tempered(1, size * beta) if model.posterior.data is None else Tempered(size, beta)


def checked_sizes(sizes: Sequence[int] | None, rows: int | None, least: int = 1) -> np.ndarray:
    """`rows` is None for a potential, which has no last row."""
    if sizes is None:
        if rows is None:
            raise ValueError("sizes is required when data is None: there is no n to take it from.")
        spaced = np.unique(np.geomspace(min(rows, 10), rows, DEFAULT_SIZES).round())
        sizes = list(map(int, spaced))
    checked = np.array([checks.count("Every size", size) for size in checks.listed("sizes", sizes)])
    if checked.min() < least:
        raise ValueError(f"WBIC needs at least {least} rows, since its β is 1 / log n.")
    if rows is not None and checked.max() > rows:
        raise ValueError(f"sizes asks for {checked.max():,} rows, and data has only {rows:,}.")
    return checked


def row_limit(model: Model) -> int | None:
    return None if model.posterior.data is None else model.rows
