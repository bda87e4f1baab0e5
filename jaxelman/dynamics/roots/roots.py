"""The characteristic roots of a delayed network at an equilibrium."""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import contextlib
import dataclasses
import warnings

import numpy as np
from jaxtyping import ArrayLike, Complex, Float

from ...batching.host import as_host_array, for_each_member
from ...core.checks import as_count
from ...core.results import NumericalWarning
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from ..equilibria.equations import Equations
from .count import Characteristic, ContourFailure, count_right_of
from .search import RootSearch, rightmost_first

MAX_COUNT = 10_000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Roots:
    """The rightmost characteristic roots, in floating point.

    Attributes:
        roots: Rightmost first. Conjugates are both listed, and a multiple root is repeated. There
            are fewer than were asked for if no more exist, as without a delayed loop.
        unstable: The number of all roots with positive real part, listed or not.
        stable: Whether every root has negative real part. A root on the imaginary axis, or a kink
            of an activation at the point, makes it false without counting as unstable.
        checked: Whether the roots that were located and a count by the argument principle agree,
            on `roots` and on `unstable`.
        complete_above: Every root with real part above this was located.
    """

    roots: Complex[np.ndarray, " count"]
    unstable: int
    stable: bool
    checked: bool
    complete_above: float

    def __repr__(self) -> str:
        verdict = "stable" if self.stable else "unstable" if self.unstable else "undecided"
        noun = "root has" if self.unstable == 1 else "roots have"
        title = f"{verdict}: {self.unstable} {noun} positive real part"
        upper = self.roots[self.roots.imag >= 0]
        lines = [f"  {z.real:12.6g}" + f" ± {z.imag:.6g}i" * bool(z.imag) for z in upper[:10]]
        return "\n".join(
            [title + " (not checked)" * (not self.checked), *lines] + ["  ..."] * (len(upper) > 10)
        )


def characteristic_roots(
    network: AbstractDelayedNetwork, point: Float[ArrayLike, "*batch n"], count: int = 10
) -> Roots:
    r"""The rightmost roots z of the linearisation at `point`, and the number of unstable ones.

        det(diag(z + decay) - [W[i, j] f_j'(point[j]) exp(-z delays[i, j])]) = 0

    Args:
        network: A `DelayedNetwork` or a `MAM`.
        point: An equilibrium. Only the activations' slopes there are used.
        count: How many roots to return.

    Returns:
        The roots. A batch of points or networks gives `Members`, whose attributes are arrays.
    """
    require_delayed(network)
    point = as_host_array("point", point, (network.size,))
    if (count := as_count("count", count)) > MAX_COUNT:
        raise ValueError(f"count is {count}, but it must be at most {MAX_COUNT}")
    found = for_each_member(
        "characteristic_roots",
        lambda network, point: _roots(Equations.of(network), point, count),
        network=(network, None),
        point=(point, 1),
    )
    if failures := np.size(found.checked) - np.count_nonzero(found.checked):
        message = f"characteristic_roots: for {failures} of {np.size(found.checked)}, the roots"
        warnings.warn(f"{message} were too many to check", NumericalWarning, stacklevel=2)
    return found


def _roots(equations: Equations, point: np.ndarray, count: int) -> Roots:
    slopes = equations.slopes(point)
    has_slopes = np.isfinite(slopes).all()
    if flaw := equations.flaw or "an activation has no slope there" * (not has_slopes):
        raise ValueError(f"network cannot be linearised at point: {flaw}")
    searches = [RootSearch(block) for block in Characteristic.at(equations, slopes).blocks()]
    for search in searches:
        search.extend(count)
    unstable, agreed = zip(*map(_count_unstable, searches), strict=True)
    complete_above = max(search.complete_above for search in searches)
    roots = rightmost_first(np.concatenate([search.roots for search in searches]))
    checked = all(agreed)
    stable = checked and not equations.has_kink(point)
    stable &= not any(np.any(s.roots.real > -s.function.axis_width) for s in searches)
    roots = roots[roots.real > complete_above] if complete_above < np.inf else roots
    return Roots(roots[:count], sum(unstable), bool(stable), checked, complete_above)


def _count_unstable(search: RootSearch) -> tuple[int, bool]:
    """The number of unstable roots of one factor, and whether both methods give it."""
    function, counted = search.function, None
    width = function.axis_width
    if search.complete_above > -width or (not function.longest and function.size > 1):
        with contextlib.suppress(ContourFailure):
            counted = count_right_of(function, width)[0]
        if counted is not None and counted < MAX_COUNT:
            search.extend(counted + 2)
    located = int((search.roots.real > width).sum())
    agreed = search.complete_above < width and counted in (None, located)
    return located if counted is None else counted, agreed
