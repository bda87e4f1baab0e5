"""The dataset that a sweep returns. It holds regimes as codes, which read as strings."""

from collections.abc import Hashable, Iterable

import jax
import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from ...dynamics.attractors.attractor import Regime

PENDING = -1
_AXES = {"output_amplitude": ("output",), "samples": ("sample", "output"), "end": ("output",)}
_NAMES = np.array([*Regime.__members__, "pending"], object)
_ORDER = "regime", "period", "frequency", "exponent", "residual", "output_amplitude"


def empty_table(
    coords: dict[str, np.ndarray], shape: tuple[int, ...], columns: dict[str, jax.ShapeDtypeStruct]
) -> xr.Dataset:
    """A table whose members are all pending, given one member's entry in each column."""
    variables = {}
    for name in _in_order(columns):
        core, dtype = columns[name].shape, columns[name].dtype
        axes = _AXES.get(name) or [f"{name}_{axis}" for axis in range(len(core))]
        if taken := coords.keys() & {name, *axes}:
            raise ValueError(f"the table uses the name {taken.pop()} itself; rename that parameter")
        variables[name] = (*coords, *axes), np.full(shape + core, missing(name, dtype), dtype)
    table = xr.Dataset(variables, coords)
    codes = [*map(int, Regime), PENDING]
    table["regime"].attrs = {"flag_values": codes, "flag_meanings": " ".join(_NAMES)}
    return table


def missing(name: str, dtype: np.dtype) -> complex:
    """What a pending member holds in a column."""
    if name == "regime":
        return PENDING
    return np.nan if dtype.kind == "f" else np.zeros((), dtype).item()


def as_dataset(table: xr.Dataset) -> xr.Dataset:
    """Put names in place of the codes, without storing a name for each member."""
    names = indexing.LazilyIndexedArray(_Names(table["regime"].values))
    return table[_in_order(table.data_vars)].assign(regime=xr.Variable(table["regime"].dims, names))


def _in_order(names: Iterable[Hashable]) -> list[str]:
    return sorted(map(str, names), key=lambda name: ((*_ORDER, name).index(name), name))


class _Names(BackendArray):
    """The names of codes, looked up as they are read. xarray documents this for its backends."""

    def __init__(self, codes: np.ndarray):
        self.codes, self.shape, self.dtype = codes, codes.shape, _NAMES.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        def read(index: tuple) -> np.ndarray:
            return np.asarray(_NAMES[self.codes[index]], object)

        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, read
        )
