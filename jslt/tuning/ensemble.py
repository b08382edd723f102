"""Run the chains a window at a time, on every core or accelerator lane."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jslt.chains.run import for_each_chain
from jslt.data.trees import PyTree
from jslt.tuning import programs

Groups = list[PyTree]  # for each group, a tree whose leaves have a leading axis over its chains
ChainProgram = Any  # a jitted function


class Ensemble:
    """Chains in equal groups. A group is one `vmap`, and groups run in threads.

    XLA runs small CPU programs on one core, so threads are what fills the others. The grouping
    and every chain's keys are the same for any number of cores.
    """

    def __init__(self, key: jax.Array, chains: int, group_size: int, threaded: bool) -> None:
        self.key, self.chains = key, chains
        self.ids = list(np.arange(chains, dtype=np.uint32).reshape(-1, group_size))
        self.ticks = itertools.count()
        self.pool = ThreadPoolExecutor(os.cpu_count()) if threaded else None
        self.thread_safe: dict[Any, bool] = {}

    def map(
        self,
        program: ChainProgram,
        shared: tuple[Any, ...],
        *groups: Groups,
        in_turn: bool = False,
        **static: Any,
    ) -> Groups:
        """Run a `chain_program` on every chain, each time with new keys.

        With `in_turn`, groups run one after another and so share their scratch memory.
        """
        tick, x64 = np.uint32(next(self.ticks)), jax.enable_x64.value

        def arguments(ids: np.ndarray, *own: PyTree) -> tuple[Any, ...]:
            return self.key, tick, ids, shared, own[:1], own[1:], tuple(static.items())

        def run(job: tuple[Any, ...]) -> PyTree:
            with jax.enable_x64(x64):  # the caller's setting may be local to its thread
                return jax.block_until_ready(program(*job))

        jobs = [arguments(*job) for job in zip(self.ids, *groups, strict=True)]
        if self.pool is None or in_turn:
            return [run(job) for job in jobs]
        done = []
        if (kind := (program, jax.tree.structure(shared))) not in self.thread_safe:
            # A batched LAPACK call waits for XLA's other threads, so several at once deadlock.
            self.thread_safe[kind] = "@lapack" not in program.lower(*jobs[0]).as_text()
            done.append(run(jobs.pop(0)))  # this thread compiles the program for all
        return [*done, *(self.pool.map if self.thread_safe[kind] else map)(run, jobs)]

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)


def chain_program(donate: bool = False) -> Callable[[Callable[..., PyTree]], ChainProgram]:
    """Compile `function(key, *shared, *own, **static)`, written for one chain, for a group.

    With `donate`, the first of a chain's own arguments is used up.
    """

    def decorate(function: Callable[..., PyTree]) -> ChainProgram:
        def for_group(
            key: jax.Array,
            tick: jax.Array,
            ids: jax.Array,
            shared: Any,
            first: Any,
            rest: Any,
            static: Any,
        ) -> PyTree:
            def one_chain(chain: jax.Array, *own: PyTree) -> PyTree:
                chain_key = jax.random.fold_in(jax.random.fold_in(key, tick), chain)
                return function(chain_key, *shared, *own, **dict(static))

            return for_each_chain(one_chain, ids, *first, *rest)

        for_group.__name__ = function.__name__
        donated = ("first",) if donate else ()
        return programs.program(static_argnames="static", donate_argnames=donated)(for_group)

    return decorate


def gather(groups: Groups) -> PyTree:
    """The groups' results on the host, joined along the chain axis."""
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(p) for p in parts]), *groups)


def unzip(groups: Groups) -> tuple[Groups, ...]:
    return tuple(list(part) for part in zip(*groups, strict=True))
