"""What a run does in the end: the regime, with its period, exponent and amplitudes.

Most runs settle at once. The others are watched in windows that double in length. All members get
the same windows, so a verdict does not depend on the rest of the batch.
"""

import dataclasses
import enum
import functools
import math
from operator import and_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...batching.linalg import matvec, peak
from ...batching.tiles import on_cpu, own_bytes, update_in_tiles
from ...core.checks import float_dtype
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..arguments import as_network, as_start, as_tolerance, state_size
from ..orbits.jobs import Progress, take_turn
from ..stability.krylov import refine_exponent
from ..stability.multipliers import generic_basis
from ..system import Mask, System, Tolerance, flat_step, tile_lanes
from .watch import watch

TRANSIENT = 16384
# The windows' lengths, as doublings of the first. The later ones carry a tangent along.
_DOUBLINGS = 0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7
_PLAIN, _STRETCHED = range(6), range(6, 11)
_TAIL_LANES = 8, 24  # for the last windows, which few members need: larger networks, and small ones
_LENGTH_GROUPS = 1, 2, 3, 9
_MAX_ARNOLDI_PASSES = 32
# Logarithms of a tangent's growth over a window: chaos is above the first, a torus within the
# second, and a run has converged beyond doubt below the third.
_CHAOTIC, _NEUTRAL, _CONVERGED = 10, 3, -30
_STEADY = 0.01  # by this share the extent of a torus may differ between windows
_DIRECTIONS = 3


class Regime(enum.IntEnum):
    """Stores hold these codes, so they must keep their values."""

    unresolved = 0
    periodic = 1
    subharmonic = 2
    quasiperiodic = 3
    chaotic = 4
    diverged = 5
    equilibrium = 6
    oscillating = 7


class Fate(NamedTuple):
    """Where each member's run ends up."""

    regime: Int[Array, "*batch"]
    multiple: Int[Array, "*batch"]  # the input periods in the orbit, or 0 if there is none
    state: Float[Array, "*batch n"]  # on the attractor, at the start of a period
    exponent: Float[Array, "*batch"]
    residual: Float[Array, "*batch"]
    amplitude: Float[Array, "*batch m"]
    outline: Float[Array, "*batch 2 directions"]  # the attractor's extent along fixed directions


class _Notes(NamedTuple):
    """What a member carries from one window, or Arnoldi pass, to the next."""

    vector: Array
    size: Array
    extent: Array
    passes: Array


def follow(network: Any, inputs: Any, start: PyTree = None, transient: int = TRANSIENT) -> Fate:
    """Run from `start`, or from rest, until the regime is clear."""
    network = as_network(network)
    dtype = float_dtype(network, inputs, start)
    inputs = network.as_inputs(inputs, dtype)
    batch = Batch.of(
        network=(trace_network(network, inputs), None),
        inputs=(inputs, 2),
        start=(as_start(network, start, dtype), 1),
    )
    tolerance = as_tolerance(None, None, dtype)
    job = _RegimeJob(state_size(network), inputs.shape[-2], tolerance, transient)
    return run(job, jax.lax.stop_gradient(batch))


def first_verdict(verdicts: list[tuple[Any, Regime]]) -> Int[Array, "*batch"]:
    """The code of the first regime whose condition holds."""
    conditions, regimes = zip(*verdicts, strict=True)
    return jnp.select(conditions, regimes, Regime.unresolved).astype(jnp.int8)


@jax.jit
def attractor_labels(fate: Fate) -> Int[Array, " starts"]:
    """For each run of one network, the first run that ends on the same attractor, or -1."""
    low, high = fate.outline[:, 0], fate.outline[:, 1]
    rounding = jnp.finfo(low.dtype).eps ** 0.4 * (abs(fate.outline).max((1, 2)) + 1e-3)
    # One entry at a time, so that no array is larger than the table of pairs.
    entries = fate.outline.reshape(len(low), -1).T
    equal = functools.reduce(and_, (abs(entry[:, None] - entry) <= rounding for entry in entries))
    # A stretch of chaos shows only part of its attractor, so any overlap must do.
    below = functools.reduce(and_, map(jnp.less_equal, low.T[..., None], high.T))
    overlap = below & below.T
    same = (fate.multiple[:, None] == fate.multiple) & jnp.where(fate.multiple > 0, equal, overlap)
    # A run may rest on an unstable orbit, if it starts there.
    repelled = (fate.multiple > 0) & (fate.exponent > 0)
    lost = (fate.regime == Regime.unresolved) | (fate.regime == Regime.diverged) | repelled
    return jnp.where(lost, -1, (same & ~lost).argmax(1))


@dataclasses.dataclass(frozen=True)
class _RegimeJob(AbstractJob):
    size: int
    period: int
    tolerance: Tolerance
    transient: int

    def cost(self, batch: Batch) -> Cost:
        size = own_bytes(batch) + 1024 * self.size
        return Cost(size, 8 * size)  # long runs are worth a thread

    def begin(self, batch: Batch) -> Work:
        lanes = tile_lanes(batch, self.size, self.period)
        fate, notes = batch.map(self._unstarted)
        unknown = fate.residual
        runs = Progress(None, None, fate.state, unknown, fate.multiple, unknown == 0)
        runs = update_in_tiles(self._settle, batch, runs, lanes)
        fate = fate._replace(
            regime=jnp.where(runs.found, Regime.periodic, fate.regime).astype(jnp.int8),
            multiple=runs.found.astype(jnp.int32),
            state=runs.state,
            residual=runs.gap,
        )
        record = fate, notes
        narrow = min(lanes, _TAIL_LANES[self.size < 8]) if on_cpu() else lanes
        for width, windows in (lanes, _PLAIN), (lanes, _STRETCHED[:1]), (narrow, _STRETCHED[1:]):
            watch_all = functools.partial(self._watch_all, batch, width, windows[0] in _STRETCHED)
            record = jax.lax.fori_loop(windows.start, windows.stop, watch_all, record)

        # Orbits of like length share tiles, so that no long one holds up the others.
        def measure(group: Array, record: tuple) -> tuple:
            own_group = (record[0].multiple[..., None] >= np.array(_LENGTH_GROUPS)).sum(-1)
            return update_in_tiles(self._measure, batch, record, lanes, own_group == group)

        return Work(jax.lax.fori_loop(0, len(_LENGTH_GROUPS) + 1, measure, record)[0])

    def _periods(self, window: Array | int) -> Array:
        """The length of a window. The plain ones make up the transient."""
        first = max(math.ceil(self.transient / 2 ** len(_PLAIN) / self.period), 2)
        return (first << jnp.array(_DOUBLINGS, jnp.int32))[window]

    def _unstarted(self, network: AbstractNetwork, inputs: Array, start: Array) -> tuple:
        y = jax.eval_shape(lambda: flat_step(network, start, inputs[0])[1])
        outputs = sum(leaf.size for leaf in jax.tree.leaves(y))
        nan = functools.partial(jnp.full, fill_value=jnp.nan, dtype=start.dtype)
        outline = nan((2, min(self.size, _DIRECTIONS)))
        vector = generic_basis(self.size, 1, 1, start.dtype)[:, 0, 0]
        fate = Fate(jnp.int8(0), jnp.int32(0), start, nan(()), nan(()), nan(outputs), outline)
        return fate, _Notes(vector, nan(()), nan(()), jnp.int32(0))

    def _settle(self, runs: Progress, network: AbstractNetwork, inputs: Array, **_: Array) -> tuple:
        system = System.of(network, inputs)
        runs, _turn, again = take_turn(system, runs, self.tolerance, max(256 // self.period, 8))
        return runs._replace(states=None, outputs=None), again

    def _watch_all(self, batch: Batch, lanes: int, stretch: bool, k: Array, record: tuple) -> tuple:
        work = functools.partial(self._watch, stretch, k)
        return update_in_tiles(work, batch, record, lanes, record[0].regime == Regime.unresolved)

    def _watch(
        self, stretch: bool, k: Array, record: tuple, network: AbstractNetwork, inputs: Array, **_
    ) -> tuple[tuple, bool]:
        fate, notes = record
        periods = self._periods(k)
        system = System.of(network, inputs)
        seen = watch(system, fate.state, notes.vector, periods, self.tolerance, stretch)
        # A plain window leaves most of what it saw unused, so the compiler drops that.
        low, high = (seen.low, seen.high) if stretch else (seen.state, seen.state)
        size, extent = jnp.maximum(peak(low), peak(high)), (high - low).sum(0)
        # A run that nears an orbit from alternate sides first closes after twice its period.
        closed = (seen.multiple > 0) & (~seen.near_miss | (seen.growth < _CONVERGED))
        swelling = jnp.log(size / notes.size)
        steady = stretch and seen.returned & (abs(extent - notes.extent) <= _STEADY * extent)
        verdicts = [
            (~jnp.isfinite(peak(seen.state)), Regime.diverged),
            (closed & (seen.multiple == 1), Regime.periodic),
            (closed, Regime.subharmonic),
            ((seen.growth > _CHAOTIC) & (swelling < seen.growth / 4), Regime.chaotic),
            ((k > _STRETCHED[0]) & steady & (abs(seen.growth) < _NEUTRAL), Regime.quasiperiodic),
            ((k == _STRETCHED[-1]) & (swelling > 0.4), Regime.diverged),
        ]
        regime = first_verdict(verdicts)
        closed &= regime != Regime.diverged
        fate = fate._replace(
            regime=regime,
            multiple=jnp.where(closed, seen.multiple, 0),
            state=seen.state,
            exponent=seen.growth / (periods * self.period).astype(size.dtype),
            residual=jnp.where(closed, seen.gap, jnp.nan),
        )
        vector = jnp.where(peak(seen.vector) > 0, seen.vector, notes.vector)
        return (fate, notes._replace(vector=vector, size=size, extent=extent)), False

    def _measure(
        self, record: tuple, network: AbstractNetwork, inputs: Array, **_: Array
    ) -> tuple[tuple, Mask]:
        fate, notes = record
        system, closed = System.of(network, inputs), fate.multiple > 0
        diverged = fate.regime == Regime.diverged
        periods = jnp.where(closed | diverged, fate.multiple, self._periods(1))
        amplitude, outline = _ranges(system, fate.state, periods)
        exponent, vector, done = refine_exponent(system, fate.state, fate.multiple, notes.vector)
        fate = fate._replace(
            exponent=jnp.where(closed, exponent, jnp.where(diverged, jnp.nan, fate.exponent)),
            amplitude=jnp.where(diverged, jnp.nan, amplitude),
            outline=outline,
        )
        notes = notes._replace(vector=vector, passes=notes.passes + 1)
        return (fate, notes), closed & ~done & (notes.passes < _MAX_ARNOLDI_PASSES)


def _ranges(system: System, state: Array, periods: Int[Array, " lanes"]) -> tuple[Array, Array]:
    """Half the range of each output over some periods, and the outline of their first states."""
    n, lanes = state.shape
    directions = generic_basis(n, min(n, _DIRECTIONS), 1, state.dtype).swapaxes(0, 1)

    def step(state: Array, u: Array) -> tuple[Array, Array]:
        following, y = system.step(state, u)
        rows = [leaf.reshape(-1, lanes).astype(state.dtype) for leaf in jax.tree.leaves(y)]
        return following, jnp.concatenate([state[:0], *rows])

    def widen(bounds: tuple, values: Array, counted: Bool[Array, " lanes"]) -> tuple:
        low, high = (jnp.where(counted, values, bound) for bound in bounds)
        return jnp.minimum(bounds[0], low), jnp.maximum(bounds[1], high)

    def period(count: Array, carry: tuple) -> tuple:
        def visit(carry: tuple, u: Array) -> tuple[tuple, None]:
            state, y = step(carry[0], u)
            return (state, widen(carry[1], y, count < periods)), None

        state, outputs, outline = carry
        outline = widen(outline, matvec(directions, state), count < periods)
        return *jax.lax.scan(visit, (state, outputs), system.inputs)[0], outline

    def empty(rows: int) -> tuple[Array, Array]:
        low = jnp.full((rows, lanes), np.inf, state.dtype)
        return low, -low

    outputs = len(jax.eval_shape(step, state, system.inputs[0])[1])
    start = state, empty(outputs), empty(len(directions))
    _, (low, high), outline = jax.lax.fori_loop(0, periods.max(), period, start)
    return (high - low) / 2, jnp.stack(outline)
