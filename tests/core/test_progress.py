import jaxelman as je
from jaxelman.core import progress as module
from jaxelman.core.progress import progress


def test_a_long_task_writes_nothing_where_nobody_watches(monkeypatch, capsys):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", -1.0)
    with progress("working", 2) as advance:
        advance()
        advance(note="nearly there")
    assert tuple(capsys.readouterr()) == ("", "")


def test_each_proof_shows_a_bar_when_asked(capsys):
    neuron, delayed = (
        je.Elman.from_weights([[0.5]], [[1]]),
        je.DelayedNetwork.from_weights([[2]], 1),
    )
    je.certify(neuron, progress=True)
    je.certify_orbit(neuron, [[0]], [[0]], progress=True)
    je.certify_box(delayed, 0.5, 3, progress=True)
    assert {"certify", "certify_orbit", "certify_box"} <= {*capsys.readouterr().err.split()}
