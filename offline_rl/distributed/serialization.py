"""Pickles values, results and exceptions that pass between a job's own processes."""

import pickle
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray import cloudpickle

from offline_rl.errors import InputError, OfflineRLError, OfflineRLWarning, warn


def serialize(value: Any, description: str) -> bytes:
    """Pickles explicitly, so that the receiver decides when the user's modules are imported."""
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{description} cannot be sent to another process: {error}. Leave that out in its __getstate__."
        ) from None


def deserialize(message: bytes) -> Any:
    return pickle.loads(message)


@dataclass(frozen=True)
class RemoteResult:
    """The return value or exception of a call in another process, with the warnings that it issued."""

    content: bytes
    failed: bool = False
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, function: Callable[[], Any], worker: str, reraise: tuple[type[Exception], ...] = ()) -> "RemoteResult":
        """Calls the function and captures its outcome. Exceptions of the types in `reraise` propagate instead."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OfflineRLWarning)
            try:
                content, failed = serialize(function(), "A result"), False
            except reraise:
                raise
            except Exception as error:
                content, failed = _serialize_error(error, worker), True
        messages = {str(warning.message) for warning in caught if warning.category is OfflineRLWarning}
        return cls(content, failed, list(messages))

    def result(self) -> Any:
        for message in self.warnings:
            warn(message)
        if self.failed:
            raise deserialize(self.content)
        return deserialize(self.content)


def _serialize_error(error: Exception, worker: str) -> bytes:
    trace = f"Raised in {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if not isinstance(error, OfflineRLError):
        error.add_note(trace)
    try:
        packed = serialize(error, "An error")
        # Some exceptions can be pickled but not unpickled.
        deserialize(packed)
    except Exception:
        return serialize(RuntimeError(trace), "An error")
    return packed
