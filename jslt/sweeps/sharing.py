"""Let cells share compiled code, and small pure ones a `vmap`."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jslt.data import sharding, trees
from jslt.data.parameters import is_array
from jslt.storage.fingerprints import digest, probe_of
from jslt.tuning.programs import MOST_PROBLEMS

WIDTH = 8  # cells in a vmap. It is padded to this, so that no cell's rounding depends on the others
SMALL_PARAMS, SMALL_DATA = 128, 2**20  # numbers
SMALL_ON_CPU = 2**9  # beyond this, one cell keeps a core busy and a vmap only slows it
TRACED = ("key", "nbeta", "localization", "precision")
FUNCTIONS = ("loss_fn", "prior")


class Functions:
    """A problem that defines its loss inside makes a new function each time, and JAX would
    compile each. One that traces to the same code as an earlier one is swapped for it.
    """

    def __init__(self) -> None:
        self.seen: list[tuple[Any, str, dict[str, Any]]] = []  # never changed in place, for threads

    def shared(self, problem: dict[str, Any]) -> dict[str, Any]:
        own = {name: problem[name] for name in FUNCTIONS if name in problem}
        leaves, tree = jax.tree.flatten(own)
        structure, seen = (tree, list(filter(callable, leaves))), self.seen
        if "loss_fn" not in own or any(structure == old for old, _, _ in seen):
            return problem
        with contextlib.suppress(Exception):  # the estimator explains a bad problem better
            code = _code(problem)
            if "callback" in code:  # whose Python side does not show
                return problem
            code = digest([code, getattr(own.get("prior"), "bounded", None)])
            for _, old_code, old in seen:
                if code == old_code:
                    return problem | old
            self.seen = [(structure, code, own), *seen][:MOST_PROBLEMS]
        return problem


def _code(problem: dict[str, Any]) -> str:
    """With every constant, and with the gradient, which may have a rule of its own."""
    prior = problem.get("prior")
    posterior, center = probe_of(problem)
    frozen = posterior.loss_fn.args[1]

    def code(center: Any, frozen: Any, batch: Any, key: jax.Array) -> Any:
        rest = () if batch is None else (batch,)

        def both(weights: Any) -> jax.Array:
            params = frozen.merge(weights)
            loss = jnp.sum(problem["loss_fn"](params, *rest))
            return loss + (jnp.sum(prior.log_prob(params)) if prior else 0)

        return jax.value_and_grad(both)(center), prior and prior.sample and prior.sample(key)

    return jax.jit(code).lower(center, frozen, posterior.data, jax.random.key(0)).as_text()


def is_small(arguments: dict[str, Any]) -> bool:
    most = SMALL_ON_CPU if jax.default_backend() == "cpu" else SMALL_DATA
    small = numbers_in(arguments["params"]) <= SMALL_PARAMS and numbers_in(arguments) <= most
    return small and not sharding.on_mesh(arguments)


def numbers_in(tree: Any) -> int:
    return trees.size(list(filter(is_array, jax.tree.leaves(tree))))


def take_apart(arguments: dict[str, Any]) -> tuple[list[Any], Any]:
    """What can be stacked, and a description of the rest."""
    numbers = {name: x for name in TRACED if (x := arguments.get(name)) is not None}
    numbers = {name: x if name == "key" else jnp.asarray(x, float) for name, x in numbers.items()}
    leaves, structure = jax.tree.flatten(arguments | numbers | {"mask": None})
    rest = [(x.shape, x.dtype) if is_array(x) else x for x in leaves]
    return leaves, (structure, rest, digest(arguments.get("mask")))


def side_by_side(function: Callable[..., Any], cells: list[dict[str, Any]]) -> list[Any]:
    """`function` of each cell's arguments, which differ only in the values of their arrays."""
    rows = [take_apart(arguments)[0] for arguments in cells]
    rows += rows[:1] * (WIDTH - len(rows))
    stacked = {i: jnp.stack(x) for i, x in enumerate(zip(*rows, strict=True)) if is_array(x[0])}
    structure = take_apart(cells[0])[1][0]

    def one(arrays: dict[int, jax.Array]) -> Any:
        arguments = structure.unflatten(arrays.get(i, x) for i, x in enumerate(rows[0]))
        return function(**arguments | {"mask": cells[0].get("mask")})

    results = jax.device_get(jax.vmap(one)(stacked))
    return [jax.tree.map(lambda x: x[index], results) for index in range(len(cells))]  # noqa: B023
