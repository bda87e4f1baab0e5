"""The branch of a delayed network's run: of equilibria, or of the cycle that the run reaches."""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from ....core.checks import float_dtype
from ...oscillations.oscillation import MOST_DELAYED
from ..delayed.entry import EquilibriumFamily
from ..delayed.family import split_built
from ..families import BranchStarts, Fixed, Hint, Varied
from .entry import WaveFamily
from .starts import hint_of


class ReachedFamily(EquilibriumFamily):
    """A cycle can surround a stable equilibrium, so only a run tells which of them is reached."""

    def starts(self, p: Varied, fixed: Fixed, hint: Hint | None) -> Iterator[list[BranchStarts]]:
        groups = super().starts(p, fixed, hint)
        if hint is not None and hint.name == "guess":
            yield from groups
            return
        waves = functools.cache(lambda: WaveFamily(self.build, self.ranges, fixed))

        def reached(chunk: BranchStarts) -> BranchStarts:
            member, rest = chunk.members.item(), chunk.solve()
            own, value = hint_of(member, hint), float(p[member, 0])
            history = self._history(member, value, fixed) if own is None else own.value
            size = (rest.z.shape[1] - 1) // 2
            if size <= MOST_DELAYED and not _rests_at(history, rest.z[:, :size]):
                start = history if callable(history) else np.asarray(history, float_dtype())
                cycle = waves().start(member, value, fixed, waves().as_hint("start", start))
                if cycle.solve().rows:
                    return cycle
            return chunk._replace(solve=lambda: rest)

        for chunks in groups:
            yield from ([reached(chunk)] for chunk in chunks)

    def _history(self, member: int, value: float, fixed: Fixed) -> object:
        """The one that `build` returns, or else rest."""
        values = {name: array[member] for name, array in fixed.items()}
        built = self.build(**values, **dict.fromkeys(self.ranges, float_dtype().type(value)))
        _, history = split_built(built)  # pyright: ignore[reportGeneralTypeIssues]
        return 0.0 if history is None else history


def _rests_at(history: object, found: Float[np.ndarray, "count n"]) -> bool:
    """Whether a history is the equilibrium that was found, if any, up to rounding."""
    if callable(history) or not len(found):
        return False
    return np.allclose(history, found[0], rtol=16 * np.finfo(float_dtype()).eps, atol=0)  # pyright: ignore[reportArgumentType]
