"""A linear model of some records by subspace identification, which needs no starting guess.

As in N4SID (Van Overschee and De Moor, 1994), future outputs are regressed on past data and future
inputs, and the states are the leading singular vectors of the past's share. A and B then follow by
least squares. Here the poles are then pulled inside a radius, C is fitted to the model's free run,
and Schwarz's criterion on that run chooses the order.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

_MAX_ROWS, _MAX_COLUMNS = 32_768, 1024  # of the regression, which then takes about a second
_MARGIN = 1e-3  # between the poles and the radius
_ORDERS = 10  # how many are tried
_ROWS_PER_COLUMN = 8  # the fewest that keep the regression well determined
_SPARE_SPAN = 8  # the steps by which the windows exceed twice what the highest order needs

Records = Float[np.ndarray, "sequences time _"]


class LinearModel(NamedTuple):
    """`x = A x_before + B u;  y = C x`, where the entries of x are of order 1."""

    A: Float[np.ndarray, "n n"]
    B: Float[np.ndarray, "n r"]
    C: Float[np.ndarray, "m n"]


def identify(
    inputs: Records, outputs: Records, max_order: int, radius: float = 1.0
) -> list[LinearModel]:
    """Stable models of standardised records: of the order that suits them best, and of half that.

    Each A has a norm below `radius`. Records that are too short give none.
    """
    count, time = max(_MAX_ROWS // inputs.shape[1], 1), _MAX_ROWS
    inputs, outputs = inputs[:count, :time], outputs[:count, :time]
    (count, time, r), m = inputs.shape, outputs.shape[-1]
    most = min(count * time // _ROWS_PER_COLUMN, _MAX_COLUMNS) // (2 * r + m)
    span = min(2 * max_order // m + _SPARE_SPAN, time // 4, most)
    if span < 2:
        return []
    # The window of step k runs from k - span to k + span - 1.
    u, y = (sliding_window_view(data, 2 * span, axis=1) for data in (inputs, outputs))
    past = _rows(u[..., 1 : span + 1], y[..., :span])
    gains = _regress(np.hstack([past, _rows(u[..., span + 1 :])]), _rows(y[..., span:]))
    # The states are the combinations of the past that best predict the future outputs.
    directions = np.linalg.svd(past @ gains[: past.shape[1]], full_matrices=False)[0]
    states = (directions * np.sqrt(len(past))).reshape(*u.shape[:2], -1)
    highest = min(max_order, states.shape[-1])
    orders = np.unique(np.geomspace(highest, 1, _ORDERS).round().astype(int))
    found = [_model(states[..., :order], u[..., span], y[..., span], radius) for order in orders]
    errors = np.array([np.mean(residuals**2) for _, residuals in found]) + 1e-12
    samples = max(independent_samples(found[errors.argmin()][1]), 3)
    criterion = np.log(errors) + orders * (r + m) * np.log(samples) / samples  # Schwarz's
    best = criterion.argmin()
    simpler = abs(orders - max(orders[best] / 2, 2)).argmin()
    return [found[best][0], found[simpler][0]]


def independent_samples(records: Records) -> float:
    """How many samples of white noise the richest channel is worth, by its spectrum's width."""
    power = np.mean(abs(np.fft.fft(records, axis=1)) ** 2, axis=0)
    widths = power.sum(0) ** 2 / (np.sum(power**2, axis=0) + 1e-300)
    # The periodogram of one white sequence scatters enough to halve its width.
    return float(min(widths.max() * (len(records) + 1), records[..., 0].size))


def _model(
    states: Records, inputs: Records, outputs: Records, radius: float
) -> tuple[LinearModel, Records]:
    """The model that explains these states, and the residuals of its free run."""
    gains = _regress(_rows(states[:, :-1], inputs[:, 1:]), _rows(states[:, 1:]))
    A, B = np.split(gains.T, [states.shape[-1]], axis=1)
    poles, modes = np.linalg.eig(A)
    if abs(poles).max() > (limit := (1 - _MARGIN) * radius):
        poles = poles * limit / np.maximum(abs(poles), limit)
        A = (modes * poles @ np.linalg.pinv(modes)).real
    # In the basis that whitens the response to white noise, A / radius has a norm below 1.
    drive = B @ B.T + 1e-4 * (np.sum(B**2) + 1e-6) * np.eye(len(A))
    variances, axes = np.linalg.eigh(scipy.linalg.solve_discrete_lyapunov(A / radius, drive))
    whiten = (axes / np.sqrt(np.maximum(variances, drive.trace() * 1e-8))).T
    A, B = whiten @ A @ np.linalg.inv(whiten), whiten @ B
    run = inputs @ B.T
    run[:, 0] = states[:, 0] @ whiten.T
    for k in range(1, run.shape[1]):
        run[:, k] += run[:, k - 1] @ A.T
    size = np.sqrt(np.mean(run**2)) + 1e-6
    C = _regress(_rows(run / size), _rows(outputs)).T
    return LinearModel(A, B / size, C), run / size @ C.T - outputs


def _rows(*records: np.ndarray) -> Float[np.ndarray, "rows columns"]:
    """Put records side by side, with a row for each step of each sequence."""
    return np.hstack([record.reshape(record.shape[0] * record.shape[1], -1) for record in records])


def _regress(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Least squares, with just enough of a ridge for columns that repeat each other."""
    ridge = 1e-6 * len(known) * np.eye(known.shape[1])
    return np.linalg.solve(known.T @ known + ridge, known.T @ wanted)
