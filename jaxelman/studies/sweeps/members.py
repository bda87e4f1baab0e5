"""The members of a sweep: a batch of arguments, and a function that makes a network of each."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from operator import ne

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ...batching.batches import Batch
from ...batching.jobs import on_host
from ...core.checks import as_array, float_dtype
from ...core.fields import trainable
from ...dynamics.arguments import NetworkLike, as_network
from ...models.base import AbstractModel
from ...models.delayed import AbstractDelayedNetwork

Network = NetworkLike | AbstractDelayedNetwork
# A discrete network's inputs, or a delayed one's history.
Drive = ArrayLike | Sequence | Callable[[Array], ArrayLike]
Build = Callable[..., tuple[Network, Drive]]

MAX_MEMBERS = 2**31 - 1  # solvers count them in int32
_TRACING_NOTE = (
    "sweep_grid calls build with a traced number for each name in the grid. Draw with jax.random, "
    "index jax.numpy arrays, and loop outside the sweep over whatever changes a shape."
)


@dataclasses.dataclass(frozen=True, eq=False)
class SweepMembers:
    """`build(**arguments)` gives one member's network and inputs. The batch is on the host."""

    batch: Batch
    build: Build
    coords: dict[str, np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch.shape

    @property
    def one(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes of one member's arrays."""
        return [
            jax.ShapeDtypeStruct(array.shape[len(own) :], array.dtype)
            for array, own in zip(self.batch.arrays, self.batch.shapes, strict=True)
        ]

    @property
    def is_grid(self) -> bool:
        return self.build is not _as_given

    def make(self, arrays: Sequence) -> tuple[Network, Drive]:
        try:
            built = self.build(**self.batch.unpack(list(arrays)))
        except TypeError as error:
            error.add_note(_TRACING_NOTE)
            raise
        if not (isinstance(built, tuple | list) and len(built) == 2):
            found = type(built).__name__
            raise TypeError(f"build returned a {found}, but (network, inputs) was expected")
        return built[0], built[1]

    def digest(self, code: str) -> str:
        """A hash of the coordinates and the arrays, and of a text that stands for the code."""
        digest = hashlib.sha256(code.encode())
        for name, array in [*self.coords.items(), *enumerate(self.batch.arrays)]:
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                array = np.asarray(jax.random.key_data(array))
            array = array.astype(str) if array.dtype == object else array
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return digest.hexdigest()


def _require_count(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MAX_MEMBERS:
        raise ValueError(
            f"the sweep has shape {shape}, but 1 to {MAX_MEMBERS:,} members were expected"
        )


def _as_given(network: Network, inputs: Drive) -> tuple[Network, Drive]:
    return network, inputs


def batch_members(
    networks: Network | Sequence[Network],
    inputs: Drive,
    coords: Mapping[str, Sequence | ArrayLike] | None,
) -> SweepMembers:
    """The members of a network with batch axes, or of a list of networks."""
    listed = list(networks) if isinstance(networks, list | tuple) else [networks]
    if not listed:
        raise ValueError("networks is empty, but at least one network was expected")
    listed = [one if isinstance(one, AbstractDelayedNetwork) else as_network(one) for one in listed]
    first = listed[0]
    dtype = float_dtype(first, inputs)
    if not isinstance(first, AbstractDelayedNetwork):
        given = first.as_inputs(inputs, dtype), 2
    else:
        given = inputs if callable(inputs) else as_array("inputs", inputs, (first.size,), dtype), 1
    batch = Batch.of(network=(first, None), inputs=given)
    arrays = [*map(on_host, batch.arrays)]
    if isinstance(networks, list | tuple):
        stacked = _stack(listed)
        arrays[: len(stacked)] = stacked
    batch = batch.replace(arrays)
    batch.check_axes()
    _require_count(batch.shape)
    return SweepMembers(batch, _as_given, _as_coords(coords, batch.shape))


def _stack(networks: Sequence[AbstractModel]) -> list:
    def layout(network: AbstractModel) -> tuple:
        arrays, others = eqx.partition(network, eqx.is_array)
        return jax.tree.flatten(others), [np.shape(leaf) for leaf in jax.tree.leaves(arrays)]

    wanted = layout(networks[0])
    for index, network in enumerate(networks):
        if network.batch_shape or layout(network) != wanted:
            raise ValueError(
                f"networks[{index}] is a batch, or differs from networks[0] in more than its "
                "weights; sweep each structure by itself, or use sweep_grid"
            )
    each = (Batch.of(network=(network, None)).arrays for network in networks)
    columns = ([*map(on_host, arrays)] for arrays in zip(*each, strict=True))
    return [(np if isinstance(one[0], np.ndarray) else jnp).stack(one) for one in columns]


def _as_coords(coords: Mapping[str, Sequence | ArrayLike] | None, shape: tuple[int, ...]) -> dict:
    if coords is None:
        names = ["member"] if len(shape) == 1 else [f"member_{axis}" for axis in range(len(shape))]
        return {name: np.arange(size) for name, size in zip(names, shape, strict=True)}
    axes = _as_axes("coords", coords)
    if (found := tuple(map(len, axes.values()))) != shape:
        raise ValueError(f"coords has axes of lengths {found}, but the batch has shape {shape}")
    return axes


def _as_axes(argument: str, axes: Mapping[str, Sequence | ArrayLike]) -> dict[str, np.ndarray]:
    if not (isinstance(axes, Mapping) and all(isinstance(name, str) for name in axes)):
        raise TypeError(f"{argument} is {axes!r}, but a dict from names to values was expected")
    arrays = {}
    for name, values in axes.items():
        if isinstance(values, range) and len(values) > MAX_MEMBERS:
            raise ValueError(f"{argument}[{name!r}] has over {MAX_MEMBERS:,} values; use fewer")
        array = arrays[name] = np.array(values)
        if array.ndim != 1 or not array.size:
            raise ValueError(
                f"{argument}[{name!r}] has shape {array.shape}, but a list of values was expected"
            )
    return arrays


def grid_members(build: Build, grid: Mapping[str, Sequence | ArrayLike]) -> SweepMembers:
    """The members that `build` makes of each point of a grid."""
    if not callable(build):
        raise TypeError(f"build is a {type(build).__name__}, but a function was expected")
    coords = _as_axes("grid", grid)
    _require_count(tuple(map(len, coords.values())))
    axes = np.meshgrid(*map(_as_numbers, coords, coords.values()), indexing="ij", sparse=True)
    batch = Batch.of(**{name: (axis, 0) for name, axis in zip(coords, axes, strict=True)})
    members = SweepMembers(batch, build, coords)
    _require_factors(members)
    return members


def _require_factors(members: SweepMembers) -> None:
    """Raise if the grid drives a context factor out of range, where it would just be clipped."""

    def factors(*point: ArrayLike) -> PyTree:
        network = members.make(point)[0]
        changeable = jax.tree.map(ne, trainable(network), trainable(network, alpha=True))
        return eqx.filter(network, changeable)

    corners = [np.array([axis.min(), axis.max()]) for axis in members.batch.arrays]
    for path, ends in jax.tree.leaves_with_path(jax.vmap(factors, axis_size=2)(*corners)):
        least, most = np.min(np.asarray(ends)), np.max(np.asarray(ends))
        if least < most and (least < 0 or most >= 1):
            raise ValueError(
                f"the grid takes {jax.tree_util.keystr(path)[1:]} from {least:g} to {most:g}, but "
                "it must stay in [0, 1)"
            )


def _as_numbers(name: str, values: np.ndarray) -> np.ndarray:
    """Whole numbers stay whole, so that they can be seeds or indices."""
    if values.dtype.kind not in "biu":
        return np.asarray(as_array(f"grid[{name!r}]", values, (), float_dtype(values)))
    numbers = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if (numbers != values).any():
        raise ValueError(f"grid[{name!r}] does not fit {numbers.dtype}; switch float64 on")
    return numbers
