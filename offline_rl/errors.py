"""The errors and warnings that users are meant to read."""

import difflib
import errno
import os
import warnings
from collections.abc import Iterable

from offline_rl.cures import Cure, cures_in
from offline_rl.secret_redaction import hide_in_text


class OfflineRLError(Exception):
    """A failure whose message says all that there is to say; the command shows it without a traceback."""

    def __str__(self) -> str:
        return hide_in_text(super().__str__())

    @property
    def cures(self) -> list[Cure]:
        """The options that the message advises, each an alternative to the others."""
        return cures_in(str(self))


class InputError(OfflineRLError, ValueError):
    """The user's input was refused. The message names the cause and the cure."""


class NotFound(InputError):
    """Nothing has this name."""


class NotAllowed(InputError):
    """The input names a place or code that `restrict` has ruled out."""


class InUse(InputError):
    """It cannot be changed while something else is using it."""


class StorageError(OfflineRLError):
    """Object storage or the database did not answer, or failed."""


class LearnerLost(OfflineRLError):
    """A learner's process or node died."""


class TrainingDiverged(OfflineRLError):
    """A loss or a weight stopped being finite."""


class OfflineRLWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def describe_error(error: BaseException) -> str | None:
    """What to tell the user, or None for a fault that needs its traceback."""
    if isinstance(error, OfflineRLError):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{os.strerror(error.errno)}. Free some room, then try again."
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
        return f"Cannot use {error.filename or 'a file'}: {error.strerror}."
    return None


def warn(message: str) -> None:
    warnings.warn(hide_in_text(message), OfflineRLWarning, stacklevel=2)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice nearest to a misspelt word, or else lists the choices."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not known:
        return "There are none."
    return f"The choices are: {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
