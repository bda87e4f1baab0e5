"""Run a job over a batch in the fastest way that the caller's context allows.

XLA runs a loop on one CPU core. So outside any transformation, chunks of the batch go to
threads. Inside one, the job is a single program, and `vmap` only adds an axis to its batch.
"""

import abc
import functools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from .batches import Batch
from .checks import is_concrete
from .tiles import on_cpu, select

_CHUNK_BYTES = 8 * 2**20  # small enough for the allocator to reuse, with no fresh pages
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
            rounds = math.ceil(size / (_CHUNK_BYTES * _cores()))
            return _run_in_threads(job, batch, math.ceil(count / (rounds * _cores())))
    return _run_eagerly(job, batch)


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
def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cores(), thread_name_prefix="jaxelman")


@functools.lru_cache(maxsize=256)
def _compiled(job: AbstractJob) -> tuple:
    # Compiler options are refused inside a caller's jit, so only this path has them.
    options = _CPU_OPTIONS if on_cpu() else None
    return (
        jax.jit(job.begin, compiler_options=options),
        jax.jit(job.finish, compiler_options=options, donate_argnums=1),
    )


def _run_eagerly(job: AbstractJob, batch: Batch) -> PyTree:
    begin, finish = _compiled(job)
    answer, pending, notes = begin(batch)
    if pending is not None and np.asarray(pending).any():
        return finish(batch, answer, pending, notes)
    return answer


def _run_in_threads(job: AbstractJob, batch: Batch, chunk: int) -> PyTree:
    shape, count, x64 = batch.shape, batch.size, jax.config.read("jax_enable_x64")
    host = batch.replace([np.asarray(array) for array in batch.arrays])
    # XLA reads aligned rows in place.
    chunk = min(count, chunk + -chunk % 16) if chunk > 64 else chunk
    wholes, lock = [], threading.Lock()

    def work(first: int) -> jax.tree_util.PyTreeDef:
        # The last chunk overlaps its neighbour, so that all share one compiled program.
        start = min(first, count - chunk)
        with jax.enable_x64(x64):
            answer = _run_eagerly(job, select(host, slice(start, start + chunk)))
        parts, structure = jax.tree.flatten(answer)
        with lock:
            if not wholes:
                wholes.extend(_aligned_empty((count, *p.shape[1:]), p.dtype) for p in parts)
        for whole, part in zip(wholes, parts, strict=True):
            whole[first : start + chunk] = np.asarray(part)[first - start :]
        return structure

    *_, structure = _pool().map(work, range(0, count, chunk))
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
