"""Time `characteristic_roots` beside tdscontrol, then `equilibria` and the proofs.

python -m benchmarks.roots [roots] [equilibria] [orbits] [contraction]
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special

import jaxelman as je

from .timing import best_times, print_header, print_row, run_tables

COUNT = 10


def linear_cases():
    """Name, gains, delays and decay of each linear network."""
    rng = np.random.default_rng(0)
    for delay in (1, 50, 200, 1000):
        yield f"x' = -x - 2 x(t - {delay})", np.array([[-2.0]]), delay, 1.0
    for size, delay in ((5, 1), (5, 20), (30, 1), (30, 5)):
        yield f"{size} neurons, delay {delay}", dense(rng, size, 1.5), delay, 1.0
    for size, longest in ((5, 2), (5, 20), (15, 2)):
        delays = rng.uniform(0.2, 1, (size, size)) * longest
        yield f"{size} neurons, {size**2} delays to {longest}", dense(rng, size, 1.5), delays, 1.0
    yield "2 saturated neurons, delay 10", dense(rng, 2, 1e-7), 10, 1.0
    yield "x' = -x + y(t - 50), y' = -y", np.array([[0, 1.0], [0, 0]]), 50, 1.0


def dense(rng, size, gain):
    return rng.normal(size=(size, size)) * gain / np.sqrt(size)


def exact_roots(gains, delay, decay):
    """With one delay and one decay, Lambert's W gives every root."""
    branches = 2j * np.pi * np.arange(-999, 1000)
    found = [
        scipy.special.wrightomega(np.log(gain * delay + 0j) + decay * delay + branches) / delay
        if gain
        else np.zeros(1)
        for gain in np.linalg.eigvals(gains)
    ]
    return np.concatenate(found) - decay


def agreement(found, truth, left):
    """Whether the roots right of a line are the true ones, to six digits."""
    found, truth = (np.asarray(z)[np.real(z) > left] for z in (found, truth))
    if len(found) != len(truth):
        return f"{len(found)} for {len(truth)}"
    error = abs(found[:, None] - truth).min(0).max()
    return "right" if error < 1e-6 else f"off by {error:.0e}"


def roots():
    import tdscontrol

    print_header(
        f"The {COUNT} rightmost roots and the number of unstable ones",
        *(
            "network",
            "unstable",
            "jaxelman ms",
            "tdscontrol ms",
            "× tdscontrol",
            "jaxelman's list",
            "tdscontrol's list",
        ),
    )
    for name, gains, delays, decay in linear_cases():
        size = len(gains)
        network = je.DelayedNetwork.from_weights(gains, delays, decay, activation="identity")
        ours = je.characteristic_roots(network, np.zeros(size), COUNT)
        # tdscontrol lists all roots right of a line, so it gets the line for the same answer.
        longer = je.characteristic_roots(network, np.zeros(size), max(COUNT, ours.unstable) + 4)
        parts = np.append(longer.roots.real, -1.5)
        last = parts[min(max(COUNT, ours.unstable), len(ours.roots) + ours.unstable) - 1]
        left = (last + parts[parts < last - 1e-12][0]) / 2
        lags = np.unique(delays)
        matrices = [-decay * np.eye(size), *(gains * (delays == lag) for lag in lags)]
        system = tdscontrol.tds([np.asfortranarray(m) for m in matrices], [0.0, *map(float, lags)])
        theirs = tdscontrol.roots(system, left)
        times = best_times(
            {
                "ours": lambda n=network, s=size: je.characteristic_roots(n, np.zeros(s), COUNT),
                "theirs": lambda system=system, left=left: tdscontrol.roots(system, left),
            },
            budget=1.0,
        )
        known = np.ndim(delays) == 0
        truth = exact_roots(gains, delays, decay) if known else longer.roots
        print_row(
            name,
            ours.unstable,
            1e3 * times["ours"],
            1e3 * times["theirs"],
            times["theirs"] / times["ours"],
            agreement(longer.roots, truth, left) if known else "reference",
            agreement(theirs, truth, left),
        )


def strong_pairs(pairs, rng):
    weights = np.zeros((2, pairs, 2, pairs))
    weights[0, :, 1], weights[1, :, 0] = 3 * np.eye(pairs) + 0.05 * rng.normal(
        size=(2, pairs, pairs)
    )
    weights = weights.reshape(2 * pairs, -1)
    delays, bias = rng.uniform(0.4, 2, weights.shape), 0.05 * rng.normal(size=2 * pairs)
    return je.MAM.from_weights(weights, delays, (pairs, pairs), bias=bias)


def equilibria():
    rng = np.random.default_rng(0)
    networks = {f"{2 * k} neurons in {k} strong pairs": strong_pairs(k, rng) for k in (2, 6, 8)}
    for size in (8, 12):
        networks[f"{size} dense neurons, gain 2"] = je.DelayedNetwork.from_weights(
            dense(rng, size, 2), rng.uniform(0.4, 2, (size, size))
        )
    print_header(
        "equilibria, with stability verdicts",
        *("network", "equilibria", "stable", "complete", "boxes", "seconds"),
    )
    for name, network in networks.items():
        found = je.equilibria(network, progress=False)
        time = best_times({name: lambda n=network: je.equilibria(n, progress=False)}, 2)[name]
        print_row(name, len(found), found.stable.sum(), found.complete, found.boxes_examined, time)


def train(seed, network=None, steps=600):
    """A network, by default an Elman one of 32 units, fitted to a driven nonlinear oscillator."""
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.normal(size=(16, 100, 1)), np.zeros((16, 102, 1))
    for k in range(100):
        before, now = outputs[:, k], outputs[:, k + 1]
        outputs[:, k + 2] = 1.6 * now - 0.8 * before - 0.3 * np.tanh(now) ** 3 + 0.2 * inputs[:, k]
    network = je.Elman(1, 32, 1, key=jax.random.key(seed)) if network is None else network
    params, rest = eqx.partition(network, je.trainable(network))
    optimiser = optax.adam(1e-2)

    def update(carry, _):
        params, state = carry
        grads = jax.grad(
            lambda p: jnp.mean((eqx.combine(p, rest)(inputs)[0] - outputs[:, 2:]) ** 2)
        )
        updates, state = optimiser.update(grads(params), state)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(update, (params, optimiser.init(params)), length=steps)
    return eqx.combine(params, rest)


def orbits():
    columns = "ρ(A)", "`certify`'s factor", "N", "attracting", "error bound", "basin", "factor"
    print_header("certify_orbit on a trained network of 32 units", *columns, "seconds")
    network = train(0)
    radius, overall = abs(np.linalg.eigvals(network.A)).max(), je.certify(network).contraction
    for period in (64, 1000):
        inputs = np.random.default_rng(period).normal(size=(period, 1))
        prove = partial(je.certify_orbit, network, inputs, je.periodic_orbit(network, inputs))
        proof, taken = prove(), best_times({"": prove}, 2)[""]
        numbers = proof.error_bound, proof.basin_radius, proof.contraction, taken
        print_row(float(radius), overall, period, proof.attracting, *numbers)


def contraction():
    print_header(
        "certify and contraction for Elman networks, in ms",
        *("units", "networks", "`certify`", "`contraction`", "its gradient", "`signed=False`"),
    )
    gradient = jax.jit(jax.grad(lambda network: je.contraction(network).sum()))
    for size, count in ((128, 1), (8, 200)):
        A = np.random.default_rng(0).normal(size=(count, size, size)) / size**0.5 / 3
        network = je.Elman.from_weights(A, np.ones((size, 1)), alpha=0.3)
        calls = je.certify, je.contraction, gradient, partial(je.contraction, signed=False)
        times = best_times({call: partial(call, network) for call in calls}, budget=0.5)
        print_row(size, count, *(1e3 * time for time in times.values()))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    run_tables(roots, equilibria, orbits, contraction)
