"""A sweep's Zarr store. Any interruption or damage leaves it fit to read and to resume.

The group's attribute `jaxelman_sweep` holds the format, the sweep's digest and the blocks. Since
format 2 it also lists the table's axes and variables, with the folder of each, and the array
`jaxelman/checksum` has an entry for each row. A row is shown only if it passes that check.

Format 3 adds the variable `frequency`, and tells delayed chaos from `oscillating`. Resuming an
older store computes the rows again that this concerns. Its new checksums get an array of their own,
which the attribute names, so the store stays whole if that is interrupted.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.errors import ContainsGroupError

from ...batching.hardware.devices import Indices, is_first_host, wait_for_hosts
from ...dynamics.attractors.attractor import Regime
from . import format_1
from .arrays import DAMAGE, has_file, open_array, read_axis, read_block, require_array, write_axis
from .blocks import Block, Blocks
from .checksums import Rows, checksums
from .rows import AbstractRows
from .table import PENDING, as_dataset, missing

FORMAT_VERSION = 3
_MARK = "jaxelman_sweep"
_OWN_GROUP = "jaxelman"
_CHECKSUM, _UPGRADED_CHECKSUM = f"{_OWN_GROUP}/checksum", f"{_OWN_GROUP}/checksum_3"
_SECONDS_BETWEEN_SAVES = 1.0  # of blocks that are not finished yet
_LONGEST_FOLDER = 60  # signs: file systems allow 255 bytes
# What a folder may hold and still count as empty: a file system's own, and Zarr's unfinished files.
_HARMLESS = re.compile(r"lost\+found|\.DS_Store|\.Trash.*|\.snapshot|\.gitkeep|zarr\..+\.partial")

Mark = dict[str, Any]  # JSON


def open_sweep(store: str | os.PathLike) -> xr.Dataset:
    """Read the table in a sweep's store, even while the sweep runs.

    Args:
        store: The folder that was given to `sweep` or `sweep_grid`.

    Returns:
        The dataset that the sweep returns. A member that has not run, or whose files are damaged,
        has the regime "pending", and NaN or 0 in its other variables.

    Example:
        ```python
        neurons = je.Elman.from_weights(np.reshape([0.5, -2.0], (2, 1, 1)), [[1.0]])
        table = je.sweep(neurons, [[0.1]], store="neurons.zarr")
        assert je.open_sweep("neurons.zarr").equals(table)
        ```
    """
    path = Path(store).expanduser()
    mark = _read_mark(path)
    variables = {}
    for name, (axes, core, dtype) in mark["variables"].items():
        dtype = np.dtype(dtype)
        variables[name] = axes, np.full(mark["shape"] + core, missing(name, dtype), dtype)
    table = xr.Dataset(variables, _read_coords(path, mark))
    _read_rows(path, mark, table)
    return as_dataset(table)


class Store:
    """The store of a running sweep. With several hosts all read it, and the first one writes."""

    def __init__(
        self, path: str | os.PathLike, table: xr.Dataset, rows: AbstractRows, blocks: Blocks
    ):
        """Start or repair the store, and copy its whole rows into the empty table.

        `blocks` are for a new store. An old one keeps its own.
        """
        self.path, self.table = Path(path).expanduser().resolve(), table
        digest = rows.digest()
        if is_first_host() and _is_vacant(self.path):
            mark = _new_mark(table, digest, blocks, {})
            with contextlib.suppress(ContainsGroupError):  # another start was sooner
                zarr.create_group(self.path, attributes={_MARK: mark}, zarr_format=3)
        wait_for_hosts()
        self.mark: Mark = _read_mark(self.path)
        version = self.mark["format"]
        self._require(format_1.digest(rows.members, rows.options) if version == 1 else digest)
        self.blocks, is_old = _blocks(self.mark), version < FORMAT_VERSION
        if is_old:
            self._read_old_rows(rows.frequency)
        else:
            _read_rows(self.path, self.mark, table, is_resumed=True)
        wait_for_hosts()
        self._each = list(self.blocks.each())
        self._firsts = [block.members.start for block in self._each]
        self._unsaved: set[int] = set()
        self._last_save = time.monotonic()
        if is_old:
            new = _new_mark(table, digest, self.blocks, self.mark["folders"])
            self.mark = new | {"checksum": _UPGRADED_CHECKSUM}
        if is_first_host():
            self._arrays = self._repair()
        if is_first_host() and is_old:
            self._upgrade()

    def note(self, members: Indices) -> None:
        """Save these newly finished rows, soon or at once."""
        numbers = np.searchsorted(self._firsts, members, "right") - 1
        touched = set(np.unique(numbers).tolist())
        self._unsaved |= touched
        regimes = self.table["regime"].data
        is_complete = all((regimes[self._each[k].box] != PENDING).all() for k in touched)
        if is_complete or time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """Write every block that has new rows."""
        for number in sorted(self._unsaved):
            if is_first_host():
                self._write(self._each[number])
            self._unsaved.remove(number)
        self._last_save = time.monotonic()

    def _write(self, block: Block) -> None:
        sums = checksums(_rows(self.table, block), self.mark["digest"])
        shape = self.table["regime"].data[block.box].shape
        self._arrays[self.mark["checksum"]][block.box] = sums.reshape(shape)
        # Each file is written atomically. The regime goes last for readers that check no sums.
        for name in sorted(self.mark["variables"], key="regime".__eq__):
            self._arrays[self.mark["folders"][name]][block.box] = self.table[name].data[block.box]

    def _read_old_rows(self, frequency: str) -> None:
        """Copy those rows of an older format that would be the same today."""
        self.mark["variables"].pop(frequency, None)  # left by an upgrade that was interrupted
        _read_rows(self.path, self.mark, self.table.drop_vars(frequency), is_resumed=True)
        stale = np.isin(self.table["regime"].data, [Regime.quasiperiodic, Regime.oscillating])
        for name, variable in self.table.data_vars.items():
            variable.data[stale] = missing(str(name), variable.dtype)

    def _upgrade(self) -> None:
        """Write the rows of an older format with their new checksums. The mark changes last."""
        for block in self._each:
            if (self.table["regime"].data[block.box] != PENDING).any():
                self._write(block)
        zarr.open_group(self.path, mode="r+").attrs[_MARK] = self.mark

    def _require(self, digest: str) -> None:
        if self.mark["digest"] != digest:
            versions = self.mark["versions"]
            older = f" It was made with {versions}." * (versions != _versions())
            raise ValueError(
                f"{self.path} holds another sweep: its networks, inputs, grid, options or "
                f"precision differ.{older} Choose another folder, or read this one with "
                "open_sweep."
            )

    def _repair(self) -> dict[str, zarr.Array]:
        """Make whichever coordinates and arrays are missing or damaged. A new store has none."""
        folders, shape = self.mark["folders"], self.blocks.shape
        for name, axis in self.table.coords.items():
            if _read_axis(self.path, self.mark, str(name)) is None:
                write_axis(self.path, folders[name], axis.values)
        checksum = self.mark["checksum"]
        arrays = {checksum: self._array(checksum, shape=shape, dtype=np.uint32)}
        for name, variable in self.table.data_vars.items():
            arrays[folders[name]] = self._array(
                folders[name],
                shape=variable.shape,
                dtype=variable.dtype,
                fill_value=missing(str(name), variable.dtype),
                dimension_names=[folders[axis] for axis in variable.dims],
                attributes=variable.attrs,
            )
        return arrays

    def _array(self, folder: str, shape: tuple[int, ...], **options: Any) -> zarr.Array:
        chunks = self.blocks.box + tuple(max(size, 1) for size in shape[len(self.blocks.box) :])
        return require_array(self.path, folder, shape=shape, chunks=chunks, **options)


def _is_vacant(path: Path) -> bool:
    if not path.exists():
        return True
    return path.is_dir() and all(_HARMLESS.fullmatch(entry.name) for entry in path.iterdir())


def _versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("jaxelman", "jax"))


def _blocks(mark: Mark) -> Blocks:
    return Blocks(tuple(mark["shape"]), tuple(mark["box"]))


def _new_mark(table: xr.Dataset, digest: str, blocks: Blocks, folders: dict[str, str]) -> Mark:
    rank = len(blocks.shape)
    return {
        "format": FORMAT_VERSION,
        "digest": digest,
        "versions": _versions(),
        **blocks._asdict(),
        "variables": {
            name: [variable.dims, variable.shape[rank:], variable.dtype.name]
            for name, variable in table.data_vars.items()
        },
        "folders": _folders(map(str, [*table.data_vars, *table.sizes]), folders),
        "checksum": _CHECKSUM,
    }


def _folders(names: Iterable[str], known: dict[str, str]) -> dict[str, str]:
    """A folder for each name that any file system can hold. Ordinary names stay as they are."""

    def escaped(match: re.Match) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    folders, taken = dict(known), {"", _OWN_GROUP, "zarr.json", *map(str.casefold, known.values())}
    for name in dict.fromkeys(name for name in names if name not in known):
        folder = re.sub(r'[\x00-\x1f/\\:*?"<>|%\ud800-\udfff]|^[.]|^_(?=_)|[. ]$', escaped, name)
        folder = folder[:_LONGEST_FOLDER]
        while folder.casefold() in taken:  # Windows and macOS take A and a for one folder
            folder += "_"
        taken.add(folder.casefold())
        folders[name] = folder
    return folders


def _read_mark(path: Path) -> Mark:
    try:
        group = zarr.open_group(path, mode="r")
        mark: Any = group.attrs[_MARK]
    except (*DAMAGE, NotADirectoryError) as error:
        raise ValueError(f"{path} is not the store of a sweep; choose another folder") from error
    if mark["format"] > FORMAT_VERSION:
        raise ValueError(f"{path} has the newer format {mark['format']}; upgrade jaxelman")
    return mark | format_1.listing(path, len(mark["shape"])) if mark["format"] == 1 else mark


def _read_axis(path: Path, mark: Mark, name: str) -> np.ndarray | None:
    return read_axis(path / mark["folders"][name], may_be_empty=mark["format"] == 1)


def _read_coords(path: Path, mark: Mark) -> dict[str, np.ndarray]:
    coords = {}
    for name in mark["variables"]["regime"][0]:
        if (values := _read_axis(path, mark, name)) is not None:
            coords[name] = values
        elif any((path / "regime" / "c").glob("*")):  # otherwise the store is just being made
            raise ValueError(
                f"{path} has lost the values of {name!r}; run the same sweep again to repair it"
            )
    return coords


def _rows(table: xr.Dataset, block: Block) -> Rows:
    """Views of a block's rows, with one axis of members."""
    rank, members = len(block.place), slice(block.members.start, block.members.stop)
    count = table["regime"].size
    return {
        str(name): variable.data.reshape(count, *variable.shape[rank:])[members]
        for name, variable in table.data_vars.items()
    }


def _read_rows(path: Path, mark: Mark, table: xr.Dataset, is_resumed: bool = False) -> None:
    """Copy the whole rows into a table of pending ones. A resumed sweep redoes doubtful ones."""
    folders = {name: mark["folders"][name] for name in mark["variables"]}
    arrays = {name: open_array(path / folder) for name, folder in folders.items()}
    sums = open_array(path / mark.get("checksum", _CHECKSUM))
    for block in _blocks(mark).each():
        if not has_file(path / "regime", block, len(block.place)):
            continue
        read = {name: read_block(array, block) for name, array in arrays.items()}
        rows = {name: values for name, values in read.items() if values is not None}
        if len(rows) < len(read):
            continue
        absent = {
            name
            for name, values in rows.items()
            if values.size and not has_file(path / folders[name], block, table[name].ndim)
        }
        whole = rows["regime"] != PENDING
        if mark["format"] == 1:
            whole &= format_1.is_plausible(rows, absent)
            whole &= not (is_resumed and absent - format_1.KNOWN_COLUMNS)
        else:
            whole &= (read_block(sums, block) == checksums(rows, mark["digest"])) & (not absent)
        for name, column in _rows(table, block).items():
            column[whole] = rows[name][whole]
