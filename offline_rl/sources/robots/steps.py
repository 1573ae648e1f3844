"""Finds which of an episode's rows are steps, what they were rewarded with, and how the episode ended."""

from dataclasses import dataclass

import numpy as np

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.block import TERMINATED, TRUNCATED, UNFINISHED
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.sources.robots.episode_reader import EpisodeReader
from offline_rl.sources.robots.key_layout import KeyLayout
from offline_rl.sources.tables.roles import END_ROLES, INVERTED
from offline_rl.storage.warning_counts import WarningCounts

_FINAL_REWARDS = (
    "Rewards beside a final observation, which follow no action and were left out: {}. If each row holds the reward "
    f"of the action before it, pass {cure(reward_delay=1)}."
)


@dataclass(frozen=True)
class Steps:
    count: int
    end: int
    rewards: Array | None
    success: bool | None


def steps_of(episode: EpisodeReader, layout: KeyLayout, warning_counts: WarningCounts) -> Steps | None:
    """Returns None for an episode that is left out."""
    options, rows = layout.options, episode.rows
    if layout.discard_key is not None and episode.flags(layout.discard_key).any():
        warning_counts.add("Episodes that are marked as invalid, which were left out: {}.", 1, episode.place)
        return None
    last_flags = _last_flags(episode, layout, warning_counts) if rows else {}
    closes = layout.flags_mark_observations and any(last_flags.values())
    count = rows - max(closes, options.reward_delay)
    if count < 1:
        warning_counts.add("Episodes without a step, which were left out: {}.", 1, episode.place)
        return None
    success = _success(episode, layout, warning_counts)
    if options.only_successes and not success:
        warning_counts.add("Episodes that are not marked as successes, which were left out: {}.", 1, episode.place)
        return None

    end = _end(last_flags) if options.reward_delay <= 1 else TRUNCATED
    rewards = None
    if name := layout.key_of("reward") or layout.key_of("cost"):
        logged = episode.numbers(name, slice(options.reward_delay, options.reward_delay + count))
        # Adding zero turns -0.0 into 0.0, which the fingerprint would tell apart.
        rewards = logged.ravel().astype(np.float64) * (1 if "reward" in layout.roles else -1) + 0.0
        if closes and not options.reward_delay and np.nan_to_num(episode.array(name)[-1]).any():
            warning_counts.add(_FINAL_REWARDS, 1, episode.place)
    if options.success_reward:
        rewards = np.zeros(count) if rewards is None else rewards
        if success:
            rewards[-1] += options.success_reward
            # Without a final observation, only a terminal step has a target that its reward can enter.
            end = TERMINATED
    return Steps(count, end, rewards, success)


def _success(episode: EpisodeReader, layout: KeyLayout, warning_counts: WarningCounts) -> bool | None:
    if (name := layout.key_of("success")) is None:
        return None
    if not episode.has(name):
        warning_counts.add(f"Episodes without {name!r}, which do not count as successes: {{}}.", 1, episode.place)
        return None
    return bool(episode.flags(name).any())


def _last_flags(episode: EpisodeReader, layout: KeyLayout, warning_counts: WarningCounts) -> dict[str, bool]:
    """The format says where an episode ends, so flags only say how. robomimic sets them at every step of success."""
    last_flags = {}
    for role in END_ROLES:
        if (name := layout.key_of(role)) is None:
            continue
        flags = episode.flags(name) != layout.roles[role][0].startswith(INVERTED)
        last_flags[role] = bool(flags[episode.rows - 1])
        early = np.flatnonzero(flags[: episode.rows - 1])
        if len(early) and layout.flags_mark_observations and role == "done":
            raise InputError(
                f"In {episode.place} of {episode.entry.file}, {name!r} is set at step {early[0]} of {episode.rows}, "
                f"but only a last row may have it. If it means nothing here, pass {column_cure(done=[])}."
            )
        if len(early) and not layout.keys[name].per_episode:
            warning = f"Episodes in which {name!r} is set before the last row, and which were kept whole: {{}}."
            warning_counts.add(warning, 1, episode.place)
    return last_flags


def _end(flags: dict[str, bool]) -> int:
    if flags.get("terminated", flags.get("done") and not flags.get("truncated")):
        return TERMINATED
    could_mark_truncation = "truncated" in flags or {"terminated", "done"} <= flags.keys()
    return UNFINISHED if could_mark_truncation and not any(flags.values()) else TRUNCATED
