"""Time rivals side by side, and print the table."""

import os
import time

import jax


def seconds(function):
    """The wall time of one call, waiting for its results."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def best_times(functions, repeats=5, budget=2.0):
    """The best warm time of each function in a dict.

    They take turns, so that noise hits all alike. One that has used `budget` seconds sits out.
    """
    for function in functions.values():
        seconds(function)
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            if sum(times[name]) < budget:
                times[name].append(seconds(function))
    return {name: min(taken) for name, taken in times.items()}


def print_header(title, *columns):
    device = jax.devices()[0].device_kind
    print(f"\n{title} (jax {jax.__version__}, {device}, {os.cpu_count()} cores)\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    texts = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else cell for cell in cells)
    print("|", " | ".join(map(str, texts)), "|", flush=True)
