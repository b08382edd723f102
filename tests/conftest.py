import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")

# Most tests spend longer compiling than running. Workers and child processes inherit all of this.
os.environ |= {
    "XLA_FLAGS": "--xla_backend_optimization_level=1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
}
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jax")
)
gc.set_threshold(200_000)  # tracing makes many objects and little garbage

# The hub's client overflows on a timeout of over 24 days, which some set to mean "no limit".
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 10**6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(10**6)


@pytest.fixture
def accelerator(monkeypatch):
    """Take the plans and the paths of a GPU with 256 MiB. The programs still run on the CPU."""
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("jslt.core.memory.device_capacity", lambda: 2**28)
