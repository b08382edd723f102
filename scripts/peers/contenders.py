"""SGLD as devinterp runs it, and as a plain blackjax loop does."""

import json
import math
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from blackjax.sgmcmc.diffusions import overdamped_langevin


class Devinterp:
    """A process in its own environment. It waits, idle, while the others are timed."""

    def __init__(self, python):
        command = [python, Path(__file__).with_name("devinterp_side.py")]
        self.process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        self.folder = tempfile.TemporaryDirectory()

    def open(self, loss, weights, data, pilot_steps, **settings):
        """Load a problem. Return the seconds of a step, on one thread or two if that is faster."""
        path = Path(self.folder.name) / "problem.npz"
        arrays = {f"weight{i}": w for i, w in enumerate(weights)}
        np.savez(path, loss=loss, **arrays, **{f"data{i}": x for i, x in enumerate(data)})
        self.settings = settings | {"path": str(path)}
        step, self.settings["threads"] = min(
            (self.run(1e-12, pilot_steps, 1, threads=threads)["step"], threads)
            for threads in (1, 2)
        )
        return step

    def run(self, step_size, steps, chains, **changes):
        request = self.settings | {"lr": step_size, "steps": steps, "chains": chains} | changes
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@partial(jax.jit, static_argnums=(0, 1))
def blackjax_chain(
    loss_fn, rmsprop, center, data, nbeta, localization, step_size, key, state, rows
):
    """The end, and the loss at each step. blackjax's step is half of devinterp's.

    A state is a position and RMSprop's mean square, with devinterp's decay and damping.
    """

    def step(state, inputs):
        (position, squares), batch = state, jax.tree.map(lambda leaf: leaf[inputs[1]], data)
        loss, gradient = jax.value_and_grad(lambda w: loss_fn(w, batch).mean())(position)
        ascent = jax.tree.map(
            lambda g, w, c: -nbeta * g - localization * (w - c), gradient, position, center
        )
        diffuse = partial(overdamped_langevin(), inputs[0], step_size=step_size / 2)
        if not rmsprop:
            return (diffuse(position, ascent), squares), loss
        squares = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, squares, gradient)
        scales = jax.tree.map(lambda v: (v**0.5 + 0.1) ** -0.5, squares)
        move = diffuse(optax.tree.zeros_like(position), optax.tree.mul(scales, ascent))
        return (optax.tree.add(position, optax.tree.mul(scales, move)), squares), loss

    return jax.lax.scan(step, state, (jax.random.split(key, len(rows)), rows))


class BlackjaxRun:
    """Chains that can be run on, in two threads, on shuffled epochs like devinterp's."""

    CHUNK, THREADS = 250, ThreadPoolExecutor(2)

    def __init__(self, problem, method, step_size, seed, chains):
        self.problem, self.rmsprop, self.step_size = problem, method != "sgld", step_size
        self.rngs = np.random.default_rng(seed).spawn(chains)
        start = problem.weights, optax.tree.zeros_like(problem.weights) if self.rmsprop else None
        self.states, self.rows = [start] * chains, [np.zeros(0, np.int32)] * chains
        self.losses = []

    def mean_loss(self, steps):
        """Over the second half of the first `steps`."""
        while len(self.losses) < steps:
            losses = list(self.THREADS.map(self._advance, range(len(self.states))))
            self.losses += np.mean(losses, axis=0, dtype=float).tolist()
            if not math.isfinite(self.losses[-1]):
                self.losses += [math.nan] * steps
        return np.mean(self.losses[steps // 2 : steps])

    def _advance(self, chain):
        p, size, rng = self.problem, self.problem.batch_size, self.rngs[chain]
        n, wanted = len(p.data[0]), self.CHUNK * size
        epochs = math.ceil((wanted - len(self.rows[chain])) / (n - n % size))
        fresh = [rng.permutation(n)[: n - n % size].astype(np.int32) for _ in range(epochs)]
        rows, self.rows[chain] = np.split(np.concatenate([self.rows[chain], *fresh]), [wanted])
        question = (
            p.loss_fn,
            self.rmsprop,
            p.weights,
            p.data,
            p.nbeta,
            p.localization,
            self.step_size,
        )
        key = jax.random.key(rng.integers(2**31))
        self.states[chain], losses = blackjax_chain(
            *question, key, self.states[chain], rows.reshape(-1, size)
        )
        return np.asarray(losses)
