"""Every equilibrium of a delayed network, with enclosures and stability verdicts."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Shaped

from ...batching.host import (
    HostArrayLike,
    IfBatched,
    as_region,
    for_each_member,
    report_progress,
)
from ...core.checks import as_count
from ...intervals.arithmetic import Interval
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from .equations import Equations
from .search import default_budget, find_equilibria
from .stability import M_MATRIX, UNDECIDED, decide_stability

_COLUMNS_SHOWN = 8
_ROWS_SHOWN = 20


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Equilibria:
    """The equilibria that were found, sorted by their coordinates.

    Attributes:
        points: The equilibria, in float64.
        low: With `high`, disjoint boxes that are each proved to hold exactly one equilibrium. They
            are infinite for a point that is not `proved`.
        high: See `low`.
        stable: Whether each is asymptotically stable at the network's delays.
        evidence: What decided that. "M-matrix" proves stability for all delays, and "determinant"
            shows instability for all delays. "roots" means the characteristic roots. "undecided"
            means a root on the imaginary axis, or a kink, and counts as not stable.
        complete: True if it is proved that there are no others.
        boxes_examined: The work that the search took.
        reason: Why the list is not proved complete.

    Example:
        ```python
        found = je.equilibria(je.DelayedNetwork.from_weights([[2.0]], 1.0))
        assert found.proved.all() and found.stable.tolist() == [True, False, True]
        ```
    """

    points: Float[np.ndarray, "K n"]
    low: Float[np.ndarray, "K n"]
    high: Float[np.ndarray, "K n"]
    stable: Bool[np.ndarray, " K"]
    evidence: Shaped[np.ndarray, " K"]
    complete: bool
    boxes_examined: int
    reason: str

    @property
    def proved(self) -> Bool[np.ndarray, " K"]:
        """Which points have an enclosure. The others solve the equations in floating point."""
        return (self.high - self.low).max(-1) < np.inf

    @property
    def stable_for_all_delays(self) -> Bool[np.ndarray, " K"]:
        """Which points are proved exponentially stable, whatever the delays."""
        return self.evidence == M_MATRIX

    def verdict(self, index: int) -> str:
        """What is known of one equilibrium, in words."""
        if self.stable_for_all_delays[index]:
            words = "stable for all delays"
        elif self.evidence[index] == UNDECIDED:
            words = UNDECIDED
        else:
            words = "stable" if self.stable[index] else "unstable"
        return words if self.proved[index] else f"{words}, not proved"

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        noun = "equilibrium" if len(self) == 1 else "equilibria"
        scope = "proved to be all" if self.complete else f"not proved to be all: {self.reason}"
        lines = [f"{len(self)} {noun}, {self.stable.sum()} stable ({scope})"]
        for index, point in enumerate(self.points[:_ROWS_SHOWN]):
            place = " ".join(f"{x:z9.5f}" for x in point[:_COLUMNS_SHOWN])
            more = " ..." if len(point) > _COLUMNS_SHOWN else ""
            lines.append(f"  {place}{more}   {self.verdict(index)}")
        if len(self) > _ROWS_SHOWN:
            lines.append(f"  and {len(self) - _ROWS_SHOWN} more")
        return "\n".join(lines)


def equilibria(
    network: AbstractDelayedNetwork,
    *,
    region: Sequence[HostArrayLike] | None = None,
    max_boxes: int | None = None,
    progress: bool | None = None,
) -> Equilibria | IfBatched:
    """List the equilibria of a delayed network, and prove that the list is complete if possible.

    The search splits boxes until each is proved to hold one equilibrium or none. If it runs out of
    budget, or an activation has no known bounds, Newton's method from many starts adds what it can.

    Args:
        network: A `DelayedNetwork` or a `MAM`.
        region: `(low, high)` limits the search, and what `complete` claims, to this box.
        max_boxes: The budget. The default takes up to about half a minute at any size.
        progress: Whether to show a bar. By default a long search shows one on a terminal.

    Returns:
        The equilibria. A batch of networks gives a `PerMember` of them.

    Example:
        ```python
        found = je.equilibria(je.DelayedNetwork.from_weights([[2.0]], 1.0))
        assert found.complete and np.allclose(found.points, 2 * np.tanh(found.points))
        ```
    """
    require_delayed(network)
    size = network.size
    budget = default_budget(size) if max_boxes is None else as_count("max_boxes", max_boxes)
    ends = None if region is None else as_region(region, size)

    def member(network: AbstractDelayedNetwork, region: tuple | None) -> Equilibria:
        equations = Equations.of(network)
        if equations.flaw:
            raise ValueError(f"network is invalid: {equations.flaw}")
        return _list(equations, None if region is None else Interval(*region), budget)

    return for_each_member(
        "equilibria", member, show=progress, network=(network, None), region=(ends, 1)
    )


def _list(equations: Equations, region: Interval | None, budget: int) -> Equilibria:
    points, boxes, examined, reason = find_equilibria(equations, region, budget)
    verdicts = []
    for start in range(0, max(len(points), 1), equations.batch_size):
        report_progress(f"stability of equilibrium {start} of {len(points)}")
        part = slice(start, start + equations.batch_size)
        verdicts.append(decide_stability(equations, points[part], boxes[part]))
    stable, evidence = map(np.concatenate, zip(*verdicts, strict=True))
    return Equilibria(points, boxes.low, boxes.high, stable, evidence, not reason, examined, reason)
