"""`scan` and `fori_loop` for the steps of a tile. On a CPU they are JAX's own.

A small network's step takes a GPU far less time than starting a kernel does, or than telling the
host whether a loop goes on. So there the body is taken entry by entry (`entries.py`) and unrolled,
which lets XLA fuse many steps into one kernel. A loop whose length is known only as it runs goes in
blocks of a fixed length. A body that is too large, or has an unusual operation, stays as it is.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, Int, PyTree

from ..hardware.target import on_cpu
from ..tiles import where_lanes
from .entries import EntryInterpreter, NotByEntries

Carry = TypeVar("Carry")

# The steps between two questions to the host. Each answer takes about as long as a few kernels.
_BLOCK_STEPS = 64
# The steps in one kernel. More would gain little, and compile slowly.
_FUSED_STEPS = 16
# XLA fuses no more operations than about this, and gives a kernel no more results.
_FUSED_OPERATIONS, _FUSED_RESULTS = 6000, 96
_FEWEST_LANES = 16  # a narrower tile is not worth the compilation
_IN_FUSED_BODY = contextvars.ContextVar("in_fused_body", default=False)


# Called as `drive(body, carry, xs, unroll=...)`, like `jax.lax.scan`.
Drive = Callable[..., tuple[PyTree, PyTree]]


def scan(
    body: Callable[[Carry, PyTree], tuple[Carry, PyTree]], carry: Carry, xs: PyTree, steps: int = 1
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan` for a body that takes so many `steps`. The carry's arrays end in the lanes."""
    return _fuse(jax.lax.scan, body, carry, xs, steps)


def repeat(
    count: Int[Array, ""] | int, body: Callable[[Array, Carry], Carry], carry: Carry, steps: int
) -> Carry:
    """`jax.lax.fori_loop(0, count, body, carry)`, for a body that takes so many `steps`.

    On an accelerator the last block is run in full, and what it does beyond `count` is dropped.
    """
    length = block_length(steps)
    if length == 1:
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)

    def if_wanted(old: Carry, at: list[Array]) -> tuple[Carry, None]:
        index, left = at
        return where_lanes(left > 0, body(index, old), old), None

    def in_blocks(body: Callable, carry: PyTree, xs: list[Array], unroll: int = 1) -> tuple:
        indices, left = xs

        def block(number: Array, carry: PyTree) -> PyTree:
            now = [indices + number * length, left - number * length]
            return jax.lax.scan(body, carry, now, unroll=unroll)[0]

        return jax.lax.fori_loop(jnp.int32(0), (left[0] + length - 1) // length, block, carry), []

    indices = jnp.arange(length, dtype=jnp.int32)
    return _fuse(in_blocks, if_wanted, carry, [indices, jnp.int32(count) - indices], steps)[0]


def block_length(steps: int) -> int:
    """How often `repeat` runs a body of so many steps at a time. Its multiples waste nothing."""
    if on_cpu():
        return 1
    fused = math.ceil(_FUSED_STEPS / steps)
    return fused * math.ceil(_BLOCK_STEPS / (fused * steps))


def _fuse(drive: Drive, body: Callable, carry: PyTree, xs: PyTree, steps: int) -> tuple:
    # A body of many steps holds a loop of its own, which is fused instead.
    if on_cpu() or _IN_FUSED_BODY.get() or steps > _FUSED_STEPS:
        return drive(body, carry, xs)
    lanes = max((a.shape[-1] for a in jax.tree.leaves(carry) if jnp.ndim(a) > 1), default=0)
    if lanes >= _FEWEST_LANES and len(jax.tree.leaves(xs)[0]):
        with contextlib.suppress(NotByEntries):
            return _TracedLoop(drive, body, carry, xs, EntryInterpreter(lanes), steps).run()
    return drive(body, carry, xs)


class _TracedLoop:
    """A traced loop. Its methods take the leaves that the body closes over, carries and reads."""

    def __init__(
        self,
        drive: Drive,
        body: Callable,
        carry: PyTree,
        xs: PyTree,
        interpreter: EntryInterpreter,
        steps: int,
    ):
        self.drive, self.interpreter, self.steps = drive, interpreter, steps
        rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
        # JAX remembers the trace of a function that it has seen, so give it a new one.
        trace = jax.make_jaxpr(lambda *given: body(*given), return_shape=True)
        token = _IN_FUSED_BODY.set(True)
        try:
            traced, shapes = trace(carry, rows)
        finally:
            _IN_FUSED_BODY.reset(token)
        self.jaxpr, self.returned = traced.jaxpr, jax.tree.structure(shapes)
        self.carried, self.stacked = (
            [leaf.shape for leaf in jax.tree.leaves(part)] for part in shapes
        )
        self.arguments = [
            [*map(jnp.asarray, jax.tree.leaves(tree))] for tree in (traced.consts, carry, xs)
        ]

    def run(self) -> tuple[PyTree, PyTree]:
        loop = jax.custom_jvp(self._fused)
        loop.defjvp(self._plain_derivative, symbolic_zeros=True)
        return self.returned.unflatten(jax.tree.leaves(loop(*self.arguments)))

    def _fused(self, constants: list, carry: list, xs: list) -> tuple[list, list]:
        interpreter, count = self.interpreter, len(carry)

        def apart(values: list) -> list:
            pairs = zip(values, self.carried, strict=True)
            return [interpreter.vectors(v) if interpreter.lanes in s else v for v, s in pairs]

        def as_grids(carry: list) -> list:
            pairs = zip(carry, self.carried, strict=True)
            return [interpreter.from_vectors(v, s) if isinstance(v, list) else v for v, s in pairs]

        @jax.jit
        def step(constants: list, carry: list, x: list) -> tuple[list, list]:
            results = interpreter.evaluate(ClosedJaxpr(self.jaxpr, constants), as_grids(carry) + x)
            return apart(results[:count]), [*map(interpreter.join, results[count:], self.stacked)]

        def unrolled(unroll: int) -> tuple[list, list]:
            return self.drive(functools.partial(step, constants), start, xs, unroll=unroll)

        start = apart(carry)
        operations = len(step.trace(constants, start, [x[0] for x in xs]).jaxpr.eqns)
        unroll = self._unroll(operations, len(xs[0]))
        # A CPU that runs this plan, for a test, would only take longer to compile it unrolled.
        end, ys = jax.lax.platform_dependent(
            cpu=lambda: unrolled(1), default=lambda: unrolled(unroll)
        )
        return [*map(interpreter.join, as_grids(end), self.carried)], ys

    def _unroll(self, operations: int, length: int) -> int:
        """How many bodies to fuse. What is left over is compiled too, so prefer a divisor."""
        results = sum(math.prod(self.interpreter.grid_shape(shape)) for shape in self.stacked)
        most = min(_FUSED_OPERATIONS // max(operations, 1), _FUSED_RESULTS // max(results, 1))
        if not most:
            raise NotByEntries
        wanted = math.ceil(_FUSED_STEPS / self.steps)
        choices = range(min(wanted, most), min(2 * wanted, most) + 1)
        return next((unroll for unroll in choices if length % unroll == 0), choices[0])

    def _plain(self, constants: list, carry: list, xs: list) -> tuple[list, list]:
        def step(carry: list, x: list) -> tuple[list, list]:
            results = jaxpr_as_fun(ClosedJaxpr(self.jaxpr, constants))(*carry, *x)
            return results[: len(carry)], results[len(carry) :]

        return self.drive(step, carry, xs)

    def _plain_derivative(self, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        """Only the body as it was written has the user's custom derivatives."""
        moves = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
        moved, still = eqx.partition(primals, moves)
        return jax.jvp(
            lambda moved: self._plain(*eqx.combine(moved, still)),
            [moved],
            [eqx.filter(tangents, moves)],
        )
