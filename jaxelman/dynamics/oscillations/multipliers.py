"""The Floquet multipliers of a delayed network's oscillation.

They are the eigenvalues of the monodromy operator, which takes the recent past of a small change
`y` around one period of

    y' + decay y = Σ W z(t - delays),    z = f'(x(t)) y.

The period is cut into equal elements, with a polynomial on each: the discontinuous Galerkin method
(Delfour, Hager and Trochu 1981), here with the delayed term projected exactly. A delay then acts in
the same way on every element, whatever its length. Block Arnoldi iteration finds the leading
eigenvalues, and the mesh is refined until they stand still.

A self-sustained wave can slide along itself. That solution is carried along and taken out of the
others. So the trivial multiplier never appears, and hides neither one near 1 nor a tiny one. But a
large multiplier blows up that solution's error. Then we leave it in, and drop the one nearest to 1.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float
from numpy.polynomial import chebyshev, legendre

from ...batching.hardware.threads import stop_if_cancelled
from .collocation import Collocation, Nodes
from .curve import Curve, with_highest
from .newton import MOST_ENTRIES

Pasts = Float[np.ndarray, "size columns"]
Logarithms = Complex[np.ndarray, " _"]

# With so many points for each harmonic of the curve, its multipliers are about as exact as it is.
_POINTS_A_HARMONIC = 3.5
_REFINEMENT, _MOST_REFINEMENTS = 1.3, 10
# A kink leaves an error that refining hardly lowers. It is accepted below this.
_ROUGH = 1e-3
_LEAST_KINK = 0.05  # of the steepest slope
# Taking out the trivial solution leaves this much rounding in the others.
_LEAST_LOG = math.log(1e-15)
# Where flat activations wipe out every change, all multipliers are 0, and rounding scatters them.
# They show as tiny ones that differ from mesh to mesh by more than this share.
_NOISY_LOG, _LEAST_NOISY = math.log(1e-7), 0.05
# A multiplier is large beyond this power of 1 / rtol. It may hide behind the trivial solution, if
# that misses its own start by this share after a period.
_LARGE_POWER, _MOST_DRIFT = 0.25, 1e-3
_NEAR_TRIVIAL = 3.0  # a list whose logarithms are all greater ends before the trivial one
_BLOCK, _MOST_VECTORS = 8, 1024
_SHORTEST_STRETCH = 8  # elements between rescalings, which keep a long period from underflowing
_NOISE = 1e-13  # what rounding leaves of a vector or a multiplier, as a share of the largest


class _Element(NamedTuple):
    """Polynomials on [0, 1], by their values at the Gauss points."""

    points: Float[np.ndarray, " p"]
    weights: Float[np.ndarray, " p"]
    derivative: Float[np.ndarray, "p p"]  # with the jump from a zero state at the left end
    inflow: Float[np.ndarray, " p"]  # what the state at the left end adds to that
    outflow: Float[np.ndarray, " p"]  # gives the value at the right end
    # The projection of a polynomial that is delayed by a share of an element, on its own element
    # and on the next, as a Chebyshev series in that share.
    shifts: Float[np.ndarray, "terms 2 p p"]


@functools.cache
def _element(size: int) -> _Element:
    roots, weights = legendre.leggauss(size)
    points, weights = (roots + 1) / 2, weights / 2
    series = np.linalg.inv(legendre.legvander(roots, size - 1))

    def basis(at: np.ndarray) -> np.ndarray:
        return legendre.legvander(2 * at - 1, size - 1) @ series

    def overlap(low: float, high: float, shift: float) -> np.ndarray:
        at = low + (high - low) * points
        return (high - low) * (basis(at).T * weights) @ basis(at - shift) / weights[:, None]

    left, right = basis(np.array([0.0, 1.0]))
    derivative = 2 * legendre.legvander(roots, size - 2) @ legendre.legder(series)
    samples = chebyshev.chebpts1(2 * size)
    shifts = [[overlap(s, 1, s), overlap(0, s, s - 1)] for s in (samples + 1) / 2]
    shifts = np.tensordot(np.linalg.inv(chebyshev.chebvander(samples, 2 * size - 1)), shifts, 1)
    inflow = left / weights
    return _Element(points, weights, derivative + np.outer(inflow, left), inflow, right, shifts)


def points_per_element(size: int) -> int:
    """Small networks gain from few, long elements, and large ones from small matrices."""
    return 12 if size <= 4 else 8 if size <= 32 else 5


class Monodromy:
    """The operator on a mesh. It acts on z over the last `memory` elements, and the present y."""

    def __init__(self, collocation: Collocation, curve: Curve, elements: int):
        n, p = collocation.size, points_per_element(collocation.size)
        element, step = _element(p), curve.period / elements
        weights, delays, decay = collocation.coupling
        states = _on_mesh(curve, elements, element.points)
        response, slopes = collocation.linearise(states, np.zeros(len(states)))
        slopes = _averaged_at_kinks(element, states, response.values, slopes).reshape(
            elements, p, n
        )
        # Balancing gives each neuron a unit in which what it sends and receives are alike.
        steepest = abs(slopes).max((0, 1))
        gains = abs(weights).sum(0) * steepest
        units = scipy.linalg.matrix_balance(gains, permute=False, separate=True)[1][0]
        weights = step * weights * steepest * units / units[:, None]
        self.slopes = (slopes / np.where(steepest > 0, steepest, 1)).reshape(elements, p * n, 1)
        self.lags, blocks = _delayed_blocks(element, weights, delays / step)
        self.memory, eye = int(self.lags.max(initial=0)), np.eye(n)
        own = np.kron(element.derivative, eye) + np.diag(np.tile(step * decay, p))
        if 0 in self.lags:  # a delay within an element makes its equations implicit
            own = own - blocks[0] * self.slopes.swapaxes(1, 2)
            self.lags, blocks = self.lags[1:], blocks[1:]
        self.inverses = np.broadcast_to(np.linalg.inv(own), (elements, p * n, p * n))
        self.links = blocks.swapaxes(0, 1).reshape(p * n, -1)
        self.inflow, self.outflow = (
            np.kron(element.inflow[:, None], eye),
            np.kron(element.outflow, eye),
        )
        self.size, self.sliding, self.drift = (self.memory * p + 1) * n, np.zeros((0, 0)), 0.0
        if not collocation.is_forced:
            velocity = curve.velocity()
            along = (_on_mesh(velocity, elements, element.points) / units).reshape(elements, -1, 1)
            past = (self.slopes * along)[np.arange(-self.memory, 0) % elements]
            self.sliding = np.append(past, velocity.coefficients.real.sum(0) / units)[:, None]

    def apply(self, pasts: Pasts) -> tuple[Pasts, float]:
        """The pasts one period later, and the logarithm of a factor that they still lack."""
        stop_if_cancelled()
        elements, memory, n = len(self.slopes), self.memory, len(self.outflow)
        slides, growth, slid = self.sliding.shape[1], 0.0, 0.0
        state = np.hstack([self.sliding, pasts]) if slides else pasts
        stretch = max(memory, _SHORTEST_STRETCH)
        for first in range(0, elements, stretch):
            count, columns = min(stretch, elements - first), state.shape[1]
            z, end = np.empty((memory + count, len(self.inflow), columns)), state[-n:]
            z[:memory] = state[:-n].reshape(z[:memory].shape)
            for k in range(count):
                received = self.links @ z[memory + k - self.lags].reshape(-1, columns)
                y = self.inverses[first + k] @ (received + self.inflow @ end)
                z[memory + k], end = self.slopes[first + k] * y, self.outflow @ y
            state = np.concatenate([z[count:].reshape(-1, columns), end])
            if slides:
                size = np.linalg.norm(state[:, 0])
                state[:, 0], slid = state[:, 0] / size, slid + np.log(size)
                state[:, 1:] = _without(state[:, :1], state[:, 1:])
            size = abs(state[:, slides:]).max() or 1.0
            state[:, slides:] /= size
            growth += math.log(size)
        if not slides:
            return state, growth
        others = _without(self.sliding, state)
        self.drift = np.linalg.norm(others[:, 0]) + abs(slid - np.log(np.linalg.norm(self.sliding)))
        return others[:, 1:], growth


def _averaged_at_kinks(element: _Element, states: Nodes, values: Nodes, slopes: Nodes) -> Nodes:
    """Each Gauss point stands for a cell. Give one that holds a kink the mean of the two slopes.

    The kink lies where the tangents at the points on either side of it meet.
    """

    def following(rows: Nodes) -> Nodes:
        return np.roll(rows, -1, 0)

    jumps = following(slopes) - slopes
    beside = np.maximum(abs(following(jumps)), abs(np.roll(jumps, 1, 0)))
    is_kink = abs(jumps) > np.maximum(4 * beside, _LEAST_KINK * abs(slopes).max(0))
    if not is_kink.any():
        return slopes
    points, widths = (np.resize(x, len(states))[:, None] for x in (element.points, element.weights))
    moves = following(states) - states
    share = np.clip((following(slopes) - (following(values) - values) / moves) / jumps, 0, 1)
    to_edge = np.resize(np.cumsum(element.weights) - element.points, len(states))[:, None]
    beyond_edge = np.where(is_kink, share * ((following(points) - points) % 1) - to_edge, 0)
    in_this, in_next = jumps * np.maximum(-beyond_edge, 0), jumps * np.maximum(beyond_edge, 0)
    return slopes + (in_this - np.roll(in_next, 1, 0)) / widths


def _without(direction: Float[np.ndarray, "size 1"], pasts: Pasts) -> Pasts:
    return pasts - direction * (direction.T @ pasts / np.square(direction).sum())


def _on_mesh(curve: Curve, elements: int, points: np.ndarray) -> Float[np.ndarray, "points n"]:
    """The curve at the points of each element, in order of time, by one FFT for each point."""
    folds = math.ceil((curve.highest + 1) / elements)
    coefficients = with_highest(curve.coefficients, folds * elements - 1)
    turns = np.outer(np.arange(len(coefficients)), points) / elements
    shifted = np.exp(2j * np.pi * turns)[..., None] * coefficients[:, None]
    folded = shifted.reshape(folds, elements, len(points), -1).sum(0)
    return elements * np.fft.ifft(folded, axis=0).real.reshape(elements * len(points), -1)


def _delayed_blocks(
    element: _Element, weights: Float[np.ndarray, "K n n"], delays: Float[np.ndarray, "K n n"]
) -> tuple[np.ndarray, Float[np.ndarray, "lags pn pn"]]:
    """How many elements back the links reach, and a matrix for each. Delays are in elements."""
    n, p, present = weights.shape[-1], len(element.points), weights.nonzero()
    whole, share = np.divmod(delays[present], 1)
    terms = np.cos(np.outer(np.arccos(2 * share - 1), np.arange(2 * p)))
    parts = np.tensordot(weights[present][:, None] * terms, element.shifts, 1)
    lags, places = np.unique(whole.astype(int)[:, None] + [0, 1], return_inverse=True)
    blocks = np.zeros((len(lags), n, n, p, p))
    np.add.at(blocks, (places.reshape(-1, 2), present[1][:, None], present[2][:, None]), parts)
    return lags, blocks.transpose(0, 3, 1, 4, 2).reshape(len(lags), p * n, p * n)


def log_multipliers_on_mesh(
    collocation: Collocation, curve: Curve, elements: int, count: int, tolerance: float
) -> Logarithms:
    """The logarithms of the leading multipliers, by falling modulus.

    They include all outside the unit circle, and are `count` in all unless the others are lost in
    rounding or crowd too closely. None are returned if even the first cannot be found.
    """
    monodromy, large = Monodromy(collocation, curve, elements), large_logarithm(collocation)
    logs = _leading_logarithms(monodromy, count, tolerance)
    is_doubtful = monodromy.drift > _MOST_DRIFT or (np.real(logs) > large).any()
    if collocation.is_forced or not is_doubtful:
        return logs
    monodromy.sliding = np.zeros((0, 0))
    with_trivial = _leading_logarithms(monodromy, count + 1, tolerance)
    if not (np.real(with_trivial) > large).any():
        return logs
    if (noise := with_trivial[0].real + math.log(collocation.rtol)) > 0:
        return with_trivial[np.real(with_trivial) > noise]  # the trivial one is lost with the rest
    has_trivial = len(with_trivial) > 1 and with_trivial[-1].real < _NEAR_TRIVIAL
    return np.delete(with_trivial, abs(with_trivial).argmin()) if has_trivial else with_trivial


def large_logarithm(collocation: Collocation) -> float:
    """That of a multiplier which costs the others much of their accuracy."""
    return -_LARGE_POWER * math.log(collocation.rtol)


def _leading_logarithms(monodromy: Monodromy, count: int, tolerance: float) -> Logarithms:
    # Over less than a delay the past is mostly just moved along, and the multipliers crowd.
    periods = max(monodromy.memory // len(monodromy.slopes), 1)

    def apply(pasts: Pasts) -> tuple[Pasts, float]:
        total = 0.0
        for _ in range(periods):
            pasts, growth = monodromy.apply(pasts)
            total += growth
        return pasts, total

    logs, vectors = _block_arnoldi(apply, monodromy.size, count, tolerance)
    if periods == 1 or not len(logs):
        return logs
    span = scipy.linalg.orth(np.hstack([np.real(vectors), np.imag(vectors)]))
    images, growth = monodromy.apply(span)
    values = np.linalg.eigvals(span.T @ images)
    return np.log(values[_by_modulus(values)] + 0j) + growth


def _by_modulus(values: Complex[np.ndarray, " count"]) -> np.ndarray:
    return np.lexsort((-np.imag(values), -abs(values)))


def _block_arnoldi(
    apply: Callable[[Pasts], tuple[Pasts, float]], size: int, count: int, tolerance: float
) -> tuple[Logarithms, Complex[np.ndarray, "size _"]]:
    """Leading eigenvalues, as logarithms, and their vectors. A block finds repeated ones too."""
    most = min(_MOST_VECTORS, max(MOST_ENTRIES // (4 * size), 4 * _BLOCK))
    block = (
        np.eye(size) if size <= 4 * _BLOCK else np.random.default_rng(0).normal(size=(size, _BLOCK))
    )
    basis, images, scale, next_look = np.zeros((size, 0)), np.zeros((size, 0)), None, 3 * count + 1
    while True:
        for _ in range(2):  # what is left of a block may be mere rounding
            block = np.linalg.qr(block - basis @ (basis.T @ block))[0]
        basis = np.hstack([basis, block])
        block, growth = apply(block)
        scale = growth if scale is None else scale
        images = np.hstack([images, block * math.exp(min(growth - scale, 100))])
        known = basis.shape[1]
        block, is_last = block[:, : size - known], known >= min(size, most)
        if not np.isfinite(images).all():
            return np.zeros(0, complex), basis[:, :0] + 0j
        if known < next_look and not is_last:
            continue
        values, mixes = np.linalg.eig(basis.T @ images)
        order = _by_modulus(values)
        values, mixes = values[order], mixes[:, order]
        logs = np.log(values + 0j) + scale
        needed = int((logs.real > 0).sum()) + 1
        wanted = min(max(count, needed), int((abs(values) >= _NOISE * abs(values[0])).sum()))
        vectors = basis @ mixes[:, :wanted]
        errors = np.linalg.norm(images @ mixes[:, :wanted] - vectors * values[:wanted], axis=0)
        allowed = tolerance * abs(values[0]) + _NOISE * abs(images).max()
        found = int(np.cumprod(errors <= allowed).sum())
        if found == wanted or is_last:
            found = wanted if known == size else found if found >= min(needed, wanted) else 0
            return logs[:found], vectors[:, :found]
        next_look = 1.3 * known


def first_mesh(collocation: Collocation, curve: Curve, steepest: Float[np.ndarray, " n"]) -> int:
    """Elements that resolve the curve, and the quickest change that the links can keep up."""
    gain = np.linalg.norm(abs(collocation.coupling.weights).sum(0) * steepest, axis=1).mean()
    points = _POINTS_A_HARMONIC * max(curve.highest, gain * curve.period / 2)
    return math.ceil(points / points_per_element(collocation.size))


@np.errstate(all="ignore")
def log_multipliers(
    collocation: Collocation, curve: Curve, elements: int, count: int
) -> tuple[Logarithms, int]:
    """As `log_multipliers_on_mesh`, refined from this many elements, and how many sufficed."""
    tolerance, last, last_change = 10 * collocation.rtol, None, math.inf
    if not collocation.is_forced:  # where the wave stands still, its velocity is mere error
        speeds = np.linalg.norm(curve.velocity().nodes, axis=1)
        curve = curve.shifted(curve.node_times[speeds.argmax()])
    entries = (points_per_element(collocation.size) * collocation.size) ** 2
    for _ in range(_MOST_REFINEMENTS):
        reach = collocation.coupling.delays.max() / curve.period
        if elements * max(entries, reach * math.sqrt(entries) * _BLOCK**2) > MOST_ENTRIES:
            break
        logs = log_multipliers_on_mesh(collocation, curve, elements, count, tolerance)
        if not len(logs) or logs[0].real == -np.inf:
            return logs, elements
        if last is not None:
            new, old = np.exp(logs - logs[0].real), np.exp(last[0] - logs[0].real)
            # Where the list ends between a conjugate pair, the other mesh may lack the partner.
            changes = abs(new[:, None] - np.append(old, [*old.conj(), 0])).min(1)
            change = changes[: len(old)].max() / max(abs(logs[0].real), 1)
            if change < tolerance or last_change / 4 < change < _ROUGH:
                is_sure = np.cumprod(changes < abs(new) / 10, dtype=bool)
                return logs[: max(is_sure.sum(), 1)], last[1]
            greater = max(logs[0].real, last[0][0].real)
            is_noise = greater < _LEAST_LOG or (greater < _NOISY_LOG and changes[0] > _LEAST_NOISY)
            if is_noise and not collocation.is_forced:
                return np.full(1, max(greater, _LEAST_LOG) + 0j), last[1]
            last_change = change
        last, elements = (logs, elements), math.ceil(_REFINEMENT * elements)
    return np.zeros(0, complex), elements
