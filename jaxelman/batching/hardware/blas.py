"""Keep BLAS to one thread while we call LAPACK for one small matrix after another.

OpenBLAS shares even a small matrix among threads that wait by spinning. On a busy machine each
call then waits for a turn of the scheduler, and takes tens of times as long. The count of threads
belongs to the whole process, so it is put back as soon as the last of our calls has ended.
"""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import jax
import threadpoolctl

from ...core.contexts import evaluates_at_once
from ..batches import Batch
from .target import platform

Answer = TypeVar("Answer")

_LEAST_THREADED = 16  # OpenBLAS gives no smaller matrix to threads, so spare a short call the cost
_GAINS_FROM_THREADS = 512  # a single matrix larger than this


class _OneThread:
    """A context that several threads may be in at once."""

    def __init__(self):
        self.lock, self.entries, self.changed = threading.Lock(), 0, []

    def __enter__(self) -> None:
        with self.lock:
            for library in _libraries():
                if (count := library.num_threads) != 1:
                    self.changed.append((library, count))
                    library.set_num_threads(1)
            self.entries += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.entries -= 1
            while self.changed and not self.entries:
                library, count = self.changed.pop()
                library.set_num_threads(count)


_ONE_THREAD = _OneThread()


def with_one_blas_thread(batch: Batch, work: Callable[[], Answer]) -> Answer:
    """`work()`, finished under the limit if the members' matrices are of a size to need it."""
    pairs = zip(batch.arrays, batch.ranks, strict=True)
    cores = [array.shape[-rank:] for array, rank in pairs if rank]
    if max(map(max, cores), default=0) < _LEAST_THREADED or platform() != "cpu":
        return work()
    widest = max((min(core[-2:]) for core in cores if len(core) > 1), default=0)
    if (widest > _GAINS_FROM_THREADS and batch.size == 1) or not evaluates_at_once():
        return work()
    with _ONE_THREAD:
        return jax.block_until_ready(work())


@functools.cache
def _libraries() -> list[threadpoolctl.LibController]:
    import scipy.linalg  # noqa: F401  jaxlib may take its LAPACK from SciPy, but only on first use

    return threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
