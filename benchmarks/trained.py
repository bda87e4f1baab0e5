"""The fixed points of a trained GRU, against Adam in PyTorch and Levenberg-Marquardt in JAX.

Run `python -m benchmarks.trained`, with JAXELMAN_DATA naming the folder of flip_flop_gru64.npz.
"""

import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxelman as je

from .timing import best_times, pin_to_one_core, print_header, print_row

STARTS, NOISE = 1024, 0.1
NEAR = 0.05  # a rival has found a point once a start is this near it in every entry
BUDGET = 15  # seconds for each rival


def run_states(net, rng):
    pulses = (rng.random((64, 100, 3)) < 0.05) * rng.choice([-1.0, 1.0], (64, 100, 3))
    states = rng.choice(np.asarray(net.states(pulses)).reshape(-1, 64), STARTS, replace=False)
    return (states + NOISE * rng.normal(size=states.shape)).astype(np.float32)


def adam(weights, starts):
    """Yield the states after each 200 steps of Adam on the squared speed."""
    cell = torch.nn.GRUCell(3, 64).requires_grad_(False)
    for name, array in cell.named_parameters():
        array.copy_(torch.tensor(next(w for k, w in weights.items() if k.endswith(f"{name}_l0"))))
    states, u = torch.tensor(starts, requires_grad=True), torch.zeros(len(starts), 3)
    optimiser = torch.optim.Adam([states], 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9997)
    while True:
        yield states.detach().numpy()
        for _ in range(200):
            optimiser.zero_grad()
            (cell(u, states) - states).square().sum().backward()
            optimiser.step()
            schedule.step()


def marquardt(net, starts):
    """Yield the states after each 10 iterations of a vmapped Levenberg-Marquardt."""

    def residual(state):
        return net.step(state, jnp.zeros(3))[0] - state

    def iterate(_, carry):
        state, damping = carry
        r, J = residual(state), jax.jacfwd(residual)(state)
        factors = jax.scipy.linalg.cho_factor(J.T @ J + damping * jnp.eye(len(r)))
        trial = state - jax.scipy.linalg.cho_solve(factors, r @ J)
        better = jnp.sum(residual(trial) ** 2) < r @ r
        return jnp.where(better, trial, state), damping * jnp.where(better, 1 / 3, 4)

    carry = starts, np.full(len(starts), 0.01, np.float32)
    advance = jax.jit(jax.vmap(lambda *carry: jax.lax.fori_loop(0, 10, iterate, carry)))
    advance = advance.lower(*carry).compile()
    while True:
        yield np.asarray(carry[0])
        carry = advance(*carry)


def best_list(rival, points):
    """The most points that a rival had found, and the seconds that it took to first have them."""
    best, total = (0, 0.0), 0.0
    next(rival)
    while total < BUDGET and best[0] < len(points):
        start = time.process_time()
        states = next(rival)
        total += time.process_time() - start
        count = sum(abs(states - point).max(1).min() < NEAR for point in points)
        best = (count, total) if count > best[0] else best
    return best


def main():
    if "JAXELMAN_DATA" not in os.environ:
        sys.exit("set JAXELMAN_DATA to the folder that holds the data")
    weights = dict(np.load(Path(os.environ["JAXELMAN_DATA"]) / "flip_flop_gru64.npz"))
    net = je.from_torch(weights, readout="fc")
    starts = run_states(net, np.random.default_rng(0))
    points = je.fixed_points(net, np.zeros(3), starts).points
    call = {"ours": lambda: je.fixed_points(net, np.zeros(3), starts).points}
    ours = best_times(call, 3, clock=time.process_time)["ours"]
    print_header(
        "A GRU of 64 units, 1,024 starts",
        "Method",
        "Fixed points",
        "Seconds",
        "Time over jaxelman's",
    )
    print_row("`fixed_points`", len(points), ours, 1.0)
    rivals = {
        "Levenberg-Marquardt under `vmap`": marquardt(net, starts),
        "Adam in PyTorch": adam(weights, starts),
    }
    for name, rival in rivals.items():
        count, taken = best_list(rival, points)
        print_row(name, count, taken, taken / ours)


if __name__ == "__main__":
    pin_to_one_core()
    torch.set_num_threads(1)
    main()
