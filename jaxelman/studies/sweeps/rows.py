"""What a sweep computes for each member: its row of the table.

A chunk takes three steps. A compiled program builds its networks, a solver follows them to their
attractors in slices, and a second program computes the further columns there.
"""

import abc
import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.devices import Answers, Indices, MemberArrays, map_members
from ...batching.jobs import Cost
from ...batching.tiles import own_bytes
from ...dynamics.attractors.attractor import Attractor, Regime
from ...dynamics.attractors.delayed import follow_delayed
from ...dynamics.attractors.merging import attractor_labels
from ...dynamics.attractors.regimes import follow
from ...dynamics.attractors.rotation import rotation_frequencies
from ...dynamics.simulate.problem import InitialValueProblem
from .members import SweepMembers
from .options import SweepOptions
from .recipe import Columns, Recipe, refuse_names

Types = dict[str, jax.ShapeDtypeStruct]

# A chaotic run lasts about this many transients, counting its steps with a tangent twice.
_TRANSIENTS_A_RUN = 1.5
# The solver's notes on a run take about this many states, with their copies between slices.
_STATES_A_RUN, _BYTES_A_PAIR = 64, 4
_LEAST_PERIODS = 128  # of a transient
# `follow_delayed` yields rows as they finish, so a chunk's cost only has to bound its size.
_DELAYED_FLOPS = 2**22
_MEASURED_AT_ONCE = 32  # delayed members, which finish a few at a time
# Quasiperiodic members are recorded together, up to this many, and this many flops a step.
_RECORDED_AT_ONCE, _RECORDED_FLOPS = 32, 2**15


class AbstractRows(abc.ABC):
    """The rows of one sweep.

    Attributes:
        frequency: The name of that column. It gives way to a parameter or a measure of that name.
    """

    def __init__(self, members: SweepMembers, options: SweepOptions, recipe: Recipe):
        self.members, self.options, self.recipe = members, options, recipe
        self.survey = recipe.survey()
        self.frequency = "frequency"
        while self.frequency in {*members.coords, *recipe.further_types}:
            self.frequency = f"run_{self.frequency}"
        if taken := recipe.further_types.keys() & self.own_types.keys():
            refuse_names(taken)

    @property
    @abc.abstractmethod
    def own_types(self) -> Types:
        """One member's entry in each column that the solver fills."""

    @abc.abstractmethod
    def cost(self) -> Cost:
        """What a member takes if its run does not settle."""

    @abc.abstractmethod
    def compute(self, size: int, chunk: range) -> Iterator[tuple[Indices, Answers]]:
        """Yield the chunk's members with their rows. Chunks of one `size` share their programs."""

    @property
    def types(self) -> Types:
        frequency = {self.frequency: jax.ShapeDtypeStruct((), self.recipe.state.dtype)}
        return self.own_types | frequency | self.recipe.further_types

    @property
    def cost_is_guess(self) -> bool:
        """Whether the user's step or measure holds work that cannot be counted."""
        is_measured = self.options.measure is not None
        return self.survey.step.is_guess or (is_measured and self.survey.whole.is_guess)

    def digest(self) -> str:
        """Equal only for sweeps with the same table."""
        options = dataclasses.replace(self.options, measure=None)
        return self.members.digest(f"{options}\n{self.recipe.digest()}")

    def _member_bytes(self) -> int:
        """The size of one member's arguments and of its row."""
        built = _bytes(self.recipe.argument_types)
        given = built if self.members.is_grid else own_bytes(self.members.batch)
        return given + _bytes(self.types)

    def _padded(self, size: int, chunk: range) -> Indices:
        """Spare places go to the next members, whose rows are dropped."""
        return np.arange(chunk.start, chunk.start + size) % self.members.batch.size


class _DiscreteRows(AbstractRows):
    @property
    def own_types(self) -> Types:
        dtype = self.recipe.state.dtype
        types = {
            "regime": jax.ShapeDtypeStruct((), np.int8),
            "period": jax.ShapeDtypeStruct((), np.int32),
            "exponent": jax.ShapeDtypeStruct((), dtype),
            "residual": jax.ShapeDtypeStruct((), dtype),
            "output_amplitude": jax.ShapeDtypeStruct((self.survey.outputs,), dtype),
        }
        counted = {"attractors": jax.ShapeDtypeStruct((), np.int16)}
        return types | counted if self.options.starts else types

    def cost(self) -> Cost:
        runs, period = self.options.starts + 1, self.recipe.argument_types["inputs"].shape[0]
        steps = _TRANSIENTS_A_RUN * max(self.options.transient, _LEAST_PERIODS * period)
        flops = runs * steps * self.survey.step.flops + self.survey.whole.flops
        pairs = runs**2  # of runs, to tell their attractors apart
        size = self._member_bytes() + runs * _bytes(self.recipe.state) + pairs
        # The members of a chunk are built, compared and measured all at once.
        each_run = _STATES_A_RUN * _bytes(self.recipe.state) + self.survey.step.bytes
        scratch = self.survey.whole.bytes + runs * each_run + _BYTES_A_PAIR * pairs
        return Cost(size, flops, scratch=scratch)

    def compute(self, size: int, chunk: range) -> Iterator[tuple[Indices, Answers]]:
        members = self._padded(size, chunk)
        found = members, *map_members(self._row, self.members.batch, members)
        members, rows, ends = jax.tree.map(lambda column: column[: len(chunk)], found)
        frequencies = np.full(len(chunk), np.nan, ends.dtype)
        if (turns := rows["regime"] == Regime.quasiperiodic).any():
            frequencies[turns] = self._frequencies(size, members[turns], ends[turns])
        yield members, rows | {self.frequency: frequencies}

    def _frequencies(self, size: int, members: Indices, ends: np.ndarray) -> np.ndarray:
        def build(arrays: MemberArrays) -> tuple:
            built = self.recipe.build(arrays)
            return built["network"], built["inputs"]

        period = self.recipe.argument_types["inputs"].shape[0]
        width = min(
            size, _RECORDED_AT_ONCE, int(_RECORDED_FLOPS // (self.survey.step.flops + 1)) + 1
        )
        return rotation_frequencies(build, self.members.batch, members, ends, period, width)

    def _row(self, arrays: MemberArrays) -> tuple[Columns, Float[Array, "2 n"]]:
        built = self.recipe.build(arrays)
        network, inputs = built["network"], built["inputs"]
        attractors = follow(network, inputs, built["starts"], self.options.transient)
        labels = attractor_labels(network, inputs, attractors) if self.options.starts else None
        columns, state, end = _attractor_columns(len(inputs), attractors, labels)
        return columns | self.recipe.further(arrays, state), end


class _DelayedRows(AbstractRows):
    @property
    def own_types(self) -> Types:
        regime = jax.ShapeDtypeStruct((), np.int8)
        return {"regime": regime, "end": self.recipe.state, "output_amplitude": self.recipe.state}

    def cost(self) -> Cost:
        return Cost(self._member_bytes(), _DELAYED_FLOPS, scratch=self.survey.whole.bytes)

    def compute(self, size: int, chunk: range) -> Iterator[tuple[Indices, Answers]]:
        def build(arrays: MemberArrays) -> InitialValueProblem:
            return self.recipe.build(arrays)["problem"]

        batch, members = self.members.batch, self._padded(size, chunk)
        for done, found in follow_delayed(build, batch, members, len(chunk), self.options.duration):
            rows = {"regime": found.regime, "end": found.end, "output_amplitude": found.amplitude}
            yield done, rows | {self.frequency: found.frequency} | self._measure(done, found.end)

    def _measure(self, members: Indices, ends: Float[np.ndarray, "members n"]) -> Answers:
        if not self.recipe.further_types:
            return {}
        count, batch = len(members), self.members.batch
        shape = math.ceil(count / _MEASURED_AT_ONCE), _MEASURED_AT_ONCE
        parts = [
            map_members(self.recipe.further, batch, members[group], ends[group])
            for group in np.resize(np.arange(count), shape)
        ]
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}


def rows_of(members: SweepMembers, options: SweepOptions) -> AbstractRows:
    recipe = Recipe.trace(members, options)
    is_delayed = "problem" in recipe.argument_types
    return (_DelayedRows if is_delayed else _DiscreteRows)(members, options, recipe)


def _bytes(types: PyTree[jax.ShapeDtypeStruct]) -> int:
    leaves = (leaf for leaf in jax.tree.leaves(types) if isinstance(leaf, jax.ShapeDtypeStruct))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


@bounded_jit(static=1)
def _attractor_columns(
    period: int, found: Attractor, labels: Int[Array, " runs"] | None
) -> tuple[Columns, Float[Array, " n"], Float[Array, "2 n"]]:
    """The columns, the state, and the state with its scales, of the first run, from rest."""
    columns = {}
    if labels is not None:
        is_first = labels == jnp.arange(len(labels))
        columns["attractors"] = is_first.sum(dtype=jnp.int16)
        found = jax.tree.map(lambda leaf: leaf[0], found)
    columns |= {
        "regime": found.regime,
        "period": found.multiple * period,
        "exponent": found.exponent,
        "residual": found.residual,
        "output_amplitude": found.amplitude,
    }
    return columns, found.state, jnp.stack([found.state, found.scales])
