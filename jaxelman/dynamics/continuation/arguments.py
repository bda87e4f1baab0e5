"""The arguments that the calls of continuation share."""

import inspect
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ...batching.compiling.closures import Closure
from ...core.checks import as_argument, as_count, float_dtype, is_concrete
from ...core.contexts import evaluates_at_once
from .families import Build, Ranges, Values
from .paths.follow import StepLimits

# A range must hold this many floats, or no step along it could be told from rounding.
_FEWEST_FLOATS = 256


class NoBranchError(ValueError):
    """No solution was found to start from."""


def as_ranges(ranges: object) -> dict[str, tuple[float, float]]:
    if not (isinstance(ranges, Mapping) and all(isinstance(name, str) for name in ranges)):
        raise TypeError(f"ranges is {ranges!r}, but a dict such as {{'gain': (0, 2)}} was expected")
    if len(ranges) not in (1, 2):
        raise ValueError(f"ranges names {len(ranges)} parameters, but one or two were expected")
    checked = {}
    for name, ends in ranges.items():
        if np.shape(ends) != (2,):
            raise ValueError(f"the range of {name} is {ends!r}, but (low, high) was expected")
        low, high = np.asarray(as_argument(f"the range of {name}", ends, (2,), float_dtype()))
        if not high - low > _FEWEST_FLOATS * np.spacing(max(abs(low), abs(high))):
            fault = f"too narrow for {low.dtype}" if low < high else "empty; give the low end first"
            raise ValueError(f"the range of {name}, from {low} to {high}, is {fault}")
        checked[name] = float(low), float(high)
    return checked


def as_values(at: Mapping[str, ArrayLike | list] | None) -> dict[str, np.ndarray]:
    """Whole numbers stay whole, so that they can be seeds or indices."""
    at = {} if at is None else at
    if not (isinstance(at, Mapping) and all(isinstance(name, str) for name in at)):
        raise TypeError(f"at is {at!r}, but a dict from names to values was expected")
    require_untraced(at)
    values = {}
    for name, value in at.items():
        values[name] = np.asarray(as_argument(f"at[{name!r}]", value, (), float_dtype()))
        if (given := np.asarray(value)).dtype.kind in "biu":
            values[name] = given.astype(jax.dtypes.canonicalize_dtype(given.dtype))
            if (values[name] != given).any():
                raise ValueError(
                    f"at[{name!r}] does not fit {values[name].dtype}; switch float64 on"
                )
    return values


def as_limits(max_step: float, max_steps: int) -> StepLimits:
    if not 0 < max_step <= 1:
        raise ValueError(f"max_step is {max_step}, but a share of the range in (0, 1] was expected")
    return StepLimits(float(max_step), as_count("max_steps", max_steps))


def require_untraced(tree: object) -> None:
    if not (is_concrete(tree) and evaluates_at_once()):
        raise TypeError(
            "a branch has no fixed length, so it cannot be followed under jit, vmap or grad. Give "
            "arrays in `at` for a batch, and use locate_bifurcation for derivatives"
        )


def require_within(name: str, values: ArrayLike, ends: tuple[float, float]) -> None:
    outside = np.extract((np.asarray(values) < ends[0]) | (np.asarray(values) > ends[1]), values)
    if len(outside):
        low, high = ends
        raise ValueError(f"{name} starts at {outside[0]:g}, outside its range {low:g} to {high:g}")


def require_signature(build: Build, names: Iterable[str]) -> None:
    if not callable(build):
        raise TypeError(f"build is a {type(build).__name__}, but a function was expected")
    signature, given = inspect.signature(build), dict.fromkeys(names)
    try:
        signature.bind_partial(**given)
        signature.bind(**given)
    except TypeError as error:
        raise ValueError(
            f"build({', '.join(signature.parameters)}) does not fit the parameters in the ranges "
            f"and in `at`: {error}"
        ) from None


def trace_build(read: Callable[[Values], PyTree], varied: Values, fixed: Values) -> Closure:
    """Trace `read`, which calls `build` on a dict of values, as it behaves right now.

    The closure takes a vector of the varied parameters, and a dict with one of each fixed one.
    `varied` holds some value of each.
    """

    def member(p: Array, fixed: dict[str, Array]) -> PyTree:
        return read(fixed | dict(zip(varied, p, strict=True)))

    types = {name: jax.ShapeDtypeStruct((), jnp.result_type(v)) for name, v in fixed.items()}
    try:
        return Closure.trace(member, jax.ShapeDtypeStruct((len(varied),), float_dtype()), types)
    except (TypeError, IndexError) as error:
        if is_concrete((varied, fixed)):  # any other fault shows with plain numbers too
            read({name: np.ravel(value)[0] for name, value in {**varied, **fixed}.items()})
        raise ValueError(
            "build is called with traced numbers, so no shape and no Python branch in it may "
            "depend on a parameter. Use jax.numpy, and keep the shapes the same"
        ) from error


def default_value(build: Build, name: str) -> ArrayLike:
    """The value that a parameter had where it was left out."""
    parameter = inspect.signature(build).parameters.get(name)
    if parameter is None or parameter.default is parameter.empty:
        raise ValueError(f"start has no value of {name}, and build has no default; give it in `at`")
    return parameter.default


def low_ends(ranges: Ranges) -> dict[str, float]:
    return {name: low for name, (low, _) in ranges.items()}
