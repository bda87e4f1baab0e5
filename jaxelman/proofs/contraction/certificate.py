"""What holds for a discrete network under every input.

The recurrent cores form a cascade, which contracts if each core does. Banach's theorem then gives
one orbit that attracts every run. A core contracts if the spectral radius of its comparison matrix
is below 1, or if it passes the test of `weighted_norm.py`. If its state only stays bounded,
Brouwer's theorem still gives an orbit.
"""

import dataclasses
import math

import numpy as np
import scipy.linalg

from ...batching.host import report_progress
from ...intervals.arithmetic import Interval, above, length_above, product_above
from ...intervals.matrix_bounds import growth_bound, m_matrix_test, spectral_radius_bound
from ...models.offers import offers
from ..papers.elman import (
    HEADING,
    hidden_conditions,
    loop_conditions,
    output_conditions,
    theorems_that_apply,
)
from ..report import Condition, at_most, report, verdict
from ..step_form import Core, Provable, StepForm, host_form
from .weighted_norm import Metric, prove_metric

# Where the rates of the transient bounds lie between the contraction factor and 1.
_RATE_SHARES = (0.9, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-5)


@dataclasses.dataclass(frozen=True, eq=False)
class LoopBounds:
    """Upper bounds on the contraction factor per step of one recurrent core.

    A core is a set of layers that all feed one another. Infinity means that no bound was found.

    Attributes:
        layers: The core's layers.
        one_norm_factor: From the column sums of its comparison matrix M, for which the difference
            s of two runs obeys `|s'| <= M |s|` entry by entry.
        comparison_factor: From that matrix's spectral radius.
        signed_factor: From a weighted 2-norm, which sees the signs of the weights.
        bounded: Whether its state is proved to stay bounded, however the activations saturate.

    Example:
        ```python
        (loop,) = je.certify(je.Elman.from_weights([[-1.2]], [[1.0]], alpha=0.5)).loops
        assert loop.signed_factor < 1 < loop.comparison_factor
        ```
    """

    layers: str
    one_norm_factor: float = np.inf
    comparison_factor: float = np.inf
    signed_factor: float = np.inf
    bounded: bool = False

    @property
    def contraction(self) -> float:
        """The least of the three factors."""
        return min(self.one_norm_factor, self.comparison_factor, self.signed_factor)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """What is proved of a discrete network under every input. False means not proved.

    Attributes:
        model: The kind of network.
        period: The input's period, if the claims are for one period only.
        exists: Every periodic input has an orbit with its period.
        unique: There is one such orbit, and every run converges to it.
        contraction: Two runs with one input approach each other at any factor per step above this.
            A value of 1 or more proves nothing.
        comparison_factor: The same from the comparison matrix alone. For an Elman network it is
            alpha + ρ(L |A|), with the spectral radius ρ and the activations' Lipschitz constants L.
        conditions: The assumptions A1 to A11 of Covachev and Covacheva (2020), by label. Each says
            what it asks. A layered network or a reservoir has only A2, A4 and A5.
        theorems: The numbers of their theorems whose assumptions are all proved.
        loops: The factors of each recurrent core.
        comparison: The matrix M with `|s'| <= M |s|` for the difference s of two runs.
        transients: Rows `(c, rate)`. After k steps the Euclidean distance between two runs is at
            most `c * rate ** k` times what it was. `transient_steps` reads them.
        reason: Why a claim is not proved.
        input_bound: For a GRU or an LSTM, the claims are for inputs with `|u| <= input_bound`.
        box: For those, the corners (2, n) of a box of flat states that no run leaves and that every
            run approaches.

    Example:
        ```python
        proof = je.certify(je.Elman.from_weights([[0.5]], [[1.0]]))
        assert proof.unique and 0.5 <= proof.contraction < 0.501
        assert proof.transient_steps(1e-3) == 10
        ```
    """

    model: str
    period: int | None
    exists: bool
    unique: bool
    contraction: float
    comparison_factor: float
    conditions: dict[str, Condition]
    theorems: tuple[int, ...]
    loops: tuple[LoopBounds, ...]
    comparison: np.ndarray | None
    transients: np.ndarray
    reason: str
    input_bound: np.ndarray | None = None
    box: np.ndarray | None = None

    def transient_steps(self, size: int | float, start: int | float = 1.0) -> int | float:
        """The steps after which a distance `start` from the orbit stays at or below `size`.

        It is infinite unless the network is proved to contract, and for a GRU or an LSTM.
        """
        if not (size > 0 and 0 < start < math.inf):
            raise ValueError(f"size and start are {size} and {start}, but both must be positive")
        if not len(self.transients):
            return math.inf
        overshoot, rate = (Interval.of(column).log() for column in self.transients.T)
        fall = overshoot + Interval.of(start).log() - Interval.of(min(size, 1e308)).log()
        steps = np.fmin.reduce((fall / -rate).high, initial=np.inf)
        return max(math.ceil(steps), 0) if steps < math.inf else math.inf

    def __repr__(self) -> str:
        any_period = self.unique or self.period is None
        inputs = "periodic input" if any_period else f"input of period {self.period}"
        if self.input_bound is not None and np.isfinite(self.input_bound).any():
            inputs += " within the bound"
        if self.unique:
            claim = f"every {inputs} has one orbit, which attracts every run"
        else:
            claim = f"every {inputs} has an orbit" if self.exists else "no orbit is proved to exist"
        claims = {"exists": verdict(self.exists), "unique": verdict(self.unique)}
        if self.contraction < np.inf:
            claims["contraction"] = f"{at_most(self.contraction)} per step"
        if self.box is not None and np.isfinite(self.box).all():
            claims["invariant box"] = f"no entry of the state beyond {at_most(self.box.max(), 4)}"
        if len(self.transients):
            claims["transient"] = (
                f"shrinks by a factor of 1e6 within {self.transient_steps(1e-6)} steps"
            )
        claims["reason"] = self.reason
        loops = {
            f"loop {loop.layers}": f"{at_most(loop.comparison_factor)} by the comparison matrix, "
            f"{at_most(loop.signed_factor)} by a weighted 2-norm"
            for loop in self.loops
            if loop.contraction < np.inf
        }
        applying = ", ".join(map(str, self.theorems)) or "none"
        theorems = {"Their theorems that apply:": applying} if "A1" in self.conditions else {}
        return report(f"{self.model}: {claim}", claims, loops, HEADING, self.conditions, theorems)


def certify_discrete(network: Provable, period: int | None) -> Certificate:
    """The certificate of one network, with no batch axes."""
    form = host_form(network)
    cores, obstacle = form.cores, form.obstacle("slope_range")
    lipschitz = form.activations.slope_bounds.magnitude
    if not (obstacle or np.isfinite(lipschitz).all()):
        obstacle = "an activation has an unbounded slope"
    metrics = [prove_metric(core.ranges, core.activations.slope_bounds) for core in cores]
    loops = tuple(map(_loop_bounds, cores, metrics))
    conditions = _conditions(network, cores, loops, period)

    # The cores form a cascade, so each needs an orbit, or to contract, only on its own.
    solvable = [loop.bounded or loop.contraction < 1 for loop in loops]
    if "A11" in conditions and conditions["A11"].holds:
        solvable[-1] = True
    leak = np.diag(form.ranges.F.high)[form.outside_cores].max(initial=0)
    floor = np.inf if obstacle else float(leak)
    factor = max([floor, *(loop.contraction for loop in loops)])
    exists, unique = not obstacle and all(solvable), factor < 1
    magnitudes = form.feedback.magnitudes(form.rounding)
    comparison = None if obstacle else magnitudes.proved_comparison(lipschitz)
    return Certificate(
        model=type(network).__name__,
        period=period,
        exists=exists,
        unique=unique,
        contraction=factor,
        comparison_factor=max([floor, *(loop.comparison_factor for loop in loops)]),
        conditions=conditions,
        theorems=() if obstacle == StepForm.NOT_FINITE else theorems_that_apply(conditions),
        loops=loops,
        comparison=comparison,
        transients=_transients(comparison, cores, loops, metrics, factor),
        reason=obstacle or _reason(exists, factor),
    )


def _loop_bounds(core: Core, metric: Metric) -> LoopBounds:
    lipschitz = core.activations.slope_bounds.magnitude
    report_progress("the comparison matrix")
    magnitudes = core.magnitudes
    matrix = magnitudes.proved_comparison(lipschitz)
    if not (np.isfinite(lipschitz).all() and np.isfinite(matrix).all()):
        return LoopBounds(core.name)
    # Bounded neurons only add a constant. If the rest contracts, Brouwer's theorem has its box.
    unbounded = np.where(core.activations.value_bounds.magnitude < np.inf, 0, lipschitz)
    remainder = magnitudes._replace(G=magnitudes.G * (unbounded != 0))
    leaks_only = not remainder.G.any()
    return LoopBounds(
        core.name,
        one_norm_factor=float(growth_bound(matrix.T, np.ones(len(matrix)))),
        comparison_factor=float(spectral_radius_bound(matrix)),
        signed_factor=metric.factor,
        bounded=leaks_only or bool(m_matrix_test(remainder.proved_comparison(unbounded))[0]),
    )


def _conditions(
    network: Provable, cores: list[Core], loops: tuple[LoopBounds, ...], period: int | None
) -> dict[str, Condition]:
    layers = network.paper_layers if offers(network, "paper_layers") else ()  # pyright: ignore[reportAttributeAccessIssue]
    if not layers:
        found = loop_conditions(cores, "each activation on a loop", "the loops' gain matrix")
        return dict(zip(("A2", "A4", "A5"), found, strict=True))
    conditions = hidden_conditions(cores[0])
    if "output" in layers:
        conditions |= output_conditions(cores[1], period, loops[1].contraction < 1)
    return conditions


def _transients(
    comparison: np.ndarray | None,
    cores: list[Core],
    loops: tuple[LoopBounds, ...],
    metrics: list[Metric],
    factor: float,
) -> np.ndarray:
    """Rows `(c, rate)`, from a comparison matrix in which a signed core is one entry: its norm."""
    if comparison is None or not factor < 1:
        return np.zeros((0, 2))
    # `gather` bounds each new entry by the sizes of the state's, and `scatter` does the reverse.
    coupling, alone = comparison.copy(), np.ones(len(comparison), bool)
    gathers, scatters, own_factors = [], [], []
    for core, loop, metric in zip(cores, loops, metrics, strict=True):
        if loop.signed_factor < loop.comparison_factor:
            coupling[np.ix_(core.states, core.states)], alone[core.states] = 0, False
            members = np.isin(np.arange(len(alone)), core.states)
            gathers.append(members * metric.greatest)
            scatters.append(members * above(1 / metric.least, 1))
            own_factors.append(metric.factor)
    entries = np.eye(len(alone))[alone]
    gather, scatter = np.vstack([entries, *gathers]), np.vstack([entries, *scatters]).T
    own = scipy.linalg.block_diag(np.zeros((len(entries),) * 2), np.diag(own_factors))
    paths = (gather != 0) @ (1.0 * (coupling != 0)) @ (scatter != 0)
    gains = above(product_above(product_above(gather, coupling), scatter) + own, 1)
    gains = np.where(paths + own != 0, gains, 0)

    rows = []
    for share in _RATE_SHARES:
        report_progress("bounding the transient")
        weights = m_matrix_test(gains / (factor + share * (1 - factor)))[1]
        start = (length_above(gather) / weights).max()
        overshoot = above(length_above(product_above(scatter, weights)) * start, 2)
        rows.append((overshoot, growth_bound(gains, weights)))
    return np.array([row for row in rows if row[0] < np.inf and row[1] < 1]).reshape(-1, 2)


def _reason(exists: bool, factor: float) -> str:
    if factor < 1:
        return ""
    unbounded = "" if exists else "a loop of unbounded activations may diverge, and "
    return (
        f"{unbounded}the best contraction factor found, {at_most(factor)}, is not below 1; "
        "certify_orbit may still prove the orbit of a given input"
    )
