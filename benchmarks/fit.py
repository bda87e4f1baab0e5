"""`fit` with default settings on two measured systems, and on a long simulated record.

Run it as `python -m benchmarks.fit [tanks] [mirror] [long]`. JAXELMAN_DATA names the data's folder.
docs/benchmarks/fit.md says where the files come from. Their credit:

- Cascaded tanks: Schoukens, Mattsson, Wigren and Noël, doi:10.4121/12960104, CC BY-SA 4.0.
- Fine steering mirror: Floren et al., ISMA-USD2024, (c) 2025 Merijn Floren, KU Leuven, CC BY 4.0.
"""

import argparse
import os
import time
from pathlib import Path

import jax
import numpy as np
import scipy.signal

import jaxelman as je

from .timing import print_header, print_row

SYSTEMS = "tanks", "mirror", "long"
STATE_SAMPLES = 50  # of the tanks' test record: they may set the state, and are not scored


def timed_fit(sizes, inputs, outputs, seed, **options):
    network_key, key = jax.random.split(jax.random.key(seed))
    start = time.process_time()
    fitted = je.fit(je.Elman(*sizes, key=network_key), inputs, outputs, key=key, **options)
    return fitted, time.process_time() - start


def tanks(folder, seeds):
    columns = np.loadtxt(folder / "cascaded_tanks.csv", delimiter=",", skiprows=1, usecols=range(4))
    u, test_u, y, test_y = columns.T[..., None]
    print_header("Cascaded tanks, 8 units", f"Over {seeds} seeds", "Best", "Median", "Worst")
    rows = []
    for seed in range(seeds):
        fitted, seconds = timed_fit((1, 8, 1), u, y, seed)
        state = je.estimate_state(fitted.model, test_u[:STATE_SAMPLES], test_y[:STATE_SAMPLES])
        errors = (fitted.model(test_u, state)[0] - test_y)[STATE_SAMPLES:]
        rows.append((fitted.rmse.item(), np.sqrt(np.mean(errors**2)).item(), seconds))
    names = "Training RMSE, V", "Test RMSE, V", "CPU seconds a fit"
    for name, column in zip(names, np.transpose(rows), strict=True):
        print_row(name, *np.quantile(column, [0, 0.5, 1]).tolist())


def steady_states(path):
    """Inputs and outputs (realisations, 8192, 3), each the mean of its two measured periods."""
    with np.load(path) as data:
        return [data[name].mean(-1).transpose(2, 0, 1) for name in "uy"]


def percentages(predicted, measured):
    """Each output's RMSE over its standard deviation."""
    errors = np.sqrt(np.mean((np.asarray(predicted) - measured) ** 2, axis=(0, 1)))
    return (100 * errors / measured.std(axis=(0, 1))).tolist()


def mirror(folder):
    u, y = steady_states(folder / "fsm_300mV_train.npz")
    test_u, test_y = steady_states(folder / "fsm_300mV_test.npz")
    fitted, seconds = timed_fit((3, 32, 3), u, y, seed=0, periodic=True)
    title = f"Steering mirror, 32 units, fitted in {seconds:.0f} CPU seconds"
    print_header(title, "Error, %", "Output 0", "Output 1", "Output 2", "Mean")
    rows = {
        "Training": percentages(fitted.predictions, y),
        "Test": percentages(je.periodic_orbit(fitted.model, test_u).outputs, test_y),
    }
    for name, errors in rows.items():
        print_row(name, *errors, float(np.mean(errors)))


def oscillator(samples, rng):
    """A hardening spring under coloured noise, and its position with noise of 1% of its spread."""
    u = scipy.signal.lfilter([0.05], [1, -0.5], rng.normal(size=samples))
    y, speed, position = np.empty(samples), 0.0, 0.0
    for k, force in enumerate(u):
        speed = 0.8 * speed - 0.25 * position - 0.3 * position**3 + force
        y[k] = position = position + speed
    return u[:, None], (y + 0.01 * y.std() * rng.normal(size=samples))[:, None]


def long_record(lengths=(4096, 65_000)):
    rng = np.random.default_rng(0)
    (u, y), (test_u, test_y) = oscillator(65_000, rng), oscillator(20_000, rng)
    print_header("A long record, 8 units", "Samples", "Test error, %", "CPU seconds")
    for length in lengths:
        fitted, seconds = timed_fit((1, 8, 1), u[:length], y[:length], seed=0)
        errors = (fitted.model(test_u)[0] - test_y)[100:]
        print_row(length, float(100 * np.sqrt(np.mean(errors**2)) / test_y.std()), seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("systems", nargs="*", default=SYSTEMS, help=", ".join(SYSTEMS))
    parser.add_argument("--seeds", type=int, default=11, help="how many fits of the tanks")
    parser.add_argument("--float64", action="store_true", help="in place of JAX's default")
    arguments = parser.parse_args()
    if unknown := set(arguments.systems) - set(SYSTEMS):
        parser.error(f"the systems are {', '.join(SYSTEMS)}, not {', '.join(unknown)}")
    if "JAXELMAN_DATA" not in os.environ:
        parser.error("set JAXELMAN_DATA to the folder that holds the data")
    folder = Path(os.environ["JAXELMAN_DATA"])
    jax.config.update("jax_enable_x64", arguments.float64)
    if "tanks" in arguments.systems:
        tanks(folder, arguments.seeds)
    if "mirror" in arguments.systems:
        mirror(folder)
    if "long" in arguments.systems:
        long_record()


if __name__ == "__main__":
    main()
