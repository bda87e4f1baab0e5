"""`locate_bifurcation`: its arguments and its result."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from ...core.contexts import standard_modes
from ...core.fields import construct, replace
from ...core.results import Reason, Result, fill_failures, warn_of_failures
from .arguments import as_cycle, trace_family
from .bifurcation import Bifurcation
from .discrete.critical import KINDS, CycleProblem
from .discrete.family import Build
from .discrete.implicit import Guess, locate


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
        point: A fold, period doubling, Neimark-Sacker point or branch point, from a branch or from
            this call. A branch point is found only while a symmetry or a trivial branch keeps it.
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
    if point.kind not in KINDS:
        raise ValueError(f"point is a {point.kind}, but one of {', '.join(KINDS)} was expected")
    fixed = {name: jnp.asarray(value) for name, value in {**point.parameters, **(at or {})}.items()}
    for name, value in fixed.items():
        if value.ndim:
            raise ValueError(
                f"{name} has shape {value.shape}, but one number was expected; use vmap"
            )
    (varied,) = point.varied
    value = fixed.pop(varied)
    family = trace_family(build, {varied: value}, fixed)
    site, dtype = point._site, family.types[1].dtype
    cycle, value, angle, extremes, width = (
        jnp.asarray(array, dtype)
        for array in (
            as_cycle(family, "point", point.solution),
            value,
            point.angle,
            site.memory,
            site.width,
        )
    )
    equations = CycleProblem(point.solution.period, 1, point.kind)
    guess = Guess(cycle, value, angle, jnp.asarray(site.rank), extremes, width)
    found = locate(equations, point.supercritical is not None, family, fixed, guess)
    code = jnp.where(found.success, Reason.success, Reason.bifurcation_lost).astype(jnp.int8)
    result = construct(Result, code=code)
    warn_of_failures("locate_bifurcation", result)
    value, angle, states, outputs = fill_failures(found[:4], found.success, fill)
    solution = replace(
        point.solution,
        states=states,
        outputs=outputs,
        residual=found.residual,
        success=found.success,
        result=result,
    )
    return replace(
        point,
        parameters={varied: value} | fixed,
        solution=solution,
        supercritical=found.supercritical,
        angle=angle,
        result=result,
    )
