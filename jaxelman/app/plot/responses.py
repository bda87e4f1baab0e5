"""Frequency responses, as gain and phase."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import ArrayLike, Complex
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ...core.checks import as_count
from ...dynamics.continuation.branch import Branch, Branches
from ...dynamics.oscillations.wave import Oscillation
from .branches import as_list, draw_events, draw_lines, merged
from .style import axes, chosen, colour, legend


def frequency_response(
    branches: Branch | Branches | Iterable[Branch],
    ax: Sequence[Axes] | np.ndarray | None = None,
    *,
    output: int = 0,
    harmonic: int = 1,
) -> tuple[Axes, Axes]:
    """Draw gain and phase against the frequency, with a colour for each amplitude.

    Stable responses are solid and unstable ones dashed. A slow sweep jumps at the marked folds.

    Args:
        branches: From `frequency_response`, or a list of such results.
        ax: Two axes, for the gain and for the phase.
        output: Which output.
        harmonic: Which multiple of the input's frequency. 0 is the mean.

    Returns:
        The two axes.

    Example:
        ```python
        lag = je.from_step(lambda x, u: (0.5 * x + u, x), rest_state=[0.0])
        gain, phase = je.plot.frequency_response(je.frequency_response(lag, 1.0, (0, np.pi)))
        assert np.isclose(gain.lines[0].get_ydata()[0], 2)
        ```
    """
    listed, harmonic = as_list(branches), as_count("harmonic", harmonic, 0)
    for branch in listed:
        if branch.kind != "oscillation" or branch.parameters.keys() != {"frequency", "amplitude"}:
            raise ValueError("branches holds no frequency response; use je.plot.branches")
    (gain, phase), amplitudes, others = _two_axes(ax), [], {}
    for number, branch in enumerate(filter(len, listed)):
        amplitude, points = branch.parameters["amplitude"][0], branch.bifurcations
        frequencies = [point.parameters["frequency"] for point in points]
        x = merged(branch, branch.parameters["frequency"], frequencies)
        at_events = [
            _component(point.solution, frequency, harmonic, output)
            for point, frequency in zip(points, frequencies, strict=True)
        ]
        at_points = _component(branch.solutions, branch.parameters["frequency"], harmonic, output)
        gains = merged(branch, at_points, at_events) / (amplitude or np.nan)
        for own, y in (gain, abs(gains)), (phase, np.degrees(np.unwrap(np.angle(gains)))):
            others |= draw_lines(own, branch, x, y[:, None], colour(number))
            others |= draw_events(own, branch, x, y[:, None])
        amplitudes.append(Line2D([], [], c=colour(number), label=f"amplitude {amplitude:.3g}"))
    for text, handle in others.items():
        handle.set_label(text)
    gain.set(ylabel="gain" if harmonic == 1 else f"gain of harmonic {harmonic}", yscale="log")
    phase.set(xlabel="frequency", ylabel="phase in degrees")
    legend(gain, amplitudes)
    legend(phase, [*others.values()])
    return gain, phase


def _two_axes(ax: Sequence[Axes] | np.ndarray | None) -> tuple[Axes, Axes]:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(2, sharex=True, layout="constrained")[1]
    if np.shape(ax) != (2,):  # pyright: ignore[reportArgumentType, reportCallIssue]
        raise TypeError("ax must hold two matplotlib axes, for the gain and for the phase")
    return axes(ax[0]), axes(ax[1])  # pyright: ignore[reportOptionalSubscript]


def _component(
    waves: Oscillation, frequencies: ArrayLike, harmonic: int, output: int
) -> Complex[np.ndarray, "*batch"]:
    """At a multiple of the input's frequency, though the waves may span several of its periods."""
    harmonics = np.asarray(waves.harmonics)
    (channel,) = chosen("output", output, harmonics.shape[-1])
    periods = max(round(np.max(np.multiply(frequencies, waves.period)) / (2 * np.pi)), 1)
    order = harmonic * periods
    return np.asarray(harmonics[..., order : order + 1, channel].sum(-1))  # 0 beyond the highest
