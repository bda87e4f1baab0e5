import contextlib

import numpy as np
import pytest

import jaxelman as je
from jaxelman.batching import host
from tests.mam_reference import POINTS, paper_mam
from tests.proofs.examples import neuron

CALLS = {
    "certify": lambda: je.certify(neuron(0.5)),
    "certify_orbit": lambda: je.certify_orbit(neuron(0.5), [[0.1]], [[0.0]]),
    "certify_box": lambda: je.certify_box(paper_mam(), around=POINTS[0]),
    "equilibria": lambda: je.equilibria(paper_mam()),
    "characteristic_roots": lambda: je.characteristic_roots(paper_mam(), POINTS[0]),
}


@pytest.fixture
def moves(monkeypatch):
    """The amount and the note of each move of a progress bar."""
    moves = []

    @contextlib.contextmanager
    def progress(description, total, show):
        yield lambda amount, note: moves.append((amount, note))

    monkeypatch.setattr(host, "progress", progress)
    return moves


@pytest.mark.parametrize("name", CALLS)
def test_one_member_reports_what_it_is_at(name, moves):
    CALLS[name]()
    assert sum(bool(note) for _, note in moves) > 2
    assert sum(amount for amount, _ in moves) == pytest.approx(1)


def test_a_batch_fills_one_bar_and_reads_as_arrays(moves):
    found = je.equilibria(paper_mam(np.reshape([0.2, 1, 1], (3, 1, 1))))
    assert isinstance(found, je.PerMember) and found.complete.tolist() == [True] * 3
    assert isinstance(found.points, je.PerMember) and found[1:].points.shape == (2, 9, 5)
    assert sum(amount for amount, _ in moves) == pytest.approx(3)


def test_an_interrupted_call_leaves_no_bar_behind(moves):
    def member(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        host.for_each_member("work", member, x=(np.zeros(2), 0))
    host.report_progress("afterwards")
    assert not moves
