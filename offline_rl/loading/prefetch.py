"""Makes an iterator's items in a thread, ahead of need."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Generator[Item], ahead: int) -> Generator[Item]:
    """At most `ahead` items exist beside the one last yielded. Closing this generator ends the thread."""
    ready: queue.SimpleQueue[tuple[Item] | BaseException | None] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(ahead), threading.Event()

    def produce() -> None:
        try:
            with closing(items):
                while room.acquire() and not stopped.is_set():
                    ready.put((next(items),))
        except StopIteration:
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, name="offline-rl-prefetch", daemon=True)
    thread.start()
    try:
        while (message := ready.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            room.release()
            yield message[0]
            del message
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():
            thread.join()
