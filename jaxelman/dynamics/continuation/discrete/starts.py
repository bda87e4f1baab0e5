"""The orbits from which branches start."""

import functools
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ....batching.batches import Batch
from ....batching.compiling.programs import bounded_jit
from ....core.fields import replace
from ....core.results import NumericalWarning
from ....models.base import AbstractNetwork
from ...attractors.regimes import follow
from ...orbits.periodic import periodic_orbit
from ..families import Values
from .family import DiscreteFamily, as_rows

Group = tuple[Int[np.ndarray, " count"], Float[np.ndarray, "count period n"]]


def starting_cycles(
    family: DiscreteFamily,
    p: Float[np.ndarray, "members 1"],
    fixed: Values,
    hints: dict[str, np.ndarray],
) -> Iterator[Group]:
    """Members whose orbits have one period, and those orbits. One that has none holds NaN.

    They are sought in the user's precision. If that finds none for a wide family, its cycle holds
    the guess or the end of the run, from which float64 may converge.

    Args:
        family: The networks.
        p: The varied parameter's first value.
        fixed: The others, for each member.
        hints: At most one of `start` and `guess`, as flat states.
    """
    built, members = _build(replace(family, is_wide=False), p, dict(fixed)), np.arange(len(p))
    cycles, settled = _each(functools.partial(_orbit, 1), members, built, hints)
    multiples, reached = np.ones(len(p), int), np.array(hints.get("guess", cycles[:, 0]))
    if "guess" not in hints and not settled.all():
        # A run that does not settle on the input's period may still settle on a multiple.
        multiple, states = _each(_attractor, members[~settled], built, hints)
        multiples[~settled] = np.maximum(multiple, 1)
        reached[~settled] = states
        for multiple in np.unique(multiples[multiples > 1]).tolist():
            some = members[multiples == multiple]
            yield (
                some,
                _each(functools.partial(_orbit, multiple), some, built, {"guess": reached})[0],
            )
    if family.is_wide:
        cycles = np.where(np.isnan(cycles), reached[:, None], cycles)
    if (multiples == 1).any():
        yield members[multiples == 1], cycles[multiples == 1]


@bounded_jit()
def _build(family: DiscreteFamily, p: Array, fixed: Values) -> Batch:
    return jax.vmap(family.member)(p, fixed)


def _each(function: Callable, members: np.ndarray, *arguments: PyTree) -> PyTree:
    """Call a solver for some members. `vmap` only adds a batch axis to it."""
    arguments = jax.tree.map(lambda array: np.asarray(array)[members], arguments)
    with warnings.catch_warnings(action="ignore", category=NumericalWarning):
        if len(members) > 1:
            return jax.device_get(jax.vmap(function)(*arguments))
        one = function(*jax.tree.map(lambda array: array[0, ...], arguments))
    return jax.tree.map(lambda array: np.asarray(array)[None], one)


def _orbit(multiple: int, built: Batch, hints: dict[str, Array]) -> tuple[ArrayLike, Array]:
    network, inputs = built.unpack().values()
    start, guess = (_state(network, hints.get(name)) for name in ("start", "guess"))
    repeated = inputs[np.arange(multiple * len(inputs)) % len(inputs)]
    orbit = periodic_orbit(network, repeated, guess, start=start)
    return as_rows(orbit.states, 1), orbit.settled


def _attractor(built: Batch, hints: dict[str, Array]) -> tuple[Array, Array]:
    network, inputs = built.unpack().values()
    found = follow(network, inputs, _state(network, hints.get("start")))
    return found.multiple, found.state


def _state(network: AbstractNetwork, flat: Float[Array, " n"] | None) -> PyTree:
    return None if flat is None else network.unflatten_state(flat)
