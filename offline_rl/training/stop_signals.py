"""What Ctrl-C and SIGTERM do to a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def interruptible() -> AbstractContextManager[None]:
    """Either signal raises KeyboardInterrupt, so that whatever was started is also ended."""
    return _handled(signal.default_int_handler)


def stop_requests(requested: threading.Event) -> AbstractContextManager[None]:
    """A signal is a request that the training loop answers between two updates. A second one stops at once."""

    def request(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    return _handled(request)


@contextmanager
def _handled(handler: Callable[..., object]) -> Iterator[None]:
    """Only the main thread receives signals."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in _SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, signal.SIG_DFL if own is None else own)
