"""Run the tests and then every benchmark, on whatever device JAX finds: python -m benchmarks"""

import subprocess
import sys

BENCHMARKS = (
    "orbits training sweeps continuation equilibrium_branches delays delays_interfaces exponents "
    "unroll oscillations roots design memory proofs fit trained reservoirs responses calls"
).split()

modules = ["pytest", *(f"benchmarks.{name}" for name in BENCHMARKS)]
# Each has its own process, so that one's memory and settings do not reach the next.
failed = [name for name in modules if subprocess.run([sys.executable, "-m", name]).returncode]
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
