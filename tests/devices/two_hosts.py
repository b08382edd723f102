"""One of two processes that share a model. Run by test_devices.py."""

import json
import sys
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax._src.lib import _jax
from jax.sharding import AxisType, NamedSharding

import jslt


def main(address, rank):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # Left alone, the collectives would look up this host's name and listen on that address.
    on_loopback = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        mesh = jax.make_mesh((2,), ("hosts",), (AxisType.Auto,))

    def split(array):
        layout = NamedSharding(mesh, jax.P("hosts"))
        return jax.make_array_from_callback(array.shape, layout, array.__getitem__)

    def loss_fn(w, x):
        return 0.5 * (x @ w) ** 2

    x = np.random.default_rng(0).normal(size=(200, 10)).astype("float32")
    weights = split(np.zeros(10, "float32"))
    assert not weights.is_fully_addressable
    settings = {"nbeta": 30, "localization": 3, "precision": 0.1, "chains": 2}
    estimate = jslt.estimate_llc(loss_fn, weights, split(x), key=jax.random.key(0), **settings)
    curvature = 30 * np.linalg.eigvalsh(x.T @ x / len(x))
    found = {name: getattr(estimate, name) for name in ("value", "stderr", "reliable")}
    print(json.dumps(found | {"answer": float((curvature / (curvature + 3)).sum() / 2)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
