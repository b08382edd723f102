"""Random bits at a cost far below a gradient's.

On a CPU, Gaussian noise for every weight costs several gradients, and even one threefry bit a
weight costs more than half of one. So JAX's generator makes the keys, and a keyed integer hash
of a counter stretches each key into many words.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp

from jslt.data.trees import PyTree

ROWS, SIGNS, SIZES = 0, 1, (2, 3)  # independent streams from one key


def words(key: jax.Array, stream: int, start: int | jax.Array, count: int) -> jax.Array:
    """Words `start` to `start + count` of one of the key's streams, as uint32."""
    seed = jax.random.key_data(key)
    x = jnp.arange(count, dtype=jnp.uint32) + jnp.asarray(start, jnp.uint32)
    return _avalanche(_avalanche(x + seed[0]) ^ _avalanche(seed[-1] + stream))


def _avalanche(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the output."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def signs(key: jax.Array, like: PyTree) -> PyTree:
    """Independent ±1 for every element of a tree."""
    return jax.tree.map(
        lambda leaf, negative: jnp.where(negative, -1, 1).astype(leaf.dtype),
        like,
        _flags(key, like, SIGNS),
    )


def near_normal(key: jax.Array, like: PyTree) -> PyTree:
    """Independent noise from three bits an element, with a normal's first five moments."""
    small, large = math.sqrt(1 - math.sqrt(6) / 3), math.sqrt(1 + math.sqrt(6))
    return jax.tree.map(
        lambda sign, is_large: sign * jnp.where(is_large, large, small).astype(sign.dtype),
        signs(key, like),
        _flags(key, like, *SIZES),
    )


def _flags(key: jax.Array, like: PyTree, *streams: int) -> PyTree:
    """For every element, whether its bit is set in each of the streams."""
    leaves, structure = jax.tree.flatten(like)
    shifts = jnp.arange(32, dtype=jnp.uint32)
    flags, start = [], 0
    for leaf in leaves:
        count = math.ceil(leaf.size / 32)
        packed = functools.reduce(operator.and_, (words(key, s, start, count) for s in streams))
        # Without the barrier XLA hashes once for each element instead of once for each word.
        shifted = jax.lax.optimization_barrier(packed)[:, None] << shifts[None, :]
        flags.append((shifted.astype(jnp.int32) < 0).ravel()[: leaf.size].reshape(leaf.shape))
        start += count
    return structure.unflatten(flags)
