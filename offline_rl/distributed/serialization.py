"""What passes between a job's own processes: values, and how a piece of work turned out."""

import pickle
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray import cloudpickle

from offline_rl.errors import InputError, OfflineRLError, OfflineRLWarning, warn


def serialize(value: Any, what: str) -> bytes:
    """Bytes, so that the receiver decides when the user's modules are imported."""
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{what} cannot be sent to another process: {error}. Leave that out in its __getstate__."
        ) from None


def deserialize(message: bytes) -> Any:
    return pickle.loads(message)


@dataclass(frozen=True)
class RemoteResult:
    content: bytes
    failed: bool = False
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, work: Callable[[], Any], worker: str, passes: tuple[type[Exception], ...] = ()) -> "RemoteResult":
        """Exceptions of the kinds in `passes` are not the work's own, and are raised here."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OfflineRLWarning)
            try:
                content, failed = serialize(work(), "A result"), False
            except passes:
                raise
            except Exception as error:
                content, failed = _packed_error(error, worker), True
        return cls(content, failed, list({str(own.message) for own in caught if own.category is OfflineRLWarning}))

    def result(self) -> Any:
        for message in self.warnings:
            warn(message)
        if self.failed:
            raise deserialize(self.content)
        return deserialize(self.content)


def _packed_error(error: Exception, worker: str) -> bytes:
    trace = f"Raised in {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if not isinstance(error, OfflineRLError):
        error.add_note(trace)
    try:
        deserialize(packed := serialize(error, "An error"))
    except Exception:
        return serialize(RuntimeError(trace), "An error")
    return packed
