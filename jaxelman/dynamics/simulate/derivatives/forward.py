"""Forward mode: JAX carries a tangent through the solver's own loop."""

from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import Array, Float, PyTree

from ....batching.lockstep import AbstractTile
from ..arguments import RunArguments
from ..past import Past
from ..tile import RunOutcome, RunState, RunTile
from .problem import TileProblem

_COST = 3  # of a step with its tangent, in plain steps

Dual = tuple[RunState, RunState]  # a state, and the tangents of its floats


class ForwardTile(AbstractTile):
    """Gives the tangents of a tile's float outputs, and the members that need a larger ring."""

    def __init__(self, problem: TileProblem, tangents: RunArguments):
        self.problem, self.tangents = problem, tangents

    def start(self) -> Dual:
        return self._push(lambda tile, _: tile.start(), (None, None))

    def advance(self, state: Dual, flops: Float[Array, ""]) -> tuple[Dual, Array]:
        def advance(tile: RunTile, run: RunState) -> tuple[RunState, Array]:
            return tile.advance(self._without_idle_tangents(run), flops / _COST)

        (run, spent), (tangent, _) = self._push(advance, state)
        return (run, tangent), _COST * spent

    def share_done(self, state: Dual) -> Float[Array, ""]:
        return self.problem.tile(self.problem.moved).share_done(state[0])

    def answer(self, state: Dual) -> tuple[RunOutcome, Array]:
        _, tangents = self._push(RunTile.answer, state)
        code = state[0].solver.code
        counted = jax.tree.map(lambda tangent: self.problem.counted(tangent, code), tangents)
        return counted, self.problem.crowded(code)

    def _push(self, method: Callable, state: tuple) -> tuple[PyTree, PyTree]:
        """The result of `method(tile, run)`, and the tangents of its floats."""
        floats, rest = eqx.partition(state[0], eqx.is_inexact_array)

        def call(moved: RunArguments, floats: RunState | None) -> tuple[PyTree, PyTree]:
            result = method(self.problem.tile(moved), eqx.combine(floats, rest))
            return eqx.partition(result, eqx.is_inexact_array)

        primals, tangents = (self.problem.moved, floats), (self.tangents, state[1])
        result, tangent, others = jax.jvp(call, primals, tangents, has_aux=True)
        return eqx.combine(result, others), tangent

    def _without_idle_tangents(self, run: RunState) -> RunState:
        """Tell JAX which tangents are zero, so that it does not carry them through each step."""
        moving = self.problem.moving
        times_move = moving.settings.switch_times or (
            isinstance(moving.history, Past) and bool(moving.history.starts)
        )

        def idle(run: RunState) -> list:
            times = [] if times_move else [run.time, run.solver.ring.starts, run.solver.ring.widths]
            return [*times, run.solver.scale, *run.controller]

        return eqx.tree_at(idle, run, replace_fn=jax.lax.stop_gradient)
