import jax
import jax.numpy as jnp
import pytest

import jaxelman as je
from jaxelman.batching.batches import Batch
from jaxelman.batching.compiling import programs
from jaxelman.batching.hardware.shards import on_own_devices


def test_the_plan_follows_the_variable_and_otherwise_the_default_device(monkeypatch):
    monkeypatch.delenv("JAXELMAN_PLAN", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert je.batching.plan_name() == "accelerator"
    placed = Batch.of(array=(jax.device_put(1.0, jax.devices("cpu")[0]), 0))
    assert on_own_devices(lambda _: je.batching.plan_name(), placed) == "cpu"
    with jax.default_device(jax.devices("cpu")[0]):
        assert je.batching.plan_name() == "cpu"
        monkeypatch.setenv("JAXELMAN_PLAN", "accelerator")
        assert je.batching.plan_name() == "accelerator"
    monkeypatch.setenv("JAXELMAN_PLAN", "gpu")
    with pytest.raises(ValueError, match="JAXELMAN_PLAN is 'gpu'"):
        je.batching.plan_name()


def test_a_program_is_not_reused_under_another_plan(monkeypatch):
    length = programs.bounded_jit()(lambda: jnp.array(len(je.batching.plan_name())))
    for name in "cpu", "accelerator":
        monkeypatch.setenv("JAXELMAN_PLAN", name)
        assert length() == len(name)
