"""`sweep` and `sweep_grid`: their arguments, and the way from members to a table."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xarray as xr
from jaxtyping import ArrayLike

from ...core.checks import as_count
from ...core.progress import progress as progress_bar
from .chunks import Block, Blocks, Program, default_chunk_size
from .columns import SweepOptions
from .members import Members, batch_members, grid_members
from .store import Store
from .table import as_dataset, empty_table


def sweep(
    networks: Any,
    inputs: Any,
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
        store: A folder for a Zarr store. Chunks go there as they finish, and the same call
            resumes from it.
        coords: A name and values for each batch axis, in order.
        chunk_size: The most members in one chunk.
        progress: By default a bar is shown on a terminal or in a notebook.
        **options: The fields of `SweepOptions`, such as `contraction=True` or `starts=16`.

    Returns:
        A dataset with an entry for each member in these variables:

        - `regime`: "periodic", "subharmonic", "quasiperiodic", "chaotic", "diverged" or
          "unresolved".
        - `period`: The orbit's steps, a multiple of N, or 0 if there is no orbit.
        - `exponent`: The leading Floquet or Lyapunov exponent, per step.
        - `residual`: How nearly the orbit closes.
        - `output_amplitude`: Half the range of each output.

        For delayed networks, `regime` is "equilibrium", "oscillating", "diverged" or "unresolved".
        With it come `end`, the last state, and each neuron's `output_amplitude` before it.
    """
    members = batch_members(networks, inputs, coords)
    return _tabulate(members, SweepOptions(**options), store, chunk_size, progress)


def sweep_grid(
    build: Callable[..., tuple[Any, Any]],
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
    """
    members = grid_members(build, grid)
    return _tabulate(members, SweepOptions(**options), store, chunk_size, progress)


def _tabulate(
    members: Members,
    options: SweepOptions,
    path: str | os.PathLike | None,
    chunk_size: int | None,
    progress: bool | None,
) -> xr.Dataset:
    most = default_chunk_size(members) if chunk_size is None else as_count("chunk_size", chunk_size)
    blocks = Blocks.within(members.shape, most)
    store = None if path is None else Store(path, members.digest(options))
    if store is not None and store.exists():
        blocks = store.blocks()
    program = Program.of(members, options, blocks.size)
    table = empty_table(members.coords, members.shape, program.columns)
    if store is not None:
        store.fill(table, blocks)
    waiting = [block for block in blocks.each() if (table["regime"].data[block.index] < 0).any()]
    columns = {name: variable.data for name, variable in table.data_vars.items()}

    def keep(block: Block, rows: dict[str, Any]) -> None:
        for name, column in columns.items():
            part = column[block.index]
            part[...] = rows[str(name)][: block.count].reshape(part.shape)
        if store is not None:
            store.write(block, columns)

    total = math.prod(members.shape)
    with progress_bar("sweep", total, progress) as advance:
        advance(total - sum(block.count for block in waiting))
        for block in program.run(members, waiting, keep):
            advance(block.count)
    return as_dataset(table)
