import numpy as np
import pytest
import scipy.linalg  # noqa: F401  so that its BLAS is loaded before the limits are set
import threadpoolctl

from jaxelman.batching.batches import Batch
from jaxelman.batching.hardware.blas import with_one_blas_thread


def threads():
    libraries = threadpoolctl.ThreadpoolController().select(internal_api="openblas").info()
    return {library["num_threads"] for library in libraries}


def test_blas_has_one_thread_until_the_last_call_ends_however_it_ends():
    small, large = (Batch.of(matrix=(np.eye(n), 2)) for n in (64, 1000))

    def nested():
        assert with_one_blas_thread(small, threads) == threads() == {1}
        raise KeyboardInterrupt

    with threadpoolctl.threadpool_limits(2, "blas"):
        if threads() != {2}:
            pytest.skip("there is no threaded OpenBLAS")
        with pytest.raises(KeyboardInterrupt):
            with_one_blas_thread(small, nested)
        assert with_one_blas_thread(large, threads) == threads() == {2}
