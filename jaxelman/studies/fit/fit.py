"""Fit a discrete network to measured sequences, by minimising the error of its free run.

This is the output-error method of system identification. objective.py states the loss, starts.py
where the restarts begin, and search.py how one of them is chosen.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ...core import fields
from ...core.checks import as_count, as_key, float_dtype, is_concrete, require_single
from ...core.contexts import standard_modes
from ...core.progress import progress as progress_bar
from ...dynamics.arguments import as_network
from ...models.base import AbstractNetwork
from ...models.offers import takes_units
from ...models.traced import TracedActivations, trace_network, with_arrays
from ...models.units import Units
from ...models.wrapped import from_step
from ..optimise.sensitivity import as_records
from . import contracting
from .objective import Training, compiled, decode, simulate
from .search import Winner, race, relax, tighten
from .settings import FitSettings, default_settings
from .starts import starts
from .units import Rescaled

_ORDINARY_SCALE = 3  # data within this factor of standard suits any network as it is
_WRAPPER_HANDICAP = 0.3  # in the logarithm of the RMSE: how much better a wrapper must be


class Fit(eqx.Module):
    """What `fit` returns. Everything but the losses is in the data's own units.

    Attributes:
        model: The trained network.
        losses: The chosen restart's mean squared error at each step, with each channel in units of
            its standard deviation.
        state: The state that `inputs[0]` meets, for each sequence.
        inputs: The data's inputs.
        outputs: The data's outputs.
        predictions: What the model answers to `inputs`, from `state`.
        restart_losses: Each restart's loss when it left the race. Infinite if it could not start.
        regularization: The strength that the model was last trained with.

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
    inputs: Float[Array, "*batch time r"]
    outputs: Float[Array, "*batch time m"]
    predictions: Float[Array, "*batch time m"]
    restart_losses: Float[Array, " restarts"]
    regularization: float

    @property
    def rmse(self) -> Float[Array, " m"]:
        """Each channel's root mean squared error on the training data."""
        errors = (self.predictions - self.outputs).reshape(-1, self.outputs.shape[-1])
        return jnp.sqrt(jnp.mean(jnp.square(errors), axis=0))

    def __repr__(self) -> str:
        if not (isinstance(self.outputs, jax.Array) and is_concrete(self)):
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
    key: PRNGKeyArray,
    contraction: float | None = None,
    state: PyTree | None = None,
    trainable: PyTree | None = None,
    regularization: float | None = None,
    restarts: int | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Train a network so that its free run reproduces `outputs`, in the data's own units.

    Args:
        network: Any one discrete network.
        inputs: One sequence (time, r), or a batch (..., time, r). A vector is one channel.
        outputs: What was measured, likewise. Row k answers row k of `inputs`.
        periodic: Each sequence is one period of a steady state, so the loss sits on the orbit that
            the network reaches from rest.
        key: A JAX random key, for the restarts.
        contraction: Keep the network contracting at this rate per step, as `certify` then proves.
        state: The state that `inputs[0]` meets, if known. Otherwise it is fitted too.
        trainable: Which arrays to train. The default is `trainable(network)`, which leaves alpha.
        regularization: The strength of a penalty on sensitivity to noise in the state, and on large
            weights. 1 suits scarce data, and 0 is none. By default it is chosen from the data.
        restarts: How many starts race each other, by default 4 to 16. The first is the network as
            given.
        max_steps: The length of the race. The default is 30 to 300, or up to 2,000 for L-BFGS.
            Choosing the regularization adds shorter rounds.
        progress: True or False to insist on a progress bar, or on none.

    Returns:
        A `Fit`, whose `model` is of the network's own class.

    Example:
        ```python
        net, inputs = je.Elman(1, 1, 1, key=jax.random.key(0)), np.sin(np.arange(20.0))
        fitted = je.fit(net, inputs, 2 * inputs, key=jax.random.key(0), restarts=1, max_steps=9)
        assert fitted.rmse < 0.5
        ```
    """
    network, key = as_network(network), as_key(key)
    if not is_concrete((network, inputs, outputs, state, key)):
        raise ValueError("fit got traced values; call it outside jit, vmap and grad")
    require_single("network", network.batch_shape)
    dtype = float_dtype(network, inputs, outputs)
    inputs, outputs = as_records(network, inputs, outputs, dtype)
    if inputs.shape[:-1] != outputs.shape[:-1] or not inputs.size:
        raise ValueError(
            f"inputs has shape {inputs.shape} and outputs {outputs.shape}, but the same sequences "
            "were expected in both, and at least one"
        )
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
    states = _known_states(network, state, inputs, bool(periodic))
    sequences = [array.reshape(-1, *array.shape[-2:]) for array in (inputs, outputs)]
    units = _units(sequences[0]), _units(sequences[1])
    candidates = _candidates(network, _trained_arrays(network, trainable), units)
    trainings = [
        Training(
            *_traced(candidate, weights, inputs, keeps_facts=contraction is not None),
            inputs=sequences[0],
            outputs=sequences[1],
            units=units,
            known_states=states,
            rate=None if contraction is None else np.asarray(contraction, dtype),
            strength=np.zeros((), dtype),
            counted=np.ones(inputs.shape[-2], dtype),
            periodic=bool(periodic),
        )
        for candidate, weights in candidates
    ]
    settings = default_settings(trainings[0])._replace(**chosen)
    winners = [_train(one, settings, regularization is None, key, progress) for one in trainings]
    scores = [winner.loss + _WRAPPER_HANDICAP * index for index, winner in enumerate(winners)]
    if not np.isfinite(scores).any():
        fault = "settles on no orbit" if periodic else "diverges"
        fault += " under these inputs" + " or breaks the rate" * (contraction is not None)
        raise ValueError(f"from every start the network {fault}; give it weaker feedback")
    best = np.argmin(scores)
    return _result(
        candidates[best][0], trainings[best], winners[best], inputs, outputs, contraction
    )


def _known_states(
    network: AbstractNetwork, state: PyTree | None, inputs: Array, periodic: bool
) -> Float[Array, "sequences n"] | None:
    if state is None:
        return None
    if periodic:
        raise ValueError("state is given, but with periodic=True the orbit decides the state")
    flat, batch = network.as_state("state", state, inputs.dtype), inputs.shape[:-2]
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

    One that cannot take up units may be written for the data's or for standardised ones. Try both.
    """
    offset, scale = map(np.concatenate, zip(*units, strict=True))
    if takes_units(network) or np.r_[scale, 1 / scale, abs(offset)].max() <= _ORDINARY_SCALE:
        return [(network, weights)]
    wrapped = from_step(Rescaled(network, *units), network.rest_state)
    inner = eqx.tree_at(lambda net: net.function.network, eqx.filter(wrapped, False), weights)
    return [(network, weights), (wrapped, inner)]


def _traced(
    network: AbstractNetwork, weights: PyTree, inputs: Array, keeps_facts: bool
) -> tuple[AbstractNetwork, TracedActivations | None, PyTree]:
    """The fields `given`, `activations` and `weights` of a `Training`.

    The arrays of `given` begin with those of `network`, in order. If it `keeps_facts`, so do its
    activations, whose bounds a proof reads.
    """
    with jax.default_matmul_precision("highest"):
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
    training: Training, settings: FitSettings, relaxes: bool, key: PRNGKeyArray, show: bool | None
) -> Winner:
    strength = np.asarray(settings.strength, training.inputs.dtype)
    training = dataclasses.replace(training, strength=strength)
    with progress_bar("fit", settings.max_steps, show) as tick:
        winner = race(training, starts(training, settings.restarts, key), settings, tick)
    with progress_bar("refine", None, show) as tick:
        if relaxes:
            winner = relax(training, winner, settings, tick)
        return tighten(training, winner, settings, tick)


def _result(
    network: AbstractNetwork,
    training: Training,
    winner: Winner,
    inputs: Array,
    outputs: Array,
    rate: float | None,
) -> Fit:
    model = decode(training, winner.x)
    if rate is not None:
        model = contracting.proved(model, rate)
    predictions, states = simulate(training, model, winner.x)
    return Fit(
        with_arrays(network, [leaf for leaf in jax.tree.leaves(model) if eqx.is_array(leaf)]),
        losses=jnp.asarray(winner.errors),
        state=network.unflatten_state(states.reshape(*inputs.shape[:-2], -1)),
        inputs=inputs,
        outputs=outputs,
        predictions=predictions.reshape(outputs.shape),
        restart_losses=jnp.asarray(winner.restart_errors),
        regularization=winner.strength,
    )


_units = compiled(Units.of)
