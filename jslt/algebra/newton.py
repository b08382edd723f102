"""The pole of |f| from its Newton polyhedron, where f can be shown to be non-degenerate.

That means that on no compact face does f have a singular zero with all coordinates non-zero. A
toric change of variables then gives normal crossings: the polyhedron's bound, and a pole at 1 from
any smooth zeros of the faces (Varchenko).
"""

from fractions import Fraction
from typing import Any

import sympy

from jslt.algebra import polyhedra
from jslt.algebra.poles import Pole
from jslt.algebra.polyhedra import Face

HULL_VARIABLES, HULL_TERMS = 6, 60  # up to which the faces are listed


def newton_pole(terms: dict[polyhedra.Term, Any], weights: list[Fraction]) -> tuple[Pole, bool]:
    """The pole or its bound, and whether f was seen to change sign."""
    lowest = polyhedra.undominated(list(terms))
    bound, codimension, met = polyhedra.meet(lowest, weights)
    if _is_definite(terms, frozenset(lowest)):
        return Pole(bound, codimension), False
    if (
        polyhedra.dimension(frozenset(lowest)) == len(lowest) - 1
        and len(set(map(sum, lowest))) == 1
    ):
        faces = {frozenset(lowest), met}  # one compact simplex, so these two answer for all
    elif len(weights) <= HULL_VARIABLES and len(lowest) <= HULL_TERMS:
        faces = polyhedra.compact_faces(lowest)
    else:
        return Pole(bound, None), False

    zeros = {face: _has_smooth_zeros(terms, face) for face in faces}
    vertices = frozenset().union(*(face for face in faces if len(face) == 1))
    crosses = any(zeros.values()) or not _is_definite(terms, vertices)
    if None in zeros.values():
        return Pole(min(bound, Fraction(1)) if any(zeros.values()) else bound, None), crosses
    if bound > 1 and any(zeros.values()):
        return Pole(Fraction(1), 1), crosses
    tied = bound == 1 and any(found for face, found in zeros.items() if face <= met)
    return Pole(bound, codimension + tied), crosses


def edge_polynomial(terms: dict[polyhedra.Term, Any], edge: Face) -> sympy.Poly:
    """f on an edge is a monomial times this polynomial of the step's monomial."""
    steps = polyhedra.along_edge(edge)[2]
    return sympy.Poly(
        {(steps[term],): terms[term] for term in edge}, sympy.Symbol("t"), domain="QQ"
    )


def _is_definite(terms: dict[polyhedra.Term, Any], face: Face) -> bool:
    even = all(power % 2 == 0 for term in face for power in term)
    return even and len({terms[term] > 0 for term in face}) <= 1


def _has_smooth_zeros(terms: dict[polyhedra.Term, Any], face: Face) -> bool | None:
    """Whether the face has zeros off the axes. None if they may be singular."""
    dimension = polyhedra.dimension(face)
    if (
        dimension == len(face) - 1
    ):  # independent terms: never singular, and zero if signs can differ
        return len({(terms[term] > 0, *(power % 2 for power in term)) for term in face}) > 1
    if dimension == 1:
        real = [
            r for factor, r in edge_polynomial(terms, face).sqf_list()[1] if factor.count_roots()
        ]
        return None if max(real, default=1) > 1 else bool(real)
    # Terms that share a monomial factor vanish where their quotients do.
    common = [min(powers) for powers in zip(*face, strict=True)]
    reduced = {
        tuple(a - b for a, b in zip(term, common, strict=True)): terms[term] for term in face
    }
    if _is_definite(reduced, frozenset(reduced)):
        return False
    return _of_quadratic_form(reduced) if set(map(sum, reduced)) == {2} else None


def _of_quadratic_form(terms: dict[polyhedra.Term, Any]) -> bool | None:
    symbols = sympy.symbols(f"x:{len(next(iter(terms)))}")
    form = sympy.Poly(terms, *symbols, domain="QQ").as_expr()
    hessian = sympy.hessian(form, sorted(form.free_symbols, key=str))
    if hessian.det() == 0:
        return None
    return not (hessian.is_positive_definite or hessian.is_negative_definite)
