"""Progress on standard error, and in a file for other processes to show."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_SAVES = 0.25
_MIN_SHARE_FOR_FORECAST = 0.02

_unclaimed_files: ContextVar[tuple[Path, ...]] = ContextVar("unclaimed_files", default=())


@dataclass(frozen=True)
class ProgressState:
    phase: str
    share: float | None = None
    """How much of the phase is done, if that is known."""
    seconds_left: float | None = None
    """Of the phase."""
    done: int | None = None
    total: int | None = None
    unit: str = ""

    @classmethod
    def load(cls, file: Path) -> Self | None:
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(file.read_bytes()))
        return None


@contextmanager
def progress_saved_to(file: Path) -> Iterator[None]:
    """The outermost bars of the block also keep their `ProgressState` in this file."""
    _save(ProgressState("preparing"), file)
    files = _unclaimed_files.get()
    _unclaimed_files.set((*files, file))
    try:
        yield
    finally:
        # Runs that train in lockstep do not end in the reverse order of their starts.
        _unclaimed_files.set(tuple(other for other in _unclaimed_files.get() if other != file))


def _save(state: ProgressState, file: Path) -> None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(state)))
        partial.replace(file)


class ProgressBar:
    """A bar in a terminal. Elsewhere, as in a log file, a line every ten seconds and at the end."""

    def __init__(
        self,
        title: str,
        enabled: bool,
        total: int | None = None,
        unit: str = "",
        start: int = 0,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Without a `total` it counts nothing, and shows only stages."""
        self._title, self._start, self._on_progress = title, start, on_progress
        self._state = ProgressState("preparing", done=None if total is None else start, total=total, unit=unit)
        self._console = Console(stderr=True, quiet=not enabled, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[text]}", markup=False),
            console=self._console,
            disable=not (enabled and self._console.is_terminal),
            redirect_stdout=False,
            transient=total is None,
        )
        self._task = self._bar.add_task(title, total=1, text="")
        self._started = self._last_printed = self._last_saved = time.monotonic()
        self._stage_started: float | None = None
        self._final_text: str | None = None
        self._files: tuple[Path, ...] = ()

    def __enter__(self) -> Self:
        self._files = _unclaimed_files.get()
        _unclaimed_files.set(())
        self._bar.start()
        return self

    def __exit__(self, error_type: type | None, *error: object) -> None:
        self._bar.stop()
        _unclaimed_files.set(self._files)
        for file in self._files:
            _save(replace(self._state, phase="finishing", share=None, seconds_left=None), file)
        if error_type is None and self._final_text is not None:
            self._print(self._final_text)

    def advance(self, done: int, note: str = "", phase: str = "training") -> None:
        """`done` is the number of units so far."""
        total = self._state.total
        assert total is not None
        self._count(done)
        self._stage_started = None
        rate = (done - self._start) / max(time.monotonic() - self._started, 1e-9)
        seconds_left = (total - done) / rate if rate else None
        decimals = 1 if rate < 20 else 0
        parts = [f"{done:,}/{total:,} {self._state.unit}", f"{rate:,.{decimals}f}/s", _time_left(seconds_left), note]
        text = ", ".join(filter(None, parts))
        self._show(phase, done / total, seconds_left, text)
        self._final_text = text if done == total else None

    def stage(self, name: str, share: float | None = None, done: int | None = None) -> None:
        """For work that is not counted, after `done` units. `share` is of all stages since the last `advance`."""
        self._count(done)
        now = time.monotonic()
        self._stage_started = self._stage_started or now
        can_forecast = share is not None and share >= _MIN_SHARE_FOR_FORECAST
        seconds_left = (now - self._stage_started) * (1 - share) / share if share and can_forecast else None
        parts = [name, "" if share is None else f"{share:.0%}", _time_left(seconds_left)]
        self._show(name, share, seconds_left, ", ".join(filter(None, parts)))

    def _count(self, done: int | None) -> None:
        if done is not None and (total := self._state.total) is not None:
            self._state = replace(self._state, done=done)
            if self._on_progress is not None:
                self._on_progress(done, total)

    def _show(self, phase: str, share: float | None, seconds_left: float | None, text: str) -> None:
        now = time.monotonic()
        is_new_phase = phase != self._state.phase
        self._state = replace(self._state, phase=phase, share=share, seconds_left=seconds_left)
        self._bar.update(self._task, completed=share, text=text)
        if is_new_phase or now - self._last_saved >= _SECONDS_BETWEEN_SAVES:
            for file in self._files:
                _save(self._state, file)
            self._last_saved = now
        if now - self._last_printed >= _SECONDS_BETWEEN_LINES:
            self._print(text)
            self._last_printed = now

    def _print(self, text: str) -> None:
        if not self._console.is_terminal:
            self._console.print(f"{self._title}: {text}", markup=False, soft_wrap=True)


def _time_left(seconds: float | None) -> str:
    return "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
