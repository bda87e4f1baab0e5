import _thread
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
import zarr

import jaxelman as je
from jaxelman.batching.hardware.devices import chunk_size
from jaxelman.studies.sweeps.members import batch_members, grid_members
from jaxelman.studies.sweeps.rows import rows_of
from jaxelman.studies.sweeps.store import Store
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


@pytest.mark.thorough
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


@pytest.mark.thorough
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
        return rows_of(grid_members(build, {"a": [0, 1], "b": [0, 1]}), je.SweepOptions()).digest()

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


def unpack(version, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"version_{version}.zip"), folder)
    return folder


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_store_of_each_format_opens_and_a_newer_one_is_refused(version, tmp_path):
    table = je.open_sweep(unpack(version, tmp_path))  # the logistic map
    assert list(table.regime.values) == ["periodic", "subharmonic", "chaotic", "diverged"]
    assert list(table.rate.values) == [2.5, 3.2, 3.9, 4.5]
    assert list(table.period.values) == [1, 2, 0, 0]
    np.testing.assert_allclose(table.exponent[:2], np.log([0.5, 0.4]))
    zarr.open_group(tmp_path).attrs["jaxelman_sweep"] = {"format": 4}
    with pytest.raises(ValueError, match="upgrade jaxelman"):
        je.open_sweep(tmp_path)


DAMAGE = {
    "removed": Path.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-3]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["regime/c/0", "period/c/0", "output_amplitude/c/0/0"])
def test_damage_to_format_1_is_pending(damage, file, tmp_path):
    DAMAGE[damage](unpack(1, tmp_path) / file)
    table = je.open_sweep(tmp_path)
    assert (table.regime == "pending").all() and table.exponent.isnull().all()


def test_format_1_opens_whole_without_the_files_that_it_never_wrote_and_resumes(tmp_path):
    # In blocks of one, the member that diverges has no period, residual or exponent.
    def logistic(rate):
        return je.from_step(lambda x, u: (rate * x * (1 - x), x), jnp.full(1, 0.3)), [[0.0]]

    whole = je.open_sweep(unpack("1_blocks", tmp_path))
    assert not (tmp_path / "period/c/3").exists()
    assert list(whole.regime.values) == ["periodic", "subharmonic", "chaotic", "diverged"]
    (tmp_path / "period/c/1").unlink()
    assert list(je.open_sweep(tmp_path).regime.values[:3]) == ["periodic", "pending", "chaotic"]
    if jax.__version__ not in zarr.open_group(tmp_path).attrs["jaxelman_sweep"]["versions"]:
        pytest.skip("another release of JAX may trace another program")
    resumed = je.sweep_grid(logistic, {"rate": [2.5, 3.2, 3.9, 4.5]}, tmp_path)
    xr.testing.assert_allclose(resumed.drop_vars("frequency"), whole, atol=1e-9)
    xr.testing.assert_identical(je.open_sweep(tmp_path), resumed)


@pytest.mark.parametrize("version", [1, 2])
def test_resuming_an_older_format_adds_the_frequency_even_if_interrupted(
    version, tmp_path, monkeypatch
):
    def build(gain):
        def step(x, u):
            turned = jnp.array([[0.6, -0.8], [0.8, 0.6]]) @ x
            return gain * turned / jnp.sqrt(1 + x @ x), x

        return je.from_step(step, jnp.full(2, 0.3)), [[0.0]]

    def fail(*_):
        raise OSError

    old = je.open_sweep(unpack(f"{version}_torus", tmp_path))
    assert list(old.regime.values) == ["periodic", "quasiperiodic"] and "frequency" not in old
    if jax.__version__ not in zarr.open_group(tmp_path).attrs["jaxelman_sweep"]["versions"]:
        pytest.skip("another release of JAX may trace another program")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(zarr.Group, "update_attributes", fail)
        je.sweep_grid(build, {"gain": [0.5, 2.0]}, tmp_path)
    xr.testing.assert_identical(je.open_sweep(tmp_path)[[*old]].isel(gain=0), old.isel(gain=0))
    resumed = je.sweep_grid(build, {"gain": [0.5, 2.0]}, tmp_path)
    np.testing.assert_allclose(resumed.frequency, [np.nan, np.arccos(0.6)], rtol=1e-8)
    xr.testing.assert_allclose(resumed[[*old]], old, atol=1e-5)
    xr.testing.assert_identical(je.open_sweep(tmp_path), resumed)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    je.sweep_grid(build, GRID, store := tmp_path_factory.mktemp("store"), chunk_size=20)
    return store


@pytest.mark.parametrize(
    "file, damage",
    [
        ("period/c/4/0/0", DAMAGE["removed"]),
        ("regime/c/4/0/0", DAMAGE["emptied"]),
        ("output_amplitude/c/4/0/0/0", DAMAGE["cut"]),
        ("jaxelman/checksum/c/4/0/0", DAMAGE["removed"]),
        ("exponent/c/4/0/0", lambda file: shutil.copy(file.parents[2] / "5/0/0", file)),
    ],
)
def test_a_damaged_block_is_pending_until_the_sweep_resumes(
    file, damage, finished, unbroken, tmp_path
):
    store = shutil.copytree(finished, tmp_path / "store")
    damage(store / file)
    table = je.open_sweep(store)
    assert (table.regime[4] == "pending").all() and table.exponent[4].isnull().all()
    xr.testing.assert_identical(table.drop_isel(gain=4), unbroken.drop_isel(gain=4))
    xr.testing.assert_identical(je.sweep_grid(build, GRID, store), unbroken)
    xr.testing.assert_identical(je.open_sweep(store), unbroken)


def test_resuming_repairs_a_coordinate_and_the_description_of_an_array(
    finished, unbroken, tmp_path
):
    store = shutil.copytree(finished, tmp_path / "store")
    DAMAGE["cut"](store / "period/zarr.json")
    assert (je.open_sweep(store).regime == "pending").all()
    (store / "gain/c/0").unlink()
    with pytest.raises(ValueError, match="lost the values of 'gain'"):
        je.open_sweep(store)
    je.sweep_grid(build, GRID, store)
    xr.testing.assert_identical(je.open_sweep(store), unbroken)


def test_a_reader_sees_whole_rows_while_two_sweeps_start_at_once(unbroken, tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()  # as at a mount point
    monkeypatch.chdir(tmp_path)
    folder, reads = tmp_path.stat().st_ino, 0
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(je.sweep_grid, build, GRID, ".", chunk_size=20) for _ in range(2)]
        while not (reads and all(run.done() for run in runs)):
            if all(run.done() for run in runs) or (tmp_path / "regime/c").exists():
                table, reads = je.open_sweep("."), reads + 1
                done = table.regime.values != "pending"
                for name in table:
                    np.testing.assert_array_equal(
                        table[name].values[done], unbroken[name].values[done]
                    )
    for table in (*(run.result() for run in runs), je.open_sweep(".")):
        xr.testing.assert_identical(table, unbroken)
    assert tmp_path.stat().st_ino == folder


def test_any_names_and_coordinates_are_kept(tmp_path):
    names = "peak/mean", "../up", "zarr.json", "Period", "jaxelman", "", "c", "τ" * 200
    coords = {
        "w/w0": ["a/b", "ü"],
        "day": np.array(["2024-01-01"], "datetime64[ns]"),
        "on": [False],
    }
    networks = je.Elman.from_weights(np.reshape([0.5, -2], (2, 1, 1, 1, 1)), [[1.0]])

    def measure(network, inputs, state):
        return {name: state + index for index, name in enumerate(names)} | {"high": state[0] > 0}

    table = je.sweep(networks, [[0.1]], tmp_path / "store", coords=coords, measure=measure)
    xr.testing.assert_identical(je.open_sweep(tmp_path / "store"), table)
    assert {*names} < {*table} and [path.name for path in tmp_path.iterdir()] == ["store"]


def test_costly_members_get_small_chunks():
    def most_in_a_chunk(size, **options):
        networks = je.Elman.from_weights(np.zeros((12_000, size, size)), np.ones((size, 1)))
        rows = rows_of(batch_members(networks, [[1.0]], None), je.SweepOptions(**options))
        return chunk_size(rows.cost(), 12_000, 1.0, rows.cost_is_guess)

    def looping(network, inputs, state):
        return jax.lax.fori_loop(0, 10**8, lambda _, x: jnp.sin(x), state)

    # A core takes about 20 ms for 17 chaotic runs of 16 neurons, and a second for that loop.
    assert most_in_a_chunk(16, starts=16) < 100 < most_in_a_chunk(2)
    assert most_in_a_chunk(2, measure=looping) < 10


def test_ctrl_c_ends_a_sweep_and_keeps_what_is_finished(unbroken, tmp_path, monkeypatch):
    note, saves = Store.note, iter(range(100))

    def note_and_interrupt(store, members):
        note(store, members)
        if next(saves) == 0:
            _thread.interrupt_main()

    monkeypatch.setattr(Store, "note", note_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        je.sweep_grid(build, GRID, tmp_path, chunk_size=20)
    assert 0 < (je.open_sweep(tmp_path).regime == "pending").mean() < 1
    xr.testing.assert_identical(je.sweep_grid(build, GRID, tmp_path), unbroken)
