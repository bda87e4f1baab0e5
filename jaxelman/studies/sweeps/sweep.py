"""`sweep` and `sweep_grid`: their arguments, and the way from members to a table."""

import functools
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike

from ...batching.hardware import devices
from ...core.checks import as_count
from ...core.contexts import standard_modes
from ...core.progress import progress as progress_bar
from .blocks import Blocks
from .members import Build, Drive, Network, SweepMembers, batch_members, grid_members
from .options import SweepOptions
from .rows import rows_of
from .store import Store
from .table import PENDING, as_dataset, empty_table

# How long a chunk may take if none of its runs settles. Most take a small part of that.
_SECONDS_A_SAVE, _SECONDS_A_CHUNK = 1.0, 4.0
# A store with many thousands of files opens slowly, so its blocks may hold several chunks.
_FEW_BLOCKS, _LARGE_BLOCK = 256, 2**15


@standard_modes
def sweep(
    networks: Network | Sequence[Network],
    inputs: Drive,
    store: str | os.PathLike | None = None,
    *,
    coords: Mapping[str, Sequence | ArrayLike] | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> xr.Dataset:
    """Find what each network of a batch does from rest, on all devices.

    Args:
        networks: A network with batch axes, or a list of networks of one structure.
        inputs: One period of the input, (..., N, r). For delayed networks, constant histories
            (..., n). Leading axes broadcast with those of the networks.
        store: A folder for a Zarr store. Finished rows go there every few seconds, and the same
            call resumes from it.
        coords: A name and values for each batch axis, in order.
        chunk_size: The most members in one chunk.
        progress: By default a bar is shown on a terminal or in a notebook.
        **options: The fields of `SweepOptions`, such as `contraction=True` or `starts=16`.

    Returns:
        A dataset with an entry for each member in these variables:

        - `regime`: "periodic", "subharmonic", "quasiperiodic", "chaotic", "diverged" or
            "unresolved".
        - `period`: The orbit's steps, a multiple of N, or 0 if there is no orbit.
        - `frequency`: That of a quasiperiodic run in radians a step, and otherwise NaN.
        - `exponent`: The leading Floquet or Lyapunov exponent, per step.
        - `residual`: How nearly the orbit closes.
        - `output_amplitude`: Half the range of each output.

        For delayed networks, `regime` is "equilibrium", "oscillating", "chaotic", "diverged" or
        "unresolved". With it come `end`, the last state, each neuron's `output_amplitude` before
        it, and the angular `frequency` of an oscillating run.

    Example:
        ```python
        neurons = je.Elman.from_weights(np.reshape([0.5, -2.0], (2, 1, 1)), [[1.0]])
        table = je.sweep(neurons, [[0.1]], coords={"weight": [0.5, -2.0]})
        assert list(table.regime.values) == ["periodic", "subharmonic"]
        ```
    """
    members = batch_members(networks, inputs, coords)
    return _tabulate(members, SweepOptions(**options), store, chunk_size, progress)


@standard_modes
def sweep_grid(
    build: Build,
    grid: Mapping[str, Sequence | ArrayLike],
    store: str | os.PathLike | None = None,
    *,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> xr.Dataset:
    """`sweep` over every combination of some parameters, building the members chunk by chunk.

    Args:
        build: Called as `build(**point)` with traced numbers. It returns one network and its
            inputs, or one delayed network and its history.
        grid: The values of each parameter. They become the table's coordinates.
        store: As in `sweep`.
        chunk_size: As in `sweep`.
        progress: As in `sweep`.
        **options: As in `sweep`.

    Returns:
        The dataset that `sweep` describes, with an axis for each parameter.

    Example:
        ```python
        def build(weight):
            return je.Elman.from_weights([[weight]], [[1.0]]), [[0.1]]


        table = je.sweep_grid(build, {"weight": [0.5, -2.0]})
        assert table.period.sel(weight=-2.0) == 2
        ```
    """
    members = grid_members(build, grid)
    return _tabulate(members, SweepOptions(**options), store, chunk_size, progress)


def _tabulate(
    members: SweepMembers,
    options: SweepOptions,
    path: str | os.PathLike | None,
    chunk_size: int | None,
    progress: bool | None,
) -> xr.Dataset:
    rows, total = rows_of(members, options), members.batch.size
    seconds = _SECONDS_A_CHUNK if path is None else _SECONDS_A_SAVE
    most = devices.chunk_size(rows.cost(), total, seconds, rows.cost_is_guess)
    if chunk_size is None:
        block_size = most if path is None else max(most, min(total // _FEW_BLOCKS, _LARGE_BLOCK))
    else:
        block_size = as_count("chunk_size", chunk_size)
    blocks = Blocks.within(members.shape, block_size)
    table = empty_table(members.coords, members.shape, rows.types)
    store = None if path is None else Store(path, table, rows, blocks)
    # Views with one axis of members. The store saves from the same memory.
    columns = {
        name: table[name].data.reshape(total, *one.shape) for name, one in rows.types.items()
    }
    size, chunks = _chunks(blocks if store is None else store.blocks, most, columns["regime"])
    lock = threading.Lock()

    def keep(done: devices.Indices, answers: devices.Answers) -> None:
        with lock:
            is_new = columns["regime"][done] == PENDING
            places, chosen = (done, slice(None)) if is_new.all() else (done[is_new], is_new)
            # The regime goes last, so that Ctrl-C leaves no half row.
            for name in sorted(columns, key="regime".__eq__):
                columns[name][places] = answers[name][chosen]
            if store is not None:
                store.note(places)
            advance(len(places))

    with progress_bar("sweep", total, progress) as advance:
        advance(int(np.count_nonzero(columns["regime"] != PENDING)))
        try:
            work = functools.partial(rows.compute, size)
            devices.spread(work, keep, chunks, rows.types, rows.survey.reentrant)
        finally:
            if store is not None:
                store.save()
    devices.wait_for_hosts()
    return as_dataset(table)


def _chunks(blocks: Blocks, most: int, regimes: np.ndarray) -> tuple[int, list[range]]:
    """Cut the blocks evenly. Return one size that holds any chunk, and those with work left."""
    size = math.ceil(blocks.size / math.ceil(blocks.size / most))
    chunks = [
        block.members[first : first + size]
        for block in blocks.each()
        for first in range(0, len(block.members), size)
    ]
    waiting = [chunk for chunk in chunks if (regimes[chunk.start : chunk.stop] == PENDING).any()]
    return devices.rounded_up(size), waiting
