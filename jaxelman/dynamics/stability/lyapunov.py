"""Lyapunov exponents: the mean rates at which nearby runs part."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...batching.linalg import diagonal, orthonormalize
from ...batching.tiles import own_bytes, update_in_tiles
from ...core.checks import as_count, float_dtype
from ...core.results import Reason, Result, fill_failures, warn_of_failures
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..arguments import as_network, as_start, state_size
from ..orbits.implicit import shielded
from ..system import State, System, tile_lanes
from .multipliers import generic_basis


def lyapunov(
    network: AbstractNetwork,
    inputs: Float[ArrayLike, "*batch period r"] | list,
    periods: int = 1000,
    *,
    count: int | None = None,
    transient: int | None = None,
    start: PyTree | None = None,
    fill: ArrayLike | None = None,
) -> Float[Array, "*batch count"]:
    """The Lyapunov exponents of the run under a periodic input, per step and largest first.

    A positive one means chaos. A member whose run diverges holds NaN.

    Args:
        network: Any network. Its batch axes broadcast with those of the other arguments.
        inputs: One period of the input.
        periods: How many periods to average over.
        count: How many exponents, if not all. The leading one alone is far cheaper.
        transient: How many periods to discard first. The default is a quarter of `periods`.
        start: The state to run from, if not rest.
        fill: What a failed member holds in place of NaN.
    """
    network = as_network(network)
    dtype = float_dtype(network, inputs, start)
    inputs, size = network.as_inputs(inputs, dtype), state_size(network)
    count = size if count is None else as_count("count", count)
    if count > size:
        raise ValueError(f"count is {count}, but the state has only {size} entries")
    periods = as_count("periods", periods)
    transient = periods // 4 if transient is None else as_count("transient", transient, 0)
    batch = Batch.of(
        network=(trace_network(network, inputs), None),
        inputs=(inputs, 2),
        start=(as_start(network, start, dtype), 1),
    )
    exponents = _exponents(_LyapunovJob(size, count, transient, periods), batch)
    success = ~jnp.isnan(jax.lax.stop_gradient(exponents)[..., 0])
    warn_of_failures("lyapunov", Result(jnp.where(success, Reason.success, Reason.diverged)))
    return exponents if fill is None else fill_failures(exponents, success, fill)


@dataclasses.dataclass(frozen=True)
class _LyapunovJob(AbstractJob):
    size: int
    count: int
    transient: int
    periods: int

    def cost(self, batch: Batch) -> Cost:
        # A long run is worth a thread even for a few small members.
        size = own_bytes(batch) + 8 * self.size * self.count * min(self.periods, 16)
        return Cost(size, 8 * size)

    def begin(self, batch: Batch) -> Work:
        def work(record: Array, **tile: PyTree) -> tuple[Array, bool]:
            return self.average(lanes, **tile), False

        lanes = tile_lanes(batch, self.size, 1, matrices=int(self.count > 1))
        exponents = jnp.zeros((*batch.shape, self.count), batch.unpack()["inputs"].dtype)
        return Work(update_in_tiles(work, batch, exponents, lanes))

    def average(self, lanes: int, network: AbstractNetwork, inputs: Array, start: State) -> Array:
        system = System.of(network, inputs)

        def step(carry: tuple, u: Array) -> tuple[tuple, None]:
            state, basis, total = carry
            state, pushed = system.push(state, basis, u)
            basis, factor = orthonormalize(pushed)
            return (state, basis, total + jnp.log(abs(diagonal(factor)))), None

        @jax.checkpoint
        def period(carry: tuple, counted: Array) -> tuple[tuple, None]:
            state, basis, total = carry
            # A sum for each period keeps float32 accurate over long runs.
            state, basis, part = jax.lax.scan(step, (state, basis, zeros), inputs)[0]
            return (state, basis, total + jnp.where(counted, part, 0)), None

        zeros = jnp.zeros((self.count, lanes), start.dtype)
        basis = generic_basis(self.size, self.count, lanes, start.dtype)
        first = jnp.broadcast_to(start, (self.size, lanes)), basis, zeros
        state, _, total = jax.lax.scan(
            period, first, jnp.arange(-self.transient, self.periods) >= 0
        )[0]
        exponents = -jnp.sort(-total, axis=0) / (self.periods * system.period)
        return jnp.where(jnp.isfinite(state).all(0), exponents, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exponents(job: _LyapunovJob, batch: Batch) -> Array:
    return run(job, batch)


@_exponents.defjvp
def _(job: _LyapunovJob, primals: tuple[Batch], tangents: tuple[Batch]) -> tuple[Array, Array]:
    exponents = _exponents(job, *primals)
    return exponents, _exponent_tangents(job, primals, tangents, ~jnp.isnan(exponents[..., 0]))


@functools.partial(jax.jit, static_argnums=0)
def _exponent_tangents(job: _LyapunovJob, primals: tuple, tangents: tuple, success: Array) -> Array:
    def member(success: Array, **arguments: PyTree) -> Array:
        tile = jax.tree.map(
            lambda leaf: leaf[..., None] if isinstance(leaf, jax.Array) else leaf,
            shielded(arguments, success),
        )
        return shielded(job.average(1, **tile)[:, 0], success)

    def exponents(batch: Batch) -> Array:
        ranks = {"network": None, "inputs": 2, "start": 1}
        named = {name: (value, ranks[name]) for name, value in batch.unpack().items()}
        return Batch.of(success=(success, 0), **named).map(member)

    return jax.jvp(exponents, primals, tangents)[1]
