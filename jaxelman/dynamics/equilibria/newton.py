"""Equilibria in floating point, by damped Newton steps from many seeded starts."""

import numpy as np
from jaxtyping import Float

from ...batching.host import report_progress
from ...intervals.arithmetic import EPSILON, Interval
from ...intervals.matrix_bounds import approximate_inverse, approximate_solve
from .equations import Equations

Rows = Float[np.ndarray, "_ n"]

# The number of Newton starts times n³, which keeps their cost to a few seconds, and its limits.
_NEWTON_WORK, _FEWEST_STARTS, _MOST_STARTS = 3e8, 8, 2000
# The undelayed flow costs only n² a step, so it gets more starts. It finds the stable equilibria.
_FLOW_STARTS, _FLOW_STEPS = 500, 100
# Enough steps for the linear convergence at a triple root, and the lengths tried for each.
_NEWTON_STEPS, _STEP_LENGTHS = 60, np.array([1, 0.4, 0.1, 0.01])
# An equation is solved when its residual is this share of its terms.
_SOLVED = 1e-13
# Newton's step from near a root of multiplicity m goes 1 / m of the way, so the root is within this
# many steps for any m up to it. Points further apart than the share of `scale` are never merged.
_MULTIPLICITY, _WIDEST_ERROR = 8, 1e-3


def guess_equilibria(equations: Equations, box: Interval) -> Rows:
    """Points that solve the equations in floating point. Several may belong to one equilibrium."""
    size, rng = equations.size, np.random.default_rng(0)
    count = int(np.clip(_NEWTON_WORK / size**3, _FEWEST_STARTS, _MOST_STARTS))
    shape = max(count, _FLOW_STARTS), size
    starts = box.centre + box.radius * rng.uniform(-1, 1, shape)
    # Half are drawn in, towards 0 or the box's centre, as activations bend near those.
    inward = 10 ** rng.uniform(-2, 0, shape)
    starts[::4] *= inward[::4]
    starts[2::4] = box.centre + (starts[2::4] - box.centre) * inward[2::4]
    starts[0], starts[2] = 0, box.centre

    starts = np.concatenate([_follow_flow(equations, starts)[: 4 * count], starts[:count]])
    found = []
    for first in range(0, len(starts), equations.batch_size):
        report_progress(f"Newton's method, start {first} of {len(starts)}")
        found.append(_newton(equations, starts[first : first + equations.batch_size].copy()))
    return np.concatenate(found)


def newton_step(equations: Equations, x: Rows) -> Rows:
    """What Newton's method subtracts from each point."""
    return approximate_solve(_regular_jacobian(equations, x), equations.residual(x)[..., None])[
        ..., 0
    ]


def distinct(equations: Equations, guesses: Rows, known: Interval) -> Rows:
    """One guess for each equilibrium outside the `known` boxes.

    Two guesses are the same if their error estimates overlap in every entry.
    """
    guesses = guesses[np.argsort(_misfit(equations, equations.residual(guesses)), kind="stable")]
    parts = np.array_split(guesses, len(guesses) // equations.batch_size + 1)
    errors = np.concatenate([_error_estimate(equations, part) for part in parts])
    boxes, left, kept = Interval.around(guesses, errors), np.arange(len(guesses)), []
    while len(left):
        best, left = left[0], left[1:]
        if boxes[best].apart_from(known).any(-1).all():
            kept.append(best)
        left = left[boxes[left].apart_from(boxes[best]).any(-1)]
    return guesses[np.array(kept, int)]


def _follow_flow(equations: Equations, x: Rows) -> Rows:
    """The distinct ends of Euler steps on the equation without delays, the stillest first."""
    for _ in range(_FLOW_STEPS):
        x = x - 0.5 * equations.time_constants * equations.residual(x)
        report_progress("following the flow without delays")
    x = x[np.isfinite(x).all(-1)]
    cell = 1e-3 * np.where(equations.swing > 0, equations.swing, equations.scale)
    x = x[np.unique(np.round(x / cell), axis=0, return_index=True)[1]]
    return x[np.argsort(_misfit(equations, equations.residual(x)))]


def _newton(equations: Equations, x: Rows) -> Rows:
    """The points that damped Newton steps bring to a residual at the level of rounding."""
    active, misfit = np.arange(len(x)), _misfit(equations, equations.residual(x))
    for _ in range(_NEWTON_STEPS):
        trials = x[active] - _STEP_LENGTHS[:, None, None] * newton_step(equations, x[active])
        misfits = _misfit(equations, equations.residual(trials))
        better = misfits.min(0) < 0.999 * misfit[active]
        best = misfits.argmin(0)[better], np.flatnonzero(better)
        active = active[better]
        x[active], misfit[active] = trials[best], misfits[best]
        if not len(active):
            break
    # At x = 0 all terms may vanish, so a small part of their usual size is added.
    terms = _terms(equations, x) + 1e-3 * equations.scale / equations.time_constants
    return x[(abs(equations.residual(x)) <= _SOLVED * terms).all(-1) & np.isfinite(terms).all(-1)]


def _misfit(equations: Equations, residuals: np.ndarray) -> np.ndarray:
    """The length of residuals, with each equation on its own scale. Infinite in place of NaN."""
    relative = residuals * equations.time_constants / equations.scale
    return np.fmin(np.linalg.norm(relative, axis=-1), np.inf)


def _terms(equations: Equations, x: Rows) -> Rows:
    """The sum of the sizes of each equation's terms, with the effect of rounding x itself."""
    values = abs(equations.values(x)) + abs(equations.slopes(x) * x)
    return values @ abs(equations.total).T + abs(equations.bias) + equations.decay * abs(x)


def _regular_jacobian(equations: Equations, x: Rows) -> Float[np.ndarray, "_ n n"]:
    # A line of equilibria makes the Jacobian singular.
    return equations.jacobian(equations.slopes(x)) + np.diag(1e-14 / equations.time_constants)


def _error_estimate(equations: Equations, x: Rows) -> Rows:
    """How far each entry may be from the equilibrium's, given the residual and its rounding."""
    unsure = abs(equations.residual(x)) + 4 * EPSILON * _terms(equations, x)
    inverse = approximate_inverse(_regular_jacobian(equations, x))
    error = _MULTIPLICITY * (abs(inverse) @ unsure[..., None])[..., 0]
    return np.fmin(error, _WIDEST_ERROR * equations.scale) + EPSILON * equations.scale
