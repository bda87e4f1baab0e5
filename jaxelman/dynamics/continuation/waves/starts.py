"""The oscillations from which branches start."""

import jax
import jax.numpy as jnp
import numpy as np

from ....batching.compiling.closures import Closure
from ....core.fields import Ranked
from ....core.results import Reason
from ....models.base import flatten_state
from ....models.layer import per_neuron
from ...oscillations.curve import Curve
from ...oscillations.equations import AbstractWaveEquation, DelayEquation, MapEquation
from ...oscillations.member import WaveJob, is_periodic
from ...oscillations.newton import Resolution, solve_curve
from ..families import Hint
from ..paths.points import Points
from .branches import WaveBranches
from .points import WavePoints
from .records import Travel, WaveRecord


def hint_of(member: int, hint: Hint | None) -> Hint | None:
    """One member's own. All share a history."""
    if hint is None or callable(hint.value):
        return hint
    return Hint(hint.name, jax.tree.map(lambda array: array[member], hint.value), ())


def forgets_its_past(equation: AbstractWaveEquation) -> bool:
    """Whether all runs of a delayed network converge to each other, whatever its delays.

    The built-in activations have slopes in [0, 1], so they do if `decay - |W|` is an M-matrix.
    """
    if not (isinstance(equation, DelayEquation) and equation.traced.network.activation.is_built_in):
        return False
    weights, _, decay = (np.asarray(array, float) for array in equation.coupling)
    return bool(np.linalg.eigvals(np.diag(decay) - abs(weights).sum(0)).real.min() > 0)


def first_curve(solver: WavePoints, value: float, hint: Hint | None) -> Curve | None:
    """What `oscillation` finds. If a forced run reaches nothing, a response near its start."""
    member, limits = solver.member(value), Resolution(solver.most_harmonics, accepts_rough=True)
    equation = member.equation
    if member.is_forced and not is_periodic(member):
        raise ValueError(f"build's inputs do not repeat after its period {member.input_period:g}")
    if hint is None:
        is_map = isinstance(equation, MapEquation)
        rest = flatten_state(equation.network.rest_state) if is_map else np.zeros(member.size)
        hint = Hint("start", np.asarray(rest, member.dtype), ())
    given = state = hint.value
    if hint.name == "wave":
        given, state = (Ranked(given[0], 2), given[1]), None
    elif callable(given):
        given = Closure.trace(
            lambda t: jnp.asarray(per_neuron("start", hint.value(t), member.size, member.dtype)),
            jax.ShapeDtypeStruct((), member.dtype),
        )
        state = np.asarray(given(jnp.zeros((), member.dtype)))

    def by_search() -> Curve | None:
        wave = WaveJob(hint.name, solver.rtol, limits, 1).solve(equation, given)  # pyright: ignore[reportArgumentType]
        harmonics = np.asarray(wave.state_harmonics, complex)
        return Curve(harmonics, 2 * np.pi / float(wave.period)) if wave.success else None

    def by_newton() -> Curve | None:
        if state is None or not member.is_forced:
            return None
        solved = solve_curve(
            member, Curve(state[None].astype(complex), member.frequency), 0, limits
        )
        return None if isinstance(solved, Reason) else solved.curve

    if forgets_its_past(equation):  # there is one response at most, so spare the run
        return by_newton() or (by_search() if member.is_forced else None)
    return by_search() or by_newton()


def first_points(kind: WaveBranches, member: int, value: float, curve: Curve | None) -> Points:
    """The point of a curve, or a table with no rows."""
    layout = kind.layout
    z = layout.vector(curve or Curve(np.zeros((1, layout.size), complex), 1.0), value)
    near = WaveRecord(curve, layout.phase_normal(z), Travel.none(layout.size), kind.rtol)  # pyright: ignore[reportArgumentType]
    columns = 2 * member, 0.0, z, z, z, 0.0, near, [np.nan + 0j], np.ones(3)
    unsolved = Points._make(np.array([column]) for column in columns)
    if curve is None:
        return unsolved.take([])
    normal = np.append(0 * z[:-1], 1)
    points, solved = kind.correct(unsolved, z[None], normal[None], np.zeros(1), patient=True)
    points.z[:, -1] = value
    return points.take(solved)
