"""Split a user's parameters into the weights that are sampled and everything else."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslt.data import trees
from jslt.data.trees import PyTree, pytree_dataclass, static

Weights = dict[str, jax.Array]  # the sampled leaves, by their path in the user's tree


@pytree_dataclass
class Frozen:
    """What is left of a parameter tree when the sampled weights are taken out."""

    arrays: dict[str, jax.Array]
    objects: tuple[tuple[str, Any], ...] = static()
    paths: tuple[str, ...] = static()
    structure: Any = static()

    def merge(self, weights: Weights) -> PyTree:
        leaves = dict(self.objects) | self.arrays | weights
        return self.structure.unflatten(leaves[path] for path in self.paths)


def split(params: PyTree, mask: PyTree = None) -> tuple[Weights, Frozen]:
    """Take out the floating-point arrays that the mask selects, as float32 or better.

    Python floats are settings, as in Equinox modules, unless the tree has no other weights.
    """
    flat, structure = jax.tree.flatten_with_path(params)
    leaves = {f"params{jax.tree_util.keystr(path)}": leaf for path, leaf in flat}
    for path, leaf in leaves.items():
        if _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise ValueError(f"{path} is complex. Pass its real and imaginary parts as two leaves.")

    floating = [path for path, leaf in leaves.items() if _is_floating_array(leaf) and leaf.size]
    floating = floating or [path for path, leaf in leaves.items() if isinstance(leaf, float)]
    if not floating:
        raise ValueError("params has no floating-point leaf, so there is nothing to sample.")
    selected = dict(zip(leaves, _flatten_mask(mask, params), strict=True))
    weights = {path: trees.widen(leaves[path]) for path in floating if selected[path]}
    if not weights:
        raise ValueError("mask selects nothing: it is True at no floating-point leaf of params.")

    rest = {path: leaf for path, leaf in leaves.items() if path not in weights}
    arrays = {
        path: trees.widen(leaf) if _is_floating_array(leaf) else jnp.asarray(leaf)
        for path, leaf in rest.items()
        if _is_array(leaf)
    }
    objects = tuple((path, leaf) for path, leaf in rest.items() if path not in arrays)
    return weights, Frozen(arrays, objects, tuple(leaves), structure)


def _flatten_mask(mask: PyTree, params: PyTree) -> list[bool]:
    """One flag for each leaf of params."""
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(True if mask is None else mask, params))
    except ValueError as error:
        raise ValueError(
            f"mask does not fit params: it must be the same tree, or a prefix of it. {error}"
        ) from None
    for flag in flags:
        if np.shape(flag) != () or np.asarray(flag).dtype != bool:
            raise ValueError(f"mask must hold one True or False for each leaf, not {flag!r}.")
    return [bool(flag) for flag in flags]


def _is_array(leaf: Any) -> bool:
    numpy_numbers = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSU"
    return numpy_numbers or isinstance(leaf, jax.Array)


def _is_floating_array(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
