"""Activation functions, with the facts about them that proofs need."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig
from jaxtyping import Array, ArrayLike

from ..core.contexts import standard_modes
from ..intervals.arithmetic import LIBRARY_ERROR, TINY, Floats, Interval, down, quietly, up
from ..intervals.sampling import find_violation

# Maps the ends (low, high) of intervals to the ends of a range on each.
Range = Callable[[Floats, Floats], tuple[ArrayLike, ArrayLike]]
Numbers = Sequence[int | float] | ArrayLike


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Activation:
    """A function of one number, applied to each entry of an array.

    Proofs know it only through the facts given here. `from_named` derives them for a function such
    as tanh(2x). The two ranges take NumPy arrays `(low, high)`, whose entries may be infinite.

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
        """Build `offset + scale * f(gain * x + shift)`, with every fact that f has for proofs.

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
        return _WeightedSum(_as_activation("name", name), terms, float(offset)).as_activation()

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


def _increasing(function: Callable[[Floats], Floats], underflow: float = 0.0) -> Range:
    return lambda low, high: (function(low) - underflow, function(high) + underflow)


def _bell(slope: Callable[[Floats], Floats]) -> Range:
    """The slope range of a function whose slope is even and falls away from zero."""
    return lambda low, high: (
        np.maximum(slope(np.maximum(-low, high)) - TINY, 0),
        slope(np.maximum(np.maximum(low, -high), 0)) + TINY,
    )


def _ramp(name: str, function: Callable[[Array], Array], start: float, end: float) -> Activation:
    """A function that clips to [start, end]. At a kink it has both slopes."""

    def slope_range(low: Floats, high: Floats) -> tuple[Floats, Floats]:
        inside = ((low > start) | (start == -math.inf)) & ((high < end) | (end == math.inf))
        return 1.0 * inside, 1.0 * ((high >= start) & (low <= end))

    value_range = _increasing(lambda z: np.clip(z, start, end))
    return Activation(name, function, (start, end), slope_range, value_range, range_error=0.0)


def _logistic_slope(distance: Floats) -> Floats:
    decayed = np.exp(-distance)
    return decayed / np.square(1 + decayed)


NAMED = {
    activation.name: activation
    for activation in (
        Activation(
            "tanh",
            jnp.tanh,
            (-1, 1),
            _bell(lambda z: 4 * _logistic_slope(2 * z)),
            _increasing(np.tanh, TINY),
            LIBRARY_ERROR,
        ),
        Activation(
            "sigmoid",
            jax.nn.sigmoid,
            (0, 1),
            _bell(_logistic_slope),
            _increasing(lambda z: 1 / (1 + np.exp(-z)), TINY),
            LIBRARY_ERROR,
        ),
        _ramp("relu", jax.nn.relu, 0.0, math.inf),
        _ramp("identity", jax.nn.identity, -math.inf, math.inf),
        _ramp("saturating", jax.nn.hard_tanh, -1.0, 1.0),
    )
}


def _is_built_in(kind: Activation) -> bool:
    return type(kind) is Activation and NAMED.get(kind.name) == kind


@dataclasses.dataclass(frozen=True)
class _WeightedSum:
    """`offset + Σ scale * base(gain * x + shift)`, with a `(scale, gain, shift)` in each term.

    Its ranges hold for all numbers within a relative `rounding` of these.
    """

    base: Activation
    terms: tuple[tuple[float, float, float], ...]
    offset: float
    rounding: float = 0.0

    @quietly()
    def as_activation(self) -> Activation:
        base = self.base
        # From the base's fixed bounds: its ranges may close over values that change later.
        extent = self._add_up([Interval(*np.array(base.bounds))] * len(self.terms))
        activation = Activation(
            self._name(),
            self._function,
            (np.fmax(extent.low, -np.inf), np.fmin(extent.high, np.inf)),
            None if base.slope_range is None else self._slope_range,
            None if base.value_range is None else self._value_range,
            range_error=0.0,
        )
        scale, gain, shift = zip(*self.terms, strict=True)
        object.__setattr__(activation, "recipe", (base, gain, shift, scale, self.offset))
        return activation

    def _function(self, x: Floats) -> Floats:
        total = self.offset
        for scale, gain, shift in self.terms:
            total = total + scale * self.base.function(gain * x + shift)
        return total

    def _value_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        total = self._add_up([self.base.values(z) for z in self._arguments(low, high)])
        return total.low, total.high

    def _slope_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        total, rises, falls = Interval.of(0), True, True
        for (scale, gain, _), z in zip(self.terms, self._arguments(low, high), strict=True):
            slopes = self.base.slopes(z)
            total = total + slopes * self._typed(gain) * self._typed(scale)
            sign = np.sign(scale) * np.sign(gain)
            rises = rises & (slopes.low >= 0 if sign >= 0 else slopes.high <= 0)
            falls = falls & (slopes.high <= 0 if sign >= 0 else slopes.low >= 0)
        # Outward rounding carries an end at 0 across it, which would hide that the sum is monotone.
        return (
            np.where(rises, np.fmax(total.low, 0), total.low),
            np.where(falls, np.fmin(total.high, 0), total.high),
        )

    def _typed(self, number: float) -> Interval:
        return Interval.relative(number, self.rounding)

    def _arguments(self, low: Floats, high: Floats) -> list[Interval]:
        z = Interval(low, high)
        return [z * self._typed(gain) + self._typed(shift) for _, gain, shift in self.terms]

    def _add_up(self, values: list[Interval]) -> Interval:
        total = self._typed(self.offset)
        for (scale, _, _), value in zip(self.terms, values, strict=True):
            total = total + value * self._typed(scale)
        return total

    def _name(self) -> str:
        def times(factor: float, text: str) -> str:
            return text if factor == 1 else f"{factor:g} {text}"

        def plus(number: float) -> str:
            return f" + {number:g}" if number else ""

        base = f"[{self.base}]" if self.base.recipe else str(self.base)
        terms = (
            times(scale, f"{base}({times(gain, 'x')}{plus(shift)})")
            for scale, gain, shift in self.terms
        )
        return (" + ".join(terms) + plus(self.offset)).replace("+ -", "- ")


def _with_rounding(kind: Activation, rounding: float) -> Activation:
    if kind.recipe is None:
        return kind
    base, gain, shift, scale, offset = kind.recipe
    terms = tuple(zip(scale, gain, shift, strict=True))
    return _WeightedSum(_with_rounding(base, rounding), terms, offset, rounding).as_activation()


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

    def with_rounding(self, rounding: float) -> "Activations":
        """The same, with facts that survive this relative error in the numbers of `from_named`."""
        kinds = tuple(_with_rounding(kind, rounding) for kind in self.kinds)
        return Activations(kinds, self.choice)

    def missing_facts(self, *facts: str) -> str:
        """Why a proof that needs these fields of `Activation` cannot go ahead, or "" if it can.

        Facts that a user gave are tried on the function as it is now, and a false one is a
        `ValueError`.
        """
        own = [kind for kind in map(_innermost, self.kinds) if not _is_built_in(kind)]
        # All are tried, since a certificate still reports on the loops that lack nothing.
        for kind in own:
            if kind.slope_range or kind.value_range:
                _try_facts(kind)
        for kind in own:
            if missing := [fact for fact in facts if getattr(kind, fact) is None]:
                return (
                    f"the activation {kind} has no known bounds: wrap it in an Activation with "
                    f"{' and '.join(missing)}, or build it with Activation.from_named"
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
        raise ValueError(f"the activation {kind} does not keep to its {fact} on {where}")
