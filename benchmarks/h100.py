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
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([\w-]+)\((.*)$", re.M)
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

    depth: int
    trips: int | None  # None if the host must be asked each time
    kernels: int
    written: int  # bytes
    tanhs: int  # evaluations of the activation, over all lanes
    inner: int  # the loops and branches inside it that the host must decide


def loops(program):
    """Each loop of a compiled program, outermost first."""
    text = program.as_text()
    bodies = {
        name: _INSTRUCTION.findall(body)
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
    }
    found = []

    def count(name, depth):
        """Kernels, bytes, activations and decisions."""
        total = [0, 0, 0, 0]
        for shape, operation, rest in bodies[name]:
            called = re.findall(r"%([\w.-]+)", rest.partition("), ")[2])
            called = [each for each in called if each in bodies]
            part = [0, 0, _entries(shape) if operation == "tanh" else 0, 0]
            if operation == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                place, (condition, body) = len(found), called
                each = count(body, depth + 1)
                if not known:
                    each[0] += count(condition, depth + 1)[0]
                found.insert(place, Loop(depth, known and int(known[1]), *each))
                part = [int(known[1]) * x for x in each] if known else [0, 0, 0, 1]
            elif operation == "conditional":
                for branch in called:
                    count(branch, depth + 1)
                part = [0, 0, 0, 1]
            elif operation in _KERNELS:
                updates = any(
                    "dynamic-update-slice" == op for c in called for _, op, _ in bodies[c]
                )
                part = [
                    1,
                    0 if updates else _bytes(shape),
                    sum(count(c, depth)[2] for c in called),
                    0,
                ]
            elif called:
                part = count(called[0], depth)
            total = [a + b for a, b in zip(total, part, strict=True)]
        return total

    whole = count(re.search(r"^ENTRY %(\S+)", text, re.M)[1], 1)
    return [Loop(0, 1, *whole), *found]


def _arrays(shape):
    for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape):
        yield int(bits or 8) // 8, math.prod(map(int, filter(None, sizes.split(","))))


def _entries(shape):
    return sum(count for _, count in _arrays(shape))


def _bytes(shape):
    return sum(size * count for size, count in _arrays(shape))
