import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxelman.core.checks import (
    as_array,
    as_count,
    as_key,
    as_sequence,
    float_dtype,
    is_concrete,
    require,
)

DOUBLE, SINGLE = np.dtype("float64"), np.dtype("float32")


@pytest.mark.parametrize(
    "values, expected",
    [
        (([1, 2.0], None), DOUBLE),
        ((np.ones(2, int),), DOUBLE),
        ((np.ones(2, SINGLE), 1.0, np.ones(2, int)), SINGLE),
        ((np.ones(2, SINGLE), {"a": np.ones(2)}), DOUBLE),
        ((np.ones(2, "float16"),), SINGLE),
    ],
)
def test_float_arrays_decide_the_dtype(values, expected):
    assert float_dtype(*values) == expected


def test_the_dtype_never_exceeds_the_jax_setting(float32):
    assert float_dtype(np.ones(2)) == float_dtype() == SINGLE


@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
def test_lists_and_arrays_with_batch_axes_are_accepted(convert):
    array = as_array("A", convert([[[1, 2]], [[3, 4]]]), ("n", 2), DOUBLE)
    assert isinstance(array, jax.Array) and array.dtype == DOUBLE
    assert array.tolist() == [[[1, 2]], [[3, 4]]]


def test_an_array_is_not_changed_by_later_writes_to_its_source():
    sources = [np.ones(64) for _ in range(8)]
    arrays = [as_array("A", source, (64,), DOUBLE) for source in sources]
    for source in sources:
        source[:] = 0
    assert np.all(arrays)


@pytest.mark.parametrize(
    "value, error, message",
    [
        ([1, 2], ValueError, r"A has shape \(2,\), but \(\.\.\., n, 2\) was expected"),
        (np.ones((0, 2)), ValueError, r"A has shape \(0, 2\)"),
        ([[1, 2], [3]], ValueError, "A is ragged"),
        ([[1, np.nan]], ValueError, r"A\[0, 1\] is nan"),
        ([[1, 1e300]], ValueError, "finite in float32"),
        ([[1, 1j]], TypeError, "A holds complex128"),
        ([["1", "2"]], TypeError, "real numbers"),
        (None, TypeError, "real numbers"),
    ],
)
def test_bad_arrays_are_named(value, error, message):
    with pytest.raises(error, match=message):
        as_array("A", value, ("n", 2), SINGLE)


def test_inside_jit_constants_are_checked_and_traced_values_pass():
    @jax.jit
    def traced(x):
        assert not is_concrete([1.0, x])
        require("x", x, lambda x: x > 0, "positive")
        return as_array("x", [x, 1.0], (2,), DOUBLE)

    assert traced(-1.0).tolist() == [-1, 1]
    with pytest.raises(ValueError, match="c is nan"):
        jax.jit(lambda: as_array("c", np.nan, (), DOUBLE))()


def test_counts_are_whole_and_large_enough():
    assert as_count("n", np.int64(3)) == 3 and as_count("n", 0, minimum=0) == 0
    with pytest.raises(ValueError, match="n is 0, but it must be at least 1"):
        as_count("n", 0)
    with pytest.raises(TypeError, match="n is 2.0"):
        as_count("n", 2.0)


def test_a_vector_is_a_sequence_only_of_one_channel():
    assert as_sequence("u", [1, 2, 3], ("time", 1), DOUBLE).tolist() == [[1], [2], [3]]
    with pytest.raises(ValueError, match=r"u has shape \(3,\), but \(..., time, 3\)"):
        as_sequence("u", [1, 2, 3], ("time", 3), DOUBLE)


def test_a_key_is_one_key_of_either_kind():
    for key in jax.random.key(0), jax.random.PRNGKey(0):
        assert as_key(key) is key
        with pytest.raises(TypeError, match="key has shape"):
            as_key(jax.random.split(key, 3))
    for seed in 0, None, np.random.default_rng(0):
        with pytest.raises(TypeError, match=r"such as jax.random.key\(0\)"):
            as_key(seed)
