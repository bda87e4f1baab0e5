"""Assumptions A1 to A11 and Theorems 1 to 3 of Covachev and Covacheva (2020).

"Existence of Periodic Solutions for an Output Hidden Feedback Elman Neural Network", Journal of
Software Engineering and Applications 13, 348-363. A2, A4 and A5 are extended here to any loop of
layers, through its comparison matrix.
"""

import numpy as np
import scipy.linalg

from ...intervals.arithmetic import above, down, up
from ...intervals.matrix_bounds import approximate_inverse, m_matrix_test, spectral_radius_bound
from ..orbits.cycle import MAX_ENTRIES, Cycle
from ..report import Condition, at_least
from ..step_form import Core

HEADING = "Assumptions of Covachev and Covacheva (2020), with the Lipschitz constants L:"

_THEOREMS = {1: (1, 2, 3, 4, 5), 2: (1, 2, 3, 4, 5, 6, 7, 8, 9), 3: (1, 2, 3, 4, 5, 6, 10, 11)}
# Beyond this period, A11's margin is computed only if the verdict needs it.
_LONGEST_CHEAP_PERIOD = 10_000
_PERIODIC = Condition("the input is periodic", True, note="assumed, with any period")


def theorems_that_apply(conditions: dict[str, Condition]) -> tuple[int, ...]:
    """The numbers of the theorems whose assumptions are all proved."""
    proved = {label for label, condition in conditions.items() if condition.holds}
    return tuple(k for k, needs in _THEOREMS.items() if all(f"A{i}" in proved for i in needs))


def hidden_conditions(core: Core) -> dict[str, Condition]:
    """A1 to A5."""
    lipschitz, columns, m_matrix = loop_conditions(
        [core], "the hidden activation", "L |A| / (1 - alpha)"
    )
    leak = _leak_condition(core, "alpha")
    return {"A1": leak, "A2": lipschitz, "A3": _PERIODIC, "A4": columns, "A5": m_matrix}


def output_conditions(core: Core, period: int | None, contracts: bool) -> dict[str, Condition]:
    """A6 to A11. `contracts` says whether the output layer's loop is already proved to."""
    lipschitz, columns, m_matrix = loop_conditions(
        [core], "the output activation", "L |D| / (1 - gamma)"
    )
    return {
        "A6": _leak_condition(core, "gamma"),
        "A7": lipschitz,
        "A8": columns,
        "A9": m_matrix,
        "A10": Condition("the output layer is linear", core.activations.is_identity),
        "A11": _resonance_condition(core, period, contracts),
    }


def loop_conditions(cores: list[Core], function: str, gains_name: str) -> list[Condition]:
    """A2, A4 and A5 for some loops side by side."""
    statements = (
        f"{function} is Lipschitz",
        f"the columns of {gains_name} sum to less than 1",
        f"I - {gains_name} is an M-matrix",
    )
    constants = [core.activations.slope_bounds.magnitude for core in cores]
    largest = max((own.max() for own in constants), default=0.0)
    if not largest < np.inf:
        reasons = (core.activations.missing_facts("slope_range") for core in cores)
        reason = next(filter(None, reasons), "its slope is unbounded")
        notes = reason, *[f"{function} has no known Lipschitz constant"] * 2
        return [Condition(s, False, note=note) for s, note in zip(statements, notes, strict=True)]

    gains = np.asarray(scipy.linalg.block_diag(np.zeros((0, 0)), *map(_gains, cores, constants)))
    columns, radius = down(1 - above(gains.sum(0), len(gains))), spectral_radius_bound(gains)
    holds = bool(m_matrix_test(gains)[0])
    matrix = np.eye(len(gains)) - gains
    shortfall = f"it would hold with {gains_name} scaled by {at_least(down(1 / radius))}"
    return [
        Condition(statements[0], True, note=f"L up to {largest:.4g}"),
        Condition.from_margins(statements[1], columns),
        Condition(
            statements[2],
            holds,
            np.array([down(1 - radius)]),
            "" if holds else shortfall,
            matrix,
            approximate_inverse(matrix) if holds else None,
        ),
    ]


def _gains(core: Core, lipschitz: np.ndarray) -> np.ndarray:
    """The comparison matrix with each context factor moved to the other side."""
    magnitudes = core.magnitudes
    leaks = np.diag(magnitudes.F)
    others = magnitudes._replace(F=magnitudes.F - np.diag(leaks))
    return up(others.proved_comparison(lipschitz) / down(1 - leaks)[:, None])


def _leak_condition(core: Core, name: str) -> Condition:
    leak = core.ranges.F[0, 0]
    note = (
        f"their theorems exclude {name} = 0, but the claims above do not" if leak.high == 0 else ""
    )
    margins = np.array([leak.low, down(1 - leak.high)])
    return Condition.from_margins(f"0 < {name} < 1", margins, note)


def _resonance_condition(core: Core, period: int | None, contracts: bool) -> Condition:
    """A11, that a linear output layer does not resonate at the period N."""
    statement = "their D(m, N) is nonsingular: no eigenvalue z of gamma I + D has z^period = 1"
    if not core.activations.is_identity:
        return Condition(statement, False, note="it applies only to a linear output layer")
    note = "for every period, as the output layer contracts" if contracts else ""
    if period is None:
        return Condition(statement, contracts, note=note or "it needs certify(network, period=N)")

    leak, D = core.feedback.F, core.feedback.H
    loop, margins = core.ranges.F + core.ranges.H, np.zeros(0)
    if period * D.size <= MAX_ENTRIES and (period <= _LONGEST_CHEAP_PERIOD or not contracts):
        cycle = Cycle(np.broadcast_to(loop.centre, (period, *D.shape)))
        margins = np.array([down(cycle.least_singular_value() - cycle.deviation(loop).norms.max())])
    holds = contracts or bool(margins.size and margins[0] > 0)
    if not holds:
        note = f"the output layer may resonate at the period {period}"
    power = np.linalg.matrix_power(loop.centre, period - 1)
    matrix = np.eye(2 * len(D)) - np.vstack([power, D @ power]) @ np.hstack([leak, np.eye(len(D))])
    inverse = approximate_inverse(matrix) if holds else None
    return Condition(statement, holds, margins, note, matrix, inverse)
