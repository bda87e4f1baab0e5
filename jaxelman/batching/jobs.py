"""Run a job on every member of a batch, in the fastest way that the caller's context allows.

A job works in slices of about a second at most. Outside `jit`, Python drives them: chunks of the
batch go to threads, Ctrl-C is heard between slices, and a stage is compiled only once a member
needs it. Inside `jit` the same slices are loops of one program, and `vmap` only adds a batch axis.
"""

import abc
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core.checks import is_concrete
from ..core.contexts import evaluates_at_once, standard_modes
from ..core.internals import is_reentrant
from ..core.progress import progress as progress_bar
from .batches import Batch
from .compiling.on_demand import update_on_demand
from .compiling.programs import bounded_jit, program, signature
from .hardware.blas import with_one_blas_thread
from .hardware.shards import on_own_devices
from .hardware.target import memory_bytes, on_cpu
from .hardware.threads import free_cores, in_threads, stop_if_cancelled
from .tiles import select

# A core does about this many operations on small arrays in half a second.
SLICE_FLOPS = 2**31
# Handing work to threads takes about as long as this many operations.
_MIN_THREADED_FLOPS = 2**21
# A chunk is small enough for the allocator to reuse its memory, with no fresh pages.
_CHUNK_BYTES = 4 * 2**20
# An accelerator may work on a few chunks at once, and needs room for tiles too.
_CHUNKS_IN_MEMORY = 8
FINISHED = 0


class Cost(NamedTuple):
    """Roughly what one member takes."""

    bytes: int  # of its own arguments and its answer
    flops: float  # of all its work, if it is a typical one
    first_flops: float | None = None  # of `begin`, if the stages do most of the work
    vectorises: bool = True  # if not, members gain nothing from sharing a chunk
    scratch: int = 0  # the bytes that it holds while a whole chunk is worked on at once


class Work(NamedTuple):
    """A job between two slices. The leading axes of `answer` are those of the batch."""

    answer: PyTree
    # The stage, from 1 upwards, that each member waits for, or FINISHED. The lowest runs first.
    # None if the job has no stages.
    stage: Int[Array, "*batch"] | None = None
    notes: PyTree = None  # whatever the next slice needs
    done: Float[Array, "*batch"] | None = None  # the share of its work that each member has done

    def waits_for(self, stage: int) -> Bool[Array, "*batch"]:
        return jnp.asarray(self.stage) == stage


class AbstractJob(abc.ABC):
    """A computation on each member of a batch. It is hashable, and compiled once for each value."""

    name: ClassVar[str] = "solving"  # for the progress bar
    # If `begin` leaves no more members of a chunk than this, each is solved alone, not in a tile.
    stragglers: ClassVar[int] = 0
    # The stages that take far longer to compile than to run, and get the quicker code generator.
    quickly_compiled: ClassVar[tuple[int, ...]] = ()

    @abc.abstractmethod
    def cost(self, batch: Batch) -> Cost:
        """What one member takes. The size of a chunk and the use of threads follow from it."""

    @abc.abstractmethod
    def begin(self, batch: Batch) -> Work:
        """The first slice, which is the only one for most members."""

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        """Stage k is `stages[k - 1]`. It does one more slice for the members that wait for it.

        It is called until none does, so it must return a `Work` of the same shapes.
        """
        return ()

    def as_one_program(self) -> "AbstractJob":
        """The job for a caller's `jit`, where it is never paused and so may need fewer stages."""
        return self

    def seldom_needs_stages(self, batch: Batch) -> bool:
        """If so, even a caller's `jit` compiles the stages only once a member needs them."""
        return False


@standard_modes
def run(job: AbstractJob, batch: Batch, progress: bool | None = None) -> PyTree:
    """The job's answer for each member. It cannot be differentiated."""
    return on_own_devices(_run, job, progress, batch)


def _run(job: AbstractJob, progress: bool | None, batch: Batch) -> PyTree:
    if not (is_concrete(batch.arrays) and evaluates_at_once()):
        return _run_traced(job, batch)
    count = batch.size
    with progress_bar(job.name, count, progress) as advance:
        chunk = _chunk_size(job.cost(batch), count) if count > 1 else count
        if chunk < count:
            return with_one_blas_thread(batch, lambda: _run_in_chunks(job, batch, chunk, advance))
        return with_one_blas_thread(batch, lambda: _run_slices(job, batch, advance)[0])


def most_in_memory(cost: Cost) -> int:
    """How many members a chunk may have on an accelerator."""
    return max(memory_bytes() // _CHUNKS_IN_MEMORY // max(cost.bytes + cost.scratch, 1), 1)


def _chunk_size(cost: Cost, count: int) -> int:
    """The size that makes all chunks equal, and gives each core the same number of them."""
    if not on_cpu():  # chunks pass through the host, so they are a last resort
        return math.ceil(count / math.ceil(count / most_in_memory(cost))) if cost.scratch else count
    if not cost.vectorises:
        return 1
    first_flops = cost.flops if cost.first_flops is None else cost.first_flops
    fewest = count * max(cost.bytes / _CHUNK_BYTES, first_flops / SLICE_FLOPS)
    if fewest <= 1 and count * cost.flops < _MIN_THREADED_FLOPS:
        return count
    rounds = max(math.ceil(fewest / free_cores()), 1)
    chunk = math.ceil(count / (rounds * free_cores()))
    # A multiple of 16 keeps each chunk aligned in memory, so that XLA reads it without a copy.
    return chunk + -chunk % 16 if chunk > 64 else chunk


def _begin(job: AbstractJob, batch: Batch) -> Work:
    return job.begin(batch)


def _resume(job: AbstractJob, stage: int, batch: Batch, work: Work) -> Work:
    return job.stages[stage - 1](batch, work)


def _run_slices(
    job: AbstractJob, batch: Batch, advance: Callable[[float], None], leave: int = 0
) -> tuple[PyTree, np.ndarray | tuple[()]]:
    """The answer, and the members that `begin` left unfinished if there are at most `leave`."""
    work: Work = program(_begin, (job,), signature(batch), True)(batch)
    left = () if work.stage is None else np.array(work.stage).ravel().nonzero()[0]
    if len(left) <= leave:
        return work.answer, left
    return _finish_slices(job, batch, work, advance).answer, ()


def _finish_slices(
    job: AbstractJob, batch: Batch, work: Work, advance: Callable[[float], None]
) -> Work:
    shapes, reported = signature(batch), 0.0
    while (stages := np.array(work.stage).ravel()).any():
        stop_if_cancelled()
        done = float(np.sum(stages == FINISHED if work.done is None else np.array(work.done)))
        advance(done - reported)
        reported = done
        stage = int(stages[stages != FINISHED].min())
        resume = program(_resume, (job, stage), shapes, True, (1,), stage in job.quickly_compiled)
        work = resume(batch, work)
    advance(-reported)  # the caller counts what is finished
    return work


def _run_in_chunks(
    job: AbstractJob, batch: Batch, chunk: int, advance: Callable[[float], None]
) -> PyTree:
    """Give the chunks to threads, and gather their answers in arrays on the host."""
    shape, count = batch.shape, batch.size
    host = batch.replace([*map(on_host, batch.arrays)])
    wholes, structures, lock = [], [], threading.Lock()

    def solve(first: int, size: int = chunk) -> None:
        # The last chunk overlaps its neighbour, so that all share one compiled program.
        start = min(first, count - size)
        members = select(host, slice(start, start + size))
        leave = job.stragglers if size > 2 * job.stragglers else 0
        answer, left = _run_slices(job, members, advance, leave)
        parts, structure = jax.tree.flatten(answer)
        with lock:
            if not wholes:
                structures.append(structure)
                wholes.extend(_aligned_empty((count, *p.shape[1:]), p.dtype) for p in parts)
        for whole, part in zip(wholes, parts, strict=True):
            whole[first : start + size] = np.asarray(part)[first - start :]
        for index in left:
            if start + index >= first:
                solve(start + index, 1)

    sample = select(host, slice(0, chunk))
    together = on_cpu() and _is_reentrant(
        job, signature(sample), tuple(a.dtype for a in sample.arrays)
    )
    for _ in in_threads(solve, range(0, count, chunk), together):
        advance(chunk)
    shaped = [whole.reshape(shape + whole.shape[1:]) for whole in wholes]
    return structures[0].unflatten(jax.device_put(shaped, may_alias=True))


def on_host(array: Array | np.ndarray) -> Array | np.ndarray:
    """NumPy cuts chunks far sooner than JAX, but has no dtype for random keys."""
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)


@functools.lru_cache(maxsize=256)
def _is_reentrant(job: AbstractJob, shapes: tuple, dtypes: tuple[Hashable, ...]) -> bool:
    structure, sizes = shapes
    batch = structure.unflatten(map(jax.ShapeDtypeStruct, sizes, dtypes))
    return is_reentrant(program(_begin, (job,), shapes, True).lower(batch))


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@bounded_jit(static=2)
@standard_modes
def _whole_program(job: AbstractJob, defers_stages: bool, batch: Batch) -> PyTree:
    job = job.as_one_program()
    go_on = functools.partial(_each_stage, job, batch)
    if defers_stages or job.seldom_needs_stages(batch):
        go_on = functools.partial(update_on_demand, _each_stage, job, batch)
    work = job.begin(batch)
    if work.stage is not None:
        work = jax.lax.while_loop(lambda work: ~work.waits_for(FINISHED).all(), go_on, work)
    return work.answer


def _each_stage(job: AbstractJob, batch: Batch, work: Work) -> Work:
    """Go through the stages once, and repeat each while it is the lowest that is waited for."""

    def is_next(number: int, work: Work) -> Array:
        stages = jnp.asarray(work.stage)
        return jnp.any(stages == number) & jnp.all((stages == FINISHED) | (stages >= number))

    for number, stage in enumerate(job.stages, 1):
        waits = functools.partial(is_next, number)
        work = jax.lax.while_loop(waits, functools.partial(stage, batch), work)
    return work


def _run_traced(job: AbstractJob, batch: Batch) -> PyTree:
    # Under a plain vmap each member would be a tile of its own, and would wait for the slowest.
    # Outside `jit` only the rule below runs. JAX still traces this, so leave the stages out of it.
    is_eager = evaluates_at_once()
    whole = jax.custom_batching.custom_vmap(lambda batch: _whole_program(job, is_eager, batch))
    axes = len(batch.shape)

    @whole.def_vmap
    def _(size: int, in_batched: list, batch: Batch) -> tuple[PyTree, PyTree]:
        arrays = [
            jnp.expand_dims(array, range(1, 2 + axes - len(own))) if mapped else array
            for array, own, mapped in zip(
                batch.arrays, batch.shapes, in_batched[0].arrays, strict=True
            )
        ]
        answer = run(job, batch.replace(arrays))
        return answer, jax.tree.map(lambda _: True, answer)

    return whole(batch)
