"""The diffrax solver: take a step, judge it, and drop the lanes that no step can save."""

from typing import ClassVar, NamedTuple, NoReturn

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...core.results import Reason
from .collocation import DEGREE, node_times
from .control import RunSettings, StepReport
from .equations import TileEquations
from .errors import SampleGrid, estimate_error
from .outputs import StepPolynomial
from .past import Ring
from .step import NodeValues, TrialStep

_STEPS_BEFORE_PACING = 100_000  # a start may be slower than the rest of the run
_LIMITING = 0.1  # a lane limits the step if its error is this share of the worst
_RESERVE = 8  # one slot of the ring in this many is kept for steps that span the longest delay
_NEAR_OVERFLOW = 0.9  # the power of the largest float at which a lane has diverged
# The controller's shortest step may exceed the floor by this factor, and then by this many
# resolutions of time, since it is rounded and may be stretched to a stop.
_FLOOR_SLACK, _ROUNDING_SLACK = 1.1, 1.5
# A jump cannot be placed more closely than time is rounded. So this many shortest steps may miss
# the tolerance, if a step of this many resolutions then shows that the trouble is over.
_MOST_MISSES, _RECOVERED = 16, 8
# Near a pole of the inputs, a large scale keeps growing over steps that are not far above the
# resolution of time, and far below the network's time constants. Each such step counts as several
# misses, so that the run fails before it can pass the pole as a jump.
_POLE_SCALE, _POLE_GROWTH, _POLE_RESOLUTIONS, _POLE_TIME_CONSTANTS = 100, 1.05, 1000, 0.01
_POLE_MISSES = 3


class SolverState(NamedTuple):
    """What the accepted steps leave behind.

    Attributes:
        ring: The latest steps.
        code: Each lane's `Reason`. A lane that has failed holds zeros and is ignored.
        effort: How many steps each lane has needed. Those forced on it by others do not count.
        misses: How many shortest steps have missed the tolerance at the present jump.
        scale: How far each neuron has moved or been driven. See `TrialStep`.
    """

    ring: Ring
    code: Int[Array, " lanes"]
    effort: Int[Array, " lanes"]
    misses: Int[Array, " lanes"]
    scale: Float[Array, "n lanes"]


class CollocationSolver(diffrax.AbstractSolver):
    """The method of `step.py`. `args` is the `TileEquations`.

    Attributes:
        settings: The tolerances and limits.
        grid: Where to look for pulses.
        differentiated: Whether the run is for a derivative.
        steps_over_kinks: Whether to pass over the kinks that no output shows, as they are too many.
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = StepPolynomial

    settings: RunSettings
    grid: SampleGrid
    differentiated: bool = eqx.field(static=True)
    steps_over_kinks: bool = eqx.field(static=True)

    def init(self, terms: object, t0: object, t1: object, y0: object, args: object) -> NoReturn:
        raise NotImplementedError("the history decides the first state: pass it as solver_state")

    def func(self, terms: object, t0: object, y0: object, args: object) -> NoReturn:
        raise NotImplementedError("a delayed network has no vector field of the present state")

    def step(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        terms: diffrax.AbstractTerm,
        t0: Array,
        t1: Array,
        y0: Array,
        args: TileEquations,
        solver_state: SolverState,
        made_jump: object,
    ) -> tuple[Array, StepReport, dict[str, object], SolverState, diffrax.RESULTS]:
        equations, last = args, solver_state
        ring = last.ring.forget(t0, equations.reach.max())
        alive = last.code == Reason.success
        step = TrialStep(self.settings, equations, ring, t0, t1, y0, alive, last.scale)
        inputs = None
        if equations.inputs is not None:
            inputs = step.inputs_at(t0 + node_times(step.width))
        step, nodes = step.solve(inputs)
        error, corrections, rounds = estimate_error(
            step, nodes, inputs, self.grid, self.steps_over_kinks, not self.differentiated
        )
        report, state = _judge(*jax.lax.stop_gradient((step, nodes, last)), error)
        # Let the step grow no further once it uses most of the iterations that are allowed.
        strain = (nodes.iterations.astype(y0.dtype) / step.most_iterations) ** DEGREE
        work = (1 + nodes.iterations + rounds).astype(y0.dtype)
        return (
            jnp.where(state.code == Reason.success, nodes.x[-1], 0),
            report._replace(error=jnp.maximum(report.error, strain), work=work),
            {"x": nodes.x, "corrections": corrections},
            state._replace(ring=ring.append(t0, step.width, nodes.f - equations.baseline)),
            diffrax.RESULTS.successful,
        )


def _judge(
    step: TrialStep, nodes: NodeValues, last: SolverState, error: Float[Array, " lanes"]
) -> tuple[StepReport, SolverState]:
    """Judge a step, given each lane's error as a multiple of the tolerance."""
    settings, limits = step.settings, jnp.finfo(error.dtype)
    error = jnp.where(step.alive, jnp.where(error < limits.max, error, limits.max), 0)
    worst, size = error.max(), abs(nodes.x[-1]).max(0)
    limiting = error >= _LIMITING * worst
    effort = last.effort + limiting

    floor, misses, needs_room = settings.least_step(step.t0), last.misses, jnp.array(False)
    if settings.step is None:
        for_room = _least_step_for_room(step)
        floor, needs_room = jnp.maximum(floor, for_room), for_room > floor
        # A shortest step always stands, so rejections cannot go on for ever.
        is_shortest = step.width <= _FLOOR_SLACK * floor + _ROUNDING_SLACK * step.resolution
        accepted, missed = is_shortest | (worst <= 1), is_shortest & (error > 1)
        misses = _count_misses(step, last, missed)
        may_miss = ~needs_room & (error < limits.max) & (nodes.change <= 1)
        too_long = missed & ~may_miss | (misses > _MOST_MISSES)
        if settings.max_step is not None:
            too_long |= floor > settings.max_step
        beyond_precision = settings.tolerance(size) < limits.eps * size
    else:
        accepted, too_long, beyond_precision = jnp.array(True), error > 1, False

    # An overflow after steps that missed the tolerance is a blow-up in finite time.
    code, overflows = last.code, ~(size < limits.max**_NEAR_OVERFLOW)
    for reason, failed in (
        (Reason.diverged, overflows & (last.misses == 0)),
        (Reason.capacity_exceeded, _has_lost_its_past(step) | too_long & needs_room),
        (Reason.tolerance_not_met, too_long | beyond_precision | overflows),
        (Reason.max_steps_reached, effort > _allowance(settings, step.t1)),
    ):
        code = jnp.where((code == Reason.success) & failed, np.int32(reason), code)
    steps_left = jnp.where(code == Reason.success, settings.max_steps - effort, -1)
    report = StepReport(
        accepted, worst, floor, limiting, steps_left, jnp.ones_like(worst), nodes.iterations
    )
    return report, SolverState(step.ring, code, effort, misses, step.scale)


def _count_misses(
    step: TrialStep, last: SolverState, missed: Bool[Array, " lanes"]
) -> Int[Array, " lanes"]:
    used, is_over = last.misses + missed, step.width > _RECOVERED * step.resolution
    if step.equations.inputs_may_pulse:
        grown = jnp.maximum(_POLE_GROWTH * last.scale.max(0), _POLE_SCALE)
        nears_pole = step.scale.max(0) > grown
        nears_pole &= step.width < _POLE_RESOLUTIONS * step.resolution
        nears_pole &= step.width * step.equations.rate.max(0) < _POLE_TIME_CONSTANTS
        used, is_over = used + np.int32(_POLE_MISSES) * nears_pole, is_over & ~nears_pole
    return jnp.where(is_over, 0, used)


def _has_lost_its_past(step: TrialStep) -> Bool[Array, " lanes"]:
    earliest, equations = step.ring.start(step.ring.depth), step.equations
    return (step.t0 >= 0) & (earliest > equations.origin) & (earliest - step.t0 > -equations.reach)


def _least_step_for_room(step: TrialStep) -> Float[Array, ""]:
    """The shortest step that keeps the ring from overwriting what is still needed.

    Most of the ring may be spent freely. The reserve must then span the longest delay. So a lane
    that wants tiny steps fails alone, and takes no other with it.
    """
    ring, reach = step.ring, step.equations.reach
    reserve = len(ring.starts) // _RESERVE
    # The step under way, the one before it and the oldest each hold a slot too.
    free = len(ring.starts) - reserve - 3
    reach = jnp.where(reach > 0, reach, reach.max()).min()
    is_crowded = (ring.count > free) & (step.t0 - ring.start(jnp.int32(free)) < reach)
    return jnp.where(is_crowded, reach / reserve, 0)


def _allowance(settings: RunSettings, now: Array) -> Array:
    """The steps that a lane may have used by now. One far behind this pace would never finish."""
    paced = jnp.fmax(settings.max_steps * now / settings.end, _STEPS_BEFORE_PACING)
    return jnp.minimum(paced, settings.max_steps)
