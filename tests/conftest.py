import jax
import pytest

jax.config.update("jax_enable_x64", True)
# Most of the suite's time is compilation, which the optimiser's last passes only lengthen.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def float32():
    """Run a test under JAX's default precision."""
    with jax.enable_x64(False):
        yield
