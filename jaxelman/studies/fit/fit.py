"""Fit a discrete network to measured sequences, by minimising the error of its free run.

This is the output-error method of system identification. objective.py states the loss, and
starts.py where the restarts begin. In search.py they train side by side, and the worse ones are
dropped: a race. On long data that runs on a part of it (parts.py). On scarce data the result is
then trained towards the median prediction of the good restarts (consensus.py).
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ...core import fields
from ...core.checks import (
    as_argument,
    as_count,
    float_dtype,
    is_concrete,
    key_or_default,
    require_single,
)
from ...core.contexts import standard_modes
from ...core.progress import progress as progress_bar
from ...dynamics.arguments import as_network
from ...models.base import AbstractNetwork
from ...models.offers import takes_units
from ...models.traced import TracedActivations, trace_network, with_arrays
from ...models.units import Units
from ...models.wrapped import from_step
from ..optimise.sensitivity import output_size
from . import contracting
from .consensus import consensus
from .objective import Training, compiled, decode, simulate
from .parts import on_whole, part_of
from .records import Record, Table, as_record_list, as_sample_weights, is_list_of_records
from .search import Winner, race, relax, tighten
from .settings import FitSettings, default_settings
from .starts import starts
from .units import Rescaled

_ORDINARY_SCALE = 3  # data within this factor of standard suits any network as it is
_WRAPPER_HANDICAP = 0.3  # by how much in log RMSE a `Rescaled` network must be better
_SHARE_ON_WHOLE = 0.25  # of the steps, which the best network on a part then takes on all data

Sequences = Float[Array, "... time _"] | list[Float[Array, "_ _"]]


class Fit(eqx.Module):
    """What `fit` returns. Everything but the losses is in the data's own units.

    Given a list of records of different lengths, it holds their sequences in lists too.

    Attributes:
        model: The trained network.
        losses: The chosen restart's mean squared error at each step, with each channel in units of
            its standard deviation.
        state: The state before the first input, for each sequence.
        inputs: The data's inputs.
        outputs: The data's outputs.
        predictions: The model's outputs for `inputs`, from `state`.
        restart_losses: Each restart's loss when it was stopped. Infinite if it could not start.
        regularization: The strength that the model was last trained with.
        weights: The weight of each output's squared error, if any were given.

    Example:
        ```python
        net, inputs = je.Elman(1, 1, 1, key=jax.random.key(0)), np.sin(np.arange(20.0))
        fitted = je.fit(net, inputs, 2 * inputs, key=jax.random.key(0), restarts=1, max_steps=9)
        assert np.allclose(fitted.model(inputs, fitted.state)[0], fitted.predictions, atol=1e-4)
        ```
    """

    model: AbstractNetwork
    losses: Float[Array, " steps"]
    state: PyTree
    inputs: Sequences
    outputs: Sequences
    predictions: Sequences
    restart_losses: Float[Array, " restarts"]
    regularization: float
    weights: Sequences | None = None

    @property
    @standard_modes
    def rmse(self) -> Float[Array, " m"]:
        """Each channel's root mean squared error on the training data, with its weights."""

        def rows(sequences: Sequences) -> Array:
            arrays = jax.tree.leaves(sequences)
            return jnp.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])

        outputs = rows(self.outputs)
        weights = ~jnp.isnan(outputs) * (1 if self.weights is None else rows(self.weights))
        errors = jnp.where(weights > 0, rows(self.predictions) - outputs, 0)
        return jnp.sqrt((weights * jnp.square(errors)).sum(0) / weights.sum(0))

    def __repr__(self) -> str:
        if not (isinstance(self.losses, jax.Array) and is_concrete(self)):
            return eqx.tree_pformat(self)
        rmse = np.array2string(np.asarray(self.rmse), formatter={"all": "{:.3g}".format})
        return (
            f"Fit({type(self.model).__name__}, training RMSE {rmse} after {len(self.losses)} "
            f"steps, best of {len(self.restart_losses)} restarts)"
        )


@standard_modes
def fit(
    network: AbstractNetwork,
    inputs: Any,
    outputs: Any,
    periodic: bool = False,
    *,
    key: PRNGKeyArray | None = None,
    weights: Any = None,
    contraction: float | None = None,
    state: PyTree | None = None,
    trainable: PyTree | None = None,
    regularization: float | None = None,
    restarts: int | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Train a network so that its free run reproduces `outputs`, in the data's own units.

    A free run gets the inputs alone. It is never corrected by the measured outputs.

    Args:
        network: Any discrete network, with no batch axes.
        inputs: One sequence (time, r), a batch (..., time, r), or a list of sequences of any
            lengths. A vector is one channel.
        outputs: What was measured, likewise. Row k goes with `inputs[k]`. NaN marks a gap.
        periodic: Each sequence is one period of a steady state, so the outputs are compared with
            the orbit that the network reaches from rest.
        key: A JAX random key, for the restarts. The default is `jax.random.key(0)`.
        weights: The weights of the squared errors: one for each row of the outputs, or for each
            entry. Give a list for a list of sequences.
        contraction: Keep the network contracting at this rate per step, as `certify` then proves.
        state: The state before the first input, if known. Otherwise it is fitted too.
        trainable: Which arrays to train, by default `trainable(network)`, so that alpha is fixed.
        regularization: The strength of a penalty on sensitivity to noise in the state, and on large
            weights. 1 suits scarce data, and 0 is none. By default it is chosen from the data.
        restarts: How many starting networks are trained, by default 4 to 32. The first is the
            network as given. The worse ones are stopped early.
        max_steps: The most optimiser steps for each restart. The default is 30 to 300, or up to
            2,000 for L-BFGS, which large networks get. Choosing the regularization adds some more.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A `Fit`, whose `model` is of the network's own class.

    Example:
        ```python
        net, inputs = je.Elman(1, 1, 1, key=jax.random.key(0)), np.sin(np.arange(20.0))
        fitted = je.fit(net, inputs, 2 * inputs, restarts=1, max_steps=9)
        assert fitted.rmse < 0.5
        ```
    """
    network, key = as_network(network), key_or_default(key)
    if not is_concrete((network, inputs, outputs, weights, state, key)):
        raise ValueError("fit got traced values; call it outside jit, vmap and grad")
    require_single("network", network.batch_shape)
    dtype = float_dtype(network, inputs, outputs)
    is_list = is_list_of_records(inputs, network.in_size)
    records = _as_records(network, inputs, outputs, dtype, is_list, bool(periodic))
    counted = as_sample_weights(weights, records, is_list)
    table = Table.of(records, counted)
    batch = (len(records),) if is_list else records[0].inputs.shape[:-2]
    if not (regularization is None or 0 <= regularization < math.inf):
        raise ValueError(
            f"regularization is {regularization}, but it must be finite and at least 0"
        )
    if contraction is not None:
        contracting.check_rate(network, contraction)  # pyright: ignore[reportArgumentType]
    counts = {"restarts": restarts, "max_steps": max_steps}
    chosen: dict[str, Any] = {
        name: as_count(name, count) for name, count in counts.items() if count is not None
    }
    if regularization is not None:
        chosen["strength"] = regularization

    network = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype) if eqx.is_inexact_array(leaf) else leaf, network
    )
    states = _known_states(network, state, batch, dtype, bool(periodic))
    units = _units(table.inputs), _units(table.outputs)
    candidates = _candidates(network, _trained_arrays(network, trainable), units)
    trainings = [
        Training(
            *_traced(candidate, trained, table.inputs, keeps_facts=contraction is not None),
            **jax.device_put(table._asdict()),
            units=units,
            known_states=states,
            rate=None if contraction is None else np.asarray(contraction, dtype),
            strength=np.zeros((), dtype),
            samples=np.asarray(np.count_nonzero(table.counted), dtype),
            periodic=bool(periodic),
        )
        for candidate, trained in candidates
    ]
    winners = [_train(one, chosen, key, progress) for one in trainings]
    scores = [winner.loss + _WRAPPER_HANDICAP * index for index, winner in enumerate(winners)]
    if not np.isfinite(scores).any():
        fault = "settles on no orbit" if periodic else "diverges"
        fault += " under these inputs"
        if contraction is not None:
            fault += ", or does not contract at the given rate"
        raise ValueError(f"from every start the network {fault}; give it weaker feedback")
    best = np.argmin(scores)
    winner = winners[best]
    model, predictions, states = _final_run(trainings[best], winner, contraction)

    def as_given(arrays: Iterable[Array | np.ndarray]) -> Sequences:
        sequences = [*map(jnp.asarray, arrays)]
        return sequences if is_list else sequences[0]

    if is_list:
        predicted = [y[: len(each.inputs)] for y, each in zip(predictions, records, strict=True)]
    else:
        predicted = [predictions.reshape(records[0].outputs.shape)]
    return Fit(
        with_arrays(candidates[best][0], [*filter(eqx.is_array, jax.tree.leaves(model))]),
        losses=jnp.asarray(winner.errors),
        state=network.unflatten_state(states.reshape(*batch, -1)),
        inputs=as_given(record.inputs for record in records),
        outputs=as_given(record.outputs for record in records),
        predictions=as_given(predicted),
        restart_losses=jnp.asarray(winner.restart_errors),
        regularization=winner.strength,
        weights=None if weights is None else as_given(counted),
    )


def _as_records(
    network: AbstractNetwork,
    inputs: Any,
    outputs: Any,
    dtype: np.dtype,
    is_list: bool,
    periodic: bool,
) -> list[Record]:
    records = as_record_list(inputs, outputs, network.in_size, dtype, is_list)
    inputs, outputs = records[0]
    channels = output_size(network, inputs.shape[-1], dtype)
    as_argument("outputs", outputs, ("time", channels), dtype, finite=False)
    if inputs.shape[:-1] != outputs.shape[:-1] or not inputs.size:
        raise ValueError(
            f"inputs has shape {inputs.shape} and outputs {outputs.shape}, but the same sequences "
            "were expected in both, and at least one"
        )
    lengths = sorted({record.inputs.shape[-2] for record in records})
    if periodic and any(lengths[-1] % length for length in lengths):
        raise ValueError(
            f"the sequences have the lengths {lengths}, but with periodic=True each must divide "
            "the longest"
        )
    return records


def _known_states(
    network: AbstractNetwork,
    state: PyTree | None,
    batch: tuple[int, ...],
    dtype: np.dtype,
    periodic: bool,
) -> Float[Array, "sequences n"] | None:
    if state is None:
        return None
    if periodic:
        raise ValueError("state is given, but with periodic=True the orbit decides the state")
    flat = network.as_state("state", state, dtype)
    if flat.shape[:-1] not in ((), batch):
        raise ValueError(f"state has batch axes {flat.shape[:-1]}, but the data has {batch}")
    return jnp.broadcast_to(flat, (*batch, flat.shape[-1])).reshape(-1, flat.shape[-1])


def _trained_arrays(network: AbstractNetwork, trainable: PyTree | None) -> PyTree:
    """The network with None in place of all that is not trained."""
    chosen = eqx.filter(network, fields.trainable(network) if trainable is None else trainable)
    weights = eqx.filter(chosen, eqx.is_inexact_array)
    if not jax.tree.leaves(weights):
        raise ValueError(
            "network has no array to train; give from_step an equinox module or a "
            "jax.tree_util.Partial, since values that a function closes over cannot be replaced"
        )
    return weights


def _candidates(
    network: AbstractNetwork, weights: PyTree, units: tuple[Units, Units]
) -> list[tuple[AbstractNetwork, PyTree]]:
    """The networks to train, each with its trained arrays.

    A network with no `in_units` may have been written for the data as it is, or for standardised
    data. So it is tried both ways.
    """
    offset, scale = map(np.concatenate, zip(*units, strict=True))
    if takes_units(network) or np.r_[scale, 1 / scale, abs(offset)].max() <= _ORDINARY_SCALE:
        return [(network, weights)]
    wrapped = from_step(Rescaled(network, *units), network.rest_state)
    inner = eqx.tree_at(lambda net: net.function.network, eqx.filter(wrapped, False), weights)
    return [(network, weights), (wrapped, inner)]


def _traced(
    network: AbstractNetwork, weights: PyTree, inputs: np.ndarray, keeps_facts: bool
) -> tuple[AbstractNetwork, TracedActivations | None, PyTree]:
    """The fields `given`, `activations` and `weights` of a `Training`.

    The arrays of `given` begin with those of `network`, in order. If it `keeps_facts`, so do its
    activations, whose bounds a proof reads.
    """
    given, activations = trace_network(network, inputs, in_units=True), None
    if isinstance(given, TracedActivations):
        activations = fields.replace(given, network=None)
        given = network if keeps_facts else given.network
    structure = jax.tree.structure(network)
    pairs = zip(jax.tree.leaves(network), structure.flatten_up_to(weights), strict=True)
    is_trained = (weight is not None for leaf, weight in pairs if eqx.is_array(leaf))
    marks = jax.tree.map(lambda leaf: eqx.is_array(leaf) and next(is_trained, False), given)
    return given, activations, eqx.filter(given, marks)


def _train(
    training: Training, chosen: dict[str, Any], key: PRNGKeyArray, show: bool | None
) -> Winner:
    """Train with the default settings, but for those that the user has `chosen`."""
    training, settings = _with_settings(training, chosen)
    winner = None
    if (part := part_of(training)) is not None:
        found = _search(*_with_settings(part, chosen), "strength" not in chosen, key, show)
        strength = min(found.strength, settings.strength)
        whole, shorter = _with_settings(training, chosen | {"strength": strength})
        shorter = shorter._replace(max_steps=math.ceil(_SHARE_ON_WHOLE * shorter.max_steps))
        with progress_bar("all the data", shorter.max_steps, show) as tick:
            start = on_whole(whole, part, found.x)
            winner = found.followed_by(race(whole, start[None], shorter, tick)[0])
    if winner is None or not np.isfinite(winner.loss):  # it may diverge on the rest of the data
        winner = _search(training, settings, "strength" not in chosen, key, show)
    with progress_bar("refine", None, show) as tick:
        return tighten(training, winner, settings, tick)


def _with_settings(training: Training, chosen: dict[str, Any]) -> tuple[Training, FitSettings]:
    settings = default_settings(training)._replace(**chosen)
    strength = np.asarray(settings.strength, training.inputs.dtype)
    return dataclasses.replace(training, strength=strength), settings


def _search(
    training: Training, settings: FitSettings, relaxes: bool, key: PRNGKeyArray, show: bool | None
) -> Winner:
    with progress_bar("fit", settings.max_steps, show) as tick:
        restarts = race(training, starts(training, settings.restarts, key), settings, tick)
    with progress_bar("refine", None, show) as tick:
        winner = consensus(training, restarts, settings, tick) if settings.scarce else restarts[0]
        return relax(training, winner, settings, tick) if relaxes else winner


def _final_run(
    training: Training, winner: Winner, rate: float | None
) -> tuple[AbstractNetwork, np.ndarray, Array]:
    """The model, its outputs and its first states."""
    model = decode(training, winner.x)
    if rate is not None:
        model = contracting.proved(model, rate)
    predictions, states = simulate(training, model, winner.x)
    return model, np.asarray(predictions), states


_units = compiled(Units.of)
