"""Lanczos quadrature: a few nodes and weights that stand for the whole spectrum. It traces.

It keeps no basis. Lost orthogonality only repeats a node and splits its weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import linalg

from jslt.core import arrays, sharding, trees
from jslt.curvature import blocks
from jslt.curvature.blocks import Block
from jslt.curvature.products import Multiply, Products, Stepper

MOST_STEPS = 4096

Function = Callable[[np.ndarray], np.ndarray]  # eigenvalues -> (outputs, eigenvalues); f(0) = 0


class Rule(NamedTuple):
    """vᵀ f(H) v ≈ Σ weights · f(nodes), with any leading axis over probes v."""

    nodes: Any
    weights: Any


class Recurrence(NamedTuple):
    """An independent three-term recurrence for each probe. Its vector is zero once it has ended."""

    now: Block
    before: Block
    entries: Any  # (1 + steps, 2, probes): a diagonal entry, and the one beside it
    steps: Any

    @classmethod
    def of(cls, probes: Block, most: int) -> "Recurrence":
        now, lengths = blocks.normalized(probes)
        entries = np.zeros((1 + most, 2, len(lengths)), lengths.dtype)
        entries = sharding.beside(arrays.namespace(now).asarray(entries), now)
        return cls(now, blocks.minus(now, now), entries, np.int32(0))

    def step(self, multiply: Multiply) -> "Recurrence":
        xp, last = arrays.namespace(self.now), self.entries[self.steps, 1]
        rest = blocks.minus(multiply(self.now), blocks.scaled(last, self.before))
        along = blocks.dots(rest, self.now)
        new, length = blocks.normalized(blocks.minus(rest, blocks.scaled(along, self.now)))
        alive = length > np.finfo(trees.dtype(new)).eps * xp.hypot(along, last)
        # After its end, a recurrence repeats its first node with no weight.
        along = xp.where((last > 0) | (self.steps == 0), along, self.entries[1, 0])
        entries = arrays.put(self.entries, self.steps + 1, xp.stack([along, alive * length])[None])
        return Recurrence(blocks.scaled(alive, new), self.now, entries, self.steps + 1)


class Quadrature(NamedTuple):
    """The tridiagonal matrices, as (steps, probes)."""

    diagonal: Any
    beside: Any
    mass: int  # of each probe

    def rule(self, anchor: Any = None) -> Rule:
        """Gauss's rule for each probe, or Radau's, which has one more node, at `anchor`."""
        xp, diagonal = arrays.namespace(self.diagonal), self.diagonal
        if anchor is not None:
            diagonal = xp.vstack([diagonal, self._anchoring(anchor)])
        nodes, shares = arrays.each(_nodes, diagonal.T, self.beside[: len(diagonal) - 1].T)
        return Rule(nodes, self.mass * shares)

    def first(self, steps: int) -> "Quadrature":
        return Quadrature(self.diagonal[:steps], self.beside[:steps], self.mass)

    def around_zero(self) -> list[Rule]:
        """The rules with a node on zero, and with their nodes astride it.

        Small eigenvalues of both signs cancel within one node, and look like zeros. These are
        the spectra with the least and the most of that, among those that fit the steps so far.
        """
        xp, on_zero = arrays.namespace(self.diagonal), self.rule(0.0)
        reaches = np.append(0, np.geomspace(1e-12, 4, 200)).astype(self.beside.dtype)
        distances = self.beside.max() * reaches
        room = self._room(-distances)
        halved = distances[(room < room[0] / 2).argmax(axis=0)]
        below = on_zero.nodes < -abs(on_zero.nodes).min(axis=1, keepdims=True)
        nearest = xp.where(below, on_zero.nodes, -np.inf).max(axis=1)
        return [on_zero, self.rule(xp.maximum(-halved, nearest / 2))]

    def _room(self, points: Any) -> Any:
        """Christoffel's function: the most of each probe that could lie on each point."""
        xp = arrays.namespace(self.diagonal)

        def step(carry: Any, row: Any) -> Any:
            (before, now, last, total), (along, beside) = carry, row
            after = ((points[:, None] - along) * now - last * before) / beside
            return now, after, beside, total + after**2

        ones = xp.ones((len(points), self.beside.shape[1]), self.beside.dtype)
        with arrays.quietly():
            total = arrays.scan(step, (0 * ones, ones, 0 * ones[0], ones), *self[:2])[-1]
        return xp.nan_to_num(1 / total)

    def _anchoring(self, anchor: Any) -> Any:
        """The next diagonal entry that makes `anchor` an eigenvalue."""
        xp = arrays.namespace(self.diagonal)

        def step(shift: Any, row: Any) -> Any:
            gap, beside = row[0] - anchor - shift, row[1]
            return beside * xp.where(gap == 0, 1e16, beside / xp.where(gap == 0, 1, gap))

        shift = arrays.scan(step, 0 * self.beside[0], *self[:2])
        # Where Gauss's rule has that node already, the entry would swamp all the others.
        most = np.finfo(shift.dtype).eps ** -0.375 * self.beside.max(axis=0)
        return anchor + shift.clip(-most, most)


Others = Callable[[Quadrature], list[Rule]]  # rules that, with Gauss's, bracket vᵀ f(H) v


def bracket(function: Function, quadrature: Quadrature, others: Others) -> tuple[Rule, Any, Any]:
    """Gauss's rules, each probe's sums, and the quadrature's error in their mean. It traces."""
    rules = [quadrature.rule(), *others(quadrature)]
    sums = arrays.stack([arrays.each(lambda x, w: function(x) @ w, *rule) for rule in rules])
    low, high = sums.min(axis=0), sums.max(axis=0)
    return rules[0], (low + high) / 2, (high - low).mean(axis=0) / 2


def _nodes(diagonal: Any, beside: Any) -> tuple[Any, Any]:
    if isinstance(diagonal, np.ndarray):
        nodes, vectors = linalg.eigh_tridiagonal(diagonal, beside)
    else:
        nodes, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + 2 * jnp.diag(beside, 1))
    return nodes, vectors[0] ** 2


class Lanczos:
    """Recurrences that the host takes further, with one dispatch and one read each time."""

    def __init__(self, products: Products, probes: Block, multiply: Multiply | None = None) -> None:
        self.products, self.multiply, self.steps = products, multiply or products.multiply, 0
        self.recurrence = Recurrence.of(probes, MOST_STEPS)

    def advanced(self, steps: int) -> Quadrature:
        count, self.steps = steps - self.steps, steps
        self.recurrence = self.products.run(_STEP, self.recurrence, count, self.multiply)
        entries = self.recurrence.entries
        entries = self.products.read(entries, count * entries.shape[2])[1 : steps + 1].astype(float)
        return Quadrature(entries[:, 0], entries[:, 1], self.products.dimension)


_STEP = Stepper(Recurrence.step)
