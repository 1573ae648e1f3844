"""A dataset's folder. Its metadata is untrusted, so no name in it may lead outside."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from offline_rl.errors import InputError
from offline_rl.sources.size_limits import MAX_JSON_ARRAY_BYTES, too_large

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class DatasetFolder:
    path: Path
    name: str
    """The name that messages use."""
    place: str
    """Its absolute path or address, through any archive."""
    archive_bytes: int | None = None
    """The size of the zip that it was unpacked from."""
    download: Callable[[Sequence[Path]], None] | None = None
    """Fetches videos, where those are downloaded only when they are needed."""
    beside: Sequence[str] = ()
    """The other things in the folder or zip that the user named."""

    def name_of(self, relative: str) -> str:
        return f"{self.name.rstrip('/')}/{relative}"

    def file(self, relative: str) -> Path:
        if leads_outside(relative):
            raise InputError(
                f"{self.name} names the file {relative!r}, which is outside its folder. Mend its metadata."
            )
        return self.path / relative

    def problem_with(self, relative: str) -> str | None:
        """Why a file's content is not there, as the start of a sentence."""
        if not self.file(relative).is_file():
            return f"{self.name_of(relative)} is missing"
        with self.file(relative).open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return f"{self.name_of(relative)} is only a Git LFS pointer"
        return None

    def read_json(self, relative: str, lines: bool = False) -> Any:
        if problem := self.problem_with(relative):
            raise InputError(f"{problem}. Copy or download it again.")
        if self.file(relative).stat().st_size > MAX_JSON_ARRAY_BYTES:
            raise too_large(self.name_of(relative), MAX_JSON_ARRAY_BYTES)
        content = self.file(relative).read_bytes()
        try:
            return [json.loads(line) for line in content.splitlines() if line.strip()] if lines else json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name_of(relative)} is cut off or damaged ({error}). Copy it again.") from None

    def files_matching(self, pattern: str) -> list[str]:
        """Relative paths, without the hidden files that macOS leaves beside the data."""
        self.file(pattern)
        paths = (path for path in self.path.glob(pattern) if not path.name.startswith("._") and path.is_file())
        return sorted(path.relative_to(self.path).as_posix() for path in paths)

    def stored_bytes(self) -> int:
        return self.archive_bytes or sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())


def leads_outside(relative: str) -> bool:
    # Windows' rules take both kinds of slash for a separator, so they are the stricter ones.
    path = PureWindowsPath(relative)
    return bool(path.anchor) or ".." in path.parts or "\0" in relative
