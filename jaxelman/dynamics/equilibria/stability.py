"""Whether equilibria are stable: tests that hold for all delays first, and roots otherwise."""

import numpy as np
from jaxtyping import Bool, Shaped

from ...intervals.arithmetic import TINY, Interval
from ...intervals.matrix_bounds import approximate_solve, m_matrix_test
from ..roots.count import Characteristic, ContourFailure, count_right_of
from .equations import Equations, Points
from .search import batch_size

M_MATRIX, DETERMINANT, ROOTS, UNDECIDED = "M-matrix", "determinant", "roots", "undecided"


def stable_for_all_delays(equations: Equations, boxes: Interval) -> Bool[np.ndarray, " K"]:
    """The M-matrix test on the slopes in and just around each box."""
    lipschitz = lipschitz_near(equations, boxes)
    parts = np.array_split(lipschitz, len(boxes) // batch_size(equations.size) + 1)
    return np.concatenate([m_matrix_test(equations.gains(part))[0] for part in parts])


def lipschitz_near(equations: Equations, boxes: Interval) -> Points:
    return equations.activations.slopes(boxes.widened(TINY)).magnitude


def judge(
    equations: Equations, points: Points, enclosures: Interval
) -> tuple[Bool[np.ndarray, " K"], Shaped[np.ndarray, " K"]]:
    """Which equilibria are stable, and the name of the test that decided each."""
    enclosed = np.isfinite(enclosures.magnitude).all(-1)
    stable = enclosed & stable_for_all_delays(equations, enclosures)
    evidence = np.where(stable, M_MATRIX, UNDECIDED).astype(f"U{len(DETERMINANT)}")
    open_ = ~stable & ~equations.has_kink(points)
    slopes = equations.slopes(points)

    # The characteristic function is positive far to the right, so this puts a root in between.
    odd = open_ & (np.linalg.slogdet(equations.jacobian(slopes)).sign < 0)
    evidence[odd], open_ = DETERMINANT, np.flatnonzero(open_ & ~odd)
    caught = _finds_unstable_root(equations, slopes[open_])
    evidence[open_[caught]] = ROOTS
    for index in open_[~caught]:
        blocks = Characteristic.at(equations, slopes[index]).blocks()
        try:
            if not any(count_right_of(block, -block.axis_width)[0] for block in blocks):
                stable[index], evidence[index] = True, ROOTS
            elif any(count_right_of(block, block.axis_width)[0] for block in blocks):
                evidence[index] = ROOTS
        except ContourFailure:
            pass
    return stable, evidence


def _finds_unstable_root(equations: Equations, slopes: Points) -> Bool[np.ndarray, " K"]:
    """Follow one root of each equilibrium by Newton's method, which is cheaper than counting.

    It starts from the mode that would grow fastest without delays.
    """
    caught, active = np.zeros(len(slopes), bool), np.flatnonzero(np.isfinite(slopes).all(-1))
    rates, modes = np.linalg.eig(-equations.jacobian(slopes[active]))
    fastest = np.real(rates).argmax(-1)
    mode = np.take_along_axis(modes, fastest[:, None, None], -1).astype(complex)
    linear = Characteristic.at(equations, np.ones(equations.size))
    z = np.full(len(active), (0.1 + 0.03j) * linear.unit)
    for _ in range(20):
        matrix, slope, _ = linear.matrices(z, slopes[active])
        direction = approximate_solve(matrix, slope @ mode)
        step = 1 / (mode.conj() * direction).sum((-2, -1))
        z, mode = z - step, direction / np.linalg.norm(direction, axis=-2, keepdims=True)
        done = abs(step) < 1e-6 * z.real
        caught[active[done & (z.real > 1e-6 * linear.unit)]] = True
        going = ~done & (z.real > -linear.unit)
        active, z, mode = active[going], z[going], mode[going]
    return caught
