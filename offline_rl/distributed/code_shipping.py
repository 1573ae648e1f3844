"""Lets a Ray worker import the user's modules, also on a node that lacks their files."""

import os
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class ShippedCode(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    folder: str
    search_path: list[str]
    files: dict[str, str]
    """By module."""
    sources: dict[str, bytes]
    """By file."""

    @classmethod
    def here(cls) -> "ShippedCode":
        """Takes along the source of every module that has been imported and is not installed."""
        files, sources, standard = {}, {}, sysconfig.get_path("stdlib")
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or name.partition(".")[0] in ("__main__", "offline_rl"):
                continue
            if file.endswith(".py") and not file.startswith(standard) and _INSTALLED.isdisjoint(file.split(os.sep)):  # noqa: PTH206
                with suppress(OSError):
                    sources[file], files[name] = Path(file).read_bytes(), file
        for name in list(files):
            while name := name.rpartition(".")[0]:
                files.setdefault(name, f"{name}/__init__.py")
        return cls(str(Path.cwd()), [str(Path(entry).absolute()) for entry in sys.path], files, sources)

    def enter(self) -> None:
        """What the node has itself comes first."""
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        sys.meta_path.append(self)

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.files else None

    def get_filename(self, name: str) -> str:
        return self.files[name]

    def get_data(self, path: str) -> bytes:
        return self.sources.get(path, b"")
