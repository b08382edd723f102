"""Lanczos quadrature: a few nodes and weights that stand for the whole spectrum.

It keeps no basis. Lost orthogonality only repeats a node and splits its weight.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jslt.curvature.krylov import Multiply


class Rule(NamedTuple):
    """vᵀ f(H) v ≈ Σ weights · f(nodes)."""

    nodes: np.ndarray
    weights: np.ndarray


class Lanczos:
    """An independent three-term recurrence for each row of `probes`."""

    def __init__(self, multiply: Multiply, probes: np.ndarray) -> None:
        self.multiply, self.mass = multiply, _dots(probes, probes)
        self.now = probes / np.sqrt(self.mass).astype(probes.dtype)[:, None]
        self.before = np.zeros_like(probes)
        self.diagonal: list[np.ndarray] = []
        self.beside: list[np.ndarray] = [np.zeros(len(probes))]
        self.lengths = np.zeros(len(probes), int)  # a recurrence ends when its space is exhausted
        self.alive = np.ones(len(probes), bool)

    @property
    def steps(self) -> int:
        return len(self.diagonal)

    def advance(self, steps: int) -> None:
        dtype = self.now.dtype
        while self.steps < steps and self.alive.any():
            rest = self.multiply(self.now) - self.beside[-1].astype(dtype)[:, None] * self.before
            along = _dots(rest, self.now)
            rest -= along.astype(dtype)[:, None] * self.now
            norm = np.sqrt(_dots(rest, rest))
            self.lengths += self.alive
            self.alive &= norm > np.finfo(dtype).eps * np.hypot(along, self.beside[-1])
            self.diagonal.append(along)
            self.beside.append(np.where(self.alive, norm, 0))
            rest /= np.where(self.alive, norm, np.inf).astype(dtype)[:, None]
            self.before, self.now = self.now, rest

    def rules(self, anchor: float | np.ndarray | None = None) -> list[Rule]:
        """Gauss's rule for each probe, or Radau's, which has one more node, at `anchor`."""
        diagonals, besides = np.transpose(self.diagonal), np.transpose(self.beside[1:])
        rules = []
        for index, length in enumerate(self.lengths):
            diagonal, beside = diagonals[index, :length], besides[index, :length]
            if anchor is not None and self.alive[index]:
                own = float(np.broadcast_to(anchor, len(self.lengths))[index])
                diagonal = np.append(diagonal, _anchoring(diagonal, beside, own))
            nodes, vectors = linalg.eigh_tridiagonal(diagonal, beside[: len(diagonal) - 1])
            rules.append(Rule(nodes, self.mass[index] * vectors[0] ** 2))
        return rules

    def around_zero(self) -> list[list[Rule]]:
        """The rules with a node on zero, and with their nodes astride it.

        Small eigenvalues of both signs cancel within one node, and look like zeros. These are
        the spectra with the least and the most of that, among those that fit the steps so far.
        """
        on_zero = self.rules(0.0)
        distances = np.abs(self.beside).max() * np.append(0, np.geomspace(1e-12, 4, 200))
        room = self._room(-distances)
        halved = distances[(room < room[0] / 2).argmax(axis=0)]
        others = (np.delete(nodes, np.abs(nodes).argmin()) for nodes, _ in on_zero)
        nearest = np.array([nodes[nodes < 0].max(initial=-np.inf) for nodes in others])
        return [on_zero, self.rules(np.maximum(-halved, nearest / 2))]

    def _room(self, points: np.ndarray) -> np.ndarray:
        """Christoffel's function: the most of each probe that could lie on each point."""
        now = np.ones((len(points), len(self.mass)))
        before, total = 0 * now, now.copy()
        with np.errstate(all="ignore"):
            for step, along in enumerate(self.diagonal):
                after = (points[:, None] - along) * now - self.beside[step] * before
                before, now = now, after / self.beside[step + 1]
                total += now**2
        return np.nan_to_num(1 / total)


def _anchoring(diagonal: np.ndarray, beside: np.ndarray, anchor: float) -> float:
    """The next diagonal entry that makes `anchor` an eigenvalue."""
    shift = 0.0
    for along, across in zip(diagonal.tolist(), beside.tolist(), strict=True):
        shift = across**2 / (along - anchor - shift or 1e-16 * across)
    # Where Gauss's rule has that node already, the entry would swamp all the others.
    return anchor + float(np.clip(shift, -1e6 * beside.max(), 1e6 * beside.max()))


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second, dtype=float)
