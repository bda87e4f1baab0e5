"""Time rivals side by side, and print the table."""

import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import threadpoolctl

from jaxelman.batching.hardware.threads import core_count


def seconds(function, clock=time.perf_counter):
    """The time of one call, waiting for its results."""
    start = clock()
    jax.block_until_ready(function())
    return clock() - start


def best_times(functions, repeats=5, budget=2.0, clock=time.perf_counter):
    """The best warm time of each function in a dict.

    They take turns, so that noise hits all alike. One that has used `budget` seconds sits out.
    """
    for function in functions.values():
        seconds(function)
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            if sum(times[name]) < budget:
                times[name].append(seconds(function, clock))
    return {name: min(taken) for name, taken in times.items()}


def pin_to_one_core():
    """Call this before JAX starts. CPU time then hardly depends on what else the machine runs.

    It needs Linux.
    """
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    threadpoolctl.threadpool_limits(1)  # the threads that BLAS has already started are not pinned


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes():
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def run_tables(*tables):
    """Call the functions that the command line names, or all of them."""
    by_name = {table.__name__: table for table in tables}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"the tables are {', '.join(by_name)}, not {', '.join(unknown)}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()


def print_header(title, *columns):
    device = jax.devices()[0].device_kind
    print(f"\n{title} (jax {jax.__version__}, {device}, {core_count()} cores)\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    texts = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else cell for cell in cells)
    print("|", " | ".join(map(str, texts)), "|", flush=True)
