"""Which family of solutions a call means."""

import numpy as np
from jaxtyping import PyTree

from ...core.checks import float_dtype
from .arguments import require_signature
from .bifurcation import Bifurcation
from .discrete.entry import OrbitFamily
from .families import AbstractFamily, Build, Fixed, Ranges
from .waves.entry import WaveFamily
from .waves.reached import ReachedFamily

# The first that accepts a call takes it.
_FAMILIES: tuple[type[AbstractFamily], ...] = (WaveFamily, ReachedFamily, OrbitFamily)
# The very end of a range may be an open one, as 1 is for alpha.
_NEAR_END = 1e-6


def choose_family(build: Build, ranges: Ranges, fixed: Fixed, hint: PyTree) -> AbstractFamily:
    """By what `build` returns, and by `hint`: the `start`, the `guess` or None."""
    require_signature(build, [*ranges, *fixed])
    # A network checks its values only if they are not traced. It would clip a traced alpha.
    number, first = float_dtype().type, {name: np.ravel(x)[0] for name, x in fixed.items()}

    def built_at(share: float) -> PyTree:
        varied = {name: number(low + share * (high - low)) for name, (low, high) in ranges.items()}
        return build(**first, **varied)

    built, _ = built_at(_NEAR_END), built_at(1 - _NEAR_END)
    for family in _FAMILIES:
        if family.accepts(built, hint, ranges):
            return family(build, ranges, fixed)
    raise TypeError(
        f"build returned a {type(built).__name__}, but (network, inputs), (network, inputs, "
        "period) or a delayed network was expected"
    )


def family_of(point: Bifurcation) -> type[AbstractFamily]:
    return next(family for family in _FAMILIES if isinstance(point.solution, family.solution_type))
