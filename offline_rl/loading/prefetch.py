"""Runs an iterator ahead of its consumer, in a background thread."""

import ctypes
import queue
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from typing import TypeVar

import torch

Item = TypeVar("Item")


def _disable_openmp_in_this_thread() -> None:
    """Keeps this thread from starting OpenMP threads of its own.

    With more of those than cores, OpenMP puts them all to sleep between operations, which halves the learner's speed.
    `torch.set_num_threads` would also bind every thread that is started later.
    """
    # torch initialises a thread's count on first use, which would overwrite ours.
    torch.get_num_threads()
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).omp_set_num_threads(1)


def prefetched(items: Generator[Item], ahead: int, device: torch.device | None = None) -> Generator[Item]:
    """At most `ahead` items exist beside the one last yielded. Closing this generator ends the thread."""
    ready: queue.SimpleQueue[tuple[Item] | BaseException | None] = queue.SimpleQueue()
    free_slots = threading.Semaphore(ahead)
    stopped = threading.Event()
    # A new thread would otherwise open a context on the first GPU.
    gpu = None
    if device is not None and device.type == "cuda":
        gpu = torch.cuda.current_device() if device.index is None else device.index

    def produce() -> None:
        try:
            _disable_openmp_in_this_thread()
            if gpu is not None:
                torch.cuda.set_device(gpu)
            with closing(items):
                while free_slots.acquire() and not stopped.is_set():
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
            free_slots.release()
            yield message[0]
            del message
    finally:
        stopped.set()
        free_slots.release()
        if thread is not threading.current_thread():
            thread.join()
