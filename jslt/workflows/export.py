"""Estimates in other tools' formats."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from jslt.estimators.averages import Measurement
from jslt.estimators.llc import BURN_IN
from jslt.estimators.traces import stretched
from jslt.llc.result import LLCEstimate

if TYPE_CHECKING:
    import xarray


def to_datatree(estimate: LLCEstimate) -> "xarray.DataTree":
    """The traces in ArviZ's layout, with the burn-in under `warmup_posterior`. Needs xarray.

    Gauges that are read once a window are repeated for each of its draws.
    """
    import xarray

    chains, draws = estimate.traces.energy.shape
    record = xarray.Dataset(
        {
            name: (("chain", "draw"), stretched(series, draws))
            for name, series in estimate.traces._asdict().items()
        },
        coords={"chain": range(chains), "draw": range(draws)},
    )
    first = int(BURN_IN * draws)
    sampled = ["energy", "distance"]
    summary = {
        name: getattr(estimate, name) for name in ("value", "stderr", "nbeta", "localization")
    }
    return xarray.DataTree.from_dict(
        {
            "/": xarray.Dataset(attrs=summary | {"reliable": int(estimate.reliable)}),
            "posterior": record[sampled].isel(draw=slice(first, None)),
            "sample_stats": record.drop_vars(sampled).isel(draw=slice(first, None)),
            "warmup_posterior": record[sampled].isel(draw=slice(first)),
        }
    )


def to_json(estimate: LLCEstimate) -> dict[str, Any]:
    """Everything but the traces, as strict JSON values: null stands for NaN and infinity."""
    settings = vars(estimate.settings) | {"sampler": type(estimate.settings.sampler).__name__}
    fields = vars(estimate) | {"reliable": estimate.reliable, "settings": settings}
    del fields["traces"]
    return _plain(fields)


def _plain(value: Any) -> Any:
    if isinstance(value, Measurement):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
