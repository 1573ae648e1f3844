"""Progress bars on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

Advance = Callable[[int, str], None]
"""Takes the number of units done so far, and a note to show."""

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(
    title: str,
    total: int,
    unit: str,
    enabled: bool,
    start: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> Iterator[Advance]:
    """A bar in a terminal. Elsewhere, as in a log file, a line every ten seconds and at the end."""
    console = Console(stderr=True, quiet=not enabled, highlight=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[text]}", markup=False),
    )
    started = last_printed = time.monotonic()
    final_text = None
    disabled = not (enabled and console.is_terminal)
    with Progress(*columns, console=console, disable=disabled, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, text="")

        def advance(done: int, note: str) -> None:
            nonlocal last_printed, final_text
            if on_progress is not None:
                on_progress(done, total)
            now = time.monotonic()
            rate = (done - start) / max(now - started, 1e-9)
            remaining = timedelta(seconds=round((total - done) / (rate or 1)))
            decimals = 1 if rate < 20 else 0
            text = f"{done:,}/{total:,} {unit}, {rate:,.{decimals}f}/s, {remaining} left"
            if note:
                text += f", {note}"
            bar.update(task, completed=done, text=text)
            final_text = text if done == total else None
            if not console.is_terminal and now - last_printed >= _SECONDS_BETWEEN_LINES:
                console.print(f"{title}: {text}", markup=False, soft_wrap=True)
                last_printed = now

        yield advance
        if final_text is not None and not console.is_terminal:
            console.print(f"{title}: {final_text}", markup=False, soft_wrap=True)


@contextmanager
def stages(title: str, enabled: bool) -> Iterator[Callable[[str, float], None]]:
    """Progress for a task whose stages take unknown times. Yields a function of (stage name, fraction done)."""
    console = Console(stderr=True, quiet=not enabled, highlight=False)
    last_printed = time.monotonic()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(20))
    disabled = not (enabled and console.is_terminal)
    with Progress(*columns, console=console, disable=disabled, redirect_stdout=False, transient=True) as bar:
        task = bar.add_task(title, total=1)

        def update(stage: str, fraction: float) -> None:
            nonlocal last_printed
            bar.update(task, description=f"{title}: {stage}", completed=fraction)
            now = time.monotonic()
            if not console.is_terminal and now - last_printed >= _SECONDS_BETWEEN_LINES:
                console.print(f"{title}: {stage}, {fraction:.0%}", markup=False, soft_wrap=True)
                last_printed = now

        yield update
