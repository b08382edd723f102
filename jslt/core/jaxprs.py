"""Read and rewrite traced programs."""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

HIGHEST = (jax.lax.Precision.HIGHEST,) * 2
ADDRESS = re.compile(r"0x[0-9a-f]+")
CONTROL_FLOW = {"jit", "scan", "while", "cond", "remat2"}  # whose parts may change their types
TINY_PRODUCT = 256  # multiplications
LARGE_PRODUCT = 2**14  # entries of its result. The fault was seen from 90,000
FIXED_TYPES = ("custom_", "bitcast", "ffi_call", "nextafter", "pallas_call", "shard_map")


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def coarsest_epsilon(jaxpr: Jaxpr) -> float:
    """The largest ε of the floating-point types that the program computes in."""
    types = {getattr(x.aval, "dtype", bool) for e in equations(jaxpr) for x in e.outvars}
    return max((float(jnp.finfo(t).eps) for t in types if _is_floating(t)), default=0.0)


def reached_from(
    jaxpr: Jaxpr, passes: Callable[[JaxprEqn], bool] = lambda _: True, outputs: Any = None
) -> list[bool]:
    """For each input, whether the outputs depend on it through equations that `passes` allows."""
    live = {id(x) for x in (jaxpr.outvars if outputs is None else outputs)}
    for equation in reversed(jaxpr.eqns):
        if passes(equation) and not live.isdisjoint(map(id, equation.outvars)):
            inner = list(jaxprs_in_params(equation.params))
            is_call = len(inner) == 1 and len(inner[0].invars) == len(equation.invars)
            used = reached_from(inner[0], passes) if is_call else [True] * len(equation.invars)
            live |= {id(x) for x, on in zip(equation.invars, used, strict=True) if on}
    return [id(x) in live for x in jaxpr.invars]


class Identity(NamedTuple):
    """Programs of equal identity compute the same."""

    digest: str  # of the operations and the constants, on one version of JAX
    objects: tuple[Any, ...]  # what only this process can compare, such as callbacks


def identify(*jaxprs: Jaxpr) -> Identity:
    total, objects = hashlib.sha256(), []

    def add(value: Any) -> None:
        if isinstance(value, Jaxpr):
            add_program(value)
        elif isinstance(value, tuple | list):
            add(f"{len(value)} parts")
            for part in value:
                add(part)
        elif isinstance(value, jax.core.Tracer | jax.Ref):
            objects.append(object())
        elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                add(jax.random.key_data(value))
        elif hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        else:
            text, addresses = ADDRESS.subn("", repr(value))
            total.update(f"{text}\0".encode())
            objects.extend([value] * bool(addresses or callable(value)))

    def add_program(jaxpr: Jaxpr) -> None:
        numbers: dict[Any, int] = {}

        def named(atoms: Any) -> list[Any]:
            return [
                x.val if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
                for x in atoms
            ]

        inputs = [*jaxpr.constvars, *jaxpr.invars]
        add([jaxpr.consts, named(inputs), [str(x.aval) for x in inputs]])
        for equation in jaxpr.eqns:
            # A derivative rule is a new object each time. It shows in the gradient's program.
            options = [
                (name, value)
                for name, value in sorted(equation.params.items())
                if name != "name" and not (has_own_rule(equation) and _is_rule(value))
            ]
            add([equation.primitive.name, named(equation.invars), named(equation.outvars), options])
        add(named(jaxpr.outvars))

    add(jaxprs)
    return Identity(total.hexdigest()[:32], tuple(objects))


def has_own_rule(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def has_reverse_rule(jaxpr: Jaxpr) -> bool:
    return any(e.primitive.name.startswith("custom_vjp") for e in equations(jaxpr))


def drops_axis(jaxpr: Jaxpr, length: int) -> bool:
    """Whether an operation sums, slices or otherwise loses an axis of that length."""

    def has_it(atoms: Any) -> bool:
        return any(length in getattr(x.aval, "shape", ()) for x in atoms)

    return any(has_it(e.invars) and not has_it(e.outvars) for e in equations(jaxpr))


def has_linear_algebra(jaxpr: Jaxpr) -> bool:
    decompositions = {id(x) for x in vars(jax.lax.linalg).values()}
    return any(id(e.primitive) in decompositions for e in equations(jaxpr))


def _is_rule(option: Any) -> bool:
    return callable(option) or hasattr(option, "call_wrapped")


def with_full_precision(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, also where it asks for coarse matrix products."""
    if all(e.params.get("precision", HIGHEST) == HIGHEST for e in equations(jaxpr)):
        return jaxpr

    def precise(equation: JaxprEqn) -> JaxprEqn:
        options = _map_programs(with_full_precision, equation.params)
        return equation.replace(params=options | dict.fromkeys({"precision"} & {*options}, HIGHEST))

    return jaxpr.replace(eqns=list(map(precise, jaxpr.eqns)))


def with_summed_products(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, with each tiny matrix product as a sum of elementwise ones.

    Under `vmap` on a CPU, a library is otherwise called for every one, which takes most of a µs.
    """
    return _replaced(
        jaxpr,
        _is_tiny_product,
        lambda e, inputs: [_summed_product(*inputs, *e.params["dimension_numbers"][0])],
    )


def with_stored_products(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, in which XLA cannot fuse a large product Aᵀ B with what follows it.

    On a CPU, jaxlib 0.12.2 gets its sum wrong if A is itself a product, as in `multi_dot`.
    """
    turned = {id(e.outvars[0]) for e in equations(jaxpr) if e.primitive.name == "transpose"}

    def is_at_risk(equation: JaxprEqn) -> bool:
        if equation.primitive.name != "dot_general":
            return False
        left, result = (cast(Any, x[0].aval) for x in (equation.invars, equation.outvars))
        (summed, _), (batched, _) = equation.params["dimension_numbers"]
        transposed = left.ndim - 1 not in summed or id(equation.invars[0]) in turned
        return transposed and not batched and result.size >= LARGE_PRODUCT

    return _replaced(jaxpr, is_at_risk, lambda *call: jax.lax.optimization_barrier(bind(*call)))


def _replaced(
    jaxpr: Jaxpr,
    chosen: Callable[[JaxprEqn], bool],
    instead: Callable[[JaxprEqn, list[Any]], list[Any]],
) -> Jaxpr:
    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if chosen(equation):
            return instead(equation, inputs)
        if equation.primitive.name in CONTROL_FLOW:
            within = partial(_replaced, chosen=chosen, instead=instead)
            equation = equation.replace(params=_map_programs(within, equation.params))
        return bind(equation, inputs)

    def run(*inputs: Any) -> list[Any]:
        return evaluate(jaxpr, dict(zip(jaxpr.invars, inputs, strict=True)), apply)

    return jax.make_jaxpr(run)(*jaxpr.in_avals) if any(map(chosen, equations(jaxpr))) else jaxpr


def _is_tiny_product(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    types: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    (summed, _), (batched, _) = equation.params["dimension_numbers"]
    plain = len(summed) == 1 and not batched and len({x.dtype for x in types}) == 1
    wide = _is_floating(types[0].dtype) and types[0].dtype.itemsize >= 4
    return plain and wide and types[0].shape[summed[0]] * types[2].size <= TINY_PRODUCT


def _summed_product(left: Any, right: Any, of_left: Any, of_right: Any) -> jax.Array:
    left, right = jnp.moveaxis(left, of_left[0], -1), jnp.moveaxis(right, of_right[0], 0)
    return (left[(..., *[None] * (right.ndim - 1))] * right).sum(axis=left.ndim - 1)


def with_own_arrays(jaxpr: Jaxpr) -> Jaxpr:
    """The same program with copies of its NumPy arrays, so that it can be kept.

    JAX converts an array once for as long as any program holds the result. That would hide a
    change in place from later traces, and give them the type of whichever x64 mode came first.
    """

    def copied(value: Any) -> Any:
        return value.copy() if isinstance(value, np.ndarray) else value

    def atoms(old: Any) -> list[Any]:
        return [Literal(copied(x.val), x.aval) if isinstance(x, Literal) else x for x in old]

    @cache  # a part that is used many times stays one object
    def rebuilt(old: Jaxpr) -> Jaxpr:
        own = [
            e.replace(invars=atoms(e.invars), params=_map_programs(rebuilt, e.params))
            for e in old.eqns
        ]
        return old.replace(
            eqns=own, outvars=atoms(old.outvars), consts=list(map(copied, old.consts))
        )

    try:
        return rebuilt(jaxpr)
    finally:
        rebuilt.cache_clear()


def in_float64(jaxpr: Jaxpr) -> Jaxpr:
    """The same program with every float as a float64, also where it casts. It needs x64."""
    types: list[Any] = jaxpr.in_avals
    inputs = [x.update(dtype=np.dtype(float)) if _is_floating(x.dtype) else x for x in types]
    return jax.make_jaxpr(partial(_run, _apply_in_float64, jaxpr))(*inputs)


def bind(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(
    jaxpr: Jaxpr,
    given: dict[Any, Any],
    apply: Callable[[JaxprEqn, list[Any]], list[Any]] = bind,
    equations: list[JaxprEqn] | None = None,
    outputs: Any = None,
) -> list[Any]:
    """A program, or some of its equations, from the values of its variables."""
    known = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True)) | given

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns if equations is None else equations:
        results = apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars if outputs is None else outputs))


def inlined(jaxpr: Jaxpr) -> Jaxpr:
    """The same program with no calls of `jit`."""

    def run(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
        return evaluate(jaxpr, dict(zip(jaxpr.invars, inputs, strict=True)), apply)

    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        is_call = equation.primitive.name == "jit"
        return run(equation.params["jaxpr"], *inputs) if is_call else bind(equation, inputs)

    return jax.make_jaxpr(partial(run, jaxpr))(*jaxpr.in_avals)


def _run(apply: Callable[..., list[Any]], jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    """Evaluate a program with `apply(equation, its inputs)`, and every float as a float64."""
    given = dict(zip(jaxpr.invars, inputs, strict=True))
    results = evaluate(jaxpr, given, lambda e, values: apply(e, list(map(widened, values))))
    return list(map(widened, results))


def without_stopped_gradients(jaxpr: Jaxpr) -> Jaxpr:
    """The same values, with their true derivatives."""

    def passing(equation: JaxprEqn) -> JaxprEqn:
        if stops_gradient(equation):
            return equation.replace(primitive=jax.lax.copy_p)
        return equation.replace(params=_map_programs(without_stopped_gradients, equation.params))

    return jaxpr.replace(eqns=list(map(passing, jaxpr.eqns)))


def stops_gradient(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "stop_gradient"


def rounding_errors(jaxpr: Jaxpr, *inputs: Any) -> list[jax.Array]:
    """Of each output in float64: its slope as every operation is off by a random relative error.

    A loop counts as one operation. A program with no forward mode is taken to have no error.
    """
    rng = np.random.default_rng(0)

    def apply(sizes: jax.Array, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if equation.primitive.name == "jit":
            return _run(partial(apply, sizes), equation.params["jaxpr"], *inputs)
        results = _apply_in_float64(equation, inputs)
        factor = 1 + (sizes * rng.normal(size=len(sizes))).sum()
        return [widened(x) * factor if _is_floating(x.dtype) else x for x in results]

    if has_reverse_rule(jaxpr):
        return [jnp.zeros(())] * len(jaxpr.outvars)
    slopes = jax.jacfwd(lambda sizes: _run(partial(apply, sizes), jaxpr, *inputs))(jnp.zeros(3))
    return [np.finfo(float).eps / 4 * jnp.abs(jnp.nan_to_num(x)).max(axis=-1) for x in slopes]


def _apply_in_float64(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    primitive, options = equation.primitive, dict(equation.params)

    holds_code = any(jaxprs_in_params(options)) or any(map(callable, options.values()))
    if primitive.name in CONTROL_FLOW:
        options = _map_programs(in_float64, options)
    elif not (holds_code or primitive.name.startswith(FIXED_TYPES)):
        for name, value in options.items():
            if isinstance(value, np.dtype) and _is_floating(value):
                options[name] = np.dtype(float)
    else:
        types: list[Any] = [x.aval for x in equation.invars]
        narrow = bind(equation, [_cast(x, old.dtype) for x, old in zip(inputs, types, strict=True)])
        if not has_own_rule(equation) or coarsest_epsilon(options["call_jaxpr"]) < 1e-10:
            return narrow
        # The rule takes only its own types. So it gives the derivative, and float64 the value.
        wide = _run(_apply_in_float64, options["call_jaxpr"], *jax.lax.stop_gradient(inputs))
        return [
            value + change_of(old) if _is_floating(value.dtype) else value
            for value, old in zip(wide, narrow, strict=True)
        ]
    return bind(equation.replace(params=options), inputs)


def change_of(value: jax.Array) -> jax.Array:
    """Zero, with the derivatives of `value` wherever that is finite."""
    fixed = jax.lax.stop_gradient(value)
    return jnp.where(jnp.isfinite(fixed), value - fixed, 0)


def widened(value: Any) -> Any:
    return _cast(value, np.dtype(float))


def _cast(value: Any, dtype: Any) -> Any:
    own = jax.typeof(value).dtype
    return jnp.asarray(value, dtype) if _is_floating(own) and own != dtype else value


def _is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _map_programs(function: Callable[[Jaxpr], Jaxpr], options: dict[str, Any]) -> dict[str, Any]:
    def mapped(option: Any) -> Any:
        if type(option) is tuple:
            return tuple(map(mapped, option))
        return function(option) if isinstance(option, Jaxpr) else option

    return {name: mapped(option) for name, option in options.items()}
