"""The time to an LLC within 3%: jslt against devinterp and a plain blackjax loop.

    python -m scripts.benchmark_peers PYTHON [PROBLEM ...]

PYTHON is that of an environment with devinterp and a CPU build of torch. docs/performance.md gives
the rules. The answers take some minutes, and are kept in build/.
"""

import argparse
import json
import math
import time
from pathlib import Path

import jax
import numpy as np

import jslt
from scripts.peers.contenders import BlackjaxRun, Devinterp
from scripts.peers.problems import PROBLEMS

TOLERANCE, CAP, LONGEST_RUN = 0.03, 600.0, 120.0
CHAINS, BATCH_SIZE, LADDER_STEPS = 4, 256, 2000
LADDER = 3.0 ** -np.arange(5)  # over the top curvature; SGLD is unstable above 4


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
    def __init__(self, name):
        self.problem = p = PROBLEMS[name]()
        self.answer, self.error, self.least_loss = known_answer(name, p)
        hessian = jslt.hessian(p.loss_fn, p.weights, p.data)
        top = jslt.top_eigenpairs(hessian, 1, key=jax.random.key(0)).values[0]
        self.step_sizes = (LADDER / (p.nbeta * top + p.localization)).tolist()

    def miss(self, mean_loss):
        return self.problem.nbeta * (mean_loss - self.least_loss) / self.answer - 1

    def by_jslt(self, seed=0, **settings):
        p = self.problem
        question = {"key": jax.random.key(seed), "localization": p.localization}
        return jslt.estimate_llc(p.loss_fn, p.weights, p.data, **question, **settings)

    def by_blackjax(self, step_size, seed=0):
        return BlackjaxRun(self.problem, step_size, seed, CHAINS, BATCH_SIZE)

    def search(self, seconds):
        """The shortest run that passes, at any step size; or else the least it could be."""
        runs = {size: [self.by_blackjax(size, s) for s in range(3)] for size in self.step_sizes}
        steps, end = 500, time.perf_counter() + seconds
        while runs:
            for size, keys in list(runs.items()):
                if time.perf_counter() > end:
                    return None, steps
                misses = (self.miss(r.mean_loss(k * steps)) for k in (1, 2) for r in keys)
                if all(abs(miss) <= TOLERANCE for miss in misses):
                    return size, steps
                now, before = (self.miss(keys[0].mean_loss(steps // k)) for k in (1, 2))
                if now < -3 * TOLERANCE:
                    break  # still on its way up, and shorter steps are further behind
                if steps >= 4 * LADDER_STEPS and not np.min([now, before]) < 1.5 * TOLERANCE:
                    del runs[size]  # diverged or too hot, which no length cures
            steps *= 2
        return None, math.inf

    def peer_seconds(self, run, size, steps):
        """`run(size, steps)` gives a mean loss and its seconds. Long runs are only foreseen."""
        ladder = [run(size, LADDER_STEPS) for size in self.step_sizes]
        spent = sum(seconds for _, seconds in ladder)
        foreseen = spent + ladder[-1][1] * steps / LADDER_STEPS
        if size is None or foreseen > LONGEST_RUN:
            return min(
                foreseen, CAP
            ), "capped" if foreseen > CAP else "foreseen" if size else "at least"
        loss, seconds = run(size, steps)
        return min(spent + seconds, CAP), f"{self.miss(loss):+.1%}"


def compare(name, devinterp, search_seconds):
    contest = Contest(name)
    p = contest.problem
    size, steps = contest.search(search_seconds)
    print(f"{name}: {contest.answer:.4g} ± {contest.error:.2g}; SGLD at {size}: {steps:,} steps")

    def by_devinterp(size, steps):
        found = devinterp.run(size, steps, CHAINS)
        return found["loss"], found["seconds"]

    def by_blackjax(size, steps):
        return timed(lambda: contest.by_blackjax(size).mean_loss(steps))

    settings = {"nbeta": p.nbeta, "localization": p.localization, "batch_size": BATCH_SIZE}
    devinterp.open(p.loss, p.weights, p.data, 200, **settings)
    jax.clear_caches()
    estimate, own = timed(contest.by_jslt)
    miss = estimate.value / contest.answer - 1
    print(f"  jslt {own:.1f} s ({miss:+.1%}, {'reliable' if estimate.reliable else 'FLAGGED'})")
    ratios = []
    for peer, run in {"devinterp": by_devinterp, "blackjax": by_blackjax}.items():
        seconds, note = contest.peer_seconds(run, size, steps)
        ratios.append(seconds / own)
        print(f"  {peer} {seconds:.1f} s ({note}): {ratios[-1]:.1f} times", flush=True)

    if name == "linear-deepest":
        for coarse in (contest.by_jslt(seed, precision=TOLERANCE) for seed in range(3)):
            share = coarse.gradient_evaluations / (CHAINS * steps * BATCH_SIZE)
            miss = coarse.value / contest.answer - 1
            print(f"  at precision 0.03 ({miss:+.1%}): {share:.2f} of SGLD's gradients")
    return ratios


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("python")
    options.add_argument("problems", nargs="*", metavar="PROBLEM", help=", ".join(PROBLEMS))
    options.add_argument("--search", type=float, default=300, help="seconds for each problem")
    args = options.parse_args()
    devinterp = Devinterp(args.python)
    ratios = [compare(name, devinterp, args.search) for name in args.problems or PROBLEMS]
    means = np.exp(np.log(ratios).mean(axis=0))
    print("Geometric means: devinterp {:.1f}, blackjax {:.1f}".format(*means))


if __name__ == "__main__":
    main()
