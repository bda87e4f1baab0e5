"""The conditions that certificates list, and how they print."""

import dataclasses
import decimal
import math
from collections.abc import Mapping

import numpy as np

# Of more margins than this only the least is printed, and larger matrices are not printed.
_MARGINS_SHOWN, _LARGEST_MATRIX_SHOWN = 6, 4


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Condition:
    """One hypothesis of a theorem.

    Attributes:
        statement: What it asks.
        holds: True if it is proved. False means not proved.
        margins: Lower bounds on the numbers that must be positive. A negative one says how far the
            condition is from holding.
        note: More about the outcome, such as why it is not proved.
        matrix: The matrix that it is about, if any, in floating point.
        inverse: That matrix's inverse, if it is known to have one.

    Example:
        ```python
        columns = je.certify(je.Elman.from_weights([[0.75]], [[1.0]])).conditions["A4"]
        assert columns.holds and np.allclose(columns.margins, 0.25)
        ```
    """

    statement: str
    holds: bool
    margins: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    note: str = ""
    matrix: np.ndarray | None = None
    inverse: np.ndarray | None = None

    @classmethod
    def from_margins(cls, statement: str, margins: np.ndarray, note: str = "") -> "Condition":
        """The condition that all of `margins` are positive."""
        return cls(statement, bool(np.all(margins > 0)), margins, note)

    def __repr__(self) -> str:
        margins = self.margins.ravel()
        if len(margins) > _MARGINS_SHOWN:
            shown = f"least margin {margins.min():.4g} of {len(margins)}"
        else:
            shown = f"{'margins' if len(margins) > 1 else 'margin'} {numbers(margins)}"
        details = [self.statement, shown if len(margins) else "", self.note]
        lines = [f"{verdict(self.holds):12}" + "; ".join(filter(None, details))]
        if self.matrix is None or self.inverse is None:
            return lines[0]
        if len(self.matrix) <= _LARGEST_MATRIX_SHOWN:
            for index, rows in enumerate(zip(self.matrix, self.inverse, strict=True)):
                left, right = ("".join(f"{x:z9.4f}" for x in row) for row in rows)
                lines.append(f"{'':12}{left}  {'' if index else 'has inverse':11}{right}")
        return "\n".join(lines)


def verdict(proved: bool) -> str:
    return "proved" if proved else "not proved"


def numbers(values: np.ndarray, most: int | None = None) -> str:
    """Print the first `most` values."""
    shown = [f"{value:.4g}" for value in values[:most]]
    return ", ".join(shown if len(shown) == len(values) else [*shown, "..."])


def at_most(bound: float, digits: int = 6) -> str:
    """Print an upper bound so that it still is one."""
    return _rounded(bound, digits, decimal.ROUND_CEILING)


def at_least(bound: float, digits: int = 3) -> str:
    """Print a lower bound so that it still is one."""
    return _rounded(bound, digits, decimal.ROUND_FLOOR)


def _rounded(value: float, digits: int, rounding: str) -> str:
    if math.isfinite(value):
        value = float(decimal.Context(digits, rounding).create_decimal(float(value)))
    return f"{value:.{digits}g}"


def report(title: str, *sections: Mapping[str, object] | str) -> str:
    """A title above groups of labelled rows. Empty rows and groups are left out.

    A string is the heading of the group that follows it.
    """
    blocks, heading = [], []
    for section in sections:
        if isinstance(section, str):
            heading = [f"  {section}"]
            continue
        rows = {label: str(text) for label, text in section.items() if str(text)}
        width = max(map(len, rows), default=0) + 2
        lines = (
            f"  {'' if index else label:{width}}{line}".rstrip()
            for label, text in rows.items()
            for index, line in enumerate(text.split("\n"))
        )
        blocks.append("\n".join([*heading, *lines]) if rows else "")
        heading = []
    return (title + "\n" + "\n\n".join(filter(None, blocks))).rstrip()
