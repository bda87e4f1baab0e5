import gc
import os
import signal

import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)
# A shell starts a background job with Ctrl-C ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile as users do")


def pytest_configure(config):
    if config.getoption("optimised"):
        return
    # Most of the suite's time is compilation, which the optimiser's last passes only lengthen.
    jax.config.update("jax_disable_most_optimizations", True)
    # Each core has a worker of its own, so splitting a program among threads only adds work.
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # the older code generator takes a third less time
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    gc.set_threshold(100_000)  # tracing makes many objects and few cycles


@pytest.fixture
def float32():
    """Run a test under JAX's default precision."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    """Run a test in both precisions, and give it the dtype."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def accelerator(monkeypatch):
    """Run a test under the plan that a GPU gets."""
    monkeypatch.setenv("JAXELMAN_PLAN", "accelerator")
