"""The compiled programs that the host calls, and how rows of arguments are cut into tiles.

Each program takes the family, the parameters' widths, and then arguments with a row for each lane,
the first of which holds the fixed parameters. All large batches share theirs.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ....batching.compiling.programs import program
from ....batching.hardware.target import on_cpu
from ....batching.hardware.threads import stop_if_cancelled
from ....batching.tiles import lane_count
from ..families import Values
from ..paths.corners import UNEVEN
from .corrector import Scales, correct, jacobians, split
from .critical import CycleProblem
from .family import DiscreteFamily
from .normal_forms import NormalForm, normal_form

Extremes = Float[Array, "2 n lanes"]  # the least and the greatest value of each entry so far
# The Jacobians of one cycle have at most this many entries. A few such arrays are held at once.
_MAX_ENTRIES = 2**27
# With no more entries than this, the cost of a call outweighs that of a few rows.
_CHEAP_ENTRIES, _ROWS_IN_TURN = 2**12, 4
# Tiles repay their compilation from this many branches on, if the state is no larger than this.
_MANY_MEMBERS, _LARGEST_IN_TILES = 32, 12
# The last branches of a batch leave most lanes idle, so a wider tile gains nothing.
_MOST_LANES = 248


def jacobian_entries(period: int, size: int) -> int:
    """How many entries the Jacobians of one cycle have. It raises if they are too many."""
    if (entries := period * size**2) > _MAX_ENTRIES:
        raise ValueError(
            f"{period:,} steps of {size:,} unknowns need {entries:,} entries of Jacobians, but "
            f"continuation allows at most {_MAX_ENTRIES:,}"
        )
    return entries


class Kernels:
    """Runs the functions below for one family and one system of equations.

    Attributes:
        lanes: The rows of one call.
        in_turn: Whether a call takes its rows one after another. That compiles far sooner than a
            tile does, and is as quick for a few rows.
    """

    def __init__(
        self,
        family: DiscreteFamily,
        equations: CycleProblem,
        widths: Float[np.ndarray, " varied"],
        members: int,
    ):
        self.equations, self.dtype = equations, family.working_dtype
        size = equations.copies * family.size
        entries = jacobian_entries(equations.period, size)
        self.lanes = 1
        if members >= _MANY_MEMBERS and (size <= _LARGEST_IN_TILES or not on_cpu()):
            self.lanes = lane_count(_MOST_LANES, 48 * size**2, 32 * entries)
        self.in_turn = self.lanes == 1
        if self.in_turn and entries <= _CHEAP_ENTRIES:
            self.lanes = _ROWS_IN_TURN
        # A list of arrays on the device passes through `jit` far sooner than a module does.
        leaves, self.structure = jax.tree.flatten((family, widths.astype(self.dtype)))
        self.x64 = family.is_wide or jax.enable_x64.value
        with jax.enable_x64(self.x64):
            self.leaves = jax.device_put(leaves)
        self.programs: dict[Hashable, Callable] = {}

    def run(self, function: Callable, orthogonal: bool, *rows: PyTree) -> PyTree:
        """`function` for each row, on the host."""
        key, lanes = (function, orthogonal), self.lanes
        if key not in self.programs:
            static = *key, self.equations, self.in_turn, self.structure
            self.programs[key] = program(_on_rows, static, lanes, True)
        arrays, structure = jax.tree.flatten(rows)
        count = len(arrays[0])
        if count % lanes:  # spare lanes repeat a row, and so take no longer than it does
            padded = np.minimum(np.arange(count + -count % lanes), count - 1)
            arrays = [array[padded] for array in arrays]

        def call(first: int) -> PyTree:
            stop_if_cancelled()
            tile = structure.unflatten([array[first : first + lanes] for array in arrays])
            with jax.enable_x64(self.x64):
                return jax.tree.map(np.asarray, self.programs[key](self.leaves, *tile))

        tiles = map(call, range(0, count, lanes))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *tiles)


def _on_rows(
    function: Callable,
    orthogonal: bool,
    equations: CycleProblem,
    in_turn: bool,
    structure: Any,
    leaves: list,
    *rows: PyTree,
) -> PyTree:
    family, widths = structure.unflatten(leaves)

    def on_tile(tile: tuple) -> PyTree:
        fixed, *others = tile
        others = [x.astype(widths.dtype) if eqx.is_inexact_array(x) else x for x in others]
        each = jnp.broadcast_to(widths[:, None], (len(widths), others[0].shape[-1]))
        return function(Tile(equations, orthogonal, family, fixed, each), *others)

    if in_turn:
        results = jax.lax.map(on_tile, jax.tree.map(lambda array: array[..., None], rows))
        return jax.tree.map(lambda array: array[..., 0], results)
    results = on_tile(jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), rows))
    return jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), results)


class Tile(NamedTuple):
    """What all programs know. Arrays have a last axis of lanes."""

    equations: CycleProblem
    orthogonal: bool
    family: DiscreteFamily
    fixed: Values
    widths: Float[Array, "varied lanes"]

    def orbit(self, z: Array, extremes: Extremes) -> tuple[Array, Array, Scales]:
        """The cycle and the parameters in a flat orbit with no modes, and their scales."""
        cycle, p = split(z, self.equations.varied, self.equations.period)
        spread = _spread(_including(extremes, cycle))
        return cycle, p, Scales.of(self.family.step(self.fixed), cycle, p, spread, self.widths)


class Answer(NamedTuple):
    """The fields of `Corrected`, the new extremes, and the sizes and units of a state."""

    z: Array | np.ndarray
    tangent: Array | np.ndarray
    pencil: Array | np.ndarray
    solved: Array | np.ndarray
    is_steep: Array | np.ndarray
    extremes: Array | np.ndarray
    sizes: Array | np.ndarray
    units: Array | np.ndarray


def corrected(
    tile: Tile, guess: Array, normal: Array, extremes: Extremes, tolerance: Array, patient: Array
) -> Answer:
    equations = tile.equations
    parts = functools.partial(split, q=equations.parameters, period=equations.period)
    widths = equations.widths(tile.widths)
    step, (cycle, p) = equations.step(tile.family.step(tile.fixed), widths), parts(guess)
    scales = Scales.of(step, cycle, p, _spread(_including(extremes, cycle)), widths)
    borders = equations.borders(normal, guess, scales)
    end = correct(
        step, equations.period, guess, borders, scales, tolerance, patient[0], tile.orthogonal
    )
    end = end._replace(solved=end.solved & equations.is_genuine(end.z))
    extremes = _including(extremes, parts(end.z)[0])
    units = jnp.maximum(scales.units, _spread(extremes))
    return Answer(*end, extremes, scales.sizes, units)


def normal_forms(tile: Tile, z: Array, extremes: Extremes, angle: Array, rank: Array) -> NormalForm:
    """With the mode in the state's own units."""
    cycle, p, scales = tile.orbit(z, extremes)
    step = tile.family.step(tile.fixed)
    form = normal_form(step, cycle, p, scales.sizes, angle, rank, tile.orthogonal)
    return form._replace(mode=form.mode * scales.sizes)


def extended(
    tile: Tile, z: Array, extremes: Extremes, angle: Array, rank: Array
) -> tuple[Array, Float[Array, "2 _ lanes"]]:
    """An orbit near a bifurcation as a guess for its defining system, and all its extremes."""
    cycle, p, scales = tile.orbit(z, extremes)
    step, equations = tile.family.step(tile.fixed), tile.equations
    guess = equations.extend(step, cycle, p, scales.sizes, angle, rank, tile.orthogonal)
    of_mode = jnp.stack([-scales.sizes, scales.sizes])
    return guess, jnp.concatenate([extremes, *[of_mode] * (equations.copies - 1)], 1)


def kinked(tile: Tile, a: Array, b: Array, extremes: Extremes) -> Array:
    """Whether a Jacobian jumps between two close orbits: it changes in one half of the way only."""
    sizes, step = tile.orbit(a, extremes)[2].sizes, tile.family.step(tile.fixed)

    def at(z: Array) -> Array:
        return jacobians(step, *split(z, tile.equations.varied, tile.equations.period), sizes)

    changes = abs(jnp.diff(jax.vmap(at)(jnp.stack([a, (a + b) / 2, b])), axis=0)).max((1, 2, 3))
    return changes.max(0) > UNEVEN * changes.min(0) + jnp.sqrt(jnp.finfo(a.dtype).eps)


def recorded(tile: Tile, cycle: Array, p: Array) -> tuple[PyTree, PyTree, Array]:
    return jax.vmap(tile.family.record, -1, -1)(cycle, p, tile.fixed)


def _including(extremes: Extremes, cycle: Array) -> Extremes:
    low, high = extremes
    return jnp.stack([jnp.minimum(low, cycle.min(0)), jnp.maximum(high, cycle.max(0))])


def _spread(extremes: Extremes) -> Array:
    return extremes[1] - extremes[0]
