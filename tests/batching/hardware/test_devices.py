import subprocess
import sys

PROGRAM = """
import os, threading
import jax, jax.numpy as jnp, numpy as np
from jaxelman.batching.hardware import devices

jax.config.update("jax_num_cpu_devices", 3)
os.environ["JAXELMAN_PLAN"] = "accelerator"  # so they count as accelerators
used, pair = np.full(40, -1), threading.Barrier(2, timeout=60)

def work(chunk):
    pair.wait()  # two chunks must be running at once
    yield np.array(chunk), {"device": np.full(len(chunk), jnp.zeros(1).device.id)}

def keep(members, answers):
    used[members] = answers["device"]

devices.spread(work, keep, [range(k, k + 5) for k in range(0, 40, 5)], {}, reentrant=True)
assert set(used) == {0, 1, 2}, used
"""


def test_chunks_run_side_by_side_on_every_device():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
