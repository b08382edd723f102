"""Find the schedule with a population that counts for nothing else.

Particles that choose their own steps give a biased evidence. Those that follow a fixed schedule
do not.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from jslt.evidence.annealing import gaussians
from jslt.evidence.annealing.multistart import STARTS
from jslt.evidence.annealing.population import ACCEPTANCE, Population, adapted_step
from jslt.evidence.annealing.stages import BuiltStage, Stage, Tempered, with_intermediates
from jslt.samplers.conditional import BlockUpdate

ROUGHNESS = 0.7  # r: log weights spread by this over a stage, so exp(−r²) of them stay effective
ROUGHNESS_FOR_MEANS = 1.1  # which need no exact evidence. At 1.5 a pilot can lose its diversity
MOST_LAG = 5.0  # nats; a replicate that is caught in a poor basin would hold up the schedule
MOVES = 4  # between two changes of the step size
STIFF = 20.0  # leapfrog steps across the widest direction, beyond which block updates are tried
BLOCK_LIMIT = 128  # weights in a leaf
MOST_STAGES = 2000


class Pilot:
    def __init__(self, population: Population, means: bool) -> None:
        self.population, self.model = population, population.model
        self.roughness = ROUGHNESS_FOR_MEANS if means else ROUGHNESS
        self.step_size = 1.5 * self.model.dimension**-0.25
        positions, weights = population.pooled()
        self.frame = gaussians.enclose(positions, weights > 0)
        self.reference = self.frame.origin
        self.by_blocks = False
        population.prepare(Stage.at_prior(self.frame).build(self.model), 2 * STARTS)
        edges = self.model.leaf_edges
        self.stiff = STIFF if len(edges) > 2 and np.diff(edges).max() <= BLOCK_LIMIT else math.inf

    def schedule(self, targets: list[Tempered]) -> Iterator[Stage]:
        for source, target in itertools.pairwise(with_intermediates(self.model, targets)):
            share = 0.0
            for _ in range(MOST_STAGES):
                stage = self._tuned(self._next_stage(source, target, share))
                yield stage
                if (share := stage.span[1]) == 1:
                    break
            else:
                raise ValueError(
                    f"The posterior of {target.rows:,} rows was not reached in {MOST_STAGES} "
                    "stages. Check that the loss is bounded below where the prior has mass."
                )

    def _next_stage(self, source: Tempered, target: Tempered, share: float) -> Stage:
        """The longest stage that the particles can take, with a flow if that helps."""
        positions, weights = self.population.pooled()
        rest = Stage(source, target, (share, 1.0), self.frame, self.reference)
        probe = self.population.probe(rest.build(self.model).bridge)
        found = gaussians.transport(probe, self.frame, positions, weights)
        if not (usable := found.weights > 0).any():
            raise ValueError(
                f"The likelihood of the first {target.rows:,} rows is zero at all of "
                f"{len(weights):,} particles. Check the loss, and that the prior covers the data."
            )

        def stage(part: float, flow: Any) -> Stage:
            end = 1.0 if part == 1 else max(share + part * (1 - share), np.nextafter(share, 1))
            best = np.where(usable, found.density + part * found.gain, -np.inf).argmax()
            return Stage(source, target, (share, end), flow, positions[best])

        most, part = self.roughness, float(found.share)
        plain = _longest_part(found.gain[usable], found.weights[usable], most)
        roughness = min(float(gaussians.spread(plain * found.gain, found.weights)), most)
        for _ in range(3):
            if part < plain / 4:
                break
            trial = stage(part, gaussians.scaled(found.flow, part))
            probe = self.population.probe(trial.build(self.model).bridge)
            flows = [trial.flow]
            if trial.flow.axes.ndim == 1:
                flows.append(gaussians.recentred(probe, trial.flow, positions, found.weights))
            spreads = [gaussians.roughness(probe, found, flow, positions) for flow in flows]
            best = int(np.nan_to_num(spreads, nan=np.inf).argmin())
            trial, spread = dataclasses.replace(trial, flow=flows[best]), float(spreads[best])
            if spread == np.inf:
                break
            if not spread / part < 0.8 * roughness / plain:
                part /= 4
            elif spread > most:
                part *= 0.8 * most / spread
            else:
                return dataclasses.replace(trial, moves=spread)
        return dataclasses.replace(stage(plain, found.frame), moves=roughness)

    def _tuned(self, stage: Stage) -> Stage:
        """Take the population over a stage, and tune its moves on the way."""
        positions, weights = self.population.pooled()
        width = gaussians.widest(stage.flow, positions, weights)
        stiffness = width / self.step_size
        rounded = stiffness**2 * np.finfo(self.model.dtype).eps > 1
        spreads = gaussians.diagonal(gaussians.enclose(positions, weights > 0).axes).astype(
            self.model.dtype
        )
        block_update = BlockUpdate(self.model.leaf_edges, spreads, 2 if rounded else 1)
        stage = dataclasses.replace(
            stage,
            step_size=self.step_size,
            width=width,
            block_update=block_update if self.by_blocks else None,
        )
        built = stage.build(self.model)
        self.population.anneal(built, 2)
        self.population.cull(MOST_LAG)
        memory, moves = self._settle(built)
        stage = dataclasses.replace(stage, step_size=self.step_size)
        if not self.by_blocks and stiffness > self.stiff:
            updated = dataclasses.replace(stage, block_update=block_update)
            (record,) = self.population.rejuvenate(built._replace(stage=updated), 2)
            if (left := _correlation(record.energy[..., 0], record.energy[..., -1])) < min(
                memory, 0.3
            ):
                stage, self.by_blocks, memory, moves = updated, True, left, 1
            self.stiff *= 3

        rest = stage.at_rest()
        self.frame, self.reference = rest.flow, stage.reference
        if stage.arrives:
            stage = self._survey(stage)
        # Moves are spent in proportion to the weights' spread and the energy's memory.
        lifetime = moves / -math.log(np.clip(memory, 0.1, 0.7))
        return dataclasses.replace(stage, moves=1 + math.ceil(stage.moves * lifetime))

    def _survey(self, stage: Stage) -> Stage:
        """Find out which control variates will serve at the target where a stage arrives."""
        positions, weights = self.population.pooled()
        z, alive = gaussians.coordinates(self.frame, positions), weights > 0
        probe, of_prior = (
            self.population.probe(rest.build(self.model).bridge)
            for rest in (stage.at_rest(), Stage.at_prior(self.frame))
        )
        if gaussians.is_walled(probe, self.frame, 1.0, positions, alive):
            return stage
        (density, pull), (log_prior, slope) = (of(self.frame, 1.0, z) for of in (probe, of_prior))
        table = np.c_[pull, (z * pull).sum(axis=1), np.ones(len(z)), log_prior - density]
        table = table[usable := alive & np.isfinite(table).all(axis=1)]
        if self.frame.axes.ndim == 1:  # too many for a regression: the energy's mean gradient
            heading = (slope - pull)[usable].mean(axis=0)
        else:
            heading = np.linalg.lstsq(table[:, :-1], table[:, -1])[0][:-2]
        return dataclasses.replace(
            stage, walled=False, heading=heading / (np.linalg.norm(heading) or 1)
        )

    def _settle(self, built: BuiltStage) -> tuple[float, int]:
        """Move until the step is tuned and the energies are forgotten, or will not be.

        Returns their correlation with those at the start, and the moves made.
        """
        population, start, memory, moves = self.population, None, 1.0, 0
        count = MOVES // 2 if self.by_blocks else MOVES
        for _ in range(12):
            self.step_size = adapted_step(self.step_size, population.acceptance)
            stage = dataclasses.replace(built.stage, step_size=self.step_size)
            (record,) = population.rejuvenate(
                built._replace(stage=stage), count, resample=start is None
            )
            start = record.energy[..., 0] if start is None else start
            before, memory = memory, _correlation(start, record.energy[..., -1])
            moves += count
            tuned = not abs(population.acceptance - ACCEPTANCE) > 0.15 or self.step_size > 2
            if tuned and (memory < 0.4 or before - memory < 0.05 or moves >= 6 * count):
                break
        return memory, moves


def _longest_part(gain: np.ndarray, weights: np.ndarray, roughness: float) -> float:
    """The share of the log weights `gain` that leaves exp(−roughness²) of them effective."""
    gain = gain - gain.max()

    def surplus(log_part: float) -> float:
        once, twice = (
            scipy.special.logsumexp(k * math.exp(log_part) * gain, b=weights) for k in (1, 2)
        )
        return 2 * once - twice + roughness**2

    return (
        1.0 if surplus(0.0) >= 0 else math.exp(scipy.optimize.brentq(surplus, -100, 0, xtol=0.01))
    )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    ranks = [_centred_ranks(np.nan_to_num(x.ravel())) for x in (first, second)]
    return float(ranks[0] @ ranks[1] / max(np.linalg.norm(ranks, axis=1).prod(), 1))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """SciPy's take half a second to import."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - len(values)) / 2
