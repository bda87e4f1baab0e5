"""Check annotations and shapes at run time.

python -m pytest -p tests.typechecker --jaxtyping-packages=jaxelman,tests.typechecker.check
"""

from typing import Self

from beartype import BeartypeConf, beartype

_beartype = beartype(conf=BeartypeConf(is_pep484_tower=True))  # an int passes for a float


def check(function):
    """`beartype`, which takes `Self` only on whole classes, where jaxtyping hands it methods."""
    hints = function.__annotations__
    function.__annotations__ = {name: hint for name, hint in hints.items() if hint is not Self}
    return _beartype(function)
