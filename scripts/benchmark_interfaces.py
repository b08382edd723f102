"""Time each estimator through each interface, and at ten times the rows and the weights.

    python -m scripts.benchmark_interfaces

A floor for a small problem is a process that imports JAX and compiles one stock blackjax chain.
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

FLOOR = """
import blackjax, jax, jax.numpy as jnp
x = jax.random.normal(jax.random.key(0), (1000, 5))
hmc = blackjax.hmc(lambda w: -((x @ w) ** 2).sum() / 2, 0.01, jnp.ones(5), 8)
keys = jax.random.split(jax.random.key(1), 1000)
jax.block_until_ready(jax.lax.scan(lambda s, k: hmc.step(k, s), hmc.init(jnp.zeros(5)), keys))
"""
SMALL = """
import jax, jslt, numpy as np
x = np.random.default_rng(0).normal(size=(1000, 5))
jslt.estimate_llc(lambda w, x: (x @ w) ** 2 / 2, np.zeros(5), x, key=jax.random.key(0))
"""
COMMANDS = ["llc", "wbic", "free-energy", "dimension"]
SIZES = [(1500, 12), (15_000, 12), (1500, 120)]


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_a_process(*arguments):
    """Twice, with a compilation cache that starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": folder}, "check": True}
        run = partial(subprocess.run, [sys.executable, *arguments], capture_output=True, **options)
        return f"{seconds(run):.2f} | {seconds(run):.2f}"


def from_python(name, n, d):
    """Logistic regression: the first call, the second, and the peak memory."""
    import jax
    import numpy as np
    import optax

    import jslt

    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, truth = rng.normal(size=(n, d)), rng.normal(size=d) / d**0.5
    data, prior = (x, rng.logistic(size=n) < x @ truth), jslt.normal_prior(np.zeros(d))

    def loss_fn(w, batch):
        return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1])

    local, probes = (loss_fn, truth, data), jax.tree.map(lambda leaf: leaf[:8], data)

    def of_torch():
        import torch

        module = torch.nn.Linear(d, 1, bias=False)
        module.weight.data = torch.tensor(truth[None]).float()
        predict, params = jslt.from_torch(module, torch.zeros(2, d))
        return jslt.estimate_llc(jslt.nll(predict, "bernoulli"), params, data, key=key)

    def of_numpyro():
        import numpyro
        import numpyro.distributions as dist

        def model(x, y):
            w = numpyro.sample("w", dist.Normal().expand([d]))
            numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

        return jslt.estimate_wbic(*jslt.from_numpyro(model, *data), key=key)

    pure = jax.jit(partial(jslt.fixed_cost_llc, loss_fn, key=key, localization=1.0))
    call = {
        "fixed_cost_llc": lambda: jax.block_until_ready(pure(truth, data)),
        "from_torch": of_torch,
        "from_numpyro": of_numpyro,
        "estimate_llc": partial(jslt.estimate_llc, *local, key=key),
        "Monitor": partial(jslt.Monitor(loss_fn, data, key=key), truth),
        "sweep": partial(jslt.sweep, jslt.estimate_llc, local, {"seed": [0]}, key=key),
        "influence": partial(jslt.influence, *local, key=key, probes=probes, examples=probes),
        "estimate_wbic": partial(jslt.estimate_wbic, loss_fn, prior, data, key=key),
        "free_energy_curve": partial(jslt.free_energy_curve, loss_fn, prior, data, key=key),
        "effective_dimension": partial(jslt.effective_dimension, *local, key=key, z=0.01),
    }[name]
    first, second = seconds(call), seconds(call)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{first:.1f}, {second:.2g} s; {peak:.1f} GB"


def main():
    print("process | first, s | second, s")
    print("the floor |", in_a_process("-c", FLOOR))
    print("a script that calls estimate_llc |", in_a_process("-c", SMALL))
    print("jslt --help |", in_a_process("-m", "jslt", "--help"))
    for command in COMMANDS:
        print(f"jslt {command} regression |", in_a_process("-m", "jslt", command, "regression"))

    print("call |", " | ".join(f"n = {n:,}, d = {d}" for n, d in SIZES), flush=True)
    local = ["estimate_llc", "fixed_cost_llc", "Monitor", "sweep", "from_torch", "influence"]
    others = ["effective_dimension", "estimate_wbic", "from_numpyro", "free_energy_curve"]
    for name in sys.argv[1:] or [*local, *others]:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            cells = pool.map(from_python, [name] * len(SIZES), *zip(*SIZES, strict=True))
            print(name, "|", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
