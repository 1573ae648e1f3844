"""Writes a dataset version: the data files first, then the index, and the manifest last."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from offline_rl.distributed.engine import TaskRunner
from offline_rl.episodes.block import EpisodeBlock, cut_by_size
from offline_rl.episodes.space_merging import check_masks_fit
from offline_rl.episodes.spaces import AgentSpaces, Array
from offline_rl.episodes.validation import Locate, validate
from offline_rl.errors import InputError
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, share_file
from offline_rl.secret_redaction import hide_in_document
from offline_rl.storage.columns import block_to_table
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.fingerprint import fingerprint
from offline_rl.storage.index import INDEX_SCHEMA, episode_digests, index_rows, statistics
from offline_rl.storage.manifest import MANIFEST, ColumnType, DataFile, Manifest, index_file
from offline_rl.storage.parquet import write_parquet
from offline_rl.storage.quality_checks import QualityFindings, all_warnings, inspect_block
from offline_rl.storage.source_interface import Source, SourcePart
from offline_rl.storage.verification import inspect_files
from offline_rl.storage.warning_counts import WarningCounts

ROW_GROUP_BYTES = 2**20
"""Row groups are the unit of shuffling for data that does not fit in memory, so they are small."""
_LONG_TRAJECTORY_GROUPS = 2


class _WrittenFile(BaseModel):
    file: DataFile
    spaces: dict[str, Any]
    agents: list[str]
    findings: QualityFindings


class _WrittenPart(BaseModel):
    files: list[_WrittenFile]
    warning_counts: WarningCounts


class VersionWriter:
    def __init__(self, folder: AnyPath, runner: TaskRunner) -> None:
        self.folder = folder.resolve()
        self._runner = runner
        (folder / "data").mkdir(parents=True)
        runner.paths.append(self.folder)
        self._files: list[_WrittenFile] = []
        self._warning_counts: list[WarningCounts] = []
        self._index: list[pa.Table] = []
        self._shared_checksums: list[str] = []
        self._shared_rows = 0
        self._part_count = 0

    def write(self, parts: Sequence[SourcePart], decoded_bytes: int) -> None:
        tasks = [
            partial(_write_part, part, self.folder, f"data/part-{number:05d}", ROW_GROUP_BYTES)
            for number, part in enumerate(parts, self._part_count)
        ]
        for table in self._runner.run(tasks, decoded_bytes):
            for text in table["written"].drop_null().to_pylist():
                written = _WrittenPart.model_validate_json(text)
                self._files += written.files
                self._warning_counts.append(written.warning_counts)
            self._index.append(table.filter(table["written"].is_null()).drop_columns("written"))
        self._part_count += len(parts)

    def start_from(self, parent: Dataset, spaces: dict[str, AgentSpaces]) -> None:
        """Starts an append with the parent's data and index, hard-linked where possible, so each folder stands alone.

        `spaces` must cover the parent's, and keep the meaning of its values.
        """
        file_findings = inspect_files(parent, self._runner, spaces)
        for (file, rows), findings in zip(parent.files_with_rows(), file_findings, strict=True):
            agents = rows["agent"].unique().to_pylist()
            if "action_mask" in file.columns:
                check_masks_fit(parent.spaces[agents[0]], spaces[agents[0]])
            self._files.append(
                _WrittenFile(
                    file=file.model_copy(), spaces=spaces[agents[0]].to_json(), agents=agents, findings=findings
                )
            )
            for number in re.findall(r"part-(\d+)", file.path):
                self._part_count = max(self._part_count, int(number) + 1)
        for path in parent.files():
            if path != MANIFEST:
                share_file(parent.path / path, self.folder / path)
        self._index = [parent.index]
        self._shared_rows = len(parent.index)
        self._shared_checksums = list(parent.manifest.index_files().values())

    def index(self) -> pa.Table:
        return pa.concat_tables([INDEX_SCHEMA.empty_table(), *self._index]).combine_chunks()

    def finish(self, source: Source) -> Manifest:
        warnings = WarningCounts.combine(self._warning_counts).warnings()
        if not self._files:
            raise InputError(" ".join(["There are no episodes to store.", *warnings]))
        index = self.index()
        _refuse_duplicate_ids(index)
        spaces: list[dict[str, Any]] = []
        agents: dict[str, int] = {}
        for written in self._files:
            if written.spaces not in spaces:
                spaces.append(written.spaces)
            written.file.spaces = spaces.index(written.spaces)
            for agent in written.agents:
                if agents.setdefault(agent, written.file.spaces) != written.file.spaces:
                    raise InputError(f"The agent {agent!r} has different spaces in different parts of the data.")
        source = replace(source, warnings=list(dict.fromkeys([*source.warnings, *warnings])))
        file_findings = [(written.file.spaces, written.findings) for written in self._files]
        checksums = list(self._shared_checksums)
        new_rows = index[self._shared_rows :]
        if len(new_rows):
            checksum, _ = write_parquet(self.folder / index_file(len(checksums)), new_rows, [len(new_rows)])
            checksums.append(checksum)
        spaces_by_agent = {agent: spaces[spaces_index] for agent, spaces_index in agents.items()}
        environment = None if source.environment is None else source.environment.model_dump()
        manifest = Manifest(
            fingerprint=fingerprint(spaces_by_agent, episode_digests(index)),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            spaces=spaces,
            agents=dict(sorted(agents.items())),
            statistics=statistics(index),
            environment=hide_in_document(environment),
            reference_scores=source.reference_scores,
            origin=hide_in_document(source.origin),
            source_warnings=source.warnings,
            check_warnings=all_warnings(spaces, file_findings, index),
            files=[written.file for written in self._files],
            index_sha256=checksums[0],
            appended_index_sha256=checksums[1:],
        )
        write_atomically(self.folder / MANIFEST, manifest.model_dump_json(indent=1))
        return manifest


def _refuse_duplicate_ids(index: pa.Table) -> None:
    counts = index.group_by(["episode_id", "agent"]).aggregate([([], "count_all")])
    if len(counts) < len(index):
        duplicate = counts["episode_id"][int(counts["count_all"].to_numpy().argmax())]
        raise InputError(f"Two episodes would have the id {duplicate.as_py()!r}. Give each its own.")


def _write_part(part: SourcePart, folder: AnyPath, stem: str, row_group_bytes: int) -> pa.Table:
    """Writes a part's files and returns their index rows, after a first row that holds a `_WrittenPart` as JSON."""
    content = part()
    files, rows = [], []
    for number, (block, locate) in enumerate(content.blocks):
        path = f"{stem}-{number}.parquet" if number else f"{stem}.parquet"
        files.append(_write_file(block, locate, folder, path, row_group_bytes))
        rows.append(index_rows(block, path).append_column("written", pa.nulls(len(block), pa.string())))
    written = {"written": _WrittenPart(files=files, warning_counts=content.warning_counts).model_dump_json()}
    return pa.concat_tables(
        [pa.Table.from_pylist([written], INDEX_SCHEMA.append(pa.field("written", "string"))), *rows]
    )


def _write_file(block: EpisodeBlock, locate: Locate, folder: AnyPath, path: str, row_group_bytes: int) -> _WrittenFile:
    validate(block, locate)
    row_groups = _row_group_sizes(block.offsets, max(1, row_group_bytes * block.rows // block.nbytes))
    checksum, size = write_parquet(folder / path, block_to_table(block), row_groups)
    file = DataFile(
        path=path,
        sha256=checksum,
        bytes=size,
        decoded_bytes=block.nbytes,
        spaces=0,
        row_groups=row_groups,
        columns={
            name: ColumnType(dtype=column.kind[0], shape=column.kind[1]) for name, column in block.columns.items()
        },
    )
    agents = block.labels["agent"].unique().to_pylist()
    return _WrittenFile(file=file, spaces=block.spaces.to_json(), agents=agents, findings=inspect_block(block, locate))


def _row_group_sizes(offsets: Array, target_rows: int) -> list[int]:
    """Row groups hold whole trajectories, except that a long trajectory is cut into row groups of its own."""
    sizes = []
    for start, stop in cut_by_size(offsets, target_rows):
        leading_rows = int(offsets[stop - 1] - offsets[start])
        last_trajectory_rows = int(offsets[stop] - offsets[stop - 1])
        if last_trajectory_rows <= _LONG_TRAJECTORY_GROUPS * target_rows:
            sizes.append(leading_rows + last_trajectory_rows)
        else:
            full_groups, remainder = divmod(last_trajectory_rows, target_rows)
            sizes += [leading_rows, *[target_rows] * full_groups, remainder]
    return [size for size in sizes if size]
