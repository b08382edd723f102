"""Save a run between two looks, so that it can go on to the very same answer."""

import dataclasses
from typing import Any

import jax

from jslt.core.trees import PyTree
from jslt.io.checkpoints import Checkpoint, Offer, Snapshot
from jslt.io.fingerprints import Fingerprint, fingerprint, of_loss
from jslt.llc import anchors
from jslt.llc.measure import measure
from jslt.llc.result import LLCEstimate
from jslt.llc.run import Run
from jslt.runtime.driver import Report
from jslt.runtime.mapper import gather
from jslt.runtime.target import Target
from jslt.samplers.kinetic import AnchoredState
from jslt.stats import traces

NUMBERS = (  # the fields of a run that are stored as they are
    *("axes", "center_energy", "refinable", "grid_rounding", "inner_rounding", "gradients"),
    *("next_look", "next_refit", "cooled_at"),
)
TREES = ("origin", "mode", "tuning", "record")  # and those that are stored as their leaves


def identity(asked: dict[str, Any], target: Target, chains: int | None) -> Fingerprint:
    plain = dataclasses.replace(target.given, baseline=None, heavy=None)
    problem = {"params": (target.center, target.frozen.arrays), "data": plain.data}
    planned: dict[str, Any] = {"chains": chains, "batch_size": target.batch_size} if chains else {}
    planned |= {"mask": target.frozen.picks}
    planned |= {"labels": "own" if target.own_labels else None, "units": target.units}
    named = asked | problem | planned | dict.fromkeys(["progress", "max_steps", "precision"])
    return fingerprint(named) | of_loss(plain, target.center)


def measure_from(file: Checkpoint, run: Run, report: Report) -> LLCEstimate:
    def go_on(saved: Snapshot | None, offer: Offer) -> LLCEstimate:
        def save(now: Run) -> None:
            if now.resumable:
                offer(lambda: _snapshot(now), last=not now.can_go_on)

        return measure(_restored(run, saved) if saved else run, report, save)[0]

    return file.resume({"max_steps": run.max_steps, "precision": float(run.setup.precision)}, go_on)


def _snapshot(run: Run) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in NUMBERS},
        **{name: jax.device_get(jax.tree.leaves(getattr(run, name))) for name in TREES},
        "chains": jax.tree.leaves(gather(run.chains or [])),
        "traces": [traces.join(run.traces)] if run.traces else [],
        "heavy": run.target.posterior.heavy,
        "shortlisted": run.target.shortlisted,
        "anchored": any(isinstance(chain.state, AnchoredState) for chain in run.chains or []),
    }


def _restored(run: Run, saved: dict[str, Any]) -> Run:
    """A fresh start shows the trees' structure and layout, and the saved leaves then fill them."""
    run = run.exact() if run.target.shortlisted and not saved["shortlisted"] else run
    run = anchors.anchored(run) if saved["anchored"] and run.sampler is None else run
    run = run._replace(axes=saved["axes"])
    run = run._replace(mode=run.mode._replace(position=run.plan.origin))
    meshed, fresh = run.mapper.meshed, run.started()

    def filled(name: str, like: PyTree) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(like), saved[name])

    def placed(leaf: Any, model: Any) -> Any:
        on_device = isinstance(model, jax.Array)
        return jax.device_put(leaf, model.sharding if meshed else None) if on_device else leaf

    fields = {name: saved[name] for name in NUMBERS}
    for name in TREES:
        fields[name] = jax.tree.map(placed, filled(name, getattr(run, name)), getattr(run, name))
    assert fresh.chains is not None
    chains = run.mapper.split(filled("chains", fresh.chains[0]), upload=not meshed)
    target = run.target.rebased(fields["origin"])
    fields["refinable"] |= run.max_steps > saved["effort"]["max_steps"]
    return (
        run._replace(
            **fields,
            chains=jax.tree.map(placed, chains, fresh.chains) if meshed else chains,
            target=target.with_posterior(heavy=jax.device_put(saved["heavy"])),
            traces=tuple(saved["traces"]),
        )
        .tuned(most_gradients=run.tuning.most_gradients)
        .advanced(0)
    )
