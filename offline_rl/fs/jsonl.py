"""A JSON Lines file that can be appended to, locally or in object storage."""

import json
import time
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath

_SECONDS_BETWEEN_UPLOADS = 10


class JsonLinesFile:
    """Object storage cannot append, so there new lines are buffered and the whole file is periodically rewritten."""

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._buffer = b""
        self._last_upload = -float("inf")

    def _read_complete_lines(self) -> bytes:
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return b""
        # What follows the last newline is a line that is still being written, or that a crash cut off.
        return content[: content.rfind(b"\n") + 1]

    def read(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in (self._read_complete_lines() + self._buffer).split(b"\n")[:-1]]
        except ValueError as error:
            raise InputError(f"{self._path} is damaged: {error}") from None

    def append(self, line: str) -> None:
        if isinstance(self._path, Path):
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
            return
        self._buffer += line.encode() + b"\n"
        if time.monotonic() - self._last_upload > _SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            self._replace(self._read_complete_lines() + self._buffer)

    def keep_up_to(self, key: str, value: int) -> None:
        """Drops the lines whose `key` is greater than `value`."""
        self._replace("".join(json.dumps(line) + "\n" for line in self.read() if line[key] <= value).encode())

    def _replace(self, content: bytes) -> None:
        write_atomically(self._path, content)
        self._buffer = b""
        self._last_upload = time.monotonic()
