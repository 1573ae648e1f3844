"""A version while it is being written. Its name appears only once it is whole."""

import hashlib
import json
import uuid
from contextlib import ExitStack, suppress
from typing import Self

from offline_rl.distributed.engine import TaskRunner
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import OfflineRLError
from offline_rl.fs.paths import remove_tree
from offline_rl.registry.catalogue import add_version, check_name
from offline_rl.registry.cleanup import Scratch, clear_leftovers
from offline_rl.registry.home import storage_folder
from offline_rl.registry.repair import repair_from
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import content_hash
from offline_rl.storage.source import Source
from offline_rl.storage.writer import VersionWriter


class Draft:
    """Whatever has not been committed is removed when the draft is closed."""

    def __init__(self, name: str, engine: str) -> None:
        check_name(name)
        self.name, self.runner = name, TaskRunner(engine)
        self._folder = storage_folder() / "datasets" / f"{name}-{uuid.uuid4().hex[:12]}"
        clear_leftovers()
        self._scratch = Scratch(self._folder.name)
        self.scratch = self._scratch.path
        self.runner.paths.append(self.scratch)
        self._session = ExitStack()
        self._session.enter_context(ray_session())
        try:
            self._scratch.mark("draft", [self._folder])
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
            self._session.close()
        finally:
            # A store that is out of reach has failed the import already, and that error should be the one seen.
            with suppress(OfflineRLError):
                self._scratch.close()

    def commit(self, source: Source, *, reuse: bool = False, after: int | None = None) -> Dataset:
        """Writes the source's parts, and registers the version.

        With `reuse`, versions with the same content and options are repaired, and the newest version is returned
        instead if it is one of them. `after` is the version that must still be the newest.
        """
        self.writer.write(source.parts, source.decoded_bytes)
        manifest = self.writer.finish(source)
        counts, identity, damaged = manifest.statistics, None, set[int]()
        if reuse:
            identity = _identity(fresh := Dataset(self._folder))
            damaged = repair_from(fresh, self.name, identity)
        # Before it is registered, so that a kill can leave a stray folder, but never cost a version.
        self._scratch.unmark()
        try:
            version, folder = add_version(
                self.name,
                self._folder,
                after,
                identity,
                damaged,
                fingerprint=manifest.fingerprint,
                episodes=counts.episodes,
                steps=counts.steps,
                mean_return=None if counts.returns is None else counts.returns.mean,
                created=manifest.created,
            )
        except OfflineRLError:
            remove_tree(self._folder)
            raise
        if folder != self._folder:
            self._scratch.mark("draft", [self._folder])
        return Dataset(folder, name=self.name, version=version)


def _identity(dataset: Dataset) -> str:
    """The fingerprint, and all else that an import decides except the episodes' ids."""
    manifest = dataset.manifest
    facts = manifest.model_dump(include={"fingerprint", "spaces", "environment", "reference_scores"})
    described = [facts, manifest.origin.get("options"), content_hash(dataset.index)]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
