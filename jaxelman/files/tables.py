"""Read a table of inputs as spreadsheets, pandas, R, NumPy and MATLAB write it.

Python's `csv` module cuts the text into cells. This module decides which rows are steps and which
columns are inputs. Where a file can be read in two ways it is refused, with the line and the cure.
"""

import csv
import math
import re
import reprlib
from typing import NamedTuple, NoReturn

import numpy as np
from jaxtyping import Float

from .numbers import is_number, parse_number

# "#N/A" and its kin are a spreadsheet's errors, and "%,V" is a row of units.
_COMMENT = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A|#+(?:$|[,;\t])|[,;\t])|%(?![,;\t]))", re.ASCII)
# What stands in place of a number. No column is named like this.
_SPOILT_VALUE = re.compile(
    r"""(n/?a|nan|nat|null|none|missing|true|false|pi|π|<na>|\#.+|[-–—?.]+)$  # a word or a mark
    | [-+–−=<>~≈$€£'(]*\s*[.,]?\d(?!\w*\s+[^\W\d]{3})  # 02-Jan or <5, but not "1st input"
    | [-+–−=√]                                         # a formula
    | [^\W\d]+\s?[*/^]\s?\d | (sqrt|sin|cos|exp|log)\(-?(\d|pi)  # pi/2 or sqrt(2)
    | (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[-\ ]\d+$  # a number that became a date
    | \w*\s?-?\d*[.,]\d+$                              # "about 0.5", or O.5 with a letter O
    """,
    re.IGNORECASE | re.VERBOSE,
)
_UNIT = r"([\s_]*[(\[/].*|[\s_](in\s)?([mµun]?s|sec\w*|min\w*|h|steps?|index))?"
_TIME = re.compile(rf"(elapsed[\s_])?(time|zeit|date|date[\s_]?time|time[\s_]?stamp){_UNIT}", re.I)
_COUNTER = re.compile(rf"(t|k|n|i|#|no\.?|id|idx|index|row|step|sample|frame|seconds){_UNIT}", re.I)
_ROW_LABELS = re.compile(r"|Unnamed: \d+|Row")  # as pandas, R and MATLAB head them
_INPUT_NAME = re.compile(r"(u|x|inputs?|values?|signal|channel)[\W_]*\w?\W?|[(\[].*[)\]]", re.I)
_DECIMAL_COMMA = re.compile(r"[-+–−]?\d+(,\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_PYTHON_FLOAT = re.compile(r"-?\d+([.,]\d+|([.,]\d+)?e[-+]\d+)")
_THOUSANDS = re.compile(r"[-+–−]?[1-9]\d{0,2}[.,]\d{3}")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def read_table(text: str, columns: int | None) -> Float[np.ndarray, "steps columns"]:
    """The steps below any title and header, without columns of times or of row labels.

    Args:
        text: The file's content.
        columns: How many inputs the network has, if that is known.
    """
    lines = re.split(r"\r*\n|\r", text.removesuffix("\x1a"))  # DOS ends a file with Ctrl-Z
    _require_one_octave_matrix(lines)
    delimiter = _delimiter([line for line in lines if not _COMMENT.match(line)], columns)
    rows = _rows(lines, delimiter)
    first = next((index for index, row in enumerate(rows) if _is_step(row, delimiter)), len(rows))
    headers = _headers(rows[:first], rows[first:], delimiter)
    below = headers[-1].line if headers else 0
    steps = _steps([row for row in rows if row.line > below], headers)
    if not headers:
        _require_no_column_numbers(steps)
        _require_no_second_column(steps, delimiter)
        headers = _commented_header(lines, steps[0].line, delimiter)
    steps = _without_labels(steps, headers, columns)
    _require_one_decimal_mark(steps, delimiter)
    return np.array([[_number(row.line, cell) for cell in row.cells] for row in steps])


def _require_one_octave_matrix(lines: list[str]) -> None:
    """Octave's text format keeps in comments what its numbers mean."""
    kinds = [(n, line[8:]) for n, line in enumerate(lines, 1) if line.startswith("# type: ")]
    if not any(line.startswith("# name: ") for line in lines):
        return
    for index, (line, kind) in enumerate(kinds):
        if index or not re.fullmatch(r"(float |double_)?(matrix|scalar)\s*", kind):
            found = "a second variable" if index else f"a variable of type {kind}"
            raise ValueError(
                f"line {line} starts {found} in Octave's text format; save one full matrix "
                "alone, or write a .mat file with save(file, '-v7')"
            )


def _delimiter(lines: list[str], columns: int | None) -> str:
    """What separates the cells of the last row. A space stands for any run of spaces."""
    lines = [line.strip() for line in lines if line.strip()]
    last = next((line for line in reversed(lines) if re.search(r"\d", line)), "")
    for mark in ";\t|":
        if mark in last:
            return mark
    if any(re.search(r"\d\t[-\d]", line) for line in lines):
        return "\t"  # the last row has empty cells
    numeric = [all(map(_DECIMAL_COMMA.fullmatch, line.split())) for line in lines]
    if any(numeric) and all(numeric[numeric.index(True) :]) and len(last.split()) == columns:
        first = numeric.index(True)
        has_comma_header = first > 0 and "," in re.sub(r'".*"|, ', "", lines[first - 1])
        if not has_comma_header:
            return " "  # any commas are decimal marks
    body = [line for line in lines if line is last or is_number(line.partition(",")[0])]
    return "," if any("," in line for line in body) else " "


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Every row but the comments. A blank line has no cells."""
    kept = [(n, line) for n, line in enumerate(lines, 1) if not _COMMENT.match(line)]
    texts = (line.strip() if delimiter == " " else line.strip(" ") for _, line in kept)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    rows, done = [], 0
    try:
        for cells in reader:
            rows.append(_Row(kept[done][0], [cell.strip() for cell in cells]))
            done = reader.line_num  # a quoted name may span lines
    except csv.Error as error:
        raise ValueError(f"line {kept[done][0]} is not a row of numbers ({error})") from None
    return rows


def _is_value(cell: str) -> bool:
    return is_number(cell.replace(",", "."))


def _is_step(row: _Row, delimiter: str) -> bool:
    """Whether a row holds a number. Where spaces separate cells, a title may hold one too."""
    if not row.filled or _is_pandas_header(row):
        return False
    return (all if delimiter == " " else any)(map(_is_value, row.filled))


def _is_pandas_header(row: _Row) -> bool:
    return len(row.cells) > 1 and row.cells == ["", *map(str, range(len(row.cells) - 1))]


def _headers(above: list[_Row], below: list[_Row], delimiter: str) -> list[_Row]:
    """The last line of text above the numbers, after a row of names if it holds their units.

    A first step with a mistake in it must not pass for either.
    """
    texts = [row for row in above if row.filled]
    if not texts:
        return []
    last, width = texts[-1], len(below[0].filled) if below else 1
    if _is_pandas_header(last):
        return [last]
    # Spaces also separate the words of a title, or of a name such as "Channel 1".
    is_phrase = delimiter == " " and len(last.cells) != width
    names = [" ".join(last.cells)] if is_phrase else last.filled
    is_sentence = len(names) == 1 and len(re.findall(r"[^\W\d]{2,}", names[0])) > 1
    if not is_sentence and any(_is_value(name) or _SPOILT_VALUE.match(name) for name in names):
        _refuse_text(last)
    if len(texts) == 1 or texts[-2].line < last.line - 1:
        return [last]
    before = texts[-2]
    if width > 1:
        return [before, last] if len(before.filled) == len(last.filled) else [last]
    # In one column, a word under a word may be a name under a title, or a value under a name.
    is_title = len(re.findall(r"[^\W\d]{2,}", " ".join(before.cells))) > 1
    if not (is_title or _INPUT_NAME.fullmatch(" ".join(last.filled))):
        _refuse_text(last)
    return [last]


def _commented_header(lines: list[str], first: int, delimiter: str) -> list[_Row]:
    """`numpy.savetxt` writes the header as a comment."""
    if first == 1:
        return []
    text = lines[first - 2].lstrip("#% ")
    names = text.split(delimiter) if delimiter.strip() and delimiter in text else text.split()
    return [_Row(first - 1, [name.strip(" ,") for name in names])]


def _steps(rows: list[_Row], headers: list[_Row]) -> list[_Row]:
    """Rows of one length, without the empty rows and columns that a spreadsheet leaves around."""
    filled = [row for row in rows if row.filled]
    if not filled:
        raise ValueError("the table is empty; give it a row of numbers for each step")
    width = max(len(row.filled) for row in filled)
    has_header = any(len(row.filled) >= width for row in headers)  # and not only a title
    # With a NaN in it pandas writes every number as a float, and the NaN as nothing.
    by_pandas = all(_PYTHON_FLOAT.fullmatch(cell) for row in filled for cell in row.filled)
    for row in rows:
        if row.filled:
            continue
        is_inside = (has_header or row.line > filled[0].line) and row.line < filled[-1].line
        if row.cells and (is_inside or by_pandas or row.cells == [""]):
            _refuse_cell(row.line, "")
        if is_inside and width == 1:
            _refuse_cell(row.line, "")
    end = max(index + 1 for row in filled for index, cell in enumerate(row.cells) if cell)
    steps = [_Row(row.line, row.cells[:end]) for row in filled]
    for row in steps:
        if len(row.cells) != len(steps[0].cells):
            if not any(map(_is_value, row.cells[:1])):
                _refuse_text(row)
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells and line {steps[0].line} has "
                f"{len(steps[0].cells)}; give every step a number for each input"
            )
    return steps


def _require_no_column_numbers(steps: list[_Row]) -> None:
    """pandas heads unnamed columns 0, 1 and so on. A single 0 is too common a value to doubt."""
    first = steps[0]
    if len(first.cells) == 1 or first.cells != [*map(str, range(len(first.cells)))]:
        return
    if len(steps) == 1 or (len(steps) > 2 and _is_ramp(steps)):
        return
    raise ValueError(
        f"line {first.line} could be data, or the column numbers that pandas writes; delete it if "
        "it is a header, and otherwise write its 0 as 0.0"
    )


def _is_ramp(steps: list[_Row]) -> bool:
    """Whether each column moves by equal steps, so that the first row belongs with the rest."""
    values = [[_number(row.line, cell) for cell in row.cells] for row in steps]
    return not np.diff(values, 2, axis=0).any()


def _require_no_second_column(steps: list[_Row], delimiter: str) -> None:
    """One column with decimal commas looks like two of whole numbers. Refuse the likely ones."""
    pairs = [re.fullmatch(r"(\d+),(0|[1-9]\d*)", " ".join(row.cells)) for row in steps]
    if delimiter != " " or not all(pairs):
        return
    values = np.array([[float(pair[1]), float(pair[2])] for pair in pairs if pair])
    are_bits = (values <= 1).all()
    counts_steps = (np.diff(values[:, 0]) == 1).all() and (len(values) > 3 or 0 in values[:, 1])
    if are_bits or counts_steps:
        raise ValueError(
            f"line {steps[0].line} holds {steps[0].cells[0]!r}, which could be a decimal or two "
            "columns; put a header above it, such as u or time,u"
        )


def _without_labels(steps: list[_Row], headers: list[_Row], columns: int | None) -> list[_Row]:
    """Leave out the columns that are empty, or that hold times or the labels of rows."""
    width = len(steps[0].cells)
    fitting = [row.cells for row in headers if not any(row.cells[width:])]
    names = max(fitting, key=lambda names: any(map(_TIME.fullmatch, names)), default=[])
    if len(names) == width - 1 == columns and _is_increasing([row.cells[0] for row in steps]):
        names = ["", *names]  # R gives its row labels no heading
    if len(names) < width or not any(names[1:width]):
        names = ["input"] * width  # a title names no column
    kept, left_out = [], []
    for index, name in enumerate(names[:width]):
        cells = [row.cells[index] for row in steps]
        is_counter = not kept and _COUNTER.fullmatch(name) and _is_increasing(cells)
        if _TIME.fullmatch(name) or is_counter:
            _require_times(steps, index)
            left_out.append(name)
        elif not (index == 0 and _ROW_LABELS.fullmatch(name)) and (kept or any(cells)):
            kept.append(index)
    if left_out and columns not in (None, len(kept)):
        raise ValueError(
            f"line {headers[0].line} names the column {left_out[0]!r}, which is left out as the "
            f"time. That leaves {len(kept)}, but the network has {columns} inputs; add or remove "
            "columns, or rename this one if it is an input"
        )
    return [_Row(row.line, [row.cells[index] for index in kept]) for row in steps]


def _is_increasing(cells: list[str]) -> bool:
    values = [parse_number(cell.replace(",", ".")) for cell in cells if _is_value(cell)]
    return len(values) == len(cells) and bool((np.diff(values) > 0).all())


def _require_times(steps: list[_Row], column: int) -> None:
    """A row with no time is a total or a remark. Rows that go back in time were sorted."""
    for before, row in zip([None, *steps], steps, strict=False):
        time = row.cells[column]
        if not re.search(r"\d", time):
            _refuse_cell(row.line, time)
        pair = [before.cells[column], time] if before else []
        if all(map(_is_value, pair)) and not _is_increasing(pair):
            raise ValueError(
                f"line {row.line} has the time {time}, which is no later than the one before; "
                "give each step once, in order"
            )


def _require_one_decimal_mark(steps: list[_Row], delimiter: str) -> None:
    """Refuse 1,234 and 1.234 where the mark could be a thousands separator."""
    cells = [(row.line, cell) for row in steps for cell in row.cells]
    shown = {m for m in ".," for _, cell in cells if m in cell and not _THOUSANDS.fullmatch(cell)}
    # Spreadsheets separate cells by semicolons where the comma is the decimal mark.
    decimal = shown or ({".", ","} if delimiter == ";" else {"."})
    for line, cell in cells:
        if _THOUSANDS.fullmatch(cell) and (len(shown) > 1 or cell[-4] not in decimal):
            raise ValueError(
                f"line {line} holds {cell!r}, whose mark could be a thousands separator or a "
                "decimal mark; write every number with a decimal point, and with no separator"
            )


def _number(line: int, cell: str) -> float:
    if not (_is_value(cell) and math.isfinite(value := parse_number(cell.replace(",", ".")))):
        _refuse_cell(line, cell)
    return value


def _refuse_text(row: _Row) -> NoReturn:
    _refuse_cell(row.line, next((cell for cell in row.cells if not _is_value(cell)), ""))


def _refuse_cell(line: int, cell: str) -> NoReturn:
    other_cure = "start a line of text with '# '" if cell else "delete the line if it is not data"
    raise ValueError(
        f"line {line} holds {reprlib.repr(cell)}; write a finite number such as 0.5 or 1/3, or "
        f"{other_cure}"
    )
