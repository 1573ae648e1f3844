"""Adds datasets to the registry and opens them."""

import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offline_rl.episodes.episode import SINGLE_AGENT, Episode, MultiAgentEpisode
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.registry.catalogue import NAME, add_version, check_name, find_version, home
from offline_rl.sources.detect import open_source
from offline_rl.sources.in_memory import episodes_source
from offline_rl.sources.options import ImportOptions
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.engine import Engine
from offline_rl.storage.manifest import MANIFEST, EnvironmentSpec
from offline_rl.storage.source import Source
from offline_rl.storage.writer import write_version


def import_dataset(source: Path | str, *, name: str, engine: Engine = "auto", **options: Any) -> Dataset:
    """Stores a file's episodes as the next version of `name`. The options are `format`, `env` and `action_space`."""
    check_name(name)
    return register(name, open_source(Path(source).expanduser(), ImportOptions(**options)), engine)


def create_dataset(
    episodes: Iterable[Episode | MultiAgentEpisode],
    *,
    name: str,
    spaces: AgentSpaces | Mapping[str, AgentSpaces],
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    engine: Engine = "auto",
) -> Dataset:
    """Stores episodes as the next version of `name`. With several agents, `spaces` has an entry for each."""
    check_name(name)
    if env is None and env_args:
        raise InputError("env_args were given without the env that they are for.")
    by_agent = {SINGLE_AGENT: spaces} if isinstance(spaces, AgentSpaces) else spaces
    environment = None if env is None else EnvironmentSpec(id=env, args=dict(env_args or {}))
    return register(name, episodes_source(episodes, by_agent, {"format": "episodes"}, environment), engine)


def register(name: str, source: Source, engine: str) -> Dataset:
    """The name appears only once the version is whole."""
    folder = home() / "datasets" / f"{name}-{uuid.uuid4().hex[:12]}"
    try:
        manifest = write_version(folder, source, engine)
        counts = manifest.statistics
        version = add_version(
            name,
            folder,
            fingerprint=manifest.fingerprint,
            episodes=counts.episodes,
            steps=counts.steps,
            mean_return=None if counts.returns is None else counts.returns.mean,
            created=manifest.created,
        )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Dataset(folder, name=name, version=version)


def open_dataset(reference: Dataset | Path | str) -> Dataset:
    """`NAME` (its newest version), `NAME@3`, or the path of a version's folder."""
    if isinstance(reference, Dataset):
        return reference
    named = re.fullmatch(rf"({NAME.pattern})(?:@(\d+))?", reference) if isinstance(reference, str) else None
    if named is None:
        return Dataset(Path(reference).expanduser())
    try:
        version, folder = find_version(named[1], None if named[2] is None else int(named[2]))
    except InputError:
        if (Path(reference) / MANIFEST).is_file():
            return Dataset(reference)
        raise
    return Dataset(folder, name=named[1], version=version)
