"""What a module's fields declare about themselves: their rank, and whether they are trained."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import equinox as eqx
import jax
from jaxtyping import PyTree

Module = TypeVar("Module", bound=eqx.Module)
Training = Literal["always", "alpha", "delays", "never"]


class Declaration(NamedTuple):
    rank: int | None = None  # None: unknown, so the array has no batch axes
    training: Training = "always"


def member_field(rank: int | None, training: Training = "always", **options: Any) -> Any:
    """Declare a field whose arrays have `rank` axes for one member, after any batch axes.

    Args:
        rank: The number of axes, such as 2 for a matrix. With None, the field has no batch axes.
        training: Whether `trainable` selects it: "always" or "never". With "alpha" or "delays", it
            does only when its argument of that name is true.
        **options: For `equinox.field`, such as a default.

    Returns:
        The field's declaration, to assign in the body of a network's class.

    Example:
        ```python
        class Leak(je.AbstractNetwork):
            rate: jax.Array = je.member_field(0)
            rest_state = np.zeros(1)

            def step(self, state, u):
                return self.rate * state + u, state


        assert Leak(jnp.array([0.5, 0.9])).batch_shape == (2,)
        ```
    """
    return eqx.field(metadata={"declaration": Declaration(rank, training)}, **options)


class Ranked(eqx.Module):
    """Arrays with `rank` axes for one member, where that is not known until run time."""

    value: PyTree
    rank: int | None = eqx.field(static=True)
    training: Training = eqx.field(static=True, default="always")


def construct(cls: type[Module], **fields: Any) -> Module:
    """A module with these fields. It skips `__init__`, and equinox's slow checks."""
    module = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(module, name, value)  # as the `__init__` of any frozen dataclass does
    return module


def replace(module: Module, **fields: Any) -> Module:
    """`dataclasses.replace` for a module whose `__init__` does not take its fields."""
    return construct(type(module), **field_values(module) | fields)


def field_values(module: eqx.Module) -> dict[str, Any]:
    """A module's fields by name."""
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def declarations(tree: PyTree, inherited: Declaration) -> Iterator[Declaration]:
    """Yield the declaration that governs each leaf of `tree`, in the order of its leaves."""
    for path, _ in jax.tree.leaves_with_path(tree):
        yield _follow(tree, path, inherited)


def _follow(node: Any, path: tuple, declaration: Declaration) -> Declaration:
    for depth, key in enumerate(path):
        if isinstance(node, Ranked):
            declaration, node = Declaration(node.rank, node.training), node.value
        elif isinstance(node, eqx.Module):
            field = {field.name: field for field in dataclasses.fields(node)}[key.name]
            declaration = field.metadata.get("declaration", declaration)
            node = getattr(node, key.name)
        elif type(node) in (tuple, list, dict):
            node = node[key.key if isinstance(node, dict) else key.idx]
        else:
            # Such as a named tuple or a `Partial`. A model inside it gives it no batch axes, but
            # still says which of its own arrays are trained.
            inner = _follow(_children(node)[key], path[depth + 1 :], declaration)
            return declaration._replace(training=inner.training)
    return declaration


def _children(node: PyTree) -> dict:
    pairs = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return {path[0]: child for path, child in pairs}


def trainable(network: PyTree, *, alpha: bool = False, delays: bool = False) -> PyTree[bool]:
    """The filter that says which of a network's arrays an optimiser should update.

    Use it as `params, rest = eqx.partition(network, trainable(network))`.

    Args:
        network: Any model, or a pytree that holds models.
        alpha: Train the context factors alpha and gamma, and a reservoir's leak, too.
        delays: Train the delays too.

    Returns:
        The same structure, with True or False for each leaf.

    Example:
        ```python
        chosen = je.trainable(je.Elman.from_weights([[0.5]], [[1.0]], alpha=0.3))
        assert chosen.A and not chosen.alpha
        ```
    """
    wanted = {"always": True, "alpha": alpha, "delays": delays, "never": False}
    leaves, structure = jax.tree.flatten(network)
    return structure.unflatten(
        eqx.is_inexact_array(leaf) and wanted[declaration.training]
        for leaf, declaration in zip(leaves, declarations(network, Declaration()), strict=True)
    )
