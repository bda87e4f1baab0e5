"""Write a jaxpr as a listing, with its calls inlined and its loops unrolled.

Only the function that runs is read. A `custom_jvp` or `custom_vjp` rule is never looked at, and
`stop_gradient` is the identity. What cannot be enclosed matters only if it reaches the result.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ...core.internals import CALLED_FUNCTION, scan_layout
from .listing import MAX_INSTRUCTIONS, Listing, NoEnclosure, Symbol, Value, numbered
from .primitives import lower_primitive
from .selections import select

Result = Value | NoEnclosure


class Lowering:
    """Fills `listing`, and notes in `dtypes` every precision that the function uses."""

    def __init__(self) -> None:
        self.listing = Listing()
        self.dtypes: set[np.dtype] = set()
        self._turns = 0

    def call(self, function: Any, arguments: list) -> list[Result]:
        """The results of a jaxpr, closed or not."""
        jaxpr = getattr(function, "jaxpr", function)
        given = [*map(_as_constant, getattr(function, "consts", ())), *arguments]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> Result:
            if jnp.issubdtype(dtype := getattr(atom.aval, "dtype", bool), jnp.floating):
                self.dtypes.add(np.dtype(dtype))
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            try:
                results = self._equation(equation, [*map(read, equation.invars)])
            except NoEnclosure as obstacle:
                results = [obstacle] * len(equation.outvars)
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: JaxprEqn, operands: list[Result]) -> list:
        name, parameters = equation.primitive.name, equation.params
        if name in CALLED_FUNCTION:
            return self.call(parameters[CALLED_FUNCTION[name]], operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._while(parameters, operands)
        if name == "cond":
            return self._cond(parameters["branches"], _required(operands[0]), operands[1:])
        return lower_primitive(self.listing, equation, [*map(_required, operands)])

    def _cond(self, branches: tuple, which: Value, operands: list[Result]) -> list:
        if isinstance(which, np.ndarray):
            return self.call(branches[np.clip(int(which), 0, len(branches) - 1)], operands)
        cases = zip(*(self.call(branch, operands) for branch in branches), strict=True)
        return [select(self.listing, which, [*map(_required, each)]) for each in cases]

    def _while(self, parameters: dict[str, Any], operands: list[Result]) -> list[Result]:
        first, second = np.cumsum([parameters["cond_nconsts"], parameters["body_nconsts"]])
        carry = operands[second:]
        while True:
            (goes_on,) = self.call(parameters["cond_jaxpr"], operands[:first] + carry)
            goes_on = _required(goes_on)
            # Under `vmap` each entry has a condition of its own.
            if isinstance(goes_on, Symbol) or goes_on.size != 1:
                raise NoEnclosure("the primitive while with a number of iterations that varies")
            if not goes_on:
                return carry
            carry = self._turn(parameters["body_jaxpr"], operands[first:second] + carry)

    def _scan(self, equation: JaxprEqn, operands: list[Result]) -> list[Result]:
        body, turns = equation.params["jaxpr"], range(equation.params["length"])
        first, carried = scan_layout(equation)
        shared = first + carried
        constants, carry = operands[:first], operands[first:shared]
        sequences, rows = [*map(_required, operands[shared:])], {}
        for turn in reversed(turns) if equation.params["reverse"] else turns:
            items = [self.listing.take([x], numbered(x.shape)[turn, ...]) for x in sequences]
            results = self._turn(body, constants + carry + items)
            carry, rows[turn] = results[:carried], results[carried:]
        stacked = [
            self._stack([rows[turn][place] for turn in turns], variable)
            for place, variable in enumerate(equation.outvars[carried:])
        ]
        return carry + stacked

    def _stack(self, rows: list, variable: Any) -> Result:
        obstacles = [row for row in rows if isinstance(row, NoEnclosure)]
        return obstacles[0] if obstacles else self.listing.take(rows, numbered(variable.aval.shape))

    def _turn(self, body: Any, arguments: list[Result]) -> list[Result]:
        self._turns += 1
        if self._turns > MAX_INSTRUCTIONS:
            raise NoEnclosure(f"loops of over {MAX_INSTRUCTIONS:,} iterations")
        return self.call(body, arguments)


def _required(result: Result) -> Value:
    if isinstance(result, NoEnclosure):
        raise result
    return result


def _as_constant(value: Any) -> Result:
    if isinstance(value, jax.Ref) or jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
        return NoEnclosure("a random key or a mutable array")
    return np.asarray(value, jax.typeof(value).dtype)
