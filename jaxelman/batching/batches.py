"""Arguments whose leading axes broadcast to a batch of members."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..core.checks import is_concrete
from ..core.fields import Declaration, Module, declarations

# An array, or whatever JAX puts in its place: a tracer, a shape, a symbolic zero or a flag.
Leaf = Any

_RANKS: dict[Hashable, tuple[int | None, ...]] = {}
# Structures that differ only in their static fields have one hash, so a lookup tries them all.
_RANKS_LIMIT = 128


def _leaf_ranks(tree: PyTree, structure: Hashable, rank: int | None) -> tuple[int | None, ...]:
    # Walking the fields costs more than solving a small network, so remember the answer.
    key = structure, rank
    ranks = _RANKS.get(key)
    if ranks is None:
        if len(_RANKS) > _RANKS_LIMIT:
            _RANKS.clear()
        ranks = _RANKS[key] = tuple(found.rank for found in declarations(tree, Declaration(rank)))
    return ranks


@jax.tree_util.register_pytree_node_class
class Batch:
    """Named arguments, with the rank that each of their arrays has for one member.

    A member is one problem, such as one network under one input. The axes before an array's own
    are batch axes, which broadcast.

    It is a pytree of arrays alone, so it can cross `jax.jit` whatever else the arguments hold.
    """

    def __init__(self, arrays: list[Leaf], ranks: tuple[int, ...], skeleton: Hashable):
        self.arrays, self.ranks = arrays, ranks
        self.skeleton: Any = skeleton  # for each argument: its name, structure and other leaves

    @classmethod
    def of(cls, **arguments: tuple[PyTree, int | None]) -> "Batch":
        """Collect `name=(value, rank)` pairs, and check that their batch axes broadcast.

        A rank of None leaves it to the `member_field`s of a module. Arrays of unknown rank are
        shared by all members.
        """
        arrays, ranks, skeleton = [], [], []
        for name, (tree, rank) in arguments.items():
            leaves, structure = jax.tree.flatten(tree)
            others = []
            for leaf, known in zip(leaves, _leaf_ranks(tree, structure, rank), strict=True):
                if eqx.is_array(leaf):
                    arrays.append(leaf)
                    ranks.append(leaf.ndim if known is None else min(known, leaf.ndim))
                others.append(None if eqx.is_array(leaf) else leaf)
            skeleton.append((name, structure, tuple(others)))
        batch = cls(arrays, tuple(ranks), tuple(skeleton))
        batch.check_axes()
        return batch

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The batch axes of each array."""
        pairs = zip(self.arrays, self.ranks, strict=True)
        return [array.shape[: array.ndim - rank] for array, rank in pairs]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        shapes = {shape for shape in self.shapes if shape}
        return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def replace(self, arrays: list[Leaf]) -> "Batch":
        return Batch(arrays, self.ranks, self.skeleton)

    def extend(self, name: str, tree: PyTree) -> "Batch":
        """With one more argument, all of whose arrays lead with this batch's whole shape."""
        arrays, structure = jax.tree.flatten(tree)
        axes = len(self.shape)
        ranks = tuple(array.ndim - axes for array in arrays)
        skeleton = *self.skeleton, (name, structure, (None,) * len(arrays))
        return Batch([*self.arrays, *arrays], self.ranks + ranks, skeleton)

    def unpack(self, arrays: list[Leaf] | None = None) -> dict[str, PyTree]:
        """The arguments by name, with `arrays` in place of their own if given."""
        supply = iter(self.arrays if arrays is None else arrays)
        return {
            name: structure.unflatten([next(supply) if leaf is None else leaf for leaf in others])
            for name, structure, others in self.skeleton
        }

    def map(self, function: Callable[..., PyTree]) -> PyTree:
        """Call `function(**arguments)` for each member by `vmap`, copying no shared array."""
        shape = self.shape

        def apply(*arrays: Leaf) -> PyTree:
            return function(**self.unpack(list(arrays)))

        # One `vmap` for each batch axis. An array that lacks the axis is not mapped over it.
        padded = [(1,) * (len(shape) - len(own)) + own for own in self.shapes]
        for axis in reversed(range(len(shape))):
            in_axes = tuple(None if own[axis] == 1 else 0 for own in padded)
            apply = jax.vmap(apply, in_axes, axis_size=shape[axis])
        return apply(
            *(
                array.squeeze(tuple(axis for axis, size in enumerate(own) if size == 1))
                for array, own in zip(self.arrays, self.shapes, strict=True)
            )
        )

    def check_axes(self) -> None:
        """Raise unless the batch axes broadcast."""
        try:
            _ = self.shape
        except ValueError:
            tagged = self.unpack([f"{shape}" if shape else None for shape in self.shapes])
            found = ", ".join(
                f"{name}{jax.tree_util.keystr(path)} has {shape}"
                for name, tree in tagged.items()
                for path, shape in jax.tree.leaves_with_path(tree)
                if isinstance(shape, str)
            )
            raise ValueError(f"the batch axes do not broadcast: {found}") from None

    def tree_flatten(self) -> tuple[list[Leaf], tuple]:
        return self.arrays, (self.ranks, self.skeleton)

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: Iterable[Leaf]) -> "Batch":
        return cls(list(arrays), *static)


def take_members(
    result: Module, shape: tuple[int, ...], index: object, shared: tuple[str, ...] = ()
) -> Module:
    """Index, as NumPy would, the batch axes `shape` that lead all but the `shared` fields."""
    if not shape and isinstance(index, int | np.integer | slice):
        raise TypeError(f"this {type(result).__name__} is one result, with no batch to index")

    def take(path: tuple, leaf: Leaf) -> Leaf:
        return leaf if path[0].name in shared else _take(leaf, shape, shape, index)

    return jax.tree.map_with_path(take, result)


def take_networks(networks: PyTree, index: object) -> PyTree:
    """Index the batch axes that a network's arrays broadcast to. Shared arrays stay shared."""
    batch = Batch.of(networks=(networks, None))
    if not batch.shape:
        raise TypeError(f"this {type(networks).__name__} is one network, with no batch to index")
    pairs = zip(batch.arrays, batch.shapes, strict=True)
    arrays = [_take(array, own, batch.shape, index) if own else array for array, own in pairs]
    return batch.unpack(arrays)["networks"]


def _take(array: Leaf, own: tuple[int, ...], shape: tuple[int, ...], index: Any) -> Leaf:
    """Index an array with the batch axes `own` as if they were broadcast to `shape`."""
    xp = np if is_concrete(index) else jnp
    size = math.prod(own)
    rows = xp.broadcast_to(xp.arange(size).reshape(own), shape)[index]
    return array.reshape(size, *array.shape[len(own) :])[rows]
