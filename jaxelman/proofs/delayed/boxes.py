"""The box test: histories that stay in a box, and converge to one equilibrium.

Let Φ(x) = (W f(x) + bias) / decay. If Φ maps a box into itself, histories in the box stay there
for all delays, the box holds an equilibrium, and in the end they lie in Φ of the box. If after
such shrinking `|W| L / decay` passes the M-matrix test, they all converge to that equilibrium.
The rate is the greatest r for which `|W| L exp(r delay) / (decay - r)` still passes, as in
Halanay's inequality.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ...batching.host import (
    HostArrayLike,
    IfBatched,
    as_host_array,
    as_host_box,
    for_each_member,
    report_progress,
)
from ...core.checks import as_count
from ...dynamics.delayed_form import Points
from ...dynamics.equilibria.equations import Equations
from ...dynamics.equilibria.stability import lipschitz_near, stable_for_all_delays
from ...intervals.arithmetic import Flags, Floats, Index, Interval
from ...intervals.matrix_bounds import m_matrix_test, spectral_radius_bound
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from ..report import at_least, at_most, report, verdict

# A box is replaced by its image at most this often, and only while a side shrinks to this share.
SHRINKS, _STILL_SHRINKING = 500, 0.999
# Rates get nine digits. Beyond the limit, only a delay of over 1e20 decay times would gain more.
_RATE_BISECTIONS, _MOST_EXTRA_BISECTIONS = 30, 70
# The radius of a box around a point lies between these powers of ten of each neuron's size. The
# bisection between them leans to large boxes, which are the useful ones.
_LEAST_EXPONENT, _GREATEST_EXPONENT, _SIZE_BISECTIONS, _LEAN = -9.0, 1.0, 8, 0.65
# A box is enlarged to hold its image, plus this share of it, at most so many times.
_CLOSING_MARGIN, _CLOSING_ROUNDS = 0.01, 20


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BoxCertificate:
    """What is proved of some boxes. False means not proved. Leading axes run over the boxes.

    Attributes:
        low: The boxes' lower corners.
        high: Their upper corners.
        invariant: Histories in the box stay in it for all delays, and it holds an equilibrium.
        stable: It holds only one, and every history in it converges there, for all delays.
        decay_rate: At the network's delays, that convergence is in the end at least as fast as
            `exp(-decay_rate * t)`. Zero unless `stable`.
        spectral_radius: An upper bound on that of `|W| L / decay`, where L holds the activations'
            Lipschitz constants on the shrunken box. `stable` needs it to be below 1.
        limit_low: With `limit_high`, the shrunken box, which holds the box's equilibria.
        limit_high: See `limit_low`.
        reason: Why nothing could be proved, if the network itself is the cause.

    Example:
        ```python
        net = je.DelayedNetwork.from_weights([[2.0]], 1.0)
        boxes = je.certify_box(net, around=[[-2.0], [0.0], [2.0]])
        assert boxes.stable.tolist() == [True, False, True] and boxes[0].decay_rate > 0
        ```
    """

    low: Float[np.ndarray, "*boxes n"]
    high: Float[np.ndarray, "*boxes n"]
    invariant: Flags
    stable: Flags
    decay_rate: Floats
    spectral_radius: Floats
    limit_low: Float[np.ndarray, "*boxes n"]
    limit_high: Float[np.ndarray, "*boxes n"]
    reason: str = ""

    @property
    def points(self) -> Float[np.ndarray, "*boxes n"]:
        """The centres of the shrunken boxes: the equilibria, where `stable`."""
        return Interval(self.limit_low, self.limit_high).centre

    @property
    def arrays(self) -> list[np.ndarray]:
        """Every field but `reason`."""
        return [getattr(self, field.name) for field in dataclasses.fields(self)[:-1]]

    def __getitem__(self, index: Index) -> "BoxCertificate":
        return BoxCertificate(*(array[index] for array in self.arrays), reason=self.reason)

    def __repr__(self) -> str:
        count = self.stable.size
        if not self.stable.ndim:
            opening = "Every" if self.stable else "It is not proved that every"
            title = f"{opening} history in the box converges to one equilibrium"
            rows = {
                "invariant": verdict(bool(self.invariant)),
                "stable": verdict(bool(self.stable)),
            }
        else:
            title = f"In {self.stable.sum()} of {count} boxes, all histories reach one equilibrium"
            rows = {"invariant": f"{self.invariant.sum()} proved"}
        if count and not self.reason:
            rows["spectral radius"] = "at most " + at_most(self.spectral_radius.max(), 3)
        if self.stable.any():
            rows["decay rate"] = "at least " + at_least(self.decay_rate[self.stable].min())
        return report(title, rows | {"reason": self.reason})


def certify_box(
    network: AbstractDelayedNetwork,
    low: HostArrayLike | None = None,
    high: HostArrayLike | None = None,
    *,
    around: HostArrayLike | None = None,
    shrinks: int = SHRINKS,
    progress: bool | None = None,
) -> BoxCertificate | IfBatched:
    """Prove that every history in a box converges to one equilibrium, whatever the delays.

    The map `x -> (W f(x) + bias) / decay` must take the box into itself, and contract there.

    Args:
        network: A `DelayedNetwork` or a `MAM`.
        low: The box's lower corner, a number or (..., n). Leading axes give several boxes.
        high: Its upper corner.
        around: In place of the corners, a point. The largest box found that holds it is certified.
        shrinks: How often at most the box is replaced by its image, before contraction is tested.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        One certificate for all the boxes. A batch of networks gives a `PerMember` of them.

    Example:
        ```python
        box = je.certify_box(je.DelayedNetwork.from_weights([[2.0]], 1.0), 0.5, 3.0)
        assert box.stable and np.allclose(box.points, 1.915008)
        ```
    """
    require_delayed(network)
    shrinks = as_count("shrinks", shrinks, 0)
    if around is None and low is not None and high is not None:
        corners = as_host_box("the box", low, high, network.size)
    elif around is not None and low is None and high is None:
        corners = (as_host_array("around", around, (network.size,)),) * 2
    else:
        raise TypeError("certify_box needs either both corners, low and high, or around=point")

    def member(network: AbstractDelayedNetwork, corners: tuple) -> BoxCertificate:
        equations, shape = Equations.of(network), corners[0].shape[:-1]
        boxes = Interval(*(corner.reshape(-1, network.size) for corner in corners))
        if around is not None and not equations.obstacle:
            boxes = grow_around(equations, boxes.low, shrinks)
        return check_boxes(equations, boxes, shrinks)[np.arange(len(boxes)).reshape(shape)]

    rank = 1 if network.batch_shape else corners[0].ndim  # one network takes all boxes at once
    return for_each_member(
        "certify_box", member, show=progress, network=(network, None), corners=(corners, rank)
    )


def check_boxes(equations: Equations, boxes: Interval, shrinks: int = SHRINKS) -> BoxCertificate:
    """The test on boxes of shape (K, n)."""
    if equations.obstacle or not equations.decay.all():
        reason = equations.obstacle or "a neuron has no decay"
        no, zeros = np.zeros(len(boxes), bool), np.zeros(len(boxes))
        corners = boxes.low, boxes.high
        return BoxCertificate(*corners, no, no, zeros, zeros + np.inf, *corners, reason)
    invariant, stable, limits = _test_boxes(equations, boxes, shrinks)
    lipschitz = lipschitz_near(equations, limits)
    rates = np.zeros(len(boxes))
    rates[stable] = decay_rates(equations, lipschitz[stable])
    radius = spectral_radius_bound(equations.gains(lipschitz))
    return BoxCertificate(
        boxes.low, boxes.high, invariant, stable, rates, radius, limits.low, limits.high
    )


def decay_rates(equations: Equations, lipschitz: Points) -> Floats:
    """The greatest rate at which these Lipschitz constants pass the M-matrix test."""
    return greatest_rate(
        lambda rate: m_matrix_test(equations.gains(lipschitz, rate))[0],
        np.full(lipschitz.shape[:-1], equations.decay.min()),
        float(equations.delays.max()),
    )


def greatest_rate(
    passes: Callable[[Floats], Flags], limit: np.ndarray, longest_delay: float
) -> Floats:
    """Bisect for the greatest rate below `limit` that `passes`. Zero if none does."""
    low, high = np.zeros(limit.shape), limit
    # With long delays the rate is about 1 / delay, which may be far below the limit.
    extra = min(np.log2(1 + limit.max(initial=0) * longest_delay), _MOST_EXTRA_BISECTIONS)
    for _ in range(_RATE_BISECTIONS + int(extra)):
        report_progress("bounding the rate of decay")
        middle = low / 2 + high / 2
        passed = passes(middle)
        low, high = np.where(passed, middle, low), np.where(passed, high, middle)
    return low


def shrink(equations: Equations, boxes: Interval, times: int = SHRINKS) -> Interval:
    """Replace each box by its image, until that no longer helps."""
    boxes, active = boxes.copy(), np.arange(len(boxes))
    for _ in range(times):
        report_progress("shrinking boxes")
        before = boxes[active]
        after = before & equations.image(before)
        boxes[active] = after
        shrank = after.high - after.low < _STILL_SHRINKING * (before.high - before.low)
        active = active[shrank.any(-1)]
        if not len(active):
            break
    return boxes


def grow_around(equations: Equations, points: Points, shrinks: int = SHRINKS) -> Interval:
    """For each point (K, n), the largest box found that holds it and passes the test."""
    centres = _settle(equations, points)
    # Near an equilibrium that passes the M-matrix test, a box shaped like the test's weights maps
    # into itself. They are found with each neuron measured on its own scale.
    gains, scale = equations.gains(lipschitz_near(equations, Interval.of(centres))), equations.scale
    holds, weights = m_matrix_test(gains * (scale / scale[:, None]))
    shape = scale * np.where(holds[:, None], weights / weights.max(-1, keepdims=True), 1)

    def attempt(exponents: np.ndarray) -> tuple[Interval, np.ndarray]:
        start = Interval.around(centres, 10 ** exponents[:, None] * shape) | Interval.of(points)
        boxes = _close(equations, start)
        passed = _test_boxes(equations, boxes, shrinks)[1]
        return Interval.where(passed[:, None], boxes, start), passed

    low, high = np.full(len(points), _LEAST_EXPONENT), np.full(len(points), _GREATEST_EXPONENT)
    best, _ = attempt(low)
    for _ in range(_SIZE_BISECTIONS):
        middle = (1 - _LEAN) * low + _LEAN * high
        boxes, passed = attempt(middle)
        best = Interval.where(passed[:, None], boxes, best)
        low, high = np.where(passed, middle, low), np.where(passed, high, middle)
    return best


def _settle(equations: Equations, points: Points) -> Points:
    """Iterate Φ, which converges near any equilibrium that the box test can prove."""
    x = points
    for _ in range(SHRINKS):
        step = equations.residual(x) / equations.decay
        x = x - step
        if not np.any(abs(step) > 1e-12 * equations.scale):
            break
    return np.where(np.isfinite(x).all(-1, keepdims=True), x, points)


def _close(equations: Equations, boxes: Interval) -> Interval:
    """Enlarge each box until it holds its image, if a few rounds do it."""
    for _ in range(_CLOSING_ROUNDS):
        image = equations.image(boxes)
        leaks = ~np.all(image.within(boxes), axis=-1, keepdims=True)
        if not leaks.any():
            break
        boxes = Interval.where(leaks, boxes | image.widened(_CLOSING_MARGIN * image.radius), boxes)
    return boxes


def _test_boxes(
    equations: Equations, boxes: Interval, shrinks: int
) -> tuple[Flags, Flags, Interval]:
    """Which boxes are invariant, which are stable, and the boxes after shrinking."""
    continuous = equations.activations.slopes(boxes).magnitude < np.inf
    bounded = boxes.magnitude < np.inf  # Brouwer's theorem needs both
    invariant = np.all(equations.image(boxes).within(boxes) & continuous & bounded, axis=-1)
    limits = boxes.copy()
    limits[invariant] = shrink(equations, boxes[invariant], shrinks)
    stable = invariant.copy()
    stable[invariant] = stable_for_all_delays(equations, limits[invariant])
    return invariant, stable, limits
