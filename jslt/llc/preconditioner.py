"""What the host does for the tuned samplers: it refits the preconditioner, and finds heavy rows."""

import itertools
import math

import jax.numpy as jnp
import numpy as np

from jslt.core.streams import is_sampled
from jslt.llc.length_scales import nudged
from jslt.llc.low_rank import REACH, curvature
from jslt.llc.run import Run
from jslt.runtime.mapper import Groups, gather
from jslt.runtime.target import OUTLIER
from jslt.samplers.adaptation import LangevinAdaptation

SURPRISE = 3.0  # how much stiffer one chain may find a direction than the others do
MOST_GROWTH = 10.0  # of an axis in one refit, so that chains can show where its flatness ends
ROWS_PER_WEIGHT = 6  # a Hessian from fewer rows would have false flat directions
SIDE_BY_SIDE = 2**22  # activations, of the gradients that are taken at once for a Hessian
RARE = 16  # batches in a pass, from which a window may well miss a row


def restarted(run: Run, positions: Groups | None = None) -> Run:
    """Start the chains in new coordinates. Langevin's must first be calibrated in them."""
    if isinstance(run.tuning.adaptation, LangevinAdaptation):
        run = _with_heavy_rows(run).tuned(calibrations=np.clip(run.max_steps // 100, 1, 6))
    return run.started(positions)


def refitted(run: Run) -> Run:
    """Whiten the mean of the Hessian at several chains, if the budget can spare the cost."""
    target, chains, adaptation = run.target, run.mapper.chains, run.tuning.adaptation
    assert adaptation is not None
    assert isinstance(run.axes, np.ndarray)
    sites = min(chains + 1, 3 if isinstance(adaptation, LangevinAdaptation) else 8)
    count = min(math.ceil(ROWS_PER_WEIGHT * target.dimension / target.batch_size), target.per_pass)
    if (cost := 2 * target.dimension * sites * count) > run.steps_left * chains / 16:
        return run._replace(next_refit=0)
    plan, positions, settled = run.plan, gather(run.positions()), False
    at = np.vstack([positions, plan.origin])[:sites]
    nudges = np.tile(REACH * np.eye(target.dimension, dtype=at.dtype), (sites, 1))
    places = at.repeat(target.dimension, axis=0)
    size, room = target.batch_size, SIDE_BY_SIDE / (target.batch_size * target.activations)
    lanes = max(k for k in range(1, 65) if 2 * len(places) % k == 0 and k <= max(room, 1))
    found = curvature(run.mapper.key, plan.sampled, places, nudges, size, count, lanes)
    hessians = np.asarray(found).reshape(sites, target.dimension, -1) / REACH
    if np.isfinite(hessians).all():
        values, vectors = np.linalg.eigh(_metric(hessians, run.axes, target.localization))
        settled = bool(values[0] > 0.5 and values[-1] < 2)
        stretch = np.maximum(values, MOST_GROWTH**-2) ** -0.5
        moved = (np.vstack([positions, run.mode.position]) @ vectors / stretch).astype(at.dtype)
        positions, mode = moved[:-1], run.mode._replace(position=moved[-1])
        run = run._replace(axes=run.axes @ vectors * stretch, mode=mode)
    # Ever rarer, so that the kept half of a run sees one change at most: a preconditioner that
    # follows the chains biases them.
    now = int(run.tuning.windows)
    due = (8 if settled else now + 1) if now < 4 else now * (8 if settled else 2)
    run = run.tuned(adaptation=adaptation.refitted(positions, run.least_curvature))
    return restarted(run.spending(cost)._replace(next_refit=due), run.mapper.split(positions))


def _metric(hessians: np.ndarray, axes: np.ndarray, localization: float) -> np.ndarray:
    """With the least curvature, added in every direction, by which the other sites predict each.

    Around a singularity the stiff directions turn as the chains move. The floor then grows until
    no direction is stretched that could become stiff.
    """
    hessians = (hessians.astype(float) + hessians.mT) / 2
    others, inverse = (hessians.sum(axis=0) - hessians) / (len(hessians) - 1), np.linalg.inv(axes)
    floor = np.linalg.eigvalsh(inverse.T @ (hessians / SURPRISE - others) @ inverse).max()
    values, vectors = np.linalg.eigh(hessians.mean(axis=0))
    return vectors * np.abs(values) @ vectors.T + max(localization, floor) * axes.T @ axes


def _with_heavy_rows(run: Run) -> Run:
    """A row of high leverage is in too few batches for the tuning to see, and upsets those."""
    target, origin, seed = run.target, run.plan.origin, int(run.tuning.windows)
    if not RARE <= target.per_pass <= run.steps_left / 16 or is_sampled(target.posterior.data):
        return run
    nudges = itertools.product((run.width, -run.width), (seed, ~seed))
    losses = [target.losses(run.weights(nudged(origin, *how))) for how in nudges]
    rises = target.nbeta * abs(np.mean(losses, 0, float) - np.asarray(target.posterior.baseline))
    order, room = np.argsort(-np.nan_to_num(rises, posinf=0)), math.ceil(target.batch_size / 8)
    usual = rises[order[target.batch_size // 8 :]].mean()
    # In a batch, a rise of half its size doubles a direction's curvature.
    new = order[rises[order] > max(OUTLIER * usual, target.batch_size / 4)].tolist()
    known = [] if target.posterior.heavy is None else target.posterior.heavy.tolist()
    if rows := [row for row in dict.fromkeys(known + new) if row >= 0]:
        target = target.with_posterior(heavy=jnp.asarray(np.int32((rows + [-1] * room)[:room])))
    # Four passes with no gradient cost about one with.
    return run._replace(target=target).spending(target.per_pass)
