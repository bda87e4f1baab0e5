"""One call for everything that can be proved of a network as a whole."""

from collections.abc import Callable
from typing import overload

import numpy as np

from ..batching.host import HostArrayLike, IfBatched, for_each_member
from ..core.checks import as_count, require
from ..models.base import AbstractNetwork
from ..models.delayed import AbstractDelayedNetwork, require_delayed
from .contraction.certificate import Certificate, certify_discrete
from .contraction.gated import certify_gated, gated_layers
from .delayed.certificate import DelayedCertificate, certify_delayed
from .step_form import require_provable


@overload
def certify(
    network: AbstractNetwork,
    period: int | None = None,
    *,
    input_bound: HostArrayLike | None = None,
    progress: bool | None = None,
) -> Certificate: ...


@overload
def certify(
    network: AbstractDelayedNetwork, *, progress: bool | None = None
) -> DelayedCertificate: ...


def certify(
    network: AbstractNetwork | AbstractDelayedNetwork,
    period: int | None = None,
    *,
    input_bound: HostArrayLike | None = None,
    progress: bool | None = None,
) -> Certificate | DelayedCertificate | IfBatched:
    """Prove what can be proved of a network, on the host and with outward rounding.

    True in a certificate means proved. False means not proved, and the printed report says why.

    Args:
        network: For claims about the orbits under every input: an Elman, OHF Elman or layered
            network, a reservoir, a GRU or an LSTM. For claims about equilibria: a `MAM` or a
            `DelayedNetwork`.
        period: The period of the input. It matters only for an `OHFElman` with a linear output
            layer, whose feedback could resonate at that period.
        input_bound: Only inputs with `|u| <= input_bound` count: one number, or one for each input.
            A GRU or an LSTM needs it for a contraction factor below 1, and an LSTM for a finite
            `box`. The claims for other discrete networks hold for all inputs anyway.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A `Certificate` or a `DelayedCertificate`. A batch of networks gives a `PerMember` of them.

    Example:
        ```python
        proof = je.certify(je.Elman.from_weights([[2.0]], [[1.0]]))
        assert proof.exists and not proof.unique
        ```
    """
    prove = _prover(network, period, input_bound)
    return for_each_member("certify", prove, show=progress, network=(network, None))


def _prover(
    network: AbstractNetwork | AbstractDelayedNetwork,
    period: int | None,
    input_bound: HostArrayLike | None,
) -> Callable[..., Certificate | DelayedCertificate]:
    """Check the arguments, and return the function that certifies one member of the batch."""
    if isinstance(network, AbstractDelayedNetwork):
        require_delayed(network)
        for name, value in (("period", period), ("input_bound", input_bound)):
            if value is not None:
                raise ValueError(f"{name} is {value}, but it applies only to discrete networks")
        return certify_delayed
    period = None if period is None else as_count("period", period)
    if gated_layers(network):
        bound = _as_input_bound(input_bound, network.in_size)
        return lambda network: certify_gated(network, bound)
    require_provable("certify", network, ", a GRU or an LSTM, or a MAM or DelayedNetwork")
    _as_input_bound(input_bound, network.in_size)
    return lambda network: certify_discrete(network, period)


def _as_input_bound(input_bound: HostArrayLike | None, size: int | None) -> np.ndarray:
    bound = np.asarray(np.inf if input_bound is None else input_bound, np.float64)
    if bound.shape not in ((), (size,)):
        raise ValueError(f"input_bound has shape {bound.shape}, but () or ({size},) was expected")
    require("input_bound", bound, lambda bound: bound >= 0, "at least 0")
    return np.full(size or 1, bound)
