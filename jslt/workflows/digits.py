"""The built-in problem: a Flax MLP trained on scikit-learn's handwritten digits."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

from jslt.data.losses import LossFn
from jslt.data.trees import PyTree

STEPS = 3000
BATCH_SIZE = 128

MODEL = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(32), nn.relu, nn.Dense(10)])


def loss_fn(params: PyTree, batch: PyTree) -> jax.Array:
    pixels, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, pixels), labels)


def problem() -> tuple[LossFn, PyTree, PyTree]:
    """The loss, the trained parameters and the data. Training is the same on every call."""
    pixels, labels = load_digits(return_X_y=True)
    data = jnp.asarray(pixels / 16, jnp.float32), jnp.asarray(labels)
    return loss_fn, _train(jax.random.key(0), data), data


@jax.jit
def _train(key: jax.Array, data: PyTree) -> PyTree:
    init_key, batch_key = jax.random.split(key)
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS), weight_decay=1e-2)

    def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        params, state = carry
        batch = jax.tree.map(lambda leaf: leaf[rows], data)
        gradient = jax.grad(lambda p: loss_fn(p, batch).mean())(params)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), None

    params = MODEL.init(init_key, data[0][:1])
    batches = jax.random.randint(batch_key, (STEPS, BATCH_SIZE), 0, len(data[0]))
    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]
