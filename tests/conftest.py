import os
import tempfile
from importlib.metadata import version

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")

# Most tests spend longer compiling than running. Workers and child processes inherit all of this.
if "JSLT_TESTS" not in os.environ:
    flags = ["--xla_backend_optimization_level=1"]
    if version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    CACHE = tempfile.TemporaryDirectory()
    os.environ |= {
        "JSLT_TESTS": "1",
        "XLA_FLAGS": " ".join(flags),
        "JAX_COMPILATION_CACHE_DIR": CACHE.name,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
