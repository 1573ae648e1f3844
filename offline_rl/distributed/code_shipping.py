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

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class ShippedCode(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """An import hook that carries the source of the user's modules, the working directory and `sys.path`."""

    working_directory: str
    search_path: list[str]
    files: dict[str, str]
    """The path of each module's file, by module name."""
    sources: dict[str, bytes]
    """The content of each file, by path."""

    @classmethod
    def collect(cls) -> "ShippedCode":
        """Collects the source of every module that this process has imported and that is not installed."""
        files, sources = {}, {}
        stdlib = sysconfig.get_path("stdlib")
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or name.partition(".")[0] in ("__main__", "offline_rl"):
                continue
            if file.endswith(".py") and not file.startswith(stdlib) and _INSTALL_FOLDERS.isdisjoint(file.split(os.sep)):  # noqa: PTH206
                with suppress(OSError):
                    sources[file] = Path(file).read_bytes()
                    files[name] = file
        # Namespace packages have no file, so they get an empty one.
        for name in list(files):
            while name := name.rpartition(".")[0]:
                files.setdefault(name, f"{name}/__init__.py")
        return cls(str(Path.cwd()), [str(Path(entry).absolute()) for entry in sys.path], files, sources)

    def enter(self) -> None:
        """Installs the hook in this process, last, so that modules which the node has itself take precedence."""
        with suppress(OSError):
            os.chdir(self.working_directory)
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        sys.meta_path.append(self)

    def find_spec(self, name: str, *unused: object) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.files else None

    def get_filename(self, name: str) -> str:
        return self.files[name]

    def get_data(self, path: str) -> bytes:
        return self.sources.get(path, b"")
