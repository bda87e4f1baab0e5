"""The result of `find_orbits`."""

import dataclasses
from collections.abc import Sequence
from typing import overload

import numpy as np
from jaxtyping import Bool, Float, Int

from ..orbits.orbit import Orbit

_ROWS_SHOWN = 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Orbits(Sequence[Orbit]):
    """The orbits that a search found: stable ones first, then by period.

    Attributes:
        orbits: Each over its least period that is a multiple of the input's.
        stable: Whether each is stable.
        periods: Each one's period, in steps.
        exponents: Each one's leading Floquet exponent, per step.
        shares: The share of the starts whose run ends on each.
        degenerate: Whether each has a multiplier of 1, as at a fold. Such an orbit is listed once,
            and not as stable, since its multipliers cannot tell.
        continuum: Whether each stands for a whole curve or surface of orbits, such as a line
            attractor.
        elsewhere: The shares of the other starts, by the regime of their runs.
        complete: True if it is proved that no other orbit of these periods stays in `region`.
        reason: Why the list is not proved complete.
        low: With `high`, for each orbit a box of flat states that is proved to hold a true orbit.
            They are infinite for an orbit that is not `proved`, and empty without `prove=True`.
        high: See `low`.
        region: The corners of the box that `complete` speaks of, if there is one. Unless it was
            given, it is proved to hold every orbit.

    Example:
        ```python
        orbits = je.find_orbits(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.1]])
        assert len(orbits) == 3 and orbits[0].period == 1 and orbits.shares.sum() == 1
        ```
    """

    orbits: tuple[Orbit, ...]
    stable: Bool[np.ndarray, " K"]
    periods: Int[np.ndarray, " K"]
    exponents: Float[np.ndarray, " K"]
    shares: Float[np.ndarray, " K"]
    degenerate: Bool[np.ndarray, " K"]
    continuum: Bool[np.ndarray, " K"]
    elsewhere: dict[str, float]
    complete: bool = False
    reason: str = "no proof was asked for"
    low: tuple[Float[np.ndarray, "_ n"], ...] = ()
    high: tuple[Float[np.ndarray, "_ n"], ...] = ()
    region: tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]] | None = None

    @property
    def proved(self) -> Bool[np.ndarray, " K"]:
        """Which orbits have an enclosure. The others close in floating point."""
        finite = [np.isfinite(low).all() for low in self.low]
        return np.array(finite or [False] * len(self), bool)

    def __len__(self) -> int:
        return len(self.orbits)

    @overload
    def __getitem__(self, index: int) -> Orbit: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Orbit]: ...
    def __getitem__(self, index: int | slice | np.integer) -> Orbit | Sequence[Orbit]:
        return self.orbits[index]

    def __repr__(self) -> str:
        found = "1 orbit found" if len(self) == 1 else f"{len(self)} orbits found"
        scope = "proved to be all in the region" if self.complete else "there may be more"
        lines = [f"{found}, {self.stable.sum()} of them stable; {scope}"]
        lines += [
            f"{index:4}  period {self.periods[index]}, exponent {self.exponents[index]:.4g}, "
            + self._kind(index)
            + ", not proved" * bool(self.low and not self.proved[index])
            for index in range(min(len(self), _ROWS_SHOWN))
        ]
        lines += ["     ..."] * (len(self) > _ROWS_SHOWN)
        if self.reason not in ("", Orbits.reason):
            lines.append(f"The list is not proved complete: {self.reason}.")
        if self.elsewhere:
            regimes = ", ".join(f"{share:.1%} {name}" for name, share in self.elsewhere.items())
            opening = "The other runs" if self.shares.any() else "The runs"
            if not (self.shares.any() or self.degenerate.any()):
                opening = "No run settles on an orbit of this list. The runs"
            lines.append(f"{opening} are {regimes}.")
            if "quasiperiodic" in self.elsewhere:
                lines.append("Under a constant input, je.oscillation finds such a run's period.")
        return "\n".join(lines)

    def _kind(self, index: int) -> str:
        if self.degenerate[index]:
            return "one of a continuum of orbits" if self.continuum[index] else "degenerate"
        return f"stable, {self.shares[index]:.1%} of starts" if self.stable[index] else "unstable"
