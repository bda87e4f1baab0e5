"""Why a member of a batch succeeded or failed."""

import enum
import inspect
import warnings
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, DTypeLike, Int, PyTree

from .checks import is_concrete


class NumericalWarning(RuntimeWarning):
    """Some members of a batch failed. Their `result` says why.

    Example:
        ```python
        import warnings

        integrator = je.Elman.from_weights([[1.0]], [[1.0]], activation="identity")
        with warnings.catch_warnings(action="ignore", category=je.NumericalWarning):
            assert not je.periodic_orbit(integrator, [[1.0]]).success
        ```
    """


class Reason(enum.IntEnum):
    """The outcomes that a `Result` can hold. Each has a `message`.

    Example:
        ```python
        assert "without bound" in je.Reason.diverged.message
        ```
    """

    success = 0
    invalid = 1
    diverged = 2
    not_converged = 3
    singular = 4
    max_steps_reached = 5
    tolerance_not_met = 6
    capacity_exceeded = 7
    stalled = 8
    bifurcation_lost = 9
    at_rest = 10
    locked = 11
    chaotic = 12
    no_closed_curve = 13
    no_oscillation = 14
    not_resolved = 15

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Reason.success: "solved to the tolerance",
    Reason.invalid: "a value is not finite or is out of range, such as a negative delay",
    Reason.diverged: "the state grew without bound",
    Reason.not_converged: "no orbit was found; try a guess, or more restarts",
    Reason.singular: (
        "a Floquet multiplier is 1, so there is no isolated orbit here, as at a fold or where a "
        "linear loop resonates (for an OHFElman, certify reports that as condition A11)"
    ),
    Reason.max_steps_reached: "the run needs more steps; raise max_steps or the tolerances",
    Reason.tolerance_not_met: (
        "the state blows up, or no step size meets the tolerances in this precision; "
        "raise rtol and atol, or use float64"
    ),
    Reason.capacity_exceeded: (
        "the longest delay spans more solver steps than the history buffer holds; "
        "raise capacity or the tolerances"
    ),
    Reason.stalled: (
        "no step along the branch converges, however short: the equations jump or are singular "
        "here, or this precision cannot resolve them; in float32, try float64"
    ),
    Reason.bifurcation_lost: (
        "no such bifurcation is near the given one; change the network in smaller steps, or "
        "follow the branch again"
    ),
    Reason.at_rest: (
        "the run comes to rest, even after a small perturbation; use equilibria for a delayed "
        "network, and fixed_points or periodic_orbit for a discrete one"
    ),
    Reason.locked: "the run locks to a whole number of steps; use find_orbits or periodic_orbit",
    Reason.chaotic: "the run is chaotic; use lyapunov, or give a guess for an unstable oscillation",
    Reason.no_closed_curve: (
        "the run settles on no single closed curve: it hops between several, has a second "
        "frequency, or is still on its way; use lyapunov, or give a guess for an unstable "
        "oscillation"
    ),
    Reason.no_oscillation: "no oscillation is near the guess; try a closer one, or none",
    Reason.not_resolved: (
        "the oscillation is too sharp or too long to be resolved, or its curve breaks up; "
        "je.oscillation takes a greater max_harmonics or rtol"
    ),
}


class Result(eqx.Module):
    """One `Reason` for each member. Compare it with one, index it or print it.

    Attributes:
        code: The value of each member's `Reason`.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        result = je.periodic_orbit(neuron, [[1.0]]).result
        assert result == je.Reason.success and result.counts() == {je.Reason.success: 1}
        ```
    """

    code: Int[Array, "*batch"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.code.shape

    def counts(self) -> dict[Reason, int]:
        """How many members ended for each reason."""
        counts = np.bincount(np.ravel(np.asarray(self.code)))
        return {Reason(code): int(count) for code, count in enumerate(counts) if count}

    def __eq__(self, other: "Result | int") -> Bool[Array, "*batch"]:  # pyright: ignore
        return self.code == (other.code if isinstance(other, Result) else int(other))

    def __ne__(self, other: "Result | int") -> Bool[Array, "*batch"]:  # pyright: ignore
        return ~(self == other)

    def __getitem__(self, index: object) -> "Result":
        return Result(self.code[index])

    def __iter__(self) -> Iterator["Result"]:
        return map(Result, self.code)

    def __int__(self) -> int:
        return int(self.code)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.code, dtype, copy=copy)

    def __repr__(self) -> str:
        if not (isinstance(self.code, jax.Array | np.ndarray) and is_concrete(self)):
            return f"Result({self.code})"
        return _describe(self.counts(), numbered=self.shape != ())


def _describe(counts: dict[Reason, int], numbered: bool) -> str:
    return "; ".join(
        (f"{count} " if numbered else "") + reason.name + (f": {reason.message}" if reason else "")
        for reason, count in counts.items()
    )


def warn_of_failures(caller: str, result: Result) -> None:
    """Warn once, with a count, if a member failed."""
    if is_concrete(result.code) and np.asarray(result.code).any():
        failures = {reason: count for reason, count in result.counts().items() if reason}
        summary = f"{sum(failures.values())} of {result.code.size} failed"
        warn(f"{caller}: {summary} ({_describe(failures, numbered=True)})")


def warn(message: str) -> None:
    """Give a `NumericalWarning` that points to the user's line, however deep we are."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jaxelman."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, NumericalWarning, stacklevel=level)


def fill_failures(tree: PyTree, success: Bool[Array, "*batch"], fill: ArrayLike) -> PyTree:
    """Overwrite the failed members of arrays whose leading axes are those of `success`."""

    def mask(leaf: Array) -> Array:
        keep = success.reshape(success.shape + (1,) * (leaf.ndim - success.ndim))
        return jnp.where(keep, leaf, jnp.asarray(fill).astype(leaf.dtype))

    return jax.tree.map(mask, tree)
