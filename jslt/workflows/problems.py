"""Find the problem that a command line names."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PARTS = ("loss_fn", "params", "data")
SETTINGS = (
    "nbeta",
    "localization",
    "mask",
    "precision",
    "max_steps",
    "chains",
    "batch_size",
    "sampler",
)


def load_problem(name: str) -> dict[str, Any]:
    """The arguments of `estimate_llc` for `digits` or for `module:attribute`."""
    if name == "digits":
        if not all(map(importlib.util.find_spec, ("flax", "sklearn"))):
            raise ValueError(
                'digits needs the examples extra. In a clone, run: pip install ".[examples]"'
            )
        name = "jslt.workflows.digits:problem"
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise ValueError(f"The problem must be digits or module:function, not {name!r}.")

    module = _import(module_name)
    if not hasattr(module, attribute):
        raise ValueError(f"{module_name} has nothing called {attribute!r}.")
    problem = getattr(module, attribute)
    problem = problem() if callable(problem) else problem

    if isinstance(problem, tuple | list) and len(problem) in (2, 3):
        problem = dict(zip(PARTS, problem, strict=False))
    if not (
        isinstance(problem, Mapping) and callable(problem.get("loss_fn")) and "params" in problem
    ):
        raise ValueError(f"{name} must return (loss_fn, params, data), or a dict with those keys.")
    if unknown := set(problem) - {*PARTS, *SETTINGS}:
        raise ValueError(
            f"{name} has unknown keys {sorted(unknown)}. Settings: {', '.join(SETTINGS)}."
        )
    return dict(problem)


def _import(name: str) -> Any:
    """A module by its dotted name, also from the working directory, or by its file's path."""
    folder = Path.cwd()
    if name.endswith(".py"):
        path = Path(name).resolve()
        if not path.is_file():
            raise ValueError(f"There is no file {name}.")
        folder, name = path.parent, path.stem
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports
        raise ValueError(f"There is no module {name!r} in {folder} or on Python's path.") from None
