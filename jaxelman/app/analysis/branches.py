"""The report of `jaxelman continue`."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import PyTree

from ...dynamics.continuation.bifurcation import Bifurcation
from ...dynamics.continuation.branch import Branch
from ...dynamics.oscillations.wave import Oscillation
from .output import MAX_ROWS, omitted, table

_CRITICALITY = {True: "supercritical", False: "subcritical", None: ""}


def text(branches: Sequence[Branch]) -> str:
    """A heading for each branch, and a table of its events."""
    return "\n\n".join(_describe(number, branch) for number, branch in enumerate(branches, 1))


def _describe(number: int, branch: Branch) -> str:
    (name,), points = branch.varied, branch.bifurcations
    values, stable = branch.parameters[name], np.count_nonzero(branch.unstable == 0)
    heading = (
        f"Branch {number}: {_solutions(branch)}, {name} from {values[0]:.6g} to "
        f"{values[-1]:.6g}{', closed' * branch.closed}, {len(branch)} points, {stable} stable"
    )
    if not points:
        return f"{heading}\n  no bifurcations"
    at_rest = branch.kind == "equilibrium"
    of_pair, turning = ("hopf", "frequency") if at_rest else ("neimark_sacker", "angle")
    rows = [
        [
            point.kind,
            f"{point.parameters[name]:#.10g}",
            "{} to {}".format(*point.unstable),
            _CRITICALITY[point.supercritical],  # pyright: ignore[reportArgumentType]
            f"{getattr(point, turning):.6f}" if point.kind == of_pair else "",
        ]
        for point in points[:MAX_ROWS]
    ]
    events = table(["kind", name, "unstable", "criticality", turning], rows)
    return f"{heading}\n{events}{omitted(len(points) - MAX_ROWS, 'bifurcations')}"


def _solutions(branch: Branch) -> str:
    if branch.kind == "equilibrium":
        return "equilibria"
    periods = np.ravel(branch.solutions.period)[[0, -1]]
    span = " to ".join(dict.fromkeys(f"{period:.6g}" for period in periods))
    return "oscillations of " * (branch.kind == "oscillation") + f"period {span}"


def record(branches: Sequence[Branch]) -> dict[str, object]:
    """What `--json` prints."""
    return {"parameter": branches[0].varied[0], "branches": [*map(_branch_record, branches)]}


def _branch_record(branch: Branch) -> dict[str, object]:
    return {
        "kind": branch.kind,
        "period": getattr(branch.solutions, "period", None),
        "success": branch.success,
        "ends": branch.ends,
        "values": branch.parameters[branch.varied[0]],
        "unstable": branch.unstable,
        "bifurcations": [*map(_point_record, branch.bifurcations)],
    }


def _point_record(point: Bifurcation) -> dict[str, object]:
    names = "kind", "parameters", "supercritical", "angle", "frequency", "unstable"
    if point.kind == "hopf":
        names += ("first_lyapunov_coefficient",)
    return {name: getattr(point, name) for name in names} | _solution_record(point.solution)


def _solution_record(solution: PyTree) -> dict[str, object]:
    names = ("period", "harmonics") if isinstance(solution, Oscillation) else ("states",)
    return {name: getattr(solution, name) for name in names}
