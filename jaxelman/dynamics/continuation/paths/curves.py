"""What all curves of bifurcations in two parameters share, whatever their solutions."""

import numpy as np
from jaxtyping import Float, PyTree

from .kinds import AbstractKind, Crossings, Event
from .points import Points, Vectors


class AbstractCurves(AbstractKind):
    """Its `name` is the bifurcation. The only events are the cusps on a curve of folds."""

    def solve_along(self, near: Points, guess: Vectors, along: int) -> Points:
        """The curve's point at a bifurcation that was found `along` one parameter, or no point."""
        # The bifurcation was isolated in its own parameter, so the other one can be held.
        normal = np.zeros(guess.shape)
        normal[:, -1 - along] = 1
        points, solved = self.correct(near, guess, normal, np.zeros(1), True)
        return points.take(solved)

    def levels(self, chain: Points) -> Float[np.ndarray, "count _"]:
        """The signed speed of the parameters. It passes zero at a cusp, where both turn back."""
        if self.name != "fold":
            return np.zeros((chain.rows, 0))
        velocity = chain.tangent[:, -2:] * chain.scale[:, -2:]
        turns_back = (velocity[1:] * velocity[:-1]).sum(1) < 0
        signs = np.cumprod(np.append(1, np.where(turns_back, -1, 1)))
        return (signs * np.hypot(*velocity.T))[:, None]

    def events(self, crossings: Crossings) -> list[Event]:
        cusps: PyTree = self.solutions(crossings.at)
        angle = None if self.input_period is None else 0.0  # an equilibrium has no multipliers
        return [Event(row, "cusp", cusps[row], angle, 0.0) for row in range(crossings.at.rows)]
