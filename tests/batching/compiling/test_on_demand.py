import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxelman.batching import plan_name
from jaxelman.batching.compiling.on_demand import update_on_demand


def doubling(traced):
    def double(factor, given, record):
        traced.append(record.dtype)
        return factor * record + given

    @jax.jit
    def until_large(record):
        def update(record):
            return update_on_demand(double, 2, jnp.ones_like(record), record)

        return jax.lax.while_loop(lambda record: record.max() < 10, update, record)

    return until_large


@pytest.mark.skipif(plan_name() != "cpu", reason="only a CPU compiles on demand")
def test_an_update_is_traced_only_once_it_is_needed(precision):
    traced = []
    until_large = doubling(traced)
    assert until_large(np.array([11], precision)) == 11 and not traced
    assert until_large(np.array([1], precision)) == 15 and traced == [precision]


def test_an_exported_program_holds_the_update():
    exported = jax.export.export(doubling([]))(np.ones(1))
    assert "callback" not in exported.mlir_module() and exported.call(np.ones(1)) == 15


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_one_core_does_not_deadlock_or_lose_the_precision():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp
from jaxelman.batching.compiling.on_demand import update_on_demand
square = lambda job, given, record: record @ given
both = lambda a: [update_on_demand(square, None, b, b @ b) for b in (a, -a)]
with jax.enable_x64(True):  # which XLA's threads do not see
    assert jax.jit(both)(jnp.ones((512, 512)))[1][0, 0] == -(512**2)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
