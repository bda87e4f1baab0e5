"""An oscillation as the vector that the path follower sees.

The follower needs vectors of one length, but the resolution of a curve changes along a branch. So
it is shown only the first harmonics, the logarithm of the period and the parameter. The higher
harmonics are solved for as well, from those of the neighbouring point.

The phase of a self-sustained curve is fixed by one linear condition for the whole branch:
`Im(v* X[k]) = 0`, where v was the strongest harmonic `X[k]` of its first curve. Unlike a condition
that moves with the branch, it lets a loop close. It fails only where the complex number `v* X[k]`
vanishes, which takes two parameters.
"""

import math

import numpy as np
from jaxtyping import Complex, Float

from ...oscillations.collocation import Entries, Nodes
from ...oscillations.curve import Curve, to_nodes, with_highest
from .members import WaveMember

Vector = Float[np.ndarray, " size"]
Harmonics = Complex[np.ndarray, "harmonics n"]

# The follower sees about this many numbers, and at least this many harmonics. More cost it time,
# and fewer would hide a resonance of a high harmonic from it.
_ENTRIES_SEEN, _FEWEST_SEEN = 512, 16


class Layout:
    """Packs curves of n entries. The period of a forced one is no unknown, and is held as 0.

    Attributes:
        orders: Of the harmonics that are seen.
        weights: As `AbstractKind` has them.
        is_odd: Whether each entry of a vector belongs to an odd harmonic.
    """

    def __init__(self, size: int, is_forced: bool):
        self.size, self.is_forced = size, is_forced
        self.highest = max(_ENTRIES_SEEN // (2 * size), _FEWEST_SEEN)
        self.orders = np.arange(self.highest + 1)[:, None]
        self.weights = self.for_each_entry(np.full(size, 1 / size), 1, 1)
        self.is_odd = self.pack(np.tile((1 + 1j) * (self.orders % 2), size), 0, 0) > 0

    def pack(self, harmonics: Harmonics, of_period: float, of_parameter: float) -> Vector:
        seen = with_highest(np.asarray(harmonics, complex), self.highest)
        return np.append(seen.ravel().view(float), [of_period, of_parameter])

    def harmonics(self, z: Vector) -> Harmonics:
        return z[:-2].copy().view(complex).reshape(-1, self.size)

    def for_each_entry(self, of_states: Entries, of_period: float, of_parameter: float) -> Vector:
        """With one number for all harmonics of each entry of the state."""
        harmonics = np.tile((1 + 1j) * of_states, self.orders.shape)
        return self.pack(harmonics, of_period, of_parameter)

    def vector(self, curve: Curve, value: float) -> Vector:
        return self.pack(curve.coefficients, 0 if self.is_forced else np.log(curve.period), value)

    def curve(self, z: Vector, neighbour: Curve, member: WaveMember) -> Curve:
        """With the higher harmonics of a neighbour."""
        higher = neighbour.coefficients[self.highest + 1 :]
        frequency = member.frequency if self.is_forced else 2 * math.pi * np.exp(-z[-2])
        return Curve(np.concatenate([self.harmonics(z), higher]), frequency)

    def shifted(self, z: Vector, turns: float) -> Vector:
        return self.pack(self.harmonics(z) * np.exp(2j * math.pi * turns * self.orders), *z[-2:])

    def strongest(self, z: Vector) -> int:
        """The order of the strongest harmonic."""
        return 1 + int(np.linalg.norm(self.harmonics(z)[1:], axis=1).argmax())

    def phase_normal(self, z: Vector) -> Vector | None:
        """That of the plane on which the strongest harmonic keeps its phase, if that is free."""
        if self.is_forced:
            return None
        return self.pack(1j * self.harmonics(z) * (self.orders == self.strongest(z)), 0, 0)

    def as_row(self, normal: Vector, highest: int) -> Nodes:
        """What acts on the nodes of a curve as `normal` acts on its harmonics."""
        harmonics = with_highest(self.harmonics(normal), highest)
        harmonics[1:] *= 2
        return to_nodes(harmonics) / (2 * highest + 1)
