"""Run the chains a window at a time, on every core or device."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jslt.core.trees import PyTree
from jslt.runtime import contexts, programs
from jslt.runtime.devices import cores, free_devices, on_cpu
from jslt.samplers.chains import for_each_chain

Groups = list[PyTree]  # for each group, a tree whose leaves have a leading axis over its chains
ChainProgram = Any  # a jitted function

BY_CHAIN = PartitionSpec("chains")


class Mapper:
    """Chains in equal groups, each of them one `vmap`. A chain's keys depend on its number alone.

    With several devices, one program runs all groups, and each device has its share. On a lone
    CPU the groups run in threads, since XLA keeps a small program on one core. A model that is
    `meshed` has taken the devices itself, so its groups run in turn.
    """

    def __init__(
        self, key: jax.Array, chains: int, group_size: int, threaded: bool, meshed: bool
    ) -> None:
        self.key, self.chains, self.group_size, self.tick = key, chains, group_size, 0
        self.meshed = meshed
        devices = [] if meshed else free_devices()
        used = max(count for count in range(1, max(len(devices), 1) + 1) if chains % count == 0)
        self.mesh = Mesh(np.array(devices[:used]), "chains") if used > 1 else None
        numbers = np.arange(chains, dtype=np.uint32)
        self.ids = [numbers] if self.mesh else list(numbers.reshape(-1, group_size))
        alone = self.mesh is None and not meshed
        self.pool = ThreadPoolExecutor(cores()) if threaded and alone else None
        self.thread_safe: dict[Any, bool] = {}
        self.copies: dict[Any, dict[int, tuple[Any, jax.Array]]] = {}

    @classmethod
    def of_replicates(cls, key: jax.Array, copies: int, meshed: bool) -> "Mapper":
        """For populations of particles, each of which is enough work for a core."""
        return cls(key, copies, 1 if on_cpu() else copies, on_cpu(), meshed)

    @property
    def fuses(self) -> bool:
        """Whether one program can take all chains through many windows."""
        return len(self.ids) == 1 and not (self.meshed or on_cpu())

    def split(self, everyone: PyTree, upload: bool = True) -> Groups:
        """The inverse of `gather`."""
        groups = [jax.tree.map(operator.itemgetter(ids), everyone) for ids in self.ids]
        place = self.mesh and NamedSharding(self.mesh, BY_CHAIN)
        return jax.device_put(groups, place) if upload else groups

    def map(
        self,
        program: ChainProgram,
        shared: tuple[Any, ...],
        *groups: Groups,
        tick: int | None = None,
        **static: Any,
    ) -> Groups:
        """Run a `chain_program` on every chain, with new keys for each `tick` or each call."""
        number, self.tick = np.uint32(self.tick if tick is None else tick), self.tick + 1
        settings = contexts.jax_settings()
        jobs_on = partial(self._jobs, program, shared, number, static)

        def run(job: tuple[Any, ...]) -> PyTree:
            with contexts.under(settings):
                return jax.block_until_ready(program(*job))

        jobs = jobs_on(self.mesh, *groups)
        if self.mesh is None and self.pool is None:
            return [run(job) for job in jobs]
        kind = program, jax.tree.structure(shared)
        if new := kind not in self.thread_safe:
            # A batched LAPACK call waits for XLA's other threads, so several at once deadlock.
            self.thread_safe[kind] = "@lapack" not in program.chosen().lower(*jobs[0]).as_text()
        if self.mesh is not None and not self.thread_safe[kind]:  # a CPU's devices are threads too
            return self.split(run(*jobs_on(None, *([gather(own)] for own in groups))))
        done = [run(jobs.pop(0))] if new else []  # this thread compiles the program for all
        return [*done, *(self.pool.map if self.pool and self.thread_safe[kind] else map)(run, jobs)]

    @property
    def can_prepare(self) -> bool:
        return self.mesh is None and not (self.meshed or self.fuses)

    def prepare(
        self, program: ChainProgram, shared: tuple[Any, ...], *group: PyTree, **static: Any
    ) -> PyTree:
        """Start to compile a `map`, from the shapes of one group. Returns those of its results."""
        groups = ([own] * len(self.ids) for own in group)
        return program.prepare(*self._jobs(program, shared, np.uint32(0), static, None, *groups)[0])

    def _jobs(
        self,
        program: ChainProgram,
        shared: tuple[Any, ...],
        tick: np.uint32,
        static: dict[str, Any],
        mesh: Mesh | None,
        *groups: Groups,
    ) -> list[tuple[Any, ...]]:
        key, common = self.copied(mesh, program, (self.key, shared))
        fixed = (mesh, self.group_size == 1), tuple(static.items())
        chains = zip(self.ids, *groups, strict=True)
        return [(key, tick, ids, common, own[:1], own[1:], *fixed) for ids, *own in chains]

    def copied(self, mesh: Mesh | None, program: ChainProgram, tree: PyTree) -> PyTree:
        """On every device. Copies are kept while a program uses them, so data crosses only once."""
        if mesh is None:
            return tree
        everywhere = NamedSharding(mesh, PartitionSpec())
        known = {name: pair for held in self.copies.values() for name, pair in held.items()}
        held = self.copies[program] = {}

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array):
                return leaf
            if id(leaf) not in known:
                known[id(leaf)] = leaf, jax.device_put(leaf, everywhere)
            held[id(leaf)] = known[id(leaf)]
            return held[id(leaf)][1]

        return jax.tree.map(copy, tree)

    def close(self) -> None:
        self.copies.clear()
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)


def chain_program(
    donate: bool = False, brief: bool = False
) -> Callable[[Callable[..., PyTree]], ChainProgram]:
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
            layout: tuple[Mesh | None, bool],
            static: Any,
        ) -> PyTree:
            mesh, one_by_one = layout

            def one_chain(key: jax.Array, shared: Any, chain: jax.Array, *own: PyTree) -> PyTree:
                return function(jax.random.fold_in(key, chain), *shared, *own, **dict(static))

            def on_device(key: jax.Array, shared: Any, own: Any) -> PyTree:
                if one_by_one and len(own[0]) > 1:
                    return jax.lax.map(lambda one: one_chain(key, shared, *one), own)
                return for_each_chain(partial(one_chain, key, shared), *own)

            specs: Any = {"in_specs": (jax.P(), jax.P(), BY_CHAIN), "out_specs": BY_CHAIN}
            run = (
                jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs) if mesh else on_device
            )
            return run(jax.random.fold_in(key, tick), shared, (ids, *first, *rest))

        for_group.__name__ = function.__name__
        donated = ("first",) if donate else ()
        options = {"static_argnames": ("layout", "static"), "donate_argnames": donated}
        return programs.program(brief, **options)(for_group)

    return decorate


def gather(groups: Groups) -> PyTree:
    """The groups' results on the host, joined along the chain axis."""
    groups = groups if on_cpu() else jax.device_get(groups)  # all at once
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(p) for p in parts]), *groups)


def unzip(groups: Groups) -> tuple[Groups, ...]:
    return tuple(list(part) for part in zip(*groups, strict=True))
