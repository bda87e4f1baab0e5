"""Equinox's recurrent cells as networks."""

from collections.abc import Callable
from typing import Any, Self, get_args

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...core.fields import replace
from ..base import AbstractNetwork, Shapes, Structure
from ..offers import built_in
from ..units import Units
from .gated import GatedLayer

Cell = eqx.nn.GRUCell | eqx.nn.LSTMCell


@built_in()
class CellNetwork(AbstractNetwork):
    """The network that `from_cell` returns. Its state is the cell's: h, or (h, c) for an LSTM."""

    cell: Cell
    readout: Callable[[Array], PyTree] | None

    @property
    def in_size(self) -> int:
        return self.cell.input_size

    @property
    def _holds_user_code(self) -> bool:
        plain_readout = self.readout is None or type(self.readout) is eqx.nn.Linear
        return not (plain_readout and type(self.cell) in (eqx.nn.GRUCell, eqx.nn.LSTMCell))

    @property
    def gated_layers(self) -> tuple[GatedLayer, ...]:
        """The cell with PyTorch's two biases. A subclass of it may have other equations."""
        cell: Any = self.cell
        if type(cell) not in (eqx.nn.GRUCell, eqx.nn.LSTMCell):
            return ()
        zeros: Any = np.zeros(len(cell.weight_hh), cell.weight_hh.dtype)
        bias = own = zeros
        if cell.use_bias:
            bias, last = cell.bias, getattr(cell, "bias_n", zeros[:0])
            own = np.r_[zeros[len(last) :], last]
        return (GatedLayer(cell.weight_ih, cell.weight_hh, bias, own),)

    @property
    def rest_state(self) -> PyTree:
        zeros = np.zeros(self.cell.hidden_size, self.cell.weight_hh.dtype)
        return (zeros, zeros) if isinstance(self.cell, eqx.nn.LSTMCell) else zeros

    def step(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, PyTree]:
        # As in every built-in step. Sweep stores of format 1 are known by a hash that covers this.
        with jax.default_matmul_precision("highest"):
            state = self.cell(u, state)
            hidden = jax.tree.leaves(state)[0]
            return state, hidden if self.readout is None else self.readout(hidden)

    def file_structure(self) -> Structure:
        if self._holds_user_code:
            raise TypeError(
                "a file holds no code, so only equinox's own GRUCell or LSTMCell can be saved, "
                "with an equinox.nn.Linear as its readout or with none"
            )
        readout: Any = self.readout
        sizes = None if readout is None else [readout.in_features, readout.out_features]
        return {"kind": type(self.cell).__name__, "readout": sizes}

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> AbstractNetwork:
        kind = {cell.__name__: cell for cell in get_args(Cell)}[structure["kind"]]
        sizes = shapes["cell.weight_ih"][-1], shapes["cell.weight_hh"][-1]

        def blank(key: Array) -> AbstractNetwork:
            cell = kind(*sizes, "cell.bias" in shapes, key=key)
            if structure["readout"] is None:
                return from_cell(cell)
            inputs, outputs = structure["readout"]
            return from_cell(
                cell, eqx.nn.Linear(inputs, outputs, "readout.bias" in shapes, key=key)
            )

        return jax.eval_shape(blank, jax.random.key(0))

    @property
    def can_take_units(self) -> bool:
        """Only equinox's own layers can, and only with biases to take up the offsets."""
        layers: list[Any] = [layer for layer in (self.cell, self.readout) if layer is not None]
        return not self._holds_user_code and all(layer.use_bias for layer in layers)

    def in_units(self, inputs: Units, outputs: Units) -> Self:
        """The network that does in these units what this one does to standardised data."""
        weight, shift = inputs.read_by(self.cell.weight_ih)
        cell = replace(self.cell, weight_ih=weight, bias=shift + self.cell.bias)  # pyright: ignore[reportOperatorIssue]
        readout: Any = self.readout
        if readout is not None:
            weight, bias = outputs.written_by(readout.weight, readout.bias)
            readout = replace(readout, weight=weight, bias=bias)
        return replace(self, cell=cell, readout=readout)


def from_cell(cell: Cell, readout: Callable[[Array], PyTree] | None = None) -> CellNetwork:
    """Wrap an equinox GRU or LSTM cell as a network. Gradients reach `.cell` and `.readout`.

    Args:
        cell: An `equinox.nn.GRUCell` or `equinox.nn.LSTMCell`.
        readout: Maps the hidden vector h to y, as an `equinox.nn.Linear` does. Without it, y = h.

    Returns:
        A network whose state is the cell's: h, or (h, c) for an LSTM.

    Example:
        ```python
        import equinox as eqx

        net = je.from_cell(eqx.nn.LSTMCell(1, 4, key=jax.random.key(0)))
        outputs, (h, c) = net([1.0, 0.0, 0.0])
        assert np.allclose(outputs[-1], h)
        ```
    """
    if not isinstance(cell, Cell):
        raise TypeError(
            f"cell is a {type(cell).__name__}, but an equinox GRUCell or LSTMCell was expected; "
            "from_step wraps any other cell"
        )
    if not (readout is None or callable(readout)):
        raise TypeError(
            f"readout is a {type(readout).__name__}, but a function of the hidden vector, "
            "such as an equinox.nn.Linear, was expected"
        )
    if isinstance(readout, eqx.nn.Linear) and readout.weight.shape[-1] != cell.hidden_size:
        raise ValueError(
            f"readout takes {readout.in_features} values, but the cell has {cell.hidden_size}"
        )
    return CellNetwork(cell, readout)
