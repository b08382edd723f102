"""Random bits at a cost far below a gradient's.

On a CPU, Gaussian noise for every weight costs several gradients, and even one threefry bit a
weight costs more than half of one. So JAX's generator makes the keys, and a keyed integer hash
of a counter stretches each key into many words.
"""

import math

import jax
import jax.numpy as jnp

from jslt.data.trees import PyTree

NOISE, ROWS = 0, 1  # independent streams from one key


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


def signs(key: jax.Array, like: PyTree, stream: int = NOISE) -> PyTree:
    """Independent ±1 for every element of a tree, 32 to a word."""
    leaves, structure = jax.tree.flatten(like)
    shifts = jnp.arange(32, dtype=jnp.uint32)
    noise, start = [], 0
    for leaf in leaves:
        count = math.ceil(leaf.size / 32)
        # Without the barrier XLA hashes once for each element instead of once for each word.
        packed = jax.lax.optimization_barrier(words(key, stream, start, count))
        sign_bit = (packed[:, None] << shifts[None, :]) & jnp.uint32(0x80000000)
        unit = jax.lax.bitcast_convert_type(sign_bit | jnp.uint32(0x3F800000), jnp.float32)
        noise.append(unit.ravel()[: leaf.size].reshape(leaf.shape).astype(leaf.dtype))
        start += count
    return structure.unflatten(noise)
