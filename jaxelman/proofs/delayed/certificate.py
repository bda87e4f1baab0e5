"""How many equilibria a delayed network has, and which of them attract for all delays.

Each count is the best of several lower bounds: from a short search for equilibria, from the box
test, from Brouwer's theorem, and for a MAM from the theorems in `papers/mam.py`.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from ...dynamics.equilibria.equations import Equations
from ...dynamics.equilibria.search import default_budget, find_equilibria
from ...dynamics.equilibria.stability import stable_for_all_delays
from ...intervals.arithmetic import Interval
from ...models.delayed import AbstractDelayedNetwork
from ...models.offers import offers
from ..papers.mam import HEADING, PairedBounds, examine_mam
from ..report import Condition, at_least, numbers, report, verdict
from .boxes import BoxCertificate, check_boxes, grow_around, shrink

# The search for equilibria gets this share of the budget that `equilibria` gives it.
_BUDGET_SHARE = 0.05
# Each listed box costs some hundred M-matrix tests. Large networks get only a few batches of them.
_MOST_BOXES, _MOST_BATCHES = 1024, 4
_ROWS_SHOWN = 8


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DelayedCertificate:
    """What is proved of a delayed network with no input. False means not proved.

    Attributes:
        model: The kind of network.
        equilibria: There are at least this many.
        stable_equilibria: At least this many are exponentially stable for all delays.
        complete: There are no more equilibria than that.
        unique: There is one equilibrium, and every history converges to it, for all delays.
        boxes: For each stable equilibrium, a box of histories that it attracts. At most 1,024 are
            listed, and fewer beyond 26 neurons.
        conditions: For a MAM, the hypotheses H1 to H4 of the Journal of Applied Mathematics (2013),
            article 592056, by label. Each says what it asks.
        paper: For a MAM that meets H1, what that article's method gives by itself.
        reason: Why the count is not proved complete.

    Example:
        ```python
        proof = je.certify(je.DelayedNetwork.from_weights([[2.0]], 1.0))
        assert (proof.equilibria, proof.stable_equilibria, proof.complete) == (3, 2, True)
        ```
    """

    model: str
    equilibria: int
    stable_equilibria: int
    complete: bool
    unique: bool
    boxes: BoxCertificate
    conditions: dict[str, Condition]
    paper: PairedBounds | None
    reason: str

    @property
    def exists(self) -> bool:
        """Whether an equilibrium is proved to exist."""
        return self.equilibria > 0

    @property
    def decay_rate(self) -> Float[np.ndarray, " K"]:
        """The best proved exponent of convergence in each of `boxes`, at the network's delays."""
        return self.boxes.decay_rate

    def __repr__(self) -> str:
        noun = "equilibrium" if self.equilibria == 1 else "equilibria"
        title = (
            f"{self.model}: {'exactly' if self.complete else 'at least'} {self.equilibria} {noun}, "
            f"{self.stable_equilibria} proved stable for all delays"
        )
        claims = {"globally attracting": verdict(True)} if self.unique else {}
        claims["reason"] = self.reason
        rows = [
            f"({numbers(point, most=6)}), with decay rate {at_least(rate)}"
            for point, rate in zip(self.boxes.points, self.decay_rate[:_ROWS_SHOWN], strict=False)
        ]
        if self.stable_equilibria > len(rows):
            rows.append(f"and {self.stable_equilibria - len(rows)} more")
        stable = {"stable": "\n".join(rows)}
        return report(
            title,
            claims,
            stable,
            HEADING,
            self.conditions,
            "By that article's method alone:",
            self._paper_rows(),
        )

    def _paper_rows(self) -> dict[str, str]:
        if (paper := self.paper) is None:
            return {}
        rate = f", with decay rate {at_least(paper.rate)}" if paper.stable_equilibria else ""
        return {
            "at least": f"{paper}{rate}",
            "bounds on |x|": numbers(paper.delta, most=12),
        } | {f"pair {pair.neurons}": str(pair) for pair in paper.pairs[:_ROWS_SHOWN]}


def certify_delayed(network: AbstractDelayedNetwork) -> DelayedCertificate:
    """The certificate of one network, with no batch axes."""
    equations, model = Equations.of(network), type(network).__name__
    conditions, paper = {}, None
    if offers(network, "paper_fields"):
        conditions, paper = examine_mam(equations, network.paper_fields)  # pyright: ignore[reportAttributeAccessIssue]
    if equations.obstacle:
        boxes = check_boxes(equations, Interval.everything(0, equations.size))
        return DelayedCertificate(model, 0, 0, False, False, boxes, conditions, None, boxes.reason)

    budget = int(_BUDGET_SHARE * default_budget(equations.size)) + 1
    _, enclosures, _, reason = find_equilibria(equations, None, budget)
    found = enclosures[np.isfinite(enclosures.magnitude).all(-1)]
    everywhere = shrink(equations, Interval.everything(1, equations.size))
    unique = bool(stable_for_all_delays(equations, everywhere)[0])
    # If Φ is continuous and maps the whole space into a bounded box, Brouwer's theorem applies.
    continuous = np.isfinite(equations.activations.slope_bounds.magnitude).all()
    exists = continuous and np.isfinite(everywhere.magnitude).all()

    stable = found[stable_for_all_delays(equations, found)]
    boxes, others = _attracting_boxes(equations, paper, stable)
    stable_count = max(len(boxes.stable) + others, unique, paper.stable_equilibria if paper else 0)
    count = max(len(found), stable_count, exists, paper.equilibria if paper else 0)
    reason = "" if unique else reason.replace("raise max_boxes", "equilibria() searches longer")
    return DelayedCertificate(
        model, int(count), int(stable_count), not reason, unique, boxes, conditions, paper, reason
    )


def _attracting_boxes(
    equations: Equations, paper: PairedBounds | None, stable: Interval
) -> tuple[BoxCertificate, int]:
    """Test the boxes of `paper`, and then boxes around the stable equilibria outside them.

    Returns:
        The boxes that pass, each with its own equilibrium, and how many of `stable` are in none.
    """
    most = min(_MOST_BOXES, _MOST_BATCHES * equations.batch_size)
    boxes = check_boxes(equations, paper.outer_boxes(most) if paper else stable[:0])
    boxes = boxes[boxes.stable]
    stable = stable[_outside(stable, boxes)]
    chosen = stable[: most - len(boxes.stable)]
    grown = check_boxes(equations, grow_around(equations, chosen.centre))
    # A box with one equilibrium that holds a known enclosure has that equilibrium, and no other's.
    grown = grown[grown.stable & chosen.within(Interval(grown.low, grown.high)).all(-1)]
    joined = [np.concatenate(pair) for pair in zip(boxes.arrays, grown.arrays, strict=True)]
    return BoxCertificate(*joined, reason=boxes.reason), len(stable) - len(grown.stable)


def _outside(enclosures: Interval, boxes: BoxCertificate) -> np.ndarray:
    outside = np.ones(len(enclosures), bool)
    for limit in map(Interval, boxes.limit_low, boxes.limit_high):
        outside &= enclosures.apart_from(limit).any(-1)
    return outside
