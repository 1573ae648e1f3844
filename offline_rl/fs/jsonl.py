"""A JSON Lines file that grows."""

import json
import time
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath

_SECONDS_BETWEEN_UPLOADS = 10


class JsonLinesFile:
    """An object in a bucket cannot be appended to, so there new lines wait a little, and it is written again."""

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._waiting = b""
        self._uploaded = -float("inf")

    def _stored(self) -> bytes:
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return b""
        # What follows the last newline is a line that is still being written, or that a crash cut off.
        return content[: content.rfind(b"\n") + 1]

    def read(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in (self._stored() + self._waiting).split(b"\n")[:-1]]
        except ValueError as error:
            raise InputError(f"{self._path} is damaged: {error}") from None

    def append(self, line: str) -> None:
        if isinstance(self._path, Path):
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
            return
        self._waiting += line.encode() + b"\n"
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._replace(self._stored() + self._waiting)

    def keep_up_to(self, key: str, value: int) -> None:
        self._replace("".join(json.dumps(line) + "\n" for line in self.read() if line[key] <= value).encode())

    def _replace(self, content: bytes) -> None:
        write_atomically(self._path, content)
        self._waiting, self._uploaded = b"", time.monotonic()
