"""The scaling of data, and how to fold it into a layer's weights."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Units(NamedTuple):
    """The units of some channels of data: a value in them is `offset + scale * standard`.

    `fit` trains on standardised data, and hands two of these to a network's `in_units`.

    Attributes:
        offset: Each channel's mean.
        scale: Each channel's standard deviation.

    Example:
        ```python
        volts = je.Units(offset=jnp.array([5.0]), scale=jnp.array([2.0]))
        weight, shift = volts.read_by(jnp.array([[1.0]]))
        assert weight @ jnp.array([7.0]) + shift == 1  # one deviation above the mean
        ```
    """

    offset: Float[Array, " channels"]
    scale: Float[Array, " channels"]

    @classmethod
    def of(cls, samples: Float[Array, "... channels"]) -> "Units":
        """Each channel's mean and standard deviation. A constant channel is its own scale."""
        rows = samples.reshape(-1, samples.shape[-1])
        size = abs(rows).max(0)
        size = jnp.where(size > 0, size, 1)
        rows = rows / size  # so that no square overflows
        constant = jnp.ptp(rows, axis=0) <= 4 * jnp.finfo(rows.dtype).eps
        return cls(size * rows.mean(0), size * jnp.sqrt(jnp.where(constant, 1, rows.var(0))))

    def standardise(self, values: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        """Values in these units, as standard deviations from the mean."""
        return (values - self.offset) / self.scale

    @property
    def inverse(self) -> "Units":
        """The units that undo these."""
        return Units(-self.offset / self.scale, 1 / self.scale)

    def read_by(
        self, weight: Float[Array, "n channels"]
    ) -> tuple[Float[Array, "n channels"], Float[Array, " n"]]:
        """The weight, and the change of bias, with which a layer reads values in these units."""
        weight = weight / self.scale[None]
        return weight, -(weight * self.offset[None]).sum(-1)

    def written_by(
        self, weight: Float[Array, "channels n"], bias: Float[Array, " channels"]
    ) -> tuple[Float[Array, "channels n"], Float[Array, " channels"]]:
        """The weight and bias with which a linear layer gives values in these units."""
        return self.scale[:, None] * weight, self.scale * bias + self.offset
