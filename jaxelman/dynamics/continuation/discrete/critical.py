"""The defining systems of bifurcations, each as a cycle of a larger step.

Beside the state s, the step carries a mode with `v' = J v`, which the last step divides by the
critical multiplier (Moore and Spence, 1980). So the corrector of orbits solves these too:

    fold, period doubling    (s, v)             v is real, and its length is held
    Neimark-Sacker           (s, Re v, Im v)    the angle is unknown too, and the phase is held
    branch point             (s, v, y)          y' = J y + ∂F/∂p is a second null vector, and
                                                s' = F + λ v' has an unfolding parameter λ

A branch point does not survive most changes of the equations. It has only where λ stays zero.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...system import Cycle, Lanes, State
from .corrector import Flat, Parameters, Scales, Step, jacobians, split
from .normal_forms import critical_mode

_COPIES = {None: 1, "fold": 2, "period_doubling": 2, "neimark_sacker": 3, "branch_point": 3}
KINDS = tuple(kind for kind in _COPIES if kind)


@dataclasses.dataclass(frozen=True)
class CycleProblem:
    """Those of an orbit, or of an orbit at a bifurcation.

    Attributes:
        period: The steps of the cycle.
        varied: How many of the user's parameters are unknown.
        kind: The bifurcation, if any.
        along: The parameter in which a branch point was found.
    """

    period: int
    varied: int
    kind: str | None = None
    along: int = 0

    @property
    def copies(self) -> int:
        """How many vectors as long as the state a step carries."""
        return _COPIES[self.kind]

    @property
    def own(self) -> int:
        """How many parameters it adds, before the user's."""
        return int(self.copies == 3)

    @property
    def parameters(self) -> int:
        return self.own + self.varied

    def widths(self, of_varied: Parameters) -> Parameters:
        """The units of all parameters."""
        own = jnp.pi if self.kind == "neimark_sacker" else 1
        return jnp.pad(of_varied, ((self.own, 0), (0, 0)), constant_values=own)

    def step(self, plain: Step, widths: Parameters) -> Step:
        """The larger step, given the network's and the units of all parameters."""
        if self.kind is None:
            return plain

        def step(state: State, p: Parameters, k: Array) -> State:
            s, *modes = jnp.split(state, self.copies)
            varied, is_last = p[self.own :], k == self.period - 1
            if self.kind == "branch_point":
                moves = jnp.zeros((2, *varied.shape), p.dtype)
                moves = moves.at[1, self.along].set(widths[self.own + self.along])

                def push(of_state: State, of_varied: Parameters) -> tuple[State, State]:
                    return jax.jvp(lambda s, p: plain(s, p, k), (s, varied), (of_state, of_varied))

                s, (v, y) = jax.vmap(push, out_axes=(None, 0))(jnp.stack(modes), moves)
                return jnp.concatenate([s + p[0] * v, v, y])
            s, modes = jax.vmap(
                lambda v: jax.jvp(lambda s: plain(s, varied, k), (s,), (v,)), out_axes=(None, 0)
            )(jnp.stack(modes))
            if self.kind == "neimark_sacker":
                (real, imaginary), angle = modes, jnp.where(is_last, p[0], 0)
                cos, sin = jnp.cos(angle), jnp.sin(angle)
                return jnp.concatenate(
                    [s, cos * real + sin * imaginary, cos * imaginary - sin * real]
                )
            flips = is_last & (self.kind == "period_doubling")
            return jnp.concatenate([s, jnp.where(flips, -modes[0], modes[0])])

        return step

    def borders(
        self, normal: Flat | None, guess: Flat, scales: Scales
    ) -> Float[Array, "q size lanes"]:
        """The plane with this `normal`, if any, and those that keep the modes like the guess's."""
        cycle, p = split(guess, self.parameters, self.period)
        _, *modes = jnp.split(cycle, self.copies, 1)
        units, rows = jnp.split(scales.units, self.copies), []
        if modes:
            v, zeros = [mode / units[1] ** 2 for mode in modes], jnp.zeros_like(modes[0])
            rows = {
                "neimark_sacker": [[v[0], v[-1]], [-v[-1], v[0]]],
                "branch_point": [[v[0], zeros], [zeros, v[0]]],
            }.get(self.kind or "", [v])
            rows = [_flatten(jnp.concatenate([zeros, *row], 1), 0 * p) for row in rows]
        return jnp.stack(rows if normal is None else [normal, *rows])

    def extend(
        self,
        plain: Step,
        cycle: Cycle,
        p: Parameters,
        sizes: State,
        angle: Lanes,
        rank: Int[Array, " #lanes"],
        orthogonal: bool,
    ) -> Flat:
        """A first guess, from an orbit near the bifurcation."""
        mode = critical_mode(jacobians(plain, cycle, p, sizes), angle, rank, orthogonal)[0] * sizes
        is_complex = self.kind == "neimark_sacker"
        parts = cycle, mode.real, mode.imag * is_complex
        p = jnp.concatenate([(angle * is_complex)[None][: self.own], p])
        return _flatten(jnp.concatenate(parts[: self.copies], 1), p)

    def is_genuine(self, z: Flat) -> Bool[Array, " #lanes"]:
        """Whether a solution is a bifurcation of the user's own equations."""
        unfolding = abs(z[-self.parameters]) * (self.kind == "branch_point")
        return unfolding <= jnp.finfo(z.dtype).eps ** (2 / 3)


def _flatten(cycle: Cycle, p: Parameters) -> Flat:
    return jnp.concatenate([cycle.reshape(-1, cycle.shape[-1]), p])
