"""What a delayed network's run does in the end: it rests, oscillates, is chaotic or diverges.

This is classification by direct simulation. The last three quarters of a run are compared, neuron
by neuron, by their highest and lowest values. A run lasts a multiple of its network's own time
scale, and one that shows no clear regime is repeated at four times the length. A state of rest
counts only if a run from a nudged copy of it comes back. Otherwise that run decides.
`swings.py` then looks into the runs that keep swinging.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.devices import Indices, MemberArrays, map_members
from ...batching.hardware.threads import stop_if_cancelled
from ...core.results import Reason
from ...models.delayed import AbstractDelayedNetwork
from ..simulate.problem import InitialValueProblem
from ..simulate.simulate import simulate
from ..stability.delayed.exponents import SCALES_FOR_A_SIGN, detect_chaos
from .attractor import Regime
from .swings import TIMES, Swing, follow_swings

# The first and the last run, in time scales. The last also spans 256 of the slowest decay's.
_FIRST_RUN, _LAST_RUN, _LAST_RUN_IN_DECAYS = 64, 4096, 256
_LENGTHENING = 4
_MOST_STEPS = 1_000_000  # of a run whose length we chose: some tens of seconds for a tile
_STEPS_IF_GIVEN = 10_000_000
_TIMES_A_QUARTER = TIMES // 3  # these find a sine's extremes to 1e-4
# Ten times `simulate`'s tolerance. A neuron that moves by less, on its own scale, is at rest.
_NOISE = {"float64": 1e-5, "float32": 1e-4}
_NUDGE = 100  # in units of the noise, as is the least swing of an oscillation
_LEAST_SWING = 10
# Extremes are steady if they move by under this share of the swing in each time scale, and by
# under the second in all. At a Hopf point itself a swing still loses 15% from quarter to quarter.
_STEADY_RATE, _STEADY_AT_MOST = 6e-5, 0.06
_IRREGULAR = 0.1  # chaos may move them by this share, if it shows no trend
_RUNAWAY = 100  # times the sizes that the history, the weights and the bias account for
# Members go to `simulate` in pieces of two sizes, so that it compiles twice at most. The large
# piece is for short runs: fewer than this many fastest time constants, times n².
_SMALL_PIECE, _LARGE_PIECE, _SHORT_RUN = 24, 240, 2**17
_FAR_OUT = 1e6  # where an activation is taken to show how it grows
_GOLDEN = (5**0.5 - 1) / 2


class DelayedAttractor(NamedTuple):
    """Where some members' runs end up."""

    regime: Int[np.ndarray, " members"]
    end: Float[np.ndarray, "members n"]
    amplitude: Float[np.ndarray, "members n"]
    frequency: Float[np.ndarray, " members"]


class _TimeScales(NamedTuple):
    typical: Array  # the longest delay, or the slowest neuron's response if that is longer
    slowest_decay: Array
    fastest: Array
    start: Array  # the state at time 0


class _Observed(NamedTuple):
    """A run's last three quarters, and the sizes by which to judge them."""

    high: Float[np.ndarray, "members 3 n"]
    low: Float[np.ndarray, "members 3 n"]
    end: Float[np.ndarray, "members n"]
    noise: Float[np.ndarray, "members n"]
    bound: Float[np.ndarray, "members n"]  # what a run that does not diverge would stay near
    code: Int[np.ndarray, " members"]

    @property
    def swing(self) -> Float[np.ndarray, "members 3 n"]:
        return self.high - self.low


def follow_delayed(
    build: Callable[[MemberArrays], InitialValueProblem],
    batch: Batch,
    members: Indices,
    wanted: int,
    duration: float | None = None,
) -> Iterator[tuple[Indices, DelayedAttractor]]:
    """Run members until their regimes are clear, and yield them a few at a time.

    Args:
        build: Makes one member's problem of its arrays.
        batch: The arrays of all members.
        members: Flat indices into it. Each new number of them compiles anew.
        wanted: Only so many of them, from the first, are run.
        duration: The length of every run, in place of each network's own.

    Yields:
        The flat indices of some finished members, and their attractors.
    """
    scales = map_members(lambda arrays: _time_scales(build(arrays)), batch, members)
    search = _DelayedSearch(scales, duration)
    runs = _DelayedRuns(build, batch, members, search, duration)
    waiting, swings = np.arange(len(members)) < wanted, {}
    while waiting.any():
        # Neighbours in a tile take their steps together, so runs of one length go together.
        length = search.lengths[waiting].min()
        group = np.flatnonzero(waiting & (search.lengths == length))
        group = group[np.argsort(scales.typical[group], kind="stable")]
        seen = runs.observe(group, length)
        piece = group[: len(seen.code)]
        is_finished = search.update(piece, seen)
        waiting[piece[is_finished]] = False
        for row in np.flatnonzero(is_finished):
            place = piece[row]
            if search.regime[place] == Regime.oscillating:
                scale, last = float(search.scale[place]), float(search.last[place])
                swings[place] = Swing(scale, length, last, seen.noise[row])
            elif search.regime[place] == Regime.unresolved and search.is_irregular[place]:
                is_chaotic = runs.is_chaotic(place, 0)
                search.regime[place] = Regime.chaotic if is_chaotic else Regime.unresolved
        finished = piece[is_finished & (search.regime[piece] != Regime.oscillating)]
        if len(finished):
            yield members[finished], search.attractors(finished)
    for finished, is_chaotic, frequencies in follow_swings(swings, runs.record, runs.is_chaotic):
        search.regime[finished[is_chaotic]] = Regime.chaotic
        search.frequency[finished] = frequencies
        yield members[finished], search.attractors(finished)


class _DelayedRuns(NamedTuple):
    """Runs a chunk's members, given their places in it. Of a group it runs only the first piece."""

    build: Callable[[MemberArrays], InitialValueProblem]
    batch: Batch
    members: Indices
    search: "_DelayedSearch"
    duration: float | None

    def observe(self, group: Indices, length: float) -> _Observed:
        # Uneven times cannot fall in step with an oscillation. Each quarter's last one is its end.
        shares = np.sort(1 - np.arange(_TIMES_A_QUARTER) * _GOLDEN % 1)
        ts = (length / 4 * (np.arange(1, 4)[:, None] + shares)).ravel()
        return self._simulate(group, ts, _summary)

    def record(self, group: Indices, ts: np.ndarray) -> Float[np.ndarray, "piece times n"]:
        return self._simulate(group, ts, lambda problem, ys, code: ys)

    def is_chaotic(self, place: int, least_duration: float) -> bool:
        """The test takes one member at a time anyway, so none is padded."""
        usual = SCALES_FOR_A_SIGN * self.search.scale[place]
        duration = max(least_duration, self.duration or 0)
        duration = np.array([duration if duration > usual else np.nan], self.search.dtype)

        def test(arrays: MemberArrays, nudged: Array, duration: Array) -> Array:
            problem = self.build(arrays)
            history = problem.history_or(nudged)
            return detect_chaos(problem.network, history, duration=duration).is_chaotic

        piece = np.array([place])
        nudged = self.search.nudged(piece)
        return map_members(test, self.batch, self.members[piece], nudged, duration).item()

    def _simulate(self, group: Indices, ts: np.ndarray, summary: Callable) -> PyTree:
        work = ts[-1] / self.search.fastest[group].min() * self.search.start.shape[1] ** 2
        is_large = 2 * len(group) > _LARGE_PIECE and work < _SHORT_RUN and len(ts) == TIMES
        padded = np.resize(
            group, _LARGE_PIECE if is_large else min(_SMALL_PIECE, len(self.members))
        )
        most_steps = _MOST_STEPS if self.duration is None else _STEPS_IF_GIVEN

        def run(arrays: MemberArrays, nudged: Array) -> PyTree:
            problem = self.build(arrays)
            run = simulate(problem.network, problem.history_or(nudged), ts, max_steps=most_steps)
            return summary(problem, run.ys, run.result.code)

        stop_if_cancelled()
        answers = map_members(run, self.batch, self.members[padded], self.search.nudged(padded))
        return jax.tree.map(lambda part: part[: len(group)], answers)


class _DelayedSearch:
    """What is known of each member so far, and which run it needs next."""

    def __init__(self, scales: _TimeScales, duration: float | None):
        self.scale = np.asarray(scales.typical, float)
        if duration is None:
            self.lengths = 2 ** np.ceil(np.log2(_FIRST_RUN * self.scale))
            self.last = np.fmax(_LAST_RUN * self.scale, _LAST_RUN_IN_DECAYS * scales.slowest_decay)
        else:
            self.lengths = self.last = np.full(len(self.scale), float(duration))
        self.regime = np.full(len(self.scale), Regime.unresolved, np.int8)
        self.end, self.amplitude, self.nudge = np.full((3, *scales.start.shape), np.nan)
        self.is_irregular = np.zeros(len(self.scale), bool)
        self.rest = self.end.copy()  # where a run came to rest, if one did
        self.frequency = np.full(len(self.scale), np.nan)
        self.start, self.fastest, self.dtype = scales.start, scales.fastest, scales.start.dtype

    def nudged(self, piece: Indices) -> Float[np.ndarray, "members n"]:
        """The constant history of the next run, or NaN for the member's own."""
        return (self.rest[piece] + self.nudge[piece]).astype(self.dtype)

    def attractors(self, piece: Indices) -> DelayedAttractor:
        columns = (
            each[piece].astype(self.dtype) for each in (self.end, self.amplitude, self.frequency)
        )
        return DelayedAttractor(self.regime[piece], *columns)

    @np.errstate(all="ignore")  # a failed run is NaN, and passes no test
    def update(self, piece: Indices, seen: _Observed) -> Bool[np.ndarray, " members"]:
        """Take in a run of these members, and say which need no other."""
        quarter = self.lengths[piece] / 4 / self.scale[piece]
        is_last = self.lengths[piece] >= self.last[piece]
        was_nudged = ~np.isnan(self.rest[piece, 0])
        # A large history leaves its rounding behind. The nudged run has the last word, and none.
        slack = np.where(was_nudged[:, None], 0, _NOISE[self.dtype.name] * abs(self.start[piece]))
        at_rest = (quarter >= 1) & (seen.swing[:, -1] <= seen.noise + slack).all(1)
        distance = (abs(seen.end - self.rest[piece]) / self.nudge[piece]).max(1)
        came_back, went_elsewhere = distance < 1 / 4, distance > 4
        # On a continuum of equilibria it does neither, however long it runs.
        is_equilibrium = was_nudged & at_rest & (came_back | went_elsewhere | is_last)
        has_overflowed = seen.code == Reason.diverged
        regime = np.select(
            [
                has_overflowed | (is_last & _runs_away(seen)),
                is_equilibrium,
                (quarter >= 1) & _oscillates(seen, quarter),
            ],
            [Regime.diverged, Regime.equilibrium, Regime.oscillating],
            Regime.unresolved,
        )
        self.regime[piece] = regime
        has_failed = seen.code != Reason.success
        # On a continuum the nudge has moved the state, so the first rest stands.
        is_displaced = is_equilibrium & ~came_back & ~went_elsewhere
        end = np.where(is_displaced[:, None], self.rest[piece], seen.end)
        is_news = has_overflowed | ~has_failed
        self.end[piece[is_news]] = end[is_news]
        self.amplitude[piece[is_news]] = seen.swing[is_news, -1] / 2
        self.is_irregular[piece[is_news]] = _is_irregular(seen)[is_news]

        to_nudge = at_rest & ~was_nudged
        # Unequal entries, so that a symmetric network leaves its diagonal.
        pattern = 1 - np.arange(seen.end.shape[1]) * _GOLDEN % 1 / 2
        self.rest[piece[to_nudge]] = seen.end[to_nudge]
        self.nudge[piece[to_nudge]] = _NUDGE * seen.noise[to_nudge] * pattern
        self.lengths[piece[~to_nudge & ~is_last]] *= _LENGTHENING
        return (regime != Regime.unresolved) | has_failed | (is_last & ~to_nudge)


def _oscillates(seen: _Observed, quarter: Float[np.ndarray, " members"]) -> np.ndarray:
    """Whether some neuron swings, and no neuron's extremes drift, grow or shrink."""
    swing = seen.swing[:, -1]
    moved = abs(np.diff(seen.high, axis=1)) + abs(np.diff(seen.low, axis=1))
    share = np.minimum(_STEADY_RATE * quarter, _STEADY_AT_MOST)[:, None]
    has_no_trend = np.diff(seen.swing, axis=1).prod(1) < 0
    is_irregular = has_no_trend & (moved.max(1) <= _IRREGULAR * swing)
    is_steady = is_irregular | (moved[:, -1] <= share * swing)
    swings = is_steady & (swing > _LEAST_SWING * seen.noise)
    return swings.any(1) & (is_steady | (moved[:, -1] <= seen.noise)).all(1)


def _runs_away(seen: _Observed) -> np.ndarray:
    """Whether a neuron is far out, and is not slowing down."""
    size = np.maximum(abs(seen.high), abs(seen.low))
    earlier, later = np.diff(size, axis=1).swapaxes(0, 1)
    keeps_pace = (later > size[:, -1] / 5) & (later > 0.99 * earlier)  # a steady drift gains 1/4
    return (keeps_pace & (size[:, -1] > _RUNAWAY * seen.bound)).any(1)


def _is_irregular(seen: _Observed) -> np.ndarray:
    """Whether some neuron swings, with extremes that go back and forth, as in chaos they do."""
    rises, falls = np.diff(seen.high, axis=1), -np.diff(seen.low, axis=1)
    outwards = np.concatenate([rises, falls], 1)
    is_mixed = (outwards.min(1) < 0) & (outwards.max(1) > 0)
    return (is_mixed & (seen.swing[:, -1] > _LEAST_SWING * seen.noise)).any(1)


@bounded_jit()
def _summary(problem: InitialValueProblem, ys: Float[Array, "times n"], code: Array) -> _Observed:
    network, end = problem.network, ys[-1]
    quarters = ys.reshape(3, _TIMES_A_QUARTER, -1)

    def drive(near: Array) -> Array:
        """About how far the other neurons can push each one."""
        outputs = jnp.fmax(abs(network.activation(near - 1)), abs(network.activation(near + 1)))
        return network.strongest_input(outputs)

    # A neuron's scale is its size. Near zero it is 1, or its weights' reach if that is less.
    reach = drive(end) / network.decay
    noise = _NOISE[ys.dtype.name] * (abs(end) + jnp.where((0 < reach) & (reach < 1), reach, 1))
    start = problem.start
    bound = abs(start) + (drive(start) + abs(network.bias)) / _rates(network, 1)
    # A run that blows up in a finite time ends by missing its tolerance.
    blew_up = (code == Reason.tolerance_not_met) & _is_superlinear(network, start)
    code = jnp.where(blew_up, int(Reason.diverged), code)
    return _Observed(quarters.max(1), quarters.min(1), end, noise, bound, code)  # pyright: ignore


def _is_superlinear(network: AbstractDelayedNetwork, like: Array) -> Bool[Array, ""]:
    """Whether an activation outgrows every line, as it must for a blow-up."""

    def size(x: float) -> Array:
        far = jnp.full_like(like, x)
        return jnp.fmax(abs(network.activation(far)), abs(network.activation(-far)))

    near, far = size(_FAR_OUT), size(10 * _FAR_OUT)
    return ((far > 11 * near) | jnp.isinf(far)).any()


@bounded_jit()
def _time_scales(problem: InitialValueProblem) -> _TimeScales:
    network = problem.linear_part
    rates = _rates(network, jnp.nan)
    typical = jnp.fmax(network.longest_delay, 1 / jnp.nanmin(rates))
    typical = jnp.where((0 < typical) & (typical < jnp.inf), typical, 1)
    slowest_decay = jnp.where(network.decay > 0, 1 / network.decay, 0).max()
    return _TimeScales(
        typical, slowest_decay, jnp.fmin(1 / jnp.nanmax(rates), typical), problem.start
    )


def _rates(network: AbstractDelayedNetwork, otherwise: ArrayLike) -> Float[Array, " n"]:
    """How fast each neuron responds, by its decay or its links. Some have neither."""
    rates = jnp.maximum(network.decay, network.strongest_input(jnp.ones_like(network.decay)))
    return jnp.where(rates > 0, rates, otherwise)
