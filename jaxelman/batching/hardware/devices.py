"""Share a batch that is too large for one call among cores, accelerators and hosts.

Each chunk is a call of its own on one core or device, so none waits for another. Several hosts take
the chunks in rounds, and exchange their answers after each. The CPU devices of one host are the
same cores, and count as one.
"""

import itertools
import math
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Int, PyTree

from ..batches import Batch
from ..jobs import SLICE_FLOPS, Cost, most_in_memory
from ..tiles import select
from .target import on_cpu, platform
from .threads import core_count, in_threads, stop_if_cancelled

Indices = Int[np.ndarray, " members"]
MemberArrays = Sequence[Array | np.ndarray]  # those that all members share stay on the host
Answers = dict[str, np.ndarray]  # each with a first axis of members
Solve = Callable[[range], Iterator[tuple[Indices, Answers]]]
Keep = Callable[[Indices, Answers], None]


class _ChunkLimits(NamedTuple):
    """The most that a core or an accelerator takes at a time."""

    members: int
    bytes: int
    flops_a_second: float


# A core runs whole tiles at about four times the pace that a slice allows for.
_CPU_LIMITS = _ChunkLimits(2**15, 2**23, 8 * SLICE_FLOPS)
_ACCELERATOR_LIMITS = _ChunkLimits(2**20, 2**28, 512 * SLICE_FLOPS)
_FULL_TILE = 32  # fewer members than this would leave the vector registers half empty
_GUESSED_MEMBERS = 256  # the most whose cost is a guess: a call's overhead is then still small
_CHUNKS_A_DEVICE = 2  # an accelerator starts on the next chunk while the host keeps the last


def chunk_size(cost: Cost, count: int, seconds: float, is_guess: bool = False) -> int:
    """The size of equal chunks that take about `seconds` at most. Every host gets the same."""
    limits = _CPU_LIMITS if on_cpu() else _ACCELERATOR_LIMITS
    most = min(
        _GUESSED_MEMBERS if is_guess and on_cpu() else limits.members,
        max(limits.bytes // max(cost.bytes, 1), _FULL_TILE),
        max(int(seconds * limits.flops_a_second / max(cost.flops, 1)), 1),
    )
    most = most if on_cpu() else min(most, most_in_memory(cost))
    workers = _worker_count() * jax.process_count()
    rounds = math.ceil(count / (most * workers))
    return _as_on_first_host(max(math.ceil(count / (rounds * workers)), min(most, _FULL_TILE)))


def rounded_up(size: int) -> int:
    """Whole vectors, so that large chunks of like size share a program."""
    return size + -size % 16 if size > 256 else size


def map_members(
    function: Callable[..., PyTree], batch: Batch, members: Indices, *others: np.ndarray
) -> PyTree[np.ndarray]:
    """`function(arrays, *others)` for some members, by a `vmap` that is not compiled.

    So a job that `function` runs sees them as one batch, and still works in slices.

    Args:
        function: It gets one member's arrays, and that member's row of each of the `others`.
        batch: All the members, on the host.
        members: Flat indices into it.
        others: Arrays with a row for each of those.
    """
    is_run = (np.diff(members) == 1).all()  # then no array is copied
    arrays = select(batch, slice(members[0], members[-1] + 1) if is_run else members).arrays
    axes = [0 if math.prod(shape) > 1 else None for shape in batch.shapes]
    mapped = jax.vmap(function, (axes, *[0] * len(others)), axis_size=len(members))
    answers: PyTree[Array] = mapped(arrays, *others)
    return jax.tree.map(np.asarray, answers)


def spread(
    work: Solve,
    keep: Keep,
    chunks: Sequence[range],
    types: dict[str, jax.ShapeDtypeStruct],
    reentrant: bool,
) -> None:
    """Work through chunks everywhere, and give every host all the answers as they come.

    Args:
        work: Yields the members of a chunk with their answers, at once or a few at a time.
        keep: Gets what `work` yields, perhaps in another thread.
        chunks: Ranges of flat indices.
        types: The answers for one member.
        reentrant: Whether threads on a CPU may call `work` at once.
    """
    if jax.process_count() == 1:
        _on_this_host(work, keep, chunks, reentrant)
        return
    hosts, share = jax.process_count(), _as_on_first_host(_worker_count())
    for first in range(0, len(chunks), hosts * share):
        taken = chunks[first : first + hosts * share]
        own = [np.fromiter(itertools.chain(*taken[host::hosts]), int) for host in range(hosts)]
        answers = {
            name: np.zeros((max(map(len, own)), *one.shape), one.dtype)
            for name, one in types.items()
        }
        collect = _collector(own[jax.process_index()], answers)
        _on_this_host(work, collect, taken[jax.process_index() :: hosts], reentrant)
        gathered = multihost_utils.process_allgather(answers)
        for host, members in enumerate(own):
            rows = {name: gathered[name][host, : len(members)] for name in types}
            keep(members, rows)


def is_first_host() -> bool:
    return jax.process_index() == 0


def wait_for_hosts() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxelman")


def _collector(own: Indices, whole: Answers) -> Keep:
    def collect(members: Indices, answers: Answers) -> None:
        places = np.searchsorted(own, members)
        for name, values in answers.items():
            whole[name][places] = values

    return collect


def _on_this_host(work: Solve, keep: Keep, chunks: Sequence[range], reentrant: bool) -> None:
    free = queue.SimpleQueue()
    for device in _accelerators() * _CHUNKS_A_DEVICE:
        free.put(device)

    def finish(chunk: range) -> None:
        stop_if_cancelled()
        for members, answers in work(chunk):
            keep(members, answers)

    def finish_on_a_free_device(chunk: range) -> None:
        device = free.get()
        try:
            with jax.default_device(device):
                finish(chunk)
        finally:
            free.put(device)

    task = finish if on_cpu() else finish_on_a_free_device
    # A lone chunk stays in this thread, where its jobs have all the cores.
    together = len(chunks) > 1 and (reentrant or platform() != "cpu")
    for _ in in_threads(task, chunks, together):
        pass


def _accelerators() -> list:
    return [] if on_cpu() else jax.local_devices(backend=platform())


def _worker_count() -> int:
    return len(_accelerators()) or core_count()


def _as_on_first_host(count: int) -> int:
    if jax.process_count() == 1:
        return count
    return int(multihost_utils.broadcast_one_to_all(np.int32(count)))
