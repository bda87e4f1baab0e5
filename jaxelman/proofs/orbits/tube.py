"""Prove that an orbit attracts, by following ellipsoids around it for one period.

Step k has its own norm |R[k] d|, where `P = Rᵀ R` solves the periodic Lyapunov equation

    P[k] = I + J[k]ᵀ P[k + 1] J[k] / rate².

Each ellipsoid is mapped into the next, so nothing is wrapped in a box. If the last lies within the
first and the steps' Lipschitz constants multiply to less than 1, Banach's theorem applies.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...batching.host import report_progress
from ...intervals.arithmetic import Interval, above, down, length_above
from ...intervals.matrix_bounds import approximate_inverse, norm_bound, solve_stein
from ...models.activations import Activations
from ..step_form import Feedback

# The starting radii that are tried. The small ones, in units of the residual, give the error bound.
# The large ones, which are Euclidean, give the basin to within a factor of √2.
_SMALL_RADII, _LARGE_RADII = 4.0 ** np.arange(12), 2 ** np.arange(-26, 10.1, 0.5)
# Enough for the sum over periods to converge at any rate that float64 can tell from 1.
_MOST_DOUBLINGS = 60
# Added to lengths that are divided by.
_SHORTEST = 1e-30


class Linearisation(NamedTuple):
    """A computed cycle: what each step misses by, and the network around it."""

    residuals: Interval
    z: Interval
    slopes: np.ndarray
    feedback: Feedback  # with `slopes` absorbed, so F holds the Jacobians


class Tube(NamedTuple):
    """An attracting orbit lies within `error` of the cycle, and draws in a ball at its start."""

    error: float
    basin: float
    factor: float
    basin_factor: float


class _Steps(NamedTuple):
    """For each step, what bounds its Lipschitz constant from one norm to the next."""

    linear: np.ndarray  # the constant at the absorbed slopes
    residual: np.ndarray
    reach: np.ndarray  # how far each neuron's input moves on the unit ellipsoid
    impact: np.ndarray  # how far a unit of each neuron's value moves the next state
    # The Gram matrices of those two maps, weighted so that their row sums bound their norms.
    reach_gram: np.ndarray
    impact_gram: np.ndarray
    extent: np.ndarray  # the Euclidean radius of the unit ellipsoid


def growth_rate(jacobians: Float[np.ndarray, "N n n"]) -> float:
    """The largest Floquet multiplier's modulus per step, in floating point."""
    product, log_size = np.eye(jacobians.shape[-1]), 0.0
    for jacobian in jacobians:
        product = jacobian @ product
        size = abs(product).max()
        if not 0 < size < np.inf:
            return float(size)
        product, log_size = product / size, log_size + np.log(size)
    log_radius = np.log(abs(np.linalg.eigvals(product)).max()) + log_size
    return float(np.exp(log_radius / len(jacobians)))


def prove_tube(cycle: Linearisation, activations: Activations, rate: float) -> Tube | None:
    """Try the norms that make the linearised orbit contract by `rate`, on a ladder of radii."""
    try:
        frames = _frames(cycle.feedback.F.centre / rate)
    except np.linalg.LinAlgError:
        return None
    steps, stretch = _measure(cycle, frames), norm_bound(Interval.of(frames[0]))
    ladder = [steps.residual.max() * _SMALL_RADII, stretch * _LARGE_RADII]
    radii, factors = _follow(cycle, activations, steps, np.sort(np.concatenate(ladder)))
    per_step = (Interval.of(factors).log().sum(0) / len(factors)).exp().high
    closed = np.flatnonzero((radii[-1] <= radii[0]) & (per_step < 1))
    if not len(closed):
        return None
    least, greatest = closed[0], closed[-1]
    error = above((radii[:-1, least] * steps.extent).max(), 1)
    basin = down(radii[0, greatest] / stretch)
    return Tube(float(error), float(basin), float(per_step[least]), float(per_step[greatest]))


def _frames(jacobians: Float[np.ndarray, "N n n"]) -> Float[np.ndarray, "N n n"]:
    """The Cholesky factors R of the periodic solution of `P[k] = I + J[k]ᵀ P[k + 1] J[k]`."""
    identity = np.eye(jacobians.shape[-1])
    form, product = 0 * identity, identity
    for jacobian in jacobians[::-1]:
        form, product = identity + jacobian.T @ form @ jacobian, product @ jacobian
    form = solve_stein(product, form, _MOST_DOUBLINGS)
    forms = np.empty_like(jacobians)
    for k in reversed(range(len(jacobians))):
        form = forms[k] = identity + jacobians[k].T @ form @ jacobians[k]
    return np.linalg.cholesky(forms).mT


def _measure(cycle: Linearisation, frames: np.ndarray) -> _Steps:
    report_progress("measuring each step in its norm")
    F, G, H, _, _ = cycle.feedback
    inverse, following = approximate_inverse(frames), np.roll(frames, -1, 0)
    # d = inverse @ e for some e no longer than `slack` times the norm of d.
    miss = length_above((Interval.of(frames) @ inverse - np.eye(F.shape[-1])).magnitude, (-2, -1))
    slack = np.where(miss < 0.5, above(1 + 2 * miss, 1), np.nan)
    inputs, outputs = H @ inverse, following @ G
    reach = above(length_above(inputs.magnitude) * slack[:, None] + _SHORTEST, 2)
    impact = above(length_above(outputs.magnitude, -2) + _SHORTEST, 1)
    reach_gram = (inputs @ inputs.mT).magnitude * np.square(slack)[:, None, None]
    return _Steps(
        linear=above(norm_bound(following @ (F @ inverse)) * slack, 1),
        residual=length_above((following @ cycle.residuals[..., None]).magnitude, (-2, -1)),
        reach=reach,
        impact=impact,
        reach_gram=above(reach_gram * impact[..., None] / reach[:, None], 4),
        impact_gram=above((outputs.mT @ outputs).magnitude * reach[..., None] / impact[:, None], 2),
        extent=above(length_above(inverse, (-2, -1)) * slack, 1),
    )


def _follow(
    cycle: Linearisation,
    activations: Activations,
    steps: _Steps,
    start: Float[np.ndarray, " rungs"],
) -> tuple[Float[np.ndarray, "ellipsoids rungs"], Float[np.ndarray, "N rungs"]]:
    """The radii of the ellipsoids that hold each image, and each step's Lipschitz constant."""
    period, neurons = cycle.slopes.shape
    relay = np.broadcast_to(cycle.feedback.E.magnitude, (period, neurons, neurons))
    radii, factors = [start], []
    for k, step in enumerate(map(_Steps._make, zip(*steps, strict=True))):
        report_progress(f"following ellipsoids, step {k} of {period}")
        # A slope that strays from the absorbed one also moves the inputs of later layers.
        relayed = stray = np.zeros((len(start), neurons))
        for stage in range(cycle.feedback.depth):
            if stage:
                relayed = above((stray * (step.reach + relayed)) @ relay[k].T, neurons + 2)
            z = cycle.z[k].widened(above(radii[-1][:, None] * (step.reach + relayed), 2))
            stray = activations.slopes(z).distance_from(cycle.slopes[k])
        # |outputs diag(stray) inputs| splits into two norms, each bounded by its Gram matrix.
        halves = [
            np.sqrt(above((stray @ gram).max(-1, initial=0), neurons))
            for gram in (step.reach_gram, step.impact_gram)
        ]
        factor = step.linear + halves[0] * halves[1] + (stray * relayed) @ step.impact
        factors.append(above(factor, neurons + 6))
        radii.append(above(factors[-1] * radii[-1] + step.residual, 2))
    return np.array(radii), np.array(factors)
