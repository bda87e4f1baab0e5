"""Name the events in a link, by the exponents that cross zero and the signs that change.

The exponents of `Points` have imaginary parts of 0 or more. Its signs are those of the branch
points, of a real exponent, and for periodic solutions of a multiplier at -1, in that order.
"""

import numpy as np

from .kinds import Crossings
from .points import Flags

# A true fold this near a vertex would have an exponent of about the fourth power of that distance.
_NEAR_VERTEX = 1e-3


def name_events(
    crossings: Crossings, is_kink: Flags, periodic: bool = True
) -> list[list[tuple[str, float, int]]]:
    """The kind, imaginary part and rank of each link's events: one for each exponent or pair.

    The exponents are logarithms of multipliers if the solutions are `periodic`, and else roots.
    """
    before, at, after, smooth = crossings
    half_turn, of_pair = (np.pi, "neimark_sacker") if periodic else (np.inf, "hopf")
    counts = np.stack([before.unstable, after.unstable], 1)
    # If the link did not resolve the crossing, the exponents are known only on the unstable side.
    outside = np.where(counts[:, :1] > counts[:, 1:], before.exponents, after.exponents)
    angles = np.where(smooth[:, None], at.exponents, outside)
    angles = np.imag(angles).tolist()
    flips, reals = (before.signs != after.signs).tolist(), np.sqrt(at.grain).tolist()
    named, vertices = [], []
    for row, (low, high) in enumerate(np.sort(counts).tolist()):
        if is_kink[row]:
            named.append([("kink", np.nan, 0)])
            continue
        (branches, at_one, *at_minus_one), real = flips[row], reals[row]
        crossing = angles[row][low:high]
        ones = sum(angle < real for angle in crossing)
        minus_ones = sum(angle > half_turn - real for angle in crossing)
        # The determinants also show crossings that cancel in the count.
        ones += (ones + at_one) % 2
        minus_ones += (minus_ones + sum(at_minus_one)) % 2
        if branches and not ones:
            vertices.append(row)
        folds = int(ones > 0 and at_one != branches)
        pairs = sorted(angle for angle in crossing if real <= angle <= half_turn - real)[::2]
        named.append(
            [("fold", 0.0, 0)] * folds
            + [("branch_point", 0.0, rank) for rank in range(folds, max(ones, branches))]
            + [("period_doubling", np.pi, rank) for rank in range(minus_ones)]
            + [(of_pair, angle, 0) for angle in pairs]
        )
    for row in vertices:
        # There the exponent only touches zero, so rounding can make it seem to cross twice.
        is_near = abs(at.place - at.place[row]) < np.maximum(6 * np.cbrt(at.grain), _NEAR_VERTEX)
        for other in np.flatnonzero(is_near & (at.leg == at.leg[row])):
            named[other] = [event for event in named[other] if event[0] != "fold"]
    return named
