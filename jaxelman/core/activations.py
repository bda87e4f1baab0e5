"""Activation functions, with the facts about them that proofs need."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig
from jaxtyping import Array, Float

SlopeRange = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """A function of one number, applied to each entry of an array.

    Attributes:
        name: What reports call it.
        function: The function, in JAX.
        bounds: The least and greatest value that it can approach, if known.
        slope_range: Maps the ends of intervals to the least and greatest slope on them, if known.
    """

    name: str
    function: Callable[[Array], Array] = dataclasses.field(hash=False)
    bounds: tuple[float, float] = (-math.inf, math.inf)
    slope_range: SlopeRange | None = None

    def __repr__(self) -> str:
        return self.name


def _bell(slope: Callable[[np.ndarray], np.ndarray]) -> SlopeRange:
    """The slope range of a function whose slope is even and falls away from zero."""
    return lambda low, high: (slope(np.maximum(-low, high)), slope(abs(np.clip(0, low, high))))


def _ramp(start: float, end: float) -> SlopeRange:
    """The slope range of a function with slope 1 between `start` and `end`, and 0 outside."""
    return lambda low, high: (
        1.0 * ((low >= start) & (high <= end)),
        1.0 * ((high >= start) & (low <= end)),
    )


def _logistic_slope(distance: np.ndarray) -> np.ndarray:
    return np.exp(-distance) / (1 + np.exp(-distance)) ** 2


NAMED = {
    activation.name: activation
    for activation in (
        Activation("tanh", jnp.tanh, (-1, 1), _bell(lambda z: 4 * _logistic_slope(2 * z))),
        Activation("sigmoid", jax.nn.sigmoid, (0, 1), _bell(_logistic_slope)),
        Activation("relu", jax.nn.relu, (0, math.inf), _ramp(0, math.inf)),
        Activation("identity", jax.nn.identity, slope_range=_ramp(-math.inf, math.inf)),
        Activation("saturating", jax.nn.hard_tanh, (-1, 1), _ramp(-1, 1)),
    )
}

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
