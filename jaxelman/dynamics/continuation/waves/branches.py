"""Branches of oscillations in one parameter, as the path follower meets them.

A cycle that shrinks into a Hopf point, and a doubled one that halves again, both lose their odd
harmonics. Beyond that the branch would only repeat itself half a period later. So steps are kept
from passing it, and once a multiplier is close to 1 the end is extrapolated, as the vertex of a
parabola.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ....core.results import Reason
from ...oscillations.collocation import Linearisation
from ...oscillations.curve import to_nodes, with_highest
from ...oscillations.member import on_host
from ...oscillations.wave import Oscillation, as_oscillation, stack
from ..delayed.equilibrium import Equilibrium
from ..families import Fixed, Ranges
from ..paths.kinds import GOING, AbstractKind, Crossings, End, Event
from ..paths.points import Flags, Indices, Numbers, Points, Vectors, length
from .events import name_wave_events
from .layout import Layout, Vector
from .points import WavePoints

# In a step the odd harmonics keep at least the first share of themselves. They are vanishing if
# they keep less than the second.
_LEAST_KEPT, _VANISHING = 0.25, 0.8
_GREATEST_LEVEL = 5.0  # beyond it, the wiggles of an exponent tell of no event
_SAMPLES_A_HARMONIC = 8  # for the extremes in a plot


class WaveBranches(AbstractKind):
    """The oscillations of a batch. A point's memory is a `WaveRecord`.

    Attributes:
        multiple: How many periods of the input a forced oscillation spans.
        points_of: What solves for one member's points.
        with_multiple: Gives the same kind for another multiple.
    """

    name, plural, height_label = "oscillation", "oscillations", "output {}, least and greatest"

    def __init__(
        self,
        points_of: Callable[[int, int], WavePoints],
        multiple: int,
        ranges: Ranges,
        fixed: Fixed,
        dtype: np.dtype,
    ):
        self.with_multiple = lambda other: WaveBranches(points_of, other, ranges, fixed, dtype)
        self.points_of = functools.cache(functools.partial(points_of, multiple))
        self.fixed, self.names = fixed, tuple(ranges)
        self.low, self.high = np.array([*ranges.values()], dtype).astype(float).T
        self.dtype, first = dtype, self.points_of(0)
        self.layout: Layout = first.layout
        self.multiple, self.rtol = multiple, first.rtol
        self.weights, self.is_odd = self.layout.weights, self.layout.is_odd
        self.may_merge = not self.layout.is_forced or self.multiple % 2 == 0

    def correct(
        self,
        near: Points,
        guess: Vectors,
        normal: Vectors,
        tolerance: Numbers,
        patient: bool = False,
    ) -> tuple[Points, Flags]:
        def correct_row(row: int) -> tuple[Points, bool]:
            old, new = near.take([row]), None
            if patient or self._odd_share(guess[row], old) > _LEAST_KEPT:
                solver = self.points_of(int(old.member[0]))
                new = solver.correct(
                    old.memory[0], guess[row], normal[row], tolerance[row], patient
                )
            if new is None or not (patient or self._odd_share(new.z[0], old) > _LEAST_KEPT / 2):
                return old._replace(z=guess[[row]]), False
            if not patient and self._is_merging(old, new):
                new.memory[0] = dataclasses.replace(new.memory[0], end=End.merged)
            return new._replace(leg=old.leg, place=old.place), True

        rows = on_host(lambda: [*map(correct_row, range(near.rows))])
        points, solved = zip(*rows, strict=True)
        return Points.join(points), np.array(solved)

    def _odd_share(self, z: Vector, old: Points) -> float:
        """How much of an old point's odd harmonics is left in `z`, where they could vanish."""
        if not self.may_merge:
            return 1.0
        metric = self.is_odd * np.square(old.scale[0]) * old.z[0]
        return metric @ z / (metric @ old.z[0])

    def _is_merging(self, old: Points, new: Points) -> bool:
        least_level = self.points_of(int(old.member[0])).least_level
        is_critical = max(np.nanmin(abs(point.rates)) for point in (old, new)) < least_level
        return bool(is_critical) and self._odd_share(new.z[0], old) < _VANISHING

    def ends(self, points: Points) -> Indices:
        return np.array([GOING if record.end is None else record.end for record in points.memory])

    def merge(self, last: Points) -> Points:
        (z,), (tangent,), (near,) = last.z, last.tangent, last.memory
        metric = np.square(last.scale[0]) * self.is_odd * z
        # All other entries change as the square of the odd harmonics.
        z = np.where(self.is_odd, 0, z - (metric @ z) / (metric @ tangent) / 2 * tangent)
        solver = self.points_of(int(last.member[0]))
        member = solver.member(z[-1])
        curve = self.layout.curve(z, near.curve, member).resolved_to(near.curve.highest)
        # At a Hopf point the even harmonics vanish too, as the square of the first.
        strengths = np.linalg.norm(near.curve.coefficients[1:], axis=1)
        is_hopf = not self.layout.is_forced and strengths[::2].sum() > strengths[1::2].sum()
        is_kept = curve.orders == 0 if is_hopf else curve.orders % 2 == 0
        curve = curve._replace(coefficients=curve.coefficients * is_kept[:, None])
        z = self.layout.vector(curve, z[-1])[None]
        return last._replace(
            place=last.place + length((z - last.z) * last.scale, self.weights),
            z=z,
            memory=np.array([solver.record_of(Linearisation(member, curve), near, near.stability)]),
        )

    def levels(self, chain: Points) -> Float[np.ndarray, "count _"]:
        # Beside a huge multiplier, the stable ones come and go with the rounding.
        is_lost = np.isnan(chain.exponents) & (chain.rates[:, :1] > _GREATEST_LEVEL)
        return np.clip(np.where(is_lost, -np.inf, chain.rates), -_GREATEST_LEVEL, _GREATEST_LEVEL)

    def events(self, crossings: Crossings) -> list[Event]:
        return on_host(lambda: name_wave_events(self, crossings))

    def solutions(self, points: Points) -> Oscillation:
        if points.rows:
            return stack([record.wave for record in points.memory], (points.rows,))
        equation = self.points_of(0).member(float(self.high[0])).equation
        return stack([as_oscillation(equation, Reason.invalid)], (1,))[:0]

    def variables(self, solutions: Oscillation) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        harmonics = np.asarray(solutions.harmonics)
        return {
            "period": ((), np.asarray(solutions.period)),
            "exponent": ((), np.asarray(solutions.exponent)),
            "magnitudes": (("harmonic", "output"), abs(harmonics)),
            "phases": (("harmonic", "output"), np.angle(harmonics)),
        }

    def heights(
        self, solutions: Oscillation | Equilibrium
    ) -> Float[np.ndarray, "*batch 2 outputs"]:
        if isinstance(solutions, Equilibrium):  # at a Hopf point
            return np.stack(2 * [np.asarray(solutions.states)], -2)
        harmonics = np.asarray(solutions.harmonics)
        outputs = to_nodes(with_highest(harmonics, _SAMPLES_A_HARMONIC * harmonics.shape[-2]))
        return np.stack([outputs.min(-2), outputs.max(-2)], -2)

    def nearest_copy(self, goal: Vectors, here: Points) -> Vectors:
        """A curve may be shifted by periods of the input, or of its strongest harmonic."""
        nearest = goal.copy()
        for row, record in enumerate(here.memory):
            count = (
                self.multiple
                if self.layout.is_forced
                else self.layout.strongest(record.phase_normal)
            )
            if count > 1:
                copies = np.array([self.layout.shifted(goal[row], k / count) for k in range(count)])
                gaps = length((copies - here.z[row]) * here.scale[row], self.weights)
                nearest[row] = copies[gaps.argmin()]
        return nearest
