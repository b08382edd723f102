"""Tell whether stored work belongs to the arguments at hand, on any machine or version of JAX."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jslt.core import batches, checks, parameters, sharding, sources, tables
from jslt.core.builders import Posterior, local_posterior
from jslt.core.distributions import as_prior
from jslt.core.parameters import Weights
from jslt.core.streams import CHUNK_BYTES, Reader
from jslt.core.tracing import by_program, program_of
from jslt.core.weights import of_weights
from jslt.runtime.independence import off_center
from jslt.runtime.programs import program

Fingerprint = dict[str, Any]  # by name, a digest or the numbers that a function gave

IF_BOTH = " @ "  # in the name of an entry that counts only if both fingerprints have it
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

    names = [x for x in stored | current if IF_BOTH not in x or (x in stored and x in current)]
    changed = (name for name in names if not same(stored.get(name), current.get(name)))
    return list(dict.fromkeys(name.partition(IF_BOTH)[0] for name in changed))


def digest(value: Any) -> str:
    """Of values, and never of addresses. A function counts by its name and its bound arguments."""
    total = hashlib.sha256()
    for piece in _pieces(value):
        total.update(f"{piece}\0".encode() if isinstance(piece, str) else piece)
    return total.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if tables.is_sparse(value) or tables.is_frame(value):
        value = tables.as_array(value, "data")
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        yield str(int(value) if float(value).is_integer() else float(value))
    elif isinstance(value, np.ndarray | jax.Array) or hasattr(value, "iloc"):
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            raise ValueError("Work on arrays that span several hosts cannot be stored as it goes.")
        array = np.atleast_1d(np.asarray(value))
        yield f"{array.dtype} {array.shape}"
        step = max(CHUNK_BYTES // max(array[:1].nbytes, 1), 1)
        if array.dtype.hasobject or np.ma.is_masked(value):
            array = np.array(list(map(str, np.ravel(value).tolist())))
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


def of_problem(problem: Mapping[str, Any]) -> Fingerprint:
    """Of the loss and the prior, around the parameters or a draw from the prior."""
    parts: Any = map(problem.get, ("loss_fn", "data", "params", "prior"))
    loss_fn, data, params, given = parts
    prior: Any = None if given is None else as_prior(given)
    key, data = jax.random.key(0, impl="threefry2x32"), tables.as_arrays(data)
    params = prior.sample(key) if params is None else params
    has_arrays = any(map(parameters.is_floating_array, jax.tree.leaves(params)))
    center, frozen = parameters.split(
        params, None, parameters.loose_numbers(params) if has_arrays else ()
    )
    if data is not None and not any(map(sharding.is_split, jax.tree.leaves(data))):
        data = sources.read_rows(data, _probed(checks.same_length(data)).ravel())
    posterior = local_posterior(loss_fn, center, data, nbeta=1.0, localization=0.0)
    loss = by_program(of_weights(loss_fn, frozen), center, *posterior.example())
    found = of_loss(dataclasses.replace(posterior, loss_fn=loss), center)
    if prior is None:
        return found | {"prior values": [0.0]}
    log_prob = by_program(of_weights(prior.log_prob, frozen), center)
    programs = [log_prob, *([by_program(prior.sample, key)] if prior.sample else [])]
    value = float(_log_prior(log_prob, center))
    return found | {"prior values": [value]} | _of_programs("prior values", programs)


def of_loss(posterior: Posterior, center: Weights) -> Fingerprint:
    """Its program, and for other versions of JAX its values: on the first rows and all over."""
    first, *others = np.asarray(
        _losses(posterior, center, _probed(batches.row_count(posterior.data)))
    )
    values = {
        "loss values": first.tolist(),
        f"loss values{IF_BOTH}all over": np.ravel(others).tolist(),
    }
    return values | _of_programs("loss values", [posterior.loss_fn])


def _of_programs(name: str, functions: list[Any]) -> Fingerprint:
    digests = [program_of(function).identity.digest for function in functions]
    return {f"{name}{IF_BOTH}JAX {jax.__version__}": digest(digests)}


def _probed(n: int) -> np.ndarray:
    """A batch of the first rows, and several more that are spread evenly over the rest."""
    spread = np.linspace(PROBED_ROWS, n - 1, PROBED_ROWS**2).round()
    return np.r_[:PROBED_ROWS, spread].clip(0, n - 1).astype(np.int32).reshape(-1, PROBED_ROWS)


@program()
def _losses(posterior: Posterior, center: Weights, rows: jax.Array) -> jax.Array:
    return jax.lax.map(partial(posterior.losses, off_center(center)), rows)


@program()
def _log_prior(log_prob: Partial, center: Weights) -> jax.Array:
    return jnp.sum(log_prob(off_center(center)))
