"""Search one network for its orbits, from many starts at once.

Runs from the starts give the attractors and their shares. Newton's method from random cycles
gives the unstable orbits, and `distinct.py` lists each once.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.jobs import run
from ...batching.tiles import tile_of
from ...core.results import Reason, Result
from ...models.base import AbstractNetwork
from ..arguments import as_tolerance, state_size
from ..orbits.jobs import OrbitJob
from ..orbits.newton import cycle_scales, draft_cycle, zero_overflows
from ..orbits.orbit import FlatOrbit, Orbit
from ..stability.multipliers import MultiplierJob, is_stable
from ..system import PeriodicSystem
from .attractor import Regime
from .distinct import Cycles, Merger, divisors, is_same
from .found import Orbits
from .merging import attractor_labels
from .regimes import follow
from .starts import Starts, default_radius, random_starts

_KINDS_OF_DRAFT = 5
# A draft beside a stable orbit gets this many periods to settle, before Newton's method.
_SETTLING_PERIODS = 64


class _Entry(NamedTuple):
    """One orbit of the list."""

    orbit: Orbit
    cycle: Float[np.ndarray, "multiple period n"]
    error: Float[np.ndarray, " n"]
    stable: bool
    exponent: float
    degenerate: bool
    continuum: bool
    runs: np.ndarray  # the indices of those that end on it


def search_orbits(
    network: AbstractNetwork,
    inputs: Float[Array, "period r"],
    multiples: Sequence[int],
    given: Starts,
    key: PRNGKeyArray,
    radius: Float[Array, "..."] | None,
) -> Orbits:
    """The orbits that the `given` starts lead to. The network has been through `trace_network`."""
    start_key, draft_key = jax.random.split(key)
    count = given if isinstance(given, int) else len(given)
    starts, radius = _starts(count, network, inputs, start_key, radius)
    starts = starts if isinstance(given, int) else jnp.asarray(given)
    ends = follow(network, inputs, network.unflatten_state(starts))
    labels, regimes = np.asarray(attractor_labels(network, inputs, ends)), np.asarray(ends.regime)

    found: list[_Entry] = []
    for multiple in multiples:
        # The first run to reach each attractor is its draft.
        fits = (labels == np.arange(count)) & np.isin(ends.multiple, divisors(multiple))
        tiled = jnp.tile(inputs, (multiple, 1))
        drafts = _drafts(network, tiled, starts, ends.state, jnp.asarray(fits), draft_key)
        search = _Search(network, tiled, len(inputs), np.asarray(radius))
        for new in search.entries(drafts, np.where(fits[labels] & (labels >= 0), labels, -1)):
            if not any(is_same(new.cycle, old.cycle, new.error + old.error) for old in found):
                found.append(new)
    found.sort(
        key=lambda each: (not each.stable, each.orbit.period, each.cycle[0].ravel().tolist())
    )

    def column(name: str, dtype: type) -> np.ndarray:
        return np.array([getattr(each, name) for each in found], dtype)

    others = np.delete(regimes, [run for each in found for run in each.runs])
    return Orbits(
        orbits=tuple(each.orbit for each in found),
        stable=column("stable", bool),
        periods=np.array([each.orbit.period for each in found], int),
        exponents=column("exponent", float),
        shares=np.array([len(each.runs) / count for each in found], float),
        degenerate=column("degenerate", bool),
        continuum=column("continuum", bool),
        elsewhere={
            Regime(code).name: float(np.sum(others == code) / count) for code in set(others)
        },
    )


@bounded_jit(static=1)
def _starts(
    count: int, network: AbstractNetwork, inputs: Array, key: PRNGKeyArray, radius: Array | None
) -> tuple[Float[Array, "count n"], Float[Array, " n"]]:
    radius = default_radius(network, inputs, key) if radius is None else radius
    starts = random_starts(network, inputs, count, key, radius)
    return starts, jnp.broadcast_to(radius, starts.shape[1:])


def _single_system(network: AbstractNetwork, inputs: Array) -> PeriodicSystem:
    batch = Batch.of(network=(network, None), inputs=(inputs, 2))
    return PeriodicSystem.of(**tile_of(batch, jnp.arange(1)))


@bounded_jit()
def _drafts(
    network: AbstractNetwork, inputs: Array, starts: Array, ends: Array, kept: Array, key: Array
) -> Float[Array, "starts period n"]:
    """Cycles of five kinds in turn, since each kind of orbit is easiest to find from one.

    0. The run from where a run ended, as chaos passes close to its unstable orbits.
    1. A start, standing still.
    2. A start nearer the origin, standing still.
    3. The run from such a start, drawn back to it.
    4. Another start for each step.
    """
    count = len(starts)
    shrink, pull = jax.random.uniform(key, (2, count), starts.dtype)
    kind = jnp.where(kept, 0, jnp.arange(count) % _KINDS_OF_DRAFT)
    anchor = jnp.select(
        [kind == 0, kind == 1], [zero_overflows(ends.T), starts.T], starts.T * shrink
    )
    pull = jnp.select([kind == 0, kind == 3], [0, pull], 1)
    cycles = draft_cycle(_single_system(network, inputs), anchor, pull)
    picks = jax.random.randint(jax.random.fold_in(key, 1), (len(inputs), count), 0, count)
    return jnp.moveaxis(jnp.where(kind == 4, starts[picks].mT, cycles), -1, 0)


@bounded_jit()
def _scales(network: AbstractNetwork, inputs: Array, cycles: Array) -> Float[Array, " n"]:
    """The scale of each entry over all cycles. Failed ones hold NaN."""
    tile = jnp.nan_to_num(jnp.moveaxis(cycles, 0, -1))
    return cycle_scales(_single_system(network, inputs), tile, abs(tile).max(0)).max(1)


@dataclasses.dataclass(frozen=True)
class _Search:
    """The search for cycles as long as `inputs`, which repeats an input of `period` steps."""

    network: AbstractNetwork
    inputs: Array
    period: int
    radius: np.ndarray

    def entries(self, drafts: Array, labels: np.ndarray) -> Iterator[_Entry]:
        """The distinct orbits near the drafts. Run i ends on the draft `labels[i]`."""
        orbits = self._close(drafts)
        solved = np.flatnonzero(orbits.success)
        if not solved.size:
            return
        cycles = self._by_period(orbits.states[solved])

        def correct(between: Cycles) -> Cycles:
            flat = between.reshape(len(between), *drafts.shape[1:]).astype(drafts.dtype)
            # A batch of the same size needs no new compilation.
            closed = self._close(np.resize(flat, drafts.shape))
            return self._by_period(closed.states[: len(between)])

        tolerance = as_tolerance(None, None, drafts.dtype)
        scales = np.asarray(_scales(self.network, self.inputs, orbits.states))
        merger = Merger(cycles, tolerance, scales, self.radius, self._log_multipliers, correct)
        for members, logs, error, least, degenerate, continuum in merger.distinct():
            cycle = cycles[members[0]]
            # Start where the first entry is least, so that the result does not depend on chance.
            shifted = np.roll(np.arange(least), -cycle[:least, 0, 0].argmin())
            steps = (self.period * shifted[:, None] + np.arange(self.period)).ravel()
            runs = np.flatnonzero(np.isin(labels, solved[members]))
            yield _Entry(
                self._orbit(orbits, int(solved[members[0]]), steps, settled=runs.size > 0),
                cycle[shifted],
                error,
                bool(is_stable(logs, len(self.inputs))) and not degenerate,
                float(np.real(logs[0])) / len(self.inputs),
                degenerate,
                continuum,
                runs,
            )

    def _by_period(self, states: Array | np.ndarray) -> Cycles:
        return np.asarray(states).reshape(len(states), -1, self.period, states.shape[-1])

    def _batch(self, **cycles: Array | np.ndarray) -> Batch:
        given = {name: (cycle, 2) for name, cycle in cycles.items()}
        return Batch.of(network=(self.network, None), inputs=(self.inputs, 2), **given)

    def _close(self, drafts: Array | np.ndarray) -> FlatOrbit:
        size, tolerance = state_size(self.network), as_tolerance(None, None, drafts.dtype)
        job = OrbitJob(
            size, len(self.inputs), tolerance, _SETTLING_PERIODS, 0, "cycle", accepts_singular=True
        )
        return jax.device_get(run(job, self._batch(hint=drafts)))

    def _log_multipliers(self, cycles: Cycles) -> np.ndarray:
        states = cycles.reshape(len(cycles), len(self.inputs), -1)
        # Few sizes of batch mean few compilations.
        padded = np.resize(states, (8 << (len(states) // 8).bit_length(), *states.shape[1:]))
        job = MultiplierJob(states.shape[-1], len(self.inputs))
        return np.asarray(run(job, self._batch(states=padded)))[: len(states)]

    def _orbit(self, orbits: FlatOrbit, member: int, steps: np.ndarray, settled: bool) -> Orbit:
        states, outputs = jax.tree.map(
            lambda leaf: leaf[member, steps], (orbits.states, orbits.outputs)
        )
        orbit = Orbit(
            states=self.network.unflatten_state(jnp.asarray(states)),
            outputs=outputs,
            residual=jnp.asarray(orbits.residual[member]),
            success=jnp.asarray(True),
            result=Result(jnp.int8(Reason.success)),
            settled=jnp.asarray(settled),
            period=len(steps),
        )
        return jax.device_put(orbit)
