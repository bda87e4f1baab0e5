"""The job that finds the Lyapunov exponents of a batch of delayed networks.

Each member has a step size and a number of steps of its own, so they take turns in one buffer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ....batching import jobs
from ....batching.batches import Batch
from ....batching.hardware.target import launch_flops
from ....batching.tiles import own_bytes, tile_of, where_lanes
from ....core.checks import Numbers, as_argument, as_count, float_dtype, is_concrete, require
from ....core.contexts import standard_modes
from ....core.results import Reason
from ....models.delayed import AbstractDelayedNetwork, require_delayed
from ...simulate.arguments import FunctionOfTime, RunArguments, as_batch, as_capacity, as_settings
from ...simulate.simulate import Run, end_of
from ...simulate.tile import RunMode
from .adams import ORDER, DelayedSystem
from .attempts import (
    Attempt,
    DelayedAverager,
    DelayedSpectrum,
    RunLengths,
    TangentRun,
    TangentWindow,
    first_attempt,
)

History = Numbers | FunctionOfTime | Run

# Default durations, in time scales: for about two digits of a chaotic exponent, and for its sign.
_SCALES, SCALES_FOR_A_SIGN = 4096, 1024
_MOST_COUNT = 256
# The default buffer has this many entries, within these limits on its rows. Indices have 32 bits.
_BUFFER_ENTRIES, _FEWEST_ROWS, _MOST_ROWS, _MOST_ENTRIES = 2**24, 2**8, 2**18, 2**30
_STEP_FLOPS, _STEP_KERNELS = 8000, 16  # what starting a step's operations costs
_TYPICAL_STEPS = 2**16
_FOREVER = 1e30  # the end of the run, as far as `simulate`'s checks are concerned


class ChaosTest(NamedTuple):
    """Whether each run is chaotic, and its leading exponent. A failed run has False and NaN."""

    is_chaotic: Bool[Array, "*batch"]
    exponent: Float[Array, "*batch"]


@standard_modes
def detect_chaos(
    network: AbstractDelayedNetwork,
    history: History,
    inputs: Numbers | FunctionOfTime | None = None,
    duration: ArrayLike | None = None,
) -> ChaosTest:
    """Whether a tangent keeps growing along a run that neither rests nor diverges."""
    job, batch = _task(network, history, inputs, duration, None, 1, None, SCALES_FOR_A_SIGN)
    found = jobs.run(job, batch if is_concrete(batch) else jax.lax.stop_gradient(batch))
    return ChaosTest(found.is_chaotic, found.exponents[..., 0])


def delayed_spectrum(
    network: AbstractDelayedNetwork,
    history: History,
    inputs: Numbers | FunctionOfTime | None,
    duration: ArrayLike | None,
    transient: ArrayLike | None,
    count: int,
    capacity: int | None,
    progress: bool | None,
) -> DelayedSpectrum:
    """The leading exponents, for `lyapunov`. Differentiating them raises."""
    job, batch = _task(network, history, inputs, duration, transient, count, capacity, _SCALES)
    return jobs.run(job, batch.replace([*map(_without_derivative, batch.arrays)]), progress)


def _without_derivative(array: Array | np.ndarray) -> Array | np.ndarray:
    return array if is_concrete(array) else _refuse_tangent(array)


@jax.custom_jvp
def _refuse_tangent(array: Array) -> Array:
    return array


@_refuse_tangent.defjvp
def _(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "lyapunov has no derivative for a delayed network; differentiate simulate, or pass the "
        "arguments through jax.lax.stop_gradient"
    )


def _task(
    network: AbstractDelayedNetwork,
    history: History,
    inputs: Numbers | FunctionOfTime | None,
    duration: ArrayLike | None,
    transient: ArrayLike | None,
    count: int,
    capacity: int | None,
    scales: int,
) -> tuple["_DelayedLyapunovJob", Batch]:
    """Check the arguments."""
    require_delayed(network)
    if as_count("count", count) > _MOST_COUNT:
        raise ValueError(f"count is {count}, but it must be at most {_MOST_COUNT}")
    row = network.size * (count + 1)
    capacity = as_capacity(capacity) or min(_BUFFER_ENTRIES // row, _MOST_ROWS)
    capacity = max(capacity, _FEWEST_ROWS)
    if capacity * row > _MOST_ENTRIES:
        raise ValueError(
            f"{count} tangents of {network.size:,} neurons over {capacity:,} steps do not fit in "
            f"{_MOST_ENTRIES:,} numbers; lower count or capacity"
        )
    dtype = float_dtype(network, history, inputs)
    settings = as_settings([_FOREVER], None, None, None, None, None, 1, dtype)
    start = end_of(history, settings.ts) if isinstance(history, Run) else history
    batch = as_batch(network, start, None, inputs, settings)

    def length(name: str, value: ArrayLike | None, test: Callable, expected: str) -> ArrayLike:
        time = np.full((), np.nan, dtype) if value is None else as_argument(name, value, (), dtype)
        if time.ndim:
            raise ValueError(f"{name} has shape {time.shape}, but one number was expected")
        if value is not None:
            require(name, time, test, expected)
        return (np if is_concrete(time) else jnp).broadcast_to(time, batch.shape)

    lengths = RunLengths(
        length("duration", duration, lambda time: time > 0, "positive"),  # pyright: ignore
        length("transient", transient, lambda time: time >= 0, "zero or more"),  # pyright: ignore
    )
    activation = network.activation if network.activation.is_built_in else None
    mode = RunMode(activation, resumable=True, capacity=capacity, least_capacity=0)
    return _DelayedLyapunovJob(mode, count, capacity, scales), batch.extend("lengths", lengths)


class _Turn(NamedTuple):
    """Where the job stands."""

    member: Int[Array, ""]
    has_attempt: Bool[Array, ""]
    has_run: Bool[Array, ""]
    share: Float[Array, ""]  # of its attempt that the member has done
    attempt: Attempt
    run: TangentRun


@dataclasses.dataclass(frozen=True)
class _DelayedLyapunovJob(jobs.AbstractJob):
    """Its notes are a `_Turn`."""

    name: ClassVar[str] = "lyapunov"

    mode: RunMode
    count: int
    capacity: int
    scales: int

    def cost(self, batch: Batch) -> jobs.Cost:
        return jobs.Cost(own_bytes(batch), _TYPICAL_STEPS * self._step_flops(batch))

    def _step_flops(self, batch: Batch) -> int:
        given = batch.unpack()
        links, delays = (math.prod(given[name].shape[-2:]) for name in ("W", "delays"))
        reads = ORDER * max(delays, given["decay"].shape[-1])
        return max(_STEP_FLOPS, launch_flops(_STEP_KERNELS)) + (self.count + 1) * (
            links + 8 * reads
        )

    def begin(self, batch: Batch) -> jobs.Work:
        decay = batch.unpack()["decay"]
        size, dtype, no = decay.shape[-1], decay.dtype, jnp.bool(False)
        attempt = Attempt.blank(size, self.count, dtype)
        run = TangentRun.blank(self.capacity, size, self.count, dtype)
        answer = jax.tree.map(lambda a: jnp.broadcast_to(a, batch.shape + a.shape), attempt.found)
        turn = _Turn(jnp.int32(0), no, no, jnp.zeros((), dtype), attempt, run)
        return self._work(batch, answer, turn)

    @property
    def stages(self) -> tuple[Callable[[Batch, jobs.Work], jobs.Work], ...]:
        return (self._go_on,)

    def _work(self, batch: Batch, answer: DelayedSpectrum, turn: _Turn) -> jobs.Work:
        members = jnp.arange(batch.size).reshape(batch.shape)
        stage = jnp.where(members < turn.member, jobs.FINISHED, 1).astype(jnp.int8)
        return jobs.Work(answer, stage, turn, jnp.clip(turn.member - members + turn.share, 0, 1))

    def _go_on(self, batch: Batch, work: jobs.Work) -> jobs.Work:
        def unfinished(carry: tuple) -> Array:
            _, turn, steps_left = carry
            return (turn.member < batch.size) & (steps_left > 0)

        steps = jnp.int32(max(jobs.SLICE_FLOPS // self._step_flops(batch), 1))
        take_turn = functools.partial(self._take_turn, batch)
        answer, turn, _ = jax.lax.while_loop(
            unfinished, take_turn, (work.answer, work.notes, steps)
        )
        return self._work(batch, answer, turn)

    def _take_turn(self, batch: Batch, carry: tuple[DelayedSpectrum, _Turn, Array]) -> PyTree:
        """Take the present member to the end of its window, or of the slice."""
        answer, turn, steps_left = carry
        given = tile_of(batch, turn.member[None])
        lengths = RunLengths(*(each[0] for each in given.pop("lengths")))
        system = DelayedSystem.of(self.mode, RunArguments(**given))
        attempt = jax.lax.cond(
            turn.has_attempt,
            lambda: turn.attempt,
            lambda: first_attempt(system, lengths, self.count, self.scales),
        )
        averager = DelayedAverager.of(system, lengths, attempt, self.scales, self.capacity)
        run = averager.begun(turn.run, ~turn.has_run)
        until = averager.next_check(run)

        def goes_on(carry: tuple[TangentRun, Array]) -> Array:
            run, steps_left = carry
            return (run.done < until) & run.is_finite & (steps_left > 0)

        def interval(carry: tuple[TangentRun, Array]) -> tuple[TangentRun, Array]:
            run, steps_left = carry
            later = averager.after_interval(run, jnp.minimum(until, run.done + steps_left))
            return later, steps_left - (later.done - run.done) - averager.adams.rows // 8

        run, steps_left = jax.lax.while_loop(goes_on, interval, (run, steps_left))
        is_checked = (run.done >= until) | ~run.is_finite
        attempt, is_new = where_lanes(is_checked, averager.judged(run), (attempt, False))
        window = where_lanes(is_checked, TangentWindow.empty(run.state.x), run.window)

        found, has_failed = attempt.found, attempt.found.code != Reason.success
        is_finished = has_failed | ~jnp.isnan(found.exponents).any()
        found = found._replace(
            exponents=jnp.where(has_failed, jnp.nan, -jnp.sort(-found.exponents))
        )
        index = jnp.unravel_index(turn.member, batch.shape)
        answer = jax.tree.map(lambda whole, own: whole.at[index].set(own), answer, found)
        share = jnp.where(is_finished, 0, run.done / (averager.total + 1)).astype(turn.share.dtype)
        has_run = ~(is_finished | is_new)
        run = run._replace(window=window)
        return (
            answer,
            _Turn(turn.member + is_finished, ~is_finished, has_run, share, attempt, run),
            steps_left,
        )
