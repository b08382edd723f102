"""`volume_scaling`."""

import dataclasses
import math

import jax
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree

from jslt.core import checks
from jslt.core.losses import LossFn
from jslt.core.precision import widen, widening
from jslt.core.priors import Prior
from jslt.core.trees import PyTree
from jslt.evidence.annealing import splitting
from jslt.evidence.annealing.model import Model
from jslt.evidence.annealing.preparation import prepare
from jslt.evidence.annealing.splitting import Descent
from jslt.runtime import faults
from jslt.runtime.driver import reporter
from jslt.runtime.reference import every_loss
from jslt.stats import replicates, scaling, verdict, volumes
from jslt.stats.averages import Measurement
from jslt.stats.results import Series, Table
from jslt.stats.volumes import Shells

PARTICLES, MOST_PARTICLES = 512, 8192  # in each replicate
FEWEST_DECADES = 2
POINTS = 37  # on the curve
FITTED = (3 / 4, 1 / 2, 1 / 3)  # the deepest shares of it that are tried, until the law fits
DEFAULT_WORK = 2**38  # evaluations × numbers in one, which is some minutes of two cores


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class VolumeScaling(scaling.Fit):
    """λ and m of  V(ε) ∼ c ε^λ log(1/ε)^(m−1).  See docs/thresholds.md."""

    epsilons: np.ndarray  # falling; `fitted` is log V at the last of them
    log_volume: Series
    end: str  # why the curve goes no deeper
    evaluations: int  # of one row's loss
    traces: Shells

    def zeta(self, z: float) -> Measurement:
        """ζ(z) = ∫ K^z φ, which is infinite from −λ down. Below the least ε, the law stands in."""
        if not math.isfinite(z):
            raise ValueError(f"z must be a finite number, not {z!r}.")
        least, volumes_left = self.epsilons[-1], self.traces.log_volumes(self.epsilons[-1:])[:, 0]
        seen = self.traces.log_moment(lambda k: np.where(k >= least, z * np.log(k), -np.inf))
        depth = math.log(self.epsilons[0] / least) + 1

        def total(threshold: float, order: int) -> Measurement:
            if not z + threshold > 0:
                return Measurement(math.inf, math.inf)
            bend, _ = scipy.integrate.quad(
                lambda t: math.exp(-t) * (1 + t / depth / (z + threshold)) ** (order - 1), 0, np.inf
            )
            rest = max(1 - z * bend / (z + threshold), 1e-300)
            unseen = volumes_left + z * math.log(least) + math.log(rest)
            free, error = replicates.free_energy(np.logaddexp(seen, unseen))
            return Measurement(math.exp(-free), error * math.exp(-free))

        orders = self.multiplicities or (1,)
        value, error = total(self.value, orders[0])
        ends = (total(end, order).value for end in self.interval for order in orders)
        law = max(abs(end - value) for end in ends) / 2 if value < math.inf else math.inf
        return Measurement(value, math.hypot(error, law))

    def _rows(self) -> Table:
        depth = f"{self.epsilons[0]:.2g} to {self.epsilons[-1]:.2g}; it stops {self.end}"
        return [*super()._rows(), ("ε", depth)]


@widening
def volume_scaling(
    loss_fn: LossFn,
    prior: Prior,
    data: PyTree = None,
    *,
    key: jax.Array,
    params: PyTree = None,
    decades: float = 30,
    precision: float = 0.025,
    max_evaluations: int | None = None,
    progress: bool | None = None,
) -> VolumeScaling:
    """The prior's mass V(ε) where K < ε, over many decades, with λ and m fitted to it.

    Args:
        loss_fn: Its mean over `data` is K. With no data, a potential `loss_fn(params)`.
        prior: A `Prior` with `sample`. A small box around a minimum gives the local λ.
        params: A minimum, whose loss is subtracted from K. Without it, the least K must be zero.
        decades: How far ε falls below the prior's median K, if rounding allows.
        precision: Stop when the 95% interval is within twice this share of λ.
        max_evaluations: The most evaluations of K, over all particles.

    Example:
        >>> found = jslt.volume_scaling(lambda w: w**4, jslt.uniform_prior(-1.0, 1.0), key=key)
        >>> np.allclose(found.value, 1 / 4, rtol=0.1)
        True

    References:
        Watanabe (2009); Au and Beck (2001); Neal (2003).
    """
    key, precision = checks.prng_key(key), checks.positive("precision", precision)
    if (decades := checks.positive("decades", decades)) < FEWEST_DECADES:
        raise ValueError(f"decades must be at least {FEWEST_DECADES}.")
    budget = None if max_evaluations is None else checks.count("max_evaluations", max_evaluations)
    # Potentials are cheap, and float32 cannot tell x − y from zero for more than a few decades.
    if data is None:
        widen()
    model = prepare(loss_fn, prior, data, likelihood=False)
    budget = budget or DEFAULT_WORK // (200 + model.rows * model.activations)

    particles, moves, spent = PARTICLES, 2 + 2 * model.dimension, 0
    with reporter(progress) as report:
        if params is not None:
            model = _based_at(model, params)
        while True:
            descent = splitting.descend(
                model,
                jax.random.fold_in(key, particles),
                particles=particles,
                moves=moves,
                decades=decades,
                budget=budget - spent,
                report=report,
            )
            spent += descent.evaluations
            if descent.rounding > descent.bottom / 10:
                widen()
            result = _fit(descent, model, precision, spent)
            hopeless = descent.end == splitting.FLOOR and math.isnan(result.value)
            settled = result.reliable and (result.multiplicity or particles > PARTICLES)
            if settled or hopeless or descent.end == splitting.INTERRUPTED:
                return result
            if particles == MOST_PARTICLES or spent + 4 * descent.evaluations > budget:
                return result
            particles *= 4
            moves *= 2 if descent.end == splitting.UNMIXED else 1


def _based_at(model: Model, params: PyTree) -> Model:
    usual, given = (jax.tree.map(np.shape, tree) for tree in (model.template, params))
    if usual != given:
        raise ValueError(f"params must be shaped like the prior's sample, {usual}, not {given}.")
    position = ravel_pytree(params)[0].astype(model.dtype)
    baseline = every_loss(model.posterior, position, model.lone_batch_size)
    posterior = dataclasses.replace(model.posterior, baseline=baseline)
    faults.check_losses_are_finite(posterior)
    return dataclasses.replace(model, posterior=posterior)


def _fit(descent: Descent, model: Model, precision: float, spent: int) -> VolumeScaling:
    if not descent.top > 0:
        raise ValueError(
            "K is zero or below on half of the prior, so there is no volume to shrink. Check that "
            "params is a minimum, and that the loss uses the parameters."
        )
    deep = descent.top >= descent.bottom * 10**FEWEST_DECADES
    epsilons = np.geomspace(descent.top, min(descent.bottom, descent.top), POINTS)
    log_volume, covariance = volumes.log_mean(descent.shells.log_volumes(epsilons))
    found = scaling.Scaling(math.nan, (math.nan, math.nan), (), np.zeros(0))
    for share in FITTED if deep and np.isfinite(covariance).all() else ():
        part = slice(-round(share * POINTS), None)
        x, freedom = np.log(descent.top / epsilons[part]), len(descent.shells.heights) - 1
        orders = scaling.orders(model.dimension)
        found = scaling.fit(x, -log_volume[part], covariance[part, part], freedom, orders)
        if found.multiplicities:
            break

    error = np.abs(np.subtract(found.interval, found.value)).max() / 2
    problems = [verdict.INTERRUPTED] if descent.end == splitting.INTERRUPTED else []
    if found.fitted.size and not found.multiplicities:
        problems.append(verdict.NO_VOLUME_LAW)
    elif not error <= precision * found.value:
        problems.append(verdict.too_shallow(math.log10(epsilons[0] / epsilons[-1]), descent.end))
    return VolumeScaling(
        problems=tuple(problems),
        value=found.value,
        interval=found.interval,
        multiplicities=found.multiplicities,
        fitted=-found.fitted,
        dimension=model.dimension,
        epsilons=epsilons,
        log_volume=Series(log_volume, np.sqrt(np.diag(covariance))),
        end=descent.end,
        evaluations=spent * model.rows,
        traces=descent.shells,
    )
