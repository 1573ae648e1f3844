"""Shows how far a long task has come, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

Advance = Callable[[int, str], None]
"""Takes how much is done in all, and a note to show."""

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(
    title: str, total: int, unit: str, shown: bool, start: int = 0, tell: Callable[[int, int], None] | None = None
) -> Iterator[Advance]:
    """A bar in a terminal. Elsewhere, as in a log file, a line every ten seconds and at the end."""
    console = Console(stderr=True, quiet=not shown, highlight=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[text]}", markup=False),
    )
    started = last_line = time.monotonic()
    last_words = None
    with Progress(*columns, console=console, disable=not (shown and console.is_terminal), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, text="")

        def advance(done: int, note: str) -> None:
            nonlocal last_line, last_words
            if tell is not None:
                tell(done, total)
            now = time.monotonic()
            rate = (done - start) / max(now - started, 1e-9)
            left = timedelta(seconds=round((total - done) / (rate or 1)))
            text = f"{done:,}/{total:,} {unit}, {rate:,.{int(rate < 20)}f}/s, {left} left" + f", {note}" * bool(note)
            bar.update(task, completed=done, text=text)
            last_words = text if done == total else None
            if not console.is_terminal and now - last_line >= _SECONDS_BETWEEN_LINES:
                console.print(f"{title}: {text}", markup=False, soft_wrap=True)
                last_line = now

        yield advance
        if last_words is not None and not console.is_terminal:
            console.print(f"{title}: {last_words}", markup=False, soft_wrap=True)


@contextmanager
def stages(title: str, shown: bool) -> Iterator[Callable[[str, float], None]]:
    """For a task whose stages take unknown times. It yields a function of a stage's name and the share that is done."""
    console, last_line = Console(stderr=True, quiet=not shown, highlight=False), time.monotonic()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(20))
    disabled = not (shown and console.is_terminal)
    with Progress(*columns, console=console, disable=disabled, redirect_stdout=False, transient=True) as bar:
        task = bar.add_task(title, total=1)

        def tell(stage: str, share: float) -> None:
            nonlocal last_line
            bar.update(task, description=f"{title}: {stage}", completed=share)
            if not console.is_terminal and (now := time.monotonic()) - last_line >= _SECONDS_BETWEEN_LINES:
                console.print(f"{title}: {stage}, {share:.0%}", markup=False, soft_wrap=True)
                last_line = now

        yield tell
