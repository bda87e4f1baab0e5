"""The Zarr arrays of a store, any file of which may be missing or damaged."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import ZstdCodec
from zarr.errors import ContainsArrayError

from .blocks import Block

# Zarr and its codecs raise all of these for a file that is cut or garbled.
DAMAGE = ValueError, RuntimeError, KeyError, TypeError, FileNotFoundError


def open_array(folder: Path) -> zarr.Array | None:
    """An array to read from, or None if its description is lost."""
    try:
        return zarr.open_array(folder, mode="r", zarr_format=3)
    except DAMAGE:
        return None


def require_array(store: Path, name: str, **options: Any) -> zarr.Array:
    """An array to write to, which is made with these options if need be. Its chunks stay."""
    description = store / name / "zarr.json"
    if description.exists() and open_array(store / name) is None:
        description.unlink(missing_ok=True)
    if not description.exists():
        with contextlib.suppress(ContainsArrayError):  # another start was sooner
            zarr.create_array(store, name=name, zarr_format=3, **options)
    # Every block gets a file, so a missing one means damage.
    return zarr.open_array(store / name, mode="r+").with_config({"write_empty_chunks": True})


def has_file(folder: Path, block: Block, rank: int) -> bool:
    place = block.place + (0,) * (rank - len(block.place))
    return folder.joinpath("c", *map(str, place)).is_file()


def read_block(array: zarr.Array | None, block: Block) -> np.ndarray | None:
    """A block of one column with one axis of members, or None if it is damaged."""
    if array is None:
        return None
    try:
        values = np.asarray(array[block.box])
    except DAMAGE:
        return None
    return values.reshape(len(block.members), *array.shape[len(block.place) :])


def write_axis(store: Path, folder: str, values: np.ndarray) -> None:
    """Write a coordinate in one chunk with a checksum, and with dates as xarray encodes them."""
    values = values.astype(object) if values.dtype.kind == "U" else values
    axis = xr.Variable(folder, values)
    for coder in xr.coders.CFDatetimeCoder(), xr.coders.CFTimedeltaCoder():
        axis = coder.encode(axis)
    array = require_array(
        store,
        folder,
        shape=axis.shape,
        chunks=axis.shape,
        dtype=str if axis.dtype == object else axis.dtype,
        compressors=ZstdCodec(checksum=True),
        dimension_names=[folder],
        attributes=axis.attrs,
    )
    array[...] = axis.values.astype(str) if axis.dtype == object else axis.values


def read_axis(folder: Path, may_be_empty: bool) -> np.ndarray | None:
    """The values of a coordinate, or None if they are damaged."""
    array = open_array(folder)
    if array is None:
        return None
    may_have_no_file = may_be_empty and array.size == 1  # format 1 wrote none for a lone 0
    if array.nchunks_initialized < array.nchunks and not may_have_no_file:
        return None
    try:
        values = np.asarray(array[...])
    except DAMAGE:
        return None
    attributes = {key: value for key, value in array.attrs.items() if key != "_FillValue"}
    values = values.astype(object) if values.dtype.kind == "T" else values
    return xr.decode_cf(xr.Dataset({"axis": ("place", values, attributes)}))["axis"].values
