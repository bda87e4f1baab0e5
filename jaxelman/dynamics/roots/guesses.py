"""First guesses at the rightmost characteristic roots.

With one delay τ and one decay d, each eigenvalue g of the gains gives the roots
`W_k(g τ exp(d τ)) / τ - d`, on the branches k of Lambert's W (Corless et al., 1996). Otherwise the
generator of the flow is discretised at Chebyshev nodes (Breda, Maset and Vermiglio, 2005).
"""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import numpy as np
import scipy.special
from jaxtyping import Complex
from numpy.polynomial import chebyshev

from .count import Characteristic, Numbers, Samples
from .located import rightmost_first

# The polynomials' degree grows with the roots wanted of each neuron. These limits on it and on the
# generator's size keep the eigenvalues to about a second: the search finds what they miss.
_LEAST_DEGREE, _DEGREE_PER_ROOT, _MOST_DEGREE, _LARGEST_MATRIX = 6, 4, 40, 1000


def has_lambert_roots(function: Characteristic) -> bool:
    """Whether it has one delay and one decay."""
    return bool(np.ptp(function.delays[function.gains != 0]) == np.ptp(function.decay) == 0)


def lambert_roots(
    function: Characteristic, gains: np.ndarray, branches: np.ndarray
) -> Complex[np.ndarray, "branches n"]:
    """Such a function's roots, given the eigenvalues of its gains. Missing ones are -inf."""
    delay, decay, branches = function.longest, function.decay[0], branches[:, None]
    # Wright's omega is W of an exponential, and does not overflow.
    logs = np.log(gains.astype(complex) * delay) + decay * delay + 2j * np.pi * branches
    roots = scipy.special.wrightomega(logs) / delay - decay
    return np.where(gains == 0, np.where(branches == 0, -decay, -np.inf), roots)


def lambert_guesses(function: Characteristic, wanted: int) -> Numbers:
    """The roots on or above the real axis, for a function with one delay and one decay."""
    gains, pairs = np.linalg.eigvals(function.gains.sum(0)), np.arange(wanted // 2 + 3)
    roots = rightmost_first(lambert_roots(function, gains, pairs).ravel())
    return roots[np.isfinite(roots) & (roots.imag > -function.axis_width)]


def chebyshev_guesses(function: Characteristic, wanted: int) -> Numbers:
    """The rightmost eigenvalues of the flow's generator, with the past kept at Chebyshev nodes."""
    size, longest = function.size, function.longest
    degree = _LEAST_DEGREE + _DEGREE_PER_ROOT * wanted // size
    degree = max(min(degree, _MOST_DEGREE, _LARGEST_MATRIX // size), 2)
    nodes = np.cos(np.pi * np.arange(degree + 1) / degree)  # 1 is now, and -1 the longest delay
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, degree))
    derivative = chebyshev.chebvander(nodes, degree - 1) @ chebyshev.chebder(to_series)
    # The past only shifts. The present, in the first rows, follows the equation.
    generator = np.kron(derivative * 2 / longest, np.eye(size))
    interpolation = chebyshev.chebvander(1 - 2 * function.delays / longest, degree) @ to_series
    generator[:size] = np.einsum("kij,kijm->imj", function.gains, interpolation).reshape(size, -1)
    generator[:size, :size] -= np.diag(function.decay)
    slowest_decay = np.array([-function.decay.min()], complex)
    if not np.isfinite(generator).all():
        return slowest_decay
    roots = rightmost_first(np.linalg.eigvals(generator))
    resolved = abs(roots) * longest < 2 * degree  # the polynomial can follow exp(z t)
    return np.concatenate([slowest_decay, roots[(roots.imag >= 0) & resolved]])


def guesses_near_line(samples: Samples, wanted: int) -> Numbers:
    """One Schröder step from each place where a sampled line passes a root, the rightmost first."""
    guesses = (samples.z + samples.first / samples.second)[samples.peaks]
    most = 4 * wanted + 20  # generous, as several may lead to one root
    return guesses[np.argsort(-guesses.real)[:most]]
