"""Store associated patterns in a multidirectional associative memory (MAM).

The Hebbian rule sums outer products, as in Kosko's bidirectional associative memory (1988). The
projection rule is the pseudo-inverse rule with ridge regularisation, in two stages: each field
predicts each other one alone, and then all together correct the remaining error.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from ...batching.host import rounding_of
from ...core.checks import as_array, float_dtype, is_concrete, require, require_single
from ...core.contexts import standard_modes
from ...core.fields import member_field, replace
from ...models.base import Shapes, Structure, blank_matrix
from ...models.mam import MAM
from ...proofs.delayed.boxes import BoxCertificate, certify_box

# The two least-squares fits are regularised as for noise of these variances on each neuron. The
# first must carry a noisy cue to the other fields, and the second must hold a clean pattern.
_CUE_NOISE, _STATE_NOISE = 1.0, 0.1

Patterns = Float[Array, "P _"]
FieldArrays = Sequence[ArrayLike | Sequence] | ArrayLike  # one array for each field


class Memory(MAM):
    """A multidirectional associative memory (`MAM`) with its stored patterns.

    `memorize` returns one.

    Attributes:
        patterns: One (P, n_k) array of ±1 for each field. The dynamics never read them.

    Example:
        ```python
        memory = je.memorize([[[1, -1]], [[1, 1, -1]]])
        assert memory.fields == (2, 3) and memory.certify_patterns().stable.all()
        ```
    """

    patterns: tuple[Int[Array, "P _"], ...] = member_field(None, "never", default=())

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> "Memory":
        names = (f"patterns[{k}]" for k in range(len(structure["fields"])))
        patterns = tuple(blank_matrix(shapes[name]) for name in names if name in shapes)
        return replace(super().from_file_structure(structure, shapes), patterns=patterns)

    @standard_modes
    def certify_patterns(self) -> BoxCertificate:
        """Run `certify_box` around each stored pattern.

        Where `.stable` is true, a box of histories is proved to converge, for all delays, to an
        equilibrium with exactly that pattern's signs.
        """
        require_single("the memory", self.batch_shape)
        signs = np.concatenate(self.patterns, axis=-1)
        drive = signs @ np.asarray(self.effective_weights).T + np.asarray(self.bias)
        # A neuron with no decay has no resting point, and its certificate says so.
        decay = np.where(np.asarray(self.decay) > 0, self.decay, 1)
        boxes = certify_box(self, around=np.nan_to_num(drive / decay))
        assert isinstance(boxes, BoxCertificate)
        agrees = np.all((boxes.limit_low * signs > 0) & (boxes.limit_high * signs > 0), axis=-1)
        rates = boxes.decay_rate * agrees
        return dataclasses.replace(boxes, stable=boxes.stable & agrees, decay_rate=rates)


@standard_modes
def memorize(
    patterns: FieldArrays,
    delays: ArrayLike | Sequence = 1.0,
    *,
    rule: Literal["projection", "hebbian"] = "projection",
    gain: int | float = 4.0,
) -> Memory:
    """Build an associative memory whose stable equilibria have the signs of the given patterns.

    A field is one of the `MAM`'s groups of neurons, and a pattern has a part in each field.
    It warns if the weights cannot hold them all.

    Args:
        patterns: One (P, n_k) array of ±1 for each field. Their rows p together are pattern p.
        delays: One delay for all links, or an (n, n) matrix.
        rule: "hebbian" sums outer products. "projection" solves least-squares problems, and stores
            several times as many patterns, correlated ones included.
        gain: A stored pattern rests near `gain * pattern`. It must exceed 1.

    Returns:
        The network, with tanh neurons, unit decay and no bias.

    Example:
        ```python
        memory = je.memorize([[[1, -1]], [[1, 1, -1]]], rule="hebbian", gain=2.0)
        assert np.allclose(memory.W[2], [1, -1, 0, 0, 0])
        ```
    """
    if rule not in ("projection", "hebbian"):
        raise ValueError(f"rule is {rule!r}, but 'projection' or 'hebbian' was expected")
    if not 1 < gain < math.inf:
        raise ValueError(f"gain is {gain}, but it must be finite and above 1")
    parts = as_patterns(patterns, float_dtype(patterns, delays))
    W = gain * _weights(parts, rule)
    mam = Memory.from_weights(W, delays, [part.shape[1] for part in parts])
    mam = replace(mam, patterns=tuple(part.astype(jnp.int8) for part in parts))
    if is_concrete(W) and (lost := _count_lost(W, parts)):
        warnings.warn(
            f"memorize: the {rule} weights flip a neuron in {lost} of {len(parts[0])} patterns, "
            "which are therefore unlikely to be recalled; use fewer patterns or larger fields",
            stacklevel=3,
        )
    return mam


def _count_lost(W: Float[Array, "n n"], parts: list[Patterns]) -> int:
    """The patterns in which some neuron is not driven to its own sign, by more than rounding."""
    signs, weights = np.concatenate(parts, axis=1), np.asarray(W, np.float64)
    noise = rounding_of(W) * abs(weights).sum(1)
    return int(np.any(signs * (signs @ weights.T) <= noise, axis=1).sum())


def as_patterns(patterns: FieldArrays, dtype: np.dtype) -> list[Patterns]:
    """Check one array of ±1 for each field."""
    fields = list(patterns) if np.iterable(patterns) else []  # pyright: ignore[reportArgumentType]
    if len(fields) < 2:
        raise ValueError("patterns must hold one (P, n_k) array for each of two or more fields")
    parts = [as_array(f"patterns[{k}]", x, ("P", "n_k"), dtype) for k, x in enumerate(fields)]
    for k, part in enumerate(parts):
        if part.shape[:-1] != parts[0].shape[-2:-1]:
            raise ValueError(
                f"patterns[{k}] has shape {part.shape}, but ({parts[0].shape[-2]}, n_k) was "
                "expected: one row for each pattern"
            )
        require(f"patterns[{k}]", part, lambda part: abs(part) == 1, "1 or -1")
    return parts


@functools.partial(jax.jit, static_argnames="rule")
def _weights(parts: list[Patterns], rule: str) -> Float[Array, "n n"]:
    """Weights by which the other fields of a pattern reproduce each of its fields."""
    rows = []
    for k, own in enumerate(parts):
        others = parts[:k] + parts[k + 1 :]
        rest = jnp.concatenate(others, axis=1)
        row = own.T @ rest / rest.shape[1] if rule == "hebbian" else _project(own, others)
        before = sum(part.shape[1] for part in parts[:k])
        gap = jnp.zeros((len(row), len(row)), row.dtype)
        rows.append(jnp.concatenate([row[:, :before], gap, row[:, before:]], axis=1))
    return jnp.concatenate(rows)


def _project(own: Patterns, others: list[Patterns]) -> Array:
    """Let each other field predict this one alone, then let them all correct its errors."""
    rest = jnp.concatenate(others, axis=1)
    alone = [
        _ridge(own, other, _CUE_NOISE * len(own)) * other.shape[1] / rest.shape[1]
        for other in others
    ]
    weights = jnp.concatenate(alone, axis=1)
    return weights + _ridge(own - rest @ weights.T, rest, _STATE_NOISE * len(own))


def _ridge(targets: Patterns, sources: Patterns, ridge: float) -> Array:
    gram = sources.T @ sources + ridge * jnp.eye(sources.shape[1], dtype=sources.dtype)
    return jnp.linalg.solve(gram, sources.T @ targets).T
