"""Pictures of results. Each function draws on the matplotlib axes `ax`, and returns them.

Without `ax` it makes a new figure. Colours can be told apart by colour-blind readers.
"""

from .branches import branches
from .delayed import basins, envelopes, phase, roots, time_courses
from .design import design
from .fits import fit
from .fixed_points import fixed_points
from .graphs import graph
from .memories import recall
from .orbits import multipliers, orbit
from .sweeps import orbit_diagram, regimes

__all__ = [
    "basins",
    "branches",
    "design",
    "envelopes",
    "fit",
    "fixed_points",
    "graph",
    "multipliers",
    "orbit",
    "orbit_diagram",
    "phase",
    "recall",
    "regimes",
    "roots",
    "time_courses",
]
