"""`lyapunov`: the mean rates at which nearby runs part, and their derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.shards import on_own_devices
from ...batching.jobs import FINISHED, AbstractJob, Cost, Work, run
from ...batching.plan import TilePlan, cost_of_steps, plan_tiles
from ...batching.tiles import lanes_of, tile_of, update_in_tiles
from ...core.checks import Numbers, as_count, float_dtype
from ...core.contexts import is_transformed, standard_modes
from ...core.results import Reason, Result, fill_failures, warn_of_failures
from ...models.base import AbstractNetwork
from ...models.delayed import AbstractDelayedNetwork
from ...models.traced import trace_network
from ..arguments import NetworkLike, as_network, as_start, require_dense_jacobian, state_size
from ..orbits.implicit import shielded
from ..simulate.arguments import FunctionOfTime
from ..system import PeriodicSystem, State
from .averaging import CHAOTIC_GROWTH, Averager, Frame, Span, Sums
from .delayed.exponents import History, delayed_spectrum

_PERIODS, _DELAYED_COUNT = 1000, 4  # the defaults
_MAX_PERIODS = 2**30  # they are counted in 32 bits
# A step with its tangents and their QR costs about this many plain steps for each tangent.
_TANGENT_COST = 3
_MAX_TILED_DERIVATIVE = 8  # states; a tile's products of more are slow to transpose and to compile


@standard_modes
def lyapunov(
    network: NetworkLike | AbstractDelayedNetwork,
    history: History | None = None,
    periods: int | None = None,
    *,
    inputs: Numbers | FunctionOfTime | None = None,
    duration: ArrayLike | None = None,
    count: int | None = None,
    transient: ArrayLike | None = None,
    start: PyTree | None = None,
    capacity: int | None = None,
    fill: ArrayLike | None = None,
    progress: bool | None = None,
) -> Float[Array, "*batch count"]:
    """The Lyapunov exponents of a run, largest first. A positive one on an attractor means chaos.

    Call `lyapunov(network, inputs, periods)` for a discrete network under a periodic input. Its
    exponents are per step. Their derivatives are those of the finite average. In chaos they hold
    the run's states fixed, and so measure how the Jacobians along this one run change.

    Call `lyapunov(network, history, duration=...)` for a delayed network. Its exponents are per
    unit of time, and differentiating them raises an error.

    Args:
        network: Any network. Its batch axes broadcast with those of the other arguments.
        history: A delayed network's, as for `simulate`. A discrete network's inputs go here.
        periods: Discrete only: how many periods to average over, 1,000 by default.
        inputs: For a discrete network one period of the input, (..., N, r). For a delayed one a
            constant (..., n) or a JAX function of one time, if it has any.
        duration: Delayed only: the time to average over. The default is 4,096 times the longest
            delay or the slowest neuron's response, or less if that takes millions of steps.
        count: How many exponents: by default all of a discrete network, and 4 of a delayed one.
            The leading one alone is far cheaper.
        transient: How many periods, or how much time, to discard first. The default is a quarter of
            what is averaged, and at least 32 of the longest delay.
        start: Discrete only: the state to run from, if not rest.
        capacity: Delayed only: how many steps the history buffer holds. They must span the longest
            delay.
        fill: What a failed member holds in place of NaN.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        The exponents. A direction that the network wipes out has minus infinity, and a member
        whose run fails holds NaN.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        assert np.allclose(je.lyapunov(neuron, [[1.0]]), np.log(0.5))
        ```
    """
    if isinstance(network, AbstractDelayedNetwork):
        _refuse(
            "a delayed network, which takes a history and a duration", periods=periods, start=start
        )
        if history is None:
            raise TypeError("history is missing, but a delayed network needs one")
        count = _DELAYED_COUNT if count is None else count
        found = delayed_spectrum(
            network, history, inputs, duration, transient, count, capacity, progress
        )
        exponents, code = found.exponents, found.code
    else:
        _refuse("a discrete network, which takes periods", duration=duration, capacity=capacity)
        if (history is None) == (inputs is None):
            raise TypeError("a discrete network needs its inputs once, and takes no history")
        drive = history if inputs is None else inputs
        periods = _PERIODS if periods is None else periods
        exponents = _discrete_spectrum(network, drive, periods, count, transient, start, progress)
        has_failed = jnp.isnan(jax.lax.stop_gradient(exponents)[..., 0])
        code = jnp.where(has_failed, Reason.diverged, Reason.success)
    warn_of_failures("lyapunov", Result(code))
    return exponents if fill is None else fill_failures(exponents, code == Reason.success, fill)


def _refuse(kind: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"{name} is not for {kind}")


def _discrete_spectrum(
    network: NetworkLike,
    inputs: PyTree,
    periods: int,
    count: int | None,
    transient: ArrayLike | None,
    start: PyTree | None,
    progress: bool | None,
) -> Float[Array, "*batch count"]:
    network = as_network(network)
    dtype = float_dtype(network, inputs, start)
    inputs, size = network.as_inputs(inputs, dtype), state_size(network)
    if count is None:
        require_dense_jacobian("the whole spectrum", network, "give a count of exponents")
    count = size if count is None else as_count("count", count)
    if count > size:
        raise ValueError(f"count is {count}, but the state has only {size} entries")
    periods = as_count("periods", periods)
    transient = periods // 4 if transient is None else as_count("transient", transient, 0)
    if max(periods, transient) > _MAX_PERIODS:
        raise ValueError(f"periods and transient may be at most {_MAX_PERIODS:,} each")
    batch = Batch.of(
        network=(trace_network(network, inputs), None),
        inputs=(inputs, 2),
        start=(as_start(network, start, dtype), 1),
    )
    period = inputs.shape[-2]
    job = _LyapunovJob(size, period, count, Span.of(period, transient, periods))
    if is_transformed():
        return on_own_devices(_exponents, job, batch)
    return run(job, batch, progress)


@dataclasses.dataclass(frozen=True)
class _LyapunovJob(AbstractJob):
    """Its notes are the blocks that are done, and each member's `Sums` and `Frame`."""

    name: ClassVar[str] = "lyapunov"

    size: int
    period: int
    count: int
    span: Span
    sliced: bool = True

    @property
    def block_steps(self) -> int:
        """The plain steps that cost as much as a block."""
        return self.span.block * self.period * _TANGENT_COST * self.count

    def as_one_program(self) -> Self:
        return dataclasses.replace(self, sliced=False)

    def cost(self, batch: Batch) -> Cost:
        steps = self.block_steps
        return cost_of_steps(batch, self.size, self.count + 3, steps * self.span.blocks, steps)

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        return (self._go_on,) if self.sliced else ()

    def plan(self, batch: Batch) -> TilePlan:
        return plan_tiles(batch, self.size, 1, matrices=int(self.count > 1))

    def averager(
        self, lanes: int, network: AbstractNetwork, inputs: Array, start: State
    ) -> Averager:
        start = jnp.broadcast_to(start, (self.size, lanes))
        return Averager(PeriodicSystem.of(network, inputs), self.span, self.count, start)

    def begin(self, batch: Batch) -> Work:
        plan = self.plan(batch)

        def begin_tile(record: PyTree, **tile: PyTree) -> tuple[PyTree, bool]:
            averager = self.averager(lanes_of(record), **tile)
            sums = averager.lead_in()
            frame = averager.frame(sums.state, plan.per_slice(self.size))
            if self.sliced:
                return (sums, frame), False
            return averager.exponents(_blocks(averager, sums, frame, 0, self.span.blocks)), False

        def blank(*shape: int) -> Array:
            return jnp.zeros((*batch.shape, *shape), batch.unpack()["inputs"].dtype)

        n, count = self.size, self.count
        if not self.sliced:
            return Work(update_in_tiles(begin_tile, batch, blank(count), plan.lanes))
        sums = Sums(
            blank(n), blank(n, count), blank(count + 1), blank(count + 1), blank(count), blank()
        )
        record = update_in_tiles(begin_tile, batch, (sums, Frame(blank(n), blank(n))), plan.lanes)
        return Work(blank(count), jnp.ones(batch.shape, jnp.int8), (jnp.int32(0), *record), blank())

    def _go_on(self, batch: Batch, work: Work) -> Work:
        plan, (done, sums, frame) = self.plan(batch), work.notes
        tiles = math.ceil(batch.size / plan.lanes)
        until = jnp.minimum(
            done + min(plan.per_slice(self.block_steps * tiles), self.span.blocks), self.span.blocks
        )

        def go_on(record: tuple, **tile: PyTree) -> tuple[tuple, bool]:
            averager, (_, sums, frame) = self.averager(lanes_of(record), **tile), record
            sums = _blocks(averager, sums, frame, done, until)
            return (averager.exponents(sums), sums, frame), False

        exponents, *record = update_in_tiles(go_on, batch, (work.answer, sums, frame), plan.lanes)
        stage = jnp.full(batch.shape, jnp.where(until < self.span.blocks, 1, FINISHED), jnp.int8)
        share = jnp.full(batch.shape, until / self.span.blocks, exponents.dtype)
        return Work(exponents, stage, (until, *record), share)


def _blocks(
    averager: Averager, sums: Sums, frame: Frame, first: Array | int, until: Array | int
) -> Sums:
    return jax.lax.fori_loop(first, until, lambda k, sums: averager.block(sums, k, frame), sums)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exponents(job: _LyapunovJob, batch: Batch) -> Array:
    return run(job, batch)


@_exponents.defjvp
@standard_modes
def _exponents_jvp(
    job: _LyapunovJob, primals: tuple[Batch], tangents: tuple[Batch]
) -> tuple[Array, Array]:
    exponents = _exponents(job, *primals)
    # One more tangent shows whether the last exponent is half of a complex pair.
    wider = dataclasses.replace(job, count=min(job.count + 1, job.size))
    return exponents, _exponent_tangents(wider, *primals, *tangents, exponents)[..., : job.count]


@bounded_jit(static=1)
def _exponent_tangents(job: _LyapunovJob, batch: Batch, change: Batch, known: Array) -> Array:
    """Differentiate the average itself: small networks as one tile, and others under `vmap`."""
    steps = job.span.periods * job.period

    def of_tile(known: Array, **tile: PyTree) -> Array:
        lanes, success = known.shape[-1], ~jnp.isnan(known[0])
        is_chaotic = known[0] * steps > CHAOTIC_GROWTH
        averager = job.averager(lanes, **shielded(tile, success))
        sums = averager.lead_in()
        frame = job.averager(lanes, **jax.lax.stop_gradient(tile)).frame(
            jax.lax.stop_gradient(sums.state), job.plan(batch).per_slice(job.size)
        )

        @jax.checkpoint
        def block(sums: Sums, index: Array) -> tuple[Sums, None]:
            return averager.block(sums, index, _harmless(frame, known), is_chaotic), None

        sums = jax.lax.scan(block, sums, jnp.arange(job.span.blocks))[0]
        return shielded(averager.exponents(sums), success)

    def of_member(**arguments: PyTree) -> Array:
        def with_lane(leaf: PyTree) -> PyTree:
            return leaf[..., None] if isinstance(leaf, jax.Array) else leaf

        return of_tile(**jax.tree.map(with_lane, arguments))[:, 0]

    def exponents(batch: Batch) -> Array:
        members = batch.extend("known", jax.lax.stop_gradient(known))
        if batch.size <= 1 or job.size > _MAX_TILED_DERIVATIVE:
            return members.map(of_member)
        return of_tile(**tile_of(members, jnp.arange(batch.size))).T.reshape(*batch.shape, -1)

    values, slopes = jax.jvp(exponents, (batch,), (change,))
    # The two of a complex pair swap their growth back and forth, and only its sum has a derivative.
    # So exponents that the run is too short to tell apart share the mean of their derivatives.
    apart = ~(-jnp.diff(values, prepend=jnp.inf) * steps < 1)
    group = jnp.cumsum(apart, -1)
    together = (group[..., None] == group[..., None, :]) & jnp.isfinite(values)[..., None]
    shares = together / jnp.maximum(together.sum(-1, keepdims=True), 1)
    return (shares.astype(slopes.dtype) * slopes[..., None, :]).sum(-1)


def _harmless(frame: Frame, exponents: Array) -> Frame:
    """Keep a chain that is too short to do harm, as a zero weight may close a loop through it."""
    fastest_decay = -jnp.where(jnp.isfinite(exponents), exponents, 0).min(0)
    half_the_digits = -math.log(jnp.finfo(exponents.dtype).eps) / 2
    is_short = (1 - frame.kept).sum(0) * fastest_decay < half_the_digits
    return frame._replace(kept=jnp.where(is_short, 1, frame.kept))
