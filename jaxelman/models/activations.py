"""Activation functions, with the facts about them that proofs need."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig
from jaxtyping import Array, Float

from ..intervals.arithmetic import LIBRARY_ERROR, TINY, Interval, down, quietly, up

Range = Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """A function of one number, applied to each entry of an array.

    Proofs know it only through the facts given here. `from_named` derives them for a function such
    as tanh(2x). The two ranges take NumPy arrays `(low, high)`, whose entries may be infinite.

    Attributes:
        name: What reports call it.
        function: The function, in JAX.
        bounds: The least and greatest value that it can approach, if known.
        slope_range: Maps the ends of intervals to bounds on every difference quotient on them.
        value_range: Maps the ends of intervals to bounds on the function's values on them.
        range_error: The relative error of the two ranges. Proofs widen them by this much.
        recipe: The arguments of the call of `from_named` that made it, if one did.
    """

    name: str
    function: Callable[[Array], Array] = dataclasses.field(hash=False)
    bounds: tuple[float, float] = (-math.inf, math.inf)
    slope_range: Range | None = None
    value_range: Range | None = None
    range_error: float = 4 * LIBRARY_ERROR
    recipe: tuple | None = dataclasses.field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        if np.shape(self.bounds) != (2,) or not self.bounds[0] <= self.bounds[1]:
            raise ValueError(f"bounds is {self.bounds!r}, but (least, greatest) was expected")
        if not 0 <= self.range_error < 1:
            raise ValueError(f"range_error is {self.range_error}, but it must be in [0, 1)")
        object.__setattr__(self, "bounds", tuple(map(float, self.bounds)))

    @staticmethod
    def from_named(
        name: str, gain: Any = 1.0, shift: Any = 0.0, scale: Any = 1.0, offset: float = 0.0
    ) -> "Activation":
        """`offset + scale * f(gain * x + shift)` for a built-in f, with every fact for proofs.

        Lists for `gain`, `shift` and `scale` give a sum with one term for each entry.
        """
        numbers = np.array(np.broadcast_arrays(*map(np.atleast_1d, (scale, gain, shift))), float)
        if numbers.ndim > 2 or not (numbers.size and np.isfinite(numbers + offset).all()):
            raise ValueError("gain, shift, scale and offset must be finite numbers, or flat lists")
        terms = tuple(map(tuple, numbers.T.tolist()))
        return _weighted_sum(_as_activation("name", name), terms, float(offset))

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
        low, high, _ = np.broadcast_arrays(
            *rule(np.fmax(z.low, -np.inf), np.fmin(z.high, np.inf)), z.low
        )
        if self.range_error:
            low, high = down(low, 2 * self.range_error), up(high, 2 * self.range_error)
        return Interval(np.fmax(low, -np.inf, dtype=float), np.fmin(high, np.inf, dtype=float))

    def __repr__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The built-in ranges are closures, which pickle cannot store.
        if self.recipe is not None:
            return Activation.from_named, self.recipe
        if NAMED.get(self.name) == self:
            return _as_activation, ("name", self.name)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> "Activation":
        return self  # a copy of its function would be another function to jit


def _increasing(function: Callable[[np.ndarray], np.ndarray], underflow: float = 0.0) -> Range:
    return lambda low, high: (function(low) - underflow, function(high) + underflow)


def _bell(slope: Callable[[np.ndarray], np.ndarray]) -> Range:
    """The slope range of a function whose slope is even and falls away from zero."""
    return lambda low, high: (
        np.maximum(slope(np.maximum(-low, high)) - TINY, 0),
        slope(np.maximum(np.maximum(low, -high), 0)) + TINY,
    )


def _ramp(name: str, function: Callable, start: float, end: float) -> Activation:
    """A function that clips to [start, end]. At a kink it has both slopes."""

    def slope_range(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inside = ((low > start) | (start == -math.inf)) & ((high < end) | (end == math.inf))
        return 1.0 * inside, 1.0 * ((high >= start) & (low <= end))

    value_range = _increasing(lambda z: np.clip(z, start, end))
    return Activation(name, function, (start, end), slope_range, value_range, range_error=0)


def _logistic_slope(distance: np.ndarray) -> np.ndarray:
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
        _ramp("relu", jax.nn.relu, 0, math.inf),
        _ramp("identity", jax.nn.identity, -math.inf, math.inf),
        _ramp("saturating", jax.nn.hard_tanh, -1, 1),
    )
}


@functools.cache  # equal arguments give the same object, so jit does not compile again
def _weighted_sum(
    base: Activation, terms: tuple[tuple[float, float, float], ...], offset: float
) -> Activation:
    def function(x: Array) -> Array:
        return offset + sum(c * base.function(g * x + s) for c, g, s in terms)  # pyright: ignore

    def value_range(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = Interval(low, high)
        total = sum((base.values(z * g + s) * c for c, g, s in terms), Interval.of(offset))
        return total.low, total.high

    def slope_range(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = Interval(low, high)
        total = sum((base.slopes(z * g + s) * g * c for c, g, s in terms), Interval.of(0))
        rises = all(np.sign(c) * np.sign(g) >= 0 for c, g, _ in terms)  # as every built-in does
        return np.maximum(total.low, 0 if rises else -np.inf), total.high

    def times(factor: float, text: str) -> str:
        return text if factor == 1 else f"{factor:g} {text}"

    def plus(number: float) -> str:
        return f" + {number:g}" if number else ""

    name = " + ".join(times(c, f"{base}({times(g, 'x')}{plus(s)})") for c, g, s in terms)
    name = (name + plus(offset)).replace("+ -", "- ")
    activation = Activation(name, function, (-math.inf, math.inf), slope_range, value_range, 0)
    extent = activation.values(Interval.everything())
    activation = dataclasses.replace(activation, bounds=(float(extent.low), float(extent.high)))
    scale, gain, shift = zip(*terms, strict=True)
    object.__setattr__(activation, "recipe", (base, gain, shift, scale, offset))
    return activation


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
        return self.kinds == (NAMED["identity"],)

    @property
    def is_built_in(self) -> bool:
        return all(NAMED.get(kind.name) == kind for kind in self.kinds)

    def __call__(self, z: Float[Array, "*shape"], axis: int = 0) -> Float[Array, "*shape"]:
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

    def select(self, neurons: Any) -> "Activations":
        """The activations of the neurons with these indices."""
        used, choice = np.unique(np.asarray(self.choice, int)[neurons], return_inverse=True)
        return Activations(tuple(self.kinds[index] for index in used), tuple(choice.tolist()))

    def missing_facts(self, *facts: str) -> str:
        """Why a proof that needs these fields of `Activation` cannot go ahead, or "" if it can.

        Facts that a user gave are tried on a sample first, and a false one is a `ValueError`.
        """
        for kind in self.kinds:
            if missing := [fact for fact in facts if getattr(kind, fact) is None]:
                return (
                    f"the activation {kind} has no known bounds: wrap it in an Activation with "
                    f"{' and '.join(missing)}, or build it with Activation.from_named"
                )
            if NAMED.get(kind.name) != kind:
                _try_facts(kind)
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


@quietly()
def _try_facts(kind: Activation) -> None:
    """Raise if the function visibly breaks a fact that was stated about it."""
    x = np.sinh(np.linspace(-6, 6, 1201))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        y = np.asarray(kind.function(jnp.asarray(x)), float)
    slack = 1e-9 * (1 + abs(y))
    for gap in (1, 30, 700):
        z, rise = Interval(x[:-gap], x[gap:]), y[gap:] - y[:-gap]
        values, both = kind.values(z), slack[:-gap] + slack[gap:]
        broken = {
            "bounds or value_range": values.apart_from(Interval.around(y, slack)[gap:])
            | values.apart_from(Interval.around(y, slack)[:-gap]),
            "slope_range": (kind.slopes(z) * (z.high - z.low)).apart_from(
                Interval.around(rise, both)
            ),
        }
        for fact, wrong in broken.items():
            if wrong.any():
                where = f"[{z.low[wrong][0]:.4g}, {z.high[wrong][0]:.4g}]"
                raise ValueError(f"the activation {kind} does not keep to its {fact} on {where}")
