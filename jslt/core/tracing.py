"""Know a user's function by its traced program and the values that it closes over.

`jit` knows a function by its address. It would answer from old code after a setting that the
function reads has changed, and would compile a new function again although its code is the same.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, get_opaque_trace_state, jaxpr_as_fun
from jax.tree_util import Partial

from jslt.core import jaxprs, precision, trees
from jslt.core.trees import PyTree

_MEASURING = contextvars.ContextVar("measuring", default=False)


def at_full_precision(function: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """Accelerators round float32 matrix products to 8 or 11 bits, and nβ would magnify that."""

    def exact(jaxpr: Jaxpr) -> Jaxpr:
        return jaxprs.with_stored_products(jaxprs.with_full_precision(jaxpr))

    return rewritten(exact, function, *arguments)


def rewritten(
    rewrite: Callable[[Jaxpr], Jaxpr], function: Callable[..., Any], *arguments: PyTree
) -> PyTree:
    jaxpr, structure = trace(lambda: function(*arguments))
    return structure.unflatten(jaxpr_as_fun(rewrite(jaxpr))())


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or a loop, where values may be unknown."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return now != get_opaque_trace_state()


def is_measuring() -> bool:
    """Whether the caller is a function that jslt is tracing."""
    return _MEASURING.get()


def refuse_tracing(pure: str) -> None:
    """For an estimator that reads values on the host. `pure` names one that does not."""
    if is_tracing():
        raise TypeError(f"This call cannot run inside jit, vmap or scan. There, use {pure}.")


def trace(function: Callable[..., Any], *arguments: PyTree) -> tuple[Jaxpr, Any]:
    """The program as it is now, with no cache in between, and the structure of its outputs."""
    token = _MEASURING.set(True)
    try:
        with jax.default_matmul_precision("float32"):
            traced = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
            jaxpr, shapes = traced(*arguments)
    finally:
        _MEASURING.reset(token)
    return jaxpr, jax.tree.structure(shapes)


def by_program(function: Callable[..., Any], *example: PyTree) -> Partial:
    """`function` as an argument of `jit`, equal to any that computes the same on the example."""
    bound, structure = jax.tree.flatten(trees.as_pytree(function))
    return Partial(Program(structure, bound, *example), bound)


def program_of(function: Any) -> "Program":
    """Of a function from `by_program`, or of one that has such a function bound first."""
    return function.func if isinstance(function.func, Program) else program_of(function.args[0])


class Program:
    """It traces the function once for each type of input, and in float64 if it was made there."""

    def __init__(self, structure: Any, *example: PyTree) -> None:
        self.structure, self.wide = structure, precision.is_widened()
        self.traces: dict[Any, tuple[Jaxpr, Any]] = {}
        self.jaxpr, outputs = self._traced(*example)
        self.identity = jaxprs.identify(self.jaxpr, *_with_own_rules(self.jaxpr))
        self.layout = outputs, self.wide

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Program) and self.layout == other.layout
        return same_kind and self.identity == other.identity  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.identity.digest)

    def __call__(self, *arguments: PyTree) -> PyTree:
        jaxpr, outputs = self._traced(*arguments)
        leaves = jax.tree.leaves(arguments)
        results = _run_with_own_types(jaxpr, leaves) if self.wide else jaxpr_as_fun(jaxpr)(*leaves)
        return outputs.unflatten(results)

    def _traced(self, *arguments: PyTree) -> tuple[Jaxpr, Any]:
        leaves, structure = jax.tree.flatten(arguments)
        kind = structure, tuple(map(jax.typeof, leaves)), jax.sharding.get_abstract_mesh()
        if kind not in self.traces:
            jaxpr, outputs = (self._trace_wide if self.wide else self._trace)(*arguments)
            self.traces[kind] = jaxprs.with_own_arrays(jaxpr), outputs
        return self.traces[kind]

    def _call(self, bound: list[Any], *arguments: PyTree) -> PyTree:
        return self.structure.unflatten(bound)(*arguments)

    def _trace(self, *arguments: PyTree) -> tuple[Jaxpr, Any]:
        return trace(self._call, *arguments)

    def _trace_wide(self, *arguments: PyTree) -> tuple[Jaxpr, Any]:
        try:
            jaxpr, outputs = trace(lambda *given: self._call(*_in_float64(given)), *arguments)
        except Exception:  # the function insists on 32 bits, as for a loop's state or a kernel
            types = jax.tree.map(jax.typeof, arguments)
            with jax.enable_x64(False):
                jaxpr, outputs = self._trace(*jax.tree.map(_in_32_bits, types))
        return jaxprs.in_float64(jaxpr), outputs


def _in_float64(tree: PyTree) -> PyTree:
    return jax.tree.map(jaxprs.widened, tree)


def _in_32_bits(own: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(own.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(own.shape, dtype, sharding=own.sharding, weak_type=own.weak_type)


def _run_with_own_types(jaxpr: Jaxpr, leaves: list[Any]) -> list[Any]:
    """An integer that does not fit makes the outputs NaN."""
    inputs, fits = _in_float64(leaves), []
    for index, wanted in enumerate(jaxpr.in_avals):
        if jax.typeof(given := inputs[index]).dtype != (dtype := getattr(wanted, "dtype", None)):
            inputs[index] = jnp.asarray(given, dtype)
            fits.append((inputs[index] == given).all())
    outputs = jaxpr_as_fun(jaxpr)(*inputs)
    return [jnp.where(jnp.array(fits).all(), x, jnp.nan) for x in outputs] if fits else outputs


def _with_own_rules(jaxpr: Jaxpr) -> list[Jaxpr]:
    """The gradient's program, if it has derivative rules that the value's does not show."""

    def gradient(*inputs: Any) -> Any:
        outputs, pullback = jax.vjp(jaxpr_as_fun(jaxpr), *inputs)
        return [x for x in pullback(outputs) if x.dtype != jax.dtypes.float0]

    if any(map(jaxprs.has_own_rule, jaxprs.equations(jaxpr))):
        with contextlib.suppress(TypeError, ValueError):  # an observable needs no gradient
            return [trace(gradient, *jaxpr.in_avals)[0]]
    return []
