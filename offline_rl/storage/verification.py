"""Checks a stored version again: its content with the quality checks, and its files against their checksums."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from offline_rl.distributed.engine import TaskRunner
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.episodes.validation import locate_by_episode, validate
from offline_rl.errors import InputError
from offline_rl.fs.paths import open_input
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.fingerprint import fingerprint
from offline_rl.storage.index import episode_digests
from offline_rl.storage.quality_checks import QualityFindings, all_warnings, inspect_block
from offline_rl.storage.reader import ReadUnit, read_together


def inspect_files(dataset: Dataset, runner: TaskRunner, spaces: Mapping[str, AgentSpaces]) -> list[QualityFindings]:
    tasks = [
        partial(_inspect_file, units, spaces[units[0].trajectories["agent"][0].as_py()])
        for units in dataset.units_by_file()
    ]
    runner.paths.append(dataset.path)
    tables = runner.run(tasks, dataset.decoded_bytes)
    return [QualityFindings.model_validate_json(text) for table in tables for text in table["findings"].to_pylist()]


def _inspect_file(units: Sequence[ReadUnit], spaces: AgentSpaces) -> pa.Table:
    block = replace(read_together(units), spaces=spaces)
    validate(block, locate_by_episode(block))
    return pa.table({"findings": [inspect_block(block, locate_by_episode(block)).model_dump_json()]})


def check(dataset: Dataset, engine: str) -> list[str]:
    manifest = dataset.manifest
    with TaskRunner(engine) as runner:
        findings = inspect_files(dataset, runner, dataset.spaces)
    file_findings = zip((file.spaces for file in manifest.files), findings, strict=True)
    return manifest.source_warnings + all_warnings(manifest.spaces, list(file_findings), dataset.index)


def checksums(dataset: Dataset) -> dict[str, str]:
    return {file.path: file.sha256 for file in dataset.manifest.files} | dataset.manifest.index_files()


def damaged_files(dataset: Dataset) -> dict[str, str]:
    """Maps the path of each damaged file to what is wrong with it."""
    problems = {}
    for path, checksum in checksums(dataset).items():
        try:
            with open_input(dataset.path / path) as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                    problems[path] = "has changed"
        except OSError as error:
            problems[path] = f"cannot be read ({os.strerror(error.errno) if error.errno else error})"
    return problems


def verify(dataset: Dataset) -> int:
    """Raises if a checksum or the fingerprint does not match. Returns how many files were verified."""
    manifest = dataset.manifest
    problems = [f"{path} {problem}" for path, problem in damaged_files(dataset).items()]
    if not problems:
        spaces = {agent: manifest.spaces[spaces_index] for agent, spaces_index in manifest.agents.items()}
        if fingerprint(spaces, episode_digests(dataset.index)) != manifest.fingerprint:
            problems.append("the manifest's spaces or fingerprint have changed")
    if problems:
        raise InputError(f"{dataset.path} is damaged: {'; '.join(problems)}. Restore it, or import the data again.")
    return len(checksums(dataset))
