import contextlib
import io
from typing import NamedTuple

import pytest

from jaxelman.app.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def command():
    """Run the command line in this process, so that tests share their compilations."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            with pytest.raises(SystemExit) as stop:
                main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, out.getvalue(), err.getvalue())

    return run
