"""WBIC: the mean of nL under the posterior at β = 1 / log n."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jslt.core.losses import LossFn
from jslt.core.priors import Prior
from jslt.core.trees import PyTree
from jslt.evidence.annealing.model import Model
from jslt.evidence.annealing.passes import MARGIN, Outcome, Reader, Reading, Settings
from jslt.evidence.annealing.samples import Sample
from jslt.evidence.annealing.stages import Tempered
from jslt.evidence.questions import Question, checked_sizes, row_limit, tempered
from jslt.llc.result import Settings as ChainSettings
from jslt.stats.averages import Measurement
from jslt.stats.energies import Energies
from jslt.stats.results import Estimate, Result, Series, Table

MOVES = 8  # at each size, at an effort of one


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WBICEstimate(Estimate):
    """WBIC in nats, on the scale of the free energy. See docs/model-selection.md."""

    size: int
    from_variance: Measurement
    from_two_temperatures: Measurement
    settings: Settings | ChainSettings
    traces: np.ndarray  # nL along each replicate or chain

    @property
    def beta(self) -> float:
        return 1 / math.log(self.size)

    @property
    def headline(self) -> str:
        local = "Local " if isinstance(self.settings, ChainSettings) else ""
        return f"{local}WBIC = {self.measurement} nats  {self._verdict}"

    def _rows(self) -> Table:
        question = f"n = {self.size:,}, β = {self.beta:.4g}"
        if isinstance(self.settings, ChainSettings):
            question += f", {self.settings.hold}"
        return [
            ("question", question),
            ("λ from variance", f"{self.from_variance}   d/2 = {self.dimension / 2:,.10g}"),
            ("λ from two temperatures", str(self.from_two_temperatures)),
        ]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WBICCurve(Result):
    """WBIC of the first n rows, each at its own β. After Ctrl-C, sizes not reached are absent."""

    estimates: tuple[WBICEstimate, ...]

    @property
    def settings(self) -> Settings | ChainSettings:
        return self.estimates[0].settings

    @property
    def sizes(self) -> np.ndarray:
        return np.array([estimate.size for estimate in self.estimates])

    @property
    def value(self) -> np.ndarray:
        return np.array([estimate.value for estimate in self.estimates])

    @property
    def stderr(self) -> np.ndarray:
        return np.array([estimate.stderr for estimate in self.estimates])

    @property
    def headline(self) -> str:
        return f"{self.estimates[0].headline.partition(' =')[0]} in nats  {self._verdict}"

    def _rows(self) -> Table:
        columns = {
            "WBIC": Series(self.value, self.stderr),
            "λ from variance": Series.of(e.from_variance for e in self.estimates),
            "λ from two temperatures": Series.of(e.from_two_temperatures for e in self.estimates),
        }
        return Series.table("n", [f"{n:,}" for n in self.sizes], columns)


def estimate_wbic(
    loss_fn: LossFn,
    prior: Prior,
    data: PyTree,
    *,
    key: jax.Array,
    precision: float | None = None,
    particles: int | None = None,
    max_gradients: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> WBICEstimate:
    """E[nL] under the global posterior of all n rows at β = 1 / log n, and λ in two ways.

    The arguments are those of `free_energy_curve`. The default `precision` is √(log n) / 10.

    Example:
        >>> wbic = jslt.estimate_wbic(loss_fn, prior, data, key=key)
        >>> print(f"{wbic.beta:.3f}", wbic.reliable)
        0.217 True

    References:
        Watanabe (2013).
    """
    question = Question(key, precision, particles, max_gradients, progress)
    if data is None:
        raise ValueError("With data=None there is no n. Use wbic_curve, and give it sizes.")

    def measure(model: Model) -> WBICEstimate:
        sizes = checked_sizes([model.rows], model.rows, 2)
        return measure_wbic(model, sizes, question, lambda curve: curve.estimates[0])

    return question.answer((loss_fn, prior, data), measure, checkpoint, estimator="WBIC")


def wbic_curve(
    loss_fn: LossFn,
    prior: Prior,
    data: PyTree,
    *,
    key: jax.Array,
    sizes: Sequence[int] | None = None,
    precision: float | None = None,
    particles: int | None = None,
    max_gradients: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> WBICCurve:
    """`estimate_wbic` on the first n rows, for each n in `sizes`, from one pass.

    Example:
        >>> jslt.wbic_curve(loss_fn, prior, data, key=key, sizes=[10, 100]).value.shape
        (2,)

    References:
        Watanabe (2013).
    """
    question = Question(key, precision, particles, max_gradients, progress)

    def measure(model: Model) -> WBICCurve:
        return measure_wbic(model, checked_sizes(sizes, row_limit(model), 2), question, lambda x: x)

    return question.answer(
        (loss_fn, prior, data), measure, checkpoint, estimator="WBICs", sizes=sizes
    )


def measure_wbic[Found](
    model: Model, sizes: np.ndarray, question: Question, finish: Callable[[WBICCurve], Found]
) -> Found:
    question.precision = question.precision or default_precision(sizes)
    return question.ask(
        model,
        *wbic_targets(model, sizes, question.precision),
        lambda x: finish(as_wbics(model, sizes, x)),
        means=True,
    )


def default_precision(sizes: np.ndarray) -> float:
    """WBIC is itself off the free energy by a term of order √(log n)."""
    return 0.1 * math.sqrt(math.log(sizes.max()))


def wbic_targets(
    model: Model, sizes: np.ndarray, precision: float = math.inf
) -> tuple[list[Tempered], Reader]:
    targets = [tempered(model, n, 1 / math.log(n)) for n in sizes.tolist()]
    log_size = {at: math.log(n) for at, n in zip(targets, sizes.tolist(), strict=True)}

    def read(sample: Sample) -> Reading:
        scale = log_size[sample.target]
        moves = moves_at_rest(sample.effort, sample.populations[0].annealed, len(sizes))
        energies = sample.energies(moves, precision / MARGIN / scale)
        return Reading(Measurement(*(scale * x for x in energies.mean)), energies, scale)

    return targets, read


def moves_at_rest(effort: float, annealed: int, sizes: int) -> float:
    return max(MOVES * effort, annealed / 2 / sizes)


def as_wbics(model: Model, sizes: np.ndarray, outcome: Outcome) -> WBICCurve:
    estimates = (
        WBICEstimate(
            problems=outcome.problems,
            value=reading.goal.value,
            stderr=reading.goal.stderr,
            dimension=model.dimension,
            gradient_evaluations=outcome.gradient_evaluations,
            size=n,
            from_variance=reading.extras.from_variance,
            from_two_temperatures=reading.extras.from_two_temperatures,
            settings=outcome.settings,
            traces=reading.extras.trace * math.log(n),
        )
        for n, reading in zip(
            sizes.tolist(), outcome.readings_or(Energies.unknown(), len(sizes)), strict=True
        )
    )
    return WBICCurve(outcome.problems, tuple(estimates))
