"""Measured records: of one length or of several, and with NaN for outputs that are missing."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ...core.checks import as_argument, require


class Record(NamedTuple):
    """Sequences of one length, on the host."""

    inputs: Float[np.ndarray, "... time r"]
    outputs: Float[np.ndarray, "... time m"]


def is_list_of_records(inputs: Any, in_size: int | None) -> bool:
    """Whether it is a list of sequences that NumPy would not stack as (..., time, r)."""
    if not isinstance(inputs, list | tuple) or not all(np.ndim(x) for x in inputs[:1]):
        return False
    lengths = {len(each) if np.ndim(each) else 0 for each in inputs}
    if len(lengths) != 1:
        return bool(lengths) and 0 not in lengths
    return np.ndim(inputs[0]) == 1 and in_size == 1 and lengths != {1}


def as_record_list(
    inputs: Any, outputs: Any, in_size: int | None, out_size: int | None, dtype: np.dtype
) -> list[Record]:
    """Check one array of sequences, or each of a list. A size of None is that of the first."""
    if not is_list_of_records(inputs, in_size):
        return [_as_record("", inputs, outputs, in_size, out_size, dtype)]
    if not isinstance(outputs, list | tuple | np.ndarray) or len(outputs) != len(inputs):
        raise ValueError(f"inputs lists {len(inputs)} records, so outputs must list as many")
    records = []
    for index, pair in enumerate(zip(inputs, outputs, strict=True)):
        records.append(_as_record(f"[{index}]", *pair, in_size, out_size, dtype))
        in_size, out_size = (array.shape[-1] for array in records[0])
        if max(array.ndim for array in records[-1]) > 2:
            raise ValueError(f"record {index} has batch axes, but (time, channels) was expected")
    return records


def _as_record(
    place: str,
    inputs: Any,
    outputs: Any,
    in_size: int | None,
    out_size: int | None,
    dtype: np.dtype,
) -> Record:
    inputs = _as_rows(f"inputs{place}", inputs, in_size, dtype)
    outputs = _as_rows(f"outputs{place}", outputs, out_size, dtype, gaps=True)
    if inputs.shape[-2] != outputs.shape[-2]:
        raise ValueError(
            f"inputs{place} has {inputs.shape[-2]} rows and outputs{place} has "
            f"{outputs.shape[-2]}, but the same length was expected"
        )
    return Record(inputs, outputs)


def _as_rows(
    name: str, value: Any, channels: int | None, dtype: np.dtype, gaps: bool = False
) -> Float[np.ndarray, "... time channels"]:
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(as_argument(name, value, (), dtype, finite=False))
    array = array[:, None] if array.ndim == 1 and channels in (1, None) else array
    as_argument(name, array, ("time", channels or "channels"), dtype, finite=not gaps)
    require(name, array, lambda array: ~np.isinf(array), f"finite in {dtype}, or NaN if missing")
    return array
