"""Count kernels in XLA's programs for an H100, with no GPU: python -m benchmarks.kernels [CALL ...]

`h100.py` says what this needs. The figures are the compiler's counts, and not speeds.
"""

import logging
import os
import sys
from functools import partial

import jax
import numpy as np

import jaxelman as je
from jaxelman.batching import tiles
from jaxelman.batching.fused.loops import block_length
from jaxelman.dynamics.attractors.regimes import follow

from .ensembles import INPUTS, Ensemble
from .h100 import compile_for_h100, loops
from .timing import print_row

MEMBERS = 2**16


def discrete(call, n, period, steps=None):
    """The longest loop that the host has no part in, and how many steps a pass through it takes."""
    shapes = (MEMBERS, n, n), (MEMBERS, n, INPUTS), (period, INPUTS)
    program = compile_for_h100(
        lambda A, B, u: call(Ensemble(A, B, u).networks(), u),
        *(jax.ShapeDtypeStruct(shape, float) for shape in shapes),
    )
    unbroken = [loop for loop in loops(program) if not loop.decisions]
    loop = max(unbroken, key=lambda loop: (loop.tanhs, loop.kernels))
    return program, loop, steps or period * block_length(period), MEMBERS


def delayed(delays):
    """The loop over the solver's steps, in one of the batch's eight tiles."""

    def run(W, delays, history):
        network = je.DelayedNetwork.from_weights(W, delays)
        return je.simulate(network, history, np.arange(1, 21), capacity=256).ys

    shapes = (MEMBERS, 4, 4), delays, (MEMBERS, 4)
    program = compile_for_h100(run, *(jax.ShapeDtypeStruct(shape, float) for shape in shapes))
    return program, max(loops(program), key=lambda loop: loop.tanhs), 1, MEMBERS // 8


def burn_in(network, u):
    """What a user would write."""

    def run(A, B):
        step = lambda s, u: (0.3 * s + jax.numpy.tanh(A @ s + B @ u), None)  # noqa: E731
        return jax.lax.scan(step, 0 * B[:, 0], u)[0]

    return jax.vmap(run)(network.A, network.B)


CASES = {
    "vmapped scan": [("3", partial(discrete, burn_in, 3, 256, 256))],
    "periodic_orbit": [
        (
            f"{n}, {period}",
            partial(discrete, partial(je.periodic_orbit, settled_only=True), n, period),
        )
        for n, period in ((3, 3), (8, 4))
    ],
    "sweep": [("3, 3", partial(discrete, follow, 3, 3))],
    "lyapunov": [("3, 3, count=1", partial(discrete, partial(je.lyapunov, count=1), 3, 3, 66))],
    "net(inputs)": [("3", partial(discrete, lambda network, u: network(u), 3, 256, 256))],
    "simulate": [
        ("4, one delay", partial(delayed, ())),
        ("4, a delay for each link", partial(delayed, (MEMBERS, 4, 4))),
    ],
}

if __name__ == "__main__":
    os.environ |= {"JAXELMAN_PLAN": "accelerator", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    tiles._SHRINKS = 0  # only the widest tile is counted, and each takes as long to compile
    logging.disable(logging.CRITICAL)  # the plugin reports that it finds no device
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    columns = "Call", "n, N", "Steps a pass", "Kernels a step", "On the members", "Written"
    columns += ("Temporaries",)
    print_row(*columns)
    print("|---" * len(columns) + "|")
    for name in sys.argv[1:] or CASES:
        for sizes, count in CASES[name]:
            program, loop, steps, lanes = count()
            temporaries = program.memory_analysis().temp_size_in_bytes // MEMBERS
            written = round(loop.written / steps / lanes)
            print_row(
                f"`{name}`",
                sizes,
                steps,
                loop.kernels / steps,
                loop.wide / steps,
                written,
                temporaries,
            )
