"""A delayed network's equations for JiTCDDE, and their compilation."""

import contextlib
import tempfile

import jitcdde
import numpy as np
import symengine


def jitcdde_equations(W, delays, bias, decay=1, activation=symengine.tanh):
    decay = np.broadcast_to(decay, len(W)).tolist()
    return [
        bias[i]
        - decay[i] * jitcdde.y(i)
        + symengine.Add(
            *(
                W[i, j] * activation(jitcdde.y(int(j), jitcdde.t - delays[i, j]))
                for j in np.flatnonzero(W[i])
            )
        )
        for i in range(len(W))
    ]


def compile_to_c(solver):
    # Its build reads any pyproject.toml in the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        solver.compile_C(simplify=False, do_cse=False)
