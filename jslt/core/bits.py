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
import numpy as np
from jax.extend.random import define_prng_impl

from jslt.core import sharding
from jslt.core.trees import PyTree, Scalar

ROWS, SIGNS, SIZES = 0, 1, (2, 3)  # independent streams from one key


def words(key: jax.Array, stream: int, start: int | jax.Array, count: int) -> jax.Array:
    """Words `start` to `start + count` of one of the key's streams, as uint32."""
    counters = jnp.arange(count, dtype=jnp.uint32) + jnp.asarray(start, jnp.uint32)
    # Fused, XLA would hash again for each of a word's bits.
    return _hash(key, stream, counters, fused=count <= 1024)


def _hash(key: jax.Array, stream: int, counters: jax.Array, fused: bool) -> jax.Array:
    """A real loop makes XLA store the result."""
    seed = jax.random.key_data(key)
    salts = jnp.stack([seed[0], _avalanche(seed[-1] + stream)])
    return jax.lax.fori_loop(0, 2, lambda i, x: _avalanche(x + salts[i]), counters, unroll=fused)


def _avalanche(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the output."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _children(seed: jax.Array, counters: jax.Array) -> jax.Array:
    """Distinct counters give distinct seeds, and so do distinct seeds."""
    first = _avalanche(seed[0] + _avalanche(counters + jnp.uint32(0x9E3779B9)))
    second = _avalanche(seed[1] + first)
    return jnp.stack([_avalanche(first + second), second], axis=-1)


def _split(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _children(seed, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape))


def _random_bits(seed: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    pairs = _split(seed, shape)
    if width == 64:
        return jax.lax.bitcast_convert_type(pairs, jnp.uint64)
    return pairs[..., 1].astype(f"uint{width}")


_HASHED = define_prng_impl(
    key_shape=(2,),
    seed=lambda number: jnp.stack([number, number]).astype(jnp.uint32),
    split=_split,
    random_bits=_random_bits,
    fold_in=lambda seed, number: _children(seed, jnp.asarray(number, jnp.uint32)),
)


def cheap_key(key: jax.Array) -> jax.Array:
    """For a kernel that splits its key often. On a CPU, each use of threefry compiles a loop."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl=_HASHED)


def signs(key: jax.Array, like: PyTree, size: Scalar = 1.0) -> PyTree:
    """Independent ±`size` for every element of a tree."""
    magnitude = jax.lax.bitcast_convert_type(jnp.asarray(size, jnp.float32), jnp.uint32)

    def signed(leaf: jax.Array, word: jax.Array) -> jax.Array:
        pattern = word & jnp.uint32(0x80000000) | magnitude
        return jax.lax.bitcast_convert_type(pattern, jnp.float32).astype(leaf.dtype)

    return jax.tree.map(signed, like, _top_bits(key, like, SIGNS))


def near_normal(key: jax.Array, like: PyTree) -> PyTree:
    """Independent noise from three bits an element, with a normal's first five moments."""
    small, large = math.sqrt(1 - math.sqrt(6) / 3), math.sqrt(1 + math.sqrt(6))
    return jax.tree.map(
        lambda sign, word: sign * jnp.where(word >> 31, large, small).astype(sign.dtype),
        signs(key, like),
        _top_bits(key, like, *SIZES),
    )


def _top_bits(key: jax.Array, like: PyTree, *streams: int) -> PyTree:
    """A word for every element, whose top bit is set if the element's is in all the streams."""
    leaves, structure = jax.tree.flatten(like)
    # A word serves 32 rows of a leaf, so that neighbouring elements read neighbouring words.
    tables = [(math.prod(leaf.shape[:-1]), *(leaf.shape[-1:] or (1,))) for leaf in leaves]
    tables = [table if table[0] >= 32 else (math.prod(table), 1) for table in tables]
    counts = [math.ceil(rows / 32) * columns for rows, columns in tables]
    if any(map(sharding.is_meshed, leaves)):
        starts = np.cumsum([0, *counts[:-1]]).tolist()
        own = functools.partial(_in_place, key, streams)
        return jax.tree.unflatten(structure, map(own, leaves, tables, starts))
    packed = functools.reduce(operator.and_, (words(key, s, 0, sum(counts)) for s in streams))
    shifts = jnp.arange(32, dtype=jnp.uint32)[None, :, None]
    shares = jnp.split(packed, np.cumsum(counts)[:-1])
    unpacked = [
        (own.reshape(-1, 1, columns) << shifts).reshape(-1, columns)[:rows].reshape(leaf.shape)
        for leaf, (rows, columns), own in zip(leaves, tables, shares, strict=True)
    ]
    return jax.tree.unflatten(structure, unpacked)


def _in_place(
    key: jax.Array, streams: tuple[int, ...], leaf: jax.Array, table: tuple[int, ...], start: int
) -> jax.Array:
    """The same words from each element's own index, so that a device makes only its share."""
    row = column = jnp.zeros((), jnp.uint32)
    for axis, length in enumerate(leaf.shape):
        index = jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, axis, **sharding.as_in(leaf))
        if axis == leaf.ndim - 1 and table[1] > 1:
            column = column + index
        else:
            row = row * length + index
    counters = jnp.uint32(start) + row // 32 * table[1] + column
    word = functools.reduce(operator.and_, (_hash(key, s, counters, True) for s in streams))
    return sharding.like(word << row % 32, leaf)
