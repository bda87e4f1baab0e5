"""Pictures of results. Each function draws on the matplotlib axes `ax`, and returns them.

Without `ax` it makes a new figure. Colours can be told apart by colour-blind readers.
"""

from .branches import branches
from .certificates import boxes, envelopes
from .delayed import basins, equilibria, phase, roots, time_courses
from .design import design
from .fits import fit
from .fixed_points import fixed_points
from .graphs import graph
from .memories import recall
from .orbits import multipliers, orbit, orbits
from .oscillations import oscillation
from .responses import frequency_response
from .sweeps import orbit_diagram, regimes

__all__ = [
    "basins",
    "boxes",
    "branches",
    "design",
    "envelopes",
    "equilibria",
    "fit",
    "fixed_points",
    "frequency_response",
    "graph",
    "multipliers",
    "orbit",
    "orbit_diagram",
    "orbits",
    "oscillation",
    "phase",
    "recall",
    "regimes",
    "roots",
    "time_courses",
]
