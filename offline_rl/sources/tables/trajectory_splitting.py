"""Finds the trajectories in sorted rows: their ends, their closing rows, and what to do about missing values."""

from dataclasses import dataclass

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import any_in_row, first_row
from offline_rl.errors import InputError
from offline_rl.sources.tables.column_layout import ColumnLayout, Field
from offline_rl.sources.tables.end_flags import DIFFERENT_SUCCESSOR, end_kinds, flagged_ends
from offline_rl.sources.tables.sorted_rows import SortedRows
from offline_rl.sources.tables.time_zones import CLOCK_CHANGE, near_a_clock_change
from offline_rl.sources.tables.timestamps import NO_TIME
from offline_rl.storage.warning_counts import WarningCounts
from offline_rl.times import duration_in_microseconds

_NEEDED = ("obs", "action", "reward", "cost")
_LONG_GAP, _FEW_SWITCHES = 20, 10


@dataclass(frozen=True)
class TrajectoryBounds:
    """Per trajectory. Its steps are the rows `firsts` to `lasts`."""

    firsts: Array
    lasts: Array
    ends: Array
    has_next_obs: Array
    """Whether its last step holds the final observation as its next one."""
    has_following_row: Array
    """Whether the row after its last step holds it."""


def _following(flags: Array) -> Array:
    return np.append(flags[1:], False)


def _preceding(flags: Array) -> Array:
    return np.append(False, flags[:-1])


def _changes(values: Array) -> Array:
    """Whether the following row differs."""
    return np.append(values[1:] != values[:-1], True)


class TrajectorySplitter:
    def __init__(self, rows: SortedRows, layout: ColumnLayout, notes: WarningCounts) -> None:
        self._rows, self._layout, self._notes, self._options = rows, layout, notes, layout.options
        self._unset = np.zeros(rows.count, bool)
        self._missing = {field: rows.missing(field) for field in layout.fields if field.role in (*_NEEDED, "next_obs")}

    def _lacks(self, *roles: str, every: bool = False) -> Array:
        """Which rows lack any value of these roles, or every one."""
        gaps = [own for field, own in self._missing.items() if field.role in roles]
        joined = gaps[0] if len(gaps) == 1 else np.concatenate(gaps, axis=1)
        if not joined.any():
            return self._unset
        return ~any_in_row(~joined) if every else any_in_row(joined)

    def cut(self) -> TrajectoryBounds:
        rows, values = self._rows, self._rows.values
        same_owner = ~np.any([_changes(values[name]) for name in rows.owners], axis=0)
        of_a_step = ("action",) if self._options.reward_delay else ("action", "reward", "cost")
        bare = ~self._lacks("obs") & self._lacks(*of_a_step, every=True)
        terminals, timeouts = self._flags(same_owner)
        restarts = self._restarts(same_owner, terminals | timeouts)
        outages = self._outages(same_owner & ~restarts, bare)
        continues = same_owner & ~restarts & ~outages
        if self._options.episode_length is not None:
            full = self._at_full_length(terminals, timeouts, continues, bare, self._options.episode_length)
            terminals, timeouts = terminals & (~full | ("terminated" in values)), timeouts | full

        # An observation-only row closes its episode if that ends there. Its flags belong to the last step.
        flagged = terminals | timeouts
        closing = bare & _preceding(continues & ~bare) & (~continues | flagged | _preceding(flagged))
        terminals, timeouts = ((own | _following(own & closing)) & ~closing for own in (terminals, timeouts))
        continues &= ~closing
        flagged = flagged_ends(terminals, timeouts, continues, self._options.boundaries, self._notes, rows.locate)
        if self._layout.grouping == "episode":
            inside = flagged & continues & ~_following(closing)
            self._notes.add_rows(
                "End flags within an episode, after each of which a new one starts: {}.", inside, rows.locate
            )

        unrewarded = self._undo_reward_delay(continues & (~flagged | _following(closing)), closing)
        is_step = self._settle_missing(closing | unrewarded, continues & ~flagged)
        observed = ~self._lacks("obs")
        followed = continues & _following(observed) & (~flagged | _following(closing))
        has_next = ~self._lacks("next_obs") if "next_obs" in self._layout.roles else self._unset
        differs = self._differing_successors(is_step & followed & has_next & ~flagged)
        goes_on = is_step & followed & ~differs & _following(is_step)
        firsts, lasts = np.flatnonzero(is_step & ~_preceding(goes_on)), np.flatnonzero(is_step & ~goes_on)

        is_running_log = self._options.episode_every is not None or self._options.max_gap is not None
        cut_short = (outages | (continues & ~_following(closing)) | is_running_log) & ~differs
        terminated = terminals & (flagged | ~same_owner)
        if self._options.reward_delay == 1:
            terminated = terminated | _following(terminated & unrewarded & ~_following(closing))
        ends = end_kinds(terminated[lasts], (timeouts | cut_short)[lasts])
        return TrajectoryBounds(firsts, lasts, ends, has_next[lasts], (followed & ~has_next)[lasts])

    def _flags(self, same_owner: Array) -> tuple[Array, Array]:
        values, unset = self._rows.values, self._unset
        terminals, timeouts, done = (values.get(role, unset) for role in ("terminated", "truncated", "done"))
        if "start" in values:
            last_is_whole = self._layout.grouping == "order" and "done" not in values
            done = done | np.where(same_owner, _following(values["start"]), last_is_whole)
        if "terminated" in values:
            return terminals, timeouts | (done & ~terminals)
        if self._layout.grouping == "row" and not values.keys() & {"done", "truncated"}:
            return np.full(self._rows.count, "next_obs" not in self._layout.roles), unset
        return done & ~timeouts, timeouts

    def _at_full_length(self, terminals: Array, timeouts: Array, continues: Array, bare: Array, length: int) -> Array:
        """The rows that are the `length`-th step since an episode began."""
        flagged = flagged_ends(terminals, timeouts, continues, self._options.boundaries, WarningCounts(), str)
        steps = np.cumsum(~bare)
        before = np.maximum.accumulate(np.where(_preceding(continues & ~flagged), 0, steps - ~bare))
        full: Array = ~bare & ((steps - before) % length == 0)
        return full

    def _undo_reward_delay(self, linked: Array, closing: Array) -> Array:
        """Moves each reward back to its action's row. Returns the rows whose reward lies past their episode's end."""
        if not (delay := self._options.reward_delay):
            return self._unset
        rows, (field,) = self._rows, self._layout.of("reward") + self._layout.of("cost")
        episodes, places = np.cumsum(~_preceding(linked)), np.arange(rows.count)
        later = np.minimum(places + delay, rows.count - 1)
        has_reward = (episodes[later] == episodes) & (later == places + delay)
        has_reward &= ~(closing & self._missing[field][:, 0])[later]
        rewards = rows.values[field.name]
        unclaimed = np.isin(places, later[has_reward], invert=True) & (np.nan_to_num(rewards.ravel()) != 0)
        self._notes.add_rows("Rewards that follow no action of their episode, left out: {}.", unclaimed, rows.locate)
        rows.values[field.name], self._missing[field] = rewards[later], self._missing[field][later]
        unrewarded: Array = ~has_reward & ~closing
        self._notes.add_rows("Actions whose reward was not logged, left out: {}.", unrewarded, rows.locate)
        return unrewarded

    def _restarts(self, same_owner: Array, flagged: Array) -> Array:
        """Where there is no episode column, a step count that falls back starts the next episode."""
        if self._layout.grouping == "episode" or "step" not in self._rows.values:
            return self._unset
        steps = self._rows.values["step"]
        changes = np.append(np.diff(steps), 1)
        restarts: Array = same_owner & ((changes < 0) | np.isnan(steps) | ((changes == 0) & (flagged | (steps <= 1))))
        return restarts

    def _outages(self, together: Array, bare: Array) -> Array:
        """Checks the order of the rows, and finds those after which time passed unrecorded."""
        rows, outages = self._rows, self._unset
        for role in (own for own in ("step", "time") if own in rows.values and self._layout.grouping != "row"):
            values = rows.values[role]
            unknown = np.isnan(values) if role == "step" else values == NO_TIME
            if role in (rows.ordered_by, "step") and (row := first_row(unknown & ~bare)) is not None:
                raise InputError(f"{self._layout.roles[role][0]!r} is missing at {rows.locate(row)}.")
            changes, compared = np.append(np.diff(values), 0), together & ~unknown & ~_following(unknown)
            if role == "step" or "step" not in rows.values:
                self._refuse_repeats(role, compared & (changes == 0))
            if role == "step":
                outages = outages | self._skipped_steps(compared & (changes > 1) & self._nobody_fills_in())
            else:
                outages = outages | self._gaps_in_time(compared, changes)
        if self._layout.grouping == "episode" and rows.ordered_by is None and "next_obs" not in self._layout.roles:
            warning = (
                "Episodes that go on in another file, and were joined in the files' order: {}. If ids start again in "
                "each file, pass --episode-every file."
            )
            self._notes.add_rows(warning, together & _changes(rows.values["file"]), rows.locate)
        return outages

    def _refuse_repeats(self, role: str, repeats: Array) -> None:
        rows = self._rows
        if (row := first_row(repeats)) is None:
            return
        value = rows.values[role][row]
        shown = f"{value:.0f}" if role == "step" else np.datetime64(int(value), "us").item()
        hint = " If several units or agents share the table, pass --column group=COLUMN or agent=COLUMN."
        hint *= rows.values.keys().isdisjoint({"group", "agent"})
        if rows.values["file"][row] != rows.values["file"][row + 1] and self._layout.grouping != "episode":
            hint += " If each file is a run, pass --episode-every file."
        elif role == "time" and self._options.timezone is None and near_a_clock_change(np.array([value]))[0]:
            hint = f" {CLOCK_CHANGE}"
        raise InputError(
            f"In {rows.owner(row)}, {role} {shown} is there twice: at {rows.locate(row)} and {rows.locate(row + 1)}."
            + hint
        )

    def _nobody_fills_in(self) -> Array:
        """An agent may sit steps out. Whether, before its next row, there is a step at which no agent has one."""
        rows = self._rows
        if len(rows.labels.get("agent", ())) < 2:
            return ~self._unset
        keys = [rows.values[name] for name in rows.owners if name != "agent"]
        steps = np.nan_to_num(rows.values["step"]).astype(np.int64)
        taken, place = np.unique(np.column_stack([*keys, steps]), axis=0, return_inverse=True)
        return _changes(np.cumsum(np.diff(taken[:, -1], prepend=0) > 1)[place])

    def _gaps_in_time(self, compared: Array, changes: Array) -> Array:
        rows, max_gap = self._rows, self._options.max_gap
        outages = compared & _changes(rows.values["period"]) if "period" in rows.values else self._unset
        if self._layout.grouping == "time":
            self._refuse_interleaved_files(compared)
        if max_gap is not None:
            gaps = compared & (changes > duration_in_microseconds(max_gap))
            self._notes.add_rows(f"Gaps of over {max_gap}, at which episodes were cut: {{}}.", gaps, rows.locate)
            return outages | gaps
        if "step" not in rows.values and (bridged := compared & ~outages).any():
            warning = f"Gaps of over {_LONG_GAP} times the usual one within an episode: {{}}. --max-gap cuts there."
            self._notes.add_rows(warning, bridged & (changes > _LONG_GAP * np.median(changes[bridged])), rows.locate)
        return outages

    def _refuse_interleaved_files(self, compared: Array) -> None:
        rows = self._rows
        switches = compared & _changes(rows.values["file"])
        if (
            switches.sum() > max(_FEW_SWITCHES, compared.sum() / 3)
            and len(np.unique(rows.values["file"])) < switches.sum() / 4
        ):
            row = int(switches.argmax())
            raise InputError(
                f"Two files cover the same time, so their rows would take turns: {rows.locate(row)} and "
                f"{rows.locate(row + 1)}. If each is a run, pass --episode-every file. If each is a unit, put them in "
                "folders such as unit=north/, and pass --column group=unit."
            )

    def _skipped_steps(self, skips: Array) -> Array:
        rows = self._rows
        if self._options.missing == "error" and (row := first_row(skips)) is not None:
            raise InputError(
                f"In {rows.owner(row)}, step {rows.values['step'][row] + 1:.0f} is missing after {rows.locate(row)}. "
                "Pass --missing cut to end the episode there or, if the column only puts the rows in order, "
                f"--column step= --column time={self._layout.roles['step'][0]}."
            )
        self._notes.add_rows("Missing steps, at which episodes were cut: {}.", skips, rows.locate)
        return skips

    def _settle_missing(self, closing: Array, linked: Array) -> Array:
        """Returns which rows are steps."""
        rows, policy = self._rows, self._options.missing
        needed = [field for field in self._missing if field.role in _NEEDED]
        if policy.startswith("ffill"):
            run_starts = np.maximum.accumulate(np.where(_preceding(linked), 0, np.arange(rows.count)))
            for field in needed:
                self._fill(field, closing, run_starts, int(policy.partition(":")[2]))
        incomplete = self._lacks(*_NEEDED) & ~closing
        if policy == "error" and (row := first_row(incomplete)) is not None:
            field = next(own for own in needed if self._missing[own][row].any())
            problem = "missing, NaN or a placeholder" if field.name in self._layout.placeholders else "missing or NaN"
            raise InputError(
                f"{field.source(int(self._missing[field][row].argmax()))!r} is {problem} at {rows.locate(row)}. "
                "Mend it, or pass --missing ffill:N to repeat the last value, or --missing cut to leave the row out."
            )
        dropped = incomplete | (closing & _preceding(incomplete))
        self._notes.add_rows(
            "Rows with missing values, left out by cutting the episode there: {}.", dropped, rows.locate
        )
        is_step: Array = ~incomplete & ~closing
        return is_step

    def _fill(self, field: Field, closing: Array, run_starts: Array, limit: int) -> None:
        """A value is never carried across the start of an episode or an outage."""
        rows, numbers = self._rows, np.arange(self._rows.count)
        values, missing = rows.values[field.name], self._missing[field]
        for column in np.flatnonzero(missing.any(axis=0)).tolist():
            sources = np.maximum.accumulate(np.where(missing[:, column], -1, numbers))
            filled = missing[:, column] & ~closing & (sources >= run_starts) & (numbers - sources <= limit)
            own = values[:, column] if len(field.columns) > 1 else values
            own[filled] = own[sources[filled]]
            missing[filled, column] = False
            warning = f"Missing values of {field.source(column)!r}, filled with the last one: {{}}."
            self._notes.add_rows(warning, filled, rows.locate)

    def _differing_successors(self, compared: Array) -> Array:
        differs = self._unset.copy()
        for field in self._layout.of("next_obs"):
            stored, following = self._rows.values[field.name], self._rows.values[field.name.removeprefix("next_")]
            differs[:-1] |= (stored[:-1] != following[1:]).any(axis=tuple(range(1, stored.ndim)))
        self._notes.add_rows(DIFFERENT_SUCCESSOR, differs & compared, self._rows.locate)
        return differs & compared
