import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "names",
    [
        "run closure",
        pytest.param("orbit lyapunov contraction", marks=pytest.mark.thorough),
        pytest.param("simulate", marks=pytest.mark.thorough),
    ],
)
def test_calls_and_gradients_stay_sharded_with_no_traffic_in_their_loops(names):
    program = Path(__file__).with_name("sharded.py")
    subprocess.run([sys.executable, program, *names.split()], check=True, timeout=900)
