"""Tune a kernel between windows of draws. The rules are in docs/methods.md.

An adaptation is its own state. `planned` sets its `sampler` for the next window, within an
allowance of gradients for each draw, and `updated` learns from that window.
"""

import math
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jslt.core.trees import pytree_dataclass, static
from jslt.samplers.full_batch import HMC
from jslt.samplers.kinetic import KineticLangevin
from jslt.samplers.statistics import WINDOW, Window

SURGES = (1.5, 6.0)  # of the curvature, between which they set the step
DAMPING = (0.02, 0.5)  # the range of step size × friction
STRONGEST = math.tanh(DAMPING[1] / 2)
PASS_SHARE = 3  # gradients for anchors, for each batch: their noise grows as their age^1.5

ACCEPTANCE = 0.85
TRAJECTORIES = (6, 512)  # the range of their lengths, unless even the longest is shorter
OPENING = 4  # windows in which all trajectories are long


@pytree_dataclass
class LangevinAdaptation:
    """The step is as long as the curvature allows.

    Friction and batches hold the heat from gradient noise at `heat_share` of the energy.
    """

    sampler: KineticLangevin
    heat_share: Any
    least_curvature: Any  # the prior's
    dimension: int = static()
    per_pass: int = static()
    least_batches: int | None = static()  # None for one batch a step, and no loop over them
    curvature: Any = 1.0
    surge: Any = 1.0  # the most by which the curvature has lately passed its usual value
    noise: Any = 0.0
    spread: Any = 0.0
    energy: Any = 0.0
    longest_step: Any = math.inf  # makes the step grow from below
    ceiling: Any = math.inf  # below the last step that blew up
    cool_step: Any = math.inf  # below the last step that overheated

    def planned(self, windows: Any, allowance: Any) -> Self:
        # A step that is unstable only now and then heats the chains by more than can be measured.
        curvature = self.curvature * jnp.where(self.surge > SURGES[0], self.surge, 1)
        step = jnp.array([curvature**-0.5, self.longest_step, self.ceiling, self.cool_step]).min()
        # Without noise, the best friction is the frequency of the chains' widest swings.
        frequency = self.dimension**0.5 / jnp.maximum(self.spread**0.5, 1e-30)
        damping = jnp.clip(step * frequency, *DAMPING)
        # The heat is within its share if  batches × tanh(damping / 2) ≥ demand.
        demand = step**2 * self.noise / (8 * self.heat_share * jnp.maximum(self.energy, 0.5))
        batches: Any = 1
        if anchored := self.sampler.anchor_period is not None:
            allowance = (allowance - self.per_pass // WINDOW) // (2 + PASS_SHARE)
            demand *= 1.5  # its heat is less certain
        if (least := self.least_batches) is not None:
            most = jnp.minimum(allowance, 4 * self.sampler.batches)
            free = jnp.clip(demand / jnp.tanh(damping / 2), least, most)
            forced = jnp.clip(jnp.ceil(demand / STRONGEST), least, most)
            batches = jnp.where(free >= self.per_pass, self.per_pass, forced).astype("int32")
        demand = jnp.where(batches < self.per_pass, demand / batches, 0)
        step /= jnp.sqrt(jnp.maximum(demand / STRONGEST, 1))
        damping = jnp.maximum(damping, 2 * jnp.arctanh(jnp.minimum(demand, STRONGEST)))
        sampler = replace(self.sampler, step_size=step, friction=damping / step, batches=batches)
        if anchored:
            sampler = replace(sampler, anchor_period=self.per_pass / (PASS_SHARE * batches))
        return replace(self, sampler=sampler)

    def updated(self, windows: Any, window: Window) -> Self:
        read, step = window.statistics, self.sampler.step_size
        gain = jnp.maximum(4 / (windows + 3), 0.02)
        rise = jnp.maximum(read.curvature.max(), self.least_curvature) / self.curvature
        learnt = replace(
            self,
            # Quick to follow a rise in curvature, slow to trust a fall.
            curvature=self.curvature * rise ** jnp.where(rise > 1, jnp.maximum(gain, 0.25), gain),
            surge=jnp.maximum(self.surge ** (1 - gain / 4), jnp.minimum(rise, SURGES[1])),
            noise=self.noise + gain * (read.noise.mean() - self.noise),
            spread=self.spread + gain * (read.spread.mean() - self.spread),
            energy=self.energy + gain * (window.energy.mean() - read.heat.mean() - self.energy),
            longest_step=jnp.minimum(self.longest_step, 2 * step) * (1 + gain),
            ceiling=self.ceiling * (1 + 1 / (windows + 20)),
        )
        shortened = replace(self, ceiling=step / 2, longest_step=step / 4)
        return optax.tree.where(window.undone.any(), shortened, learnt)

    def calibrated(self, window: Window, reach: Any) -> Self:
        """From statistics that were read at rest. Any earlier spread vouches for its step."""
        read = window.statistics
        top = jnp.where(jnp.isfinite(read.curvature), read.curvature, reach**-2).max()
        curvature, spread = jnp.maximum(top, self.least_curvature), read.spread.mean()
        noise = jnp.nan_to_num(read.noise.mean(), posinf=0)
        return replace(
            self,
            curvature=curvature,
            noise=noise if self.sampler.anchor_period is None else self.noise,  # none at an anchor
            spread=jnp.where(spread > 0, spread, self.spread),
            longest_step=jnp.where(self.spread > 0, self.longest_step, 0.5 * curvature**-0.5),
        )

    def refitted(self, positions: np.ndarray, least_curvature: float) -> Self:
        """For a new preconditioner."""
        return replace(self, least_curvature=least_curvature, ceiling=2 * self.ceiling)

    def afresh(self, least_curvature: float) -> Self:
        """For coordinates in which no earlier step or distance means anything."""
        limits: Any = dict.fromkeys(("longest_step", "ceiling", "cool_step"), math.inf)
        return replace(self, **limits, least_curvature=least_curvature, surge=1.0, spread=0.0)

    def anchored(self) -> Self:
        sampler = replace(self.sampler, anchor_period=1.0, batches=self.least_batches or 1)
        return replace(self, sampler=sampler, noise=self.noise / self.sampler.batches)

    def cooled(self) -> Self:
        return replace(self, cool_step=self.sampler.step_size / 2, heat_share=self.heat_share / 2)

    def following(self, earlier: Self, least_curvature: float) -> Self:
        """Start from what a run on nearby parameters found."""
        learnt = {name: getattr(earlier, name) for name in ("sampler", "energy", "spread")}
        step = earlier.sampler.step_size
        return replace(self, **learnt, longest_step=step, least_curvature=least_curvature)

    def final(self) -> KineticLangevin:
        """No window will be undone, so it keeps further from the edge of stability."""
        return replace(self.sampler, step_size=0.8 * self.sampler.step_size)


@pytree_dataclass
class HMCAdaptation:
    """The step follows the acceptance rate, and trajectories span the widest coordinate."""

    sampler: HMC
    variances: Any
    spent: Any  # gradients, on each of four lengths of trajectory

    def planned(self, windows: Any, allowance: Any) -> Self:
        """Long trajectories cross the flat directions, and short ones redraw the energy for less.

        The lengths are a factor of four apart, and each gets an equal share of the gradients.
        """
        levels = jnp.arange(len(self.spent))
        lengths = self.final().integration_steps // 4**levels
        usable = (levels == 0) | (lengths >= TRAJECTORIES[0]) & (windows >= OPENING)
        level = jnp.where(usable, self.spent, jnp.inf).argmin()
        spent = jnp.where(usable, self.spent, self.spent[level])  # those out of use earn no credit
        spent += (levels == level) * (windows >= OPENING) * lengths
        length = jnp.minimum(lengths[level], allowance).astype("int32")
        sampler = replace(self.sampler, integration_steps=length)
        return replace(self, sampler=sampler, spent=spent - spent.min())

    def updated(self, windows: Any, window: Window) -> Self:
        assert window.squares is not None
        gain = jnp.minimum(1.0, 8 / windows)  # it falls, so that the kernel ends up fixed
        change = step_change(jnp.nan_to_num(window.acceptance).mean(), ACCEPTANCE, 0.04)
        return replace(
            self,
            sampler=replace(self.sampler, step_size=self.sampler.step_size * change**gain),
            variances=self.variances + gain * (window.squares.mean(axis=0) - self.variances),
        )

    def refitted(self, positions: np.ndarray, least_curvature: float) -> Self:
        return replace(self, variances=(positions**2).mean(axis=0))

    def following(self, earlier: Self, least_curvature: float) -> Self:
        return replace(earlier, spent=self.spent)

    def final(self) -> HMC:
        span = -(-3 * self.variances.max() ** 0.5 // self.sampler.step_size)
        length = span.clip(2, TRAJECTORIES[1]).astype("int32")
        return replace(self.sampler, integration_steps=length)


Adaptation = LangevinAdaptation | HMCAdaptation


def step_change(acceptance: jax.Array | np.ndarray, target: float, fewest_refusals: float) -> Any:
    """The factor on HMC's step. At small steps, the share of refusals grows as its square."""
    change = ((1 - target) / (1 - acceptance).clip(fewest_refusals)) ** 0.5
    return change * (2 * acceptance).clip(0.1, 1)
