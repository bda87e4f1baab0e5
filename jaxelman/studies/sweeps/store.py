"""A sweep's Zarr store, which any interruption leaves fit to resume."""

import os
import shutil
import uuid
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
import zarr
from jax.experimental import multihost_utils

from .chunks import Block, Blocks
from .table import PENDING, as_dataset

FORMAT_VERSION = 1
_MARK = "jaxelman_sweep"


def open_sweep(store: str | os.PathLike) -> xr.Dataset:
    """Read the table in a sweep's store. Members that have not run have the regime "pending"."""
    _mark_of(path := Path(store).expanduser())
    return as_dataset(xr.load_dataset(path, engine="zarr", consolidated=False).drop_attrs())


def _mark_of(path: Path) -> dict[str, Any]:
    try:
        mark: Any = zarr.open_group(path, mode="r").attrs[_MARK]
    except (KeyError, ValueError, NotADirectoryError, FileNotFoundError) as error:
        raise ValueError(f"{path} is not the store of a sweep; choose another folder") from error
    if mark["format"] > FORMAT_VERSION:
        raise ValueError(f"{path} has the newer format {mark['format']}; upgrade jaxelman")
    return mark


def _versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("jaxelman", "jax"))


class Store:
    """The store of one sweep. With several hosts all read it, and the first one writes."""

    def __init__(self, path: str | os.PathLike, digest: str):
        self.path, self.digest = Path(path).expanduser().resolve(), digest
        self.arrays: dict[str, Any] = {}

    def exists(self) -> bool:
        return self.path.exists() and (self.path.is_file() or any(self.path.iterdir()))

    def blocks(self) -> Blocks:
        """How the store is cut. Raise if it belongs to another sweep."""
        mark = _mark_of(self.path)
        if mark["digest"] != self.digest:
            older = f" It was made with {mark['versions']}." * (mark["versions"] != _versions())
            raise ValueError(
                f"{self.path} holds another sweep: its networks, inputs, grid, options or "
                f"precision differ.{older} Choose another folder, or read this one with open_sweep."
            )
        return Blocks(tuple(mark["shape"]), tuple(mark["box"]))

    def fill(self, table: xr.Dataset, blocks: Blocks) -> None:
        """Copy what is stored into an empty table, or start the store."""
        _wait_for_hosts()
        if jax.process_index() == 0 and not self.exists():
            self._create(table, blocks)
        _wait_for_hosts()
        self.blocks()
        group = zarr.open_group(self.path, mode="r+" if jax.process_index() == 0 else "r")
        for name, variable in table.data_vars.items():
            self.arrays[str(name)] = array = group[str(name)]
            variable.data[...] = array[...]  # pyright: ignore
        _wait_for_hosts()

    def write(self, block: Block, columns: dict[Any, np.ndarray]) -> None:
        # Each chunk is written atomically, and the regime goes last: it marks the block as done.
        for name in sorted(columns, key="regime".__eq__) if jax.process_index() == 0 else ():
            self.arrays[name][block.index] = columns[name][block.index]

    def _create(self, table: xr.Dataset, blocks: Blocks) -> None:
        """Build the store beside its place, so that it never appears half made."""
        draft = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        mark = {"format": FORMAT_VERSION, "digest": self.digest, "versions": _versions()}
        coords = {
            name: axis.astype(object) if axis.dtype.kind == "U" else axis
            for name, axis in table.coords.items()
        }
        try:
            head = xr.Dataset(coords=coords, attrs={_MARK: mark | blocks._asdict()})
            head.to_zarr(draft, zarr_format=3, consolidated=False)
            group = zarr.open_group(draft, mode="r+")
            for name, variable in table.data_vars.items():
                group.create_array(
                    str(name),
                    shape=variable.shape,
                    dtype=variable.dtype,
                    chunks=blocks.box + variable.shape[len(blocks.box) :],
                    fill_value=PENDING if name == "regime" else _missing(variable.dtype),
                    dimension_names=list(map(str, variable.dims)),
                    attributes=variable.attrs,
                )
            if self.path.exists():
                self.path.rmdir()
            draft.rename(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _missing(dtype: np.dtype) -> Any:
    return np.nan if dtype.kind == "f" else np.zeros((), dtype).item()


def _wait_for_hosts() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxelman sweep store")
