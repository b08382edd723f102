"""`compare`."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jslt.core import checks
from jslt.core.batches import Observations
from jslt.core.precision import widening
from jslt.core.trees import PyTree
from jslt.evidence.annealing.model import Model
from jslt.evidence.annealing.passes import Outcome, Reading
from jslt.evidence.annealing.preparation import prepare
from jslt.evidence.annealing.samples import Sample
from jslt.evidence.free_energy import FreeEnergyCurve, as_curve, curve_targets
from jslt.evidence.questions import Question, checked_sizes, each_named
from jslt.evidence.wbic import WBICEstimate, as_wbics, default_precision, wbic_targets
from jslt.io.fingerprints import digest
from jslt.stats.averages import Measurement
from jslt.stats.criteria import Threshold, singular_bic
from jslt.stats.predictive import waic_note
from jslt.stats.results import Result, Series, Table
from jslt.stats.verdict import INTERRUPTED

TITLES = {
    "free_energy": "Fₙ",
    "wbic": "WBIC",
    "waic": "n·WAIC",
    "singular_bic": "−sBIC",
    "bic": "BIC",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """Models by several criteria, all in nats with lower better. See docs/model-selection.md."""

    names: tuple[str, ...]
    criteria: dict[str, Series]  # by the keys of TITLES, each in the order of `names`
    log_likelihoods: np.ndarray  # the maxima behind the BICs
    curves: dict[str, FreeEnergyCurve]
    wbics: dict[str, WBICEstimate]
    pointwise_waic: np.ndarray | None = None  # (models, rows); format 1 has none

    def best(self, criterion: str = "free_energy") -> str:
        return self.names[int(np.nanargmin(self._column(criterion).value))]

    def differences(self, criterion: str = "free_energy") -> Series:
        """Each model less the best. The errors are the sampler's, not those of other data."""
        value, stderr = self._column(criterion)
        best = np.arange(len(value)) == np.argmin(np.nan_to_num(value, nan=np.inf))
        return Series(value - value[best], np.where(best, 0, np.hypot(stderr, stderr[best])))

    def log_bayes_factor(self, model: str, other: str) -> Measurement:
        """In favour of `model`."""
        if unknown := {model, other} - {*self.names}:
            raise ValueError(f"There is no model {min(unknown)!r}. There are: {list(self.names)}.")
        value, stderr = self._column("free_energy").at([*map(self.names.index, (other, model))])
        return Measurement.of(value[0] - value[1], np.hypot(*stderr) * (model != other))

    def probabilities(self, criterion: str = "free_energy") -> Series:
        """Of each model, if all were equally likely before."""
        if criterion == "waic":
            raise ValueError("WAIC is no evidence, so it gives no probabilities.")
        value, stderr = self._column(criterion)
        chances = scipy.special.softmax(-value)
        slopes = np.diag(chances) - np.outer(chances, chances)
        return Series(chances, np.linalg.norm(slopes * stderr, axis=1))

    def waic_differences(self) -> Series:
        """Each model's n·WAIC less the best, with the error from the data and from the sampler."""
        value, stderr = self.differences("waic")
        if self.pointwise_waic is None:
            raise ValueError("This result was stored without the terms of WAIC. Compare again.")
        gaps = self.pointwise_waic - self.pointwise_waic[np.nan_to_num(value, nan=np.inf).argmin()]
        return Series(value, np.hypot(stderr, gaps.std(axis=1, ddof=1) * gaps.shape[1] ** 0.5))

    def _column(self, criterion: str) -> Series:
        if criterion not in self.criteria:
            raise ValueError(f"criterion must be one of {list(self.criteria)}, not {criterion!r}.")
        return self.criteria[criterion]

    @property
    def headline(self) -> str:
        return f"Model comparison, in nats; lower is better  {self._verdict}"

    def _rows(self) -> Table:
        values = {TITLES[name]: column for name, column in self.criteria.items()}
        gaps = {TITLES[name]: self.differences(name) for name in self.criteria}
        first, second = (
            Series.table(corner, list(self.names), columns)
            for corner, columns in (("model", values), ("less the best", gaps))
        )
        more = {"probability": self.probabilities()}
        if self.pointwise_waic is not None:
            more["n·WAIC, with the data's error"] = self.waic_differences()
        rows = [*first, (), *second, (), *Series.table("", list(self.names), more)]
        return [row + ("",) * (max(map(len, rows)) - len(row)) for row in rows]

    def _notes(self) -> list[str]:
        unstable = [name for name, curve in self.curves.items() if curve._notes()]
        return [
            "Fₙ = −log evidence. WBIC, −sBIC and BIC = nL(ŵ) + (d/2) log n approximate it.",
            "n·WAIC estimates the loss on n new examples. Double any of them for a deviance.",
            *waic_note([f"for {name}" for name in unstable]),
        ]


class _Found(NamedTuple):
    curve: FreeEnergyCurve
    wbic: WBICEstimate
    log_likelihood: float
    pointwise: np.ndarray

    @property
    def problems(self) -> tuple[Any, ...]:
        return self.curve.problems + self.wbic.problems


@widening
def compare(
    models: Mapping[str, tuple[Any, ...]],
    data: PyTree = None,
    *,
    key: jax.Array,
    learning_coefficient: Threshold | None = None,
    draws: int | None = None,
    precision: float | None = None,
    particles: int | None = None,
    max_gradients: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """The free energy, WBIC, WAIC, singular BIC and BIC of each model on the same data.

    Args:
        models: `(loss_fn, prior)` by name, or with no `data` what `from_numpyro` returns.
            Each loss must keep its constants.
        learning_coefficient: As for `singular_bic`, which needs the models nested and in order.
            Without it, that column is left out. `zoo.thresholds` has published ones.
        precision: By default 0.1 nats for Fₙ, and that of `estimate_wbic` for WBIC.

    The other arguments are those of `free_energy_curve`, and hold for each model.

    Example:
        >>> models = {"near": (loss_fn, prior), "far": (loss_fn, jslt.normal_prior(params + 5))}
        >>> jslt.compare(models, data, key=key).best("free_energy")
        'near'

    References:
        Watanabe (2010); Watanabe (2013); Drton and Plummer (2017); Schwarz (1978).
    """
    question = Question(
        key, 0.1 if precision is None else precision, particles, max_gradients, progress
    )
    problems_given = _problems(models, data)
    prepared = {name: prepare(*problem) for name, problem in problems_given.items()}
    size = next(iter(prepared.values())).rows
    sizes = checked_sizes([size], size, 2)
    if learning_coefficient is not None:  # fail before the long work
        singular_bic([0.0] * len(models), size, learning_coefficient)

    # Its readings are scaled, so that one precision serves both.
    scale = question.precision / (precision or default_precision(sizes))

    def measure(model: Model, question: Question) -> _Found:
        (cool,), read_curve = curve_targets(model, sizes, 1.0, None, draws)
        (warm,), read_wbic = wbic_targets(model, sizes, question.precision / scale)

        def read(sample: Sample) -> Reading:
            if sample.target == warm:
                return _scaled(read_wbic(sample), scale)
            found = read_curve(sample)
            return found._replace(extras=found.extras | {"least": sample.least_loss()})

        def finish(outcome: Outcome) -> _Found:
            if INTERRUPTED in outcome.problems:
                raise KeyboardInterrupt
            hot, cold = outcome.readings[:1], outcome.readings[1:]
            curve = as_curve(sizes, 1.0, model.dimension, outcome._replace(readings=cold))
            unscaled = outcome._replace(readings=[_scaled(x, 1 / scale) for x in hot])
            extras: Any = (
                cold[0].extras if cold else {"least": math.nan, "pointwise": np.full(size, np.nan)}
            )
            wbic = as_wbics(model, sizes, unscaled).estimates[0]
            return _Found(curve, wbic, -extras["least"], extras["pointwise"])

        return question.ask(model, [warm, cool], read, finish)

    found, problems = each_named(prepared, question, measure)
    curves, wbics, maxima, pointwise = zip(*found.values(), strict=True)
    dimensions, exact = np.array([curve.dimension for curve in curves]), np.zeros(len(found))
    criteria = {
        "free_energy": Series.of(Measurement(c.value[0], c.stderr[0]) for c in curves),
        "wbic": Series.of(wbic.measurement for wbic in wbics),
        "waic": Series.of(Measurement(*size * np.ravel(c.waic)) for c in curves),
    }
    if learning_coefficient is not None and np.isfinite(maxima).all():
        criteria["singular_bic"] = Series(-singular_bic(maxima, size, learning_coefficient), exact)
    criteria["bic"] = Series(dimensions / 2 * math.log(size) - maxima, exact)
    return Comparison(
        problems,
        tuple(found),
        criteria,
        np.array(maxima),
        dict(zip(found, curves, strict=True)),
        dict(zip(found, wbics, strict=True)),
        np.array(pointwise),
    )


def _problems(models: Any, data: PyTree) -> dict[str, tuple[Any, ...]]:
    for name, model in checks.named("models", models).items():
        if not (isinstance(model, tuple | list) and len(model) in (2, 3)):
            raise TypeError(f"The model {name!r} must be a pair: (loss_fn, prior).")
        if len(model) == 2 and data is None:
            raise ValueError("compare needs data.")
    found = {name: (*model, data)[:3] for name, model in models.items()}
    for (first, (*_, one)), (second, (*_, other)) in itertools.combinations(found.items(), 2):
        if isinstance(one, Observations) and isinstance(other, Observations):
            same = one.are_like(other)
        else:
            same = one is other or digest(one) == digest(other)
        if not same:
            raise ValueError(f"{first} and {second} have different data, so they do not compare.")
    return found


def _scaled(reading: Reading, factor: float) -> Reading:
    goal = Measurement(*(factor * x for x in reading.goal))
    return reading._replace(goal=goal, scale=factor * reading.scale)
