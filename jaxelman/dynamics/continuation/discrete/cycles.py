"""What branches of orbits and curves of their bifurcations share: each point is a cycle."""

import abc
import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float, PyTree

from ....batching.batches import Batch
from ....batching.hardware.blas import with_one_blas_thread
from ....batching.hardware.target import on_cpu
from ....batching.hardware.threads import free_cores, in_threads
from ....core.fields import construct, replace
from ....core.results import Result
from ...orbits.orbit import Orbit
from ..families import Fixed, Ranges
from ..paths.kinds import AbstractKind
from ..paths.limits import LEAST_NEUTRAL
from ..paths.points import Flags, Numbers, Points, Vectors, length, take
from . import kernels
from .bordered import most_growth
from .critical import CycleProblem
from .family import DiscreteFamily, as_rows

Pencils = Float[np.ndarray, "count n _"]

# The least logarithm of a multiplier. Smaller ones underflow in float32.
_LEAST_RATE = -80.0
# Newton's last correction is at most this share of the nearest exponent's distance from zero.
_SHARE_OF_MARGIN = 1e-3
# With fewer small branches, threads would only wait for their turns at the interpreter.
_LEAST_THREADED = 200


class AbstractCycles(AbstractKind):
    """Cycles of a family of discrete networks. Its memory is the extremes of each entry."""

    plural, height_label = "orbits", "output {}, once a period"
    input_period: int

    def __init__(
        self,
        family: DiscreteFamily,
        equations: CycleProblem,
        ranges: Ranges,
        fixed: Fixed,
        members: int = 1,
    ):
        self.equations, self.fixed, self.names = equations, fixed, tuple(ranges)
        self.size, self.period = family.size, equations.period
        self.input_period, self.dtype = family.types[1].shape[0], family.types[1].dtype
        self.name = equations.kind or "orbit"
        self.low, self.high = np.array([*ranges.values()], self.dtype).astype(float).T
        self.family, self.members, self.is_wide = family, members, family.is_wide
        self.kernels = kernels.Kernels(family, equations, self.high - self.low, members)
        self.widths = np.concatenate([[np.pi] * equations.own, self.high - self.low])
        is_heavy = self.kernels.lanes == 1 or members >= _LEAST_THREADED
        self.in_threads = is_heavy and on_cpu() and free_cores() > 1 and family.is_reentrant
        # A second core can try the step after the next. More would mostly be wasted.
        self.lanes = max(self.kernels.lanes, 1 + self.in_threads)
        # Lengths count the states by their mean square and leave the modes out.
        self.seen = np.arange(equations.copies * self.size) < self.size
        of_states = np.tile(self.seen, self.period) / (self.period * self.size)
        self.weights = np.concatenate([of_states, np.ones(equations.parameters)])
        self.matrices = Batch.of(like=(np.broadcast_to(0.0, (len(self.seen),) * 2), 2))
        # Rounding moves a multiplier by this much. So a neutral one counts as stable.
        self.neutral = max((2 + self.period + self.size) * self.rounding, LEAST_NEUTRAL)

    @property
    def rounding(self) -> float:
        return float(np.finfo(self.kernels.dtype).eps)

    @functools.cached_property
    def can_widen(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.family.can_widen(self.fixed)

    @functools.cached_property
    def recorder(self) -> kernels.Kernels:
        """Outputs and residuals are those of the user's own precision."""
        if not self.is_wide:
            return self.kernels
        narrow = replace(self.family, is_wide=False)
        return kernels.Kernels(narrow, self.equations, self.high - self.low, self.members)

    def unsolved(self, members: np.ndarray, z: Vectors, memory: np.ndarray | None = None) -> Points:
        """Rows that can stand for neighbours, where there are none yet."""
        if memory is None:
            memory = np.tile([[np.inf], [-np.inf]], (len(z), 1, self.size))
        zeros, none = np.zeros(len(z)), np.zeros((len(z), 0))
        return Points(2 * members, zeros, z, z, z, zeros, memory, none + 0j, none)

    def run(self, function: Callable, steep: Flags, near: Points, *rows: np.ndarray) -> PyTree:
        """One of `kernels` for each row, with orthogonal elimination for the `steep` ones."""
        fixed = {name: values[near.member] for name, values in self.fixed.items()}
        if steep.all() or not steep.any():
            return self.kernels.run(function, bool(steep[0]), fixed, *rows)
        parts = [
            self.run(function, steep[some], near.take(some), *take(rows, some))
            for some in (~steep, steep)
        ]
        order = np.argsort(np.argsort(steep, kind="stable"))
        return [np.concatenate(both)[order] for both in zip(*parts, strict=True)]

    def is_steep(self, points: Points) -> Flags:
        """Whether the multipliers are so large that plain products are of no use nearby."""
        return points.rates.max(1, initial=0) > 0.75 * np.log(most_growth(self.kernels.dtype))

    def correct(
        self,
        near: Points,
        guess: Vectors,
        normal: Vectors,
        tolerance: Numbers,
        patient: bool = False,
    ) -> tuple[Points, Flags]:
        def correct_rows(rows: slice) -> tuple[Points, Flags]:
            some = take((guess, normal, tolerance), rows)
            return self._correct(near.take(rows), some[0], some[1], some[2], patient)

        def work() -> tuple[Points, Flags]:
            if self.kernels.lanes > 1 or near.rows == 1 or not self.in_threads:
                return self._correct(near, guess, normal, tolerance, patient)
            # A large network's rows are worth a core each.
            each = map(slice, range(near.rows), range(1, near.rows + 1))
            points, solved = zip(*in_threads(correct_rows, each, True), strict=True)
            return Points.join(points), np.concatenate(solved)

        return with_one_blas_thread(self.matrices, work)

    @np.errstate(all="ignore")  # the rows that fail hold anything
    def _correct(
        self, near: Points, guess: Vectors, normal: Vectors, tolerance: Numbers, patient: bool
    ) -> tuple[Points, Flags]:
        normal = normal / abs(normal).max(1, keepdims=True)  # it may not fit float32
        # The multipliers are those before the last correction, which must not change their side.
        margin = _SHARE_OF_MARGIN * abs(near.rates).min(1, initial=np.inf)
        tolerance = np.where(np.isinf(tolerance), tolerance, np.minimum(tolerance, margin))
        rows = guess, normal, near.memory, tolerance, np.full(near.rows, patient)
        steep = self.is_steep(near)
        answer = kernels.Answer._make(self.run(kernels.corrected, steep, near, *rows))
        if (again := np.array(answer.is_steep)).any():
            redone = self.run(kernels.corrected, again[again], near.take(again), *take(rows, again))
            for whole, part in zip(answer, redone, strict=True):
                whole[again] = part
        return self._as_points(near, answer, steep | again)

    def _as_points(
        self, near: Points, answer: kernels.Answer, steep: Flags
    ) -> tuple[Points, Flags]:
        z, tangent, pencil = (np.asarray(array, float) for array in answer[:3])
        q, sizes, units = len(self.widths), answer.sizes, answer.units
        scale = np.empty(z.shape)
        scale[:, :-q], scale[:, -q:] = np.tile(self.seen / units, self.period), 1 / self.widths
        tangent /= length(tangent * scale, self.weights)[:, None]
        solved = np.asarray(answer.solved) & np.isfinite(tangent.sum(1) + pencil.sum((1, 2)))
        pencil[~solved] = 0
        # An entry that has always been zero is not rounded.
        of_states = np.square(sizes / units * answer.extremes.any(1))[:, : self.size].sum(1)
        of_parameters = np.square(z[:, -q:] / self.widths).sum(1)
        grain = self.rounding * np.sqrt(1 + of_states / self.size + of_parameters)
        heading = np.hstack([tangent[:, : len(self.seen)] / sizes, tangent[:, -q:] / self.widths])
        stability = self.stability(
            pencil, _exponents(pencil, steep & solved, self.rounding), heading
        )
        points = Points(
            near.leg, near.place, z, tangent, scale, grain, np.asarray(answer.extremes), *stability
        )
        return points, solved

    @abc.abstractmethod
    def stability(
        self, pencil: Pencils, exponents: Complex[np.ndarray, "count n"], tangent: Vectors
    ) -> tuple[np.ndarray, np.ndarray]:
        """The exponents and signs of `Points`, given those of the whole step and `(v[0], p)`."""

    def cycles(self, z: Vectors) -> Float[np.ndarray, "count period _"]:
        return z[:, : -len(self.widths)].reshape(len(z), self.period, len(self.seen))

    def solutions(self, points: Points) -> Orbit:
        some = points if points.rows else self.unsolved(np.zeros(1, int), self.weights[None])
        rows = self.cycles(some.z)[..., : self.size], some.z[:, -len(self.names) :]
        fixed = {name: values[some.member] for name, values in self.fixed.items()}
        states, outputs, residual = self.recorder.run(kernels.recorded, False, fixed, *rows)
        orbits = construct(
            Orbit,
            states=states,
            outputs=outputs,
            residual=residual,
            success=np.ones(some.rows, bool),
            result=construct(Result, code=np.zeros(some.rows, np.int8)),
            settled=(some.unstable == 0) & (self.equations.kind is None),
            period=self.period,
        )
        return orbits if points.rows else orbits[:0]

    def variables(self, solutions: Orbit) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        return {
            "states": (("step", "state"), np.asarray(as_rows(solutions.states, 2))),
            "outputs": (("step", "output"), np.asarray(as_rows(solutions.outputs, 2))),
        }

    def heights(self, solutions: Orbit) -> Float[np.ndarray, "*batch lines outputs"]:
        outputs = as_rows(solutions.outputs, np.ndim(solutions.success) + 1)
        return np.asarray(outputs)[..., :: self.input_period, :]

    def nearest_copy(self, goal: Vectors, here: Points) -> Vectors:
        """An orbit of several input periods is the same when shifted by whole ones."""
        if self.period == self.input_period:
            return goal
        cycles, q = self.cycles(goal), len(self.widths)
        shifts = np.arange(0, self.period, self.input_period)
        # The first state tells the copies apart.
        gaps = (cycles[:, shifts] - self.cycles(here.z)[:, :1]) * self.cycles(here.scale)[:, :1]
        nearest = shifts[np.square(gaps).sum(2).argmin(1)]
        steps = np.add.outer(nearest, np.arange(self.period)) % self.period
        shifted = np.take_along_axis(cycles, steps[..., None], 1)
        return np.concatenate([shifted.reshape(len(goal), goal.shape[1] - q), goal[:, -q:]], 1)


def _exponents(pencil: Pencils, steep: Flags, rounding: float) -> Complex[np.ndarray, "count n"]:
    """The logarithms of the multipliers, largest first, with angles in [0, π]."""
    n = pencil.shape[1]
    last, first = pencil[..., :n], pencil[..., n : 2 * n]
    values = np.linalg.eigvals(first).astype(complex, copy=False)
    for row in np.flatnonzero(steep):
        values[row] = scipy.linalg.eigvals(first[row], last[row], check_finite=False)
    # A product resolves multipliers down to the rounding of its largest, and a pencil those that
    # are neither huge nor tiny. Noise in the others would look like curvature.
    digits = -0.75 * np.log(rounding)
    rates = np.fmax(np.fmin(np.log(abs(values)), digits), _LEAST_RATE)
    rates = np.maximum(rates, np.where(steep, 0, rates.max(1))[:, None] - digits)
    return np.sort(rates + 1j * abs(np.angle(values)), 1)[:, ::-1]
