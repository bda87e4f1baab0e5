"""Read a table of numbers as spreadsheets, pandas, NumPy and MATLAB write it."""

import csv
import re
import reprlib

from .entries import is_number, parse_number

# A missing value, a spreadsheet's error or a spoilt number. No header looks like these.
_FAULTY_VALUE = re.compile(r"(n/?a|null|none|#[\w/]+[!?]|#n/a)$|(.*\s)?\W*\d+[.,]\d", re.IGNORECASE)

Rows = dict[int, list[str]]  # by line number


def read_table(text: str) -> list[list[float]]:
    """The rows of numbers below any title and header."""
    rows = _cells(text)
    first = next((line for line, row in rows.items() if _is_data(row)), len(text) + 1)
    header = max((line for line, row in rows.items() if line < first and any(row)), default=0)
    data = {line: row for line, row in rows.items() if line > header}
    if not any(row[-1] for row in data.values()):  # each line ends with a delimiter
        data = {line: row[:-1] or row for line, row in data.items()}
    if not header and _may_be_numbered_header(*data.values()):
        raise ValueError(
            f"line {first} could be data, or the column numbers that pandas writes; delete it if "
            "it is a header, and otherwise write its 0 as 0.0"
        )
    if header and not rows[header][0] and any(rows[header][1:]):  # the rows are labelled
        data = {line: row[1:] for line, row in data.items()}
    return [[_number(line, cell) for cell in row] for line, row in data.items()]


def _cells(text: str) -> Rows:
    lines = {
        number: line.strip(" ")
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip() and not line.lstrip().startswith(("# ", "%"))
    }
    last = next((line for line in reversed(lines.values()) if re.search(r"\d", line)), "")
    delimiter = next((mark for mark in ";\t," if mark in last), " ")
    rows = {}
    for number, line in lines.items():
        try:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"line {number} is not a row of numbers ({error})") from None
        if delimiter == ";":  # spreadsheets part cells so where the comma is the decimal mark
            row = [cell.replace(",", ".") for cell in row]
        if any(row) or len(row) == 1:
            rows[number] = [cell.strip() for cell in row]
    return rows


def _is_data(row: list[str]) -> bool:
    """Whether a row is past any title and header. One with a mistake must not pass for those."""
    is_pandas_header = len(row) > 1 and row == ["", *map(str, range(len(row) - 1))]
    return not is_pandas_header and any(is_number(x) or _FAULTY_VALUE.match(x) for x in row)


def _may_be_numbered_header(*rows: list[str]) -> bool:
    """Whether the only whole numbers are a first row that counts from 0."""
    below = [cell for row in rows[1:] for cell in row]
    is_float = (re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?e[-+]\d+)", cell) for cell in below)
    return bool(below) and rows[0] == [*map(str, range(len(rows[0])))] and all(is_float)


def _number(line: int, cell: str) -> float:
    try:
        return parse_number(cell)
    except ValueError:
        raise ValueError(
            f"line {line} holds {reprlib.repr(cell)}; write a number such as 0.5 or 1/3, or start "
            "a line of text with '# '"
        ) from None
