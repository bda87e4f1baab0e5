"""The strongest rival that we could write for a sweep of Elman orbits: Numba, on all cores."""

import numba as nb
import numpy as np


def compile_solver(n, r, alpha, tol=1e-11, newton_steps=30):
    """Return solve(A, B, u, warm): `warm` periods of plain iteration, then Newton shooting."""

    @nb.njit(fastmath=True, inline="always")
    def period(A, B, u, c, x, states):
        for k in range(u.shape[0]):
            for i in range(n):
                z = 0.0
                for j in range(r):
                    z += B[i, j] * u[k, j]
                for j in range(n):
                    z += A[i, j] * c[j]
                x[k, i] = 1.0 - 2.0 / (np.exp(min(2.0 * z, 700.0)) + 1.0)
            for i in range(n):
                states[k, i] = c[i]
                c[i] = alpha * c[i] + x[k, i]

    @nb.njit(parallel=True, fastmath=True)
    def solve(A, B, u, warm):
        count, N = A.shape[0], u.shape[0]
        states, converged = np.empty((count, N, n)), np.zeros(count, np.bool_)
        size = max(1, min(64, count // 16))  # a small batch too is shared among the cores
        for block in nb.prange((count + size - 1) // size):
            M, T, x = np.empty((n, n)), np.empty((n, n)), np.empty((N, n))
            c, start, gap = np.empty(n), np.empty(n), np.empty(n)
            for b in range(block * size, min(count, (block + 1) * size)):
                a = A[b]
                c[:] = 0.0
                for it in range(warm + newton_steps):
                    start[:] = c
                    period(a, B[b], u, c, x, states[b])
                    worst = 0.0
                    for i in range(n):
                        gap[i] = start[i] - c[i]
                        worst = max(worst, abs(gap[i]))
                    if worst < tol:
                        converged[b] = True
                        break
                    if it < warm:
                        continue
                    for i in range(n):
                        for j in range(n):
                            M[i, j] = i == j
                    for k in range(N):
                        for i in range(n):
                            slope = 1.0 - x[k, i] * x[k, i]
                            for m in range(n):
                                T[i, m] = alpha * M[i, m]
                            for j in range(n):
                                w = slope * a[i, j]
                                for m in range(n):
                                    T[i, m] += w * M[j, m]
                        M, T = T, M
                    for i in range(n):
                        M[i, i] -= 1.0
                    for p in range(n):
                        q = p
                        for i in range(p + 1, n):
                            if abs(M[i, p]) > abs(M[q, p]):
                                q = i
                        for j in range(n):
                            M[p, j], M[q, j] = M[q, j], M[p, j]
                        gap[p], gap[q] = gap[q], gap[p]
                        for i in range(p + 1, n):
                            f = M[i, p] / M[p, p]
                            for j in range(p, n):
                                M[i, j] -= f * M[p, j]
                            gap[i] -= f * gap[p]
                    for i in range(n - 1, -1, -1):
                        for j in range(i + 1, n):
                            gap[i] -= M[i, j] * gap[j]
                        gap[i] /= M[i, i]
                    for i in range(n):
                        c[i] = start[i] + gap[i]
        return states, converged

    return solve
