"""Starve and mis-tune `estimate_llc`, and count the results that are reliable yet wrong.

    python -m scripts.stress [--keys 2]

Each problem runs with `max_steps` of 100, 300 and 1,000, and with SGLD at every half decade of
step size from unstable to 1,000 times below the largest stable one. Even keys ask for a
precision of 1%, odd keys for 5%. Wrong means off by more than 5% and 3 standard errors.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

import jslt
from tests import known

Problem = tuple[Callable[..., jslt.Estimate], float]  # estimate_llc with its question, the answer
SGLD_STEPS = 20_000


def problems() -> dict[str, Problem]:
    def regression(n: int, scales: np.ndarray, offset: float = 0.0) -> Problem:
        p = known.regression(n, len(scales), scales)
        arguments = known.squared_error, p.fit + offset, p.data
        return partial(jslt.estimate_llc, *arguments, localization=1.0), p.llc()

    def potential(k: Callable[..., float], dimension: int) -> Problem:
        call = partial(jslt.estimate_llc, k, np.zeros(dimension), nbeta=1e4, localization=1.0)
        return call, known.by_quadrature(k, dimension, 1e4, 1.0)

    network = known.linear_network_loss, *known.deepest_linear_network([16, 24, 16], 3, 50_000)
    return {
        "w⁶": potential(lambda w: w[0] ** 6, 1),
        "x²y⁴": potential(lambda w: w[0] ** 2 * w[1] ** 4, 2),
        "regression": regression(2000, np.ones(8)),
        "regression, off its minimum": regression(2000, np.ones(8), 0.5),
        "regression, condition 10⁴": regression(10_000, np.geomspace(0.03, 3, 100)),
        "regression, two scales": regression(2000, np.repeat([0.3, 100.0], 10)),
        "deepest linear network": (partial(jslt.estimate_llc, *network, localization=1.0), 125.0),
    }


def stressed(call: Callable[..., jslt.Estimate]) -> Iterator[jslt.Estimate]:
    for max_steps in (100, 300, 1000):
        yield call(max_steps=max_steps)
    ladder = (call(sampler=jslt.SGLD(10 ** (-i / 2)), max_steps=SGLD_STEPS) for i in range(60))
    for unstable, stable in itertools.pairwise(ladder):
        if np.isfinite(stable.value):
            yield from (unstable, stable)
            yield from itertools.islice(ladder, 6)
            return


def report(named: dict[str, Problem], keys: int) -> None:
    print("| problem | runs | reliable | reliable and wrong |\n| --- | --- | --- | --- |")
    total: Counter[str] = Counter()
    for name, (call, answer) in named.items():
        count: Counter[str] = Counter()
        for seed in range(keys):
            for e in stressed(
                partial(call, key=jax.random.key(seed), precision=(0.01, 0.05)[seed % 2])
            ):
                wrong = e.reliable and abs(e.value - answer) > max(0.05 * answer, 3 * e.stderr)
                count.update(runs=1, reliable=e.reliable, wrong=wrong)
                if wrong:
                    print(f"WRONG: {answer:.4g} is {e}\n{e.settings}\n{e.diagnostics}")
        print(
            f"| {name} | {count['runs']} | {count['reliable']:d} | {count['wrong']:d} |", flush=True
        )
        total += count
    print(f"| all | {total['runs']} | {total['reliable']} | {total['wrong']} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=2)
    report(problems(), parser.parse_args().keys)
