"""Compile for an H100 on a machine that has no GPU, and read the compiled program.

It needs the CUDA toolkit's `ptxas` and libdevice, and JAX's CUDA plugin, of JAX's own version, on
PYTHONPATH. The plugin's libraries can be left out:

    pip install --no-deps --target plugin jax-cuda13-pjrt==0.10.2 jax-cuda13-plugin==0.10.2

Nothing runs, so nothing is autotuned, and a real device may get other kernels.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

_DESCRIPTION = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 shared_memory_per_block_optin: 232448
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# The kernels are counted before LLVM sees them, so its passes would only take time.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", re.M)
_NAME = re.compile(r"%([\w.-]+)")
_WIDE_BYTES = 4096
_KERNELS = "fusion", "copy", "copy-start", "custom-call", "sort"


@functools.cache
def device():
    jax.devices()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology="1x1x1"
    ).devices[0]


def compile_for_h100(function, *arguments):
    """The arguments may be arrays, or only their shapes."""
    sharding = jax.sharding.make_single_device_sharding(device())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    return jax.jit(function).lower(*shapes).compile(_QUICKLY)


class Loop(NamedTuple):
    """One pass through a loop's body, with the loops of known length inside it."""

    kernels: int = 0
    wide: int = 0  # those of the kernels that work on members, and not on a few counters
    written: int = 0  # bytes
    tanhs: int = 0  # evaluations of the activation, over all lanes
    decisions: int = 0  # the loops and branches inside it, for which the host must be asked

    def plus(self, other, times=1):
        return Loop(*(own + times * more for own, more in zip(self, other, strict=True)))


def loops(program):
    """The main program and each of its loops."""
    text = program.as_text()
    bodies = {
        name: _INSTRUCTION.findall(body)
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
    }
    found = []

    def count(name):
        total = Loop()
        for _, shape, operation, rest in bodies[name]:
            called = [each for each in _NAME.findall(rest.partition("), ")[2]) if each in bodies]
            inner = [*map(count, called)]
            if operation == "while":
                (condition, body), trips = inner, re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                found.append(body if trips else body.plus(condition))
                total = total.plus(body, int(trips[1])) if trips else total.plus(Loop(decisions=1))
            elif operation == "conditional":
                total = total.plus(Loop(decisions=1))
            elif operation in _KERNELS:
                written = _bytes(shape) - sum(_left_in_place(bodies[each]) for each in called)
                total = total.plus(
                    Loop(1, written >= _WIDE_BYTES, written, sum(each.tanhs for each in inner))
                )
            elif operation == "tanh":
                total = total.plus(Loop(tanhs=sum(size for _, size in _arrays(shape))))
            elif operation in ("call", "async-start"):
                total = total.plus(inner[0])
        return total

    return [count(re.search(r"^ENTRY %(\S+)", text, re.M)[1]), *found]


def _left_in_place(kernel):
    """The bytes of a kernel's result that it does not write, as it only updates a slice."""
    shapes = {name: shape for name, shape, _, _ in kernel}
    updates = [each for each in kernel if each[2] == "dynamic-update-slice"]
    return sum(
        _bytes(shape) - _bytes(shapes[_NAME.findall(rest)[1]]) for _, shape, _, rest in updates[-1:]
    )


def _arrays(shape):
    for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape):
        yield int(bits or 8) // 8, math.prod(map(int, filter(None, sizes.split(","))))


def _bytes(shape):
    return sum(size * count for size, count in _arrays(shape))
