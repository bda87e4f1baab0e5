"""Capacity against noise for both rules of `memorize`, and the time of a recall.

Run `python -m benchmarks.memory`, or name one part: `capacity` or `speed`.
"""

import warnings

import jax
import numpy as np

import jaxelman as je

from .timing import best_times, print_header, print_row, run_tables

FIELDS, SIZE, CUES, MEMORIES = 3, 64, 48, 2
FLIPS = 0, 7, 13, 16
COUNTS = {"hebbian": (8, 16, 24), "projection": (16, 32, 48, 64)}


def noisy_cues(parts, flips, rng):
    """Cues that go round the stored parts, each with exactly `flips` neurons flipped."""
    wanted = np.arange(CUES) % len(parts)
    signs = np.tile(np.where(np.arange(SIZE) < flips, -1, 1), (CUES, 1))
    return parts[wanted] * rng.permuted(signs, axis=1), wanted


def shares(rule, count, seed):
    """The share of exact recalls at each noise, and that of the patterns which are proved."""
    rng = np.random.default_rng(seed)
    patterns = rng.choice([-1, 1], (FIELDS, count, SIZE))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        memory = je.memorize(patterns, rule=rule)
    exact = []
    for flips in FLIPS:
        cues, wanted = noisy_cues(patterns[0], flips, rng)
        recalled = je.recall(memory, [cues, None, None])
        exact.append(np.mean(recalled.success & (recalled.index == wanted)))
    return [*exact, memory.certify_patterns().stable.mean()]


def capacity():
    noises = (f"{flips / SIZE:.0%} flipped" for flips in FLIPS)
    print_header("Exact recalls, %", "Rule", "Triples", *noises, "Proved")
    for rule, counts in COUNTS.items():
        for count in counts:
            means = np.mean([shares(rule, count, seed) for seed in range(MEMORIES)], axis=0)
            print_row(rule, count, *(f"{100 * mean:.0f}" for mean in means))


def speed():
    rng = np.random.default_rng(0)
    patterns = rng.choice([-1, 1], (FIELDS, 24, SIZE))
    memory, (cues, _) = je.memorize(patterns), noisy_cues(patterns[0], 7, rng)
    varied = je.memorize(patterns, rng.uniform(0.5, 1.5, memory.W.shape))
    calls = {
        "`recall`, one cue": lambda: je.recall(memory, [cues[0], None, None]),
        "`recall`, one cue, a delay for each link": lambda: je.recall(
            varied, [cues[0], None, None]
        ),
        "`certify_patterns`": memory.certify_patterns,
    }
    print_header("24 triples", "Call", "ms")
    for name, time in best_times(calls).items():
        print_row(name, 1e3 * time)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    run_tables(capacity, speed)
