"""One call for everything that can be proved of a network as a whole."""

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
    network: AbstractNetwork, period: int | None = None, *, input_bound: HostArrayLike | None = None
) -> Certificate: ...


@overload
def certify(network: AbstractDelayedNetwork) -> DelayedCertificate: ...


def certify(
    network: AbstractNetwork | AbstractDelayedNetwork,
    period: int | None = None,
    *,
    input_bound: HostArrayLike | None = None,
) -> Certificate | DelayedCertificate | IfBatched:
    """Prove what can be proved of a network, on the host and with outward rounding.

    True in a certificate means proved. False means not proved, and the printed report says why.

    Args:
        network: An Elman, OHF Elman or layered network, a reservoir, a GRU or an LSTM, whose orbits
            under every input are then the subject. Or a MAM or `DelayedNetwork`, whose equilibria
            are.
        period: The period of the input. Only condition A11, of an OHF network, needs it.
        input_bound: Only inputs with `|u| <= input_bound` count: one number, or one for each input.
            A GRU or an LSTM needs it for a factor below 1, and an LSTM for a finite box. The claims
            for other discrete networks hold for all inputs anyway.

    Returns:
        A `Certificate` or a `DelayedCertificate`. A batch of networks gives a `PerMember` of them.

    Example:
        ```python
        proof = je.certify(je.Elman.from_weights([[2.0]], [[1.0]]))
        assert proof.exists and not proof.unique
        ```
    """
    if isinstance(network, AbstractDelayedNetwork):
        require_delayed(network)
        for name, value in (("period", period), ("input_bound", input_bound)):
            if value is not None:
                raise ValueError(f"{name} is {value}, but a delayed network's proofs take none")
        return for_each_member("certify", certify_delayed, network=(network, None))
    period = None if period is None else as_count("period", period)
    if gated_layers(network):
        bound = _as_input_bound(input_bound, network.in_size)
        return for_each_member(
            "certify", lambda network: certify_gated(network, bound), network=(network, None)
        )
    require_provable("certify", network, ", a GRU or an LSTM, or a MAM or DelayedNetwork")
    _as_input_bound(input_bound, network.in_size)
    return for_each_member(
        "certify", lambda network: certify_discrete(network, period), network=(network, None)
    )


def _as_input_bound(input_bound: HostArrayLike | None, size: int | None) -> np.ndarray:
    bound = np.asarray(np.inf if input_bound is None else input_bound, np.float64)
    if bound.shape not in ((), (size,)):
        raise ValueError(f"input_bound has shape {bound.shape}, but () or ({size},) was expected")
    require("input_bound", bound, lambda bound: bound >= 0, "at least 0")
    return np.full(size or 1, bound)
