from jaxelman.core import progress as module
from jaxelman.core.progress import progress


def test_a_long_task_writes_nothing_where_nobody_watches(monkeypatch, capsys):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", -1.0)
    with progress("working", 2) as advance:
        advance()
        advance(note="nearly there")
    assert tuple(capsys.readouterr()) == ("", "")
