"""Fit a discrete network to measured sequences."""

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
from ...core.progress import progress as progress_bar
from ...dynamics.arguments import as_network
from ...models.base import AbstractNetwork
from ...models.wrapped import from_step
from ..optimise.sensitivity import as_records
from . import contracting
from .objective import Training, decode, simulate
from .plan import Plan, default_plan
from .search import Outcome, race, relax, tighten
from .starts import starts
from .units import Rescaled, Units, is_transparent

_ORDINARY_SCALE = 3  # data within this factor of standard suits any network as it is
_WRAPPER_HANDICAP = 0.3  # in the logarithm of the RMSE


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
    settings: dict[str, Any] = {
        name: as_count(name, count) for name, count in counts.items() if count is not None
    }
    if regularization is not None:
        settings["strength"] = regularization

    given = _training(network, inputs, outputs, bool(periodic), contraction, state, trainable)
    plan = default_plan(given)._replace(**settings)
    trials = [
        (training, _train(training, plan, regularization is None, key, progress))
        for training in _candidates(given)
    ]
    scores = [outcome.loss + _WRAPPER_HANDICAP * (t is not given) for t, outcome in trials]
    if not np.isfinite(scores).any():
        fault = "settles on no orbit" if periodic else "diverges"
        fault += " under these inputs" + " or breaks the rate" * (contraction is not None)
        raise ValueError(f"from every start the network {fault}; give it weaker feedback")
    return _result(*trials[np.argmin(scores)], inputs, outputs, contraction)


def _training(
    network: AbstractNetwork,
    inputs: Array,
    outputs: Array,
    periodic: bool,
    rate: float | None,
    state: PyTree | None,
    trainable: PyTree | None,
) -> Training:
    """Check the state and the filter, and lay the sequences along one axis."""
    dtype, batch = inputs.dtype, inputs.shape[:-2]
    if state is not None:
        if periodic:
            raise ValueError("state is given, but with periodic=True the orbit decides the state")
        flat = network.as_state("state", state, dtype)
        if flat.shape[:-1] not in ((), batch):
            raise ValueError(f"state has batch axes {flat.shape[:-1]}, but the data has {batch}")
        state = jnp.broadcast_to(flat, (*batch, flat.shape[-1])).reshape(-1, flat.shape[-1])
    network = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype) if eqx.is_inexact_array(leaf) else leaf, network
    )
    chosen = eqx.filter(network, fields.trainable(network) if trainable is None else trainable)
    weights = eqx.filter(chosen, eqx.is_inexact_array)
    if not jax.tree.leaves(weights):
        raise ValueError(
            "network has no array to train; give from_step an equinox module or a "
            "jax.tree_util.Partial, since values that a function closes over cannot be replaced"
        )
    inputs, outputs = (array.reshape(-1, *array.shape[-2:]) for array in (inputs, outputs))
    return Training(
        network,
        weights,
        inputs,
        outputs,
        units=(_units(inputs), _units(outputs)),
        known_states=state,
        rate=None if rate is None else np.asarray(rate, dtype),
        strength=np.zeros((), dtype),
        counted=np.ones(inputs.shape[1], dtype),
        periodic=periodic,
    )


def _candidates(training: Training) -> list[Training]:
    """An opaque network may be written for the data's units or for standardised ones. Try both."""
    offset, scale = map(np.concatenate, zip(*training.units, strict=True))
    sizes = np.r_[scale, 1 / scale, abs(offset)]
    if is_transparent(training.given) or sizes.max() <= _ORDINARY_SCALE:
        return [training]
    wrapped = from_step(Rescaled(training.given, *training.units), training.given.rest_state)
    weights = eqx.tree_at(
        lambda net: net.function.network, eqx.filter(wrapped, False), training.weights
    )
    return [training, dataclasses.replace(training, given=wrapped, weights=weights)]


def _train(
    training: Training, plan: Plan, relaxes: bool, key: PRNGKeyArray, show: bool | None
) -> Outcome:
    strength = np.asarray(plan.strength, training.inputs.dtype)
    training = dataclasses.replace(training, strength=strength)
    with progress_bar("fit", plan.max_steps, show) as tick:
        outcome = race(training, starts(training, plan.restarts, key), plan, tick)
    with progress_bar("refine", None, show) as tick:
        if relaxes:
            outcome = relax(training, outcome, plan, tick)
        return tighten(training, outcome, plan, tick)


def _result(
    training: Training, outcome: Outcome, inputs: Array, outputs: Array, rate: float | None
) -> Fit:
    model = decode(training, outcome.x)
    if rate is not None:
        model = contracting.proved(model, rate)
    predictions, states = simulate(training, model, outcome.x)
    return Fit(
        model,
        losses=jnp.asarray(outcome.errors),
        state=model.unflatten_state(states.reshape(*inputs.shape[:-2], -1)),
        inputs=inputs,
        outputs=outputs,
        predictions=predictions.reshape(outputs.shape),
        restart_losses=jnp.asarray(outcome.rivals),
        regularization=outcome.strength,
    )


_units = jax.jit(Units.of)
