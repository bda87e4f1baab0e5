"""Run one tile through `diffrax.diffeqsolve`, all at once or in slices."""

import math
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ...batching.hardware.target import launch_flops
from ...batching.lockstep import AbstractTile
from ...core.internals import unchecked_output_times
from ...core.results import Reason
from ...models.activations import Activations
from ..tolerance import GOLDEN_ANGLE
from .arguments import RunArguments
from .control import (
    FEW_DELAYS,
    ControllerState,
    RunSettings,
    StepController,
    breakpoints,
    time_resolution,
)
from .equations import Links, TileEquations, UserFunction
from .errors import SampleGrid
from .past import Past, Ring
from .solver import CollocationSolver, SolverState
from .sparse_links import SparseLinks
from .step import first_scale

_PERTURBATION = 0.05  # large enough to show above the tolerance, and small enough to stay linear

# A step's cost, fitted to the benchmarks: for a link with a delay of its own, for a link in a
# matrix product, for a neuron, and for starting its kernels. Vectors do this many lanes for one.
_LINK_FLOPS, _PRODUCT_FLOPS, _NEURON_FLOPS, _STEP_FLOPS, _VECTOR_LANES = 200, 12, 1000, 40_000, 8
_STEP_KERNELS = 64  # on an accelerator, with an iteration or two
_OUTPUTS_PER_STEP = 16  # that cost as much as one step
NEARLY_DONE = 0.999  # the most progress that an unfinished tile reports, since 1 means finished


class RunMode(NamedTuple):
    """The static choices of a solve.

    Attributes:
        activation: The network's, if it is built in.
        resumable: Whether to return the ring.
        capacity: How many steps the ring holds, or None to find out.
        least_capacity: Where that search may start.
        moving: Under differentiation, which of the batch's arrays have a tangent.
    """

    activation: Activations | None
    resumable: bool
    capacity: int | None
    least_capacity: int
    moving: tuple[bool, ...] | None = None


class RunOutcome(NamedTuple):
    """A solve's answer. A tile's arrays end in its lanes, and a batch's start with its axes.

    The outputs of a member that failed are zero.
    """

    ys: Float[Array, "..."]
    past: Past | None
    success: Bool[Array, "..."]
    code: Int[Array, "..."]
    steps: Int[Array, "..."]
    capacity: Int[Array, "..."]


class RunState(NamedTuple):
    """A tile between two slices."""

    time: Float[Array, ""]
    y: Float[Array, "n lanes"]
    ys: Float[Array, "times n lanes"]
    steps: Int[Array, ""]
    solver: SolverState
    controller: ControllerState


def step_flops(size: int, senders: int, shares_delay: bool, in_vectors: bool) -> int:
    """What a step costs for each member. Those that have the same delays run `in_vectors`."""
    flops = size * (senders * (_PRODUCT_FLOPS if shares_delay else _LINK_FLOPS) + _NEURON_FLOPS)
    return flops // _VECTOR_LANES if in_vectors else flops


class RunTile(AbstractTile):
    """The run of some members that take their steps together.

    Bad values that are traced cannot raise. Their members are marked `invalid`, and run on zeros.

    Args:
        mode: The static choices.
        given: The arguments, whose arrays end in an axis of lanes.
        moving: Under differentiation, whether each of those arrays has a tangent.
        with_copies: Whether a differentiated run adds a perturbed copy of each member.
    """

    def __init__(
        self,
        mode: RunMode,
        given: RunArguments,
        moving: RunArguments | None,
        with_copies: bool = True,
    ):
        self.mode, self.member_count = mode, len(given.wanted)
        if moving is not None and with_copies:
            given = _with_perturbed_copies(given, moving)
        history, inputs, bias = given.history, given.inputs, given.bias
        if not isinstance(inputs, UserFunction | None):
            inputs, bias = None, bias + inputs
        self.past = history if isinstance(history, Past) else None
        now = jnp.zeros((), given.W.dtype) if self.past is None else self.past.time[0]
        shared = jax.tree.map(lambda array: array[..., 0], given.settings)
        self.settings, valid = _checked_settings(shared, now)

        state = _first_state(history, now) if given.initial_state is None else given.initial_state
        constant = None if isinstance(history, UserFunction | Past) else history
        numbers = given.W, given.delays, given.decay, bias, state, constant
        (W, delays, decay, bias, state, constant), finite = _made_finite(numbers)
        # A zero weight is a link like any other for its own derivative.
        zeros_count = moving is not None and bool(moving.W)
        wanted = given.wanted & finite
        links = Links.of(W, delays, given.allowed, wanted, zeros_count)
        if given.pattern is not None:
            links = SparseLinks.on(given.pattern, links)
        valid &= wanted & ~(links.present & (links.delays < 0)).any((0, 1))
        links = eqx.tree_at(lambda links: links.present, links, links.present & valid)
        self.code = jnp.where(valid, np.int32(Reason.success), np.int32(Reason.invalid))

        self.has_constant_history = jnp.array(constant is not None)
        if self.past is not None:
            self.has_constant_history = self.past.has_constant_history[0]
            self.code = jnp.where(self.past.code == Reason.success, self.code, self.past.code)
        origin = jnp.where(self.has_constant_history, 0, -jnp.inf).astype(now.dtype)
        self.equations = TileEquations(
            links,
            decay,
            bias,
            activation=mode.activation or given.activation,
            history=history if constant is None else constant,
            inputs=inputs,
            state=jnp.where(valid, state, 0),
            origin=origin,
            end=self.settings.end,
            keeps_all_links=mode.resumable,
        )
        self.grid = SampleGrid.of(self.settings, self.equations, now)
        # A history that is a function is first written into the ring, step by step.
        self.start_time = -self.equations.reach.max() if isinstance(history, UserFunction) else now
        # At a kink that moves the derivative jumps, so no step may end there unawares.
        kinks_move = moving is not None and (moving.delays or moving.settings.switch_times)
        lands_on_kinks = self.settings.step is None and not kinks_move
        self.stops = breakpoints(self.settings.switch_times, links if lands_on_kinks else None)

    def start(self) -> RunState:
        settings, equations, time = self.settings, self.equations, self.start_time
        y, capacity = equations.initial[0], self.mode.capacity
        assert capacity is not None
        if self.past is None:
            ring = Ring.empty(capacity, time, y)
        else:
            ring = Ring.restore(capacity, self.past, len(self.code))
        none = jnp.zeros_like(self.code)
        solver = SolverState(ring, self.code, none, none, first_scale(settings, equations))
        ys = jnp.zeros((len(settings.ts), *y.shape), y.dtype)
        controller = ControllerState.first(settings, equations, time)
        return RunState(time, y, ys, jnp.int32(0), solver, controller)

    def advance(self, state: RunState, flops: Float[Array, ""]) -> tuple[RunState, Array]:
        ts, each = self.settings.ts, self.step_flops
        # diffrax goes through the earlier outputs again, which must be a small part of a slice.
        budget = jnp.maximum(flops / each, len(ts) / _OUTPUTS_PER_STEP).astype(ts.dtype)
        solution = self._integrate(state, budget)
        (_, times), (ys, last) = solution.ts, solution.ys  # pyright: ignore
        solver: SolverState = solution.solver_state  # pyright: ignore[reportAssignmentType]
        controller: ControllerState = solution.controller_state  # pyright: ignore

        spent = controller.work * each + float(solver.ring.pieces.size + ys.size)
        solver, controller = self.paused(solver, controller)
        return RunState(
            time=times[0],
            y=last[0],
            ys=jnp.where((ts < state.time)[:, None, None], state.ys, ys),
            steps=state.steps + solution.stats["num_accepted_steps"].astype(jnp.int32),
            solver=solver,
            controller=controller,
        ), spent

    def paused(
        self, solver: SolverState, controller: ControllerState
    ) -> tuple[SolverState, ControllerState]:
        """Charge the lanes for the rejected steps, and reset the controller's counts."""
        effort = solver.effort + controller.rejections
        is_spent = (solver.code == Reason.success) & (effort > self.settings.max_steps)
        code = jnp.where(is_spent, np.int32(Reason.max_steps_reached), solver.code)
        rejections, work = jax.tree.map(jnp.zeros_like, (controller.rejections, controller.work))
        solver = solver._replace(code=code, effort=effort)
        return solver, controller._replace(rejections=rejections, work=work)

    def share_done(self, state: RunState) -> Float[Array, ""]:
        start, end = self.start_time, self.settings.end
        is_over = (state.time >= end) | (state.solver.code != Reason.success).all()
        return jnp.where(is_over, 1, jnp.fmin((state.time - start) / (end - start), NEARLY_DONE))

    def final_code(self, code: Int[Array, " lanes"], time: Array) -> Int[Array, " lanes"]:
        """Each lane's `Reason` if the run stops at this time."""
        is_unfinished = (code == Reason.success) & (time < self.settings.end)
        return jnp.where(is_unfinished, np.int32(Reason.max_steps_reached), code)

    def answer(self, state: RunState) -> RunOutcome:
        code = self.final_code(state.solver.code, state.time)
        success = code == Reason.success
        outcome = RunOutcome(
            ys=jnp.where(success, state.ys, 0),
            past=self._as_past(state, code) if self.mode.resumable else None,
            success=success,
            code=code,
            steps=self._in_each_lane(state.steps),
            capacity=self._in_each_lane(jnp.int32(self.mode.capacity)),
        )
        return jax.tree.map(lambda array: array[..., : self.member_count], outcome)

    @property
    def step_flops(self) -> float:
        links, lanes = self.equations.links, len(self.code)
        senders, size, _ = links.weights.shape
        in_vectors = lanes >= _VECTOR_LANES and links.delays.shape[-1] == 1
        overhead = float(max(_STEP_FLOPS, launch_flops(_STEP_KERNELS)))
        return overhead + lanes * step_flops(size, senders, links.share_a_delay, in_vectors)

    @property
    def solver(self) -> CollocationSolver:
        links = self.equations.links
        return CollocationSolver(
            self.settings,
            self.grid,
            differentiated=self.mode.moving is not None,
            steps_over_kinks=links.delays.size > FEW_DELAYS and not links.share_a_delay,
        )

    def controller(self, state: ControllerState, budget: Float[Array, ""]) -> StepController:
        return StepController(self.settings, self.stops, self.grid.longest_steps, state, budget)

    def _integrate(self, state: RunState, budget: Float[Array, ""]) -> diffrax.Solution:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: y),  # the solver reads the equations from `args`
            self.solver,
            t0=state.time,
            t1=jnp.full_like(state.time, jnp.inf),  # the controller ends the run
            dt0=None,
            y0=state.y,
            args=self.equations,
            stepsize_controller=self.controller(state.controller, budget),
            throw=False,
            solver_state=state.solver,
            **unchecked_output_times(self.settings.ts, diffrax.ForwardMode()),
        )

    def _as_past(self, state: RunState, code: Int[Array, " lanes"]) -> Past:
        ring = state.solver.ring.in_order()
        return Past(
            time=self._in_each_lane(jax.lax.stop_gradient(state.time)),
            state=state.y,
            starts=self._in_each_lane(ring.starts),
            widths=self._in_each_lane(ring.widths),
            count=self._in_each_lane(ring.count),
            has_constant_history=self._in_each_lane(self.has_constant_history),
            pieces=ring.pieces,
            total=ring.total,
            baseline=jnp.broadcast_to(self.equations.baseline, state.y.shape),
            code=code,
        )

    def _in_each_lane(self, array: Array) -> Array:
        return jnp.broadcast_to(array[..., None], (*array.shape, len(self.code)))


def _with_perturbed_copies(given: RunArguments, moving: RunArguments) -> RunArguments:
    """Double the lanes: after the members come copies of them, with perturbed parameters.

    A member at rest needs no small steps, but its derivatives do. The copy moves as they do, so its
    error keeps the steps small enough for them.
    """
    lanes = len(given.wanted)

    def with_copy(array: Array, scale: Array | float) -> Array:
        wide = jnp.broadcast_to(array, (*array.shape[:-1], lanes))
        pattern = np.cos(GOLDEN_ANGLE * np.arange(math.prod(array.shape[:-1])))
        change = _PERTURBATION * scale * pattern.reshape(*array.shape[:-1], 1).astype(array.dtype)
        return jnp.concatenate([wide, jax.lax.stop_gradient(wide + change)], -1)

    def perturbed(moves: bool, own: Array, doubled: Array) -> Array:
        return with_copy(own, 1.0) if moves else doubled

    doubled = jax.tree.map(lambda a: jnp.tile(a, 2) if a.shape[-1] > 1 else a, given)
    functions = {
        name: jax.tree.map(perturbed, *(getattr(tree, name) for tree in (moving, given, doubled)))
        for name in ("history", "inputs")
        if isinstance(getattr(given, name), UserFunction)
    }
    bias = with_copy(given.bias, jnp.maximum(abs(given.decay), 1))
    return doubled._replace(bias=bias, wanted=jnp.tile(given.wanted, 2), **functions)


def _first_state(history: Array | UserFunction | Past, now: Array) -> Float[Array, "n #lanes"]:
    if isinstance(history, UserFunction):
        return history(now.reshape(1, 1))[0]
    return history.state if isinstance(history, Past) else history


def _checked_settings(settings: RunSettings, now: Array) -> tuple[RunSettings, Bool[Array, ""]]:
    """Whether traced settings are valid, and harmless ones in their place if not."""
    ts, switches = settings.ts, settings.switch_times
    valid = ts[0] >= now - 4 * time_resolution(now)  # a continued run may repeat its last time
    for times in (ts, switches):
        valid &= jnp.isfinite(times).all() & (jnp.diff(times) >= 0).all()
    valid &= (settings.rtol >= 0) & (settings.atol >= 0) & (settings.rtol + settings.atol > 0)
    for step in (settings.step, settings.max_step):
        valid &= True if step is None else step > 0
    settings = jax.lax.stop_gradient(settings)._replace(ts=ts, switch_times=switches)
    harmless = jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.ones_like(leaf)), settings)
    return harmless._replace(ts=jnp.where(valid & (ts >= now), ts, now)), valid


def _made_finite(tree: PyTree) -> tuple[PyTree, Bool[Array, " #lanes"]]:
    """Zero the entries that are not finite, and say which lanes had none."""
    finite = jnp.ones(1, bool)
    for leaf in jax.tree.leaves(tree):
        finite &= jnp.isfinite(leaf).reshape(-1, leaf.shape[-1]).all(0)
    return jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, jnp.zeros_like(a)), tree), finite
