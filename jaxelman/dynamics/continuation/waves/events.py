"""Name the events on a branch of oscillations."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ....core.fields import construct
from ...oscillations.collocation import Linearisation
from ...oscillations.curve import Curve
from ...oscillations.wave import stack
from ..delayed.equilibrium import Equilibrium
from ..paths.kinds import Crossings, Event
from ..paths.naming import name_events
from ..paths.points import Indices, Points
from .births import gives_birth, is_supercritical
from .stability import turn_of_mode

if TYPE_CHECKING:
    from .branches import WaveBranches

# Crossings within this many cube roots of the grain may be one event.
_ONE_EVENT = 6
# A discrete network's mode that turns by less than this in a period has the multiplier 1.
_NO_TURN = 1e-3


def name_wave_events(kind: "WaveBranches", crossings: Crossings) -> list[Event]:
    """Those of all links. Their points `at` get records of their own."""
    rows, joined = _joined(crossings)
    named, events = name_events(joined, np.zeros(len(rows), bool)), []
    for index, (row, names) in enumerate(zip(rows.tolist(), named, strict=True)):
        at = crossings.at.take([row])
        if kind.may_merge and not at.z[0, kind.is_odd].any():
            events.append(_merger(kind, row, crossings.before.take([row]), at))
            continue
        solver = kind.points_of(int(at.member[0]))
        linear = solver.linearise(at.z[0], at.memory[0])
        crossings.at.memory[row] = record = solver.record_of(linear, at.memory[0])
        counts = int(joined.before.unstable[index]), int(joined.after.unstable[index])
        wave, period = stack([record.wave], ()), record.curve.period
        own = [Event(row, name, wave, a, a / period, rank=rank) for name, a, rank in names]
        if wave.multipliers is None and any(event.kind == "branch_point" for event in own):
            own = _by_turns(own[0], linear, *sorted(counts)) or own
        if len(own) == 1 and gives_birth(own[0].kind, own[0].frequency * period):
            at = crossings.at.take([row])
            own = [own[0]._replace(supercritical=is_supercritical(kind, at, own[0].kind))]
        events += own
    return events


def _joined(crossings: Crossings) -> tuple[Indices, Crossings]:
    """Join neighbouring links that both seem to hold a branch point, and give the rows that remain.

    The first sign is the product of two, which are found apart and change together at a fold.
    Their errors can put them in different links.
    """
    before, at, after, smooth = crossings
    is_singular = before.signs[:, 0] != after.signs[:, 0]
    is_near = (np.diff(at.leg) == 0) & (np.diff(at.place) < _ONE_EVENT * np.cbrt(at.grain[1:]))
    firsts = np.flatnonzero(np.append(True, ~(is_near & is_singular[1:] & is_singular[:-1])))
    lasts = np.append(firsts[1:], at.rows) - 1
    changes = abs(before.unstable - after.unstable)
    rows = np.array([a + changes[a : b + 1].argmax() for a, b in zip(firsts, lasts, strict=True)])
    return rows, Crossings(before.take(firsts), at.take(rows), after.take(lasts), smooth[rows])


def _by_turns(event: Event, linear: Linearisation, low: int, high: int) -> list[Event]:
    """Name what a discrete network's exponents from `low` to `high` do. They have no angles."""
    if low == high:
        return []
    turn, period = turn_of_mode(linear, low), linear.curve.period
    angle = abs(math.remainder(turn * period, 2 * math.pi))
    if angle < _NO_TURN:
        return []
    if angle > math.pi - _NO_TURN:
        frequency = math.pi / period
    elif high - low == 2:
        return [event._replace(kind="neimark_sacker", angle=angle, frequency=turn, rank=0)]
    else:  # a real mode that fits no two periods changes its sign in each step
        frequency = math.pi
    doubling = event._replace(kind="period_doubling", angle=math.pi, frequency=frequency)
    return [doubling._replace(rank=rank) for rank in range(high - low)]


def _merger(kind: "WaveBranches", row: int, last: Points, at: Points) -> Event:
    """The end of a branch whose odd harmonics have vanished."""
    record, solver = at.memory[0], kind.points_of(int(at.member[0]))
    linear = solver.linearise(at.z[0], record)
    critical = last.rates[0, np.nanargmin(abs(last.rates))]
    common: dict[str, Any] = {"supercritical": bool(critical < 0), "is_last": True}
    if not kind.layout.is_forced and not record.curve.swing.any():
        frequency, mode = record.curve.frequency, last.memory[0].curve.coefficients[1]
        if linear.collocation.coupling is None:
            point = stack([record.wave], ())
            return Event(row, "neimark_sacker", point, frequency, frequency, **common)
        rest = construct(
            Equilibrium,
            states=record.curve.coefficients[0].real.astype(kind.dtype),
            stable=np.False_,
            frequency=kind.dtype.type(frequency),
            residual=kind.dtype.type(abs(linear.residual[0] / linear.smoothing[0]).max()),
            success=np.True_,
            result=record.wave.result,
        )
        mode = (mode / np.linalg.norm(mode)).astype(record.wave.harmonics.dtype)
        return Event(row, "hopf", rest, None, frequency, eigenvector=mode, **common)
    half = Curve(record.curve.coefficients[::2], 2 * record.curve.frequency)
    linear = Linearisation(linear.collocation, half)
    wave = stack([solver.record_of(linear, record).wave], ())
    return Event(row, "period_doubling", wave, math.pi, math.pi / half.period, **common)
