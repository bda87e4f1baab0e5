"""Long calls can be interrupted, and users' code runs as it is now, under the caller's settings."""

import dataclasses
import gc
import os
import signal
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching import jobs
from jaxelman.batching.batches import Batch
from jaxelman.batching.compiling import programs
from jaxelman.dynamics.attractors.regimes import follow
from tests.dynamics.cases import column, ensemble, neuron, residual


@dataclasses.dataclass(frozen=True)
class Countdown(jobs.AbstractJob):
    """Count each member's slices: one in stage 2 for an odd number, and one in stage 1 for even."""

    def cost(self, batch):
        return jobs.Cost(8, 1e6)

    def begin(self, batch):
        left = batch.unpack()["slices"]
        return jobs.Work(0 * left, self.stage_of(left), left + 0)

    def stage_of(self, left):
        return jnp.where(left > 0, 1 + left % 2, jobs.FINISHED)

    @property
    def stages(self):
        def count(stage, batch, work):
            left = work.notes - work.waits_for(stage)
            return jobs.Work(work.answer + work.waits_for(stage), self.stage_of(left), left)

        return tuple(jax.tree_util.Partial(count, stage) for stage in (1, 2))


def test_stages_run_until_no_member_waits():
    def count(slices):
        return jobs.run(Countdown(), Batch.of(slices=(slices, 0)))

    slices = np.arange(7)
    for call in count, jax.jit(count), jax.vmap(count):
        assert_allclose(call(slices), slices)


def interrupt_after_some_slices(monkeypatch):
    """Send a real Ctrl-C once slices are running, and return the list of the slices."""
    slices, check = [], jobs.stop_if_cancelled

    def spy():
        check()
        slices.append(threading.current_thread())
        if len(slices) % 100 == 3:  # again, if it was lost in the garbage collector
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(jobs, "stop_if_cancelled", spy)
    return slices


@pytest.mark.parametrize(
    "endless",
    [
        lambda: jobs.run(Countdown(), Batch.of(slices=(np.full(50, 10**9), 0))),
        lambda: je.lyapunov(neuron(0.5), column(0.1), 10**9),
        lambda: follow(neuron(1.0), column(0.0), np.ones(1), transient=2**28),
    ],
)
def test_ctrl_c_ends_a_call_and_its_threads(monkeypatch, endless):
    slices = interrupt_after_some_slices(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        endless()
    taken = len(slices)
    jobs.run(Countdown(), Batch.of(slices=(np.zeros(50, int), 0)))  # waits for the same threads
    assert len(slices) == taken


def test_short_slices_give_the_same_orbits(monkeypatch, capsys):
    monkeypatch.setattr("jaxelman.batching.plan.SLICE_FLOPS", 10**5)
    A, B, u = ensemble(3, 4, 23, gain=4, seed=2)
    orbit = je.periodic_orbit(je.Elman.from_weights(A, B), u, max_periods=200, progress=True)
    assert 0 < orbit.settled.sum() < 23 and residual(A, B, u, 0, orbit.states).max() < 1e-11
    assert "periodic_orbit" in capsys.readouterr().err


def noisy(key, state, u):
    return 0.5 * state + u + jax.random.normal(key, (3,), state.dtype), state


def test_threads_keep_the_callers_settings_and_take_keys():
    key = jax.random.key(0)
    network = je.from_step(jax.tree_util.Partial(noisy, key), np.zeros(3))
    with jax.threefry_partitionable(False):
        expected = 2 * jax.random.normal(key, (3,))
        states = je.periodic_orbit(network, np.zeros((20_000, 1, 1))).states
    assert_allclose(states[:, 0], np.broadcast_to(expected, (20_000, 3)), atol=1e-10)


def test_a_new_float_in_a_closure_is_used_and_compiles_nothing():
    def exponent(gain):
        network = je.from_step(lambda s, u: (gain * s + u, s), np.zeros(1))
        return je.floquet(network, column(1), je.periodic_orbit(network, column(1))).exponents[0]

    exponent(0.1)
    compiled = programs.program.cache_info().misses
    assert_allclose([exponent(gain) for gain in (0.2, 0.5)], np.log([0.2, 0.5]))
    assert programs.program.cache_info().misses == compiled


def test_a_program_is_freed_when_it_leaves_the_cache():
    first = programs.program(jnp.add, (1,), "first")
    assert first(1) == 2
    first = weakref.ref(first)
    for other in range(programs.program.cache_info().maxsize):
        programs.program(jnp.add, (1,), other)
    gc.collect()
    assert first() is None


@pytest.mark.thorough
def test_debugging_modes_pass_a_healthy_call(float32):
    A, B, u = (part.astype(np.float32) for part in ensemble(2, 2, 3, gain=0.5))

    def loss(A):
        network = je.Elman.from_weights(A, B)
        orbit = je.periodic_orbit(network, u)
        exponents = je.leading_exponent(network, u, orbit), je.lyapunov(network, u, 20)
        return orbit.outputs.sum() + sum(each.sum() for each in exponents)

    with (
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        assert np.isfinite(jax.grad(loss)(A)).all()
        assert np.isfinite(jax.jit(loss)(A))
