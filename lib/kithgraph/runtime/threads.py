"""Run tasks on the driver's threads. Kernels, NumPy and Arrow release the GIL."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextvars import copy_context
from typing import TypeVar

from kithgraph.runtime import session
from kithgraph.runtime.blas import limit_blas_threads

T = TypeVar("T")
U = TypeVar("U")

_thread_state = threading.local()


@limit_blas_threads()
def run_on_threads(task: Callable[[T], U], task_inputs: Sequence[T]) -> list[U]:
    """Return `task` of each of `task_inputs`, in order, computed by a thread pool.

    After an error or Ctrl-C, the other tasks stop at their next item.
    """
    if len(task_inputs) <= 1:
        return list(map(task, task_inputs))
    cancel_event = threading.Event()
    pool = ThreadPoolExecutor(
        session.get_driver_core_count(),
        initializer=setattr,
        initargs=(_thread_state, "cancel_event", cancel_event),
    )
    with pool:
        try:
            futures = [
                pool.submit(copy_context().run, task, task_input) for task_input in task_inputs
            ]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            cancel_event.set()
            pool.shutdown(cancel_futures=True)


def check_not_cancelled(item: T) -> T:
    """Return `item`, or raise `CancelledError` if this thread's task has been cancelled."""
    if hasattr(_thread_state, "cancel_event") and _thread_state.cancel_event.is_set():
        raise CancelledError
    return item
