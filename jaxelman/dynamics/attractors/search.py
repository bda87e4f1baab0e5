"""`find_orbits`: the orbits of one network, from many starts at once."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ...batching.batches import Batch
from ...batching.tiles import tile_of
from ...core.checks import as_array, as_count, as_key, float_dtype, is_concrete, require
from ...core.results import NumericalWarning
from ...models.base import AbstractNetwork
from ..arguments import as_network, state_size
from ..orbits.newton import draft_cycle, tame
from ..orbits.orbit import Orbit
from ..orbits.periodic import periodic_orbit
from ..stability.floquet import floquet
from ..system import System
from .regimes import attractor_labels, follow
from .starts import random_starts

# By default there are as many starts as make this much work, in steps times n³, within limits.
_WORK, _FEWEST_STARTS, _MOST_STARTS = 2**28, 32, 1024
_MAX_STARTS, _MAX_ENTRIES = 2**13, 2**28
_ROWS_SHOWN = 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Orbits(Sequence[Orbit]):
    """The orbits that a search found: stable ones first, then by period. There may be more.

    Attributes:
        orbits: Each over its least period that is a multiple of the input's.
        stable: Whether each is stable.
        periods: Each one's period, in steps.
        exponents: Each one's leading Floquet exponent, per step.
        shares: The share of the starts whose run ends on each. What is missing from a sum of 1
            went to chaos, to infinity or to orbits of other periods.
    """

    orbits: tuple[Orbit, ...]
    stable: Bool[np.ndarray, " K"]
    periods: Int[np.ndarray, " K"]
    exponents: Float[np.ndarray, " K"]
    shares: Float[np.ndarray, " K"]

    def __len__(self) -> int:
        return len(self.orbits)

    @overload
    def __getitem__(self, index: int) -> Orbit: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Orbit]: ...
    def __getitem__(self, index: Any) -> Any:
        return self.orbits[index]

    def __repr__(self) -> str:
        lines = [f"{len(self)} orbits found, {self.stable.sum()} of them stable; there may be more"]
        lines += [
            f"{index:4}  period {self.periods[index]}, exponent {self.exponents[index]:.4g}, "
            + (f"stable, {self.shares[index]:.1%} of starts" if self.stable[index] else "unstable")
            for index in range(min(len(self), _ROWS_SHOWN))
        ]
        return "\n".join(lines + ["     ..."] * (len(self) > _ROWS_SHOWN))


class _Candidate(NamedTuple):
    orbit: Orbit
    flat: Float[np.ndarray, "multiple period*n"]
    stable: bool
    exponent: float
    share: float


def find_orbits(
    network: AbstractNetwork,
    inputs: Float[ArrayLike, "period r"] | list,
    multiples: Sequence[int] | int = (1,),
    *,
    key: PRNGKeyArray | None = None,
    starts: int | None = None,
    radius: ArrayLike | None = None,
) -> Orbits:
    """Search for the stable, unstable and subharmonic orbits of one network.

    Runs from random starts give the attractors, and Newton's method from random cycles gives the
    rest. Orbits that differ by a shift of whole input periods count as one.

    Args:
        network: One network, with no batch axes.
        inputs: One period of the input.
        multiples: Look for orbits that close after these numbers of periods, or after divisors.
        key: A JAX random key. The default is `jax.random.key(0)`.
        starts: How many. The default is 1024, or fewer for a large network or a long period.
        radius: Starts are uniform in the box `abs(state) <= radius`, for all entries of the flat
            state or for each. The default is 1.5 times what a few trial runs reach, or at least 1.
    """
    network = as_network(network)
    inputs = network.as_inputs(inputs, float_dtype(network, inputs))
    if not is_concrete((network, inputs)):
        raise TypeError("find_orbits returns a list of unknown length, so it cannot be traced")
    if axes := network.batch_shape or inputs.shape[:-2]:
        raise ValueError(f"the batch has shape {axes}, but one network was expected; try sweep")
    multiples = sorted({as_count("an entry of multiples", each) for each in np.ravel(multiples)})
    if not multiples:
        raise ValueError("multiples is empty, but at least one whole number was expected")
    size = state_size(network)
    count = _as_start_count(starts, multiples[-1] * len(inputs), size)
    if radius is not None:
        radius = as_array("radius", radius, (size,) * np.ndim(radius), inputs.dtype)
        require("radius", radius, lambda radius: radius > 0, "positive")
    start_key, draft_key = jax.random.split(jax.random.key(0) if key is None else as_key(key))
    states = _random_starts(network, inputs, count, start_key, radius)
    fates = follow(network, inputs, network.unflatten_state(states))
    labels = np.asarray(attractor_labels(fates))
    shares = np.bincount(labels[labels >= 0], minlength=count) / count

    found: list[_Candidate] = []
    for multiple in multiples:
        # The first run to reach each attractor is its draft, and passes its share on.
        fits = (shares > 0) & np.isin(fates.multiple, _divisors(multiple))
        tiled = jnp.tile(inputs, (multiple, 1))
        drafts = _drafts(network, tiled, states, fates.state, jnp.asarray(fits), draft_key)
        with warnings.catch_warnings(action="ignore", category=NumericalWarning):
            orbits = periodic_orbit(network, tiled, cycle=network.unflatten_state(drafts))
        for new in _distinct(network, inputs, orbits, shares * fits):
            if not any(_same(new.flat, old.flat[None]).item() for old in found):
                found.append(new)
    found.sort(key=lambda each: (not each.stable, each.orbit.period, each.flat[0].tolist()))
    return Orbits(
        tuple(each.orbit for each in found),
        np.array([each.stable for each in found], bool),
        np.array([each.orbit.period for each in found], int),
        np.array([each.exponent for each in found], float),
        np.array([each.share for each in found], float),
    )


_random_starts = eqx.filter_jit(random_starts)


def _as_start_count(starts: int | None, steps: int, size: int) -> int:
    default = min(max(_WORK // (steps * size**3), _FEWEST_STARTS), _MOST_STARTS)
    count = default if starts is None else as_count("starts", starts)
    if count > _MAX_STARTS or count * steps * size > _MAX_ENTRIES:
        raise ValueError(
            f"{count:,} starts with {steps:,} steps of {size} states are over the limits of "
            f"{_MAX_STARTS:,} starts and {_MAX_ENTRIES:,} numbers; lower starts or multiples"
        )
    return count


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@eqx.filter_jit
def _drafts(
    network: AbstractNetwork, inputs: Array, starts: Array, ends: Array, kept: Array, key: Array
) -> Float[Array, "starts period n"]:
    """Cycles of five kinds in turn, since each kind of orbit is easiest to find from one."""
    system = System.of(
        **tile_of(Batch.of(network=(network, None), inputs=(inputs, 2)), jnp.arange(1))
    )
    count = len(starts)
    scale, pull = jax.random.uniform(key, (2, count), starts.dtype)
    kind = jnp.where(kept, 0, jnp.arange(count) % 5)
    # A run's end, where chaos passes close to its orbits; a start; a start nearer the origin.
    anchor = jnp.select([kind == 0, kind == 1], [tame(ends.T), starts.T], starts.T * scale)
    cycles = draft_cycle(system, anchor, jnp.select([kind == 0, kind == 3], [0, pull], 1))
    picks = jax.random.randint(jax.random.fold_in(key, 1), (len(inputs), count), 0, count)
    return jnp.moveaxis(jnp.where(kind == 4, starts[picks].mT, cycles), -1, 0)


def _distinct(
    network: AbstractNetwork, inputs: Array, orbits: Orbit, shares: np.ndarray
) -> Iterator[_Candidate]:
    """One of each orbit in a batch, cut to its least period and shifted to start at its lowest."""
    orbits, period = jax.device_get(orbits), len(inputs)
    leaves = [
        leaf.reshape(len(shares), orbits.period, -1) for leaf in jax.tree.leaves(orbits.states)
    ]
    flat = np.concatenate(leaves, -1).reshape(len(shares), orbits.period // period, -1)
    remaining, totals = np.flatnonzero(orbits.success), {}
    while remaining.size:
        same = _same(flat[remaining[0]], flat[remaining])
        totals[remaining[0]], remaining = shares[remaining[same]].sum(), remaining[~same]
    if not totals:
        return
    # Few sizes of batch mean few compilations.
    padded = np.resize(list(totals), 8 << (len(totals) // 8).bit_length())
    spectrum = jax.device_get(floquet(network, inputs, orbits[padded]))
    for place, (member, share) in enumerate(totals.items()):
        cycle = flat[member]
        least = next(d for d in _divisors(len(cycle)) if _near(cycle, np.roll(cycle, d, 0)[None]))
        shifted = np.roll(np.arange(least), -cycle[:least, 0].argmin())
        steps = (period * shifted[:, None] + np.arange(period)).ravel()
        stable, exponent = bool(spectrum.stable[place]), float(spectrum.exponents[place, 0])
        orbit = _at_steps(orbits[member], steps, settled=share > 0)
        yield _Candidate(orbit, cycle[shifted], stable, exponent, share)


def _at_steps(orbit: Orbit, steps: np.ndarray, settled: bool) -> Orbit:
    states, outputs = jax.tree.map(lambda leaf: leaf[steps], (orbit.states, orbit.outputs))
    cut = dataclasses.replace(
        orbit, states=states, outputs=outputs, settled=np.bool(settled), period=len(steps)
    )
    return jax.device_put(cut)


def _same(cycle: np.ndarray, others: np.ndarray) -> Bool[np.ndarray, " others"]:
    """Which of the others are the cycle, at any shift by whole periods."""
    if others.shape[1:] != cycle.shape:
        return np.zeros(len(others), bool)
    return np.any([_near(np.roll(cycle, shift, 0), others) for shift in range(len(cycle))], 0)


def _near(cycle: np.ndarray, others: np.ndarray) -> Bool[np.ndarray, " others"]:
    allowed = np.finfo(cycle.dtype).eps ** 0.45 * (abs(cycle).max(initial=0) + 1e-3)
    return abs(others - cycle).max((1, 2)) <= allowed
