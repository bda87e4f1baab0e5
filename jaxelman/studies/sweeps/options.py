"""The options of a sweep."""

import dataclasses
import math
from collections.abc import Callable

from jaxtyping import PyTree

from ...core.checks import as_count
from ...dynamics.attractors.regimes import TRANSIENT

# The least and the most. The runs from all starts are compared in pairs, and steps count in int32.
_RANGES = {"starts": (0, 2**10), "samples": (0, 2**16), "transient": (1, 2**28)}


@dataclasses.dataclass(frozen=True)
class SweepOptions:
    """The keywords that `sweep` and `sweep_grid` share.

    Attributes:
        contraction: Add the variable `contraction`, the estimate of that name.
        starts: Also run from this many random states, and add `attractors`: how many distinct
            ones the runs reach.
        samples: Add `samples`: the outputs at the start of this many periods on the attractor,
            which `plot.orbit_diagram` draws.
        measure: Called as `measure(network, inputs, state)` for each member, under `jit`. The
            state lies on the attractor and meets `inputs[0]`. It returns a dict of arrays, which
            become variables, or one array, which is named `measure`.
        transient: The steps that an unsettled run takes before it is tested for chaos.
        duration: How long a delayed network is run. By default each runs for as long as its own
            delays and time constants require.

    Example:
        ```python
        options = je.SweepOptions(starts=16)  # as in je.sweep(networks, inputs, starts=16)
        assert options.starts == 16 and options.samples == 0
        ```
    """

    contraction: bool = False
    starts: int = 0
    samples: int = 0
    measure: Callable[..., PyTree] | None = None
    transient: int = TRANSIENT
    duration: float | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if as_count(name, getattr(self, name), least) > most:
                raise ValueError(f"{name} is {getattr(self, name)}, but at most {most} is allowed")
        if not (self.measure is None or callable(self.measure)):
            raise TypeError(f"measure is {self.measure!r}, but a function was expected")
        if not (self.duration is None or 0 < self.duration < math.inf):
            raise ValueError(f"duration is {self.duration}, but it must be positive and finite")
