"""Stores of format 1, which have no checksums and no list of their variables."""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ...core.checks import float_dtype
from ...dynamics.arguments import as_network
from ...dynamics.attractors.attractor import Regime
from ...dynamics.system import flat_step
from ...models.base import flatten_state
from ...models.delayed import AbstractDelayedNetwork
from .arrays import open_array
from .checksums import Rows
from .members import SweepMembers
from .options import SweepOptions
from .recipe import measured

# The columns whose missing files the regimes can account for. Those of a `measure` could be either.
KNOWN_COLUMNS = frozenset(
    "regime period exponent residual output_amplitude end samples contraction attractors".split()
)


def listing(path: Path, rank: int) -> dict[str, dict]:
    """The variables and the folders, as format 2 lists them. Each name is its folder."""
    variables, names = {}, []
    for file in path.rglob("zarr.json"):
        name = file.parent.relative_to(path).as_posix()
        if (array := open_array(path / name)) is None:
            continue
        axes = list(array.metadata.dimension_names or ())  # pyright: ignore
        names += axes
        if axes != [name] and len(axes) == array.ndim:
            variables[name] = [axes, list(array.shape[rank:]), array.dtype.name]
            names.append(name)
    if lost := {"regime", *(chunks.parent.name for chunks in path.glob("*/c"))} - {*names}:
        raise ValueError(f"{path} has lost the file {min(lost)}/zarr.json, and cannot be read")
    return {"variables": variables, "folders": {name: name for name in names}}


def is_plausible(rows: Rows, absent: set[str]) -> bool:
    """Whether a block of format 1 can be whole, though some of its columns have no file.

    That format wrote no file for a block of all NaN or all 0. So a missing file is damage only
    where the regimes call for a value.
    """
    regime = rows["regime"]

    def has(*regimes: Regime) -> Bool[np.ndarray, " members"]:
        return np.isin(regime, regimes)

    closed = has(Regime.periodic, Regime.subharmonic)
    bounded = closed | has(Regime.quasiperiodic, Regime.chaotic)
    steady = bounded | has(Regime.equilibrium, Regime.oscillating)
    needed = {"output_amplitude": steady, "end": steady}
    if "exponent" in rows:  # the networks are discrete
        repelled = closed & (rows["exponent"] > 0)
        needed = {
            **dict.fromkeys(("period", "residual"), closed),
            **dict.fromkeys(("exponent", "output_amplitude", "samples", "contraction"), bounded),
            "attractors": bounded & ~repelled,
        }
    return not any(needed[name].any() for name in absent & needed.keys())


def digest(members: SweepMembers, options: SweepOptions) -> str:
    """The hash by which format 1 knows a sweep. Every line here decides the text that it covers."""

    def essence(arrays: list[Array]) -> PyTree:
        network, inputs = members.make(arrays)
        if isinstance(network, AbstractDelayedNetwork):
            inputs = inputs if callable(inputs) else jnp.asarray(inputs)
            state = jnp.zeros(network.size, network.W.dtype)
            moved = network.activation(state), network.effective_weights
            moved += (inputs(state[0]),) if callable(inputs) else ()
        else:
            network = as_network(network)
            inputs = network.as_inputs(inputs, float_dtype(network, inputs))
            flat = flatten_state(network.rest_state).astype(inputs.dtype)
            state, moved = network.unflatten_state(flat), flat_step(network, flat, inputs[0])
        leaves = jax.tree.leaves(eqx.filter((network, inputs), eqx.is_array))
        return leaves, moved, measured(options, network, inputs, state)

    with jax.default_matmul_precision(None):
        traced = jax.jit(lambda arrays: essence(arrays), keep_unused=True).trace(members.one)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return members.digest(f"{dataclasses.replace(options, measure=None)}\n{text}")
