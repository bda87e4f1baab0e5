"""Read TOML, NumPy, MATLAB and delimited text files into dictionaries."""

import math
import re
import tomllib
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse
from charset_normalizer import from_path

from .tables import read_table

# A file beyond these would take gigabytes, or minutes, to read.
MAX_TEXT_BYTES = 16 * 2**20
MAX_BINARY_BYTES = 256 * 2**20

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_TABLE_ENDINGS = ".csv", ".tsv", ".txt", ".dat"

Document = dict[str, Any]  # values are numbers, text, arrays, lists and documents


def read_document(path: Path, columns: int | None = None) -> Document:
    """The keys and values in a file.

    A file that is one bare table gives the key "inputs". It should have `columns` of them.
    """
    ending = path.suffix.lower()
    if ending in _TABLE_ENDINGS:
        return {"inputs": read_table(_text(path), columns)}
    reader = _READERS.get(ending)
    if reader is None:
        raise ValueError(
            f"the ending {path.suffix!r} is unknown; name a model file .toml, .npz, .mat or "
            ".safetensors, and a table of inputs .csv, .tsv, .txt or .npy"
        )
    document = reader(path)
    # MATLAB users keep a model in one struct, and TOML users put it under one heading.
    if len(document) == 1 and isinstance(inner := next(iter(document.values())), dict):
        return inner
    return document


def require_size(size: int, limit: int = MAX_BINARY_BYTES) -> None:
    if size > limit:
        cure = "save the arrays as .npz" if limit == MAX_TEXT_BYTES else "use the Python interface"
        raise ValueError(
            f"it holds {math.ceil(size / 2**20)} MiB, over the limit of {limit >> 20} MiB; {cure}"
        )


def _text(path: Path) -> str:
    require_size(path.stat().st_size, MAX_TEXT_BYTES)
    # With no chunk to sample, the first encoding that fits wins. A few numbers are too little text
    # to guess a language from.
    text = from_path(path, steps=1, chunk_size=0, cp_isolation=_ENCODINGS).best()
    if text is None:
        raise ValueError("it is not text in a known encoding; save it as UTF-8")
    return str(text)


def _toml(path: Path) -> Document:
    text = re.sub(r"\r+\n?", "\n", _text(path))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_explain_toml(text, str(error))) from None
    except RecursionError:
        raise ValueError("its brackets nest too deeply; a matrix is a list of rows") from None


def _explain_toml(text: str, message: str) -> str:
    place = re.search(r"at line (\d+)", message)
    lines = text.rstrip().split("\n")[: int(place[1]) if place else None]
    keys = re.findall(r"^[ \t]*(\w+)[ \t]*[=:]", "\n".join(lines), re.MULTILINE)
    subject = f"{keys[-1]} is" if keys else "it is"
    cure = (
        "give each key once"
        if "overwrite" in message or "twice" in message
        else 'write key = value, with numbers as 0.5 or "1/3", names in straight quotes, and a '
        "matrix as [[1, 2], [3, 4]]"
    )
    return f"{subject} not valid TOML: {message}; {cure}"


def _npz(path: Path) -> Document:
    document = {}
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(sum(member.file_size for member in archive.infolist()))
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with archive.open(member) as file:
                    _insert(document, name, _numpy_array(name, file))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is damaged ({error}); write it again with numpy.savez") from None
    return document


def _insert(document: Document, name: str, value: np.ndarray) -> None:
    """Store a value under a dotted name such as "layers.hidden.size"."""
    *parents, last = name.split(".")
    for parent in parents:
        document = document.setdefault(parent, {})
        if not isinstance(document, dict):
            raise ValueError(f"{parent} is both an array and a part of {name}; remove one")
    document[last] = value


def _npy(path: Path) -> Document:
    require_size(path.stat().st_size)
    with path.open("rb") as file:
        return {"inputs": _numpy_array("inputs", file)}


def _numpy_array(name: str, file: IO[bytes] | zipfile.ZipExtFile) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError):
        raise ValueError(
            f"{name} is damaged, or holds Python objects such as None or ragged rows; "
            "save a plain array of numbers or text"
        ) from None


def _mat(path: Path) -> Document:
    require_size(path.stat().st_size)
    variables = _call_scipy(scipy.io.whosmat, path)
    require_size(sum(8 * math.prod(shape) for _, shape, _ in variables))
    with warnings.catch_warnings():
        # SciPy is changing the class of the sparse matrices that it returns. Either will do.
        warnings.filterwarnings("ignore", "The default value for `spmatrix`")
        document = _call_scipy(scipy.io.loadmat, path, simplify_cells=True)
    if "__function_workspace__" in document:
        raise ValueError(
            'it holds a MATLAB object, such as a "string" or a function handle; write names in '
            "single quotes, as in activation = 'tanh'"
        )
    return _from_matlab({key: value for key, value in document.items() if key[:2] != "__"})


def _call_scipy(function: Callable, path: Path, **options: Any) -> Any:
    with path.open("rb") as file:
        try:
            return function(file, **options)
        except Exception as error:  # SciPy's reader raises many kinds
            raise ValueError(
                "it is damaged, or in a format that cannot be read, such as -v7.3 or Octave's "
                "text; write it with save(file, '-v7')"
            ) from error


def _from_matlab(value: Any) -> Any:
    if isinstance(value, dict):
        # An empty matrix is MATLAB's way to leave a value out.
        given = (pair for pair in value.items() if 0 not in getattr(pair[1], "shape", ()))
        return {key: _from_matlab(item) for key, item in given}
    if isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
        return [_from_matlab(item) for item in value]
    if scipy.sparse.issparse(value):
        require_size(8 * math.prod(value.shape))
        return value.toarray()
    return value


_READERS = {".toml": _toml, ".npz": _npz, ".mat": _mat, ".npy": _npy}
