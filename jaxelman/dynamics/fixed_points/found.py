"""The result of `fixed_points`."""

import dataclasses

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Complex, Float, Int, PyTree

_ROWS_SHOWN = 32
_ATTRACTORS = {1: "line attractor", 2: "plane attractor"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FixedPoints:
    """The P fixed points that a search found, in order of their count of unstable directions.

    An index, a slice or a mask picks some of them. The result is a shorter list, so even that of
    one point keeps its first axis.

    Attributes:
        points: Like the network's state, with a first axis of P.
        unstable: How many multipliers of each lie outside the unit circle. Those that are 1,
            along a continuum or at a slow point, do not count.
        multipliers: The eigenvalues of the step's Jacobian, largest first.
        eigenvectors: `eigenvectors[p, :, k]` has length 1 and belongs to `multipliers[p, k]`. It
            is a flat state: the state's arrays, end to end.
        outputs: What the network answers at each point.
        speed: The Euclidean length of `F(s) - s`. At a fixed point it is rounding error.
        dimensions: 0 for an isolated point, and 1 or more for one that stands for a whole curve or
            surface of them, such as a line attractor.
        samples: For each point, all the distinct states that were found on its continuum.
        slow: The slow points, slowest first, with these same fields. They are local minima of the
            speed at which it is not zero.

    Example:
        ```python
        found = je.fixed_points(je.Elman.from_weights([[2.0]], [[1.0]]), [0.0])
        assert len(found) == 3 and np.isclose(found.multipliers[2, 0], 2) and not found.slow
        assert len(found[found.unstable == 0]) == 2
        ```
    """

    points: PyTree
    unstable: Int[np.ndarray, " P"]
    multipliers: Complex[np.ndarray, "P n"]
    eigenvectors: Complex[np.ndarray, "P n n"]
    outputs: PyTree
    speed: Float[np.ndarray, " P"]
    dimensions: Int[np.ndarray, " P"]
    samples: tuple[PyTree, ...]
    slow: "FixedPoints | None" = None

    @property
    def continuum(self) -> Bool[np.ndarray, " P"]:
        """Whether each point stands for a continuum."""
        return self.dimensions > 0

    def __len__(self) -> int:
        return len(self.speed)

    def __getitem__(self, index: ArrayLike | slice | list) -> "FixedPoints":
        rows = np.atleast_1d(np.arange(len(self))[index])  # pyright: ignore
        arrays = {
            name: jax.tree.map(lambda array: array[rows], value)
            for name, value in vars(self).items()
            if name not in ("samples", "slow")
        }
        return dataclasses.replace(self, **arrays, samples=tuple(self.samples[k] for k in rows))

    def __repr__(self) -> str:
        if self.slow is None:
            lines = [_counted(len(self), "slow point")]
        else:
            fixed, slow = _counted(len(self), "fixed point"), _counted(len(self.slow), "slow point")
            stable = np.sum(self.unstable == 0)
            lines = [f"{fixed}, {stable} of them stable, and {slow}; there may be more"]
        lines += [f"{index:4}  {self._row(index)}" for index in range(min(len(self), _ROWS_SHOWN))]
        return "\n".join(lines + ["     ..."] * (len(self) > _ROWS_SHOWN))

    def _row(self, index: int) -> str:
        unstable, dimension = int(self.unstable[index]), int(self.dimensions[index])
        parts = [_counted(unstable, "unstable direction") if unstable else "stable"]
        if self.slow is None:
            parts = [f"speed {self.speed[index]:.3g}", _counted(unstable, "unstable direction")]
        if dimension:
            attracts = not unstable and self.slow is not None and dimension in _ATTRACTORS
            name = _ATTRACTORS[dimension] if attracts else f"a continuum of dimension {dimension}"
            parts.insert(0, name)
        return ", ".join([*parts, f"largest multiplier {abs(self.multipliers[index, 0]):.6g}"])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
