"""Find the problem that a command line names."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jslt import zoo
from jslt.posteriors.priors import Prior

EXAMPLES = {
    "regression": lambda: zoo.linear_regression(5),
    "tanh": lambda: zoo.tanh_network(2),
    "reduced-rank": lambda: zoo.reduced_rank(2, 2, 2, rank=1),
}
EXAMPLE_ROWS = 1000
BUILT_IN = ", ".join(["digits", *EXAMPLES])


def load_problem(name: str, bayesian: bool) -> dict[str, Any]:
    """Keyword arguments, from a built-in name or from `module:attribute`.

    They hold `params` or `prior`. `bayesian` says which an example of the zoo should give.
    """
    if name in EXAMPLES:
        model = EXAMPLES[name]()
        start = {"prior": model.prior} if bayesian else {"params": model.truth}
        data = model.data(jax.random.key(0), EXAMPLE_ROWS)
        return {"loss_fn": model.loss_fn, "data": data} | start
    if name == "digits":
        if not all(map(importlib.util.find_spec, ("flax", "sklearn"))):
            raise ValueError(
                'digits needs the examples extra. In a clone, run: pip install ".[examples]"'
            )
        name = "jslt.workflows.digits:problem"
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise ValueError(f"The problem must be {BUILT_IN} or module:function, not {name!r}.")

    module = _import(module_name)
    if not hasattr(module, attribute):
        raise ValueError(f"{module_name} has nothing called {attribute!r}.")
    problem = getattr(module, attribute)
    problem = problem() if callable(problem) else problem

    if isinstance(problem, tuple | list) and len(problem) in (2, 3):
        second = "prior" if isinstance(problem[1], Prior) else "params"
        problem = dict(zip(("loss_fn", second, "data"), problem, strict=False))
    if not (
        isinstance(problem, Mapping)
        and callable(problem.get("loss_fn"))
        and {"params", "prior"} & set(problem)
    ):
        raise ValueError(
            f"{name} must return (loss_fn, params, data), (loss_fn, prior, data), or a dict with "
            "those keys."
        )
    return {"data": None} | dict(problem)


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
