"""Measured records: of one length or of several, and with NaN for outputs that are missing."""

from collections.abc import Iterable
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
    inputs: Any, outputs: Any, in_size: int | None, dtype: np.dtype, is_list: bool
) -> list[Record]:
    """Check one array of sequences, or each of a list, whose first then sets the channels."""
    if not is_list:
        return [_as_record("", inputs, outputs, in_size, None, dtype)]
    if not hasattr(outputs, "__len__") or len(outputs) != len(inputs):
        raise ValueError(f"inputs lists {len(inputs)} records, so outputs must list as many")
    records, out_size = [], None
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


class Table(NamedTuple):
    """Records as arrays of one length, which hold no NaN.

    A shorter record is repeated, and a gap is bridged by a straight line. Neither counts as error,
    but the linear starts and the units can then read the arrays as they are.
    """

    inputs: Float[np.ndarray, "sequences time r"]
    outputs: Float[np.ndarray, "sequences time m"]
    counted: Float[np.ndarray, "sequences time m"]  # the weights, whose mean is 1 where not 0

    @classmethod
    def of(cls, records: list[Record], weights: list[np.ndarray]) -> "Table":
        """Join records, with the weights that `as_sample_weights` gives."""
        time = max(record.inputs.shape[-2] for record in records)

        def joined(arrays: Iterable[np.ndarray], mode: Any) -> np.ndarray:
            stacks = (array.reshape(-1, *array.shape[-2:]) for array in arrays)
            padded = [np.pad(x, ((0, 0), (0, time - x.shape[1]), (0, 0)), mode) for x in stacks]
            return np.concatenate(padded)

        counted = joined(weights, "constant")
        if not (known := counted.any((0, 1))).all():
            raise ValueError(
                f"output channel {known.argmin()} has no data: each entry is NaN or has weight 0"
            )
        pairs = zip(records, weights, strict=True)
        outputs = joined((np.where(w > 0, each.outputs, np.nan) for each, w in pairs), "wrap")
        return cls(
            joined((record.inputs for record in records), "wrap"),
            _bridged(outputs),
            counted / counted[counted > 0].mean(),
        )


def as_sample_weights(weights: Any, records: list[Record], is_list: bool) -> list[np.ndarray]:
    """The weight of each entry of each record's outputs, which is 0 where one is missing."""
    given = weights if is_list and weights is not None else [weights] * len(records)
    if not hasattr(given, "__len__") or len(given) != len(records):
        raise ValueError(f"inputs lists {len(records)} records, so weights must list as many")
    found = []
    for index, (weight, (_, outputs)) in enumerate(zip(given, records, strict=True)):
        name = f"weights[{index}]" if is_list else "weights"
        weight = np.asarray(as_argument(name, 1 if weight is None else weight, (), outputs.dtype))
        require(name, weight, lambda weight: weight >= 0, "zero or more")
        if weight.shape in (outputs.shape[:-1], outputs.shape[-2:-1]):
            weight = weight[..., None]
        try:
            weight = np.broadcast_to(weight, outputs.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {weight.shape}, but one for each row of outputs or for each "
                f"entry of {outputs.shape} was expected"
            ) from None
        found.append(np.where(np.isnan(outputs), 0, weight))
    return found


def _bridged(outputs: Float[np.ndarray, "sequences time m"]) -> np.ndarray:
    """Without NaN. A sequence that lacks a whole channel gets that channel's mean."""
    gaps, means, steps = np.isnan(outputs), np.nanmean(outputs, (0, 1)), np.arange(outputs.shape[1])
    for index, channel in np.argwhere(gaps.any(1)):
        values, known = outputs[index, :, channel], ~gaps[index, :, channel]
        values[:] = np.interp(steps, steps[known], values[known]) if known.any() else means[channel]
    return outputs
