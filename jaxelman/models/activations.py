"""Activation functions, with the facts about them that proofs need."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig
from jaxtyping import Array, ArrayLike

from ..batching.host import rounding_of
from ..core.checks import Numbers
from ..core.contexts import standard_modes
from ..intervals import elementary
from ..intervals.arithmetic import LIBRARY_ERROR, Floats, Interval, down, quietly, up
from ..intervals.jaxprs.curves import Curve
from ..intervals.jaxprs.enclosure import FunctionEnclosure
from ..intervals.jaxprs.listing import NoEnclosure
from ..intervals.sampling import Enclosure, find_violation
from .activation_sums import WeightedSum

# Maps the ends (low, high) of intervals to the ends of a range on each.
Range = Callable[[Floats, Floats], tuple[ArrayLike, ArrayLike]]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Activation:
    """A function of one number, applied to each entry of an array.

    Proofs read the ranges of its values and slopes from the function itself. State them only if it
    uses an operation that interval arithmetic does not cover, or to give sharper ones. The two
    ranges take NumPy arrays `(low, high)`, whose entries may be infinite.

    Args:
        name: What reports call it.
        function: The function, in JAX.
        bounds: The least and greatest value that it can approach, if known.
        slope_range: Maps the ends of intervals to bounds on every difference quotient on them.
        value_range: Maps the ends of intervals to bounds on the function's values on them.
        range_error: The relative error of the two ranges. Proofs widen them by this much.

    Attributes:
        recipe: The arguments of the call of `from_named` that made it, if one did.

    Example:
        ```python
        sine = je.Activation("sin", jnp.sin, (-1, 1), slope_range=lambda low, high: (-1, 1))
        assert je.certify(je.Elman.from_weights([[0.9]], [[1.0]], activation=sine)).unique
        ```
    """

    name: str
    function: Callable[[Array], Array]
    bounds: Sequence[int | float] | ArrayLike = (-math.inf, math.inf)
    slope_range: Range | None = None
    value_range: Range | None = None
    range_error: int | float = 4 * LIBRARY_ERROR
    recipe: tuple | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        bounds = np.asarray(self.bounds, float)
        if bounds.shape != (2,) or not bounds[0] <= bounds[1]:
            raise ValueError(f"bounds is {self.bounds!r}, but (least, greatest) was expected")
        if not 0 <= self.range_error < 1:
            raise ValueError(f"range_error is {self.range_error}, but it must be in [0, 1)")
        object.__setattr__(self, "bounds", tuple(bounds.tolist()))

    @staticmethod
    def from_named(
        name: "ActivationLike",
        gain: Numbers = 1.0,
        shift: Numbers = 0.0,
        scale: Numbers = 1.0,
        offset: int | float = 0.0,
    ) -> "Activation":
        """Build `offset + scale * f(gain * x + shift)`, with the bounds for proofs that f has.

        Lists for `gain`, `shift` and `scale` give a sum with one term for each entry.

        Args:
            name: f, as the name of a built-in activation, or as an `Activation`.
            gain: Multiplies the argument.
            shift: Is added to the argument, after the gain.
            scale: Multiplies f's value.
            offset: Is added to the result.

        Returns:
            The activation. Equal arguments give equal activations.

        Example:
            ```python
            centred = je.Activation.from_named("sigmoid", scale=2, offset=-1)
            assert np.allclose(centred.bounds, (-1, 1))
            ```
        """
        columns = [np.atleast_1d(np.asarray(column, float)) for column in (scale, gain, shift)]
        numbers = np.array(np.broadcast_arrays(*columns))
        is_finite = np.isfinite(numbers).all() and math.isfinite(offset)
        if numbers.ndim > 2 or not (numbers.size and is_finite):
            raise ValueError("gain, shift, scale and offset must be finite numbers, or flat lists")
        terms = tuple(map(tuple, numbers.T.tolist()))
        return _from_sum(WeightedSum(_as_activation("name", name), terms, float(offset)))

    @quietly()
    def values(self, z: Interval) -> Interval:
        """Enclose the function's values on `z`."""
        return self._enclose(self.value_range, z) & Interval(*np.array(self.bounds))

    @quietly()
    def slopes(self, z: Interval) -> Interval:
        """Enclose its difference quotients on `z`."""
        return self._enclose(self.slope_range, z)

    def _enclose(self, rule: Range | None, z: Interval) -> Interval:
        if rule is None:
            return Interval.everything(*z.shape)
        # fmax and fmin turn an undefined end into an infinite one.
        low, high = rule(np.fmax(z.low, -np.inf), np.fmin(z.high, np.inf))
        low, high, _ = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float), z.low)
        if self.range_error:
            low, high = down(low, 2 * self.range_error), up(high, 2 * self.range_error)
        return Interval(np.fmax(low, -np.inf), np.fmin(high, np.inf))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Activation) or type(other) is not type(self):
            return NotImplemented
        if self.recipe or other.recipe:
            return self.recipe == other.recipe
        return self is other or self._identity == other._identity

    @property
    def _identity(self) -> tuple:
        facts = self.bounds, self.slope_range, self.value_range, self.range_error
        return self.function, self.name, facts

    def __hash__(self) -> int:
        return hash(self.name)  # a user's function need not be hashable

    def __repr__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        # The built-in ranges are closures, which pickle cannot store.
        if self.recipe is not None:
            return Activation.from_named, self.recipe
        if _is_built_in(self):
            return _as_activation, ("name", self.name)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> "Activation":
        return self  # a copy of its function would be another function to jit


def _ramp(name: str, function: Callable[[Array], Array], start: float, end: float) -> Activation:
    """A function that clips to [start, end]. At a kink it has both slopes."""

    def slope_range(low: Floats, high: Floats) -> tuple[Floats, Floats]:
        inside = ((low > start) | (start == -math.inf)) & ((high < end) | (end == math.inf))
        return 1.0 * inside, 1.0 * ((high >= start) & (low <= end))

    def value_range(low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return np.clip(low, start, end), np.clip(high, start, end)

    return Activation(name, function, (start, end), slope_range, value_range, range_error=0.0)


def _sigmoid(
    name: str, function: Callable[[Array], Array], least: int, values: Enclosure, slopes: Enclosure
) -> Activation:
    def on_ends(enclosure: Enclosure) -> Range:
        return lambda low, high: operator.attrgetter("low", "high")(enclosure(Interval(low, high)))

    return Activation(name, function, (least, 1), on_ends(slopes), on_ends(values), range_error=0.0)


NAMED = {
    activation.name: activation
    for activation in (
        _sigmoid("tanh", jnp.tanh, -1, elementary.tanh, elementary.tanh_slope),
        _sigmoid("sigmoid", jax.nn.sigmoid, 0, elementary.logistic, elementary.logistic_slope),
        _ramp("relu", jax.nn.relu, 0.0, math.inf),
        _ramp("identity", jax.nn.identity, -math.inf, math.inf),
        _ramp("saturating", jax.nn.hard_tanh, -1.0, 1.0),
    )
}


def _is_built_in(kind: Activation) -> bool:
    return type(kind) is Activation and NAMED.get(kind.name) == kind


def _from_sum(total: WeightedSum) -> Activation:
    base = total.base
    slope_range = None if base.slope_range is None else total.slope_range
    value_range = None if base.value_range is None else total.value_range
    activation = Activation(
        total.name(), total.function, total.bounds, slope_range, value_range, 0.0
    )
    scale, gain, shift = zip(*total.terms, strict=True)
    object.__setattr__(activation, "recipe", (base, gain, shift, scale, total.offset))
    return activation


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Completed(Activation):
    """An activation whose missing ranges were read from its jaxpr, unless it has an obstacle."""

    states_facts: bool = False
    obstacle: str = ""


def _for_proofs(kind: Activation, vector: jax.ShapeDtypeStruct, rounding: float) -> Activation:
    if kind.recipe is not None:
        base, gain, shift, scale, offset = kind.recipe
        terms = tuple(zip(scale, gain, shift, strict=True))
        return _from_sum(WeightedSum(_for_proofs(base, vector, rounding), terms, offset, rounding))
    if kind.slope_range and kind.value_range:
        return kind
    ranges, obstacle = (kind.slope_range, kind.value_range), ""
    try:
        function = FunctionEnclosure.of(kind.function, vector)
        precisions = [np.zeros((), dtype) for dtype in function.dtypes]
        curve = Curve.of(function.with_rounding(max(rounding, rounding_of(precisions))))
        ranges = kind.slope_range or curve.slope_range, kind.value_range or curve.value_range
    except NoEnclosure as error:
        obstacle = str(error)
    facts = kind.bounds, ranges[0], ranges[1], kind.range_error
    return _Completed(kind.name, kind.function, *facts, _states_facts(kind), obstacle)


def _states_facts(kind: Activation) -> bool:
    if isinstance(kind, _Completed):
        return kind.states_facts
    return bool(kind.slope_range or kind.value_range or np.isfinite(kind.bounds).any())


def _innermost(kind: Activation) -> Activation:
    """The activation from which `from_named` derived this one, perhaps in several steps."""
    return kind if kind.recipe is None else _innermost(kind.recipe[0])


ActivationLike = str | Activation | Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Activations:
    """The activations of a layer: `kinds[choice[i]]` belongs to neuron i. Keep it static."""

    kinds: tuple[Activation, ...]
    choice: tuple[int, ...]

    @property
    def per_neuron(self) -> tuple[Activation, ...]:
        return tuple(self.kinds[index] for index in self.choice)

    @property
    def is_identity(self) -> bool:
        return self.is_built_in and self.kinds == (NAMED["identity"],)

    @property
    def is_built_in(self) -> bool:
        return all(map(_is_built_in, self.kinds))

    def __call__(self, z: Floats, axis: int = 0) -> Floats:
        """Apply each neuron's function. The neurons lie along `axis`."""
        if len(self.kinds) == 1:
            return self.kinds[0].function(z)
        choice = np.expand_dims(self.choice, tuple(range(1, z.ndim - axis % z.ndim)))
        result = jnp.zeros_like(z)
        for index, kind in enumerate(self.kinds):
            # Another neuron's value could overflow this function, and spoil the gradient.
            own = jnp.where(choice == index, z, 1)
            result = jnp.where(choice == index, kind.function(own), result)
        return result

    @property
    def value_bounds(self) -> Interval:
        """Encloses each neuron's values on the whole line."""
        return self.values(Interval.everything(len(self.choice)))

    @property
    def slope_bounds(self) -> Interval:
        """Encloses each neuron's difference quotients on the whole line."""
        return self.slopes(Interval.everything(len(self.choice)))

    def values(self, z: Interval) -> Interval:
        """Enclose each neuron's values on `z`. The neurons lie along the last axis."""
        return self._enclose(Activation.values, z)

    def slopes(self, z: Interval) -> Interval:
        """Enclose each neuron's difference quotients on `z`, likewise."""
        return self._enclose(Activation.slopes, z)

    def select(self, neurons: np.ndarray | Sequence[int]) -> "Activations":
        """The activations of the neurons with these indices."""
        used, choice = np.unique(np.asarray(self.choice, int)[neurons], return_inverse=True)
        return Activations(tuple(self.kinds[index] for index in used), tuple(choice.tolist()))

    def for_proofs(self, dtype: np.dtype, rounding: float = 0.0) -> "Activations":
        """The same, with the facts that were not stated read from each function as it is now.

        They survive a relative error of `rounding` in its numbers, and in those of `from_named`.
        """
        vector = jax.ShapeDtypeStruct((len(self.choice),), dtype)
        kinds = tuple(_for_proofs(kind, vector, rounding) for kind in self.kinds)
        return Activations(kinds, self.choice)

    def missing_facts(self, *facts: str) -> str:
        """Why a proof that needs these fields of `Activation` cannot go ahead, or "" if it can.

        Facts that a user gave are tried on the function as it is now, and a false one is a
        `ValueError`.
        """
        own = [kind for kind in map(_innermost, self.kinds) if not _is_built_in(kind)]
        # All are tried, since a certificate still reports on the loops that lack nothing.
        for kind in filter(_states_facts, own):
            _try_facts(kind)
        for kind in own:
            if missing := [fact for fact in facts if getattr(kind, fact) is None]:
                cause = f", as it uses {kind.obstacle}" if isinstance(kind, _Completed) else ""
                return (
                    f"the activation {kind} has no known bounds{cause}: wrap it in an Activation "
                    f"with {' and '.join(missing)}"
                )
        return ""

    def _enclose(self, rule: Callable[[Activation, Interval], Interval], z: Interval) -> Interval:
        if len(self.kinds) == 1:
            return rule(self.kinds[0], z)
        result, choice = Interval.everything(*z.shape), np.array(self.choice)
        for index, kind in enumerate(self.kinds):
            own = np.s_[..., choice == index]
            result[own] = rule(kind, z[own])
        return result

    def __repr__(self) -> str:
        return repr(self.kinds[0] if len(self.kinds) == 1 else list(self.per_neuron))

    def __pdoc__(self, **options: object) -> object:
        """How equinox prints it in a network."""
        return wadler_lindig.TextDoc(repr(self))


ActivationsLike = ActivationLike | Sequence[ActivationLike] | Activations


def as_activations(name: str, value: ActivationsLike, size: int) -> Activations:
    """Convert an argument to the activations of `size` neurons: one for all, or one for each."""
    if isinstance(value, Activations):
        value = value.per_neuron
    if isinstance(value, str) or not isinstance(value, Sequence):
        return Activations((_as_activation(name, value),), (0,) * size)
    if len(value) != size:
        raise ValueError(f"{name} lists {len(value)} activations, but there are {size} neurons")
    each = [_as_activation(name, item) for item in value]
    kinds = tuple(dict.fromkeys(each))
    return Activations(kinds, tuple(map(kinds.index, each)))


def _as_activation(name: str, value: ActivationLike) -> Activation:
    if isinstance(value, Activation):
        return value
    if isinstance(value, str):
        if value not in NAMED:
            raise ValueError(f"{name} is {value!r}, but one of {', '.join(NAMED)} was expected")
        return NAMED[value]
    if not callable(value):
        raise TypeError(f"{name} is {value!r}, but a name or a function was expected")
    known = (kind for kind in NAMED.values() if kind.function is value)
    return next(known, Activation(getattr(value, "__name__", "function"), value))


@standard_modes
def _try_facts(kind: Activation) -> None:
    """Raise if the function visibly breaks a fact that was stated about it."""

    def function(x: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return np.asarray(kind.function(jnp.asarray(x)), float)

    if violation := find_violation(function, kind.values, kind.slopes):
        fact = "slope_range" if violation.of_slopes else "bounds or value_range"
        where = f"[{violation.low:.4g}, {violation.high:.4g}]"
        raise ValueError(f"the activation {kind} does not keep to its stated {fact} on {where}")
