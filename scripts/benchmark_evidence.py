"""Time a 20-point free-energy curve against its last point alone, and against dynesty.

Both reach a standard error of 0.1 nats at every n. jslt's cold time includes compilation and
tuning. dynesty gets a NumPy likelihood, the fastest of its proposals for the model, and just
enough live points, found by a run that is not timed. Needs dynesty.
"""

import argparse
import functools
import math
import time

import dynesty
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jslt

PRECISION, ROWS = 0.1, 1000
SIZES = np.geomspace(10, ROWS, 20).round().astype(int)


def logistic(xp, w, batch):
    x, y = batch
    margin = -y * (x @ w)
    return xp.maximum(margin, 0) + xp.log1p(xp.exp(-xp.abs(margin)))


def tanh_network(xp, w, batch):
    x, y = batch
    return ((y - w[:2] @ xp.tanh(w[2:, None] * x)) ** 2 + math.log(2 * math.pi)) / 2


def problems():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 8))
    y = np.sign(x @ rng.normal(size=8) + rng.logistic(size=ROWS))
    yield "logistic regression", logistic, 8, (x, y), "unif"
    yield (
        "tanh network",
        tanh_network,
        4,
        tuple(rng.normal(size=(2, ROWS))),
        "rwalk",
    )


def time_jslt(loss_fn, dimension, data, sizes, seed):
    prior, began = jslt.normal_prior(np.zeros(dimension)), time.perf_counter()
    curve = jslt.free_energy_curve(
        loss_fn, prior, data, key=jax.random.key(seed), sizes=sizes, precision=PRECISION
    )
    assert curve.reliable, curve
    return time.perf_counter() - began, curve.value


def time_dynesty(loss, dimension, data, proposal):
    def run(live):
        began = time.perf_counter()
        sampler = dynesty.NestedSampler(
            lambda w: -loss(np, w, data).sum(),
            special.ndtri,
            dimension,
            nlive=live,
            sample=proposal,
            bootstrap=0,
            rstate=np.random.default_rng(live),
        )
        sampler.run_nested(print_progress=False, dlogz=0.5)
        return time.perf_counter() - began, sampler.results

    seconds, results = run(max(math.ceil(run(100)[1].information[-1] / PRECISION**2), 50))
    return seconds, -results.logz[-1]


def time_curves(loss, dimension, data):
    """Cold and warm seconds of the last point and of the curve, and the curve's values."""
    seconds = []
    for sizes in (SIZES[-1:], SIZES):
        jax.clear_caches()
        loss_fn = functools.partial(loss, jnp)
        runs = [time_jslt(loss_fn, dimension, data, sizes, seed) for seed in range(6)]
        seconds.append([runs[0][0], np.mean([run[0] for run in runs[1:]])])
    return *np.array(seconds), runs[0][1]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    own = {name: time_curves(*problem) for name, *problem, _ in problems()}
    for name, (last, curve, _) in own.items():
        print(f"{name}, cold and warm: last point {last.round(2)} s, curve {curve.round(2)} s,")
        print(f"  ratio {(curve / last).round(2)}", flush=True)
    for name, loss, dimension, data, proposal in problems():
        runs = [time_dynesty(loss, dimension, [a[:n] for a in data], proposal) for n in SIZES]
        (seconds, values), (_, curve, found) = np.transpose(runs), own[name]
        print(f"{name}: dynesty {seconds.sum():.0f} s, {seconds.sum() / curve[0]:.1f} cold curves;")
        print(f"  root mean square gap {np.sqrt(np.mean((values - found) ** 2)):.2f}", flush=True)


if __name__ == "__main__":
    main()
