"""Independent replicates of a particle population, moved from the host a window at a time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jslt.core import arrays
from jslt.core.bridges import Bridge
from jslt.evidence.annealing.descents import Ends, descend
from jslt.evidence.annealing.gaussians import Probe
from jslt.evidence.annealing.model import Model
from jslt.evidence.annealing.stages import SHORTEST, BuiltStage, along
from jslt.runtime.mapper import Mapper, chain_program, gather, unzip
from jslt.samplers.adaptation import step_change
from jslt.samplers.smc import Particles, Record, smc_start, smc_step
from jslt.stats import replicates

WINDOW = 32  # moves between two chances to resample
ACCEPTANCE = 0.8
SAVED = ("log_evidence", "log_weight", "moved", "annealed", "stages")


class OutOfGradientsError(Exception):
    pass


@dataclasses.dataclass
class Budget:
    """Gradients spent, each at one particle over the rows then in use."""

    most: int
    gradients: int = 0
    row_gradients: int = 0

    def spend(self, gradients: int, rows: int) -> None:
        if self.gradients + gradients > self.most:
            raise OutOfGradientsError
        self.gradients += gradients
        self.row_gradients += gradients * rows


class Population:
    def __init__(
        self, model: Model, key: jax.Array, copies: int, size: int, budget: Budget
    ) -> None:
        self.model, self.budget, self.count = model, budget, copies * size
        self.mapper = Mapper.of_replicates(key, copies, model.posterior.meshed)
        self.size = size
        self.moved = self.annealed = 0  # moves in all, and those on the way
        self.stages = 0  # that are behind it
        self.acceptance = math.nan  # of the shortest trajectories in the last call
        self.start()

    def start(self) -> None:
        """Draw new particles from the prior."""
        self.groups, gain = unzip(self.mapper.map(_start, (self.model.draw,), size=self.size))
        gain, self.log_weight = gather(
            [(x, y.log_weight) for x, y in zip(gain, self.groups, strict=True)]
        )
        self.log_evidence = gain.astype(float)  # of each replicate

    def __enter__(self) -> "Population":
        return self

    def __exit__(self, *_: object) -> None:
        self.mapper.close()

    @property
    def positions(self) -> np.ndarray:
        return gather([group.position for group in self.groups]).astype(float)

    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        return replicates.pool(self.positions, self.weights, self.log_evidence)

    @property
    def weights(self) -> np.ndarray:
        """(replicates, size). They sum to one in each replicate that has any weight left."""
        return replicates.weights(self.log_weight.astype(float))

    def cull(self, lag: float) -> None:
        """Replace replicates that are `lag` nats behind by the best. It ends their independence."""
        behind = self.log_evidence < self.log_evidence.max() - lag
        if behind.any():
            sources = np.where(behind, self.log_evidence.argmax(), np.arange(len(behind)))
            everyone, self.log_evidence = gather(self.groups), self.log_evidence[sources]
            self.groups = self.mapper.split(everyone := arrays.at(everyone, sources))
            self.log_weight = everyone.log_weight

    def prepare(self, built: BuiltStage, starts: int) -> None:
        """Start to compile the moves, and the descents from so many starts."""
        if self.mapper.can_prepare:
            moves = built.stage.window(np.ones(WINDOW + 1), 1, 0, 0.0, self.model)
            shared = built.bridge, jax.device_put(moves)
            self.mapper.prepare(_step, shared, self.groups[0], lanes=self.model.particles)
        shape = jax.ShapeDtypeStruct((starts, self.model.dimension), self.model.dtype)
        descend.prepare(built.bridge, shape, 1, 1.0)

    def anneal(self, built: BuiltStage, moves: int) -> None:
        for _ in self._windows(built, np.linspace(0, 1, moves + 1), resample_below=0.5):
            pass
        self.annealed += moves
        self.log_evidence -= built.offsets[1] - built.offsets[0]
        self.stages += 1

    def rejuvenate(self, built: BuiltStage, moves: int, resample: bool = False) -> Iterator[Record]:
        """Stay at the end of a stage. Each window's record begins with where it started."""
        return self._windows(built, np.ones(moves + 1), resample_below=2.0 if resample else 0.0)

    def probe(self, bridge: Bridge) -> Probe:
        """It takes as many points as there are particles, or a multiple of that."""

        def probe(flow: Any, time: float, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            self.budget.spend(len(z), int(bridge.rows))
            shape, shared = self.groups[0].position.shape, (along(bridge, flow), float(time))
            with np.errstate(over="ignore"):
                parts = z.astype(self.model.dtype).reshape(-1, len(self.groups), *shape)
            found = gather([x for part in parts for x in self.mapper.map(_probe, shared, [*part])])
            return found[0].astype(float).ravel(), found[1].astype(float).reshape(z.shape)

        return probe

    def descend(self, bridge: Bridge, starts: np.ndarray, most: int, prior: float = 1.0) -> Ends:
        ends = jax.device_get(descend(bridge, starts.astype(self.model.dtype), most, prior))
        self.budget.spend(int(ends.gradients.sum()), int(bridge.rows))
        return ends._replace(position=ends.position.astype(float))

    def saved(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in SAVED}
        return counts | {"particles": tuple(gather(self.groups)), "tick": self.mapper.tick}

    def restore(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in SAVED})
        self.groups = self.mapper.split(Particles(*saved["particles"]))
        self.mapper.tick = saved["tick"]

    def _windows(
        self, built: BuiltStage, times: np.ndarray, resample_below: float
    ) -> Iterator[Record]:
        stage, rates = built.stage, []
        update_cost = stage.block_update.gradients if stage.block_update else 0
        for first in range(0, len(times) - 1, WINDOW):
            used = len(window := times[first : first + WINDOW + 1])
            moves = stage.window(
                np.resize(window, WINDOW + 1), used, self.moved, resample_below, self.model
            )
            lengths = moves.lengths[:used]
            cost = int((lengths + 1).sum()) + (used - 1) * update_cost
            self.budget.spend(cost * self.count, stage.target.rows)
            self.moved += used - 1
            shared = built.bridge, jax.device_put(moves)
            moved = self.mapper.map(_step, shared, self.groups, lanes=self.model.particles)
            self.groups = [group for group, *_ in moved]
            gain, record, log_weight = gather([(*x[1:], x[0].log_weight) for x in moved])
            self.log_evidence += np.nan_to_num(gain, nan=-np.inf, neginf=-np.inf)
            record, self.log_weight = arrays.at(record, (..., slice(used))), log_weight
            if (shortest := lengths == SHORTEST).any():
                accepted = np.nan_to_num(record.acceptance[..., shortest]).mean(axis=-1)
                rates.append((accepted * self.weights).sum() / self.weights.sum().clip(1))
            self.acceptance = float(np.mean(rates)) if rates else math.nan
            yield record


def adapted_step(step_size: float, acceptance: float) -> float:
    if math.isnan(acceptance):
        return step_size
    return min(step_size * float(step_change(np.asarray(acceptance), ACCEPTANCE, 0.03)), 3.0)


def densities(bridge: Bridge, time: Any, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Log densities and their gradients."""
    return jax.vmap(jax.value_and_grad(bridge), (0, None))(z, time)


_start, _step = chain_program(brief=True)(smc_start), chain_program(donate=True)(smc_step)


@chain_program()
def _probe(key: jax.Array, bridge: Bridge, time: float, z: jax.Array) -> Any:
    return densities(bridge, time, z)
