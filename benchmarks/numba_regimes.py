"""A Numba loop that simulates each network and classifies it, as a user would write it well."""

import numba as nb
import numpy as np

PERIODIC, SUBHARMONIC, QUASIPERIODIC, CHAOTIC = 1, 2, 3, 4


def compile_classifier(n, r, alpha, transient=16384, tol=1e-11):
    """Return classify(A, B, u), which gives the regimes and the leading exponents.

    A run stops as soon as it closes, and 256 more steps give its exponent. Otherwise the exponent
    over 2,048 steps after the transient tells chaos from a torus.
    """

    @nb.njit(fastmath=True, inline="always")
    def period(A, drive, c, x, v, w, stretch):
        growth = 0.0
        for k in range(drive.shape[0]):
            for i in range(n):
                z = drive[k, i]
                for j in range(n):
                    z += A[i, j] * c[j]
                x[i] = 1.0 - 2.0 / (np.exp(min(2.0 * z, 700.0)) + 1.0)
            for i in range(n):
                c[i] = alpha * c[i] + x[i]
            if stretch:
                size = 1e-300
                for i in range(n):
                    z = 0.0
                    for j in range(n):
                        z += A[i, j] * v[j]
                    w[i] = alpha * v[i] + (1.0 - x[i] * x[i]) * z
                    size = max(size, abs(w[i]))
                for i in range(n):
                    v[i] = w[i] / size
                growth += np.log(size)
        return growth

    @nb.njit(parallel=True, fastmath=True)
    def classify(A, B, u):
        count, N = A.shape[0], u.shape[0]
        regimes, exponents = np.zeros(count, np.int8), np.zeros(count)
        for block in nb.prange((count + 15) // 16):
            c, anchor, x, v, w = np.empty(n), np.empty(n), np.empty(n), np.empty(n), np.empty(n)
            drive = np.zeros((N, n))
            for b in range(block * 16, min(count, block * 16 + 16)):
                for k in range(N):
                    for i in range(n):
                        drive[k, i] = 0.0
                        for j in range(r):
                            drive[k, i] += B[b, i, j] * u[k, j]
                c[:], anchor[:], v[:] = 0.0, 0.0, 1.0
                multiple, since, window = 0, 0, 2
                for _ in range(transient // N):  # Brent's cycle detection
                    period(A[b], drive, c, x, v, w, False)
                    since, gap = since + 1, 0.0
                    for i in range(n):
                        gap = max(gap, abs(c[i] - anchor[i]))
                    if gap < tol:
                        multiple = since
                        break
                    if since == window:
                        anchor[:] = c
                        since, window = 0, 2 * window
                periods, growth = max((256 if multiple else 2048) // N, 1), 0.0
                anchor[:] = c
                for p in range(periods):
                    growth += period(A[b], drive, c, x, v, w, True)
                    if p == 0 and multiple > 1 and np.abs(c - anchor).max() < 1e-7:
                        multiple = 1
                exponents[b] = growth / (periods * N)
                if multiple:
                    regimes[b] = PERIODIC if multiple == 1 else SUBHARMONIC
                else:
                    regimes[b] = CHAOTIC if growth > 10 else QUASIPERIODIC
        return regimes, exponents

    return classify
