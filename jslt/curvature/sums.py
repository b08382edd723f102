"""Σ f(h) over all eigenvalues, by whichever way costs least. See docs/curvature.md."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jslt.core import arrays, checks
from jslt.curvature.blocks import Block
from jslt.curvature.long_probe import LongProbe, capacity
from jslt.curvature.operators import Curvature
from jslt.curvature.products import BLOCK, Products
from jslt.curvature.quadrature import MOST_STEPS, Function, Lanczos, Others, Rule, bracket
from jslt.curvature.sketches import Deflation, Sketch, sketches, thinned
from jslt.runtime.driver import Report, Step, drive, reporter
from jslt.stats import verdict
from jslt.stats.results import Series
from jslt.stats.verdict import Problem

FEW_PRODUCTS = 512  # about what probes take at the least
MARGIN = 1.25  # an error that is itself estimated would stop the run whenever it came out small
DEFAULT_WORK = 2e13  # operations, which is some minutes of two cores
NOISE = 8  # roundings, below which an eigenvalue may be noise
PATIENCE = 32  # Lanczos steps, after which deflation is tried
SHORTEST = 8  # steps, below which probes differ too much to share a correction
LONG = 256  # steps, that a long probe must have room for


class Sums(NamedTuple):
    total: Series
    rule: Rule  # the eigenvalues, or the pooled nodes and weights of the probes
    problems: tuple[Problem, ...]
    probes: int  # zero if the matrix was dense
    gradient_evaluations: int


def spectral_sums(
    products: Products,
    function: Function,
    key: jax.Array,
    precision: float,
    max_products: int | None,
    progress: bool | None,
    others: Others,
    shortcut: Callable[[np.random.Generator, float, float, Report], Sums | None] | None = None,
) -> Sums:
    """A `shortcut` is tried first. It takes a generator, the precision, the budget and a report."""
    rng, precision = checks.generator(key), checks.positive("precision", precision)
    budget = max(DEFAULT_WORK / products.cost, 4096)
    if max_products is not None:
        budget = checks.count("max_products", max_products)
    with reporter(progress) as report, products.in_use():
        found = shortcut(rng, precision, budget, report) if shortcut else None
        return found or _Summer(products, function, rng, report, precision, budget, others).run()


def rounding_of(function: Function, rule: Rule, curvature: Curvature, scale: Any = None) -> Any:
    """What eigenvalues that may be mere rounding add to the sums. It traces."""
    if scale is None:  # a product with a random vector rounds as the eigenvalues' mean square
        top = abs(rule.nodes).max().clip(1e-30)
        scale = top * ((rule.nodes / top) ** 2 @ rule.weights / curvature.dimension) ** 0.5
    noisy = abs(rule.nodes) < NOISE * np.finfo(curvature.dtype).eps * scale
    return function(abs(rule.nodes)) @ (noisy * rule.weights)


class _Summer:
    def __init__(
        self,
        products: Products,
        function: Function,
        rng: np.random.Generator,
        report: Report,
        precision: float,
        budget: float,
        others: Others,
    ) -> None:
        self.products, self.function, self.rng, self.report = products, function, rng, report
        self.precision, self.others, self.seed = precision, others, int(rng.integers(2**63))
        self.budget, self.sources = budget, [products]
        self.rules: list[Rule] = []
        self.readings: list[np.ndarray] = []  # of each probe
        self.gaps: list[np.ndarray] = []  # the quadrature's error, for each block
        self.deflation = Deflation(np.zeros(0))
        self.long: LongProbe | None = None
        self.sketch: Sketch | None = None
        self.foretold: list[np.ndarray] = []  # by the sketch, for each block
        self.spent = 0  # products, on probes

        self.dense_cost = products.dense_cost if products.dense_cost <= budget else math.inf
        products.require(6 * BLOCK, "The probes")

    def run(self) -> Sums:
        def steps() -> Iterator[Step[Sums | None]]:
            yield Step((yield from self._sample()) or self._exact())

        return drive(steps(), self.report)[0] or self._sampled(verdict.INTERRUPTED)

    def _sample(self) -> Generator[Step[Sums | None], None, Sums | None]:
        """None as soon as the dense matrix would be cheaper."""
        if self.dense_cost <= FEW_PRODUCTS:
            return None
        controls, wanted, last = self._controls(), 1.0, 0.0
        while True:
            while len(self.readings) < wanted and (not self.gaps or self._cost < self.budget):
                if not self._probe():
                    return None
                yield Step(None)
            # A lone block of probes gives too rough a variance to stop narrowly.
            enough = 1.0 if len(self.gaps) > 1 else 0.25
            affordable = min(self._cost + self.spent, self.budget)
            # The next sketch costs twice the last, and may save half of the probes to come.
            while 4 * last < self.spent * (self._excess - 1) and (began := self._cost) < affordable:
                if (sketch := next(controls, None)) is None:
                    break
                self._adopt(sketch)
                last = self._cost - began
            if self._excess <= enough or self._cost >= self.budget:
                return self._sampled()
            yield Step(None, f"{len(self.readings)} probes", 1 / max(self._excess, 1))
            growth = np.clip(self._excess, 1.1, 2)
            if self._cost + self.spent * (growth - 1) > self.dense_cost:
                return None
            wanted = len(self.readings) * growth

    @property
    def _cost(self) -> float:
        """In products over all rows."""
        return sum(source.work for source in self.sources) / self.products.cost

    def _probes(self, block: int) -> Block:
        return self.products.random(np.random.default_rng([self.seed, block]), BLOCK, signs=True)

    def _probe(self) -> bool:
        """Read a block of probes, unless they take so many steps that dense is cheaper."""
        probes, steps = self._probes(len(self.gaps)), 2.0
        lanczos = self._lanczos(probes)
        candidates = (
            iter(()) if self.gaps else sketches(self.products, self.products.multiply, self.rng)
        )
        sketched = 0
        while True:
            if self._cost + BLOCK * (steps - lanczos.steps) > self.dense_cost:
                return False
            quadrature = lanczos.advanced(round(steps))
            rules, middle, gap = bracket(self.function, quadrature, self.others)
            if self.long and self.long.deflation is self.deflation and lanczos.steps >= SHORTEST:
                shift, error = self.long.correction(quadrature)
                middle, gap = middle + shift * (error < gap), np.minimum(error, gap)
            middle += self.function(self.deflation.values).sum(axis=1)
            first, gap = arrays.at(rules, 0), gap + self.deflation.error
            steps *= math.sqrt(2)
            spent = round(steps) > MOST_STEPS or self._cost + BLOCK * steps / 3 > self.budget
            if spent or (gap <= self._allowed(first, middle.mean(axis=0)) / 2).all():
                break
            self.report(f"{len(self.readings)} probes, Lanczos step {lanczos.steps}", None)
            if not (self.gaps or self.long) and capacity(self.products) >= LONG:
                self.long = self._long_probe()
                self.deflation = self.long.deflation
                candidates = iter(()) if self.long.resolved else candidates
                lanczos, steps = self._lanczos(probes), 2.0
            # Deflation gets as many products as the probes have had, and restarts them if it pays.
            sketch, room = None, min(self.budget / 2, self.dense_cost)
            while PATIENCE <= lanczos.steps > sketched / BLOCK and self._cost + sketched < room:
                if (larger := next(candidates, None)) is None:
                    break
                sketch, sketched = larger, len(larger.ritz.values)
            if sketch is not None:
                deflation = sketch.deflation(self.function, self.precision / 4)
                if deflation.reach < np.abs(first.nodes).max() / 4:
                    self.deflation = deflation
                    lanczos, steps = self._lanczos(probes), 2.0
        self.foretold.append(self._foretell(self.sketch, probes))
        self.readings += list(middle)
        self.rules, self.spent = (
            [*self.rules, Rule(*map(np.ravel, rules))],
            self.spent + BLOCK * lanczos.steps,
        )
        self.gaps.append(gap)
        return True

    def _long_probe(self) -> LongProbe:
        long = LongProbe(self.products, self.function, self.others, self.rng)
        room = min(self.budget, self.dense_cost) / 2
        while long.grow(self.precision, self._allowed) and self._cost < room:
            self.report(f"a long probe, Lanczos step {long.space.size}", None)
        return long

    def _lanczos(self, probes: Block) -> Lanczos:
        return Lanczos(self.products, probes, self.deflation.of(self.products))

    def _controls(self) -> Iterator[Sketch]:
        """They come from a few of the rows, while that pays."""
        if thin := thinned(self.products, self.rng):
            self.sources.append(thin)
            before = math.inf
            for sketch in sketches(thin, self.deflation.of(thin), self.rng):
                yield sketch
                variance = self._excess * len(self.readings)
                if variance > 0.8 * before and thin.work > 64 * self.products.cost:
                    break
                before = variance
        yield from sketches(self.products, self.deflation.of(self.products), self.rng)

    def _adopt(self, sketch: Sketch) -> None:
        foretold = [self._foretell(sketch, self._probes(b)) for b in range(len(self.gaps))]
        if self._excess_with(foretold) < self._excess:
            self.sketch, self.foretold = sketch, foretold

    def _foretell(self, sketch: Sketch | None, probes: Block) -> np.ndarray:
        return np.zeros((BLOCK, 1)) if sketch is None else sketch.foretell(self.function, probes)

    def _residues(self, foretold: list[np.ndarray]) -> np.ndarray:
        return np.array(self.readings) - np.vstack(foretold)[: len(self.readings)]

    def _pooled(self) -> Rule:
        """Deflated eigenvalues are there twice: as they are, and as the zeros that replace them."""
        nodes, weights = map(np.concatenate, zip(*self.rules, strict=True))
        known = self.deflation.values
        return Rule(np.append(nodes, known), np.append(weights / len(self.readings), 1 + 0 * known))

    def _allowed(self, rule: Rule, total: np.ndarray) -> np.ndarray:
        """Terms that cancel count in full, and a sum of nothing needs no endless precision."""
        terms, least = self.function(rule.nodes), self.function(np.abs(rule.nodes)).max(axis=1)
        size = np.abs(total) + (np.abs(terms) - terms) @ rule.weights
        return self.precision * np.maximum(size, 1e-3 * least + 1e-300)

    @property
    def _excess(self) -> float:
        return self._excess_with(self.foretold)

    def _excess_with(self, foretold: list[np.ndarray]) -> float:
        """The worst variance, as a multiple of the one to stop at."""
        residues = self._residues(foretold)
        allowed = self._allowed(self._pooled(), residues.mean(axis=0))
        noise = residues.std(axis=0, ddof=1) / math.sqrt(len(residues))
        return float(np.minimum(MARGIN * noise / allowed, 1e9).max() ** 2)

    def _sampled(self, *problems: Problem) -> Sums:
        residues, rule = self._residues(self.foretold), self._pooled()
        noise = residues.std(axis=0, ddof=1) / math.sqrt(len(residues))
        total = Series(residues.mean(axis=0), np.hypot(noise, np.mean(self.gaps, axis=0)))
        return self._judged(total, rule, self.deflation.values, problems)

    def _exact(self) -> Sums:
        self.report("the dense matrix", None)
        values = np.linalg.eigvalsh(self.products.matrix())
        self.readings, rule = [], Rule(values, np.ones(len(values)))
        total = self.function(values).sum(axis=1)
        return self._judged(Series(total, 0 * total), rule, values, ())

    def _judged(
        self, total: Series, rule: Rule, exact: np.ndarray, problems: tuple[Problem, ...]
    ) -> Sums:
        """The eigenvalues that were found `exact`ly round as the largest one does."""
        of = partial(rounding_of, self.function, curvature=self.products.curvature)
        found = of(Rule(exact, np.ones(len(exact))), scale=abs(exact).max(initial=0))
        rounding = np.maximum(found, of(rule))
        error, allowed = np.hypot(total.stderr, rounding), self._allowed(rule, total.value)
        if not problems and (worst := error / allowed).max() > 1:
            index = worst.argmax()
            if rounding[index] > total.stderr[index]:
                problems = (verdict.rounding(rounding[index]),)
            else:
                problems = (verdict.out_of_products(self.products.count),)
        spent = sum(source.gradient_evaluations for source in self.sources)
        return Sums(Series(total.value, error), rule, problems, len(self.readings), spent)
