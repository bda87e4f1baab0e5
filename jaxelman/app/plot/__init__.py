"""Pictures of results. Each function draws on the matplotlib axes `ax`, and returns them.

Without `ax` it makes a new figure. Colours can be told apart by colour-blind readers.
"""

from .delayed import basins, envelopes, phase, roots, time_courses
from .graphs import graph
from .orbits import multipliers, orbit

__all__ = [
    "basins",
    "envelopes",
    "graph",
    "multipliers",
    "orbit",
    "phase",
    "roots",
    "time_courses",
]
