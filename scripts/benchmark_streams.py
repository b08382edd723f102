"""What do streaming and bfloat16 cost, for each gradient, against float32 data in memory?"""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jslt

ROWS, INPUTS, CLASSES = 30_000, 784, 10  # 90 MiB, which is streamed


def loss_fn(layers, batch):
    x, y = batch
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer)
    return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1], y)


def milliseconds(loss, layers, data, steps):
    """Of a whole second call, for each of its gradients."""
    settings = {
        "key": jax.random.key(0),
        "localization": 1e4,
        "precision": 0.003,  # a much finer one would turn to float64
        "max_steps": steps,
    }
    jslt.estimate_llc(loss, layers, data, **settings)
    began = time.perf_counter()
    found = jslt.estimate_llc(loss, layers, data, **settings)
    return 1000 * (time.perf_counter() - began) / (found.steps * found.settings.chains)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(ROWS, INPUTS)).astype(np.float32), rng.integers(CLASSES, size=ROWS)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "x.npy", x)
        print("| weights | a gradient in memory, ms | memory-mapped / that | bfloat16 / that |")
        for widths, steps in [((8,), 2500), ((128,), 1500), ((1024, 1024), 300)]:
            shapes = zip((INPUTS, *widths), (*widths, CLASSES), strict=True)
            layers = [rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]
            usual = milliseconds(loss_fn, layers, (x, y), steps)
            mapped = milliseconds(loss_fn, layers, (np.load(path, mmap_mode="r"), y), steps)
            half = milliseconds(jslt.in_bfloat16(loss_fn), layers, (x, y), steps)
            size = sum(layer.size for layer in layers)
            print(
                f"| {size:,} | {usual:.2f} | {mapped / usual:.2f} | {half / usual:.2f} |",
                flush=True,
            )
