"""Σ f(h) over all eigenvalues, by whichever way costs least. See docs/curvature.md."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jslt.curvature.krylov import Krylov, signs
from jslt.curvature.quadrature import Lanczos, Rule, noise_floor
from jslt.data import checks, memory
from jslt.estimators import verdict
from jslt.estimators.results import Series
from jslt.estimators.verdict import Problem
from jslt.geometry.products import BLOCK, Products
from jslt.tuning.progress import Report, reporter

FEW_PRODUCTS = 512  # about what probes take at the least
MOST_STEPS = 4096
MARGIN = 1.25  # an error that is itself estimated would stop the run whenever it came out small
DEFAULT_WORK = 2e13  # operations, which is some minutes of two cores
THIN_ROWS = 4096  # of a cheap sketch
SKETCH_NUMBERS = 2**28

Function = Callable[[np.ndarray], np.ndarray]  # eigenvalues -> (outputs, eigenvalues)
Others = Callable[[Lanczos], list[list[Rule]]]  # rules that, with Gauss's, bracket vᵀ f(H) v


class Sums(NamedTuple):
    total: Series
    rule: Rule  # the eigenvalues, or the pooled nodes and weights of the probes
    problems: tuple[Problem, ...]
    probes: int  # zero if the matrix was dense
    gradient_evaluations: int


class Sketch(NamedTuple):
    """Approximate eigenpairs. Their sum is known, so probes need only measure what they miss."""

    values: np.ndarray
    coefficients: np.ndarray
    basis: np.ndarray


def spectral_sums(
    products: Products,
    function: Function,
    key: jax.Array,
    precision: float,
    max_products: int | None,
    progress: bool | None,
    others: Others,
) -> Sums:
    rng, precision = checks.generator(key), checks.positive("precision", precision)
    budget = max(DEFAULT_WORK / products.cost, 4096)
    if max_products is not None:
        budget = checks.count("max_products", max_products)
    with reporter(progress) as report:
        return _Summer(products, function, rng, report, precision, budget, others).run()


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
        self.budget = budget
        self.rules: list[Rule] = []
        self.readings: list[np.ndarray] = []  # of each probe
        self.gaps: list[np.ndarray] = []  # the quadrature's error, for each block
        self.sketch: Sketch | None = None
        self.foretold: list[np.ndarray] = []  # by the sketch, less its mean, for each probe
        self.sketch_cost = 0.0  # in products
        self.thin: Products | None = None
        self.spent = 0  # products, on probes

        self.dense_cost = products.dense_cost if products.dense_cost <= budget else math.inf
        needed = 6 * BLOCK * products.dimension * products.dtype.itemsize
        memory.require(needed, "The probes", "Select fewer weights with mask.", host=True)

    def run(self) -> Sums:
        try:
            return self._sample() or self._exact()
        except KeyboardInterrupt:
            if not self.readings:
                raise
            return self._sampled(verdict.INTERRUPTED)

    def _sample(self) -> Sums | None:
        """None as soon as the dense matrix would be cheaper."""
        if self.dense_cost <= FEW_PRODUCTS:
            return None
        sketches, wanted = self._sketches(), 1.0
        while True:
            while len(self.readings) < wanted and (not self.gaps or self._cost < self.budget):
                if not self._probe():
                    return None
            # A lone block of probes gives too rough a variance to stop narrowly.
            enough = 1.0 if len(self.gaps) > 1 else 0.25
            while self._excess > enough and self._cost < min(2 * self.spent, self.budget):
                if (sketch := next(sketches, None)) is None:
                    break
                self._adopt(sketch)
            if self._excess <= enough or self._cost >= self.budget:
                return self._sampled()
            self.report(f"{len(self.readings)} probes", 1 / max(self._excess, 1))
            growth = np.clip(self._excess, 1.1, 2)
            if self._cost + self.spent * (growth - 1) > self.dense_cost:
                return None
            wanted = len(self.readings) * growth

    @property
    def _cost(self) -> float:
        return self.spent + self.sketch_cost

    def _probes(self, block: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, block])
        return signs(rng, BLOCK, self.products.dimension, self.products.dtype)

    def _probe(self) -> bool:
        """Read a block of probes, unless they take so many steps that dense is cheaper."""
        probes = self._probes(len(self.gaps))
        lanczos, steps = Lanczos(self.products, probes), 2.0
        while True:
            if self._cost + BLOCK * steps * (1 if self.gaps else 2) > self.dense_cost:
                return False
            lanczos.advance(round(steps))
            rules = lanczos.rules()
            sums = [list(map(self._sum, kind)) for kind in (rules, *self.others(lanczos))]
            middle = (np.max(sums, axis=0) + np.min(sums, axis=0)) / 2
            gap = np.ptp(sums, axis=0).mean(axis=0) / 2
            steps *= math.sqrt(2)
            spent = round(steps) > MOST_STEPS or self._cost + BLOCK * steps > self.budget
            if spent or (gap <= self.precision * np.abs(middle).mean(axis=0) / 2).all():
                break
            self.report(f"{len(self.readings)} probes, Lanczos step {lanczos.steps}", None)
        self.foretold += self._foretell(self.sketch, probes)
        self.readings += list(middle)
        self.rules, self.spent = self.rules + rules, self.spent + BLOCK * lanczos.steps
        self.gaps.append(gap)
        return True

    def _sketches(self) -> Iterator[Sketch]:
        """Each is twice the last. They come from a few of the rows, while that pays."""
        curvature, d = self.products.curvature, self.products.dimension
        sources = [self.products]
        if curvature.rows >= 4 * THIN_ROWS:
            rows = self.rng.choice(curvature.rows, max(THIN_ROWS, curvature.rows // 32), False)
            self.thin = Products(curvature.thinned(rows))
            sources.insert(0, self.thin)
        for source in sources if (capacity := min(d, 4096, SKETCH_NUMBERS // d)) > 32 else []:
            start = signs(self.rng, BLOCK, d, source.dtype)
            space, before = Krylov(source, start, capacity, self.rng), math.inf
            while not space.full:
                goal = max(2 * space.size, 4 * BLOCK)
                while space.size < goal and not space.full:
                    space.grow()
                    work = source.cost + space.size * (8 * d + 30 * space.size)
                    self.sketch_cost += BLOCK * work / self.products.cost
                ritz = space.ritz()
                yield Sketch(ritz.values, ritz.coefficients, space.basis)
                variance = self._excess * len(self.readings)
                if source is self.thin and variance > 0.8 * before and self.sketch_cost > 64:
                    break
                before = variance

    def _adopt(self, sketch: Sketch) -> None:
        blocks = (self._foretell(sketch, self._probes(b)) for b in range(len(self.gaps)))
        foretold = [row for block in blocks for row in block]
        if self._excess_with(foretold) < self._excess:
            self.sketch, self.foretold = sketch, foretold

    def _foretell(self, sketch: Sketch | None, probes: np.ndarray) -> list[np.ndarray]:
        if sketch is None:
            return list(np.zeros((len(probes), len(self.function(np.zeros(1))))))
        shares = (probes @ sketch.basis.T @ sketch.coefficients.T) ** 2
        return list((shares - 1) @ self.function(sketch.values).T)

    def _residues(self, foretold: list[np.ndarray]) -> np.ndarray:
        return np.array(self.readings) - foretold[: len(self.readings)]

    def _sum(self, rule: Rule) -> np.ndarray:
        return self.function(rule.nodes) @ rule.weights

    def _floor(self, rule: Rule) -> float:
        return noise_floor(rule, self.products.dtype)

    def _pooled(self) -> Rule:
        nodes, weights = map(np.concatenate, zip(*self.rules, strict=True))
        return Rule(nodes, weights / len(self.rules))

    def _allowed(self, rule: Rule, total: np.ndarray) -> np.ndarray:
        """Terms that cancel count in full."""
        terms = self.function(rule.nodes)
        return self.precision * (np.abs(total) + (np.abs(terms) - terms) @ rule.weights) + 1e-300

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
        # A positive node near zero may stand for many true eigenvalues. Noise has both signs.
        noisy = 2.0 * ((-self._floor(rule) < rule.nodes) & (rule.nodes < 0))
        return self._judged(total, rule, noisy, problems)

    def _exact(self) -> Sums:
        self.report("the dense matrix", None)
        values = np.linalg.eigvalsh(self.products.matrix())
        self.readings, rule = [], Rule(values, np.ones(len(values)))
        total = self._sum(rule)
        return self._judged(Series(total, 0 * total), rule, np.abs(values) < self._floor(rule), ())

    def _judged(
        self, total: Series, rule: Rule, noisy: np.ndarray, problems: tuple[Problem, ...]
    ) -> Sums:
        rounding = self.function(np.abs(rule.nodes)) @ (noisy * rule.weights)
        error, allowed = np.hypot(total.stderr, rounding), self._allowed(rule, total.value)
        if not problems and (worst := error / allowed).max() > 1:
            index = worst.argmax()
            if rounding[index] > total.stderr[index]:
                problems = (verdict.rounding(rounding[index]),)
            else:
                problems = (verdict.out_of_products(self.products.count),)
        spent = sum(p.gradient_evaluations for p in (self.products, self.thin) if p is not None)
        return Sums(Series(total.value, error), rule, problems, len(self.readings), spent)
