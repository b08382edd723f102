"""Name what is wrong with an estimate, and what to change."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jslt.estimators.averages import Measurement
from jslt.estimators.llc import BURN_IN, Diagnostics, Setting
from jslt.estimators.traces import Window, between

LEAST_EFFECTIVE_DRAWS = 50
LEAST_DATA_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Problem:
    """A reason not to trust an estimate."""

    name: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.name}: {self.cause} {self.fix}"


# A longer run does not cure these.
LASTING = {"overheated", "localization dominates", "left the basin"}


def judge(
    record: Window, value: float, found: Diagnostics, variance: Measurement, setting: Setting
) -> Iterator[Problem]:
    allowed = setting.precision * abs(value)
    energy = between(record.energy, BURN_IN)
    longer = "Raise max_steps, or the step size if you set one."

    spreads = energy.std(axis=1)
    stuck = np.flatnonzero(spreads < 0.01 * np.median(spreads))
    if stuck.size:
        yield Problem("not mixed", f"Chain {stuck[0]} is stuck.", "Lower the step size, or raise localization.")
    elif spreads.any() and (
        found.effective_draws < LEAST_EFFECTIVE_DRAWS or found.r_hat > 1.1
    ) and energy.std() > allowed:
        yield Problem(
            "not mixed",
            f"R-hat is {found.r_hat:.2f}, with {found.effective_draws:.0f} effective draws.",
            f"{longer} If chains sit in different basins, raise localization.",
        )
    if found.drift_error > allowed and abs(found.drift.value) > 3 * found.drift.stderr:
        yield Problem(
            "still drifting",
            f"The estimate moved by {found.drift} as the run doubled in length.",
            f"{longer} If it keeps sliding, raise localization.",
        )
    if not found.explored:
        yield Problem(
            "false plateau",
            f"The chains have not spread out: the virial ratio is {found.virial_ratio}, not 1. "
            "The estimate may rise however flat its trace looks.",
            longer,
        )
    elif found.heat_error > max(0.9 * allowed, found.monte_carlo_error):
        yield Problem(
            "overheated",
            f"Step size and gradient noise add {found.heat:.3g} to the energy, and leave a bias "
            f"of up to {found.heat_error:.2g} once that is subtracted.",
            "Lower the step size, raise batch_size, or leave the sampler to jslt.",
        )
    # A direction in which the data has the share s of the curvature adds s/2 to the mean and
    # s²/2 to the variance.
    if found.explored and variance.value + 3 * variance.stderr <= LEAST_DATA_SHARE * value:
        yield Problem(
            "localization dominates",
            "The localization, not the loss, holds the chains in nearly every direction.",
            "Lower localization or raise nbeta, and check that the loss uses the sampled weights.",
        )


def divergence(window: Window, first_draw: int, dimension: int) -> Problem | None:
    """The first chain whose energy is not finite, or is beyond any thermal fluctuation."""
    with np.errstate(invalid="ignore"):
        lost = ~(np.abs(window.energy) < 1e6 * dimension + 1e9)
    lost[:, -1] |= ~np.isfinite(window.distance + window.heat + window.virial[:, -1:])[:, 0]
    if not lost.any():
        return None
    draw, chain = np.argwhere(lost.T)[0]
    return Problem(
        "diverged",
        f"Chain {chain} diverged at step {first_draw + draw}.",
        "Lower the step size if you set one. Otherwise the loss is not finite or not bounded "
        "below near params: raise localization.",
    )


def out_of_steps(value: float, stderr: float, precision: float, max_steps: int) -> Problem:
    cause = f"max_steps = {max_steps:,} ended the run before it could be judged."
    if stderr > precision * abs(value) > 0:
        cause = (
            f"max_steps = {max_steps:,} ended the run at a relative error of "
            f"{100 * stderr / abs(value):.2g}%, not the {100 * precision:.2g}% asked for."
        )
    return Problem("out of steps", cause, "Raise max_steps, or ask for a coarser precision.")


INTERRUPTED = Problem("interrupted", "The run was stopped by Ctrl-C.", "Let it finish.")
