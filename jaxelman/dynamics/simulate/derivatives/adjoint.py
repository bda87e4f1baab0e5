"""The discrete adjoint of `step.py`: the transpose of each step's linearisation, last step first.

See Sandu, On the properties of Runge-Kutta discrete adjoints (2006). A step needs only its own
nodes and the `Future`, and not the run's ring. We depart from a literal transpose in two ways,
both within the step's error. Its iterations are all linearised at their final nodes. And the steps
stay where they are: the derivative in a switching time is that of moving the jump at a step's end.

`of_x` names the cotangent of x.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.polynomial import polynomial

from ....core.fields import replace
from ....core.results import Reason
from .. import collocation
from ..arguments import RunArguments
from ..collocation import DEGREE, interpolate, mix, node_times
from ..equations import UserFunction
from ..step import TrialStep
from ..tile import RunOutcome, RunTile
from .future import POWERS, Future
from .links import LinkArrays, transposed_links
from .problem import TileProblem
from .tape import StepRecord

# From f at the nodes to a piece (see `links.py`), and from that to its slope in p at both ends.
_TO_PIECE = collocation.TO_INTEGRAL[1:]
_TO_END_SLOPES = polynomial.polyvander([-1, 1], DEGREE) * np.arange(1, POWERS + 1)
# From the cotangents of the integrals up to each node: to those of the intervals between the
# nodes, the latest first, and to those of the stages' slopes.
_TO_INTERVALS = np.triu(np.ones((DEGREE, DEGREE + 1)), 1)[::-1]
_TO_STAGES = np.pad(collocation.RADAU.T, ((1, 0), (1, 0)))

Functions = dict[str, UserFunction]


class StepInputs(NamedTuple):
    """All that the steps are differentiated in, or its cotangent.

    Attributes:
        y: The state at the start of the run. As a cotangent, at the start of the steps swept.
        functions: The moving arrays of the user's functions, by name.
        pieces: Those of the ring that the run continues.
        widths: Their widths. The cotangent is that of a jump at the end of each.
    """

    y: Float[Array, "n lanes"]
    links: LinkArrays
    decay: Float[Array, "n lanes"]
    forcing: Float[Array, "n lanes"]
    baseline: Float[Array, "n lanes"]
    functions: Functions
    ts: Float[Array, " times"] | None
    switch_times: Float[Array, " switches"] | None
    pieces: Float[Array, "capacity powers n lanes"] | None
    widths: Float[Array, " capacity"] | None


class AdjointState(NamedTuple):
    """The reverse sweep, between two steps.

    Attributes:
        sums: The cotangents so far.
        future: The cotangent of the synaptic input.
        outputs: How many output times the sweep has yet to pass.
        sent: f(x) - baseline at the start of the step swept last.
        inputs: The inputs there.
    """

    sums: StepInputs
    future: Future
    outputs: Int[Array, ""]
    sent: Float[Array, "n lanes"]
    inputs: Float[Array, "n lanes"]


class _NodeCotangents(NamedTuple):
    """The cotangents within a step, after `count` transposed iterations."""

    count: Int[Array, ""]
    unsettled: Bool[Array, ""]
    future: Future
    of_f: Float[Array, "nodes n lanes"]
    of_x: Float[Array, "nodes n lanes"]
    of_rise: Float[Array, "nodes n lanes"]


class Adjoint:
    """The reverse sweep of a tile, without its perturbed copies."""

    def __init__(self, problem: TileProblem):
        self.problem, self.tile = problem, problem.tile(problem.moved, with_copies=False)
        self.equations, self.first = self.tile.equations, self.tile.start()
        self.links = transposed_links(self.equations)
        self.inputs = _step_inputs(self.tile, problem.moving)

    def start(self) -> AdjointState:
        zeros = jax.tree.map(jnp.zeros_like, self.inputs)
        capacity = len(self.first.solver.ring.starts)
        future = Future.empty(capacity, zeros.y, self.links.delays, self.links.receivers)
        return AdjointState(zeros, future, jnp.int32(len(self.tile.settings.ts)), zeros.y, zeros.y)

    def step_back(
        self, state: AdjointState, step: StepRecord, seeds: RunOutcome, slot: Array
    ) -> AdjointState:
        """Sweep one step, given the outputs' cotangents and its slot in the ring returned."""
        equations, functions, width = self.equations, self.inputs.functions, step.t1 - step.t0
        f, pull_f = jax.vjp(lambda functions: self._sent(step, functions, step.x), functions)
        inputs, pull_inputs = jax.vjp(lambda functions: self._inputs(step, functions), functions)
        of_piece, of_end = _seeds_of_ring(seeds, slot)
        state, of_x = self._pass_outputs(state, step, seeds.ys)
        nodes = self._solve(state.future.opened(step.t0, width), step, of_x, of_piece)

        sums, future, sent = state.sums, nodes.future, f - equations.baseline
        piece = width * mix(_TO_PIECE, sent)
        links = self.links.with_step(sums.links, future.moments, piece, width)
        if equations.history is not None:
            links, of_jump = self._with_jump(links, future, future.at_end, state.sent - sent[-1])
            of_end += jnp.where(step.t1 < 0, of_jump, 0)
        of_end += jnp.where(step.t1 > 0, (sums.y * (inputs[-1] - state.inputs)).sum(), 0)
        of_slopes = width * mix(_TO_STAGES, nodes.of_rise)
        of_inputs = width * mix(collocation.TO_RUNNING_INTEGRAL.T, nodes.of_rise)
        of_functions = sums.functions, *pull_f(nodes.of_f), *pull_inputs(of_inputs)
        sums = sums._replace(
            y=sum(nodes.of_x) - equations.decay * sum(of_slopes),
            links=links,
            decay=sums.decay - sum(of_slopes * step.x),
            forcing=sums.forcing + sum(of_slopes),
            baseline=sums.baseline - sum(nodes.of_f),
            functions=jax.tree.map(lambda *terms: sum(terms), *of_functions),
            switch_times=self._with_switch(sums.switch_times, step.t1, of_end),
        )
        return AdjointState(sums, future, state.outputs, sent[0], inputs[0])

    def finish(self, state: AdjointState, seeds: RunOutcome, first_slot: Array) -> list[Array]:
        """The cotangents of the moving arguments, once every step of the run is swept."""
        problem, earliest = self.problem, self.tile.start_time
        if self.tile.past is not None:
            state, earliest = self._sweep_past(state, seeds, first_slot)
        # What a neuron sends may jump away from a constant history.
        sums, jump = state.sums, jnp.where(earliest == self.equations.origin, state.sent, 0)
        links, _ = self._with_jump(sums.links, state.future, state.future.at_start, jump)
        baseline = sums.baseline + (0 if seeds.past is None else seeds.past.baseline)

        def step_inputs(moved: RunArguments) -> StepInputs:
            return _step_inputs(problem.tile(moved, with_copies=False), problem.moving)

        _, pull = jax.vjp(step_inputs, problem.moved)
        return jax.tree.leaves(pull(sums._replace(links=links, baseline=baseline)))

    def _solve(
        self, future: Future, step: StepRecord, of_x: Array, of_piece: Array | int
    ) -> _NodeCotangents:
        """Transpose `TrialStep.solve`. A step that read its own result is iterated as it was."""
        width, node = step.t1 - step.t0, np.arange(DEGREE + 1)[:, None, None]
        _, pull = jax.vjp(lambda x: self._sent(step, self.inputs.functions, x), step.x)
        undamp = collocation.decay_filter(width * self.equations.decay, transposed=True)

        def iterate(last: _NodeCotangents) -> _NodeCotangents:
            future = last.future.gathered(step.t0, width, self.links.delays)
            of_f = width * mix(_TO_PIECE.T, self.links.to_senders(future.moments) + of_piece)
            # The step's first guess was that each neuron goes on sending its first value.
            is_guess = last.count > step.iterations
            guessed = last.of_f + jnp.where(node == 0, sum(of_f - last.of_f), 0)
            of_f = jnp.where(is_guess, guessed, of_f)
            whole = of_x + pull(of_f)[0]
            of_rise = jnp.where(step.t0 < 0, 0, undamp(whole))
            unsettled = (step.iterations > 0) & ~is_guess & (of_rise != last.of_rise).any()
            future = future.holding(mix(_TO_INTERVALS, of_rise))
            return _NodeCotangents(last.count + 1, unsettled, future, of_f, whole, of_rise)

        zeros = jnp.zeros_like(of_x)
        first = _NodeCotangents(jnp.int32(0), jnp.array(True), future, zeros, zeros, zeros)
        return jax.lax.while_loop(lambda last: last.unsettled, iterate, first)

    def _trial(self, step: StepRecord, functions: Functions) -> TrialStep:
        equations, solver, (t0, t1, _, x) = self.equations, self.first.solver, step
        whole = {name: eqx.combine(f, getattr(equations, name)) for name, f in functions.items()}
        equations, alive = replace(equations, **whole), solver.code == Reason.success
        settings = self.tile.settings
        return TrialStep(settings, equations, solver.ring, t0, t1, x[0], alive, solver.scale)

    def _sent(self, step: StepRecord, functions: Functions, x: Array) -> Array:
        trial = self._trial(step, functions)
        f = trial.equations.activate(x)
        if trial.equations.history is None:
            return f
        return jnp.where(step.t0 < 0, trial.history_at(step.t0 + node_times(trial.width)), f)

    def _inputs(self, step: StepRecord, functions: Functions) -> Array:
        trial = self._trial(step, functions)
        if trial.equations.inputs is None:
            return jnp.zeros_like(step.x)
        return jnp.broadcast_to(trial.inputs_at(step.t0 + node_times(trial.width)), step.x.shape)

    def _pass_outputs(
        self, state: AdjointState, step: StepRecord, of_ys: Array
    ) -> tuple[AdjointState, Array]:
        """The nodes' cotangent from the outputs in a step, and from the state at its end."""
        (t0, t1, _, x), ts = step, self.tile.settings.ts
        after = jnp.where(t0 == self.tile.start_time, -jnp.inf, t0)

        def pass_one(carry: tuple) -> tuple:
            left, of_x, of_ts = carry
            _, pull = jax.vjp(lambda x, t: interpolate(x, (t - t0) / (t1 - t0)), x, ts[left - 1])
            more, of_time = pull(of_ys[left - 1])
            return left - 1, of_x + more, None if of_ts is None else of_ts.at[left - 1].set(of_time)

        at_end = jnp.pad(state.sums.y[None], ((DEGREE, 0), (0, 0), (0, 0)))
        left, of_x, of_ts = jax.lax.while_loop(
            lambda carry: (carry[0] > 0) & (ts[carry[0] - 1] > after),
            pass_one,
            (state.outputs, at_end, state.sums.ts),
        )
        return state._replace(outputs=left, sums=state.sums._replace(ts=of_ts)), of_x

    def _with_jump(
        self, sums: LinkArrays, future: Future, arrivals: Array, jump: Array
    ) -> tuple[LinkArrays, Array]:
        """Count a jump in what is sent, and also return the cotangent of its time."""
        met = future.read(arrivals)
        of_time = -(self.links.to_senders(met) * jump).sum()
        return self.links.with_changes(sums, met, jump[None]), of_time

    def _with_switch(self, sums: Array | None, time: Array, of_time: Array) -> Array | None:
        """Give the cotangent of a step's end to the switch that it ends on, if any."""
        if sums is None:
            return None
        settings = self.tile.settings
        is_here = (settings.switch_times == time) & (time < settings.end)
        return sums + jnp.where(is_here & (jnp.cumsum(is_here) == 1), of_time, 0)

    def _sweep_past(
        self, state: AdjointState, seeds: RunOutcome, first_slot: Array
    ) -> tuple[AdjointState, Array]:
        """Go on through the steps of the ring that the run continued, and say back to when."""
        ring, now = self.first.solver.ring, self.tile.start_time

        def step_back(carry: tuple[Array, AdjointState]) -> tuple[Array, AdjointState]:
            slot, state = carry[0] - 1, carry[1]
            start, width, piece = ring.starts[slot], ring.widths[slot], _pieces(ring.pieces[slot])
            future = state.future.opened(start, width).gathered(start, width, self.links.delays)
            sums, (first, last) = state.sums, mix(_TO_END_SLOPES, piece) * (2 / width)
            links = self.links.with_step(sums.links, future.moments, piece, width)
            links, of_end = self._with_jump(links, future, future.at_end, state.sent - last)
            assert sums.pieces is not None and sums.widths is not None
            sums = sums._replace(
                links=links,
                pieces=sums.pieces.at[slot].add(self.links.to_senders(future.moments)),
                widths=sums.widths.at[slot].add(jnp.where(start + width < 0, of_end, 0)),
            )
            return slot, state._replace(sums=sums, future=future, sent=first)

        def start_of(slot: Array) -> Array:
            return jnp.where(slot < ring.count, ring.starts[slot], now)

        def is_in_reach(carry: tuple[Array, AdjointState]) -> Array:
            return (carry[0] > 0) & (now - start_of(carry[0]) <= self.equations.reach.max())

        if seeds.past is not None:  # the ring returned may still hold some of these steps
            slots = jnp.arange(len(ring.starts), dtype=np.int32)
            slots = jnp.where(slots < ring.count, first_slot + slots, -1)
            pieces, widths = _seeds_of_ring(seeds, slots)
            state = state._replace(sums=state.sums._replace(pieces=pieces, widths=widths))
        slot, state = jax.lax.while_loop(is_in_reach, step_back, (ring.count, state))
        return state, start_of(slot)


def _step_inputs(tile: RunTile, moving: RunArguments) -> StepInputs:
    equations, settings, start = tile.equations, tile.settings, tile.start()
    functions = {name: getattr(equations, name) for name in ("activation", "history", "inputs")}
    return StepInputs(
        y=start.y,
        links=transposed_links(equations).arrays(bool(moving.W), bool(moving.delays)),
        decay=jnp.broadcast_to(equations.decay, start.y.shape),
        forcing=jnp.broadcast_to(equations.forcing, start.y.shape),
        baseline=jnp.broadcast_to(equations.baseline, start.y.shape),
        functions={
            name: eqx.filter(function, getattr(moving, name))
            for name, function in functions.items()
            if function is not None
        },
        ts=settings.ts if moving.settings.ts else None,
        switch_times=settings.switch_times if moving.settings.switch_times else None,
        pieces=None if tile.past is None else _pieces(start.solver.ring.pieces),
        widths=None if tile.past is None else start.solver.ring.widths,
    )


def _seeds_of_ring(seeds: RunOutcome, slots: Array) -> tuple[Array, Array] | tuple[int, int]:
    """The cotangents of some pieces of the ring returned, and of their widths."""
    if seeds.past is None:
        return 0, 0
    rows, widths = (
        array.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        for array in (seeds.past.pieces, seeds.past.widths.sum(-1))
    )
    return _pieces(rows), widths


def _pieces(rows: Float[Array, "*steps n rows lanes"]) -> Float[Array, "*steps powers n lanes"]:
    """A ring's rows without the constant terms, which only repeat what earlier steps sent."""
    return rows[..., 1 : POWERS + 1, :].swapaxes(-2, -3)
