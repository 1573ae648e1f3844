"""A version that is being written. It is registered under its name only once it is complete."""

import hashlib
import json
import uuid
from contextlib import suppress
from typing import Self

from offline_rl.distributed.engine import TaskRunner
from offline_rl.errors import OfflineRLError
from offline_rl.fs.paths import remove_tree
from offline_rl.registry.cleanup import ScratchFolder, clear_leftovers
from offline_rl.registry.home import storage_folder
from offline_rl.registry.repair import repair_from
from offline_rl.registry.version_queries import add_version, check_name
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import content_hash
from offline_rl.storage.source_interface import Source
from offline_rl.storage.writer import VersionWriter


class Draft:
    """Whatever has not been committed is removed when the draft is closed."""

    def __init__(self, name: str, engine: str) -> None:
        check_name(name)
        self.name = name
        self.runner = TaskRunner(engine)
        self._folder = storage_folder() / "datasets" / f"{name}-{uuid.uuid4().hex[:12]}"
        clear_leftovers()
        self._scratch = ScratchFolder(self._folder.name)
        self.scratch = self._scratch.path
        self.runner.paths.append(self.scratch)
        try:
            self._scratch.schedule_removal("draft", [self._folder])
            self.writer = VersionWriter(self._folder, self.runner)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self.runner.close()
        finally:
            # An unreachable store has already failed the import, and a second error would hide that one.
            with suppress(OfflineRLError):
                self._scratch.close()

    def commit(self, source: Source, *, reuse: bool = False, after: int | None = None) -> Dataset:
        """Writes the source's parts, and registers the version.

        With `reuse`, versions with the same content and options are repaired, and the newest version is returned
        instead if it is one of them. `after` is the version that must still be the newest.
        """
        self.writer.write(source.parts, source.decoded_bytes)
        manifest = self.writer.finish(source)
        statistics = manifest.statistics
        identity = None
        damaged: set[int] = set()
        if reuse:
            fresh = Dataset(self._folder)
            identity = _identity(fresh)
            damaged = repair_from(fresh, self.name, identity)
        # Before registering, so that a kill can leave a stray folder, but never removes a registered version.
        self._scratch.cancel_removal()
        try:
            version, folder = add_version(
                self.name,
                self._folder,
                after,
                identity,
                damaged,
                fingerprint=manifest.fingerprint,
                episodes=statistics.episodes,
                steps=statistics.steps,
                mean_return=None if statistics.returns is None else statistics.returns.mean,
                created=manifest.created,
            )
        except OfflineRLError:
            remove_tree(self._folder)
            raise
        if folder != self._folder:
            self._scratch.schedule_removal("draft", [self._folder])
        return Dataset(folder, name=self.name, version=version)


def _identity(dataset: Dataset) -> str:
    """A hash that is equal for equivalent imports: of the content, metadata and options, but not the episode ids."""
    manifest = dataset.manifest
    metadata = manifest.model_dump(include={"fingerprint", "spaces", "environment", "reference_scores"})
    document = [metadata, manifest.origin.get("options"), content_hash(dataset.index)]
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
