"""One call for everything that can be proved of a network as a whole."""

from typing import overload

from ..batching.host import IfBatched, for_each_member
from ..core.checks import as_count
from ..models.delayed import AbstractDelayedNetwork, require_delayed
from .contraction.certificate import Certificate, certify_discrete
from .delayed.certificate import DelayedCertificate, certify_delayed
from .step_form import Provable, require_provable


@overload
def certify(network: Provable, period: int | None = None) -> Certificate: ...


@overload
def certify(network: AbstractDelayedNetwork) -> DelayedCertificate: ...


def certify(
    network: Provable | AbstractDelayedNetwork, period: int | None = None
) -> Certificate | DelayedCertificate | IfBatched:
    """Prove what can be proved of a network, on the host and with outward rounding.

    True in a certificate means proved. False means not proved, and the printed report says why.

    Args:
        network: An Elman, OHF Elman or layered network, whose orbits under every input are then
            the subject. Or a MAM or `DelayedNetwork`, whose equilibria are.
        period: The period of the input. Only condition A11, of an OHF network, needs it.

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
        if period is not None:
            raise ValueError(f"period is {period}, but a delayed network's proofs take none")
        return for_each_member("certify", certify_delayed, network=(network, None))
    require_provable("certify", network, ", or a MAM or DelayedNetwork")
    period = None if period is None else as_count("period", period)
    return for_each_member(
        "certify", lambda network: certify_discrete(network, period), network=(network, None)
    )
