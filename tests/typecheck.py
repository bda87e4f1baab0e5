"""Check annotations and shapes while tests run: python -m pytest -p tests.typecheck"""

import typing

import beartype
import jax
import jaxtyping
import numpy as np


def checked(function):
    """beartype, which cannot resolve `Self` for a method that it sees without its class."""
    annotations = getattr(function, "__annotations__", {})
    for name, annotation in annotations.items():
        if "typing.Self" in repr(annotation):
            annotations[name] = typing.Any
    # As for a static checker, an int passes for a float.
    return beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))(function)


# JAX takes a NumPy array wherever it takes one of its own.
jaxtyping.Array = jax.Array | np.ndarray
jaxtyping.install_import_hook("jaxelman", "tests.typecheck.checked")
