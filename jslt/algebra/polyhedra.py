"""The Newton polyhedron: the convex hull of a polynomial's exponents and all that lies above."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import sympy
from scipy import optimize, sparse, spatial

Term = tuple[int, ...]
Face = frozenset[Term]


class Meeting(NamedTuple):
    """Where the ray through the variables' weights enters the polyhedron."""

    bound: Fraction
    codimension: int
    face: Face


def meet(terms: list[Term], weights: list[Fraction]) -> Meeting:
    """The bound is the most Σμ for which  Σ μₖ termₖ ≤ weights,  with μ ≥ 0."""
    count, size = len(terms), len(weights)
    columns = np.hstack([np.transpose(terms), np.eye(size, dtype=int)])
    counted = np.arange(count + size) < count
    best = optimize.linprog(
        -1.0 * counted, A_eq=columns, b_eq=list(map(float, weights)), method="highs-ds"
    )
    # Floating point finds the best vertex, and rationals give its value.
    basis = np.flatnonzero(best.x > 1e-9)
    shares = sympy.Matrix(columns[:, basis]).solve_least_squares(sympy.Matrix(weights))
    bound = sum(Fraction(x.p, x.q) for x, k in zip(shares, basis, strict=True) if k < count)

    # The least face has all the terms and axes that some best solution uses.
    used = _most_support(np.vstack([columns, counted]), np.array([*weights, bound], float))
    spanned = np.vstack([columns, counted])[:, used]
    face = frozenset(term for term, on in zip(terms, used, strict=False) if on)
    return Meeting(Fraction(bound), size + 1 - int(np.linalg.matrix_rank(spanned)), face)


def _most_support(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Which entries can be positive, among the x ≥ 0 with  matrix · x  a multiple of the target."""
    count = matrix.shape[1]
    equations = sparse.csr_array(np.hstack([matrix, matrix, -target[:, None]]))
    gains = -1.0 * (np.arange(2 * count + 1) < count)
    bounds = [(0, 1)] * count + [(0, None)] * (count + 1)
    found = optimize.linprog(gains, A_eq=equations, b_eq=0 * target, bounds=bounds)
    return found.x[:count] > 0.5


def undominated(terms: list[Term]) -> list[Term]:
    """Those that are no multiple of another, among which are all terms of compact faces."""
    table = np.array(terms)
    return [term for term in terms if (table <= term).all(axis=1).sum() == 1]


def compact_faces(terms: list[Term]) -> set[Face]:
    """Each as the terms that lie on it. It takes two or more variables."""
    table = np.array(terms)
    size = table.shape[1]
    points = np.vstack([table, *(table + axis for axis in np.eye(size))])
    # The polyhedron's facets are those of this hull whose inward normals have no negative part.
    planes = -np.unique(spatial.ConvexHull(points).equations.round(11), axis=0)
    facets = [
        (
            frozenset(np.flatnonzero(np.abs(table @ plane[:-1] + plane[-1]) < 1e-8)),
            plane[:-1] > 1e-9,
        )
        for plane in planes
        if (plane[:-1] > -1e-9).all()
    ]
    faces = new = {on for on, _ in facets}
    while new := {face & on for face in new for on, _ in facets} - faces - {frozenset()}:
        faces = faces | new
    return {
        frozenset(terms[k] for k in face)
        for face in faces
        if np.any([axes for on, axes in facets if face <= on], axis=0).all()
    }


def along_edge(face: Face) -> tuple[Term, Term, dict[Term, int]]:
    """An edge's first term, its least lattice step, and each term's number of steps."""
    first, last = min(face), max(face)
    if first == last:
        return first, (), {first: 0}
    length = math.gcd(*(b - a for a, b in zip(first, last, strict=True)))
    step = tuple((b - a) // length for a, b in zip(first, last, strict=True))
    axis = next(i for i, move in enumerate(step) if move)
    return first, step, {term: (term[axis] - first[axis]) // step[axis] for term in face}


def dimension(face: Face) -> int:
    table = np.array(list(face))
    return int(np.linalg.matrix_rank(table - table[0]))
