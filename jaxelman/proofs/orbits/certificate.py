"""Prove that a true periodic orbit lies near a computed one.

Newton's method first refines the given states. An attracting orbit is then proved by following
ellipsoids around it (`tube.py`). Any other is proved by a Newton-Kantorovich argument on the
equations of the whole cycle (`cycle.py`).
"""

import dataclasses
from typing import cast

import numpy as np

from ...batching.host import (
    HostArrayLike,
    IfBatched,
    as_host_array,
    for_each_member,
    report_progress,
)
from ...core.checks import float_dtype
from ...dynamics.orbits.orbit import Orbit
from ...intervals.arithmetic import EPSILON, Interval, above, down, length_above
from ..report import at_least, at_most, report, verdict
from ..step_form import Provable, StepForm, host_form, require_provable
from .cycle import MAX_ENTRIES, Cycle
from .tube import Linearisation, Tube, growth_rate, prove_tube

# Where each tried rate lies between the orbit's own and 1. A low one proves a low factor, and a
# high one has well conditioned norms, which give large basins.
_RATE_SHARES = (1.0, 0.5, 0.05)
_NEWTON_STEPS = 12  # enough from a hint with one right digit
# The balls tried for an orbit that does not attract, in units of the first Newton step's bound.
_BALL_RADII = np.array([1.25, 2.5, 20])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class OrbitCertificate:
    """What is proved near a computed orbit. False means not proved. Distances are Euclidean.

    Attributes:
        period: The number of states in the orbit.
        exists: A true orbit with this period exists, with every state within `error_bound` of the
            given one.
        error_bound: Infinite if no orbit is proved.
        attracting: Every run that starts within `basin_radius` of the given `states[0]`, at the
            start of the input's period, converges to that orbit.
        basin_radius: Zero unless `attracting`.
        contraction: The factor per step, averaged over a period, by which those runs converge in
            the end. Infinite unless `attracting`.
        basin_contraction: Such a factor that holds from the start, in a weighted norm.
        reason: Why a claim is not proved.

    Example:
        ```python
        proof = je.certify_orbit(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.0]], [[0.0]])
        assert proof.exists and not proof.attracting and proof.error_bound < 1e-9
        ```
    """

    period: int
    exists: bool = False
    error_bound: float = np.inf
    attracting: bool = False
    basin_radius: float = 0.0
    contraction: float = np.inf
    basin_contraction: float = np.inf
    reason: str = ""

    def __repr__(self) -> str:
        claim = "attracts" if self.attracting else "exists" if self.exists else "is not proved"
        rows = {"exists": verdict(self.exists), "attracting": verdict(self.attracting)}
        if self.exists:
            rows["exists"] += f", within {at_most(self.error_bound, 2)} of the given states"
        if self.attracting:
            rows["attracting"] += f", from within {at_least(self.basin_radius)} of the first state"
            rows["contraction"] = f"{at_most(self.contraction)} per step"
        rows["reason"] = self.reason
        return report(f"An orbit of period {self.period} {claim}", rows)


def certify_orbit(
    network: Provable, inputs: HostArrayLike, orbit: Orbit | HostArrayLike
) -> OrbitCertificate | IfBatched:
    """Prove that a true orbit lies near `orbit`, stable or not, and that it attracts if it does.

    The orbit is only a hint: a wrong one gets a true bound or "not proved".

    Args:
        network: An Elman, OHF Elman or layered network.
        inputs: One period of the input, (..., period, r).
        orbit: An `Orbit`, or its states (..., N, n). N may be a multiple of the input's period.

    Returns:
        The certificate. A batch gives a `PerMember` of them.

    Example:
        ```python
        proof = je.certify_orbit(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.0]], [[0.96]])
        assert proof.attracting and proof.error_bound < 0.003
        ```
    """
    require_provable("certify_orbit", network)
    dtype = float_dtype(network, inputs)
    inputs = as_host_array("inputs", network.as_inputs(inputs, dtype), ())  # as a run rounds them
    size = len(network.rest_state)
    hint = cast(HostArrayLike, getattr(orbit, "states", orbit))
    states = as_host_array("orbit", hint, ("N", size), finite=False)
    period = states.shape[-2]
    if period % inputs.shape[-2]:
        raise ValueError(
            f"orbit has {period} states, but a multiple of the {inputs.shape[-2]} inputs "
            "was expected"
        )

    def member(network: Provable, inputs: np.ndarray, orbit: np.ndarray) -> OrbitCertificate:
        inputs = np.tile(inputs, (period // len(inputs), 1))
        return _certify(host_form(network), inputs, orbit)

    return for_each_member(
        "certify_orbit", member, network=(network, None), inputs=(inputs, 2), orbit=(states, 2)
    )


def _certify(form: StepForm, inputs: np.ndarray, hint: np.ndarray) -> OrbitCertificate:
    period, size = hint.shape
    if (entries := period * max(size, len(form.bias)) ** 2) > MAX_ENTRIES:
        raise ValueError(f"the orbit's Jacobians have {entries} entries, over {MAX_ENTRIES}")
    if reason := form.obstacle("slope_range", "value_range"):
        return OrbitCertificate(period, reason=reason)
    if not np.isfinite(hint).all():
        return OrbitCertificate(period, reason="the given states are not finite")

    states = _polish(form, inputs, hint)
    offsets = length_above((Interval.of(states) - hint).magnitude)
    cycle = _linearise(form, inputs, states)
    rate = growth_rate(cycle.feedback.F.centre)
    tube = _best_tube(cycle, form, rate) if rate < 1 else None
    error = tube.error if tube else _enclosing_radius(form, cycle)
    if not error < np.inf:
        miss = abs(cycle.residuals.centre).max()
        reason = (
            f"the nearest cycle found misses by {miss:.2g}, so no orbit is near, or it is too "
            "sensitive or too close to a bifurcation"
        )
        return OrbitCertificate(period, reason=reason)

    found = OrbitCertificate(period, True, float(above(error + offsets.max(), 1)))
    if tube is None:
        reason = f"in floating point, errors near the orbit change by {rate:.6g} per step"
        return dataclasses.replace(found, reason=reason)
    if not tube.basin > offsets[0]:
        reason = "the true orbit attracts, but the given states lie outside its proved basin"
        return dataclasses.replace(found, reason=reason)
    basin = float(down(tube.basin - offsets[0]))
    factors = tube.factor, tube.basin_factor
    return OrbitCertificate(period, True, found.error_bound, True, basin, *factors)


def _residuals(
    form: StepForm, inputs: np.ndarray, states: np.ndarray, rounding: float = 0.0
) -> tuple[Interval, Interval]:
    following, z = form.step(states, inputs, rounding)
    return following - np.roll(states, -1, 0), z


def _linearise(form: StepForm, inputs: np.ndarray, states: np.ndarray) -> Linearisation:
    # The residuals decide the error bound, so they allow for one rounding of each number and not
    # for four. The Jacobians, which decide whether there is an orbit at all, allow for all.
    residuals, z = _residuals(form, inputs, states, form.rounding / 4)
    slopes = form.activations.slopes(z).centre
    feedback = form.ranges.absorb(Interval.of(slopes))
    return Linearisation(residuals, z, slopes, feedback)


def _polish(form: StepForm, inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Newton's method on the whole cycle, for as long as it lowers the residual."""
    residuals, z = _residuals(form, inputs, states)
    for _ in range(_NEWTON_STEPS):
        report_progress("refining the orbit")
        if np.all(abs(residuals.centre) <= 2 * residuals.radius + EPSILON * abs(states).max(0)):
            break
        jacobians = form.feedback.absorb(form.activations.slopes(z).centre).F
        trial = states + Cycle(jacobians).solve(residuals.centre)
        following = _residuals(form, inputs, trial)
        if not np.linalg.norm(following[0].centre) < np.linalg.norm(residuals.centre):
            break
        states, (residuals, z) = trial, following
    return states


def _best_tube(cycle: Linearisation, form: StepForm, rate: float) -> Tube | None:
    tubes = (prove_tube(cycle, form.activations, rate + s * (1 - rate)) for s in _RATE_SHARES)
    tubes = [tube for tube in tubes if tube is not None]
    if not tubes:
        return None
    widest = max(tubes, key=lambda tube: tube.basin)
    # An orbit that starts in the widest basin is that basin's orbit.
    same = [widest, *(tube for tube in tubes if tube.error <= widest.basin)]
    return widest._replace(error=min(t.error for t in same), factor=min(t.factor for t in same))


def _enclosing_radius(form: StepForm, cycle: Linearisation) -> float:
    """A distance within which a true orbit lies, by Newton's map on the whole cycle, or infinity.

    If `|residuals| + deviation * radius < least * radius`, then the map from d to
    `L⁻¹ (residuals + (J(d) - J) d)` contracts the ball of that radius into itself.
    """
    equations = Cycle(cycle.feedback.F.centre)
    report_progress("the equations of the whole cycle")
    least = equations.least_singular_value()
    residual = length_above((cycle.residuals / equations.scale).magnitude.ravel())
    if not least:
        return np.inf
    ranges = form.ranges
    for radius in _BALL_RADII * residual / least:
        moved = Interval.around(0, above(radius * equations.scale, 1)) @ ranges.H.mT
        z = cycle.z + moved
        for _ in range(ranges.depth - 1):
            change = form.activations.values(z) - form.activations.values(cycle.z)
            z = cycle.z + moved + change @ ranges.E.mT
        deviation = equations.deviation(ranges.absorb(form.activations.slopes(z)).F)
        if above(residual + deviation * radius, 2) < down(least * radius):
            return float(above(radius * equations.scale.max(), 1))
    return np.inf
