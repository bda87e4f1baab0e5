"""Everything that leans on another library's internals, for want of a public route.

Each function has a test in tests/core/test_internals.py that fails when the library changes.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var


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


def is_reentrant(program: jax.stages.Lowered) -> bool:
    """Whether threads may run a program at once. Batched LAPACK calls could then deadlock."""
    return not re.search(r'lapack_.*num_batch_dims = "[1-9]', program.as_text())


def torch_forward_hooks(module: Any) -> tuple[list[Callable], list[Callable]]:
    """The hooks that run before and after a PyTorch module's `forward`, the global ones too."""
    from torch.nn.modules import module as shared

    before = shared._global_forward_pre_hooks | module._forward_pre_hooks
    after = shared._global_forward_hooks | module._forward_hooks
    return list(before.values()), list(after.values())


def with_last_gradient(lbfgs_state: Any, gradient: jax.Array) -> Any:
    """Make optax's L-BFGS take its next change of gradient from `gradient`, as damping needs."""
    return lbfgs_state._replace(updates=gradient)
