"""Writes a dataset version: the data files first, then the index, and the manifest last."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from offline_rl.episodes.block import cut_by_size
from offline_rl.episodes.spaces import AgentSpaces, Array
from offline_rl.episodes.validation import validate
from offline_rl.errors import InputError
from offline_rl.storage.atomic import write_atomically
from offline_rl.storage.columns import block_to_table, from_binary
from offline_rl.storage.engine import choose_engine, run_tasks
from offline_rl.storage.findings import Findings, action_warnings, inspect_actions
from offline_rl.storage.fingerprint import DIGEST_BYTES, fingerprint
from offline_rl.storage.index import codes, index_rows, statistics
from offline_rl.storage.manifest import INDEX, MANIFEST, ColumnType, DataFile, Manifest
from offline_rl.storage.parquet import write_parquet
from offline_rl.storage.source import Part, Source

ROW_GROUP_BYTES = 2**20
"""Row groups are the unit of shuffling for data that does not fit in memory, so they are small."""
_SEGMENT_GROUPS = 8


class _Written(BaseModel):
    file: DataFile
    spaces: dict[str, Any]
    agents: list[str]
    findings: Findings


def write_version(folder: Path, source: Source, engine: str = "auto") -> Manifest:
    if not source.parts:
        raise InputError("There are no episodes to store.")
    (folder / "data").mkdir(parents=True)
    tasks = [
        partial(_write_part, part, folder.resolve(), f"data/part-{number:05d}.parquet", ROW_GROUP_BYTES)
        for number, part in enumerate(source.parts)
    ]
    table = pa.concat_tables(run_tasks(choose_engine(engine, source.decoded_bytes), tasks))
    written = [_Written.model_validate_json(text) for text in table["written"].drop_null().to_pylist()]
    index = table.drop_columns("written").combine_chunks()

    spaces: list[dict[str, Any]] = []
    for part in written:
        if part.spaces not in spaces:
            spaces.append(part.spaces)
        part.file.spaces = spaces.index(part.spaces)
    agents = dict(sorted((agent, part.file.spaces) for part in written for agent in part.agents))
    warnings = list(source.warnings)
    for number, pair in enumerate(spaces):
        findings = [part.findings for part in written if part.file.spaces == number]
        warnings += action_warnings(AgentSpaces.from_json(pair), findings)

    digests = from_binary(index["digest"].chunk(0), np.dtype(np.uint8), (DIGEST_BYTES,))
    manifest = Manifest(
        fingerprint=fingerprint(
            {agent: spaces[at] for agent, at in agents.items()}, digests, codes(index["episode_id"])
        ),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        spaces=spaces,
        agents=agents,
        statistics=statistics(index),
        environment=source.environment,
        origin=source.origin,
        warnings=warnings,
        files=[part.file for part in written],
        index_sha256=write_parquet(folder / INDEX, index, [len(index)]),
    )
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=1))
    return manifest


def _write_part(part: Part, folder: Path, path: str, row_group_bytes: int) -> pa.Table:
    """Returns the file's index rows; the first also carries what the manifest needs to know of the file."""
    block, locate = part()
    validate(block, locate)
    row_groups = _row_group_sizes(block.offsets, max(1, row_group_bytes * block.rows // block.nbytes))
    file = DataFile(
        path=path,
        sha256=write_parquet(folder / path, block_to_table(block), row_groups),
        bytes=(folder / path).stat().st_size,
        decoded_bytes=block.nbytes,
        spaces=0,
        row_groups=row_groups,
        columns={name: ColumnType(dtype=own.kind[0], shape=own.kind[1]) for name, own in block.columns.items()},
    )
    written = _Written(
        file=file,
        spaces=block.spaces.to_json(),
        agents=block.labels["agent"].unique().to_pylist(),
        findings=inspect_actions(block, locate),
    )
    cells = pa.concat_arrays([pa.array([written.model_dump_json()]), pa.nulls(len(block) - 1, pa.string())])
    return index_rows(block, path).append_column("written", cells)


def _row_group_sizes(offsets: Array, target_rows: int) -> list[int]:
    """Whole trajectories, except that a very long one is cut into segments of its own."""
    sizes, longest = [], _SEGMENT_GROUPS * target_rows
    for start, stop in cut_by_size(offsets, target_rows):
        before, last = int(offsets[stop - 1] - offsets[start]), int(offsets[stop] - offsets[stop - 1])
        if last <= longest:
            sizes.append(before + last)
        else:
            sizes += [before, *[longest] * (last // longest), last % longest]
    return [size for size in sizes if size]
