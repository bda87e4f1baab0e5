"""Whether equilibria are stable: tests that hold for all delays first, and roots otherwise.

If `I - |W| L / decay` is an M-matrix, with L the activations' Lipschitz constants nearby, an
equilibrium is exponentially stable for all delays. If `det(decay - W f')` is negative, it has a
positive real characteristic root for all delays.
"""

import numpy as np
from jaxtyping import Bool, Shaped

from ...batching.host import report_progress
from ...intervals.arithmetic import TINY, Interval
from ...intervals.matrix_bounds import approximate_solve, m_matrix_test
from ..delayed_form import Points
from ..roots.count import Characteristic, ContourFailure, count_right_of
from .equations import Equations

M_MATRIX, DETERMINANT, ROOTS, UNDECIDED = "M-matrix", "determinant", "roots", "undecided"

# Newton's method for one root starts here, in units of the roots' spacing, and takes so many steps.
# The start is off the real axis, which the iteration could not otherwise leave.
_FIRST_GUESS, _NEWTON_STEPS = 0.1 + 0.03j, 20
# It has found an unstable root when its step is this share of the real part.
_CONVERGED = 1e-6


def stable_for_all_delays(equations: Equations, boxes: Interval) -> Bool[np.ndarray, " K"]:
    """The M-matrix test on the slopes in and just around each box."""
    lipschitz = lipschitz_near(equations, boxes)
    parts = np.array_split(lipschitz, len(boxes) // equations.batch_size + 1)
    return np.concatenate([m_matrix_test(equations.gains(part))[0] for part in parts])


def lipschitz_near(equations: Equations, boxes: Interval) -> Points:
    """The activations' Lipschitz constants on slightly larger boxes."""
    return equations.activations.slopes(boxes.widened(TINY)).magnitude


def decide_stability(
    equations: Equations, points: Points, enclosures: Interval
) -> tuple[Bool[np.ndarray, " K"], Shaped[np.ndarray, " K"]]:
    """Which equilibria are stable, and the name of the test that decided each."""
    enclosed = np.isfinite(enclosures.magnitude).all(-1)
    stable = enclosed & stable_for_all_delays(equations, enclosures)
    evidence = np.where(stable, M_MATRIX, UNDECIDED).astype(f"U{len(DETERMINANT)}")
    slopes = equations.slopes(points)
    jacobians = equations.jacobian(slopes)
    pending = ~stable & ~equations.has_kink(points) & np.isfinite(jacobians).all((-2, -1))

    negative = pending & (np.linalg.slogdet(jacobians).sign < 0)
    # An enclosure shows that no rounding changes the determinant's sign.
    for index in np.flatnonzero(negative & ~enclosed):
        function = Characteristic.at(equations, slopes[index])
        negative[index] = not function.could_vanish(np.zeros(1, complex))[0]
    evidence[negative] = DETERMINANT

    pending = np.flatnonzero(pending & ~negative)
    caught = _finds_unstable_root(equations, slopes[pending])
    evidence[pending[caught]] = ROOTS
    for index in pending[~caught]:
        report_progress("counting characteristic roots")
        verdict = _stable_by_counting(Characteristic.at(equations, slopes[index]))
        if verdict is not None:
            stable[index], evidence[index] = verdict, ROOTS
    return stable, evidence


def _stable_by_counting(function: Characteristic) -> bool | None:
    """Whether all roots lie left of the imaginary axis, or None if that cannot be told."""
    decided = True
    for block in function.blocks():
        try:
            count, samples = count_right_of(block, -block.axis_width)
            # The line is sampled most densely where it passes a root.
            on_axis = samples is not None and block.could_vanish(samples.nearest_roots()).any()
            clear_of_axis = block.rounding_width if on_axis else block.axis_width
            if count and count_right_of(block, clear_of_axis)[0]:
                return False
            decided &= not (count or on_axis)
        except ContourFailure:
            decided = False
    return True if decided else None


def _finds_unstable_root(equations: Equations, slopes: Points) -> Bool[np.ndarray, " K"]:
    """Follow one root of each equilibrium by nonlinear inverse iteration: cheaper than counting.

    It starts from the mode that would grow fastest without delays.
    """
    caught, active = np.zeros(len(slopes), bool), np.arange(len(slopes))
    rates, modes = np.linalg.eig(-equations.jacobian(slopes))
    fastest = np.real(rates).argmax(-1)
    mode = np.take_along_axis(modes, fastest[:, None, None], -1).astype(complex)
    linear = Characteristic.at(equations, np.ones(equations.size))
    z = np.full(len(active), _FIRST_GUESS * linear.unit)
    for _ in range(_NEWTON_STEPS):
        if not len(active):
            break
        matrix, derivative, _ = linear.matrices(z, slopes[active])
        direction = approximate_solve(matrix, derivative @ mode)
        step = 1 / (mode.conj() * direction).sum((-2, -1))
        z, mode = z - step, direction / np.linalg.norm(direction, axis=-2, keepdims=True)
        done = abs(step) < _CONVERGED * z.real
        caught[active[done & (z.real > linear.rounding_width)]] = True
        going = ~done & (z.real > -linear.unit)
        active, z, mode = active[going], z[going], mode[going]
    return caught
