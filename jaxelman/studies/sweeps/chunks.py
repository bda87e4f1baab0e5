"""Cut a sweep into blocks, and run one compiled program on each, across all devices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...batching.programs import compiler_options
from ...batching.threads import core_count, in_threads
from ...batching.tiles import on_cpu, select
from ...core.internals import is_reentrant
from .columns import Columns, SweepOptions, describe
from .members import Members

# The most members, and bytes of their arguments, that one core or accelerator takes at a time.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (2**15, 2**23), (2**20, 2**28)
_FEWEST = 32


def default_chunk_size(members: Members) -> int:
    most, most_bytes = _CPU_LIMITS if on_cpu() else _ACCELERATOR_LIMITS
    most = jax.device_count() * min(most, max(most_bytes // (members.member_bytes + 1), _FEWEST))
    workers, count = core_count() if _has_idle_cores() else 1, math.prod(members.shape)
    rounds = math.ceil(count / (most * workers))
    return max(math.ceil(count / (rounds * workers)), _FEWEST)


def _has_idle_cores() -> bool:
    """XLA gives a CPU device's loops a single core."""
    return on_cpu() and jax.device_count() == 1


class Block(NamedTuple):
    """A box of the table, whose members are also consecutive in flat order."""

    index: tuple
    first: int
    count: int


class Blocks(NamedTuple):
    """Boxes of shape `box` that cover a table. Those at its edge may be smaller."""

    shape: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def within(cls, shape: tuple[int, ...], most: int) -> Self:
        box = []
        for size in reversed(shape):
            box.insert(0, math.ceil(size / math.ceil(size / most)))
            most = max(most // size, 1)
        return cls(shape, tuple(box))

    @property
    def size(self) -> int:
        return math.prod(self.box)

    def each(self) -> Iterator[Block]:
        starts = (range(0, size, step) for size, step in zip(self.shape, self.box, strict=True))
        for corner in itertools.product(*starts):
            ends = np.minimum(np.add(corner, self.box), self.shape).tolist()
            first = int(np.ravel_multi_index(corner, self.shape)) if corner else 0
            count = int(np.subtract(ends, corner).prod())
            yield Block((*map(slice, corner, ends), ...), first, count)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """What decides a compiled program, and a function that stands for all with that `key`."""

    key: Hashable
    types: tuple[jax.ShapeDtypeStruct, ...]
    own: tuple[bool, ...]
    size: int
    x64: bool
    row: Callable[..., Columns] = dataclasses.field(compare=False)


class Program(NamedTuple):
    """The rows of `size` members, from their arrays."""

    compiled: jax.stages.Compiled
    shardings: list[NamedSharding]
    size: int
    threaded: bool

    @classmethod
    def of(cls, members: Members, options: SweepOptions, size: int) -> "Program":
        own = tuple(math.prod(shape) > 1 for shape in members.batch.shapes)
        # The cache must not keep the user's arrays alive.
        empty = dataclasses.replace(members, batch=members.batch.replace([]), coords={})

        def row(*arrays: jax.Array) -> Columns:
            return describe(options, *empty.make(arrays))

        # Whole vectors on each device let sweeps of like size share a program.
        size += -size % (jax.device_count() * (16 if size > 256 else 1))
        x64 = jax.config.read("jax_enable_x64")
        return _compile(_Recipe(members.recipe(options), tuple(members.one), own, size, x64, row))

    @property
    def columns(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.compiled.out_info

    def run(
        self, members: Members, blocks: Sequence[Block], keep: Callable[[Block, dict], None]
    ) -> Iterator[Block]:
        """Pass each block's rows to `keep`, perhaps in another thread, and then yield the block."""
        total = math.prod(members.shape)

        def launch(block: Block) -> tuple[Block, Columns]:
            # Spare places go to the next members, whose rows are dropped.
            places = slice(block.first, block.first + self.size)
            places = places if places.stop <= total else np.r_[places] % total
            arrays = select(members.batch, places).arrays
            return block, self.compiled(*map(_distribute, arrays, self.shardings))

        def finish(block: Block, rows: Columns) -> Block:
            if jax.process_count() > 1:
                rows = multihost_utils.process_allgather(rows, tiled=True)
            keep(block, {name: np.asarray(column) for name, column in rows.items()})
            return block

        if self.threaded:
            return in_threads(lambda block: finish(*launch(block)), blocks, together=True)
        # The devices start on the next block while the host keeps this one.
        launched = itertools.pairwise(itertools.chain(map(launch, blocks), [None]))
        return (finish(*current) for current, _ in launched if current)


def _distribute(array: Any, sharding: NamedSharding) -> Any:
    if jax.process_count() == 1:
        return array
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


@functools.lru_cache(maxsize=32)
def _compile(recipe: _Recipe) -> Program:
    mesh, split = Mesh(np.array(jax.devices()), "members"), PartitionSpec("members")
    specs = tuple(split if own else PartitionSpec() for own in recipe.own)
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    axes = tuple(0 if own else None for own in recipe.own)
    rows = jax.vmap(recipe.row, axes, axis_size=recipe.size // mesh.size)
    if mesh.size > 1:
        rows = jax.shard_map(rows, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    types = (
        jax.ShapeDtypeStruct((recipe.size,) * own + one.shape, one.dtype, sharding=sharding)
        for one, own, sharding in zip(recipe.types, recipe.own, shardings, strict=True)
    )
    lowered = jax.jit(rows, compiler_options=compiler_options()).lower(*types)
    threaded = _has_idle_cores() and is_reentrant(lowered)
    return Program(lowered.compile(), shardings, recipe.size, threaded)
