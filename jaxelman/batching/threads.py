"""Run a job over a batch in the fastest way that the caller's context allows.

XLA runs a loop on one CPU core. So outside any transformation, chunks of the batch go to
threads. Inside one, the job is a single program, and `vmap` only adds an axis to its batch.
"""

import abc
import functools
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..core.checks import is_concrete
from .batches import Batch
from .tiles import on_cpu, select

_CHUNK_BYTES = 4 * 2**20  # small enough for the allocator to reuse, with no fresh pages
_MIN_THREADED_BYTES = 2**18
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Every core is busy already, so splitting a tile's operations among them only costs time.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class AbstractJob(abc.ABC):
    """A computation on each member of a batch. It is hashable, and compiled once for each value.

    Its answer is a pytree of arrays whose leading axes are those of the batch.
    """

    # If no more members of a chunk are left than this, each is solved again alone, not in a tile.
    stragglers: ClassVar[int] = 0

    @abc.abstractmethod
    def member_bytes(self, batch: Batch) -> int:
        """Roughly the size of one member's own arguments and answer."""

    @abc.abstractmethod
    def begin(self, batch: Batch) -> tuple[PyTree, Bool[Array, "*batch"] | None, PyTree]:
        """Return the answer, the members that are left for `finish` or None, and notes for it."""

    def finish(
        self, batch: Batch, answer: PyTree, pending: Bool[Array, "*batch"], notes: PyTree
    ) -> PyTree:
        """Complete the answer. An eager call compiles this only once a member needs it."""
        return answer


def run(job: AbstractJob, batch: Batch) -> PyTree:
    """The job's answer for each member. It cannot be differentiated."""
    if not (is_concrete(batch.arrays) and _evaluates_at_once()):
        return _run_traced(job, batch)
    count = batch.size
    if count > 1 and on_cpu():
        size = count * job.member_bytes(batch)
        if size > _MIN_THREADED_BYTES:
            rounds = math.ceil(size / (_CHUNK_BYTES * core_count()))
            return _run_in_threads(job, batch, math.ceil(count / (rounds * core_count())))
    return _run_eagerly(job, batch)[0]


def compiler_options() -> dict[str, Any] | None:
    """For a program that runs on each core. They are refused inside a caller's `jit`."""
    return _CPU_OPTIONS if on_cpu() else None


def is_reentrant(program: jax.stages.Lowered) -> bool:
    """Whether threads may run a program at once. Batched LAPACK calls could then deadlock."""
    return not re.search(r'lapack_.*num_batch_dims = "[1-9]', program.as_text())


def in_threads(work: Callable[[Any], Any], items: Iterable, together: bool) -> Iterator:
    """`map`, on all cores if `together`, and in the caller's precision."""
    x64 = jax.config.read("jax_enable_x64")

    def task(item: Any) -> Any:
        with jax.enable_x64(x64):
            return work(item)

    return _pool().map(task, items) if together else map(work, items)


def is_transformed() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or another JAX transformation."""
    return jax.extend.core.get_opaque_trace_state() != _plain_trace_state()


@functools.cache
def _plain_trace_state() -> object:
    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state()


def _evaluates_at_once() -> bool:
    """True under a bare `grad` or `vmap` too, but not under `jit`, even for constants."""
    return not is_transformed() or is_concrete(jnp.zeros(()) + 1)


@functools.cache
def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # A spare thread keeps XLA's cores fed while another copies its results.
    return ThreadPoolExecutor(core_count() + 1, thread_name_prefix="jaxelman")


@functools.lru_cache(maxsize=256)
def _compiled(job: AbstractJob) -> tuple:
    options = compiler_options()
    return (
        jax.jit(job.begin, compiler_options=options),
        jax.jit(job.finish, compiler_options=options, donate_argnums=1),
    )


@functools.lru_cache(maxsize=256)
def _is_reentrant(job: AbstractJob, structure: Any, types: tuple) -> bool:
    return is_reentrant(_compiled(job)[0].lower(structure.unflatten(types)))


def _run_eagerly(job: AbstractJob, batch: Batch, leave: int = 0) -> tuple[PyTree, Iterable[int]]:
    """The answer, and the members that are unfinished because there are at most `leave`."""
    begin, finish = _compiled(job)
    answer, pending, notes = begin(batch)
    left = () if pending is None else np.asarray(pending).ravel().nonzero()[0]
    return (finish(batch, answer, pending, notes), ()) if len(left) > leave else (answer, left)


def _run_in_threads(job: AbstractJob, batch: Batch, chunk: int) -> PyTree:
    shape, count = batch.shape, batch.size
    host = batch.replace([np.asarray(array) for array in batch.arrays])
    # XLA reads aligned rows in place.
    chunk = min(count, chunk + -chunk % 16) if chunk > 64 else chunk
    wholes, lock = [], threading.Lock()

    def work(first: int, size: int = chunk) -> Any:
        # The last chunk overlaps its neighbour, so that all share one compiled program.
        start = min(first, count - size)
        members = select(host, slice(start, start + size))
        leave = job.stragglers if size > 2 * job.stragglers else 0
        answer, left = _run_eagerly(job, members, leave)
        parts, structure = jax.tree.flatten(answer)
        with lock:
            if not wholes:
                wholes.extend(_aligned_empty((count, *p.shape[1:]), p.dtype) for p in parts)
        for whole, part in zip(wholes, parts, strict=True):
            whole[first : start + size] = np.asarray(part)[first - start :]
        for index in left:
            if start + index >= first:
                work(start + index, 1)
        return structure

    arrays, structure = jax.tree.flatten(select(host, slice(0, chunk)))
    types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    *_, structure = in_threads(work, range(0, count, chunk), _is_reentrant(job, structure, types))
    shaped = [whole.reshape(shape + whole.shape[1:]) for whole in wholes]
    return structure.unflatten(jax.device_put(shaped, may_alias=True))


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@functools.partial(jax.jit, static_argnums=0)
def _whole_program(job: AbstractJob, batch: Batch) -> PyTree:
    answer, pending, notes = job.begin(batch)
    return answer if pending is None else job.finish(batch, answer, pending, notes)


def _run_traced(job: AbstractJob, batch: Batch) -> PyTree:
    # Under a plain vmap each member would be a tile of its own, and would wait for the slowest.
    program = jax.custom_batching.custom_vmap(lambda batch: _whole_program(job, batch))
    axes = len(batch.shape)

    @program.def_vmap
    def _(size: int, in_batched: list, batch: Batch) -> tuple[PyTree, PyTree]:
        arrays = [
            jnp.expand_dims(array, range(1, 2 + axes - len(own))) if mapped else array
            for array, own, mapped in zip(
                batch.arrays, batch.shapes, in_batched[0].arrays, strict=True
            )
        ]
        answer = run(job, batch.replace(arrays))
        return answer, jax.tree.map(lambda _: True, answer)

    return program(batch)
