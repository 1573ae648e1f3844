"""A version while it is being written. Its name appears only once it is whole."""

import hashlib
import json
import uuid
from contextlib import suppress
from typing import Self

from offline_rl.errors import OfflineRLError, warn
from offline_rl.registry.catalogue import add_version, check_name, find_version
from offline_rl.registry.home import home_folder, storage_folder
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.engine import Runner
from offline_rl.storage.index import content_hash
from offline_rl.storage.paths import remove_tree
from offline_rl.storage.source import Source
from offline_rl.storage.writer import VersionWriter


class Draft:
    """Whatever has not been committed is removed when the draft is closed."""

    def __init__(self, name: str, engine: str) -> None:
        check_name(name)
        self.name, self.runner = name, Runner(engine)
        self._folder = storage_folder() / "datasets" / f"{name}-{uuid.uuid4().hex[:12]}"
        self.writer = VersionWriter(self._folder, self.runner)
        self.scratch = home_folder() / "scratch" / self._folder.name
        self.scratch.mkdir(parents=True)
        self.runner.paths.append(self.scratch)
        self._committed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self.runner.close()
        finally:
            remove_tree(self.scratch)
            if not self._committed:
                # A store that is out of reach has failed the import already, and that error should be the one seen.
                with suppress(OfflineRLError):
                    remove_tree(self._folder)

    def commit(self, source: Source, *, reuse: bool = False, after: int | None = None) -> Dataset:
        """Writes the source's parts, and registers the version.

        With `reuse`, a version with the same content and options is returned instead. `after` is the version that
        must still be the newest.
        """
        self.writer.write(source.parts, source.decoded_bytes)
        manifest = self.writer.finish(source)
        counts = manifest.statistics
        version, folder = add_version(
            self.name,
            self._folder,
            after,
            identity=_identity(Dataset(self._folder)) if reuse else None,
            fingerprint=manifest.fingerprint,
            episodes=counts.episodes,
            steps=counts.steps,
            mean_return=None if counts.returns is None else counts.returns.mean,
            created=manifest.created,
        )
        self._committed = folder == self._folder
        if not self._committed and (newest := find_version(self.name, None)[0]) != version:
            warn(f"This is already stored as {self.name}@{version}, while {self.name} alone means version {newest}.")
        return Dataset(folder, name=self.name, version=version)


def _identity(dataset: Dataset) -> str:
    """The fingerprint, and all else that an import decides except the episodes' ids."""
    manifest = dataset.manifest
    facts = manifest.model_dump(include={"fingerprint", "spaces", "environment", "reference_scores"})
    described = [facts, manifest.origin.get("options"), content_hash(dataset.index)]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
