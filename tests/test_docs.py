"""Run the examples of the README, the manual and the docstrings."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxelman as je

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("jaxelman/**/*.py")]
OPTIONAL = {"flax", "torch"}


@pytest.fixture
def default_precision():
    """As a reader has it. A page that needs float64 must switch it on."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_examples_run(page, tmp_path, monkeypatch, default_precision):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    text, namespace = page.read_text("utf-8"), {"__name__": __name__}
    if page.suffix == ".py":
        namespace |= {"jax": jax, "jnp": jnp, "np": np, "je": je}
    for example in EXAMPLE.finditer(text):
        source = textwrap.dedent(example[1])
        for module in OPTIONAL & set(re.findall(r"^(?:from|import) (\w+)", source, re.M)):
            pytest.importorskip(module)
        blank_lines = "\n" * text.count("\n", 0, example.start(1))  # so that errors name the line
        exec(compile(blank_lines + source, page, "exec"), namespace)
    plt.close("all")


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaxelman\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(je.__all__)
    assert all(getattr(je, name).__doc__ for name in listed)


def test_importing_loads_no_edge_library_and_starts_no_backend():
    program = """
import sys, jaxelman
assert "jax" not in sys.modules
jaxelman.periodic_orbit, jaxelman.simulate, jaxelman.certify, jaxelman.fit
import jax._src.xla_bridge as bridge, jax
assert not bridge.backends_are_initialized() and not jax.config.jax_enable_x64
assert not {"matplotlib", "typer", "xarray", "zarr"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
