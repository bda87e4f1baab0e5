"""The periodic orbit of a discrete network, with its multipliers and certificates."""

import dataclasses
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jaxtyping import Float

from ...core.results import Reason
from ...dynamics.arguments import state_size
from ...dynamics.attractors.attractor import Regime
from ...dynamics.attractors.regimes import follow
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.orbits.periodic import periodic_orbit
from ...dynamics.stability.floquet import Spectrum, floquet
from ...models.base import AbstractNetwork
from ...models.offers import has_graph, offers
from ...proofs.certify import certify
from ...proofs.contraction.certificate import Certificate
from ...proofs.orbits.certificate import OrbitCertificate, certify_orbit
from .counting import OrbitCount, count_orbits
from .output import MAX_ROWS, complex_text, decimals, omitted, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Beyond this many entries in the orbit's Jacobians, its proof would take minutes.
MAX_PROOF_ENTRIES = 2**23
_COLUMNS_SHOWN, _COLUMNS_A_TABLE, _MULTIPLIERS_SHOWN = 16, 8, 16


@dataclasses.dataclass(frozen=True, eq=False)
class DiscreteAnalysis:
    """Anything that could not be computed is None, and `notes` says why."""

    network: AbstractNetwork
    inputs: Float[np.ndarray, "period r"]
    orbit: Orbit
    spectrum: Spectrum | None
    certificate: Certificate | None
    orbit_certificate: OrbitCertificate | None
    count: OrbitCount | None
    notes: list[str]
    instead: str  # what the run from rest does, if it does not settle on the orbit

    @classmethod
    def of(
        cls, network: AbstractNetwork, inputs: np.ndarray, guess: np.ndarray | None, prove: bool
    ) -> Self:
        orbit = periodic_orbit(network, inputs, guess)
        spectrum = floquet(network, inputs, orbit) if orbit.success else None
        certificate, orbit_certificate, count, notes = None, None, None, []
        is_reached = spectrum is not None and orbit.settled and spectrum.exponents[0] <= 0
        instead = "" if is_reached or guess is not None else _run_from_rest(network, inputs)
        if prove:
            certificate = certify(network, len(inputs), input_bound=abs(inputs).max(0))
            count = count_orbits(network, inputs, certificate)
            if len(inputs) * _width(network) ** 2 > MAX_PROOF_ENTRIES:
                notes.append(
                    "The orbit is too large to prove here: call certify_orbit from Python."
                )
            elif orbit.success:
                orbit_certificate = certify_orbit(network, inputs, orbit)
        proofs = certificate, orbit_certificate, count
        return cls(network, inputs, orbit, spectrum, *proofs, notes, instead)

    @property
    def failure(self) -> str:
        reason = Reason(int(self.orbit.result))
        return f"no periodic orbit: {reason.message}" if reason else ""

    def columns(self) -> dict[str, np.ndarray]:
        """The variables for k = 0..N, numbered as by Covachev and Covacheva (2020).

        Their row k is our row k - 1.
        """
        network, states, outputs = self.network, self.orbit.states, self.orbit.outputs
        if offers(network, "variables"):
            variables = type(network).variables  # pyright: ignore[reportAttributeAccessIssue]
            found = jax.jit(jax.vmap(variables, (None, 0, 0)))(network, states, self.inputs)
            columns = found | {"y": outputs}
        else:
            columns = {"state": states, "y": outputs}
        rows = np.arange(-1, len(self.inputs))
        return {name: np.asarray(values)[rows] for name, values in columns.items()}

    def record(self) -> dict[str, object]:
        orbit, spectrum = self.orbit, self.spectrum
        rows = {"k": np.arange(orbit.period + 1), **self.columns()} if spectrum else None
        return {
            "model": type(self.network).__name__,
            "period": orbit.period,
            "inputs": self.inputs,
            "success": orbit.success,
            "result": Reason(int(orbit.result)).name,
            "residual": orbit.residual,
            "settled": orbit.settled,
            "orbit": rows,
            "multipliers": spectrum and np.asarray(spectrum.multipliers, complex),
            "exponents": spectrum and spectrum.exponents,
            "stable": spectrum and spectrum.stable,
            "certificate": self.certificate,
            "orbit_certificate": self.orbit_certificate,
            "orbit_count": self.count,
            "notes": [self.instead, *self.notes] if self.instead else self.notes,
        }

    def text(self) -> str:
        found = [self._orbit_text(), _spectrum_text(self.spectrum)] if self.spectrum else []
        head = [self.network.summary(), self.instead or None]
        parts = [*head, *found, self.certificate, self.orbit_certificate, self.count, *self.notes]
        return "\n\n".join(str(part) for part in parts if part is not None)

    def draw(self, figure: "Figure") -> None:
        """Draw the columns of the table, under its names and with its k."""
        from .. import plot
        from ..plot.orbits import draw_channels
        from ..plot.style import legend

        columns = self.columns()
        names = np.reshape(list(columns), (2 if len(columns) == 4 else 1, -1)).tolist()
        rows = [[*row, "multipliers"] for row in names]
        if has_graph(self.network) and not offers(self.network, "variables"):
            rows.insert(0, ["graph"] * len(rows[0]))
        figure.set_size_inches(4.6 * len(rows[0]), 3.6 * len(rows))
        axes = figure.subplot_mosaic(rows)  # pyright: ignore
        for name, values in columns.items():
            draw_channels(axes[name], values, name, first=1)
            axes[name].set_ylabel(name)
            legend(axes[name])
        if self.spectrum:
            plot.multipliers(self.spectrum, axes["multipliers"])
        if "graph" in axes:
            plot.graph(self.network, axes["graph"])

    def _orbit_text(self) -> str:
        orbit, columns = self.orbit, self.columns()
        tables: list[dict[str, np.ndarray]] = [{}]
        for name, values in columns.items():
            cells = decimals(values[:MAX_ROWS, :_COLUMNS_SHOWN]).T
            if tables[-1] and len(tables[-1]) + len(cells) > _COLUMNS_A_TABLE:
                tables.append({})
            for index, column in enumerate(cells):
                if len(tables[-1]) == _COLUMNS_A_TABLE:
                    tables.append({})
                tables[-1][f"{name}{index + 1}"] = column
        hidden = sum(max(values.shape[1] - _COLUMNS_SHOWN, 0) for values in columns.values())
        return (
            f"Orbit of period {orbit.period}, with residual {orbit.residual:.1e}\n"
            + "\n\n".join(map(_numbered_table, tables))
            + omitted(orbit.period + 1 - MAX_ROWS, "rows")
            + omitted(hidden, "columns")
        )


def _numbered_table(columns: dict[str, np.ndarray]) -> str:
    rows = zip(*columns.values(), strict=True)
    return table(["k", *columns], [[str(k), *row] for k, row in enumerate(rows)])


def _run_from_rest(network: AbstractNetwork, inputs: np.ndarray) -> str:
    found = follow(network, inputs)
    regime, period = Regime(int(found.regime)), len(inputs)
    if regime == Regime.periodic:
        return "The run from rest settles only slowly, and perhaps not on an orbit shown here."
    ends = {
        Regime.subharmonic: f"settles on one of period {period * int(found.multiple)}",
        Regime.diverged: "diverges",
        Regime.unresolved: "has reached no attractor by the end",
    }
    end = ends.get(regime, f"is {regime.name}")
    return f"The run from rest does not settle on an orbit of period {period}: it {end}."


def _width(network: AbstractNetwork) -> int:
    """The size of the state, or the number of neurons if that is greater."""
    if not has_graph(network):
        return state_size(network)
    layered = network.as_layered()
    layers = layered.layers.values()
    return max(len(layered.rest_state), sum(layer.size for layer in layers))


def _spectrum_text(spectrum: Spectrum) -> str:
    multipliers, exponents = np.asarray(spectrum.multipliers), np.asarray(spectrum.exponents)
    rows = [
        [complex_text(z), f"{abs(z):.6g}", f"{exponent:.6g}"]
        for z, exponent in zip(multipliers[:_MULTIPLIERS_SHOWN], exponents, strict=False)
    ]
    verdict = "unstable" if exponents[0] > 0 else "marginal"
    verdict = "stable" if spectrum.stable else verdict
    return (
        f"Floquet multipliers: the orbit is {verdict}\n"
        + table(["multiplier", "modulus", "exponent per step"], rows)
        + omitted(len(multipliers) - len(rows), "multipliers")
    )
