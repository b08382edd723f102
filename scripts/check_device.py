"""Check known answers and time the samplers, on whatever devices JAX finds.

The exit status is 1 if an answer is flagged, or off by more than four standard errors.
"""

import math
import sys
import time

import jax
import numpy as np
from scipy import stats

import jslt
from scripts import benchmark_steps

KEY = jax.random.key(0)


def squared_error(w, batch):
    return (batch[0] @ w - batch[1]) ** 2 / 2 + math.log(2 * math.pi) / 2


def regression(n, d, size=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d))
    y = x @ rng.normal(0, size, d) + rng.normal(size=n)
    return np.linalg.lstsq(x, y)[0], (x, y)


def shares(x, z):
    values = np.linalg.eigvalsh(x.T @ x / len(x))
    return (values / (values + z)).sum()


def llc(n, d, size=1.0):
    fit, (x, y) = regression(n, d, size)
    estimate = jslt.estimate_llc(squared_error, fit, (x, y), key=KEY, localization=1)
    return estimate, shares(x, math.log(n) / n) / 2


def free_energy():
    _, (x, y) = regression(500, 10)
    prior = jslt.normal_prior(np.zeros(10))
    curve = jslt.free_energy_curve(squared_error, prior, (x, y), key=KEY, sizes=[500])
    return curve, -stats.multivariate_normal.logpdf(y, cov=np.eye(500) + x @ x.T)


def dimension():
    fit, (x, y) = regression(4000, 1000)
    return jslt.effective_dimension(squared_error, fit, (x, y), key=KEY, z=1), shares(x, 1)


CHECKS = {
    "LLC by HMC, d = 10": lambda: llc(1000, 10),
    "LLC, preconditioned, d = 200": lambda: llc(20_000, 200),
    "LLC, d = 1,000": lambda: llc(20_000, 1000),
    # Products rounded to TF32 or bfloat16 would move these weights further than the chains do.
    "LLC with weights of size 100": lambda: llc(20_000, 200, 100.0),
    "free energy, d = 10": free_energy,
    "N_eff, d = 1,000": dimension,
}


def main():
    devices, right = jax.local_devices(), []
    print(f"{len(devices)} × {devices[0].device_kind}, JAX {jax.__version__}")
    for name, check in CHECKS.items():
        start = time.perf_counter()
        found, answer = check()
        value, stderr = np.ravel([found.value, found.stderr])
        right.append(found.reliable and abs(value - answer) <= 4 * stderr + 1e-5 * answer)
        print(
            f"{name:32}{value:10.3f} ± {stderr:<7.2g} for {answer:9.3f}  "
            f"{time.perf_counter() - start:5.1f} s  {'right' if right[-1] else 'NOT RIGHT'}",
            flush=True,
        )
    benchmark_steps.print_times(budget=2.0)
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
