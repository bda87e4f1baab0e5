"""The values in a model file, read as numbers, matrices and names."""

import difflib
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ..models.activations import Activation, ActivationsLike
from .numbers import parse_number

Shape = ParamSpec("Shape")
Read = TypeVar("Read")

# What publications and other tools call our keys. These are suggested, never assumed.
_USUAL_NAMES = {
    "u": "inputs",
    "tau": "delays",
    "i": "bias",
    "a": "decay",
    "bias": "hidden_bias",
    "y_tilde": "output_bias",
    "from": "source",
    "to": "target",
}
_ACTIVATION_SYNONYMS = {
    "logistic": "sigmoid",
    "linear": "identity",
    "tansig": "tanh",
    "logsig": "sigmoid",
    "purelin": "identity",
    "poslin": "relu",
    "satlins": "saturating",
}


class Entries:
    """One table of a file. Every error names the key, after `prefix`, and says what to write.

    A key may be in any case, and with any mark between its words.
    """

    def __init__(self, values: dict[str, Any], prefix: str = ""):
        self.values, self.prefix = values, prefix

    def __contains__(self, key: str) -> bool:
        return _folded(key) in map(_folded, self.values)

    def __getitem__(self, key: str) -> Any:
        if key in self.values:  # the names of layers may differ in case alone
            return self.values[key]
        return {_folded(given): value for given, value in self.values.items()}[_folded(key)]

    def expect(self, required: Sequence[str], optional: Sequence[str]) -> None:
        """Raise if a key is unknown or missing."""
        known = [*required, *optional]
        spellings = {}
        for key in self.values:
            if _folded(key) not in map(_folded, known):
                raise ValueError(f"the key {self.prefix}{key} is unknown; {self._cure(key, known)}")
            if (first := spellings.setdefault(_folded(key), key)) != key:
                cure = self._cure(key, known)
                raise ValueError(f"{self.prefix}{first} and {key} are the same key; {cure}")
        for key in required:
            if key not in self:
                raise ValueError(
                    f"the key {self.prefix}{key} is missing; add it, as this needs "
                    + ", ".join(required)
                )

    def optional(
        self,
        read: Callable[Concatenate[str, Shape], Read],
        key: str,
        *shape: Shape.args,
        **sides: Shape.kwargs,
    ) -> Read | None:
        """What one of the methods below reads, or None if the key is left out."""
        return read(key, *shape, **sides) if key in self else None

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self:
            return default
        array = self.array(key)
        if array.size != 1:
            raise self._wrong_shape(key, array, "one number")
        return array.item()

    def whole(self, key: str, default: int | None = None) -> int:
        """A whole number, which MATLAB stores as a float."""
        return as_whole(self.prefix + key, self.number(key, default))

    def vector(self, key: str, size: int | None = None, default: float | None = None) -> np.ndarray:
        """A list, a row or a column. If `size` is known, one number stands for all entries."""
        array = np.array(default) if default is not None and key not in self else self.array(key)
        flat = array.size == max(array.shape, default=1)
        if not flat or (size and array.size not in (1, size)):
            count = f"one number or a list of {size}" if size else "a list of numbers"
            raise self._wrong_shape(key, array, count)
        return np.broadcast_to(array.ravel(), size or array.size)

    def matrix(self, key: str, rows: int | None = None, columns: int | None = None) -> np.ndarray:
        """A matrix. One that has a single row or column may be written flat."""
        given = self.array(key)
        choices = [given] if given.ndim >= 2 else [given.reshape(1, -1), given.reshape(-1, 1)]

        def fits(shape: tuple[int, ...]) -> bool:
            return len(shape) == 2 and rows in (None, shape[0]) and columns in (None, shape[1])

        for array in choices:
            if fits(array.shape):
                return array
        sides = [_count(rows, "row"), _count(columns, "column")]
        wanted = "a matrix with " + " and ".join(side for side in sides if side)
        cure = "; transpose it" if fits(given.shape[::-1]) else ""
        raise self._wrong_shape(key, given, wanted + cure)

    def square(self, key: str) -> np.ndarray:
        array = np.atleast_2d(self.array(key))
        if array.shape != (len(array),) * 2:
            raise self._wrong_shape(key, array, "one square matrix, as a list of rows")
        return array

    def array(self, key: str) -> np.ndarray:
        """Finite numbers of any shape, in float64."""
        name = self.prefix + key
        array = _numbers(name, self[key])
        if not array.size:
            raise ValueError(f"{name} is empty; give it at least one number")
        if not (finite := np.isfinite(array)).all():
            index = np.unravel_index(finite.argmin(), array.shape)
            place = "".join(f"[{i}]" for i in index)
            raise ValueError(f"{name}{place} is {array[index]}; replace it with a finite number")
        return array

    def text(self, key: str, default: str = "") -> str:
        return _text(self.prefix + key, self[key] if key in self else default)

    def activation(self, key: str, default: str) -> ActivationsLike:
        """One activation, or a list with one for each neuron."""
        value = _plain(self[key] if key in self else default)
        items = value if isinstance(value, list) else [value]
        kinds = [_activation(self.prefix + key, item) for item in items]
        return kinds[0] if len(kinds) == 1 else kinds

    def table(self, key: str) -> "Entries":
        return _as_table(self.prefix + key, self[key])

    def tables(self, key: str) -> list["Entries"]:
        """A list of tables. NumPy files number them, and MATLAB squeezes a list of one."""
        value = self[key]
        if isinstance(value, dict) and all(isinstance(item, dict) for item in value.values()):
            items = value.items()
        else:
            items = enumerate(value if isinstance(value, list) else [value])
        return [_as_table(f"{self.prefix}{key}[{index}]", item) for index, item in items]

    def _cure(self, key: str, known: list[str]) -> str:
        unused = {name.lower(): name for name in known if name not in self}
        guesses = difflib.get_close_matches(key.lower(), unused) + [_USUAL_NAMES.get(key.lower())]
        if guess := next((guess for guess in guesses if guess in unused), None):
            return f"did you mean {unused[guess]}?"
        return f"remove it, as the keys here are {', '.join(known)}"

    def _wrong_shape(self, key: str, array: np.ndarray, wanted: str) -> ValueError:
        found = f"has shape {array.shape}" if array.ndim else "is one number"
        return ValueError(f"{self.prefix}{key} {found}, but it must be {wanted}")


def as_whole(name: str, number: float) -> int:
    if number != int(number):
        raise ValueError(f"{name} is {number}, but it must be a whole number")
    return int(number)


def _folded(key: str) -> str:
    return re.sub(r"[-_ ]", "", key).casefold()


def _count(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}" if count else ""


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _numbers(name: str, value: object) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.astype(float)
    value = _plain(value)
    if not isinstance(value, list):
        return np.array(_number(name, value))
    rows = [_numbers(f"{name}[{index}]", item) for index, item in enumerate(value)]
    for index, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"{name} is ragged: {name}[{index}] is {_extent(row)} and {name}[0] is "
                f"{_extent(rows[0])}; give every row the same length"
            )
    return np.array(rows)


def _extent(row: np.ndarray) -> str:
    return f"a list of {len(row)}" if row.ndim else "a number"


def _number(name: str, value: object) -> float:
    try:
        return parse_number(str(value))
    except ValueError:
        shown = reprlib.repr(value)
        raise ValueError(f'{name} is {shown}; write a number such as 0.5 or "1/3"') from None


def _text(name: str, value: object) -> str:
    value = _plain(value)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(value, str | bytes):
        raise ValueError(f"{name} is {reprlib.repr(value)}; write a name in quotes")
    return (value.decode() if isinstance(value, bytes) else value).strip()


def _activation(name: str, value: object) -> str | Activation:
    """A name, or a table with the arguments of `Activation.from_named`."""
    if not isinstance(value, dict):
        text = _text(name, value).lower()
        return _ACTIVATION_SYNONYMS.get(text, text)
    table = _as_table(name, value)
    table.expect(("name",), ("gain", "shift", "scale", "offset"))
    terms = {key: table.vector(key) for key in ("gain", "shift", "scale") if key in table}
    base: Any = _activation(f"{name}.name", table.text("name"))
    try:
        return Activation.from_named(base, **terms, offset=table.number("offset", 0.0))
    except ValueError as error:
        raise ValueError(f"in {name}, {error}") from None


def _as_table(name: str, value: object) -> Entries:
    if not isinstance(value, dict):
        raise ValueError(
            f"{name} is {reprlib.repr(_plain(value))}, but it must be a table of keys; "
            "`jaxelman template layered` shows the form"
        )
    return Entries(value, f"{name}.")
