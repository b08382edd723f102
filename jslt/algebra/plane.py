"""The pole of |f| in two variables, by blowing up wherever the Newton polygon cannot tell.

A real root of order r on an edge gives no pole below both 1/r and the edge's own. With a flat
prior, at most one root can beat the polygon, so that root is rational and the work stays exact.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jslt.algebra import poles, polyhedra
from jslt.algebra.newton import edge_polynomial
from jslt.algebra.poles import Pole
from jslt.algebra.polynomials import Polynomial, shifted


def plane_pole(f: Polynomial, reduced: Polynomial, weights: list[Fraction]) -> Pole:
    """`reduced` has each factor of f once."""
    bound, codimension, _ = polyhedra.meet(polyhedra.undominated(list(f)), weights)
    return poles.of_union([Pole(bound, codimension), *_at_roots(f, reduced, weights, bound)])


def _at_roots(
    f: Polynomial, reduced: Polynomial, weights: list[Fraction], bound: Fraction
) -> Iterator[Pole]:
    for edge in polyhedra.compact_faces(polyhedra.undominated(list(f))):
        if len(edge) == 1:
            continue
        first, (right, up), _ = polyhedra.along_edge(edge)
        normal = -up, right
        own = _dot(weights, normal) / _dot(first, normal)
        branches = edge_polynomial(reduced, _face(reduced, normal))
        for factor, order in edge_polynomial(f, edge).factor_list()[1]:
            smooth = Fraction(1, order)
            if smooth > bound or not factor.count_roots():
                continue
            if smooth == own:
                yield Pole(own, 2)
            elif not branches.rem(
                factor**2
            ).is_zero:  # one branch, which crosses the edge's divisor
                yield Pole(smooth, 1)
            elif factor.degree() == 1 and 1 in normal:
                yield _blown_up(f, reduced, weights, normal, -factor.TC() / factor.LC())
            elif smooth < bound:
                yield Pole(bound, None)


def _blown_up(
    f: Polynomial, reduced: Polynomial, weights: list[Fraction], normal: tuple[int, int], root: Any
) -> Pole:
    """The root is a value of x^q / y^p, where (p, q) is the normal, and p or q is one."""
    ring, kept = f.ring, int(normal[0] == 1)
    center = ring.domain.convert(1 / root if kept else root)

    def lifted(g: Polynomial) -> Polynomial:
        moved = ring({(_dot(term, normal), term[kept]): number for term, number in g.items()})
        return shifted(moved, {1: ring.gens[1] + center})

    return plane_pole(lifted(f), lifted(reduced), [_dot(weights, normal), Fraction(1)])


def _face(f: Polynomial, normal: tuple[int, int]) -> polyhedra.Face:
    least = min(_dot(term, normal) for term in f)
    return frozenset(term for term in f if _dot(term, normal) == least)


def _dot(one: Any, other: Any) -> Any:
    return one[0] * other[0] + one[1] * other[1]
