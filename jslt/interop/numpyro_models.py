"""`from_numpyro`. It imports NumPyro on its first call."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jslt.core import batches, distributions, jaxprs, tables, tracing, trees
from jslt.core.batches import Observations
from jslt.core.losses import LossFn
from jslt.core.priors import Prior, Reparameterized
from jslt.core.trees import PyTree

# They mark the names of sites that carry a latent site's unconstrained numbers out of a scan.
NUMBERS, DENSITY = "<numbers>", "<density>"
FEW_ROWS = 1024  # below which batches gain nothing
MOST_PARAMETERS = 128  # each batch goes over them all, which with many groups outweighs its rows

type Trace = dict[str, dict[str, Any]]


def from_numpyro(
    model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[LossFn, Prior, PyTree]:
    """`loss_fn`, `prior` and `data` of a NumPyro model, called with its observations.

    The parameters are a dict of its latent sites, on their own scales. See docs/model-selection.md.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def coin(tosses):
        ...     chance = numpyro.sample("chance", dist.Beta(1, 1))
        ...     numpyro.sample("tosses", dist.Bernoulli(chance), obs=tosses)
        >>> curve = jslt.free_energy_curve(*jslt.from_numpyro(coin, np.array([1, 0, 1])), key=key)
        >>> print(f"{np.exp(curve.value[-1]):.0f}")
        12
    """
    if not callable(model):
        raise TypeError(f"model must be a function, not a {type(model).__name__}.")
    bound = _Model(model, jax.tree.map(_own_copy, (args, kwargs)))
    free = Prior(bound.free_log_prob, bound.free_sample, bounded=False)
    prior = Reparameterized(bound.log_prob, free, bound.constrain, bound.report)
    return Partial(bound.losses), prior, bound.observations


def _own_copy(argument: Any) -> Any:
    """The model is run later, when an array may have changed."""
    is_series = hasattr(argument, "iloc") and np.ndim(argument) == 1
    is_array = isinstance(argument, np.ndarray) or is_series
    return np.array(tables.unmasked(argument, "An argument")) if is_array else argument


@dataclasses.dataclass
class _Group:
    """Observed sites whose terms add up, entry by entry."""

    names: list[str]
    used: np.ndarray  # the entries that no mask hides


class _Model:
    observations: Observations

    def __init__(self, model: Callable[..., Any], arguments: PyTree) -> None:
        self.model, self.arguments = model, arguments
        jax.eval_shape(self._inspect, 0.0)
        if self._is_separable():
            self.observations = dataclasses.replace(self.observations, separable=True)
        # JAX may keep its float32 copies of those that were traced, and reuse them in float64.
        self.arguments = jax.tree.map(_own_copy, arguments)

    def losses(self, params: PyTree, batch: Observations) -> jax.Array:
        if not (isinstance(batch, Observations) and batch.are_like(self.observations)):
            raise ValueError("This model was given other observations than those of the data.")
        if batch.separable and self.observations.separable:
            return -self._row_by_row(params, batch.rows)
        terms = self._terms(params)
        return -(terms if batch.in_order else terms[batch.rows])

    def _terms(self, params: PyTree) -> jax.Array:
        trace = self._at(params)
        parts = []
        for group in self.groups:
            total = jnp.ravel(sum(_log_prob(trace[name]) for name in group.names))
            parts.append(total if group.used.all() else total[np.flatnonzero(group.used)])
        terms = jnp.concatenate(parts)
        if self.constants:
            terms += (np.arange(len(terms)) == 0) * sum(
                _log_prob(trace[x]).sum() for x in self.constants
            )
        return terms

    def _terms_of(self, params: PyTree, rows: jax.Array) -> jax.Array:
        """The model is given only those rows of its arguments, and their number."""

        def part(argument: Any) -> Any:
            if isinstance(argument, np.ndarray | jax.Array) and argument.shape[:1] == (count,):
                return batches.take(argument, rows)
            return len(rows) if type(argument) is int and argument == count else argument

        count, shorter = self.observations.count, copy.copy(self)
        shorter.arguments = jax.tree.map(part, self.arguments)
        return shorter._terms(params).reshape(rows.shape)

    def _row_by_row(self, params: PyTree, rows: jax.Array) -> jax.Array:
        return jax.vmap(lambda row: self._terms_of(params, row[None])[0])(rows)

    def _is_separable(self) -> bool:
        """Whether each row of the arguments gives its term alone, so that batches can be used."""
        count, (first, *others) = self.observations.count, self.groups
        plain = first.used.all() and not (others or self.constants)
        if count < FEW_ROWS or not plain or tracing.is_tracing():
            return False
        rng, rows = np.random.default_rng(0), jnp.arange(count)
        like = jax.eval_shape(self.free_sample, jax.random.key(0))
        if trees.size(like) > MOST_PARAMETERS:
            return False

        @jax.jit
        def both_ways(numbers: PyTree) -> tuple[jax.Array, jax.Array]:
            params = self.constrain(numbers)
            with jax.default_matmul_precision("float32"):
                return self._terms(params), self._row_by_row(params, rows)

        def at_random(scale: float) -> tuple[jax.Array, jax.Array]:
            return both_ways(jax.tree.map(lambda x: rng.normal(0, scale, x.shape), like))

        try:
            program, _ = tracing.trace(self._terms_of, jax.eval_shape(self.constrain, like), rows)
            whole, alone = np.swapaxes([at_random(scale) for scale in (0.1, 0.3, 1)], 0, 1)
        except Exception:  # it needs all its rows, or their values in Python
            return False
        agree = np.isfinite(whole).all() and np.allclose(alone, whole, rtol=3e-5, atol=1e-5)
        # A statistic of all rows may matter only elsewhere, as a floor under a scale does.
        return bool(agree and not jaxprs.drops_axis(program, count))

    def log_prob(self, params: PyTree) -> Any:
        trace = self._at(params)
        sites = (trace[name] for name in self.latent)
        return sum(distributions.unwrapped(x["fn"]).log_prob(x["value"]).sum() for x in sites)

    def free_sample(self, key: jax.Array) -> PyTree:
        trace = self._free(lambda site, free: free.sample(site["kwargs"]["rng_key"]), key)
        return _marked(trace, NUMBERS)

    def free_log_prob(self, numbers: PyTree) -> Any:
        return sum(x.sum() for x in _marked(self._with(numbers), DENSITY).values())

    def constrain(self, numbers: PyTree) -> PyTree:
        return {name: x for name, x in self.report(numbers).items() if name in self.latent}

    def report(self, numbers: PyTree) -> PyTree:
        """The latent sites and the deterministic ones."""
        trace = self._with(numbers)
        return {
            name: site["value"]
            for name, site in trace.items()
            if name in self.latent
            or (site["type"] == "deterministic" and NUMBERS not in name and DENSITY not in name)
        }

    def _at(self, params: PyTree) -> Trace:
        if missing := self.latent - params.keys():
            raise ValueError(f"params has no {min(missing)!r}, which is a latent site.")
        return self._run(lambda site: params[site["name"]])

    def _with(self, numbers: PyTree) -> Trace:
        def given(site: dict[str, Any], free: distributions.Free) -> jax.Array:
            step = site["infer"].get("_scan_current_index")
            return numbers[site["name"]] if step is None else numbers[site["name"]][step]

        return self._free(given)

    def _free(self, choose: Callable[..., jax.Array], key: jax.Array | None = None) -> Trace:
        import numpyro

        def value(site: dict[str, Any]) -> jax.Array:
            _check_latent(site)
            free = distributions.free_form(
                site["fn"], site["fn"].shape(site["kwargs"]["sample_shape"])
            )
            numpyro.deterministic(NUMBERS + site["name"], numbers := choose(site, free))
            numpyro.deterministic(DENSITY + site["name"], free.log_prob(numbers).sum())
            return free.constrain(numbers)

        return self._run(value, key)

    def _run(self, value: Callable[[dict[str, Any]], Any], key: jax.Array | None = None) -> Trace:
        from numpyro import handlers

        def of_latent(site: dict[str, Any]) -> Any:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {site['name']!r} subsamples. Evidence needs all of it."
                )
            return value(site) if site["type"] == "sample" and site["value"] is None else None

        args, kwargs = self.arguments
        seeded = handlers.seed(self.model, jax.random.key(0) if key is None else key)
        substituted = handlers.substitute(seeded, substitute_fn=of_latent)
        return handlers.trace(lambda: substituted(*args, **kwargs)).get_trace()

    def _inspect(self, zero: jax.Array) -> None:
        """Whatever does not depend on a latent site has its value here."""
        from numpyro.distributions import Unit

        with jax.ensure_compile_time_eval():
            trace = self._free(lambda _, free: jnp.broadcast_to(zero, free.shape))
            observed = {
                k: x for k, x in trace.items() if x["type"] == "sample" and x["is_observed"]
            }
            used = {name: _unmasked(site) for name, site in observed.items()}
        self.latent = _marked(trace, NUMBERS).keys() | ()
        for name, site in trace.items():
            if site["type"] == "param":
                raise ValueError(
                    f"{name!r} is a numpyro.param. Give it a prior, or make it a constant."
                )
        if not self.latent or not any(on.any() for on in used.values()):
            raise ValueError(
                "The model needs a latent site and an observed one. Pass the observations as "
                "arguments, as for MCMC.run."
            )
        factors = [
            k for k, x in observed.items() if isinstance(distributions.unwrapped(x["fn"]), Unit)
        ]
        lone = [name for name in factors if used[name].size == 1]
        self.constants = lone if len(lone) < len(observed) else []
        groups: dict[Any, _Group] = {}
        for name in (name for name in observed if name not in self.constants):
            plates = frozenset(frame.name for frame in observed[name]["cond_indep_stack"])
            kind = (plates, used[name].shape) if used[name].size > 1 else name
            group = groups.setdefault(kind, _Group([], used[name]))
            group.names, group.used = [*group.names, name], group.used | used[name]
        self.groups = list(groups.values())
        rows = sum(int(group.used.sum()) for group in self.groups)
        values: list[Any] = [
            _observed(x, used[name]) for name, x in observed.items() if name not in factors
        ]
        known = (
            values and all(x is not None for x in values) and len(factors) == len(self.constants)
        )
        digest = hashlib.sha256(np.sort(np.concatenate(values)) + 0).hexdigest() if known else None
        self.observations = Observations(np.arange(rows, dtype="int32"), rows, digest)


def _check_latent(site: dict[str, Any]) -> None:
    name = f"The latent site {site['name']!r}"
    distributions.check(site["fn"], name)
    if site.get("scale") is not None or getattr(site["fn"], "_mask", None) is False:
        raise ValueError(f"{name} is scaled or wholly masked, so its prior is no distribution.")


def _log_prob(site: dict[str, Any]) -> jax.Array:
    terms = jnp.asarray(site["fn"].log_prob(site["value"]))
    return terms if site.get("scale") is None else site["scale"] * terms


def _unmasked(site: dict[str, Any]) -> np.ndarray:
    from numpyro.distributions import ExpandedDistribution, MaskedDistribution

    own, used = site["fn"], np.ones(_log_prob(site).shape, bool)
    while isinstance(own, ExpandedDistribution | MaskedDistribution):
        mask, own = getattr(own, "_mask", True), own.base_dist
        used &= True if isinstance(mask, jax.core.Tracer) else np.asarray(mask)
    return used


def _observed(site: dict[str, Any], used: np.ndarray) -> np.ndarray | None:
    """None if they depend on a latent site."""
    if isinstance(site["value"], jax.core.Tracer):
        return None
    values = np.broadcast_to(site["value"], used.shape + site["fn"].event_shape)[used]
    return values.astype("float32").ravel()


def _marked(trace: Trace, mark: str) -> dict[str, jax.Array]:
    return {name.partition(mark)[2]: site["value"] for name, site in trace.items() if mark in name}
