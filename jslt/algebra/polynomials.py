"""Text to a polynomial with rational coefficients. The text is parsed, and never run."""

import ast
import functools
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from sympy import QQ, Symbol
from sympy.polys.rings import PolyRing

Polynomial = Any  # SymPy's sparse PolyElement: a dict from exponents to coefficients

MOST_CHARACTERS = 5000
MOST_VARIABLES = 24
MOST_DEGREE = 64
MOST_TERMS = 2000
MOST_BITS = 2000  # of a coefficient
ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
PLAIN = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉−–·×\n\r", "01234567890123456789--**  ")


def parse(text: str) -> Polynomial:
    return _read(text)[0]


def as_function(text: str) -> tuple[list[str], Callable[[Any], Any]]:
    """The variables, and a function of their vector. It keeps the brackets, which round less."""
    polynomial, tree, text = _read(text)
    ring, names = polynomial.ring, list(map(str, polynomial.ring.symbols))

    def value(node: ast.expr, vector: Any) -> Any:
        if (part := _build(node, text, ring)).is_ground:
            number = part.LC
            return int(number) if number.denominator == 1 and abs(number) < 2**24 else float(number)
        match node:
            case ast.UnaryOp(sign, operand):
                return ARITHMETIC[type(sign)](value(operand, vector))
            case ast.BinOp(left, sign, right):
                return ARITHMETIC[type(sign)](value(left, vector), value(right, vector))
        return vector[ring.gens.index(part)]

    return names, functools.partial(value, tree)


def _read(text: str) -> tuple[Polynomial, ast.expr, str]:
    if not isinstance(text, str):
        raise TypeError(f'The polynomial must be text, such as "x**2 * y**4", not {text!r}.')
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"The polynomial is over the limit of {MOST_CHARACTERS:,} characters.")
    text = re.sub(r"([⁰¹²³⁴-⁹]+)(?:(?![⁰¹²³⁴-⁹])\s*(?=([\w(])))?", _spelled_power, text)
    text = text.translate(PLAIN).replace("^", "**").replace("#", "?").strip()
    try:
        tree = ast.parse(text, mode="eval").body
        names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
        if len(names) > MOST_VARIABLES:
            raise ValueError(f"The polynomial is over the limit of {MOST_VARIABLES} variables.")
        ring = PolyRing([Symbol(name) for name in names or ["x"]], QQ)
        return _build(tree, text, ring), tree, text
    except SyntaxError as error:
        raise ValueError(
            f"{text[:60]!r} is not a polynomial: {error.msg}. Write products with *, as in 2*x*y."
        ) from None
    except (RecursionError, MemoryError):
        raise ValueError(
            "The polynomial is nested too deeply. Group its terms in brackets."
        ) from None


def shifted(polynomial: Polynomial, replacements: dict[int, Polynomial]) -> Polynomial:
    """Put polynomials in the place of variables, one variable after another."""
    for index, replacement in replacements.items():
        total = polynomial.ring.zero
        for power in range(polynomial.degree(index), -1, -1):
            total = _checked(_times(total, replacement) + polynomial.coeff_wrt(index, power))
        polynomial = total
    return polynomial


def variables(polynomial: Polynomial) -> set[int]:
    return {index for term in polynomial for index, power in enumerate(term) if power}


def rational(name: str, value: Any) -> Fraction:
    """A float counts as the decimal that it prints as."""
    text = str(value).translate(PLAIN)
    try:
        if len(text) > 200 or re.search(r"e[-+]?[\d_]{4}", text, re.IGNORECASE):
            raise ValueError
        return Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"{name} must be a rational number, such as 0.5 or 1/3, not {text[:40]!r}."
        ) from None


def _spelled_power(match: re.Match[str]) -> str:
    return f"**{match[1]}{'*' if match[2] else ''}"


def _build(node: ast.expr, text: str, ring: PolyRing) -> Polynomial:
    match node:
        case ast.Name(name):
            return ring(Symbol(name))
        case ast.Constant(int(number)) if not isinstance(number, bool):
            return _checked(ring(number))
        case ast.Constant(float()):
            return _checked(ring(rational("A coefficient", ast.get_source_segment(text, node))))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _build(operand, text, ring) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow(), right):
            result = _combine(_build(left, text, ring), node.op, _build(right, text, ring))
            if result is not None:
                if max(map(sum, result), default=0) > MOST_DEGREE:
                    raise ValueError(f"The polynomial is over the limit of degree {MOST_DEGREE}.")
                return _checked(result)
    raise ValueError(
        f"{str(ast.get_source_segment(text, node))[:60]!r} is not a polynomial. Use numbers, "
        "variables, + - *, division by a number, and whole powers."
    )


def _combine(left: Polynomial, sign: ast.operator, right: Polynomial) -> Polynomial | None:
    match sign:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult():
            return _times(left, right)
        case ast.Div() if right.is_ground and right:
            return left.quo_ground(right.LC)
        case ast.Pow() if right.is_ground and right.LC.denominator == 1 and right.LC >= 0:
            if right.LC > MOST_DEGREE:
                raise ValueError(f"The polynomial is over the limit of degree {MOST_DEGREE}.")
            result = left.ring.one
            for _ in range(int(right.LC)):
                result = _checked(_times(result, left))
            return result
    return None


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    if len(left) * len(right) > 100 * MOST_TERMS:
        raise ValueError(f"A product is over the limit of {100 * MOST_TERMS:,} pairs of terms.")
    return left * right


def _checked(polynomial: Polynomial) -> Polynomial:
    if len(polynomial) > MOST_TERMS:
        raise ValueError(f"Expanded, the polynomial is over the limit of {MOST_TERMS:,} terms.")
    for number in polynomial.values():
        if int(abs(number.numerator) * number.denominator).bit_length() > MOST_BITS:
            raise ValueError(f"A coefficient is over the limit of {MOST_BITS:,} bits.")
    return polynomial
