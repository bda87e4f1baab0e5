"""Everything that leans on another library's internals, for want of a public route.

Each function has a test in tests/core/test_internals.py that fails when the library changes.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec
from jaxlib import xla_client

if TYPE_CHECKING:
    import diffrax

# The parameter that holds the function, for each primitive that only calls one.
CALLED_FUNCTION = {
    **dict.fromkeys(["jit", "remat2", "checkpoint"], "jaxpr"),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call", "closed_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}


def literals_as_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """Turn the floats written in a program into its last constants, and return their values.

    Floats inside the functions that it calls, such as the body of a loop, stay where they are.
    """
    values = {}

    def lift(atom: Any) -> Any:
        aval: Any = atom.aval
        if not (isinstance(atom, Literal) and jnp.issubdtype(aval.dtype, jnp.inexact)):
            return atom
        variable = Var(aval.update(weak_type=False))
        values[variable] = np.asarray(atom.val, aval.dtype)
        return variable

    equations = [old.replace(invars=[*map(lift, old.invars)]) for old in jaxpr.eqns]
    results = [*map(lift, jaxpr.outvars)]
    lifted = jaxpr.replace(constvars=[*jaxpr.constvars, *values], eqns=equations, outvars=results)
    return lifted, list(values.values())


def apply_equation(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    """The results of one equation of a program."""
    primitive: Any = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those it carries."""

    def count_alike(outer: Any, inner: Any) -> int:
        return sum(x.aval.shape == aval.shape for x, aval in zip(outer, inner, strict=True))

    # What is scanned over has one axis more outside the body. Versions of JAX agree on that.
    body = equation.params["jaxpr"]
    carried = count_alike(equation.outvars, body.out_avals)
    return count_alike(equation.invars, body.in_avals) - carried, carried


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    """Whether a program is being lowered for `jax.export`, or for another platform than the CPU."""
    module = context.module_context
    return module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",)


@functools.cache
def spare_cpu() -> Any:
    """A CPU device that shares no threads with JAX's own."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]


def is_reentrant(program: jax.stages.Lowered) -> bool:
    """Whether threads may run a program at once. Batched LAPACK calls could then deadlock."""
    return not re.search(r'lapack_.*num_batch_dims = "[1-9]', program.as_text())


def varying_axes(array: Any) -> frozenset[str]:
    """Inside `jax.shard_map`, the mesh axes along which an array's type says that it varies."""
    return jax.typeof(array).manual_axis_type.varying


def retyped(array: Any, mesh: AbstractMesh, varying: frozenset[str] = frozenset()) -> jax.Array:
    """One device's array, with this mesh and these `varying_axes` in its type.

    Unlike `jax.lax.pcast`, it can take axes away, and its gradient never communicates.
    """
    old = jax.typeof(array).sharding.mesh, varying_axes(array)
    with jax.sharding.use_abstract_mesh(
        jax.sharding.get_abstract_mesh() if old[0].empty else old[0]
    ):
        return (
            array if old == (mesh, varying) else _retype.bind(array, old=old, new=(mesh, varying))
        )


def maps_over_shards() -> bool:
    """Whether an enclosing `vmap` runs along a sharded axis, which it hides from the types."""
    from jax._src.core import get_axis_env

    return bool(get_axis_env().explicit_mesh_axis_names)


def without_varying_types() -> contextlib.AbstractContextManager:
    """Trace as `jax.shard_map` does with `check_vma=False`."""
    from jax._src.config import _check_vma

    return _check_vma(False)


def _retyped_aval(aval: Any, old: tuple, new: tuple) -> Any:
    sharding = NamedSharding(new[0], PartitionSpec())
    return aval.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=new[1]))


_retype = Primitive("retype")
_retype.def_abstract_eval(_retyped_aval)
mlir.register_lowering(_retype, lambda context, array, old, new: [array])
ad.deflinear2(_retype, lambda cotangent, _, old, new: [retyped(cotangent, *old)])
batching.defvectorized(_retype)


def torch_forward_hooks(module: Any) -> tuple[list[Callable], list[Callable]]:
    """The hooks that run before and after a PyTorch module's `forward`, the global ones too."""
    from torch.nn.modules import module as shared

    before = shared._global_forward_pre_hooks | module._forward_pre_hooks
    after = shared._global_forward_hooks | module._forward_hooks
    return list(before.values()), list(after.values())


def with_last_gradient(lbfgs_state: Any, gradient: jax.Array) -> Any:
    """Make optax's L-BFGS take its next change of gradient from `gradient`, as damping needs."""
    return lbfgs_state._replace(updates=gradient)


def any_across_vmap(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any lane of the enclosing `vmap`s. A branch on it stays a branch."""
    return equinox.internal.unvmap_any(flag)


def max_across_vmap(count: jax.Array) -> jax.Array:
    """The largest `count` in any lane of the enclosing `vmap`s."""
    return equinox.internal.unvmap_max(count)


def unchecked_output_times(ts: jax.Array, adjoint: "diffrax.AbstractAdjoint") -> dict[str, Any]:
    """Options for `diffeqsolve` that save at `ts`, at the end, and the solver's own states.

    diffrax checks `SaveAt(ts=...)` with a host callback, which would stall an accelerator and which
    `jax.export` refuses. So it is asked for as many saved steps instead, which take the same room,
    and its loop is then given the times. The steps are not limited.
    """
    import diffrax

    def saving(outputs: diffrax.SubSaveAt) -> diffrax.SaveAt:
        subs = [outputs, diffrax.SubSaveAt(t1=True)]
        return diffrax.SaveAt(subs=subs, solver_state=True, controller_state=True)

    return {
        "saveat": saving(diffrax.SubSaveAt(steps=True)),
        "max_steps": len(ts),
        "adjoint": _adjoint_with_own_saveat()(adjoint, saving(diffrax.SubSaveAt(ts=ts))),
    }


@functools.cache
def _adjoint_with_own_saveat() -> type:
    """Defined on first use, since only `simulate` should wait for diffrax to be imported."""
    import diffrax

    class OwnSaveAt(diffrax.AbstractAdjoint):
        inner: diffrax.AbstractAdjoint
        saveat: diffrax.SaveAt

        def loop(self, **options: Any) -> Any:
            return self.inner.loop(**options | {"saveat": self.saveat, "max_steps": None})

    return OwnSaveAt
