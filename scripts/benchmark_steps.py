"""The cost of sampling, in time and memory, against a bare jitted SGD step.

    python scripts/benchmark_steps.py [--seconds 8] [--only time|memory]

Time is measured warm, with SGD before and after each contender in the same process. Memory is
peak resident memory (Linux only), each case in a process of its own.
"""

import argparse
import ctypes
import gc
import math
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jslt

MODELS = [(256, 256, 128, 10), (784, 512, 256, 10), (784, 1024, 1024, 10)]
BATCH_SIZES = [32, 128, 512]
ROWS = 8192
LOCALIZATION = 1000.0


def loss_fn(params: Any, batch: Any) -> jax.Array:
    x, labels = batch
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    logits = x @ params[-1][0] + params[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@partial(jax.jit, static_argnames=("batch_size", "steps"))
def sgd(params: Any, data: Any, batch_size: int, steps: int) -> Any:
    """The floor: one compiled loop, with the batches' rows drawn ahead of it."""

    def step(params: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        batch = jax.tree.map(lambda leaf: leaf[rows], data)
        loss, gradient = jax.value_and_grad(lambda p: loss_fn(p, batch).mean())(params)
        return jax.tree.map(lambda w, g: w - 0.05 * g, params, gradient), loss

    rows = jax.random.randint(jax.random.key(0), (steps, batch_size), 0, ROWS)
    with jax.default_matmul_precision("float32"):  # as the samplers have, on any device
        return jax.lax.scan(step, params, rows)


@partial(jax.jit, static_argnames=("batch_size", "steps"))
def sgld(params: Any, data: Any, batch_size: int, steps: int) -> Any:
    posterior = jslt.local_posterior(loss_fn, params, data, localization=LOCALIZATION)
    sampler = jslt.SGLD(1e-6, batch_size)
    return jslt.run_chains(jax.random.key(0), sampler, posterior, params, draws=steps, chains=1)


def trained(widths: tuple[int, ...]) -> tuple[Any, Any]:
    """An MLP fitted to a linear teacher's labels."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, widths[0]), np.float32)
    data = jax.device_put((x, (x @ rng.normal(size=(widths[0], widths[-1]))).argmax(1)))
    params = [
        (jnp.float32(rng.normal(size=(a, b)) / a**0.5), jnp.zeros(b)) for a, b in pairwise(widths)
    ]
    return sgd(params, data, 128, 600)[0], data


def default_run(
    params: Any, data: Any, batch_size: int, steps: int, chains: int | None = None
) -> jslt.Estimate:
    return jslt.estimate_llc(
        loss_fn,
        params,
        data,
        key=jax.random.key(0),
        batch_size=batch_size,
        max_steps=steps,
        chains=chains,
        progress=False,
    )


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def time_row(params: Any, data: Any, batch_size: int, budget: float) -> str:
    pilot = partial(sgd, params, data, batch_size, 20)
    steps = math.ceil(0.25 / (min(seconds(pilot) for _ in range(3)) / 20))
    floor, contender = (partial(f, params, data, batch_size, steps) for f in (sgd, sgld))
    pairs = [(seconds(floor), seconds(contender)) for _ in range(10)][1:]
    step = statistics.median(a for a, _ in pairs) / steps
    sgld_ratio = statistics.median(b / a for a, b in pairs)

    default_run(params, data, batch_size, 200)
    before = [seconds(floor) for _ in range(3)]
    start = time.perf_counter()
    estimate = default_run(params, data, batch_size, math.ceil(budget / step / 2))
    each = (time.perf_counter() - start) / (estimate.gradient_evaluations / batch_size)
    default_ratio = each / (statistics.median(before + [seconds(floor) for _ in range(3)]) / steps)
    return f"{batch_size} | {1e3 * step:.2f} | {sgld_ratio:.2f} | {default_ratio:.2f}"


def print_times(budget: float) -> None:
    print("| weights | batch | SGD step, ms | SGLD step / SGD | default run, a gradient / SGD |")
    for widths in MODELS:
        params, data = trained(widths)
        size = sum(w.size for w in jax.tree.leaves(params))
        for batch_size in BATCH_SIZES:
            print(f"| {size:,} | {time_row(params, data, batch_size, budget)} |", flush=True)


def peak_bytes(call: Callable[[], Any]) -> int:
    """How far resident memory rises during a call whose compilation is already done."""

    def read(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        )

    seconds(call)
    gc.collect()
    time.sleep(1)  # XLA frees its buffers late
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = read("VmRSS")
    seconds(call)
    return read("VmHWM") - before


def copies_per_chain(widths: tuple[int, ...], batch_size: int, chains: int) -> float:
    params, data = trained(widths)
    gradient = jax.jit(jax.grad(lambda p, batch: loss_fn(p, batch).mean()))
    one_gradient = peak_bytes(
        partial(gradient, params, jax.tree.map(lambda a: a[:batch_size], data))
    )
    whole_run = peak_bytes(
        partial(default_run, params, data, batch_size, 20 * ROWS // batch_size // chains, chains)
    )
    return (whole_run - one_gradient) / chains / sum(w.nbytes for w in jax.tree.leaves(params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8.0, help="length of each default run")
    parser.add_argument("--only", choices=["time", "memory"])
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    if args.only != "memory":
        print_times(args.seconds)
    if args.only != "time":
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed arrays leave the process
        print("| layers | batch | chains | copies of the weights a chain, beyond one gradient |")
        for case in [
            (MODELS[0], 32, 2),
            (MODELS[0], 512, 2),
            (MODELS[2], 512, 2),
            (MODELS[2], 32, 2),
            (MODELS[2], 512, 1),
        ]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                copies = pool.apply(copies_per_chain, case)
            print(
                f"| {'-'.join(map(str, case[0]))} | {case[1]} | {case[2]} | {copies:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
