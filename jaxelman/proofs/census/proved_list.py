"""The result of `find_orbits(prove=True)`: the proved orbits, joined with those of the search.

The search from random starts tells how many runs end on each orbit. Where the proof did not
finish, it also adds the orbits that the proof did not reach, which are then proved one by one.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...batching.compiling.programs import bounded_jit
from ...batching.host import report_progress
from ...core.results import Reason, Result
from ...dynamics.attractors.attractor import Regime
from ...dynamics.attractors.distinct import divisors
from ...dynamics.attractors.found import Orbits
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.stability.multipliers import is_stable
from ...dynamics.system import flat_step
from ...intervals.arithmetic import Interval
from ...intervals.jaxprs.listing import NoEnclosure
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..orbits.certificate import certify_cycle, flat_states, polish
from ..orbits.cycle import MAX_ENTRIES
from ..orbits.steps import Rows
from ..orbits.traced_steps import TracedSteps, enclose_step
from ..orbits.tube import growth_rate
from .search import take_census


class _Listed(NamedTuple):
    """One orbit of the list, with its flat states and their enclosure."""

    orbit: Orbit
    states: Rows
    box: Interval
    exponent: float
    stable: bool
    share: float = 0.0
    degenerate: bool = False
    continuum: bool = False


def prove_orbits(
    network: AbstractNetwork,
    inputs: Float[Array, "period r"],
    multiples: Sequence[int],
    region: Interval | None,
    max_boxes: int | None,
    search: Callable[[Sequence[int]], Orbits],
) -> Orbits:
    """`search` runs from random starts, for the orbits of some multiples of the input's period."""
    try:
        step = enclose_step(network, inputs.shape[-1], inputs.dtype)
    except NoEnclosure as obstacle:
        return dataclasses.replace(search(multiples), reason=str(obstacle))
    steps = TracedSteps(step, np.asarray(inputs, np.float64))
    census = take_census(network, step, steps.inputs, multiples, region, max_boxes)
    entries = _proved_entries(network, inputs, steps, census.enclosures)

    # Each length of cycle costs a compilation, so ask only for those that can add something.
    stable = {len(each.states) // len(inputs) for each in entries if each.stable}
    wanted = stable | {*census.reasons}
    found = search(sorted(wanted - {divisor for m in wanted for divisor in divisors(m)[:-1]}))
    elsewhere = dict(found.elsewhere)
    for index, orbit in enumerate(found):
        report_progress(f"orbit {index} of {len(found)} from the search")
        new, multiple = _searched_entry(network, found, index), orbit.period // len(inputs)
        is_inside = region is None or Interval.of(new.states).within(region).all()
        if not _join(entries, new, steps, is_inside and multiple in census.reasons) and new.share:
            regime = (Regime.periodic if multiple == 1 else Regime.subharmonic).name
            elsewhere[regime] = elsewhere.get(regime, 0.0) + new.share
    entries.sort(key=lambda each: (not each.stable, len(each.states), each.states.ravel().tolist()))

    def column(name: str, dtype: type) -> np.ndarray:
        return np.array([getattr(each, name) for each in entries], dtype)

    return Orbits(
        orbits=tuple(each.orbit for each in entries),
        stable=column("stable", bool),
        periods=np.array([len(each.states) for each in entries], int),
        exponents=column("exponent", float),
        shares=column("share", float),
        degenerate=column("degenerate", bool),
        continuum=column("continuum", bool),
        elsewhere=elsewhere,
        complete=not census.reasons,
        reason=census.reason,
        low=tuple(each.box.low for each in entries),
        high=tuple(each.box.high for each in entries),
        region=None if census.region is None else (census.region.low, census.region.high),
    )


def _proved_entries(
    network: AbstractNetwork, inputs: Array, steps: TracedSteps, enclosures: list[Interval]
) -> list[_Listed]:
    if not enclosures:
        return []
    period, entries = len(inputs), []
    # As in the search, each starts where its first entry is least.
    boxes = [box.roll(-period * int(box.centre[::period, 0].argmin()), 0) for box in enclosures]
    rounded = np.concatenate([box.centre for box in boxes]).astype(inputs.dtype)
    # Few sizes mean few compilations.
    padded = np.resize(rounded, (period << (len(rounded) // period).bit_length(), rounded.shape[1]))
    structured, following, outputs = jax.device_get(
        _step_all(trace_network(network, inputs), padded, inputs)
    )
    start = 0
    for box in boxes:
        report_progress(f"the multipliers of orbit {len(entries)} of {len(boxes)}")
        own, start = slice(start, start + len(box)), start + len(box)
        orbit = Orbit(
            *jax.tree.map(operator.itemgetter(own), (structured, outputs)),
            residual=jnp.asarray(abs(following[own] - np.roll(rounded[own], -1, 0)).max()),
            success=jnp.asarray(True),
            result=Result(jnp.int8(Reason.success)),
            settled=jnp.asarray(False),
            period=len(box),
        )
        exponent = np.log(growth_rate(_repeated(steps, len(box)).jacobians(box.centre)))
        logs = np.array([exponent * len(box)], np.result_type(inputs.dtype, np.complex64))
        stable = bool(is_stable(logs, len(box)))
        states = rounded[own].astype(np.float64)
        entries.append(
            _Listed(jax.device_put(orbit), states, box | Interval.of(states), exponent, stable)
        )
    return entries


@bounded_jit()
def _step_all(
    network: AbstractNetwork, states: Float[Array, "steps n"], inputs: Float[Array, "period r"]
) -> tuple[PyTree, Float[Array, "steps n"], PyTree]:
    """The states in the network's own structure, the next flat states, and the outputs."""
    inputs = jnp.tile(inputs, (len(states) // len(inputs), 1))
    following, outputs = jax.vmap(flat_step, (None, 0, 0))(network, states, inputs)
    return network.unflatten_state(states), following, outputs


def _searched_entry(network: AbstractNetwork, found: Orbits, index: int) -> _Listed:
    states = flat_states(network, found[index])
    columns = found.exponents, found.stable, found.shares, found.degenerate, found.continuum
    unproved = Interval.everything(*states.shape)
    return _Listed(found[index], states, unproved, *(column[index] for column in columns))


def _join(entries: list[_Listed], new: _Listed, steps: TracedSteps, may_add: bool) -> bool:
    """Give the share of an orbit from the search to its entry, or add one. False if neither."""
    period, own = len(steps.inputs), _repeated(steps, len(new.states))
    if not (new.share or may_add):
        return False
    is_small = new.states.size * own.width <= MAX_ENTRIES
    refined = Interval.of(polish(own, new.states) if is_small else new.states)
    same = _touching(entries, refined, period)
    if same is None and may_add:
        is_regular = is_small and not new.degenerate
        error = certify_cycle(own, refined.low).error_bound if is_regular else np.inf
        box = refined.widened(error)
        if error < np.inf:
            same = _touching(entries, box, period)
            new = new._replace(box=box | Interval.of(new.states))
        if same is None:
            entries.append(new)
            return True
    if same is not None:
        old = entries[same]
        orbit = dataclasses.replace(old.orbit, settled=old.orbit.settled | new.orbit.settled)
        entries[same] = old._replace(orbit=orbit, share=old.share + new.share)
    return same is not None


def _touching(entries: list[_Listed], box: Interval, period: int) -> int | None:
    """The first proved entry whose enclosure meets this one, at some shift by whole periods."""
    places = [
        k
        for k, each in enumerate(entries)
        if len(each.box) == len(box) and np.isfinite(each.box.low).all()
    ]
    if not places:
        return None
    others = Interval.concatenate([entries[k].box[None] for k in places])
    apart = [
        others.apart_from(box.roll(shift, 0)).any((1, 2)) for shift in range(0, len(box), period)
    ]
    return next((places[k] for k in np.flatnonzero(~np.all(apart, 0))), None)


def _repeated(steps: TracedSteps, length: int) -> TracedSteps:
    return TracedSteps(steps.step, np.tile(steps.inputs, (length // len(steps.inputs), 1)))
