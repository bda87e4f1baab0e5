"""Whose equations a model runs, and which of its optional declarations can be relied on.

Besides its equations, a class may declare these, each under a fixed name:

    as_layered           its form for proofs and plots: the same network as a graph of layers
    with_graph_arrays    the way back from that form, with other weights and biases
    gated_layers         its GRU or LSTM layers, for proofs, or () if they are not the usual ones
    paper_layers         the loops to which the assumptions in proofs/papers/elman.py apply
    paper_fields         the fields to which the hypotheses in proofs/papers/mam.py apply
    linear_loop          the matrix of a linear feedback loop, for one network, or None
    unroll_by_parts      a whole run that is quicker than one step after another
    in_units             its weights with a scaling of the data folded in, for `fit`
    state_units          the scaling of its state that results
    variables            its named variables at one step, for reports
    file_structure       what a saved file holds besides the arrays, with `from_file_structure`

Each describes the equations of the class that wrote it. A subclass that changes those equations
inherits an attribute that no longer describes it, so ask `offers` and never `hasattr`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

from jaxtyping import Array, Float

Class = TypeVar("Class", bound=type)

# To override one of these leaves the equations, and so the other declarations, as they were.
_DECLARATIONS = frozenset(
    {"as_layered", "with_graph_arrays", "linear_loop", "unroll_by_parts", "in_units", "state_units"}
)
# No solver or proof reads these, nor any class method, nor any special name but those below.
_COSMETIC = frozenset(
    "describe summary states variables scalable_parameters file_structure _abc_impl".split()
)
_SPECIAL = frozenset({"__call__", "__getattribute__"})
_CACHED_CLASSES = 1024

# The classes whose equations are ours, and whether their `step` also takes a last axis of lanes.
_BUILT_IN: dict[type, bool] = {}


def built_in(*, lanes: bool = False) -> Callable[[Class], Class]:
    """Mark a class of this package whose equations solvers and proofs may rely on.

    The class needs a property `_holds_user_code`, which says whether an instance was given a
    function of the user's, such as an activation.

    Args:
        lanes: Its `step` also works when the arguments and all its arrays have one more, last,
            axis, of one size or of size 1. Equations that are written with `layer.py` do.
    """

    def mark(cls: Class) -> Class:
        _BUILT_IN[cls] = lanes
        return cls

    return mark


def is_built_in(model: object) -> bool:
    """Whether a discrete or delayed model runs exactly the equations of a built-in class.

    A subclass does if it only adds to that class, or changes how it is built or printed.
    """
    return _built_in_class(type(model)) is not None


def runs_user_code(model: object) -> bool:
    """Whether its equations run code of the user's, whose closure may change or hold tracers."""
    return not is_built_in(model) or model._holds_user_code  # pyright: ignore[reportAttributeAccessIssue]


def steps_in_lanes(network: object) -> bool:
    """Whether `step` takes a whole tile at once. Otherwise it must be mapped over the lanes."""
    cls = _built_in_class(type(network))
    return cls is not None and _BUILT_IN[cls]


def offers(model: object, name: str) -> bool:
    """Whether the model has the declaration `name`, written for the equations that it runs."""
    return _declares(type(model), name)


def has_graph(network: object) -> TypeGuard[Any]:
    """Whether `as_layered()` is known to be the very network that runs, as a proof needs."""
    return is_built_in(network) and offers(network, "as_layered")


def linear_loop(network: object) -> Float[Array, "m m"] | None:
    """The matrix by which one network's linear layers feed their own contexts, if any do."""
    return network.linear_loop if offers(network, "linear_loop") else None  # pyright: ignore[reportAttributeAccessIssue]


def takes_units(network: object) -> bool:
    """Whether its trained arrays are weights and biases, which `in_units` can convert."""
    return offers(network, "in_units") and getattr(network, "can_take_units", True)


def require_built_in(caller: str, model: object) -> None:
    """Raise a TypeError that names what a subclass overrides, unless the model `is_built_in`."""
    cls = type(model)
    parent = _built_in_parent(cls)
    if parent is None:
        cause = f"{cls.__name__} is not a built-in model"
    elif names := _overrides(cls, parent):  # not from the cache, as a class can be patched later
        cause = f"{cls.__name__} overrides {', '.join(sorted(names))} of {parent.__name__}"
    else:
        return
    raise TypeError(f"{cause}, and {caller} knows only the built-in equations")


def _built_in_parent(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in _BUILT_IN), None)


@functools.lru_cache(maxsize=_CACHED_CLASSES)
def _built_in_class(cls: type) -> type | None:
    parent = _built_in_parent(cls)
    return None if parent is None or _overrides(cls, parent) else parent


@functools.lru_cache(maxsize=_CACHED_CLASSES)
def _declares(cls: type, name: str) -> bool:
    author = next((base for base in cls.__mro__ if name in vars(base)), None)
    if author is None:
        return False
    # A built-in class answers for all that it inherits.
    parent = _built_in_parent(cls)
    if parent is not None and issubclass(parent, author):
        author = parent
    return _overrides(cls, author) <= _DECLARATIONS


def _overrides(cls: type, parent: type) -> set[str]:
    """The methods, properties and fields of `parent` that its subclass `cls` defines anew."""
    if cls is parent:
        return set()
    inherited = {name for base in parent.__mro__ for name in _defined(base)}
    added = {name for base in cls.__mro__ if base not in parent.__mro__ for name in _defined(base)}
    return {
        name
        for name in inherited & added
        if (name in _SPECIAL or not name.startswith("__"))
        and name not in _COSMETIC
        and name not in getattr(parent, "__abstractmethods__", ())
        and not isinstance(inspect.getattr_static(parent, name, None), classmethod)
    }


def _defined(cls: type) -> set[str]:
    return {*vars(cls), *inspect.get_annotations(cls)}
