"""Where the restarts of `fit` begin: the given network, linear models of the data, and draws."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ...core.fields import replace
from ...models.elman import AbstractElman
from ...models.offers import takes_units
from . import contracting
from .objective import Training, compiled
from .subspace import LinearModel, identify
from .units import has_editable_graph, scale_contexts

_PERTURBATION = 0.3  # how far a restart moves arrays of unknown meaning, relative to their size
_BIAS = 0.3  # the spread of a drawn bias, which keeps a tanh off its plateaus
_SPARE_COUPLING = 0.3  # of the neurons that a linear model leaves over, under a contraction rate
_ROOM = 0.2  # how far inside a contraction rate a linear start lies, as a share of 1 - rate
_OTHER_STARTS = 4  # beside the linear models
# The strength of a fresh network's loops, and how much of its own past each neuron keeps.
_LOOP_STYLES = (0.3, 0.8), (1.0, 0.0), (0.4, 0.0)
# The size of a neuron's input in a linear start, from nearly linear to visibly curved.
_LINEAR_SWINGS = 0.03, 0.25, 0.1, 0.1, 0.25, 0.25, 0.6


def starts(training: Training, count: int, key: PRNGKeyArray) -> Float[np.ndarray, "count x"]:
    """The unknowns of each restart. The first is the network as given."""
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    given = training.given
    if takes_units(given):
        networks = [given, *(_in_units(training, net) for net in _standard(training, count, rng))]
        rows = [encoded(training, network) for network in networks[:count]]
    else:
        rows = _PERTURBATION * rng.normal(size=(count, training.weight_count))
        rows[0] = 0
    return np.pad(rows, ((0, 0), (0, training.state_count))).astype(training.inputs.dtype)


def _standard(training: Training, count: int, rng: np.random.Generator) -> list[Any]:
    """Networks for standardised data: the given one, linear models of the data, and fresh draws."""
    given, linear = training.given, _linear_starts(training, count, rng)
    styles = np.resize(_LOOP_STYLES, (max(count - 2 - len(linear), 0), 2))
    fresh = [
        _with_calm_loops(_fresh(training, rng), *style[:, None])
        for style in styles.astype(training.inputs.dtype)
    ]
    return [*linear[:1], given, *linear[1:], *fresh]


def _linear_starts(training: Training, count: int, rng: np.random.Generator) -> list[AbstractElman]:
    """Only a dense Elman network with a readout has a weight for each matrix of a linear model."""
    given = training.given
    if not isinstance(given, AbstractElman) or given.C is None or given.is_sparse:
        return []
    rate = 1.0 if training.rate is None else float(training.rate)
    radius = rate * (1 - _ROOM * (1 - rate))
    models = identify(*training.standard_data(), max_order=given.hidden_size, radius=radius)
    swings = np.resize(_LINEAR_SWINGS, max(count - _OTHER_STARTS, count // 2))
    # Many starts are for scarce data, on which the simpler model generalises better.
    pairs = zip(2 * models + count * models[-1:], swings, strict=False)
    return [_imitating(training, model, swing, rng) for model, swing in pairs]


def _fresh(training: Training, rng: np.random.Generator) -> Any:
    """The network with new matrices and biases in place of those that are trained."""

    def draw(leaf: Any, trained: Array | None) -> Any:
        if trained is None or not leaf.ndim:
            return leaf
        spread = _BIAS if leaf.ndim == 1 else 1 / math.sqrt(3 * leaf.shape[-1])
        return (spread * rng.normal(size=leaf.shape)).astype(leaf.dtype)

    return jax.tree.map(draw, training.given, training.weights)


def _imitating(
    training: Training, model: LinearModel, swing: float, rng: np.random.Generator
) -> AbstractElman:
    """An Elman network that is this linear model for as long as its neurons are linear."""
    network: AbstractElman = training.given
    runnable: Any = training.runnable(network)
    f = network.activation if runnable is network else runnable.bound().activation
    n, alpha = network.hidden_size, float(network.alpha)
    # A relu is linear only well away from zero.
    point = np.where(np.asarray(f(-jnp.ones(n)) == f(jnp.zeros(n))), 1.0, 0.0)
    value, slope = map(np.asarray, jax.jvp(f, (jnp.asarray(point),), (jnp.ones(n),)))
    slope = np.where(slope != 0, slope, 1)
    # Neurons that the model leaves over get weak random weights, and are not read yet.
    order, r = model.B.shape
    A, B = (rng.normal(size=(n, size)) / math.sqrt(3 * size) for size in (n, r))
    if training.rate is not None:  # so that they add nothing to the norm
        A = _SPARE_COUPLING * A * (np.arange(n) >= order)
    A[:order], B[:order] = np.pad(model.A, ((0, 0), (0, n - order))), model.B
    # Any basis gives the same linear model, but another curvature.
    basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
    # Each context then lies `swing * slope` times the model's state from its steady value.
    A = (basis @ A @ basis.T - alpha * np.eye(n)) / slope
    B, C = swing * basis @ B, model.C @ basis.T[:order] / (swing * slope)
    arrays = {"A": A, "B": B, "C": C, "output_bias": -C @ value}
    arrays["hidden_bias"] = point - A @ value / (1 - alpha)
    if hasattr(network, "D"):
        arrays["D"] = np.zeros((len(C), len(C)))
    return replace(network, **{name: x.astype(network.A.dtype) for name, x in arrays.items()})


def encoded(training: Training, network: Any) -> np.ndarray:
    """The unknowns but for the states. A network that breaks the rate is weakened first."""
    weightings = []
    if training.rate is not None:
        network, weightings = contracting.inside(network, float(training.rate))
    return np.r_[_encode(training, network), weightings]


@compiled
def _with_calm_loops(network: Any, strength: Array, memory: Array) -> Any:
    """Weaken the loops, which might diverge, and slow the neurons that feed themselves."""
    if not has_editable_graph(network):
        return network
    layered = contracting.weakened(network, strength).as_layered()
    weights = dict(layered.weights)
    for name, size in layered.graph.sizes.items():
        if (name, name, 1) in weights:
            weights[name, name, 1] += memory * jnp.eye(size, dtype=memory.dtype)
    return scale_contexts(network.with_graph_arrays(weights, layered.biases), -1)


@compiled
def _in_units(training: Training, network: Any) -> Any:
    return network.in_units(*training.units)


_encode = compiled(Training.encode)
