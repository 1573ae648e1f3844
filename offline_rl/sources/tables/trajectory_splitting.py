"""Finds the trajectories in sorted rows: their ends, their closing rows, and what to do about missing values."""

from dataclasses import dataclass

import numpy as np

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import any_in_row, first_row
from offline_rl.errors import InputError
from offline_rl.sources.tables.column_layout import ColumnLayout, StoredField
from offline_rl.sources.tables.end_flags import NEXT_OBS_MISMATCH, end_kinds, flagged_ends
from offline_rl.sources.tables.sorted_rows import SortedRows
from offline_rl.sources.tables.time_zones import CLOCK_CHANGE, near_a_clock_change
from offline_rl.sources.tables.timestamps import NO_TIME
from offline_rl.storage.warning_counts import WarningCounts
from offline_rl.time_parsing import duration_in_microseconds

_REQUIRED_ROLES = ("obs", "action", "reward", "cost", "outcome")
_LONG_GAP_FACTOR = 20
_MAX_FILE_SWITCHES = 10


@dataclass(frozen=True)
class TrajectoryBounds:
    """Arrays with one entry per trajectory, whose steps are the rows `firsts` to `lasts` inclusive."""

    firsts: Array
    lasts: Array
    ends: Array
    has_next_obs: Array
    """Whether its final observation is in the `next_obs` of its last step."""
    has_following_row: Array
    """Whether its final observation is in the row after its last step."""


def _following(flags: Array) -> Array:
    return np.append(flags[1:], False)


def _preceding(flags: Array) -> Array:
    return np.append(False, flags[:-1])


def _changes(values: Array) -> Array:
    """Whether the following row differs."""
    return np.append(values[1:] != values[:-1], True)


class TrajectorySplitter:
    def __init__(self, rows: SortedRows, layout: ColumnLayout, warning_counts: WarningCounts) -> None:
        self._rows = rows
        self._layout = layout
        self._warning_counts = warning_counts
        self._options = layout.options
        self._all_false = np.zeros(rows.count, bool)
        self._missing = {
            field: rows.missing(field) for field in layout.fields if field.role in (*_REQUIRED_ROLES, "next_obs")
        }

    def _lacks(self, *roles: str, every: bool = False) -> Array:
        """Which rows lack any value of these roles or, with `every`, all of them."""
        masks = [missing for field, missing in self._missing.items() if field.role in roles]
        joined = masks[0] if len(masks) == 1 else np.concatenate(masks, axis=1)
        if not joined.any():
            return self._all_false
        return ~any_in_row(~joined) if every else any_in_row(joined)

    def cut(self) -> TrajectoryBounds:
        rows = self._rows
        values = rows.values
        same_keys = ~np.any([_changes(values[name]) for name in rows.trajectory_keys], axis=0)
        step_roles = ("action",) if self._options.reward_delay else ("action", "reward", "cost")
        obs_only = ~self._lacks("obs") & self._lacks(*step_roles, every=True)
        terminals, timeouts = self._flags(same_keys)
        restarts = self._restarts(same_keys, terminals | timeouts)
        outages = self._outages(same_keys & ~restarts, obs_only)
        continues = same_keys & ~restarts & ~outages
        if self._options.episode_length is not None:
            full = self._at_full_length(terminals, timeouts, continues, obs_only, self._options.episode_length)
            if "terminated" not in values:
                terminals = terminals & ~full
            timeouts = timeouts | full

        # An observation-only row closes its episode if that ends there. Its flags belong to the last step.
        flagged = terminals | timeouts
        closing = obs_only & _preceding(continues & ~obs_only) & (~continues | flagged | _preceding(flagged))
        terminals = (terminals | _following(terminals & closing)) & ~closing
        timeouts = (timeouts | _following(timeouts & closing)) & ~closing
        continues &= ~closing
        flagged = flagged_ends(
            terminals, timeouts, continues, self._options.boundaries, self._warning_counts, rows.locate
        )
        if self._layout.grouping == "episode":
            inside = flagged & continues & ~_following(closing)
            self._warning_counts.add_rows(
                "End flags within an episode, after each of which a new one starts: {}.", inside, rows.locate
            )

        unrewarded = self._undo_reward_delay(continues & (~flagged | _following(closing)), closing)
        is_step = self._handle_missing(closing | unrewarded, continues & ~flagged)
        observed = ~self._lacks("obs")
        followed = continues & _following(observed) & (~flagged | _following(closing))
        has_next = ~self._lacks("next_obs") if "next_obs" in self._layout.roles else self._all_false
        differs = self._next_obs_mismatches(is_step & followed & has_next & ~flagged)
        goes_on = is_step & followed & ~differs & _following(is_step)
        firsts = np.flatnonzero(is_step & ~_preceding(goes_on))
        lasts = np.flatnonzero(is_step & ~goes_on)

        is_running_log = self._options.episode_every is not None or self._options.max_gap is not None
        cut_short = (outages | (continues & ~_following(closing)) | is_running_log) & ~differs
        terminated = terminals & (flagged | ~same_keys)
        if self._options.reward_delay == 1:
            terminated = terminated | _following(terminated & unrewarded & ~_following(closing))
        ends = end_kinds(terminated[lasts], (timeouts | cut_short)[lasts])
        return TrajectoryBounds(firsts, lasts, ends, has_next[lasts], (followed & ~has_next)[lasts])

    def _flags(self, same_keys: Array) -> tuple[Array, Array]:
        """Returns the terminal and timeout flags, from whichever flag columns the table has."""
        values = self._rows.values
        all_false = self._all_false
        terminals, timeouts, done = (values.get(role, all_false) for role in ("terminated", "truncated", "done"))
        if "start" in values:
            last_is_whole = self._layout.grouping == "order" and "done" not in values
            done = done | np.where(same_keys, _following(values["start"]), last_is_whole)
        if "terminated" in values:
            return terminals, timeouts | (done & ~terminals)
        if self._layout.grouping == "row" and not values.keys() & {"done", "truncated"}:
            return np.full(self._rows.count, "next_obs" not in self._layout.roles), all_false
        return done & ~timeouts, timeouts

    def _at_full_length(
        self, terminals: Array, timeouts: Array, continues: Array, obs_only: Array, length: int
    ) -> Array:
        """The rows that are the `length`-th step since an episode began."""
        flagged = flagged_ends(terminals, timeouts, continues, self._options.boundaries, WarningCounts(), str)
        steps = np.cumsum(~obs_only)
        before = np.maximum.accumulate(np.where(_preceding(continues & ~flagged), 0, steps - ~obs_only))
        full: Array = ~obs_only & ((steps - before) % length == 0)
        return full

    def _undo_reward_delay(self, linked: Array, closing: Array) -> Array:
        """Moves rewards and outcomes back to their action's row. Returns the rows whose reward lies past the end."""
        if not (delay := self._options.reward_delay):
            return self._all_false
        rows = self._rows
        (field,) = self._layout.of("reward") + self._layout.of("cost")
        episodes = np.cumsum(~_preceding(linked))
        indices = np.arange(rows.count)
        reward_rows = np.minimum(indices + delay, rows.count - 1)
        has_reward = (episodes[reward_rows] == episodes) & (reward_rows == indices + delay)
        has_reward &= ~(closing & self._missing[field][:, 0])[reward_rows]
        rewards = rows.values[field.name]
        orphaned = np.isin(indices, reward_rows[has_reward], invert=True) & (np.nan_to_num(rewards.ravel()) != 0)
        self._warning_counts.add_rows(
            "Rewards that follow no action of their episode, left out: {}.", orphaned, rows.locate
        )
        for delayed in (field, *self._layout.of("outcome")):
            rows.values[delayed.name] = rows.values[delayed.name][reward_rows]
            self._missing[delayed] = self._missing[delayed][reward_rows]
        unrewarded: Array = ~has_reward & ~closing
        self._warning_counts.add_rows("Actions whose reward was not logged, left out: {}.", unrewarded, rows.locate)
        return unrewarded

    def _restarts(self, same_keys: Array, flagged: Array) -> Array:
        """Where there is no episode column, a step count that falls back starts the next episode."""
        if self._layout.grouping == "episode" or "step" not in self._rows.values:
            return self._all_false
        steps = self._rows.values["step"]
        changes = np.append(np.diff(steps), 1)
        restarts: Array = same_keys & ((changes < 0) | np.isnan(steps) | ((changes == 0) & (flagged | (steps <= 1))))
        return restarts

    def _outages(self, together: Array, obs_only: Array) -> Array:
        """Checks the order of the rows, and finds those after which time passed unrecorded."""
        rows = self._rows
        outages = self._all_false
        if self._layout.grouping == "row":
            return outages
        for role in ("step", "time"):
            if role not in rows.values:
                continue
            values = rows.values[role]
            unknown = np.isnan(values) if role == "step" else values == NO_TIME
            if role in (rows.ordered_by, "step") and (row := first_row(unknown & ~obs_only)) is not None:
                raise InputError(f"{self._layout.roles[role][0]!r} is missing at {rows.locate(row)}.")
            changes = np.append(np.diff(values), 0)
            compared = together & ~unknown & ~_following(unknown)
            if role == "step" or "step" not in rows.values:
                self._refuse_repeats(role, compared & (changes == 0))
            if role == "step":
                outages = outages | self._skipped_steps(compared & (changes > 1) & self._skipped_by_all_agents())
            else:
                outages = outages | self._gaps_in_time(compared, changes)
        if self._layout.grouping == "episode" and rows.ordered_by is None and "next_obs" not in self._layout.roles:
            warning = (
                "Episodes that go on in another file, and were joined in the files' order: {}. If ids start again in "
                f"each file, pass {cure(episode_every='file')}."
            )
            self._warning_counts.add_rows(warning, together & _changes(rows.values["file"]), rows.locate)
        return outages

    def _refuse_repeats(self, role: str, repeats: Array) -> None:
        rows = self._rows
        if (row := first_row(repeats)) is None:
            return
        value = rows.values[role][row]
        shown = f"{value:.0f}" if role == "step" else np.datetime64(int(value), "us").item()
        hint = ""
        if rows.values.keys().isdisjoint({"group", "agent"}):
            hint = (
                f" If several units share the table, pass {column_cure(group=...)}; "
                f"for several agents, {column_cure(agent=...)}."
            )
        if rows.values["file"][row] != rows.values["file"][row + 1] and self._layout.grouping != "episode":
            hint += f" If each file is a run, pass {cure(episode_every='file')}."
        elif role == "time" and self._options.timezone is None and near_a_clock_change(np.array([value]))[0]:
            hint = f" {CLOCK_CHANGE}"
        raise InputError(
            f"In {rows.describe_trajectory(row)}, {role} {shown} is there twice: "
            f"at {rows.locate(row)} and {rows.locate(row + 1)}.{hint}"
        )

    def _skipped_by_all_agents(self) -> Array:
        """Which rows are followed by a step that every agent lacks. One agent alone may skip steps."""
        rows = self._rows
        if len(rows.labels.get("agent", ())) < 2:
            return ~self._all_false
        keys = [rows.values[name] for name in rows.trajectory_keys if name != "agent"]
        steps = np.nan_to_num(rows.values["step"]).astype(np.int64)
        distinct_steps, inverse = np.unique(np.column_stack([*keys, steps]), axis=0, return_inverse=True)
        return _changes(np.cumsum(np.diff(distinct_steps[:, -1], prepend=0) > 1)[inverse])

    def _gaps_in_time(self, compared: Array, changes: Array) -> Array:
        rows = self._rows
        max_gap = self._options.max_gap
        outages = compared & _changes(rows.values["period"]) if "period" in rows.values else self._all_false
        if self._layout.grouping == "time":
            self._refuse_interleaved_files(compared)
        if max_gap is not None:
            gaps = compared & (changes > duration_in_microseconds(max_gap))
            self._warning_counts.add_rows(
                f"Gaps of over {max_gap}, at which episodes were cut: {{}}.", gaps, rows.locate
            )
            return outages | gaps
        bridged = compared & ~outages
        if "step" not in rows.values and bridged.any():
            warning = (
                f"Gaps of over {_LONG_GAP_FACTOR} times the usual one within an episode: {{}}. "
                f"{cure(max_gap=...)} cuts there."
            )
            long_gaps = bridged & (changes > _LONG_GAP_FACTOR * np.median(changes[bridged]))
            self._warning_counts.add_rows(warning, long_gaps, rows.locate)
        return outages

    def _refuse_interleaved_files(self, compared: Array) -> None:
        rows = self._rows
        switches = compared & _changes(rows.values["file"])
        if (
            switches.sum() > max(_MAX_FILE_SWITCHES, compared.sum() / 3)
            and len(np.unique(rows.values["file"])) < switches.sum() / 4
        ):
            row = int(switches.argmax())
            raise InputError(
                f"Two files cover the same time, so their rows would take turns: {rows.locate(row)} and "
                f"{rows.locate(row + 1)}. If each is a run, pass {cure(episode_every='file')}. If each is a unit, "
                f"put them in folders such as unit=north/, and name that column with {column_cure(group=...)}."
            )

    def _skipped_steps(self, skips: Array) -> Array:
        rows = self._rows
        if self._options.missing == "error" and (row := first_row(skips)) is not None:
            raise InputError(
                f"In {rows.describe_trajectory(row)}, step {rows.values['step'][row] + 1:.0f} is missing after "
                f"{rows.locate(row)}. "
                f"Pass {cure(missing='cut')} to end the episode there or, if the column only puts the rows in order, "
                f"{column_cure(step=[], time=self._layout.roles['step'][0])}."
            )
        self._warning_counts.add_rows("Missing steps, at which episodes were cut: {}.", skips, rows.locate)
        return skips

    def _handle_missing(self, closing: Array, linked: Array) -> Array:
        """Applies the `missing` option, and returns which rows are steps."""
        rows = self._rows
        rule = self._options.missing
        needed = [field for field in self._missing if field.role in _REQUIRED_ROLES]
        if rule.startswith("ffill"):
            run_starts = np.maximum.accumulate(np.where(_preceding(linked), 0, np.arange(rows.count)))
            for field in needed:
                self._forward_fill(field, closing, run_starts, int(rule.partition(":")[2]))
        incomplete = self._lacks(*_REQUIRED_ROLES) & ~closing
        if rule == "error" and (row := first_row(incomplete)) is not None:
            field = next(field for field in needed if self._missing[field][row].any())
            problem = "missing, NaN or a placeholder" if field.name in self._layout.placeholders else "missing or NaN"
            raise InputError(
                f"{field.source(int(self._missing[field][row].argmax()))!r} is {problem} at {rows.locate(row)}. "
                f"Mend it, or pass {cure(missing='ffill:3')} to repeat the last value for up to 3 rows, or "
                f"{cure(missing='cut')} to leave the row out."
            )
        dropped = incomplete | (closing & _preceding(incomplete))
        self._warning_counts.add_rows(
            "Rows with missing values, left out by cutting the episode there: {}.", dropped, rows.locate
        )
        is_step: Array = ~incomplete & ~closing
        return is_step

    def _forward_fill(self, field: StoredField, closing: Array, run_starts: Array, limit: int) -> None:
        """Forward-fills up to `limit` rows, but never across the start of an episode or an outage."""
        rows = self._rows
        indices = np.arange(rows.count)
        values = rows.values[field.name]
        missing = self._missing[field]
        for column in np.flatnonzero(missing.any(axis=0)).tolist():
            sources = np.maximum.accumulate(np.where(missing[:, column], -1, indices))
            filled = missing[:, column] & ~closing & (sources >= run_starts) & (indices - sources <= limit)
            column_values = values[:, column] if len(field.columns) > 1 else values
            column_values[filled] = column_values[sources[filled]]
            missing[filled, column] = False
            warning = f"Missing values of {field.source(column)!r}, filled with the last one: {{}}."
            self._warning_counts.add_rows(warning, filled, rows.locate)

    def _next_obs_mismatches(self, compared: Array) -> Array:
        differs = self._all_false.copy()
        for field in self._layout.of("next_obs"):
            next_obs = self._rows.values[field.name]
            obs = self._rows.values[field.name.removeprefix("next_")]
            differs[:-1] |= (next_obs[:-1] != obs[1:]).any(axis=tuple(range(1, next_obs.ndim)))
        self._warning_counts.add_rows(NEXT_OBS_MISMATCH, differs & compared, self._rows.locate)
        return differs & compared
