"""`effective_dimension`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.core import arrays, checks
from jslt.core.losses import LossFn
from jslt.core.trees import PyTree
from jslt.curvature import blocks
from jslt.curvature.matrices import hessian
from jslt.curvature.operators import Curvature
from jslt.curvature.products import Products, cheapest_product, checked, of_each
from jslt.curvature.quadrature import Quadrature, Recurrence, Rule, bracket
from jslt.curvature.resolvent import resolvent_sums
from jslt.curvature.sums import rounding_of, spectral_sums
from jslt.runtime.programs import program
from jslt.stats.results import Estimate, FixedCostEstimate, Result, Series, Table


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DimensionEstimate(Estimate):
    """N_eff = Σ h / (h + z) over the positive eigenvalues. See docs/curvature.md."""

    z: float
    negative: float  # the same sum over the sizes of the negative ones, roughly
    extremes: tuple[float, float]  # the least and the largest eigenvalue that were seen
    probes: int  # zero if the matrix was dense

    @property
    def headline(self) -> str:
        return f"N_eff = {self.measurement}  {self._verdict}   d = {self.dimension:,}"

    def _rows(self) -> Table:
        return [
            ("question", f"z = {self.z:.4g}"),
            ("eigenvalues", "{:.4g} to {:.4g}".format(*self.extremes)),
            ("negative ones", f"count as zero; by their sizes they would add {self.negative:.3g}"),
            ("method", f"{self.probes} probes" if self.probes else "the dense matrix"),
        ]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DimensionCurve(Result):
    """N_eff at each z, from one run. The fields are those of `DimensionEstimate`."""

    z: np.ndarray
    value: np.ndarray
    stderr: np.ndarray
    negative: np.ndarray
    extremes: tuple[float, float]
    probes: int
    dimension: int
    gradient_evaluations: int

    @property
    def headline(self) -> str:
        return f"Effective dimensionality  {self._verdict}   d = {self.dimension:,}"

    def _rows(self) -> Table:
        labels = [f"{z:.4g}" for z in self.z]
        table = Series.table("z", labels, {"N_eff": Series(self.value, self.stderr)})
        left_out = ["negative, left out", *(f"{part:.3g}" for part in self.negative)]
        return [(*row, part) for row, part in zip(table, left_out, strict=True)]


def effective_dimension(
    loss_fn: LossFn | Curvature,
    params: PyTree = None,
    data: PyTree = None,
    *,
    key: jax.Array,
    z: float | Sequence[float] | np.ndarray,
    mask: PyTree = None,
    precision: float = 0.005,
    max_products: int | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> DimensionEstimate | DimensionCurve:
    """N_eff = Σ h / (h + z) over the eigenvalues of the mean loss's Hessian at `params`.

    Negative eigenvalues count as zero, and are reported.

    Args:
        loss_fn: As for `estimate_llc`. Or any curvature, with no `params`, `data` or `mask`.
        z: A number gives an estimate, and a list gives a curve.
        precision: Stop at this relative standard error, at every z.
        max_products: The most products with the matrix, each of them over all rows.

    Example:
        >>> print(f"{jslt.effective_dimension(loss_fn, params, data, key=key, z=0.01).value:.1f}")
        3.0

    References:
        Maddox, Benton and Wilson (2020); Ubaru, Chen and Saad (2017); Frangella et al. (2021).
    """
    levels = np.array([checks.positive("z", level) for level in checks.listed("z", z)])
    if not isinstance(loss_fn, Curvature):
        loss_fn = hessian(loss_fn, params, data, mask=mask, batch_size=batch_size)
    elif any(argument is not None for argument in (params, data, mask, batch_size)):
        raise ValueError("A curvature has its params, data, mask and batch_size already.")

    shares, products = partial(_shares, levels), Products(loss_fn)
    ways = partial(_others, loss_fn), partial(resolvent_sums, products, levels)
    sums = spectral_sums(products, shares, key, precision, max_products, progress, *ways)
    (value, stderr), (nodes, weights) = sums.total, sums.rule
    curve = DimensionCurve(
        problems=sums.problems,
        z=levels,
        value=value,
        stderr=stderr,
        negative=shares(-nodes) @ weights,
        extremes=(float(nodes.min()), float(nodes.max())),
        probes=sums.probes,
        dimension=products.dimension,
        gradient_evaluations=sums.gradient_evaluations,
    )
    if np.ndim(z):
        return curve
    fields = vars(curve).items()
    return DimensionEstimate(**{k: v.item() if isinstance(v, np.ndarray) else v for k, v in fields})


def fixed_cost_dimension(
    curvature: Curvature,
    *,
    key: jax.Array,
    z: Any,
    steps: int = 64,
    probes: int = 32,
    precision: Any = 0.1,
) -> FixedCostEstimate:
    """N_eff from `steps` Lanczos steps on each of `probes` vectors, as JAX arrays. It is pure.

    `precision` is the largest relative error that counts as reliable. Under `jit`, `steps` and
    `probes` are static.

    Example:
        >>> def measure(params):
        ...     return jslt.fixed_cost_dimension(jslt.hessian(loss_fn, params, data), key=key, z=1)
        >>> jax.jit(jax.vmap(measure))(jnp.stack([params, 2 * params])).value.shape
        (2,)

    References:
        Ubaru, Chen and Saad (2017); Golub and Meurant (2010).
    """
    steps, probes = checks.count("steps", steps), checks.count("probes", probes)
    if probes < 8:
        raise ValueError(
            f"probes must be at least 8, for their spread to give an error, not {probes}."
        )
    z, precision = (
        checks.positive_if_known("z", z),
        checks.positive_if_known("precision", precision),
    )
    with checked(curvature).own_types():
        return _fixed_cost(curvature, checks.prng_key(key), z, precision, steps, probes)


@program(static_argnames=("steps", "probes"))
def _fixed_cost(
    curvature: Curvature, key: jax.Array, z: Any, precision: Any, steps: int, probes: int
) -> FixedCostEstimate:
    like = blocks.empty(arrays.at(curvature.center, None), probes)
    start = Recurrence.of(
        blocks.random(jax.random.bits(key, (), "uint32"), like, signs=True), steps
    )
    multiply = partial(of_each, cheapest_product(curvature))
    entries = jax.lax.fori_loop(0, steps, lambda _, x: x.step(multiply), start).entries[1:]
    quadrature = Quadrature(entries[:, 0], entries[:, 1], curvature.dimension)
    shares = partial(_shares, jnp.ravel(z))
    rules, sums, gap = bracket(shares, quadrature, partial(_others, curvature))
    pooled = Rule(rules.nodes.ravel(), rules.weights.ravel() / probes)
    rounding = rounding_of(shares, pooled, curvature)
    stderr = (sums.var(axis=0, ddof=1) / probes + gap**2 + rounding**2) ** 0.5
    value, stderr = (x.reshape(jnp.shape(z)) for x in (sums.mean(axis=0), stderr))
    return FixedCostEstimate(value, stderr, (stderr <= precision * value).all())


def _shares(levels: Any, values: Any) -> Any:
    return values.clip(0) / (values.clip(0) + levels[:, None])


def _others(curvature: Curvature, quadrature: Quadrature) -> list[Rule]:
    return [quadrature.rule(0.0)] if curvature.definite else quadrature.around_zero()
