"""Watch runs that have not settled, in windows that double in length.

The first windows make up the transient, and only look for a return to the window's first state. The
later ones also carry a tangent along, whose growth estimates the leading Lyapunov exponent. It is
positive in chaos, and zero on a torus. Near a bifurcation a run that settles very slowly has an
exponent of about -1/(2t), so telling it from a torus takes many digits. A weighted Birkhoff average
(Das, Saiki, Sander and Yorke, 2017) gives them. We use a polynomial weight in place of their
exponential one, since the windows are short.

Every member gets the same windows, so a verdict does not depend on the rest of the batch.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from ...batching.fused.loops import repeat
from ...batching.linalg import peak
from ...batching.tiles import where_lanes
from ..stability.multipliers import generic_basis
from ..system import PeriodicSystem
from ..tolerance import Tolerance, as_units, entry_scales
from .attractor import Attractor, Regime, Stage, first_true, first_verdict, nudged, wobble_limit
from .skipping import skipping_steps

# The windows' lengths, as doublings of the first.
_DOUBLINGS = 0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7
_FIRST_TEST, _LAST = 6, len(_DOUBLINGS) - 1
# After this window a run is moved by a few roundings, in case a symmetry holds it on a saddle.
_SYMMETRY_BREAK, _ROUNDINGS = 2, 8

# After this window a run skips ahead if it only moves away, by less than this share in a period.
_SKIP, _CREEPING = 1, 0.01

# The logarithm of a tangent's growth over a window of chaos. Leaving an unstable orbit gives less.
_CHAOTIC_GROWTH = 10
# On a torus its weighted growth is below this. A run that settles like 1/√t shows at least 0.1.
_TORUS_GROWTH = 0.03
# A run that contracts by the exponential of this in one window will close with no Newton steps.
_CLOSES_SOON = 4
_STEADY = 0.05  # by this share the extent of a torus may differ between windows
# A run goes round a torus if its nearest return takes more periods than this, or if that return
# drifts, over the window, by this share of the run's extent.
SHORT_RETURN, _DRIFT = 16, 0.02
# The logarithm of the factor by which a run that drifts away grows in the last window is 0.5.
_SWELLING = 0.4
# Cycles of up to this many periods are always examined.
_SHORT_CYCLE = 64


class Window(NamedTuple):
    """What has been seen of a run in its present window, at the starts of the input's periods."""

    index: Array
    periods: Array
    first: Array  # the state at its start
    state: Array
    emphasis: Array
    low: Array
    high: Array
    return_periods: Array  # after how many the run first closed, or else came nearest to `first`
    return_gap: Array
    gap_before: Array  # of the nearest return before that one
    tangent: Array
    growth: Array  # the logarithm of the factor by which the tangent grew
    weighted_growth: Array
    # From the window before:
    scales: Array
    extent: Array
    last_growth: Array  # weighted
    was_closed: Array

    @classmethod
    def before_the_first(cls, state: Array) -> Self:
        """For one member."""
        count, zero, zeros = jnp.int32(0), jnp.zeros((), state.dtype), jnp.zeros_like(state)
        run = count, count, state, state, zeros, zeros, zeros, count, zero, zero
        return cls(*run, zeros, zero, zero, zeros, zeros, zero + jnp.nan, jnp.bool(False))

    @property
    def stage(self) -> Int[Array, "..."]:
        """The stage in which this window is watched. After the last, only the outputs are left."""
        cases = [(self.index < _FIRST_TEST, Stage.transient), (self.index <= _LAST, Stage.tests)]
        return first_true(cases, Stage.measure)


class Watcher(NamedTuple):
    """Follows a tile of runs through their windows."""

    system: PeriodicSystem
    tolerance: Tolerance
    transient: int
    has_tangent: bool

    def take_turn(
        self, window: Window, attractor: Attractor, most_periods: int
    ) -> tuple[Window, Attractor, Int[Array, " lanes"]]:
        """Go on until some lane's window ends. Also return the stage that each lane waits for."""
        length = window_periods(self.transient, self.system.period, window.index)
        window = where_lanes(window.periods == 0, self._opened(window), window)
        periods = jnp.minimum((length - window.periods).min(), most_periods)
        window = self._watch(window, length, periods)
        judged = self._judge(window, attractor, length)
        return where_lanes(window.periods == length, judged, (window, attractor, window.stage))

    def _opened(self, window: Window) -> Window:
        sizes = jnp.maximum(abs(window.state), jnp.maximum(-window.low, window.high))
        u = self.system.input_at(-1)
        scales = entry_scales(lambda v: self.system.push_vector(window.state, v, u)[1], sizes)
        rounding = _ROUNDINGS * float(jnp.finfo(sizes.dtype).eps)
        moved = nudged(window.state, scales, self.tolerance, rounding)
        state = jnp.where(window.index == _SYMMETRY_BREAK + 1, moved, window.state)
        # A singular Jacobian may have confined the tangent to some entries, or wiped it out.
        generic = generic_basis(len(state), 1, 1, state.dtype)[:, 0] * as_units(scales)
        seed = generic / peak(generic) * jnp.where(peak(window.tangent) > 0, rounding, 1)
        zero = jnp.zeros_like(window.growth)
        return window._replace(
            first=state,
            state=state,
            emphasis=self.tolerance.emphasis(scales, peak(sizes)),
            low=state,
            high=state,
            return_periods=jnp.zeros_like(window.periods),
            return_gap=zero + jnp.inf,
            gap_before=zero + jnp.inf,
            tangent=jnp.where(abs(window.tangent) > 0, window.tangent, seed),
            growth=zero,
            weighted_growth=zero,
            scales=scales,
        )

    def _allowed(self, window: Window) -> Array:
        return self.tolerance.at(peak(window.first))

    def _watch(self, window: Window, length: Array, periods: Array) -> Window:
        allowed = self._allowed(window)

        def period(_: Array, old: Window) -> Window:
            if self.has_tangent:
                state, tangent, growth = self.system.stretch(old.state, old.tangent)
                # Rounding can drop chaos onto an unstable fixed point, as it does the logistic map
                # at 4. A small step back towards the window's first state frees it.
                freed = state + _ROUNDINGS * jnp.finfo(state.dtype).eps * (old.first - state)
                state = jnp.where((state == old.state).all(0), freed, state)
                time = (old.periods.astype(growth.dtype) + 0.5) / length
                weight = 30 * jnp.square(time * (1 - time))  # whose mean is 1
                old = old._replace(
                    tangent=tangent,
                    growth=old.growth + growth,
                    weighted_growth=old.weighted_growth + weight * growth,
                )
            else:
                state = self.system.advance(old.state)
            gap = peak((state - old.first) * old.emphasis)
            is_nearest = (gap < old.return_gap) & (old.return_gap > allowed)
            return old._replace(
                periods=old.periods + 1,
                state=state,
                low=jnp.minimum(old.low, state),
                high=jnp.maximum(old.high, state),
                return_periods=jnp.where(is_nearest, old.periods + 1, old.return_periods),
                return_gap=jnp.where(is_nearest, gap, old.return_gap),
                gap_before=jnp.where(is_nearest, old.return_gap, old.gap_before),
            )

        return repeat(periods, period, window, self.system.period)

    def _judge(
        self, window: Window, attractor: Attractor, length: Array
    ) -> tuple[Window, Attractor, Array]:
        """End a window. A run that closed or seems to settle is a candidate for `cycles.py`."""
        overflowed = ~jnp.isfinite(peak(window.state))
        closed = window.return_gap <= self._allowed(window)
        regime = first_verdict([(overflowed, Regime.diverged)])
        following = window._replace(index=window.index + 1, periods=jnp.zeros_like(window.periods))
        multiple, state, settles = window.return_periods, window.state, False
        creeps = False
        if not self.has_tangent:
            # These wait: a run that nears an orbit from alternate sides, and so first closes at a
            # multiple of its period, and a long cycle, which may well be rounded chaos.
            wobbles = window.gap_before <= wobble_limit(self.tolerance, peak(window.first))
            following = following._replace(was_closed=closed)
            closed &= (~wobbles | window.was_closed) & (multiple <= _SHORT_CYCLE)
            if skipping_steps(len(state), self.system.period) is not None:
                is_slow = window.return_gap < _CREEPING * peak(window.first)
                creeps = (window.index == _SKIP) & (multiple == 1) & is_slow
        else:
            verdict = self._test(window, length)
            # Chaos and tori come back to within the tolerance too, by chance.
            by_chance = (verdict != Regime.unresolved) & (multiple > _SHORT_CYCLE)
            regime = jnp.where(overflowed | (closed & ~by_chance), regime, verdict)
            settles = jnp.maximum(window.weighted_growth, window.last_growth) < -_TORUS_GROWTH
            settles &= (window.weighted_growth > -_CLOSES_SOON) | (window.index >= _LAST - 1)
            # Near a period doubling, the nearest return takes twice the orbit's period.
            halves = ~closed & (window.index % 2 == 0) & (multiple % 2 == 0)
            multiple = jnp.where(halves & (multiple <= _SHORT_CYCLE), multiple // 2, multiple)
            growth = jnp.where(regime == Regime.chaotic, window.growth, window.weighted_growth)
            attractor = attractor._replace(exponent=growth / (length * self.system.period))
            following = following._replace(
                extent=window.high - window.low, last_growth=window.weighted_growth
            )
        is_known = regime != Regime.unresolved
        stage = first_true(
            [(is_known | closed, Stage.measure), (settles, Stage.newton), (creeps, Stage.skip)],
            following.stage,
        )
        attractor = attractor._replace(
            regime=regime,
            multiple=jnp.where(~is_known & (closed | settles), multiple, 0),
            state=state,
            scales=window.scales,
        )
        return following, attractor, stage

    def _test(self, window: Window, length: Array) -> Int[Array, " lanes"]:
        """The regime of a run that has not closed."""
        sizes = jnp.maximum(-window.low, window.high)
        # Only an entry that ends near its greatest size can be on its way to infinity.
        rising = (4 * abs(window.state) > sizes) & (window.scales > 0) & (sizes > 1)
        swelling = jnp.log(jnp.where(rising, sizes / window.scales, 1).max(0))
        growth, weighted = window.growth, window.weighted_growth
        stretches = (growth > _CHAOTIC_GROWTH) & (weighted > _CHAOTIC_GROWTH / 2)

        ranges = window.high - window.low
        now, before = ((extent * window.emphasis).sum(0) for extent in (ranges, window.extent))
        steady = abs(now - before) <= _STEADY * now
        drift = window.return_gap * length / window.return_periods
        goes_round = (window.return_periods > SHORT_RETURN) | (
            drift > _DRIFT * peak(ranges * window.emphasis)
        )
        # A run that only moves away is nearest to its first state after one period.
        comes_back = window.return_periods > 1
        is_neutral = (abs(window.last_growth) < 10 * _TORUS_GROWTH) & (
            abs(weighted) < _TORUS_GROWTH
        )
        drifts_off = (window.index == _LAST) & (swelling > _SWELLING) & (weighted > -_TORUS_GROWTH)
        return first_verdict(
            [
                (stretches & (swelling < growth / 4), Regime.chaotic),
                (is_neutral & steady & goes_round & comes_back, Regime.quasiperiodic),
                (drifts_off, Regime.diverged),
            ]
        )


def window_periods(transient: int, period: int, index: Array | int) -> Int[Array, "..."]:
    """The length of a window. Those before the first test add up to the transient."""
    first = max(math.ceil(transient / 2**_FIRST_TEST / period), 2)
    return (first << jnp.array(_DOUBLINGS, jnp.int32))[jnp.minimum(index, _LAST)]
