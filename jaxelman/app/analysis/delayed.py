"""The equilibria of a delayed network, its certificate, and where many histories end."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float, Int

from ...dynamics.equilibria.equilibria import Equilibria, equilibria
from ...dynamics.roots.roots import Roots, characteristic_roots
from ...dynamics.simulate.simulate import Run, simulate
from ...models.delayed import AbstractDelayedNetwork
from ...proofs.certify import certify
from ...proofs.delayed.certificate import DelayedCertificate
from ..destinations import FAILED, UNSETTLED, default_duration, destinations, reach
from .oscillations import OscillationAnalysis
from .output import MAX_NEURONS, MAX_ROWS, complex_text, decimals, omitted, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HISTORIES = 60  # as in the MAM paper
MAX_HISTORY_ENTRIES = 2**16  # their runs take 300 MB
_SAMPLES = 601  # 20 for each time scale of a default run
# Roots are listed while the equilibria hold this many numbers in all. More would take minutes.
_MAX_ROOT_WORK = 256
_COURSES_SHOWN = 6


@dataclasses.dataclass(frozen=True, eq=False)
class DelayedAnalysis:
    """`ends` holds, for each history, the index of its equilibrium or a negative code."""

    network: AbstractDelayedNetwork
    found: Equilibria
    roots: list[Roots]
    certificate: DelayedCertificate | None
    histories: Float[np.ndarray, "runs n"]
    run: Run
    ends: Int[np.ndarray, " runs"]
    oscillations: OscillationAnalysis

    @classmethod
    def of(
        cls,
        network: AbstractDelayedNetwork,
        histories: np.ndarray | int,
        duration: float | None,
        seed: int,
        prove: bool,
    ) -> Self:
        count = histories if isinstance(histories, int) else len(histories)
        if count > (most := MAX_HISTORY_ENTRIES // network.size):
            raise ValueError(
                f"there are {count:,} histories, over the limit of {most:,}; use fewer"
            )
        found = equilibria(network)
        few = found.points.size <= _MAX_ROOT_WORK
        roots = [characteristic_roots(network, point) for point in found.points] if few else []
        if isinstance(histories, int):
            draws = np.random.default_rng(seed).uniform(-1, 1, (count, network.size))
            histories = reach(found) * draws
        ts = np.linspace(0, duration or default_duration(network), _SAMPLES)
        run = simulate(network, histories, ts)
        certificate = certify(network) if prove else None
        ends = destinations(run, found, float(network.longest_delay))
        oscillations = OscillationAnalysis.of(network, histories, np.flatnonzero(ends == UNSETTLED))
        return cls(network, found, roots, certificate, histories, run, ends, oscillations)

    @property
    def failure(self) -> str:
        return "" if self.run.success.any() else f"every run failed ({self.run.result})"

    def record(self) -> dict[str, object]:
        return {
            "model": type(self.network).__name__,
            "equilibria": self.found,
            "roots": self.roots or None,
            "runs": {
                "duration": self.run.ts[-1],
                "histories": self.histories,
                "ends": np.asarray(self.run.ys)[:, -1],
                "success": self.run.success,
                "equilibrium": [None if end < 0 else end for end in self.ends],
            },
            **self.oscillations.record(),
            "certificate": self.certificate,
        }

    def text(self) -> str:
        parts = [
            self.network.summary(),
            self._equilibria_text(),
            self._runs_text(),
            *self.oscillations.paragraphs(),
            self.certificate,
        ]
        return "\n\n".join(str(part) for part in parts if part is not None)

    def draw(self, figure: "Figure") -> None:
        from .. import plot

        size = self.network.size
        shown = min(size, _COURSES_SHOWN)
        figure.set_size_inches(12, max(5, 1.3 * shown))
        grid = figure.add_gridspec(shown, 2 if size > 1 else 1)
        for neuron in range(shown):
            ax = figure.add_subplot(grid[neuron, 0])
            plot.time_courses(self.run, ax, neurons=[neuron], equilibria=self.found)
            if neuron < shown - 1:
                ax.set(xlabel="", xticklabels=[])
        if size > 1:
            start = float(self.run.ts[-1]) / 12  # the paper draws times 5 to 60
            ax = figure.add_subplot(grid[:, 1])
            plot.phase(self.run, ax, equilibria=self.found, start=start)

    def _equilibria_text(self) -> str:
        found = self.found
        title = str(found).partition("\n")[0]
        if not len(found):
            return title
        reached = np.bincount(self.ends[self.ends >= 0], minlength=len(found))
        shown = np.sort(np.lexsort((~found.stable, -reached))[:MAX_ROWS])
        cells = decimals(found.points[shown, :MAX_NEURONS], 6)
        header = ["", *(f"x{neuron}" for neuron in range(cells.shape[1])), "stability"]
        rows = [
            [str(index), *point, found.verdict(index)]
            + ([_rightmost(self.roots[index])] if self.roots else [])
            + [str(reached[index])]
            for index, point in zip(shown, cells, strict=True)
        ]
        return (
            f"{title}\n"
            + table(header + ["rightmost root"] * bool(self.roots) + ["histories"], rows)
            + omitted(len(found) - len(rows), "equilibria")
            + omitted(self.network.size - MAX_NEURONS, "neurons")
        )

    def _runs_text(self) -> str:
        ends = self.ends
        unsettled = "have not settled on an equilibrium"
        counts = {
            f"end at an equilibrium, at {len(set(ends[ends >= 0]))} in all": (ends >= 0).sum(),
            unsettled: (ends == UNSETTLED).sum(),
            f"failed ({self.run.result[ends == FAILED]})": (ends == FAILED).sum(),
        }
        lines = [f"  {count} {text}" for text, count in counts.items() if count]
        return "\n".join(
            [f"{len(ends)} constant histories, run to t = {self.run.ts[-1]:g}", *lines]
        )


def _rightmost(roots: Roots) -> str:
    return complex_text(roots.roots[0], "±") if roots.checked and len(roots.roots) else "unknown"
