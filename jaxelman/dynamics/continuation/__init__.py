"""How a solution changes with parameters, and where it bifurcates.

`paths/` follows any curve of solutions. `discrete/`, `delayed/` and `waves/` supply the equations,
of orbits, equilibria and oscillations. The first two are laid out alike:

    entry.py       where branches start: the `AbstractFamily` that the public calls use
    family.py      the user's `build`, traced
    branches.py    the `AbstractKind` of a branch in one parameter
    curves.py      that of a bifurcation's curve in two
    critical.py    the defining systems of bifurcations
    corrector.py   Newton's method
    implicit.py    `locate_bifurcation` and its derivatives
"""
