"""`locate_bifurcation`: its arguments and its result."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from ...core.contexts import standard_modes
from ...core.results import warn_of_failures
from .arguments import require_signature
from .bifurcation import Bifurcation
from .choice import family_of
from .families import Build


@standard_modes
def locate_bifurcation(
    build: Build,
    point: Bifurcation,
    at: Mapping[str, ArrayLike] | None = None,
    *,
    fill: ArrayLike = np.nan,
) -> Bifurcation:
    """Find where a bifurcation has moved to, after a change of the network or of other parameters.

    It works under `jit`, `vmap` and `grad`. The derivatives are implicit, and reach `at` and
    whatever `build` closes over. In a training loop, pass each result on as the next `point`.

    Args:
        build: As for `continuation`, with the same parameters and shapes.
        point: A fold, period doubling, Neimark-Sacker point, Hopf point or branch point, from a
            branch or from this call. A branch point is found only while a symmetry or a trivial
            branch keeps it.
        at: New values for parameters that are not varied, or a better guess for the one that is.
        fill: What the numbers of a point that is not found hold. Use 0.0 in a loss.

    Returns:
        The bifurcation, solved for the parameter that its branch varied.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        fold = je.continuation(build, {"drive": (-1, 1)}, at={"gain": 1.5}).bifurcations[0]


        def threshold(gain):
            return je.locate_bifurcation(build, fold, at={"gain": gain}).parameters["drive"]


        assert np.isclose(jax.grad(threshold)(2.0), np.sqrt(1 - 1 / 2.0))
        ```
    """
    if not isinstance(point, Bifurcation):
        raise TypeError(f"point is a {type(point).__name__}, but a Bifurcation was expected")
    family = family_of(point)
    family.require_curve("point", point)
    fixed = {name: jnp.asarray(value) for name, value in {**point.parameters, **(at or {})}.items()}
    for name, value in fixed.items():
        if value.ndim:
            raise ValueError(
                f"{name} has shape {value.shape}, but one number was expected; use vmap"
            )
    require_signature(build, fixed)
    value = fixed.pop(point.varied[0])
    found = family.locate(build, point, value, fixed, fill)
    warn_of_failures("locate_bifurcation", found.result)
    return found
