"""Stacks of GRU or LSTM layers, with PyTorch's equations and its order of gates.

A GRU (Cho et al., 2014), in which PyTorch applies the reset gate after the product:

    r, z = sigmoid(W x + U h + b);   n = tanh(Wn x + bn + r (Un h + cn));   h' = (1 - z) n + z h

An LSTM (Hochreiter and Schmidhuber, 1997) with a forget gate, and with a projection P if given:

    i, f, o = sigmoid(W x + U h + b);   c' = f c + i tanh(Wg x + Ug h + bg);   h' = P (o tanh c')
"""

from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jaxtyping import Array, Float

from ...batching.linalg import matvec
from ...core.fields import member_field, replace
from ..base import AbstractNetwork, Parameter, Shapes, Structure, blank_matrix
from ..layer import apply_to_rows, join
from ..offers import built_in
from ..units import Units

# A layer's state: (h,) for a GRU, and (h, c) for an LSTM.
Carry = tuple[Array, ...]


class GatedLayer(eqx.Module):
    """One layer's parameters, under PyTorch's names. `weight_hr` is an LSTM's projection."""

    weight_ih: Float[Array, "*#batch gates r"] = member_field(2)
    weight_hh: Float[Array, "*#batch gates h"] = member_field(2)
    bias_ih: Float[Array, "*#batch gates"] = member_field(1)
    bias_hh: Float[Array, "*#batch gates"] = member_field(1)
    weight_hr: Float[Array, "*#batch h c"] | None = member_field(2, default=None)

    def advance(self, carry: Carry, drive: Float[Array, "gates *lanes"]) -> Carry:
        """The next state, where `drive` is `weight_ih @ input + bias_ih`."""
        own = matvec(self.weight_hh, carry[0]) + self.bias_hh
        if len(carry) == 1:
            (r_in, z_in, n_in), (r_own, z_own, n_own) = jnp.split(drive, 3), jnp.split(own, 3)
            new = jnp.tanh(n_in + sigmoid(r_in + r_own) * n_own)
            return (new + sigmoid(z_in + z_own) * (carry[0] - new),)
        input_gate, forget_gate, new, output_gate = jnp.split(drive + own, 4)
        c = sigmoid(forget_gate) * carry[1] + sigmoid(input_gate) * jnp.tanh(new)
        h = sigmoid(output_gate) * jnp.tanh(c)
        return h if self.weight_hr is None else matvec(self.weight_hr, h), c

    def unroll(self, carry: Carry, inputs: Float[Array, "time r"]) -> tuple[Carry, Array]:
        def advance(carry: Carry, drive: Array) -> tuple[Carry, Array]:
            carry = self.advance(carry, drive)
            return carry, carry[0]

        drives = apply_to_rows(self.weight_ih, inputs) + self.bias_ih
        return jax.lax.scan(advance, carry, drives)


@built_in(lanes=True)
class GatedNetwork(AbstractNetwork):
    """The network that `from_torch` makes of a GRU or an LSTM.

    The state is one vector: h of each layer and then, for an LSTM, c of each layer.

    Attributes:
        layers: Each layer's parameters, under PyTorch's names.
        readout_weight: The matrix of the linear readout, or None for y = h.
        readout_bias: Its bias, or None.
        kind: "GRU" or "LSTM".
        carry_sizes: The size of one layer's h and, for an LSTM, of its c.

    Example:
        ```python
        net = je.from_torch({"weight_ih_l0": np.ones((6, 1)), "weight_hh_l0": np.ones((6, 2))})
        assert net.kind == "GRU" and net.layers[0].weight_hh.shape == (6, 2)
        ```
    """

    layers: tuple[GatedLayer, ...]
    readout_weight: Float[Array, "*#batch m h"] | None = member_field(2)
    readout_bias: Float[Array, "*#batch m"] | None = member_field(1)
    kind: Literal["GRU", "LSTM"] = eqx.field(static=True, kw_only=True)
    carry_sizes: tuple[int, ...] = eqx.field(static=True, kw_only=True)

    @property
    def in_size(self) -> int:
        return self.layers[0].weight_ih.shape[-1]

    @property
    def _holds_user_code(self) -> bool:
        return any(type(layer) is not GatedLayer for layer in self.layers)

    @property
    def gated_layers(self) -> tuple[GatedLayer, ...]:
        return () if self._holds_user_code else self.layers

    @property
    def rest_state(self) -> Float[np.ndarray, " n"]:
        return np.zeros(len(self.layers) * sum(self.carry_sizes), self.layers[0].weight_hh.dtype)

    def step(
        self, state: Float[Array, "n *#lanes"], u: Float[Array, "r *#lanes"]
    ) -> tuple[Float[Array, "n *#lanes"], Float[Array, "m *#lanes"]]:
        carries, x = [], u
        for layer, carry in zip(self.layers, self._unpack(state), strict=True):
            carries.append(layer.advance(carry, matvec(layer.weight_ih, x) + layer.bias_ih))
            x = carries[-1][0]
        return _pack(carries), self._read_out(x)

    def in_units(self, inputs: Units, outputs: Units) -> Self:
        """The network that does in these units what this one does to standardised data."""
        first, *others = self.layers
        weight, shift = inputs.read_by(first.weight_ih)
        first = replace(first, weight_ih=weight, bias_ih=first.bias_ih + shift)
        weight, bias = self.readout_weight, self.readout_bias
        if weight is not None and bias is not None:
            weight, bias = outputs.written_by(weight, bias)
        return replace(self, layers=(first, *others), readout_weight=weight, readout_bias=bias)

    def file_structure(self) -> Structure:
        return {"kind": self.kind, "layers": len(self.layers)}

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> AbstractNetwork:
        from .torch_import import from_torch  # which checks the shapes, and builds on this class

        state_dict = {
            f"{name}_l{index}": blank_matrix(shapes[f"layers[{index}].{name}"])
            for index in range(structure["layers"])
            for name in ("weight_ih", "weight_hh", "weight_hr")
            if name != "weight_hr" or f"layers[{index}].{name}" in shapes
        }
        readout = shapes.get("readout_weight")
        return from_torch(state_dict, None if readout is None else blank_matrix(readout))

    def summary(self) -> str:
        last = self.layers[-1].weight_hh.shape[-1]
        outputs = last if self.readout_weight is None else self.readout_weight.shape[-2]
        return f"{type(self).__name__}: {self.in_size} in, {outputs} out"

    def scalable_parameters(self) -> dict[str, Parameter]:
        return {"gain": Parameter(lambda net: [layer.weight_hh for layer in net.layers])}

    def unroll_by_parts(
        self, inputs: Float[Array, "time r"], state: Float[Array, " n"]
    ) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
        carries, xs = [], inputs
        for layer, carry in zip(self.layers, self._unpack(state), strict=True):
            carry, xs = layer.unroll(carry, xs)
            carries.append(carry)
        return jax.vmap(self._read_out)(xs), _pack(carries)

    def _read_out(self, h: Float[Array, "h *#lanes"]) -> Float[Array, "m *#lanes"]:
        if self.readout_weight is None or self.readout_bias is None:
            return h
        return matvec(self.readout_weight, h) + self.readout_bias

    def _unpack(self, state: Float[Array, "n *lanes"]) -> list[Carry]:
        depth = len(self.layers)
        pieces = jax.lax.split(state, np.repeat(self.carry_sizes, depth).tolist())
        return [tuple(pieces[index::depth]) for index in range(depth)]


def _pack(carries: list[Carry]) -> Float[Array, "n *lanes"]:
    return join([piece for pieces in zip(*carries, strict=True) for piece in pieces])
