"""Count the passes that an LLC and N_eff take on many rows.

python -m scripts.benchmark_rows [CASE ...]
"""

import itertools
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jslt
from scripts.peers.problems import deep_linear

KEY = jax.random.key(0)


def initial(rng, widths):
    return [(rng.normal(0, a**-0.5, (a, b)), np.zeros(b)) for a, b in itertools.pairwise(widths)]


def predict(activation, layers, x):
    for weights, bias in layers[:-1]:
        x = activation(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def noisy_tanh(rng):
    """Half of its units are switched off."""
    in_use, x = np.arange(8) < 4, rng.normal(size=(200_000, 8))
    weights = rng.normal(0, 8**-0.5, (8, 8)) * in_use, rng.normal(size=(8, 2)) * in_use[:, None]
    y = np.tanh(x @ weights[0]) @ weights[1] + rng.normal(size=(len(x), 2))

    def loss_fn(w, batch):
        return ((jnp.tanh(batch[0] @ w[0]) @ w[1] - batch[1]) ** 2).sum(axis=1) / 2

    return partial(jslt.estimate_llc, loss_fn, weights, (x, y), localization=100), len(x)


def linear(rng):
    p = deep_linear([28, 22, 32, 24, 26], 9, deepest=False)
    call = partial(jslt.effective_dimension, p.loss_fn, p.weights, p.data, z=[150, 0.15])
    return call, len(p.data[0])


def classifier(rng):
    """Trained on a smaller network's labels. Its Hessian has a bulk of both signs."""
    x, layers = jnp.asarray(rng.normal(size=(50_000, 64))), initial(rng, (64, 96, 96, 10))
    teacher = predict(jax.nn.relu, initial(rng, (64, 16, 10)), x)
    y = (8 * teacher + rng.gumbel(size=teacher.shape)).argmax(axis=1)
    loss_fn = jslt.nll(partial(predict, jax.nn.relu), "categorical")
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, 3000), weight_decay=0.1)

    def step(carry, rows):
        gradient = jax.grad(lambda w: loss_fn(w, (x[rows], y[rows])).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = layers, optimizer.init(layers)
    (layers, _), _ = jax.lax.scan(step, start, rng.integers(len(x), size=(3000, 256)))
    return partial(jslt.effective_dimension, loss_fn, layers, (x, y), z=0.1), len(x)


CASES = {"tanh": noisy_tanh, "linear": linear, "classifier": classifier}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        call, rows = CASES[name](np.random.default_rng(0))
        began = time.perf_counter()
        found = call(key=KEY)
        passes, seconds = found.gradient_evaluations / rows, time.perf_counter() - began
        print(f"{name}: {passes:,.0f} passes, {seconds:.0f} s\n{found}", flush=True)
