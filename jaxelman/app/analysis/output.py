"""Tables for people, and JSON for programs."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_ROWS, MAX_NEURONS = 40, 8  # about a screen


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Right-aligned columns."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "".join(f"  {cell:>{width}}" for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )


def decimals(values: np.ndarray, places: int = 7) -> np.ndarray:
    """Format numbers alike, with an exponent if fixed places would hide or bloat them."""
    largest = np.max(abs(values), initial=0, where=np.isfinite(values))
    form = f"z.{places}f" if largest == 0 or 1e-3 <= largest < 1e7 else f"z.{places - 1}e"
    return np.vectorize(lambda value: format(value, form), otypes=[object])(values)


def complex_text(z: complex, sign: str = "") -> str:
    if not z.imag:
        return f"{z.real:z.6g}"
    sign = sign or ("-" if z.imag < 0 else "+")
    return f"{z.real:z.6g} {sign} {abs(z.imag):.6g}i"


def omitted(count: int, noun: str) -> str:
    return f"\n  and {count} more {noun}, which --json lists" * (count > 0)


def to_json(value: object) -> str:
    """Strict JSON, in which every float keeps all its digits and one that is not finite is null."""
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case complex():
            return {"re": _plain(value.real), "im": _plain(value.imag)}
        case float() if not math.isfinite(value):
            return None
    return value
