"""The time to an LLC within 3%: jslt against devinterp and a plain blackjax loop.

    python -m scripts.benchmark_peers PYTHON [PROBLEM ...]

PYTHON is that of an environment with devinterp and a CPU build of torch. docs/performance.md gives
the rules. The answers take some minutes, and are kept in build/.
"""

import argparse
import itertools
import json
import math
import time
from pathlib import Path

import jax
import numpy as np

import jslt
from scripts.peers.contenders import BlackjaxRun, Devinterp
from scripts.peers.problems import PROBLEMS

TOLERANCE, CAP, LONGEST_RUN = 0.03, 600.0, 30.0
CHAINS, KEYS, LADDER_STEPS = 4, 8, 2000
SCATTER = TOLERANCE / 1.26  # the rms error at which three keys all pass as often as not
# Over the top curvature. SGLD is unstable above 4, and RMSprop scales a step by 10 at most.
LADDERS = {"sgld": 3.0 ** -np.arange(5), "rmsprop_sgld": 3.0 ** -np.arange(-1, 4)}
PRECISIONS = (0.03, 0.02, 0.01)


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def known_answer(name, problem):
    path = Path("build") / f"answer-{name}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(problem.solve(problem)))
    return json.loads(path.read_text())


class Contest:
    def __init__(self, name, seed):
        self.seed = KEYS * seed  # the first of its keys
        self.problem = p = PROBLEMS[name]()
        self.answer, self.error, self.least_loss = known_answer(name, p)
        hessian = jslt.hessian(p.loss_fn, p.weights, p.data)
        top = jslt.top_eigenpairs(hessian, 1, key=jax.random.key(0)).values[0]
        curvature = p.nbeta * top + p.localization
        self.step_sizes = {method: (x / curvature).tolist() for method, x in LADDERS.items()}

    def miss(self, mean_loss):
        return self.problem.nbeta * (mean_loss - self.least_loss) / self.answer - 1

    def by_jslt(self, seed=0, **settings):
        p = self.problem
        question = {"key": jax.random.key(self.seed + seed), "localization": p.localization}
        return jslt.estimate_llc(p.loss_fn, p.weights, p.data, **question, **settings)

    def precision(self):
        """The coarsest at which jslt is reliable and within the tolerance on three keys."""

        def passes(found):
            return found.reliable and abs(found.value / self.answer - 1) <= TOLERANCE

        return next(
            x for x in PRECISIONS if all(passes(self.by_jslt(s, precision=x)) for s in range(3))
        )

    def by_blackjax(self, method, step_size, seed=0):
        return BlackjaxRun(self.problem, method, step_size, self.seed + seed, CHAINS)

    def passes(self, runs, steps):
        """By the rms error of all keys, and of three at twice the length."""
        for some, length in ((runs, steps), (runs[:3], 2 * steps)):
            squares = itertools.accumulate(self.miss(run.mean_loss(length)) ** 2 for run in some)
            if not all(total <= len(some) * SCATTER**2 for total in squares):
                return False
        return True

    def search(self, method, seconds, most=math.inf):
        """The step size and length of the shortest run that passes, or None and a lower bound."""
        runs = {
            size: [self.by_blackjax(method, size, seed) for seed in range(KEYS)]
            for size in self.step_sizes[method]
        }
        steps, end = 250, time.perf_counter() + seconds
        while runs and steps < most:
            for size, keys in list(runs.items()):
                if time.perf_counter() > end:
                    return None, steps
                if self.passes(keys, steps):
                    return size, steps
                now, before = (self.miss(keys[0].mean_loss(steps // k)) for k in (1, 2))
                if now < -3 * TOLERANCE:
                    break  # still on its way up, and shorter steps are further behind
                if steps >= 4 * LADDER_STEPS and not np.min([now, before]) < 1.5 * TOLERANCE:
                    del runs[size]  # diverged or too hot, which no length cures
            steps *= 2
        return None, steps if runs else math.inf

    def peer_seconds(self, run, method, size, steps):
        """`run(method, size, steps)` gives a mean loss and its seconds. Long runs are foreseen."""
        sizes = self.step_sizes[method]
        first, second = (run(method, sizes[-1], 500)[1] for _ in range(2))
        pace = second / 500
        spent = max(first - second, 0) + pace * len(sizes) * LADDER_STEPS
        if (foreseen := spent + pace * steps) > CAP:
            return CAP, "capped"
        if size is None or pace * steps > LONGEST_RUN:
            return foreseen, "foreseen" if size else "at least"
        loss, seconds = run(method, size, steps)
        return spent + seconds, f"its last run made, {self.miss(loss):+.1%}"


def compare(name, devinterp, search_seconds, seed):
    contest = Contest(name, seed)
    p, found = contest.problem, {"sgld": contest.search("sgld", search_seconds)}
    found["rmsprop_sgld"] = contest.search("rmsprop_sgld", search_seconds, found["sgld"][1])
    print(f"{name}: {contest.answer:.4g} ± {contest.error:.2g}; step sizes and steps: {found}")

    def by_devinterp(method, size, steps):
        found = devinterp.run(size, steps, CHAINS, method=method)
        return found["loss"], found["seconds"]

    def by_blackjax(method, size, steps):
        return timed(lambda: contest.by_blackjax(method, size).mean_loss(steps))

    settings = {"nbeta": p.nbeta, "localization": p.localization, "batch_size": p.batch_size}
    devinterp.open(p.loss, p.weights, p.data, 200, **settings)
    precision = contest.precision()
    jax.clear_caches()
    estimate, own = timed(lambda: contest.by_jslt(precision=precision))
    warm = timed(lambda: contest.by_jslt(precision=precision))[1]
    miss = estimate.value / contest.answer - 1
    print(f"  jslt at {precision}: {own:.1f} s, and {warm:.1f} s again ({miss:+.1%})")
    ratios, best = [], min(found, key=lambda method: found[method][1])
    for peer, run, method in (("devinterp", by_devinterp, best), ("blackjax", by_blackjax, "sgld")):
        seconds, note = contest.peer_seconds(run, method, *found[method])
        ratios.append(seconds / own)
        print(f"  {peer}'s {method} {seconds:.1f} s ({note}): {ratios[-1]:.1f} times", flush=True)
    return ratios


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("python")
    options.add_argument("problems", nargs="*", metavar="PROBLEM", help=", ".join(PROBLEMS))
    options.add_argument("--search", type=float, default=120, help="seconds for each method")
    options.add_argument("--seed", type=int, default=0, help="another gives other keys")
    args = options.parse_args()
    devinterp = Devinterp(args.python)
    ratios = [
        compare(name, devinterp, args.search, args.seed) for name in args.problems or PROBLEMS
    ]
    means = np.exp(np.log(ratios).mean(axis=0))
    print("Geometric means: devinterp {:.1f}, blackjax {:.1f}".format(*means))


if __name__ == "__main__":
    main()
