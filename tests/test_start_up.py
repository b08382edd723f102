"""Programs that are compiled ahead are the very ones that the run then calls."""

import threading
from collections import Counter

import numpy as np
import pytest
from jax._src import compiler

import jslt
from tests.known import KEY, regression, squared_error

FIT, DATA = regression(53, 3)  # shapes that no other test has compiled
CALLS = {
    "move": lambda: jslt.estimate_llc(squared_error, FIT, DATA, key=KEY, localization=1),
    "smc_step": lambda: jslt.estimate_wbic(
        squared_error, jslt.normal_prior(np.zeros(3)), DATA, key=KEY
    ),
}


@pytest.mark.parametrize("name", ["move", pytest.param("smc_step", marks=pytest.mark.slow)])
def test_the_largest_program_is_compiled_once_and_in_another_thread(name, monkeypatch):
    plain, seen, caller = compiler.compile_or_get_cached, Counter(), threading.current_thread()

    def counted(backend, module, *arguments, **named):
        if module.operation.attributes["sym_name"].value == f"jit_{name}":
            seen[threading.current_thread() is caller] += 1
        return plain(backend, module, *arguments, **named)

    monkeypatch.setattr(compiler, "compile_or_get_cached", counted)
    assert CALLS[name]().reliable
    assert seen == {False: 1}
