"""The second pass over a table: turns some partitions into a block of episodes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.cures import column_cure
from offline_rl.episodes.block import Column, EpisodeBlock, label_table
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.outcomes import OUTCOME_PREFIX
from offline_rl.episodes.spaces import AgentSpaces, Array, categories, shape_of
from offline_rl.episodes.validation import Locate, any_in_row, as_leaf_values, first_row
from offline_rl.errors import InputError
from offline_rl.sources.tables.column_layout import ColumnLayout, StoredField
from offline_rl.sources.tables.sorted_rows import Slice, SortedRows
from offline_rl.sources.tables.timestamps import NO_TIME
from offline_rl.sources.tables.trajectory_splitting import TrajectoryBounds, TrajectorySplitter
from offline_rl.storage.index import codes
from offline_rl.storage.source_interface import PartContent
from offline_rl.storage.warning_counts import WarningCounts


@dataclass(frozen=True)
class BlockBuilder:
    layout: ColumnLayout
    spaces: AgentSpaces
    several_agents: bool
    files: list[Locate]
    id_prefixes: list[str]
    """Per file."""

    def count(self, slices: Sequence[Slice]) -> pa.Table:
        """Returns a one-row table with the number of episodes in each file."""
        rows = SortedRows(slices, self.layout, self.spaces.naming.vocabularies, self.files)
        files = rows.values["file"][TrajectorySplitter(rows, self.layout, WarningCounts()).cut().firsts]
        return pa.table({"counts": [np.bincount(files, minlength=len(self.files)).tolist()]})

    def __call__(self, slices: Sequence[Slice], episodes_before: Array) -> PartContent:
        """`episodes_before` is per file, and only matters where episodes are numbered."""
        rows = SortedRows(slices, self.layout, self.spaces.naming.vocabularies, self.files)
        warning_counts = WarningCounts()
        bounds = TrajectorySplitter(rows, self.layout, warning_counts).cut()
        if not len(bounds.firsts):
            return PartContent([], warning_counts)
        offsets = np.concatenate([[0], np.cumsum(bounds.lasts - bounds.firsts + 2)])
        closing = offsets[1:] - 1
        sizes = np.diff(offsets)
        # The row of the table that fills each row of the block.
        sources = np.arange(offsets[-1]) + np.repeat(bounds.firsts - offsets[:-1], sizes)
        sources[closing] = bounds.lasts + bounds.has_following_row
        acted, observed = np.ones((2, len(sources)), bool)
        acted[closing] = False
        observed[closing] = bounds.has_following_row

        def locate(row: int) -> str:
            return rows.locate(int(sources[row]))

        columns: dict[str, Column] = {}
        for field in self.layout.fields:
            if field.role == "next_obs":
                continue
            values = rows.values[field.name].take(sources, axis=0)
            present = (observed if field.role in ("obs", "info", "action_mask") else acted).copy()
            if field.role == "obs" and bounds.has_next_obs.any():
                final_rows = closing[bounds.has_next_obs]
                values[final_rows] = rows.values[f"next_{field.name}"][bounds.lasts[bounds.has_next_obs]]
                present[final_rows] = True
            elif field.role not in ("obs", "action", "reward", "cost", "outcome"):
                present &= ~any_in_row(rows.missing(field))[sources]
            values[~present] = 0
            columns |= self._block_columns(field, Column(values, present), columns, rows, locate)
        labels = self._labels(rows, bounds, episodes_before)
        env_steps = self._environment_steps(rows, sources, np.repeat(codes(labels["episode_id"]), sizes), acted)
        trajectory_steps = np.arange(len(sources)) - np.repeat(offsets[:-1], sizes)
        columns["env_step"] = Column((trajectory_steps if env_steps is None else env_steps) * acted, acted)
        return PartContent([(EpisodeBlock(self.spaces, columns, offsets, bounds.ends, labels), locate)], warning_counts)

    def _block_columns(
        self, field: StoredField, column: Column, converted: dict[str, Column], rows: SortedRows, locate: Locate
    ) -> dict[str, Column]:
        """Converts a field to the block's columns. `converted` holds those of the fields before it."""
        values, present = column.values, column.present
        if not present.any():
            return {}
        match field.role:
            case "obs" | "action":
                leaf = self.spaces.columns()[field.name]
                cast = as_leaf_values(field.source() if len(field.columns) == 1 else field.name, leaf, values, locate)
                return {field.name: Column(cast.reshape(len(values), *shape_of(leaf)), present)}
            case "reward" | "cost":
                # Adding zero turns -0.0 into 0.0, which the fingerprint would tell apart.
                return {"reward": Column(values.ravel() * (1 if field.role == "reward" else -1) + 0.0, present)}
            case "outcome":
                return {OUTCOME_PREFIX + field.name.removeprefix("outcome."): Column(values.ravel() + 0.0, present)}
            case "action_logp":
                return {"action_logp": Column(values.ravel(), present)}
            case "action_prob":
                return {"action_logp": self._log_probabilities(field, column, converted, locate)}
            case "action_mask":
                if (row := first_row((values != 0) & (values != 1))) is not None:
                    raise InputError(f"The action mask is {values[row].tolist()} at {locate(row)}; it must be flags.")
                # ReAgent, for one, writes a mask that allows nothing where it has none.
                allowed = values.reshape(len(values), -1) == 1
                return {"action_mask": Column(allowed, any_in_row(allowed))}
        if field.dtype == "category":
            texts = np.array([json.dumps(label) for label in rows.labels[field.name]], object)
            values = np.where(present, texts[values], 0)
        return {field.name: Column(values, present)}

    def _log_probabilities(
        self, field: StoredField, column: Column, converted: dict[str, Column], locate: Locate
    ) -> Column:
        values = column.values.reshape(len(column.values), -1)
        is_discrete = (
            not self.spaces.action.shape and "action" in converted and converted["action"].values.dtype.kind == "i"
        )
        if values.shape[1] > 1:
            counts, starts = categories(self.spaces.columns()["action"]) if is_discrete else ([0], [0])
            if counts[0] != values.shape[1]:
                raise InputError(
                    f"{field.source()!r} must hold the probability of the action taken, or one per choice."
                )
            chosen = np.clip(converted["action"].values - starts[0], 0, counts[0] - 1)
            values = np.take_along_axis(values, chosen[:, None], axis=1)
        wrong = column.present & ((values[:, 0] <= 0) | (is_discrete & (values[:, 0] > 1 + 1e-6)))
        if (row := first_row(wrong)) is not None:
            raise InputError(
                f"{field.source()!r} gives the action taken at {locate(row)} the probability {values[row, 0]:g}. "
                f"Mend it, or pass {column_cure(action_prob=[])} to leave the column out."
            )
        return Column(np.log(np.where(column.present, values[:, 0], 1)), column.present)

    def _labels(self, rows: SortedRows, bounds: TrajectoryBounds, episodes_before: Array) -> pa.Table:
        labels: dict[str, pa.Array] = {
            name: pa.array(rows.labels[name]).take(rows.values[name][bounds.firsts])
            for name in ("episode", "group", "agent")
            if name in rows.labels
        }
        if not self.several_agents:
            labels["agent"] = pa.repeat(SINGLE_AGENT, len(bounds.firsts))
        if "time" in rows.values:
            for name, boundary_rows in (("start_time", bounds.firsts), ("end_time", bounds.lasts)):
                times = rows.values["time"][boundary_rows]
                labels[name] = pa.array(times, pa.timestamp("us", "UTC"), mask=times == NO_TIME)
        if self.layout.numbers_episodes:
            files = rows.values["file"][bounds.firsts]
            numbers = episodes_before[files] + _positions_in_runs(files[:, None])
            return label_table(episode_id=self._with_file_prefix(files, numbers), **labels)
        return label_table(episode_id=self._ids(rows, bounds.firsts, bounds.lasts, labels), **labels)

    def _ids(self, rows: SortedRows, firsts: Array, lasts: Array, labels: dict[str, pa.Array]) -> pa.Array:
        """Builds episode ids from the episode column, or else the group and first time, or the file and first row."""
        values = rows.values
        grouping = self.layout.grouping
        keys = np.stack([values[name][firsts] for name in rows.trajectory_keys], axis=1)
        pieces = _positions_in_runs(keys)
        if grouping == "episode":
            ids = labels["episode"]
            if "group" in labels:
                pairs = np.unique(keys[:, :2], axis=0)
                shared = np.bincount(pairs[:, 0])[keys[:, 0]] > 1
                ids = pc.if_else(shared, _join_strings(labels["group"], ids, "/"), ids)
            return _with_piece_suffix(ids, pieces)

        # Agents that take part in one episode all get the id of the first of them.
        leaders = np.arange(len(firsts))
        if self.several_agents and grouping == "time":
            leaders = _earliest_overlapping(keys[:, :-1], values["time"][firsts], values["time"][lasts])
        elif self.several_agents:
            teams = np.column_stack([keys[:, :-1], pieces])
            _, first_of_team, team = np.unique(teams, axis=0, return_index=True, return_inverse=True)
            leaders = first_of_team[team]
        if grouping != "time":
            return self._with_file_prefix(values["file"][firsts[leaders]], values["row"][firsts[leaders]])
        starts = pc.strftime(labels["start_time"].take(leaders).cast(pa.timestamp("us")), "%Y-%m-%dT%H:%M:%S")
        starts = pc.replace_substring(starts, ".000000", "")
        ids = _join_strings(labels["group"], starts, "/") if "group" in labels else starts
        return _with_piece_suffix(ids, _positions_in_runs(np.column_stack([keys, leaders])))

    def _with_file_prefix(self, files: Array, numbers: Array) -> pa.Array:
        return _join_strings(pa.array(self.id_prefixes).take(files), pa.array(numbers), "")

    def _environment_steps(self, rows: SortedRows, sources: Array, episodes: Array, acted: Array) -> Array | None:
        """With several agents, the step column counts the environment's steps; so does each distinct time."""
        role = next((role for role in ("step", "time") if role in rows.values), None)
        if not self.several_agents or role is None:
            return None
        ticks = np.where(acted, rows.values[role][sources], np.roll(rows.values[role][sources], 1)).astype(np.int64)
        if role == "time":
            ticks = np.unique(np.column_stack([episodes, ticks]), axis=0, return_inverse=True)[1]
        starts = np.full(episodes.max() + 1, NO_TIME)
        np.minimum.at(starts, episodes, ticks)
        steps: Array = ticks - starts[episodes]
        return steps


def _positions_in_runs(keys: Array) -> Array:
    """Counts from 0 through each run of equal rows."""
    indices, starts = np.arange(len(keys)), np.append(True, any_in_row(keys[1:] != keys[:-1]))
    positions: Array = indices - np.maximum.accumulate(np.where(starts, indices, 0))
    return positions


def _earliest_overlapping(groups: Array, starts: Array, stops: Array) -> Array:
    """For each trajectory, the first of those in its group to which overlapping times link it."""
    leaders = np.arange(len(starts))
    leader, until = -1, 0
    for index in np.lexsort([starts, *groups.T]).tolist():
        if leader < 0 or starts[index] > until or (groups[index] != groups[leader]).any():
            leader, until = index, stops[index]
        leaders[index] = leader
        until = max(until, stops[index])
    return leaders


def _with_piece_suffix(ids: pa.Array, pieces: Array) -> pa.Array:
    """Appends `#2`, `#3` and so on to the later pieces of an episode that was cut."""
    return pc.if_else(pieces > 0, _join_strings(ids, pa.array(pieces + 1), "#"), ids)


def _join_strings(left: pa.Array, right: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join_element_wise(left, right.cast(pa.string()), separator)
