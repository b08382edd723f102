"""`jit` for code that holds a user's loss, with a bound on what stays compiled.

JAX keeps every program for the life of the process. A loop that passes a different loss on each
call would exhaust the memory maps that Linux allows after about 150 calls, and crash.
"""

import functools
import os
import re
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np

from jslt.core.tracing import is_tracing
from jslt.core.trees import PyTree
from jslt.runtime import contexts
from jslt.runtime.devices import on_cpu

MOST_PROBLEMS = 16
LEVEL = "xla_backend_optimization_level"

_programs: list[Any] = []
_problems: list[Any] = []
_compilers = futures.ThreadPoolExecutor(2)


class _Jitted:
    """On a CPU, LLVM's third level can take six times as long to compile, and runs no faster.

    JAX 0.11 refuses compiler options inside a trace.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], level: int) -> None:
        self.plain = jax.jit(function, **options)
        self.quick = jax.jit(function, **options, compiler_options={LEVEL: level})
        self.eval_shape, self.level = self.plain.eval_shape, level
        self.compiling: list[futures.Future[None]] = []

    def chosen(self) -> Any:
        most = re.findall(rf"{LEVEL}=(\d)", os.environ.get("XLA_FLAGS", "")) or [3]
        quick = on_cpu() and self.level < int(most[-1]) and not is_tracing()
        return self.quick if quick else self.plain

    def prepare(self, *arguments: Any, **named: Any) -> PyTree:
        """Trace a call now, and compile it in another thread. Returns the shapes of its outputs."""
        traced = self.chosen().trace(*arguments, **named)
        lowered, settings = traced.lower(), contexts.jax_settings()

        def compile_it() -> None:
            with contexts.under(settings):
                lowered.compile()

        self.compiling = [
            *(x for x in self.compiling if not x.done()),
            _compilers.submit(compile_it),
        ]
        return traced.out_info  # that of `lowered` has lost the weak types

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if waiting := self.compiling:  # the call itself raises any error
            futures.wait(waiting)
            self.compiling = []
        return self.chosen()(*arguments, **named)


def program(brief: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """On a CPU, a `brief` one compiles in half the time, and runs a third as fast."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def precise(*arguments: Any, **named: Any) -> Any:
            with jax.default_matmul_precision("float32"):
                return function(*arguments, **named)

        _programs.append(_Jitted(precise, options, 0 if brief else 2))
        return _programs[-1]

    return decorate


def make_room(arguments: PyTree, static: Any) -> None:
    """Forget all compiled programs if this problem is new and would be one too many."""
    leaves, structure = jax.tree.flatten(arguments)
    problem = structure, [np.shape(leaf) for leaf in leaves], static
    if problem in _problems:
        return
    if len(_problems) == MOST_PROBLEMS:
        _problems.clear()
        for compiled in _programs:
            compiled.plain.clear_cache()
            compiled.quick.clear_cache()
    _problems.append(problem)
