import contextlib
from unittest import mock

from jax._src import compiler


@contextlib.contextmanager
def compiled_programs(optimised=True):
    """The text of all that is compiled meanwhile: as one device runs it, or as JAX wrote it."""
    texts, plain = [], compiler.compile_or_get_cached

    def watched(backend, module, *rest, **named):
        written = str(module)
        executable = plain(backend, module, *rest, **named)
        texts.append(executable.hlo_modules()[0].to_string() if optimised else written)
        return executable

    with mock.patch.object(compiler, "compile_or_get_cached", watched):
        yield texts
