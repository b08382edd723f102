import ast
import subprocess
import sys
from pathlib import Path

import jslt

LAYERS = [
    *["algebra", "data", "posteriors", "curvature", "zoo", "samplers", "chains", "estimators"],
    *["tuning", "annealing", "storage", "llc", "responses", "training", "evidence", "geometry"],
    *["sweeps", "workflows"],
]


def test_imports_point_downwards():
    root = Path(jslt.__file__).parent
    assert {path.parent.name for path in root.glob("*/*.py")} == set(LAYERS)
    for path in root.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jslt."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(path.parent.name), (
                    path
                )


def test_import_leaves_optional_packages_alone():
    late = {
        "equinox",
        "flax",
        "huggingface_hub",
        "matplotlib",
        "orbax",
        "scipy.stats",
        "sklearn",
        "sympy",
        "xarray",
    }
    code = f"import sys; from jslt import *; print({late} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
