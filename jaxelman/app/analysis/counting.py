"""How many orbits of the input's period a network has."""

import dataclasses

import numpy as np

from ...batching.host import for_each_member
from ...core.checks import float_dtype
from ...dynamics.arguments import state_size
from ...models.base import AbstractNetwork
from ...proofs.census.search import take_census
from ...proofs.contraction.certificate import Certificate
from ...proofs.orbits.traced_steps import TracedSteps, enclose_step
from ...proofs.orbits.tube import growth_rate

# A larger state, or more numbers in a cycle, can seldom be searched within this share of the budget
# of `find_orbits`, which is a few seconds.
_LARGEST_STATE, _LARGEST_CYCLE, _EFFORT = 8, 256, 0.1


@dataclasses.dataclass(frozen=True)
class OrbitCount:
    """At least `orbits` are proved to exist, and if `complete` no more. `stable` is not proved."""

    period: int
    orbits: int
    stable: int
    complete: bool

    def __str__(self) -> str:
        noun = "orbit" if self.orbits == 1 else "orbits"
        count = f"{self.orbits} {noun} of period {self.period}, {self.stable} of them stable"
        if self.complete:
            return f"The network has exactly {count}."
        return f"The network has at least {count}. In Python, find_orbits(prove=True) goes further."


def count_orbits(
    network: AbstractNetwork, inputs: np.ndarray, certificate: Certificate
) -> OrbitCount | None:
    """None if the network is too large to search, or if the search shows nothing."""
    period, size = len(inputs), state_size(network)
    if certificate.unique:
        return OrbitCount(period, 1, 1, True)
    if size > _LARGEST_STATE or period * size > _LARGEST_CYCLE:
        return None

    def count() -> OrbitCount | None:
        step = enclose_step(network, inputs.shape[-1], float_dtype(network, inputs))
        census, steps = (
            take_census(network, step, inputs, [1], effort=_EFFORT),
            TracedSteps(step, inputs),
        )
        rates = [growth_rate(steps.jacobians(box.centre)) for box in census.enclosures]
        found = OrbitCount(period, len(rates), sum(rate < 1 for rate in rates), not census.reasons)
        return found if found.orbits or found.complete else None

    return for_each_member("counting orbits", count)
