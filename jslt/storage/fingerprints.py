"""Tell whether stored work belongs to the arguments at hand, on any machine or version of JAX."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.data import checks, parameters, sharding, sources
from jslt.data.parameters import Weights
from jslt.data.streams import Reader
from jslt.posteriors.builders import Posterior, tempered_posterior
from jslt.posteriors.priors import Prior, localizing_prior
from jslt.tuning.faults import nudged
from jslt.tuning.programs import program
from jslt.tuning.target import of_weights

Fingerprint = dict[str, Any]  # by name, a digest or the numbers that a function gave

PROBED_ROWS = 8
TOLERANCE = 1e-4  # of those numbers, which devices round differently


def fingerprint(arguments: Mapping[str, Any]) -> Fingerprint:
    return {name: digest(value) for name, value in arguments.items() if value is not None}


def differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
    def same(old: Any, new: Any) -> bool:
        if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
            return bool(old == new)
        scale = np.abs(np.nan_to_num(old, posinf=0, neginf=0)).max()
        return np.allclose(old, new, rtol=0, atol=TOLERANCE * scale, equal_nan=True)

    return [name for name in stored | current if not same(stored.get(name), current.get(name))]


def digest(value: Any) -> str:
    """Of values, and never of addresses. A function counts by its name and its bound arguments."""
    total = hashlib.sha256()
    for piece in _pieces(value):
        total.update(f"{piece}\0".encode() if isinstance(piece, str) else piece)
    return total.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        yield str(int(value) if float(value).is_integer() else float(value))
    elif isinstance(value, np.ndarray | jax.Array) or hasattr(value, "iloc"):
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            raise ValueError("Work on arrays that span several hosts cannot be stored as it goes.")
        array = np.atleast_1d(np.asarray(value))
        yield f"{array.dtype} {array.shape}"
        step = max(sources.CHUNK_BYTES // max(array[:1].nbytes, 1), 1)
        yield from (array[row : row + step].tobytes() for row in range(0, len(array), step))
    elif (parts := _parts(value)) is not None:
        for name, part in parts:
            yield f"{name}("
            yield from _pieces(part)
            yield ")"
    elif callable(value) or type(value).__repr__ is object.__repr__:
        yield getattr(value, "__name__", type(value).__name__)
    else:
        yield str(value)


def _parts(value: Any) -> Any:
    """The named parts of anything that has some."""
    if hasattr(value, "func") and hasattr(value, "keywords"):
        return enumerate([value.func, value.args, value.keywords])
    if isinstance(value, Reader):
        return enumerate(value.sources)
    if isinstance(value, range):
        return enumerate(value)
    children = jax.tree.leaves_with_path(value, is_leaf=lambda child: child is not value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jslt."):
        return [("class", type(value).__name__), *vars(value).items()]  # with static fields
    if not children or children[0][0]:
        return [(jax.tree_util.keystr(path), child) for path, child in children]
    return enumerate(sources.chunks(value)) if checks.is_source(value) else None


def probe_of(problem: Mapping[str, Any]) -> tuple[Posterior, Weights]:
    """A problem cut down to its first rows, and a point to evaluate it at."""
    parts: Any = map(problem.get, ("loss_fn", "data", "params", "prior"))
    loss_fn, data, params, prior = parts
    if params is None:
        params = prior.sample(jax.random.key(0, impl="threefry2x32"))
    center, frozen = parameters.split(params)
    if data is not None and not any(map(sharding.is_split, jax.tree.leaves(data))):
        data = sources.first_rows(data, min(PROBED_ROWS, checks.same_length(data)))
    prior = Prior(of_weights(prior.log_prob, frozen)) if prior else localizing_prior(center, 0.0)
    return tempered_posterior(of_weights(loss_fn, frozen), prior, data, 1.0), center


def behaviour(posterior: Posterior, center: Weights) -> Fingerprint:
    """What the loss and the prior compute near a point, which an edit of their code changes."""
    losses, log_prob = jax.device_get(evaluate(posterior, center))
    return {"loss values": losses.tolist(), "prior values": [float(log_prob)]}


@program()
def evaluate(posterior: Posterior, center: Weights) -> tuple[jax.Array, jax.Array]:
    at = nudged(center)
    at = jax.tree.map(lambda w, moved: jnp.where(w == 0, _off_zero(w), moved), center, at)
    return posterior.losses(at, jnp.arange(PROBED_ROWS)), posterior.prior.log_prob(at).sum()


def _off_zero(leaf: jax.Array) -> jax.Array:
    return nudged({"": jnp.full_like(leaf, 0.1)})[""]
