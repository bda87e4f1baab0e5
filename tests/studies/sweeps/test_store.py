import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
import zarr

import jaxelman as je
from jaxelman.studies.sweeps.members import grid_members
from tests.studies.sweeps.program import GRID, build

ROOT = Path(__file__).parents[3]


def start(*arguments):
    command = [sys.executable, "-m", "tests.studies.sweeps.program", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken():
    table = je.sweep_grid(build, GRID, chunk_size=20)
    assert set(np.ravel(table.regime)) == {"periodic", "subharmonic"}
    return table


def test_a_run_killed_on_three_devices_resumes_on_one(unbroken, tmp_path):
    store = tmp_path / "store"
    assert start(store, "killed").wait(300) == -signal.SIGKILL
    assert 0 < (je.open_sweep(store).regime == "pending").mean() < 1
    done = {path: path.stat().st_mtime_ns for path in contents(store / "regime")}
    xr.testing.assert_allclose(je.sweep_grid(build, GRID, store), unbroken, atol=1e-9)
    xr.testing.assert_allclose(je.open_sweep(store), unbroken, atol=1e-9)
    assert all(path.stat().st_mtime_ns == time for path, time in done.items())
    assert xr.open_zarr(store, consolidated=False).regime.dtype == np.int8


def test_two_processes_share_a_sweep(unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [start(tmp_path / "store", "joined", port, index) for index in range(2)]
    try:
        printed = [process.communicate(timeout=300)[0].split()[-2:] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert printed == [["2", str(unbroken.period.values.sum())]] * 2
    xr.testing.assert_allclose(je.open_sweep(tmp_path / "store"), unbroken, atol=1e-9)


def test_the_chunk_size_does_not_matter(unbroken):
    xr.testing.assert_allclose(je.sweep_grid(build, GRID, chunk_size=1), unbroken, atol=1e-9)


def test_another_sweep_is_refused_and_nothing_is_touched(tmp_path):
    def weaker(gain, **others):
        return build(gain * 0.999, **others)

    je.sweep_grid(build, GRID, tmp_path, chunk_size=20)
    before = contents(tmp_path)
    for other in (
        lambda: je.sweep_grid(weaker, GRID, tmp_path),
        lambda: je.sweep_grid(build, GRID | {"seed": range(1, 6)}, tmp_path),
        lambda: je.sweep_grid(build, GRID, tmp_path, contraction=True),
        lambda: je.sweep(*build(1.0, 1.0, 0), tmp_path),
    ):
        with pytest.raises(ValueError, match="holds another sweep"):
            other()
    for foreign in tmp_path / "period", tmp_path / "period" / "c", tmp_path / "zarr.json":
        with pytest.raises(ValueError, match="not the store of a sweep"):
            je.sweep_grid(build, GRID, foreign)
    assert contents(tmp_path) == before


def test_the_digest_sees_each_number_of_a_closure_and_which_parameter_is_used():
    def digest(build):
        return grid_members(build, {"a": [0, 1], "b": [0, 1]}).digest(je.SweepOptions())

    def looking_up(table, wrap=lambda function: function):
        def weight(index):
            return jnp.asarray(table)[index]

        return lambda a, b: build(wrap(weight)(a), 1.0, 0)

    same, other = np.linspace(0, 1, 100_000), np.linspace(0, 1, 100_000)
    other[77_777] += 1e-12
    for convert in np.asarray, jnp.asarray:
        for wrap in (lambda function: function), jax.jit:
            tables = same, same.copy(), other
            first, copy, changed = (digest(looking_up(convert(each), wrap)) for each in tables)
            assert first == copy != changed
    assert digest(lambda a, b: build(1.0, 1.0, a)) != digest(lambda a, b: build(1.0, 1.0, b))


def test_a_store_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), tmp_path)
    table = je.open_sweep(tmp_path)  # the logistic map
    assert list(table.regime.values) == ["periodic", "subharmonic", "chaotic", "diverged"]
    assert list(table.rate.values) == [2.5, 3.2, 3.9, 4.5]
    assert list(table.period.values) == [1, 2, 0, 0]
    np.testing.assert_allclose(table.exponent[:2], np.log([0.5, 0.4]))
    zarr.open_group(tmp_path).attrs["jaxelman_sweep"] = {"format": 2}
    with pytest.raises(ValueError, match="upgrade jaxelman"):
        je.open_sweep(tmp_path)
