"""Prove that a true periodic orbit lies near a computed one.

Newton's method first refines the given states. An attracting orbit is then proved by following
ellipsoids around it (`tube.py`). Any other is proved by a Newton-Kantorovich argument on the
equations of the whole cycle (`cycle.py`).
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ...batching.host import (
    HostArrayLike,
    IfBatched,
    as_host_array,
    for_each_member,
    report_progress,
)
from ...core.checks import float_dtype
from ...core.contexts import standard_modes
from ...dynamics.arguments import NetworkLike, as_network, state_size
from ...dynamics.fixed_points.found import FixedPoints
from ...dynamics.orbits.orbit import Orbit
from ...intervals.arithmetic import EPSILON, Interval, above, down, length_above
from ...intervals.jaxprs.listing import NoEnclosure
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..report import at_least, at_most, report, verdict
from ..step_form import host_form, require_provable
from .cycle import MAX_ENTRIES, Cycle, residual_scale, solve_cycle
from .graph_steps import GraphSteps
from .steps import AbstractSteps, Matrices, Rows
from .traced_steps import TracedSteps, enclose_step
from .tube import growth_rate, prove_tube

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
        claim = (
            "attracts" if self.attracting else "exists" if self.exists else "is not proved to exist"
        )
        rows = {"exists": verdict(self.exists), "attracting": verdict(self.attracting)}
        if self.exists:
            rows["exists"] += f", within {at_most(self.error_bound, 2)} of the given states"
        if self.attracting:
            rows["attracting"] += f", from within {at_least(self.basin_radius)} of the first state"
            rows["contraction"] = f"{at_most(self.contraction)} per step"
        rows["reason"] = self.reason
        return report(f"An orbit of period {self.period} {claim}", rows)


@standard_modes
def certify_orbit(
    network: NetworkLike,
    inputs: HostArrayLike,
    orbit: Orbit | FixedPoints | PyTree,
    *,
    progress: bool | None = None,
) -> OrbitCertificate | IfBatched:
    """Prove that a true orbit lies near `orbit`, stable or not, and that it attracts if it does.

    The orbit is only a hint: a wrong one gets a true bound or "not proved".

    Args:
        network: Any discrete network. If its step uses an operation that interval arithmetic does
            not cover, the certificate's `reason` names it.
        inputs: One period of the input, (..., period, r).
        orbit: An `Orbit`, or its states (..., N, n), flat or with the structure of the network's.
            N may be a multiple of the input's period. A single state is a fixed point. The result
            of `fixed_points` is a batch of those, and `inputs` is then its constant input.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        The certificate. A batch gives a `PerMember` of them.

    Example:
        ```python
        proof = je.certify_orbit(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.0]], [[0.96]])
        assert proof.attracting and proof.error_bound < 0.003
        ```
    """
    network = as_network(network)
    has_graph = hasattr(type(network), "as_layered")
    if has_graph:
        require_provable("certify_orbit", network)
    dtype = float_dtype(network, inputs)
    if isinstance(orbit, FixedPoints):
        orbit = jax.tree.map(lambda points: points[:, None], orbit.points)
        inputs = [inputs] if np.ndim(inputs) == 1 else inputs
    rounded = network.as_inputs(inputs, dtype)  # as a run rounds them
    inputs = as_host_array("inputs", rounded, ())
    states = flat_states(network, orbit)
    period = states.shape[-2]
    if period % inputs.shape[-2]:
        raise ValueError(
            f"orbit has {period} states, but a multiple of the {inputs.shape[-2]} inputs "
            "was expected"
        )
    _require_within_limit(period, states.shape[-1])

    def member(network: Any, inputs: np.ndarray, orbit: np.ndarray) -> OrbitCertificate:
        inputs = np.tile(inputs, (period // len(inputs), 1))
        if has_graph and not (form := host_form(network)).obstacle("slope_range", "value_range"):
            return certify_cycle(GraphSteps(form, inputs), orbit)
        try:
            step = enclose_step(network, inputs.shape[-1], dtype)
        except NoEnclosure as obstacle:
            return OrbitCertificate(period, reason=str(obstacle))
        return certify_cycle(TracedSteps(step, inputs), orbit)

    if not has_graph:
        network = trace_network(network, rounded)
    return for_each_member(
        "certify_orbit",
        member,
        show=progress,
        network=(network, None),
        inputs=(inputs, 2),
        orbit=(states, 2),
    )


def flat_states(network: AbstractNetwork, orbit: Orbit | PyTree) -> np.ndarray:
    """The states as an array (..., N, n), with all their digits."""
    rest, structure = jax.tree.flatten(network.rest_state)
    states: Any = getattr(orbit, "states", orbit)
    shapes = [np.shape(like) for like in rest]
    is_structured = jax.tree.structure(states) == structure
    if is_structured and eqx.is_array(orbit):  # which could also be flat, so its shape decides
        (own,), given = shapes, np.shape(states)
        is_structured = given[-len(own) :] == own if own else given[-1:] != (1,)
    leaves = jax.tree.leaves(states) if is_structured else [states]
    shapes = shapes if is_structured else [(state_size(network),)]
    parts = []
    for leaf, shape in zip(leaves, shapes, strict=True):
        axes = ("N",) * (np.ndim(leaf) > len(shape))
        array = as_host_array("orbit", leaf, (*axes, *shape), finite=False)
        leading = array.shape[: array.ndim - len(shape)] or (1,)
        parts.append(array.reshape(*leading, math.prod(shape)))
    return np.concatenate(parts, -1)


def _require_within_limit(period: int, width: int) -> None:
    if (entries := period * width**2) > MAX_ENTRIES:
        raise ValueError(
            f"the orbit is too large for a proof: its Jacobians have {entries:,} entries, over the "
            f"limit of {MAX_ENTRIES:,}"
        )


def certify_cycle(steps: AbstractSteps, hint: Rows) -> OrbitCertificate:
    """The certificate of one network's orbit, from a state for each of the steps."""
    period = len(hint)
    _require_within_limit(period, steps.width)
    if not np.isfinite(hint).all():
        return OrbitCertificate(period, reason="the given states are not finite")

    states = polish(steps, hint)
    offsets = length_above((Interval.of(states) - hint).magnitude)
    jacobians = steps.jacobians(states)
    rate = growth_rate(jacobians)
    tube = prove_tube(steps, states, jacobians, rate) if rate < 1 else None
    error = tube.error if tube else _enclosing_radius(steps, states, jacobians)
    if not error < np.inf:
        return OrbitCertificate(period, reason=_why_none(steps, states))

    found = OrbitCertificate(period, True, float(above(error + offsets.max(), 1)))
    if tube is None:
        reason = f"perturbations are multiplied by about {rate:.6g} in each step"
        return dataclasses.replace(found, reason=reason)
    if not tube.basin > offsets[0]:
        reason = "the true orbit attracts, but the given states lie outside its proved basin"
        return dataclasses.replace(found, reason=reason)
    basin = float(down(tube.basin - offsets[0]))
    factors = tube.factor, tube.basin_factor
    return OrbitCertificate(period, True, found.error_bound, True, basin, *factors)


def _why_none(steps: AbstractSteps, states: Rows) -> str:
    miss = abs(steps.residuals(states).centre).max()
    if not miss < np.inf:
        return "a weight is not finite, or the step is undefined or overflows at these states"
    return (
        f"Newton's method ended with a residual of {miss:.2g}. Either no orbit is near, or it is "
        "too sensitive, or too close to a bifurcation or to a discontinuity of the step"
    )


def polish(steps: AbstractSteps, states: Rows) -> Rows:
    """Newton's method on the whole cycle, for as long as it makes progress."""
    residuals = steps.residuals(states, exact=True)
    for _ in range(_NEWTON_STEPS):
        report_progress("refining the orbit")
        if np.all(abs(residuals.centre) <= 2 * residuals.radius + EPSILON * abs(states).max(0)):
            break
        jacobians = steps.jacobians(states)
        step = solve_cycle(jacobians, residuals.centre)
        following = steps.residuals(trial := states + step, exact=True)
        # Along a slow direction a good step may raise the residual, but the next would be shorter.
        if not (
            np.linalg.norm(following.centre) < np.linalg.norm(residuals.centre)
            or np.linalg.norm(solve_cycle(jacobians, following.centre)) < np.linalg.norm(step) / 2
        ):
            break
        states, residuals = trial, following
    return states


def _enclosing_radius(steps: AbstractSteps, states: Rows, jacobians: Matrices) -> float:
    """A distance within which a true orbit lies, by Newton's map on the whole cycle, or infinity.

    If `step + slope * radius < radius`, that map contracts the ball of this radius into itself.
    """
    residuals = steps.residuals(states)
    for scale in (None, residual_scale(residuals)):
        report_progress("the equations of the whole cycle")
        cycle = Cycle(jacobians, scale)
        step, slope = cycle.newton_bounds(residuals)
        for radius in _BALL_RADII * step if step < np.inf else ():
            if above(step + slope(steps.deviation(states, cycle, radius)) * radius, 2) < radius:
                return float(above(radius * cycle.scale.max(), 1))
    return np.inf
