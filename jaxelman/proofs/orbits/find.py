"""`find_orbits`: its arguments and limits. The search is in `dynamics/attractors/`."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from ...batching.host import HostArrayLike, as_region, for_each_member
from ...core.checks import as_array, as_count, float_dtype, is_concrete, key_or_default, require
from ...core.contexts import standard_modes
from ...dynamics.arguments import NetworkLike, as_network, require_dense_jacobian, state_size
from ...dynamics.attractors.found import Orbits
from ...dynamics.attractors.search import search_orbits
from ...dynamics.attractors.starts import Starts, as_starts
from ...intervals.arithmetic import Interval
from ...models.traced import trace_network
from ..census.proved_list import prove_orbits

# By default there are as many starts as make this much work, in steps times n³, within limits.
# Solving a cycle's linear system counts as three more steps.
_WORK, _FEWEST_STARTS, _MOST_STARTS = 2**28, 32, 1024
# Runs are compared in pairs, and all starting cycles are held at once.
_MAX_STARTS, _MAX_ENTRIES = 2**13, 2**28


@standard_modes
def find_orbits(
    network: NetworkLike,
    inputs: ArrayLike | list,
    multiples: Sequence[int] | int = (1,),
    *,
    key: PRNGKeyArray | None = None,
    starts: PyTree | int | None = None,
    radius: ArrayLike | list | None = None,
    prove: bool = False,
    region: Sequence[HostArrayLike] | None = None,
    max_boxes: int | None = None,
    progress: bool | None = None,
) -> Orbits:
    """Search for the stable, unstable and subharmonic orbits of one network.

    Runs from random starts give the attractors, and Newton's method from random cycles gives the
    rest. Orbits that differ by a shift of whole input periods count as one. With `prove`, boxes of
    cycles are split until each is proved to hold one orbit or none, which suits small networks.

    Args:
        network: One network, with no batch axes.
        inputs: One period of the input, (N, r).
        multiples: Look for orbits that close after these numbers of periods, or after divisors.
        key: A JAX random key. The default is `jax.random.key(0)`.
        starts: States with any leading axes, such as `network.states(inputs)` gives, or how many
            to draw. The default is 1024, or fewer for a large network or a long period.
        radius: Drawn starts are uniform in the box `abs(state) <= radius`, for all entries of the
            flat state or for each. The default is 1.5 times what trial runs reach, or at least 1.
        prove: Give each orbit a proved enclosure, and try to prove that the list is `complete`.
        region: `(low, high)` limits that list to the orbits whose flat states all lie in this box.
            By default a box is sought that holds every orbit.
        max_boxes: The budget of the proof. The default takes about half a minute.
        progress: Whether to show a progress bar. By default a long proof does, on a terminal.

    Returns:
        The `Orbits`, which is a list that also says how stable each is.

    Example:
        ```python
        orbits = je.find_orbits(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.1]])
        assert list(orbits.stable) == [True, True, False]
        assert je.find_orbits(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.1]], prove=True).complete
        ```
    """
    network = as_network(network)
    require_dense_jacobian("find_orbits", network, "periodic_orbit finds the stable ones")
    inputs = network.as_inputs(inputs, float_dtype(network, inputs))
    if axes := network.batch_shape or inputs.shape[:-2]:
        raise ValueError(
            f"network and inputs form a batch of shape {axes}, but one network was expected, with "
            "one period of inputs; sweep takes a batch"
        )
    network, given = trace_network(network, inputs), network
    if not is_concrete((network, inputs)):
        raise TypeError(
            "find_orbits returns a list of unknown length, so call it outside jit, vmap and grad"
        )
    multiples = sorted({as_count("an entry of multiples", each) for each in np.ravel(multiples)})
    if not multiples:
        raise ValueError("multiples is empty, but at least one whole number was expected")
    size = state_size(network)
    starts = _within_limits(
        as_starts(network, starts, inputs.dtype), multiples[-1] * len(inputs), size
    )
    box = None
    if radius is not None:
        box = as_array("radius", radius, (size,) * np.ndim(radius), inputs.dtype)
        require("radius", box, lambda radius: radius > 0, "positive")
    key = key_or_default(key)

    def search(multiples: Sequence[int]) -> Orbits:
        return search_orbits(network, inputs, multiples, starts, key, box)

    if not prove:
        if region is not None or max_boxes is not None:
            raise ValueError("region and max_boxes are for the proof, so they need prove=True")
        return search(multiples)
    budget = None if max_boxes is None else as_count("max_boxes", max_boxes)
    corners = None if region is None else Interval(*as_region(region, size))
    if corners is not None and corners.shape != (size,):
        raise ValueError(f"region has corners of shape {corners.shape}, but one box was expected")
    return for_each_member(
        "find_orbits",
        lambda: prove_orbits(given, inputs, multiples, corners, budget, search),
        show=progress,
    )


def _within_limits(starts: Starts | None, steps: int, size: int) -> Starts:
    if starts is None:
        starts = min(max(_WORK // ((steps + 3) * size**3), _FEWEST_STARTS), _MOST_STARTS)
    count = starts if isinstance(starts, int) else len(starts)
    if count > _MAX_STARTS or count * steps * size > _MAX_ENTRIES:
        raise ValueError(
            f"{count:,} starts with {steps:,} steps of {size} states are over the limits of "
            f"{_MAX_STARTS:,} starts and {_MAX_ENTRIES:,} numbers; lower starts or multiples"
        )
    return starts
