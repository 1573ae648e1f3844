"""How a job handles Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def interruptible() -> AbstractContextManager[None]:
    """Makes either signal raise KeyboardInterrupt, so that cleanup code runs."""
    return _signal_handlers(signal.default_int_handler)


def stop_requests(requested: threading.Event) -> AbstractContextManager[None]:
    """A first signal sets `requested`, which the training loop checks between updates. A second raises at once."""

    def request(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    return _signal_handlers(request)


@contextmanager
def _signal_handlers(handler: Callable[..., object]) -> Iterator[None]:
    """Installs the handler for the block. Outside the main thread, which alone receives signals, it does nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        previous_handlers = {signal_number: signal.signal(signal_number, handler) for signal_number in _SIGNALS}
    try:
        yield
    finally:
        for signal_number, previous in previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if previous is None else previous)
