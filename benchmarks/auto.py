"""AUTO-07p on a driven Elman network, without its Python layer.

It needs Debian's packages auto-07p and gfortran.
"""

import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

KINDS = {1: "branch_point", 2: "fold", 7: "period_doubling", 8: "neimark_sacker"}
MOST_POINTS = 20_000


@functools.cache
def _compiled():
    """The folder of the program. It is removed at exit."""
    folder = tempfile.TemporaryDirectory()
    files = subprocess.check_output(["dpkg", "-L", "auto-07p"], text=True).split()
    sources = [
        Path(__file__).resolve().with_suffix(".f90"),
        *(f for f in files if f.endswith(".o")),
    ]
    subprocess.run(
        ["gfortran", "-O2", "-fopenmp", *sources, "-o", "auto"], cwd=folder.name, check=True
    )
    return folder


def follow(case, varied, ends, values, state, step):
    """The events as (kind, parameter), and the seconds that AUTO's process took."""
    index, drive = "ga".index(varied) + 1, np.array(case["u"]) @ np.array(case["B"]).T
    constants = dict(NDIM=len(state), IPS=-1, IRS=0, ILP=1, ICP=[index], ISP=2, ISW=1, NPAR=12)
    constants |= dict(NMX=MOST_POINTS, NPR=10**6, MXBF=0, IID=0, ITMX=20, ITNW=8, NWTN=5, JAC=1)
    constants |= dict(EPSL=1e-10, EPSU=1e-10, EPSS=1e-8, IADS=1, DSMIN=1e-7, DSMAX=step)
    constants |= dict(DS=min(0.01, step), UZSTOP={index: [ends[0] - 1e-3, ends[1]]})
    head = [len(state), len(drive), case["alpha"], float(values["g"]), float(values["a"])]
    numbers = np.concatenate([np.ravel(case["A"], "F"), drive.ravel(), case["b"], state])
    program, environment = f"{_compiled().name}/auto", os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "net.txt").write_text("\n".join(map(str, [*head, *numbers.tolist()])))
        (folder / "fort.2").write_text("".join(f"{k} = {v}\n" for k, v in constants.items()))
        (folder / "fort.3").touch()
        began = time.perf_counter()
        subprocess.run([program], cwd=folder, capture_output=True, env=environment)
        seconds, lines = time.perf_counter() - began, (folder / "fort.8").read_text().splitlines()
    events = []
    while lines:
        header = [*map(int, lines[0].split())]
        numbers = [float(number) for line in lines[1 : 1 + header[8]] for number in line.split()]
        if kind := KINDS.get(int(np.fmod(header[2], 10))):
            events.append((kind, numbers[index - 1 - header[11]]))
        lines = lines[1 + header[8] :]
    return events, seconds
