"""Run tasks here or on an executor, and hand back each one as it ends."""

import collections
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any


def check_executor(executor: Any) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For Dask, pass client.get_executor(pure=False)."
        )
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise ValueError(
            "JAX hangs in a forked process. Make the pool with "
            "mp_context=multiprocessing.get_context('spawn')."
        )


class Tasks:
    """Iterate for `(task, future)` pairs. More tasks may be added meanwhile."""

    def __init__(
        self, function: Callable[[Any], Any], tasks: Iterable[Any], executor: Executor | None
    ) -> None:
        self.function, self.executor = function, executor
        self.waiting = collections.deque(tasks)
        self.running: dict[Future[Any], Any] = {}
        self.ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    def add(self, tasks: list[Any]) -> None:
        self.waiting.extendleft(reversed(tasks))

    def __iter__(self) -> Iterator[tuple[Any, Future[Any]]]:
        while self.waiting or self.running:
            if self.waiting and self.ended.empty():
                future = self._start(task := self.waiting.popleft())
                self.running[future] = task
                future.add_done_callback(self.ended.put)
            else:
                future = self.ended.get()
                yield self.running.pop(future), future

    def _start(self, task: Any) -> Future[Any]:
        if self.executor is not None:
            return self.executor.submit(self.function, task)
        future: Future[Any] = Future()
        future.set_result(self.function(task))
        return future

    def stop(self) -> list[Any]:
        """Cancel what is left, and return the results that had come in meanwhile."""
        done = [future for future in self.running if not future.cancel() and future.done()]
        self.running.clear()
        return [f.result() for f in done if not f.cancelled() and f.exception() is None]
