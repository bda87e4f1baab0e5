"""A progress bar for long tasks, shown only where a person is watching."""

import contextlib
import importlib.util
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Tasks that end sooner show nothing, and never import rich.
_PATIENCE_SECONDS = 0.5
# Held by the outermost task. The tasks within it show no bar of their own.
_outermost = threading.Lock()
_outermost_advance: list[Callable[..., None]] = []


@contextlib.contextmanager
def progress(
    description: str, total: float | None, show: bool | None = None
) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note="")`, which moves a bar on standard error, from any thread.

    Args:
        description: The text before the bar.
        total: The amount at which the bar is full, or None if that is unknown.
        show: Whether to show it. By default a bar appears after half a second, on a terminal
            or in a notebook that has ipywidgets.
    """
    if not _outermost.acquire(blocking=False):
        yield lambda amount=1, note="": _wake()
        return
    start, done, bar, lock = time.monotonic(), 0.0, None, threading.Lock()

    def advance(amount: float = 1, note: str | None = "") -> None:
        nonlocal done, bar
        with lock:
            done += amount
            due = time.monotonic() - start > _PATIENCE_SECONDS if show is None else show
            if bar is None and due:
                bar = _bar(insist=bool(show))
                if not bar.disable:  # older versions of rich end even a disabled bar with a newline
                    stack.enter_context(bar)
                bar.add_task(description, total=total, completed=int(done), note=note or "")
            if bar is not None and note is not None:
                bar.update(bar.task_ids[0], completed=done, note=note)

    with contextlib.ExitStack() as stack:
        stack.callback(_outermost.release)
        _outermost_advance.append(advance)
        stack.callback(_outermost_advance.clear)
        yield advance


def _wake() -> None:
    """Let the outermost bar appear while an inner task works, though it has not moved yet."""
    for advance in _outermost_advance[:]:
        advance(0, None)


def _bar(insist: bool) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    # In a notebook rich draws with ipywidgets, and without them it only warns.
    has_widgets = console.is_jupyter and importlib.util.find_spec("ipywidgets") is not None
    watched = console.is_terminal or has_widgets
    return Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=watched,
        redirect_stdout=False,
        disable=not (watched or insist),
    )
