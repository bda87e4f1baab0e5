"""Time every public call: python -m benchmarks.calls [NAME ...]

Times are CPU times on one core. Each is saved as it comes, so a run that is stopped goes on where
it was. Calls that are named are measured anew.
"""

import argparse
import json
import multiprocessing
import time
import warnings
from functools import cache, partial
from pathlib import Path

import jax

import jaxelman as je

from .call_cases import CASES
from .timing import best_times, pin_to_one_core, print_header, print_row, seconds

PRECISIONS = "float32", "float64"


def modes(case):
    """The ways in which a call can be made, each as a transformation of its function."""

    def gradient(function):
        return jax.jit(jax.grad(lambda *arguments: case.loss(function(*arguments))))

    ways = {"eager": lambda function: function, "jit": case.jit and jax.jit}
    return {name: way for name, way in (ways | {"grad": case.loss and gradient}).items() if way}


def first_and_warm(call):
    first, warm = (seconds(call, time.process_time) for _ in range(2))
    if warm < 0.1:
        warm = best_times({"": call}, 9, 0.2, time.process_time)[""]
    return first, warm


def read(file):
    """The first and the warm time of each (call, mode, precision, size). The last one counts."""
    lines = map(json.loads, file.read_text().splitlines()) if file.exists() else []
    return {tuple(cell): (first, warm) for *cell, first, warm in lines}


def measure(name, cells, file):
    make = cache(lambda precision, size: CASES[name].make(size))
    for mode, precision, size in cells:
        with jax.enable_x64(precision == "float64"):
            function, *arguments = make(precision, size)
            times = first_and_warm(partial(modes(CASES[name])[mode](function), *arguments))
        with file.open("a") as stream:
            print(json.dumps([name, mode, precision, size, *times]), file=stream)


def cells_of(case, everything):
    """Compiling takes most of the time, so float64 usually gets the middle size alone."""
    sizes = {"float32": case.sizes, "float64": case.sizes if everything else case.sizes[1:2]}
    return [
        (mode, precision, size)
        for mode in modes(case)
        for precision in PRECISIONS
        for size in sizes[precision]
    ]


def print_table(times):
    def listed(numbers):
        return ", ".join(f"{float(f'{x:.2g}'):g}" if x > 0 else "–" for x in numbers)

    print_header("Calls", "Call", "Sizes", "Mode", "First, s", "float32, ms", "float64, ms")
    for name, case in CASES.items():
        call, *remarks = name.split(", ")
        label = (
            ", ".join([f"`{call}`", *remarks]),
            f"{', '.join(map(str, case.sizes))} {case.quantity}",
        )
        for mode in modes(case):
            single, double = (
                [times.get((name, mode, precision, size), (0, 0)) for size in case.sizes]
                for precision in PRECISIONS
            )
            warm = (listed(1e3 * warm for _, warm in column) for column in (single, double))
            print_row(*label, mode, listed(first for first, _ in single), *warm)
            label = "", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"one of {list(CASES)}")
    parser.add_argument("--file", type=Path, default=Path("calls.jsonl"), help="the saved times")
    parser.add_argument("--everything", action="store_true", help="float64 at all three sizes")
    options = parser.parse_args()
    pin_to_one_core()
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore", je.NumericalWarning)
    for name in je.__all__:  # so that no first call includes an import
        getattr(je, name)
    done = {} if options.names else read(options.file)
    for name in options.names or CASES:
        cells = cells_of(CASES[name], options.everything)
        missing = [cell for cell in cells if (name, *cell) not in done]
        # A fork has the imports and no compiled program. It is safe, as JAX has not started yet.
        child = multiprocessing.get_context("fork").Process(
            target=measure, args=(name, missing, options.file)
        )
        child.start()
        child.join()
    print_table(read(options.file))


if __name__ == "__main__":
    main()
