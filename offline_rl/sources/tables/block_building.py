"""The second pass over a table: turns some partitions into a block of episodes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.block import Column, EpisodeBlock, label_table
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces, Array, categories, shape_of
from offline_rl.episodes.validation import Locate, any_in_row, as_leaf_values, first_row
from offline_rl.errors import InputError
from offline_rl.sources.tables.column_layout import ColumnLayout, Field
from offline_rl.sources.tables.sorted_rows import Slice, SortedRows
from offline_rl.sources.tables.timestamps import NO_TIME
from offline_rl.sources.tables.trajectory_splitting import TrajectoryBounds, TrajectorySplitter
from offline_rl.storage.index import codes
from offline_rl.storage.source import PartContent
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
        """One row with the number of each file's episodes."""
        rows = SortedRows(slices, self.layout, self.spaces.naming.vocabularies, self.files)
        files = rows.values["file"][TrajectorySplitter(rows, self.layout, WarningCounts()).cut().firsts]
        return pa.table({"counts": [np.bincount(files, minlength=len(self.files)).tolist()]})

    def __call__(self, slices: Sequence[Slice], episodes_before: Array) -> PartContent:
        """`episodes_before` is per file, and only matters where episodes are numbered."""
        rows, notes = SortedRows(slices, self.layout, self.spaces.naming.vocabularies, self.files), WarningCounts()
        cuts = TrajectorySplitter(rows, self.layout, notes).cut()
        if not len(cuts.firsts):
            return PartContent([], notes)
        offsets = np.concatenate([[0], np.cumsum(cuts.lasts - cuts.firsts + 2)])
        closing, sizes = offsets[1:] - 1, np.diff(offsets)
        # The row of the table that fills each row of the block.
        sources = np.arange(offsets[-1]) + np.repeat(cuts.firsts - offsets[:-1], sizes)
        sources[closing] = cuts.lasts + cuts.has_following_row
        acted, seen = np.ones((2, len(sources)), bool)
        acted[closing], seen[closing] = False, cuts.has_following_row

        def locate(row: int) -> str:
            return rows.locate(int(sources[row]))

        columns: dict[str, Column] = {}
        for field in self.layout.fields:
            if field.role == "next_obs":
                continue
            values = rows.values[field.name].take(sources, axis=0)
            present = (seen if field.role in ("obs", "info", "action_mask") else acted).copy()
            if field.role == "obs" and cuts.has_next_obs.any():
                values[closing[cuts.has_next_obs]] = rows.values[f"next_{field.name}"][cuts.lasts[cuts.has_next_obs]]
                present[closing[cuts.has_next_obs]] = True
            elif field.role not in ("obs", "action", "reward", "cost"):
                present &= ~any_in_row(rows.missing(field))[sources]
            values[~present] = 0
            columns |= self._stored(field, Column(values, present), columns, rows, locate)
        labels = self._labels(rows, cuts, episodes_before)
        steps = self._environment_steps(rows, sources, np.repeat(codes(labels["episode_id"]), sizes), acted)
        own_steps = np.arange(len(sources)) - np.repeat(offsets[:-1], sizes)
        columns["env_step"] = Column((own_steps if steps is None else steps) * acted, acted)
        return PartContent([(EpisodeBlock(self.spaces, columns, offsets, cuts.ends, labels), locate)], notes)

    def _stored(
        self, field: Field, column: Column, earlier: dict[str, Column], rows: SortedRows, locate: Locate
    ) -> dict[str, Column]:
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
            case "action_logp":
                return {"action_logp": Column(values.ravel(), present)}
            case "action_prob":
                return {"action_logp": self._log_probabilities(field, column, earlier, locate)}
            case "action_mask":
                if (row := first_row((values != 0) & (values != 1))) is not None:
                    raise InputError(f"The action mask is {values[row].tolist()} at {locate(row)}; it must be flags.")
                # ReAgent, for one, writes a mask that allows nothing where it has none.
                allowed = values.reshape(len(values), -1) == 1
                return {"action_mask": Column(allowed, any_in_row(allowed))}
        if field.dtype == "word":
            texts = np.array([json.dumps(word) for word in rows.labels[field.name]], object)
            values = np.where(present, texts[values], 0)
        return {field.name: Column(values, present)}

    def _log_probabilities(self, field: Field, column: Column, earlier: dict[str, Column], locate: Locate) -> Column:
        values = column.values.reshape(len(column.values), -1)
        is_choice = not self.spaces.action.shape and "action" in earlier and earlier["action"].values.dtype.kind == "i"
        if values.shape[1] > 1:
            counts, starts = categories(self.spaces.columns()["action"]) if is_choice else ([0], [0])
            if counts[0] != values.shape[1]:
                raise InputError(
                    f"{field.source()!r} must hold the probability of the action taken, or one per choice."
                )
            chosen = np.clip(earlier["action"].values - starts[0], 0, counts[0] - 1)
            values = np.take_along_axis(values, chosen[:, None], axis=1)
        wrong = column.present & ((values[:, 0] <= 0) | (is_choice & (values[:, 0] > 1 + 1e-6)))
        if (row := first_row(wrong)) is not None:
            raise InputError(
                f"{field.source()!r} gives the action taken at {locate(row)} the probability {values[row, 0]:g}. "
                "Mend it, or pass --column action_prob= to leave the column out."
            )
        return Column(np.log(np.where(column.present, values[:, 0], 1)), column.present)

    def _labels(self, rows: SortedRows, cuts: TrajectoryBounds, episodes_before: Array) -> pa.Table:
        labels: dict[str, pa.Array] = {
            name: pa.array(rows.labels[name]).take(rows.values[name][cuts.firsts])
            for name in ("episode", "group", "agent")
            if name in rows.labels
        }
        if not self.several_agents:
            labels["agent"] = pa.repeat(SINGLE_AGENT, len(cuts.firsts))
        if "time" in rows.values:
            for name, at in (("start_time", cuts.firsts), ("end_time", cuts.lasts)):
                times = rows.values["time"][at]
                labels[name] = pa.array(times, pa.timestamp("us", "UTC"), mask=times == NO_TIME)
        if self.layout.numbers_episodes:
            files = rows.values["file"][cuts.firsts]
            numbers = episodes_before[files] + _places_in_runs(files[:, None])
            return label_table(episode_id=self._prefixed(files, numbers), **labels)
        return label_table(episode_id=self._ids(rows, cuts.firsts, cuts.lasts, labels), **labels)

    def _ids(self, rows: SortedRows, firsts: Array, lasts: Array, labels: dict[str, pa.Array]) -> pa.Array:
        """The episode column's, or else the group with the first time, or the file with the first row."""
        values, grouping = rows.values, self.layout.grouping
        owners = np.stack([values[name][firsts] for name in rows.owners], axis=1)
        pieces = _places_in_runs(owners)
        if grouping == "episode":
            ids = labels["episode"]
            if "group" in labels:
                pairs = np.unique(owners[:, :2], axis=0)
                shared = np.bincount(pairs[:, 0])[owners[:, 0]] > 1
                ids = pc.if_else(shared, _joined(labels["group"], ids, "/"), ids)
            return _numbered(ids, pieces)

        # Agents that take part in one episode all get the id of the first of them.
        leaders = np.arange(len(firsts))
        if self.several_agents and grouping == "time":
            leaders = _earliest_overlapping(owners[:, :-1], values["time"][firsts], values["time"][lasts])
        elif self.several_agents:
            teams = np.column_stack([owners[:, :-1], pieces])
            _, first_of_team, team = np.unique(teams, axis=0, return_index=True, return_inverse=True)
            leaders = first_of_team[team]
        if grouping != "time":
            return self._prefixed(values["file"][firsts[leaders]], values["row"][firsts[leaders]])
        starts = pc.strftime(labels["start_time"].take(leaders).cast(pa.timestamp("us")), "%Y-%m-%dT%H:%M:%S")
        starts = pc.replace_substring(starts, ".000000", "")
        ids = _joined(labels["group"], starts, "/") if "group" in labels else starts
        return _numbered(ids, _places_in_runs(np.column_stack([owners, leaders])))

    def _prefixed(self, files: Array, numbers: Array) -> pa.Array:
        return _joined(pa.array(self.id_prefixes).take(files), pa.array(numbers), "")

    def _environment_steps(self, rows: SortedRows, sources: Array, episodes: Array, acted: Array) -> Array | None:
        """With several agents, the step column counts the environment's steps; so does each distinct time."""
        role = next((own for own in ("step", "time") if own in rows.values), None)
        if not self.several_agents or role is None:
            return None
        moments = np.where(acted, rows.values[role][sources], np.roll(rows.values[role][sources], 1)).astype(np.int64)
        if role == "time":
            moments = np.unique(np.column_stack([episodes, moments]), axis=0, return_inverse=True)[1]
        starts = np.full(episodes.max() + 1, NO_TIME)
        np.minimum.at(starts, episodes, moments)
        steps: Array = moments - starts[episodes]
        return steps


def _places_in_runs(keys: Array) -> Array:
    """Counts from 0 through each run of equal rows."""
    numbers, starts = np.arange(len(keys)), np.append(True, any_in_row(keys[1:] != keys[:-1]))
    places: Array = numbers - np.maximum.accumulate(np.where(starts, numbers, 0))
    return places


def _earliest_overlapping(groups: Array, starts: Array, stops: Array) -> Array:
    """For each trajectory, the first of those in its group to which overlapping times link it."""
    leaders, leader, until = np.arange(len(starts)), -1, 0
    for number in np.lexsort([starts, *groups.T]).tolist():
        if leader < 0 or starts[number] > until or (groups[number] != groups[leader]).any():
            leader, until = number, stops[number]
        leaders[number], until = leader, max(until, stops[number])
    return leaders


def _numbered(ids: pa.Array, pieces: Array) -> pa.Array:
    return pc.if_else(pieces > 0, _joined(ids, pa.array(pieces + 1), "#"), ids)


def _joined(left: pa.Array, right: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join_element_wise(left, right.cast(pa.string()), separator)
