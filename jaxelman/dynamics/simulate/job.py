"""The job that solves a batch, and the search for a history buffer (ring) that is large enough."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ...batching import jobs, tiles
from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.target import on_cpu
from ...batching.lockstep import Lockstep
from ...core.checks import is_concrete
from ...core.contexts import evaluates_at_once
from ...core.internals import any_across_vmap
from ...core.results import Reason
from .arguments import RunArguments, with_wanted
from .control import RunSettings
from .equations import UserFunction
from .past import ROWS, Past
from .tile import RunMode, RunOutcome, RunTile, step_flops

# A larger ring is slower to clear, so a small one is tried first. Under jit each size is compiled
# whether or not it is needed, so the last is for eager calls alone.
_CAPACITIES = 256, 4096, 65536
_SHARED_DELAY_CAPACITIES = 64, 4096, 65536
# The ring for a given step has room for its reserve and for some shorter steps, up to this size.
_GIVEN_STEP_SLACK, _GIVEN_STEP_BYTES = 1.25, 2**27
_TYPICAL_STEPS = 100.0  # as in the benchmarks; the length of a run must not change its chunks
_MOST_HOT_BYTES = 4096  # counts as a member's innermost loop, which reads a few senders at a time
# A tile takes the shortest step that any of its members needs. Over a range of delays or gains one
# wide tile took five times the steps of narrow ones. So an accelerator splits a batch into up to
# this many tiles, of at least this many lanes.
_MOST_TILES, _LEAST_LANES = 8, 256


def solve(mode: RunMode, batch: Batch, progress: bool | None = None) -> RunOutcome:
    """Solve every member, with no derivatives. The outcome's arrays start with the batch axes."""
    eager = evaluates_at_once()
    first, *larger = capacities(mode, batch, eager)

    def with_ring(capacity: int, batch: Batch) -> RunOutcome:
        job = _SimulationJob(mode._replace(capacity=capacity, least_capacity=0), sliced=eager)
        return jobs.run(job, batch, progress)

    def again(capacity: int, outcome: RunOutcome) -> RunOutcome:
        if mode.resumable:  # all members' rings are returned, so they must have one size
            return with_ring(capacity, batch)
        crowded = outcome.code == Reason.capacity_exceeded
        return _choose(crowded, with_ring(capacity, with_wanted(batch, crowded)), outcome)

    outcome = with_ring(first, batch)
    for capacity in larger:
        crowded = _any_crowded(outcome.code)
        if not eager:
            retry = functools.partial(again, capacity)
            outcome = jax.lax.cond(crowded, retry, lambda same: same, outcome)
        elif crowded:
            outcome = again(capacity, outcome)
        else:
            break
    return outcome


def _any_crowded(code: Array) -> Bool[Array, ""] | bool:
    if is_concrete(code):
        return bool((np.asarray(code) == int(Reason.capacity_exceeded)).any())
    return any_across_vmap((code == Reason.capacity_exceeded).any())


@bounded_jit()
def _choose(members: Bool[Array, "*batch"], new: RunOutcome, old: RunOutcome) -> RunOutcome:
    return jax.tree.map(lambda new, old: jnp.where(members.T, new.T, old.T).T, new, old)


def capacities(mode: RunMode, batch: Batch, eager: bool) -> list[int]:
    """The sizes of ring to try, in turn."""
    arguments = RunArguments(**batch.unpack())
    inherited = arguments.history.capacity if isinstance(arguments.history, Past) else 0
    if mode.capacity is not None:
        return [max(mode.capacity, inherited)]
    if arguments.delays.shape[-2:] == (1, 1):
        small, medium, large = _SHARED_DELAY_CAPACITIES
    else:
        small, medium, large = _CAPACITIES
    if mode.resumable and not eager:
        # A program returns one size of ring. A continued run keeps its own, so a loop can carry it.
        return [inherited or max(medium, mode.least_capacity)]
    sizes = inherited or small, medium, large if eager else medium
    return sorted({max(size, inherited, mode.least_capacity) for size in sizes})


def capacity_for_given_step(batch: Batch, settings: RunSettings, resumable: bool) -> int:
    """The ring that `step` or `max_step` needs to span the longest delay, or 0 if not known."""
    step = settings.max_step if settings.step is None else settings.step
    if step is None:
        return 0
    given = RunArguments(**batch.unpack())
    if not is_concrete((step, given.delays)):
        return 0
    delays = np.asarray(given.delays)
    if is_concrete(given.W):
        delays = np.where(np.asarray(given.W) != 0, delays, 0)
    if is_concrete(settings.ts) and not isinstance(given.history, UserFunction | Past):
        # A constant history takes no room.
        end = np.asarray(settings.ts)[-1]
        delays = np.minimum(delays, end) if resumable else np.where(delays < end, delays, 0)
    slots = min(
        _GIVEN_STEP_SLACK * float(delays.max()) / float(step),
        _GIVEN_STEP_BYTES / _slot_bytes(given),
    )
    return 1 << int(slots).bit_length()


@dataclasses.dataclass(frozen=True)
class _SimulationJob(jobs.AbstractJob):
    """Solve the wanted members with a ring of the mode's capacity.

    Under `jit` it is not `sliced`, since nothing could interrupt it and it would compile twice.
    """

    name = "simulate"
    mode: RunMode
    sliced: bool

    def cost(self, batch: Batch) -> jobs.Cost:
        given = RunArguments(**batch.unpack())
        *_, size, senders = given.W.shape
        answer = given.settings.ts.shape[-1] * size * given.W.dtype.itemsize
        if self.mode.resumable:
            answer += _ring_bytes(self.mode, given)
        shares_delay = given.delays.shape[-2:] == (1, 1)
        flops = step_flops(size, senders, shares_delay, in_vectors=given.delays.ndim == 2)
        return jobs.Cost(tiles.own_bytes(batch) + answer, _TYPICAL_STEPS * flops)

    def begin(self, batch: Batch) -> jobs.Work:
        lockstep = in_tiles(self.mode, batch)
        return lockstep.begin() if self.sliced else jobs.Work(lockstep.solve_at_once())

    @property
    def stages(self) -> tuple[Callable[[Batch, jobs.Work], jobs.Work], ...]:
        return (self._advance,) if self.sliced else ()

    def _advance(self, batch: Batch, work: jobs.Work) -> jobs.Work:
        return in_tiles(self.mode, batch).advance(work)


def in_tiles(mode: RunMode, batch: Batch) -> Lockstep:
    """The batch as tiles, with a ring of the mode's capacity."""

    def make(members: Array, wanted: Array) -> RunTile:
        given = RunArguments(**tiles.tile_of(batch, members))
        return RunTile(mode, given._replace(wanted=wanted), moving_arguments(mode, batch))

    wanted = jnp.asarray(batch.unpack()["wanted"])
    return Lockstep(make, batch.shape, lane_count(mode, batch), wanted)


def moving_arguments(mode: RunMode, batch: Batch) -> RunArguments | None:
    """Under differentiation, whether each array has a tangent."""
    return None if mode.moving is None else RunArguments(**batch.unpack(list(mode.moving)))


def lane_count(mode: RunMode, batch: Batch) -> int:
    """How many members take their steps together."""
    given = RunArguments(**batch.unpack())
    varies = RunArguments(**batch.unpack([math.prod(shape) > 1 for shape in batch.shapes]))
    clocks = varies.settings, varies.history if isinstance(varies.history, Past) else None
    # A ring's derivative must be on the steps of the ring itself, whatever failed beside it.
    returns_derivative_of_ring = mode.resumable and mode.moving is not None
    if any(jax.tree.leaves((clocks, varies.pattern))) or returns_derivative_of_ring:
        return 1
    # A step touches a small part of the ring, so it may be larger than the usual tile.
    sizes = min(4 * _slot_bytes(given), _MOST_HOT_BYTES), _ring_bytes(mode, given) // 4
    members = batch.size
    if not on_cpu():
        members = math.ceil(members / min(max(members // _LEAST_LANES, 1), _MOST_TILES))
        sizes = sizes[0], _ring_bytes(mode, given)
    if mode.moving is None:
        return tiles.lane_count(members, *sizes)
    with_copies = tiles.lane_count(2 * members, *sizes)
    return min(members, max(with_copies // 2, 1))


def _slot_bytes(given: RunArguments) -> int:
    return given.decay.shape[-1] * ROWS * given.W.dtype.itemsize


def _ring_bytes(mode: RunMode, given: RunArguments) -> int:
    assert mode.capacity is not None
    return mode.capacity * _slot_bytes(given)
