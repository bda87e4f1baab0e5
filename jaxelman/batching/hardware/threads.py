"""Work on every CPU core. XLA runs a loop on one core, so each needs a thread of ours."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import TypeVar

from ...core.contexts import in_present_settings

Item = TypeVar("Item")
Done = TypeVar("Done")

# How long an interrupted call waits for the slices that are running, which XLA cannot stop.
_LAST_SLICE_SECONDS = 3
_worker = threading.local()


@functools.cache
def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_cores() -> int:
    """The cores that `in_threads` would use from this thread. A worker has only its own."""
    return 1 if hasattr(_worker, "cancelled") else core_count()


def in_threads(
    work: Callable[[Item], Done], items: Iterable[Item], together: bool
) -> Iterator[Done]:
    """`map`, on all cores if `together`, under the caller's JAX settings.

    After Ctrl-C or an error, waiting items are dropped, and running ones end at their next
    `stop_if_cancelled`.
    """
    if not together or hasattr(_worker, "cancelled"):  # a worker must not wait for its own pool
        yield from map(work, items)
        return
    cancelled = threading.Event()

    @in_present_settings
    def task(item: Item) -> Done:
        _worker.cancelled = cancelled
        return work(item)

    waiting = []
    try:
        waiting.extend(_pool().submit(task, item) for item in items)
        waiting.reverse()
        while waiting:
            done = waiting[-1].result()
            waiting.pop()
            yield done
    finally:
        cancelled.set()
        wait([future for future in waiting if not future.cancel()], _LAST_SLICE_SECONDS)


def stop_if_cancelled() -> None:
    """Call this between slices of long work. Only the main thread hears Ctrl-C by itself."""
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise CancelledError


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # A spare thread keeps XLA's cores fed while another copies its results.
    return ThreadPoolExecutor(core_count() + 1, thread_name_prefix="jaxelman")
