"""What each command of the command line computes."""

import inspect
from collections.abc import Callable
from typing import Any

from jslt.estimators.results import Result
from jslt.evidence.free_energy import free_energy_curve
from jslt.evidence.local_wbic import estimate_local_wbic, local_wbic_curve
from jslt.evidence.temperatures import temperature_curve
from jslt.evidence.wbic import estimate_wbic, wbic_curve
from jslt.geometry.dimension import effective_dimension
from jslt.geometry.report import dimension_report
from jslt.llc.estimate import estimate_llc
from jslt.training.checkpoints import llc_over_checkpoints
from jslt.workflows.problems import load_problem

FUNCTIONS = (
    estimate_llc,
    free_energy_curve,
    temperature_curve,
    dimension_report,
    llc_over_checkpoints,
)
SETTINGS = {name for f in FUNCTIONS for name in inspect.signature(f).parameters} - {"settings"}


def run(command: str, name: str, flags: dict[str, Any]) -> Result:
    """Flags override the problem's settings. Its settings for other commands are left aside."""
    local = flags.pop("local", False)
    problem = load_problem(name, bayesian=command in ("wbic", "free-energy") and not local)
    if unknown := set(problem) - SETTINGS:
        listed = ", ".join(sorted(SETTINGS - {"key"}))
        raise ValueError(f"{name} has unknown keys {sorted(unknown)}. It may have: {listed}.")

    given = set(flags) | set(problem) & {"checkpoints"}
    function = _choose(command, given, local or "prior" not in problem)
    taken = _arguments(function)
    if missing := taken & {"params", "prior"} - set(problem):
        raise ValueError(
            f"jslt {command} needs the problem's {missing.pop()}, and {name} has none."
        )
    if idle := set(flags) - taken:
        flag = "--" + min(idle).replace("_", "-")
        raise ValueError(f"{flag} does not apply here: this problem goes to {function.__name__}.")
    return function(**{key: value for key, value in (problem | flags).items() if key in taken})


def _choose(command: str, flags: set[str], local: bool) -> Callable[..., Result]:
    if command == "free-energy":
        return temperature_curve if "betas" in flags else free_energy_curve
    if command == "wbic" and "sizes" in flags:
        return local_wbic_curve if local else wbic_curve
    if command == "wbic":
        return estimate_local_wbic if local else estimate_wbic
    if command == "dimension":
        return effective_dimension if "z" in flags else dimension_report
    return llc_over_checkpoints if "checkpoints" in flags else estimate_llc


def _arguments(function: Callable[..., Result]) -> set[str]:
    names = set(inspect.signature(function).parameters)
    if "settings" in names:  # which go to estimate_llc; WBIC has an nβ of its own
        own_nbeta = function in (estimate_local_wbic, local_wbic_curve)
        names |= _arguments(estimate_llc) - ({"nbeta"} if own_nbeta else set())
    return names
