"""Hypotheses H1 to H4 for many equilibria of a delayed MAM, and what follows from them.

They are from article 592056 of the Journal of Applied Mathematics (2013). We correct two misprints:
H3 asks for a Lipschitz constant on each outer interval, and H4 takes the sender's constant.
"""

import dataclasses
import itertools

import numpy as np
from jaxtyping import Float

from ...dynamics.equilibria.equations import Equations
from ...intervals.arithmetic import Interval, above, down
from ...intervals.matrix_bounds import spectral_radius_bound
from ..delayed.boxes import decay_rates, greatest_rate
from ..report import Condition
from .pairs import Pair, bounds_delta, examine_pair, paired_neurons

HEADING = "Hypotheses of J. Appl. Math. (2013), article 592056, with the Lipschitz constants L:"
_STATEMENTS = {
    "H1": "each activation is continuous, nondecreasing and bounded, and each decay positive",
    "H2": "for each pair of neurons, the bands around their nullclines cross three times",
    "H3": "each activation is Lipschitz around the two outer crossings",
    "H4": "decay - |W| L is positive in every row",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PairedBounds:
    """What the method of the Journal of Applied Mathematics (2013), article 592056, gives.

    It pairs the neurons of a MAM's field 0 with those of field 1, field 2 with field 3, and so on.
    Each bistable `Pair`, which is one that meets hypothesis H2, triples the number of equilibria.

    Attributes:
        delta: Every equilibrium has `|x| <= delta`.
        pairs: The envelope curves, witnesses, crossings and boxes of each pair.
        equilibria: Theorem 1 proves 3^l equilibria from l pairs that meet H2.
        stable_equilibria: Theorem 3 proves 2^l stable ones under H3 and H4, and otherwise none.
        lipschitz: Each activation's greatest slope on its invariant intervals.
        row_rates: The decay rate that each row of the article's equation 31 allows.
        spectral_radius: Of `|W| L / decay`, which the M-matrix test needs below 1.
        m_matrix_rate: The rate by that test on the same boxes, without shrinking.

    Example:
        ```python
        paper = je.certify(je.MAM.from_weights([[0, 3], [3, 0]], 1.0, fields=(1, 1))).paper
        assert (paper.equilibria, paper.stable_equilibria) == (3, 2) and paper.rate > 0
        ```
    """

    delta: Float[np.ndarray, " n"]
    pairs: tuple[Pair, ...]
    equilibria: int
    stable_equilibria: int
    lipschitz: Float[np.ndarray, " n"]
    row_rates: Float[np.ndarray, " n"]
    spectral_radius: float
    m_matrix_rate: float

    @property
    def rate(self) -> float:
        """The decay rate of Theorem 3."""
        return float(self.row_rates.min())

    def outer_boxes(self, most: int) -> Interval:
        """The first of the 2^l invariant boxes, in the order of the pairs' regions."""
        proved = [pair for pair in self.pairs if pair.holds]
        choices = list(itertools.islice(itertools.product((0, 2), repeat=len(proved)), most))
        ends = np.tile(np.c_[-self.delta, self.delta], (len(choices), 1, 1))
        for pair, regions in zip(proved, np.transpose(choices), strict=True):
            ends[:, list(pair.neurons)] = pair.boxes[regions]
        return Interval(ends[..., 0], ends[..., 1])

    def __repr__(self) -> str:
        noun = "equilibrium" if self.equilibria == 1 else "equilibria"
        return f"{self.equilibria} {noun}, {self.stable_equilibria} stable"


def examine_mam(
    equations: Equations, fields: tuple[int, ...]
) -> tuple[dict[str, Condition], PairedBounds | None]:
    """The hypotheses by label, and what follows from them if H1 holds."""
    if reason := equations.obstacle or _h1_failure(equations):
        notes = zip(_STATEMENTS.items(), (reason, *["it needs H1"] * 3), strict=True)
        return {label: Condition(text, False, note=note) for (label, text), note in notes}, None

    delta = bounds_delta(equations)
    pairs = tuple(examine_pair(equations, neurons, delta) for neurons in paired_neurons(fields))
    proved = [pair for pair in pairs if pair.holds]
    outer = np.tile(np.c_[-delta, delta], (2, 1, 1))
    for pair in proved:
        outer[:, list(pair.neurons)] = pair.boxes[::2]
    sides = Interval(outer[..., 0], outer[..., 1])
    lipschitz = equations.activations.slopes(sides).magnitude.max(0)

    def row_sums(rates: np.ndarray) -> np.ndarray:
        return above(equations.delayed_sizes(rates) @ lipschitz, equations.size + 4)

    decay = equations.decay_range.low
    margins = down(decay - row_sums(np.zeros(equations.size)))
    partial = f"{len(proved)} of {len(pairs)} pairs meet it" if len(proved) < len(pairs) else ""
    conditions = {
        "H1": Condition(_STATEMENTS["H1"], True),
        "H2": Condition(
            _STATEMENTS["H2"], not partial, np.array(list(map(_margin, pairs))), partial
        ),
        "H3": Condition(_STATEMENTS["H3"], True, note=f"L up to {lipschitz.max():.4g}"),
        "H4": Condition.from_margins(_STATEMENTS["H4"], margins),
    }
    return conditions, PairedBounds(
        delta,
        pairs,
        equilibria=3 ** len(proved),
        stable_equilibria=2 ** len(proved) if conditions["H4"].holds else 0,
        lipschitz=lipschitz,
        row_rates=greatest_rate(
            lambda rates: row_sums(rates) < down(decay - rates),
            decay,
            float(equations.delays.max()),
        ),
        spectral_radius=float(spectral_radius_bound(equations.gains(lipschitz))),
        m_matrix_rate=float(decay_rates(equations, lipschitz)),
    )


def _h1_failure(equations: Equations) -> str:
    slopes = equations.activations.slope_bounds
    failures = {
        "is not known to be bounded": ~(equations.activations.value_bounds.magnitude < np.inf),
        "is not known to be nondecreasing": ~(slopes.low >= 0),
        "has an unbounded slope": ~(slopes.high < np.inf),
    }
    for text, neurons in failures.items():
        if neurons.any():
            return f"the activation {equations.activations.per_neuron[neurons.argmax()]} {text}"
    return "" if equations.decay.all() else "a neuron has no decay"


def _margin(pair: Pair) -> float:
    """The least margin of the witnesses. It is never positive for a pair that fails."""
    return float(pair.margins.min() if pair.holds else min(pair.margins.min(), 0))
