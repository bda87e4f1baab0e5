"""One sweep, for other processes to run: python -m tests.studies.sweeps.program STORE MODE ..."""

import os
import signal
import sys

import jax
import numpy as np

import jaxelman as je

GRID = {"gain": np.linspace(-3, 3, 13), "amplitude": [0.1, 0.5, 1], "seed": range(5)}


def build(gain, amplitude, seed):
    bias = 0.1 * jax.random.normal(jax.random.key(seed), (1,))
    return je.Elman.from_weights([[gain]], [[1.0]], hidden_bias=bias), [[amplitude], [0], [0]]


def die_while_writing(survived):
    """Kill this process between the arrays of a block."""
    import zarr

    write, count = zarr.Array.__setitem__, iter(range(survived))

    def write_or_die(*arguments):
        if next(count, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        write(*arguments)

    zarr.Array.__setitem__ = write_or_die


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_platforms", "cpu")
    store, mode, *rest = sys.argv[1:]
    if mode == "killed":
        jax.config.update("jax_num_cpu_devices", 3)
        die_while_writing(20)
    else:
        address, process = f"127.0.0.1:{rest[0]}", int(rest[1])
        jax.distributed.initialize(
            address,
            2,
            process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    table = je.sweep_grid(build, GRID, store, chunk_size=20)
    print(jax.device_count(), table.period.values.sum())
