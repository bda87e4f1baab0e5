"""The results of `continuation`: a branch, and a batch of them."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int, PyTree

from ...core.contexts import standard_modes
from ...core.fields import construct
from ...core.results import Reason, Result
from ...core.text import printable
from .bifurcation import Bifurcation, Site
from .paths.kinds import End
from .paths.paths import Paths
from .paths.points import Points

if TYPE_CHECKING:
    import xarray as xr

_FAILURES = {
    End.no_start: Reason.not_converged,
    End.diverged: Reason.diverged,
    End.stalled: Reason.stalled,
    End.max_steps: Reason.max_steps_reached,
    End.not_resolved: Reason.not_resolved,
}
_EVENTS_SHOWN = 20
_FOUND = construct(Result, code=np.zeros((), np.int8))


class Branch:
    """A curve of solutions, as K points from one end to the other.

    Attributes:
        parameters: The K values of every parameter that was given.
        solutions: The K solutions as one batch: an `Orbit`, an `Equilibrium` or an `Oscillation`.
        unstable: How many multipliers of each lie outside the unit circle, or how many roots to the
            right of the imaginary axis. On a curve of bifurcations, the critical ones do not count.
        bifurcations: The events between the points, in order.
        kind: "orbit", "equilibrium", "oscillation", or the bifurcation that a curve consists of.
        varied: The names of the varied parameters.
        input_period: For orbits, the steps of the input's period. Their own is a multiple of it.
        ends: Why it ends at its first and at its last point: "range", "closed", "merged" into
            the branch that it is born from, at a "resonance" of a Neimark-Sacker curve, at a
            Hopf curve's "bogdanov_takens" point, or where a cycle nears an "infinite_period".
            Failures are "stalled", "diverged", "not_resolved", "max_steps" and "no_start".
        closed: Whether it is a loop. Its last point is then its first.
        gap: None, unless a frequency response was lost and then found again from its other end.
            Then it is the number of points in the first piece.
        success: Whether neither end is a failure. If one is, the points so far are kept.
        result: The failure, if any.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        branch = je.continuation(build, {"gain": (-2, 0)}, at={"drive": 0.0})
        assert branch.success and np.all(branch.unstable == (branch.parameters["gain"] < -1))
        assert len(branch.where(gain=-0.5)) == 1
        ```
    """

    def __init__(self, paths: Paths, member: int):
        kind = paths.kind
        self._kind, self._paths, self._member = kind, paths, member
        self.kind, self.varied, self.input_period = kind.name, kind.names, kind.input_period
        ends = paths.ends(member)
        self.ends = ends[0].name, ends[1].name
        self.closed, self.gap = ends[0] == End.closed, None
        reason = next((_FAILURES[end] for end in _FAILURES if end in ends), Reason.success)
        self.success = reason == Reason.success
        self.result = construct(Result, code=np.asarray(reason, np.int8))

    @functools.cached_property
    def _points(self) -> Points:
        return self._paths.points(self._member)

    @functools.cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        return self._kind.parameters(self._points)

    @functools.cached_property
    def unstable(self) -> Int[np.ndarray, " points"]:
        return self._points.unstable

    @functools.cached_property
    @standard_modes
    def solutions(self) -> PyTree:
        return self._kind.solutions(self._points)

    @functools.cached_property
    def bifurcations(self) -> list[Bifurcation]:
        def number(value: float | None) -> np.floating | None:
            return None if value is None else self._kind.dtype.type(value)

        at, values = self._paths.at_events, self._paths.event_parameters
        width, points = self._kind.high[-1] - self._kind.low[-1], []
        for event, unstable, index, direction in self._paths.passages(self._member):
            row = event.row
            # Where a doubled orbit has halved, its exponents are those of two periods.
            exponents = at.exponents[row] / (
                1 + (event.is_last and event.kind == "period_doubling")
            )
            exponents, tangent = exponents[~np.isnan(exponents)], direction * at.tangent[row]
            flags = event.rank, event.is_last, self._kind.is_wide
            point = construct(
                Bifurcation,
                kind=event.kind,
                parameters={name: column[row] for name, column in values.items()},
                solution=event.solution,
                supercritical=event.supercritical,
                angle=number(event.angle),
                frequency=number(event.frequency),
                eigenvector=event.eigenvector,
                first_lyapunov_coefficient=number(event.first_lyapunov_coefficient),
                unstable=unstable,
                index=index,
                result=_FOUND,
                varied=self.varied,
                _site=Site(tangent, at.memory[row], exponents, width, *flags),
            )
            points.append(point)
        return points

    @standard_modes
    def where(self, **value: float) -> PyTree:
        """All solutions at one value of a varied parameter, in order, and solved there.

        Args:
            **value: Such as `gain=2.45`.

        Returns:
            A batch of solutions, which is empty if the branch does not reach that value.
        """
        return self._kind.solutions(self._solve_at(value))

    @standard_modes
    def parameters_where(self, **value: float) -> dict[str, np.ndarray]:
        """The parameters of the solutions that `where` gives. On a curve, both vary."""
        return self._kind.parameters(self._solve_at(value))

    def _solve_at(self, value: dict[str, float]) -> Points:
        if len(value) != 1 or not value.keys() <= set(self.varied):
            raise ValueError(f"got {list(value)}, but one of {list(self.varied)} was expected")
        ((name, number),) = value.items()
        if np.ndim(number) or not np.isfinite(number):
            raise ValueError(f"{name} is {number}, but one finite number was expected")
        entry = self.varied.index(name) - len(self.varied)
        return self._paths.solve_at(
            self._member, entry, float(self.parameters[name].dtype.type(number))
        )

    def to_xarray(self) -> "xr.Dataset":
        """The branch as a dataset.

        Returns:
            The parameters, the solutions' `states` and `unstable` along the axis "point". Along
            "bifurcation" lie the events' `kind`, `angle`, `critical_frequency` and `index`,
            `supercritical` as 1, 0 or NaN, and each varied parameter as `bifurcation_<name>`.
        """
        import xarray as xr

        def events(values: list, dtype: type = float) -> tuple[tuple[str], np.ndarray]:
            return ("bifurcation",), np.array(values, dtype)

        points = self.bifurcations
        variables = {
            name: (("point", *axes), values)
            for name, (axes, values) in self._kind.variables(self.solutions).items()
        }
        variables |= {
            "unstable": (("point",), self.unstable),
            "kind": events([point.kind for point in points], str),
            "index": events([point.index for point in points], int),
            "angle": events([point.angle for point in points]),
            "critical_frequency": events([point.frequency for point in points]),
            "supercritical": events([point.supercritical for point in points]),
        }
        for name in self.varied:
            variables[f"bifurcation_{name}"] = events([point.parameters[name] for point in points])
        taken = {
            *variables,
            "bifurcation",
            *(axis for axes, _ in variables.values() for axis in axes),
        }
        coords = {
            f"parameter_{name}" if name in taken else name: ("point", values)
            for name, values in self.parameters.items()
        }
        return xr.Dataset(variables, coords, {"kind": self.kind, "ends": list(self.ends)})

    def __len__(self) -> int:
        return self._points.rows

    def __repr__(self) -> str:
        if not len(self):
            return f"Branch(no points, {self.result})"
        columns = {printable(name): self.parameters[name] for name in self.varied}
        spans = ", ".join(f"{name} {x.min():.6g} to {x.max():.6g}" for name, x in columns.items())
        what = self._kind.plural if len(self.varied) == 1 else f"{self.kind} points"
        head = f"Branch({len(self)} {what}, {spans}{', closed' * self.closed}, {self.result})"
        lines = [*map(repr, self.bifurcations[:_EVENTS_SHOWN])]
        if (more := len(self.bifurcations) - _EVENTS_SHOWN) > 0:
            lines.append(f"and {more} more")
        return "\n  ".join([head, *lines])


class Branches:
    """A batch of branches. Index it, or iterate over its first axis.

    Attributes:
        shape: That of the batch.
        success: Of each branch.
        closed: Likewise.
        result: Likewise.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        branches = je.continuation(build, {"gain": (0, 0.5)}, at={"drive": [0.1, 0.2]})
        assert branches.success.all() and branches[1].parameters["drive"][0] > 0.1
        ```
    """

    def __init__(self, members: np.ndarray):
        self._members, self.shape = members, members.shape

    @property
    def success(self) -> Bool[np.ndarray, "*batch"]:
        return self.result.code == 0  # pyright: ignore[reportReturnType]

    @property
    def closed(self) -> Bool[np.ndarray, "*batch"]:
        return np.array([branch.closed for branch in self.flat], bool).reshape(self.shape)

    @property
    def result(self) -> Result:
        codes = np.array([branch.result.code for branch in self.flat], np.int8)
        return construct(Result, code=codes.reshape(self.shape))

    @property
    def flat(self) -> list[Branch]:
        """All branches in one list."""
        return list(self._members.flat)

    def __getitem__(self, index: object) -> "Branch | Branches":
        picked = self._members[index]  # pyright: ignore
        return Branches(picked) if isinstance(picked, np.ndarray) else picked

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator["Branch | Branches"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Branches(shape {self.shape}, {self.result})"
