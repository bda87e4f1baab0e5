"""What the runs of a delayed network do if they do not come to rest."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from ...core.results import Reason
from ...dynamics.oscillations.oscillation import oscillation
from ...dynamics.oscillations.wave import Oscillation
from ...models.delayed import AbstractDelayedNetwork
from .output import MAX_NEURONS, complex_text, decimals, omitted, table

# So many histories are followed further, and fewer if they would hold more than so many numbers.
_MOST_HISTORIES, _MOST_ENTRIES = 6, 64
# With this many samples for each harmonic, the extremes are right to the digits that are printed.
_SAMPLES_PER_HARMONIC, _LEAST_SAMPLES = 16, 2**14
# Two oscillations are one if their periods and extremes agree to this share.
_SAME = 1e-3
_OUTCOMES = {
    Reason.at_rest: "comes to rest later; --duration would show where",
    Reason.chaotic: "is chaotic",
    Reason.no_closed_curve: "is not periodic: it has several frequencies, or is still on its way",
    Reason.not_resolved: "oscillates too sharply or too slowly to be resolved",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Reached:
    """An oscillation, each neuron's least and greatest value, and the histories that lead to it."""

    wave: Oscillation
    extremes: Float[np.ndarray, "2 n"]
    histories: list[int]

    @classmethod
    def of(cls, wave: Oscillation, history: int) -> Self:
        harmonics = np.asarray(wave.harmonics)
        count = max(_SAMPLES_PER_HARMONIC * len(harmonics), _LEAST_SAMPLES)
        outputs = np.real(np.fft.ifft(harmonics, count, axis=0, norm="forward"))
        return cls(wave, np.stack([outputs.min(0), outputs.max(0)]), [history])

    def is_like(self, other: Self) -> bool:
        swing = np.ptp(self.extremes, axis=0).max()
        has_same_range = np.allclose(self.extremes, other.extremes, 0, _SAME * swing)
        return has_same_range and np.allclose(self.wave.period, other.wave.period, _SAME, 0)

    def record(self) -> dict[str, object]:
        names = "period", "stable", "exponent", "multipliers", "harmonics"
        least, greatest = self.extremes
        others = {"min": least, "max": greatest, "histories": self.histories}
        return {name: getattr(self.wave, name) for name in names} | others

    def text(self) -> str:
        wave, cells = self.wave, decimals(self.extremes[:, :MAX_NEURONS], 6)
        leading = complex(np.asarray(wave.multipliers)[0])
        header = ["", *(f"x{neuron}" for neuron in range(cells.shape[1]))]
        return (
            f"Oscillation of period {wave.period:.7g}, {'stable' if wave.stable else 'unstable'}, "
            f"leading multiplier {complex_text(leading, '±')}\n"
            + table(header, [["min", *cells[0]], ["max", *cells[1]]])
            + omitted(self.extremes.shape[1] - MAX_NEURONS, "neurons")
            + f"\n  reached from histor{'ies' if self.histories[1:] else 'y'} "
            + ", ".join(map(str, self.histories))
        )


@dataclasses.dataclass(frozen=True, eq=False)
class OscillationAnalysis:
    """The distinct oscillations of the first few unsettled histories, and why others have none."""

    reached: list[Reached]
    notes: list[str]

    @classmethod
    def of(
        cls,
        network: AbstractDelayedNetwork,
        histories: Float[np.ndarray, "runs n"],
        unsettled: Int[np.ndarray, " _"],
    ) -> Self:
        reached, notes = [], []
        most = np.clip(_MOST_ENTRIES // network.size, 1, _MOST_HISTORIES)
        for index in unsettled[:most].tolist():
            try:
                wave = oscillation(network, start=histories[index])
            except ValueError as error:  # the network is too large
                return cls([], [f"No oscillation was sought: {error}"])
            if not wave.success:
                reason = Reason(int(wave.result.code))
                outcome = _OUTCOMES.get(reason, f"has no oscillation ({wave.result})")
                notes.append(f"The run from history {index} {outcome}")
                if reason == Reason.at_rest:
                    continue
                break  # that has taken long runs, and the others are likely to end alike
            new = Reached.of(wave, index)
            if same := [old for old in reached if old.is_like(new)]:
                same[0].histories.append(index)
            else:
                reached.append(new)
        return cls(reached, notes)

    def record(self) -> dict[str, object]:
        return {"oscillations": [found.record() for found in self.reached], "notes": self.notes}

    def paragraphs(self) -> list[str]:
        notes = ["\n".join(self.notes)] if self.notes else []
        return [found.text() for found in self.reached] + notes
