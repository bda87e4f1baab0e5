"""The characteristic roots of a delayed network at an equilibrium."""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import contextlib
import dataclasses

import numpy as np
from jaxtyping import Complex

from ...batching.host import HostArrayLike, IfBatched, as_host_array, for_each_member
from ...core.checks import as_count
from ...core.results import warn
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from ..delayed_form import DelayedForm
from .count import NEAREST_TO_AXIS, Characteristic, ContourFailure, Numbers, count_right_of
from .located import rightmost_first
from .search import RootSearch

_ROWS_SHOWN = 10
MAX_COUNT = 10_000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Roots:
    """The rightmost characteristic roots, in floating point.

    Attributes:
        roots: Rightmost first. Conjugates are both listed, and a multiple root is repeated. There
            are fewer than were asked for if no more exist, as without a delayed loop.
        unstable: The number of all roots with positive real part, listed or not.
        stable: Whether every root has negative real part. A root within the weights' rounding of
            the imaginary axis, or a kink of an activation at the point, makes it false without
            counting as unstable.
        checked: Whether the roots that were located and a count by the argument principle agree,
            on `roots` and on `unstable`.
        complete_above: Every root with real part above this was located.

    Example:
        ```python
        net = je.DelayedNetwork.from_weights([[-2.0]], 2.0)
        found = je.characteristic_roots(net, [0.0])
        assert found.unstable == 2 and not found.stable and found.checked
        ```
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
        lines = [title if self.checked else f"{title} (not checked)"]
        upper = self.roots[self.roots.imag >= 0]
        for z in upper[:_ROWS_SHOWN]:
            lines.append(f"  {z.real:12.6g} ± {z.imag:.6g}i" if z.imag else f"  {z.real:12.6g}")
        if len(upper) > _ROWS_SHOWN:
            lines.append("  ...")
        return "\n".join(lines)


def characteristic_roots(
    network: AbstractDelayedNetwork, point: HostArrayLike, count: int = 10
) -> Roots | IfBatched:
    r"""The rightmost roots z of the linearisation at `point`, and the number of unstable ones.

        det(diag(z + decay) - [W[i, j] f_j'(point[j]) exp(-z delays[i, j])]) = 0

    Args:
        network: A `DelayedNetwork` or a `MAM`.
        point: An equilibrium, (..., n). Only the activations' slopes there are used.
        count: How many roots to return.

    Returns:
        The roots. A batch of points or networks gives a `PerMember` of them.

    Example:
        ```python
        net = je.DelayedNetwork.from_weights([[-1.0]], 1.0, decay=0.0)  # x' = -tanh x(t - 1)
        z = je.characteristic_roots(net, [0.0], count=2).roots
        assert np.allclose(z, -np.exp(-z)) and z.real.max() < 0
        ```
    """
    require_delayed(network)
    point = as_host_array("point", point, (network.size,))
    if (count := as_count("count", count)) > MAX_COUNT:
        raise ValueError(f"count is {count}, but it must be at most {MAX_COUNT}")
    found = for_each_member(
        "characteristic_roots",
        lambda network, point: _roots(DelayedForm.of(network), point, count),
        network=(network, None),
        point=(point, 1),
    )
    if failures := np.size(found.checked) - np.count_nonzero(found.checked):
        message = f"characteristic_roots: for {failures} of {np.size(found.checked)}, the roots"
        warn(f"{message} were too many to check")
    return found


def _roots(form: DelayedForm, point: np.ndarray, count: int) -> Roots:
    slopes = form.slopes(point)
    if form.flaw or not np.isfinite(slopes).all():
        flaw = form.flaw or "an activation has no slope there"
        raise ValueError(f"network cannot be linearised at point: {flaw}")
    searches = [RootSearch(block) for block in Characteristic.at(form, slopes).blocks()]
    unstable, checked, neutral = 0, True, bool(form.has_kink(point))
    for search in searches:
        search.extend(count)
        counted, agreed = _count_unstable(search)
        on_axis = _roots_on_axis(search)
        unstable += counted - int((on_axis.real > search.function.axis_width).sum())
        checked, neutral = checked and agreed, neutral or len(on_axis) > 0
    complete_above = float(max(search.complete_above for search in searches))
    roots = rightmost_first(np.concatenate([search.roots for search in searches]))
    if complete_above < np.inf:
        roots = roots[roots.real > complete_above]
    stable = checked and not (unstable or neutral)
    return Roots(roots[:count], unstable, stable, checked, complete_above)


def _count_unstable(search: RootSearch) -> tuple[int, bool]:
    """The number of one factor's roots right of the axis, and whether both methods give it."""
    function, counted = search.function, None
    width = function.axis_width
    from_eigenvalues = not function.longest and function.size > 1  # so far confirmed by no count
    if search.complete_above > -width or from_eigenvalues:
        with contextlib.suppress(ContourFailure):
            counted = count_right_of(function, width)[0]
        if counted is not None and counted < MAX_COUNT:
            search.extend(counted + 2)
    located = int((search.roots.real > width).sum())
    agreed = bool(search.complete_above < width) and counted in (None, located)
    return located if counted is None else counted, agreed


def _roots_on_axis(search: RootSearch) -> Numbers:
    """The roots that lie on the imaginary axis, for all that the rounded weights can tell."""
    function = search.function
    roots = search.roots[np.argsort(abs(search.roots.real))]
    on_axis = abs(roots.real) <= function.axis_width
    nearest = roots[:NEAREST_TO_AXIS]
    # The second point, on the way to the axis, tells a root from another with its imaginary part.
    path = 1j * nearest.imag + np.outer([0, 0.618], nearest.real)
    on_axis[:NEAREST_TO_AXIS] |= function.could_vanish(path.ravel()).reshape(path.shape).all(0)
    return roots[on_axis]
