"""The local learning coefficient of a record, with its error and verdict. All of it traces."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jslt.core import arrays
from jslt.core.trees import Scalar, pytree_dataclass, static
from jslt.stats.averages import BLOCKS, Measurement, blocks, mean_and_error, r_hat
from jslt.stats.traces import SLOTS, Record, Traces, heat_in_energy

BURN_IN = 0.5  # the share of the run that is dropped
SHORT_BURN_INS = (1 / 8, 1 / 4)  # for runs that are seen to have settled by then
HEAT_DOUBT = 0.2  # the share of the heat correction that may be wrong, off a quadratic
VAGUE = 0.1  # a virial ratio with a larger error than this is no evidence of equilibrium
FAR = 1000.0  # squared travel, in thermal widths, beyond which a steady estimate is believed
TUNING_DRAWS = 128  # the first, which are always dropped: a kernel that changes fast biases them
LEAST_DRAWS = 256  # of each chain, before a verdict of reliable
LEAST_EFFECTIVE_DRAWS = 50
EVEN_TRAVEL = 0.045  # the relative error of the squared distance, beyond which a run goes on longer
LEAST_VALUE = 1e-4  # for the precision, which a loss that ignores the weights could never meet
IDLE = 0.02  # directions for each nat of the LLC, below which the localization does not matter
MOST_LOST = 1 / 3  # of what the network has learned, at the chains
MOST_GAIN = 1 / 5  # of what the mode has learned, that the network lacks
MOST_DESCENT = 10.0  # times the LLC, which the noise of the slope would drown
CURED_BY_LENGTH = ("not mixed", "still drifting", "false plateau")


@pytree_dataclass
class Setup:
    """What the estimator must know of the problem and the sampler."""

    localization: Scalar
    precision: Any
    prior_energy: Scalar  # the mean energy if the localization alone held the chains
    dimension: int = static()
    thermal_width: Scalar = np.inf
    bend_width: Scalar = np.inf  # where the loss leaves the power law that it has near the centre
    learned: Scalar = np.inf  # the energy with all weights at zero. Infinite if the loss is convex
    descent: Scalar = 0.0
    mode_energy: Scalar = 0.0  # on the scale of the record's
    mode_error: Scalar = 0.0
    rounding: Scalar = 0.0
    burn_ins: tuple[float, ...] = static(default=())  # shorter ones to try, each compiled anew
    least_draws: int = static(default=LEAST_DRAWS)
    adjusted: bool = static(default=False)  # a Metropolis test removes all bias
    accounted_for: bool = static(default=True)  # the heat formula covers all bias on a quadratic
    virial_at_draws: bool = static(default=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """The parts of an estimate's error, in nats, and the evidence of equilibrium."""

    monte_carlo_error: float
    drift_error: float  # the bias that is left if the estimate is still moving
    heat_error: float  # the bias that may be left by the step size and gradient noise
    mode_error: float  # from not having found the mode exactly
    rounding_error: float
    heat: float  # what was subtracted from the mean energy
    data_share: float  # of the curvature, against the localization's, where the loss varies
    drift: Measurement  # the second half of the run less the stretch before it
    virial_ratio: Measurement  # E[(w − ŵ)·∇U] / d: one at equilibrium
    explored: bool  # at equilibrium, or steady although the chains have travelled far
    r_hat: float
    effective_draws: float
    burn_in: float  # the share of the run that was dropped
    held: float = math.nan  # γ E‖w − ŵ‖²: the directions that the localization holds
    lost: float = math.nan  # by the chains, as a share of what the network has learned

    @property
    def stderr(self) -> float:
        parts = [x for name, x in vars(self).items() if name.endswith("_error")]
        return sum(x * x for x in parts) ** 0.5


class Summary(NamedTuple):
    """An LLC so far, as arrays. See docs/pure.md."""

    value: Any
    stderr: Any
    reliable: Any
    done: Any  # more draws are needless, or useless
    flags: dict[str, Any]  # one for each problem, by its name in docs/verdicts.md
    diagnostics: Diagnostics
    stuck_chain: Any  # −1 if there is none


def summarize(record: Record, setup: Setup) -> Summary:
    """In NumPy or in JAX, as the record is."""
    xp = arrays.namespace(record)
    tried = [x for x in setup.burn_ins if xp is not np or x * record.draws >= TUNING_DRAWS]
    shares = xp.array([BURN_IN, *tried], record.sums.dtype)
    with arrays.quietly():
        summaries, settled = arrays.each(functools.partial(_summarize, record, setup), shares)
    sound = ~xp.array([x for name, x in summaries.flags.items() if name != "out of steps"]).any(0)
    return arrays.at(summaries, (settled & sound & sound[0] & (shares < BURN_IN)).argmax())


def _summarize(record: Record, setup: Setup, burn_in: Any) -> tuple[Summary, Any]:
    """Also whether the stretch before `burn_in` is like the last half."""
    xp, dtype, d = arrays.namespace(record), record.sums.dtype, setup.dimension
    used = (record.draws / record.span).astype(dtype)
    starts = xp.array([burn_in, 1 / 2, 1 / 4, 1 / 8, burn_in / 2], dtype)
    stops = xp.array([1, 1, 1 / 2, 1 / 4, burn_in], dtype)
    parts = blocks(record.means(), starts[:, None] * used, stops[:, None] * used)
    parts = arrays.put(parts, 0, parts[:1] - setup.mode_energy).transpose(2, 0, 1, 3)
    kept, late, *_, early = map(Traces._make, parts)

    # Each series has a row for the kept part, the last half, and the quarter and eighth before.
    four = Traces(*parts[:4].swapaxes(0, 1))
    data_share = _data_share(kept, setup.prior_energy)
    cooled, virials = four.energy - heat_in_energy(four, data_share), four.virial - 2 * four.heat
    # The multiple of the virial, whose mean is known, that best cancels the energy's noise.
    swing = kept.virial - kept.virial.mean()
    weight = ((kept.energy - kept.energy.mean()) * swing).sum() / (swing**2).sum()
    others = xp.stack(
        [virials[0], kept.fever, kept.energy, late.energy, early.energy, kept.distance]
    )
    series = xp.concatenate([others, cooled, cooled - weight * (virials - d)])
    averages: Any = xp.stack(arrays.each(mean_and_error, series), axis=1)
    virial, temperature, raw, last, first, distance = map(Measurement._make, averages[:6])

    deficit = d - virial.value
    controlled = setup.virial_at_draws & (abs(deficit) < 4 * virial.stderr)
    weight = xp.where(controlled, weight, 0)
    chosen: Any = xp.where(controlled, averages[10:], averages[6:10])
    (value, noise), *stretches = map(Measurement._make, chosen)

    # Directions that are short of equilibrium owe the virial one each, and hold the distance.
    owed = xp.where(
        virial.stderr > VAGUE * d,
        xp.maximum(deficit, 0) + virial.stderr,
        deficit - 2 * virial.stderr - 2 * setup.precision * abs(value),
    )
    far = xp.maximum(FAR * setup.thermal_width**2, setup.bend_width**2)
    excused = kept.distance.mean() / xp.minimum(far, 1 / setup.localization)
    # Any other such direction may yet add half a nat, less what the control variate made up.
    missing = xp.maximum(deficit - virial.stderr - excused, 0) * xp.maximum(0.5 - weight, 0)
    drift, ahead, to_come = _drift(owed > 0, *stretches)
    value += ahead

    slots = xp.linspace(burn_in * used, xp.ceil(used) - 1, BLOCKS).astype(int)
    in_kept = (xp.arange(SLOTS) >= slots[0]) & (xp.arange(SLOTS) <= slots[-1])
    in_kept |= ~in_kept.any()  # before the first draw
    spreads, spread = (record.energies.std(axis, where=in_kept) for axis in (1, None))
    fields: dict[str, Any] = {
        # With no formula for a sampler's bias, the virial must vouch for it, and has noise too.
        "monte_carlo_error": _hypot(noise, 0 if setup.accounted_for else virial.stderr),
        "drift_error": _hypot(to_come, missing),
        "heat_error": _heat_error(kept, setup, virial, temperature, value),
        "mode_error": setup.mode_error,
        # Rounding inside the loss cannot be seen from here: trust half of the digits.
        "rounding_error": setup.rounding + np.finfo(dtype).eps ** 0.5 * abs(value),
        "heat": heat_in_energy(kept, data_share).mean(),
        "virial_ratio": Measurement(virial.value / d, virial.stderr / d),
        "explored": owed <= excused,
        "r_hat": r_hat(record.energies[:, slots]),
        "held": kept.distance.mean() * setup.localization,
        "lost": xp.where(setup.learned > 0, value / (setup.learned + setup.descent), 0),
        "effective_draws": xp.where(raw.stderr > 0, (spread / raw.stderr) ** 2, 0),
    }
    found = Diagnostics(**fields, data_share=data_share, drift=drift, burn_in=burn_in)
    # Spread is the slowest thing to settle, so no noise excuses a shortfall in it.
    settled = early.distance.mean() > 0.9 * late.distance.mean()
    settled &= burn_in * record.draws >= TUNING_DRAWS
    settled &= abs(first.value - last.value) < 2 * _hypot(first.stderr, last.stderr)
    # An error that is itself estimated would stop the run whenever it came out too small. It is
    # least to be trusted where chains seldom go far, as into the arms of a singularity.
    seldom = xp.where(owed > 0, 0, xp.nan_to_num(distance.stderr / distance.value) / EVEN_TRAVEL)
    margin = 0.25 + xp.minimum(LEAST_EFFECTIVE_DRAWS / fields["effective_draws"], 0.75) + seldom**4
    return _judge(value, found, spreads, spread, record.draws, margin.clip(0, 4), setup), settled


def _drift(settling: Any, half: Any, quarter: Any, eighth: Any) -> tuple[Measurement, Any, Any]:
    """The last change, the change to come that is added to the value, and the error left.

    What nears its limit as 1 / time has the last change to go, or a third of the last two. At
    equilibrium that is only an error, as far as it stands out from noise. Short of it, that part
    is expected, and any drift that the noise could hide is an error too.
    """
    xp = arrays.namespace(half)
    last = Measurement(half.value - quarter.value, _hypot(half.stderr, quarter.stderr))
    both = Measurement((half.value - eighth.value) / 3, _hypot(half.stderr, eighth.stderr) / 3)
    agree = settling & (abs(last.value - both.value) < 1.5 * last.stderr)
    rest, noise = xp.where(agree & (both.stderr < last.stderr), xp.array(both), xp.array(last))

    def beyond_noise(change: Any, error: Any) -> Any:
        return xp.sqrt(xp.maximum(change**2 - (1.5 * error) ** 2, 0))

    clear, recent = beyond_noise(rest, noise), beyond_noise(*last)
    # Two errors reach the limit of a diffusion too, which has 2.4 times the last change to go.
    doubt = (2.5 * xp.maximum(clear, recent) - clear) / 2
    doubt = _hypot(doubt, 1.25 * _hypot(abs(rest) - clear, noise))
    return last, xp.where(settling, xp.sign(rest) * clear, 0), xp.where(settling, doubt, recent)


def _judge(
    value: Any, found: Any, spreads: Any, spread: Any, draws: Any, margin: Any, setup: Setup
) -> Summary:
    """`spreads` are those of the energy in each chain, and `spread` is that over all.

    The run is done with `margin` times the Monte Carlo variance to spare.
    """
    xp = arrays.namespace(spreads)
    allowed, noise = setup.precision * xp.maximum(abs(value), LEAST_VALUE), found.monte_carlo_error
    # A regular model has one fit, wherever it starts and however little it has learned.
    matters, descent = ~(found.held < IDLE * value), setup.descent
    stakes, most = setup.learned + descent, abs(value) + 2 * noise
    stuck = spreads < 0.01 * xp.median(spreads)
    few = (found.effective_draws < LEAST_EFFECTIVE_DRAWS) | (found.r_hat > 1.1)
    moving = abs(found.drift.value) > 3 * found.drift.stderr
    far = (
        matters
        & (stakes < np.inf)
        & (descent > xp.clip(MOST_GAIN * stakes, most / 2, MOST_DESCENT * most))
    )
    scrambled = matters & ~far & (found.lost > MOST_LOST)
    problems = {
        "far from a minimum": far,
        "scrambled": scrambled,
        "not mixed": stuck.any() | (spreads.any() & few & (spread > allowed)),
        "still drifting": moving & (found.drift_error > allowed),
        "false plateau": ~found.explored,
        "overheated": found.explored & (found.heat_error > xp.maximum(0.9 * allowed, noise)),
        "mode not found": found.mode_error > xp.maximum(allowed, noise),
        "rounding": found.rounding_error > xp.maximum(0.7 * allowed, noise),
    }
    flagged = xp.array(list(problems.values())).any()
    curable = xp.array([problems[name] for name in CURED_BY_LENGTH]).any()
    floor = xp.array([allowed, found.heat_error / 2, found.rounding_error]).max()
    done = (enough := draws >= setup.least_draws) & xp.where(
        flagged,
        far | scrambled | ~curable & (_hypot(noise, found.drift_error) <= floor),
        _hypot(found.stderr, margin**0.5 * noise) <= allowed,
    )
    problems["out of steps"] = short = ~(done | enough & (found.stderr <= allowed))
    stuck_chain = xp.where(stuck.any(), stuck.argmax(), -1)
    return Summary(value, found.stderr, ~(flagged | short), done, problems, found, stuck_chain)


def _data_share(kept: Traces, prior_energy: Scalar) -> Any:
    """The loss's share a / (a + γ) of the curvature, averaged as gradient noise weighs it.

    A direction adds a / 2γ to the prior's energy and a / 2(a + γ) to the answer, so the share is
    one less their ratio. The answer depends on the share in turn, through the heat.
    """
    xp = arrays.namespace(kept)
    coldest = xp.maximum(kept.energy.mean() - kept.heat.mean(), 0)
    room = prior_energy - kept.noise_heat.mean()
    return xp.where(room > coldest, 1 - coldest / room, 0)


def _heat_error(
    kept: Traces, setup: Setup, virial: Measurement, temperature: Measurement, value: Any
) -> Any:
    if setup.adjusted:
        return 0.0
    error = HEAT_DOUBT * abs(kept.heat.mean()) + kept.possible_heat.mean()
    error += (abs(temperature.value) > 3 * temperature.stderr) * abs(temperature.value * value)
    excess: Any = (virial.value - setup.dimension) / 2  # on a quadratic, the bias of U
    if not setup.accounted_for:
        return error + (abs(excess) - virial.stderr).clip(0)
    return error + (excess > 2 * virial.stderr) * excess


def _hypot(first: Any, second: Any) -> Any:
    return (first * first + second * second) ** 0.5
