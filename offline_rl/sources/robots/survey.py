"""The first pass over a recording, without its images: the episodes' lengths, the actions' bounds and the words."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from offline_rl.distributed.engine import TaskRunner
from offline_rl.sources.robots.episode_reader import Read, read_episodes
from offline_rl.sources.robots.key_layout import KeyLayout
from offline_rl.sources.robots.recording import Entry, Recording
from offline_rl.sources.robots.steps import steps_of
from offline_rl.storage.warning_counts import WarningCounts

_EPISODES_PER_TASK = 500


class Survey(BaseModel):
    lengths: list[int] = []
    """Each episode's number of steps, or 0 if it is left out."""
    digests: list[str] = []
    """A hash of each episode's actions and numeric observations."""
    extremes: dict[str, list[list[float]]] = {}
    """For each of the action's keys, rows that include its lowest and highest values."""
    words: dict[str, Counter[str]] = {}
    warning_counts: WarningCounts = WarningCounts()

    def extend(self, other: "Survey") -> None:
        self.lengths += other.lengths
        self.digests += other.digests
        for name, rows in other.extremes.items():
            self.extremes.setdefault(name, []).extend(rows)
        for name, counts in other.words.items():
            self.words.setdefault(name, Counter()).update(counts)
        self.warning_counts = WarningCounts.combine([self.warning_counts, other.warning_counts])


def survey_recording(recording: Recording, layout: KeyLayout, runner: TaskRunner, decoded_bytes: int) -> Survey:
    entries = recording.entries
    tasks = [
        partial(_survey, recording.read, entries[start : start + _EPISODES_PER_TASK], layout)
        for start in range(0, len(entries), _EPISODES_PER_TASK)
    ]
    total = Survey()
    for table in runner.run(tasks, decoded_bytes):
        for text in table["survey"].to_pylist():
            total.extend(Survey.model_validate_json(text))
    return total


def _survey(read: Read, entries: Sequence[Entry], layout: KeyLayout) -> pa.Table:
    survey = Survey()
    names = {name for name in layout.used_keys() if not layout.keys[name].is_image}
    hashed = sorted(names.intersection(layout.leaves("obs", "action").values()) - layout.categorical)
    for episode in read_episodes(read, entries, names, layout):
        steps = steps_of(episode, layout, survey.warning_counts)
        digest = hashlib.sha256()
        survey.lengths.append(0 if steps is None else steps.count)
        if steps is not None:
            for name in hashed:
                digest.update(episode.array(name).tobytes())
            for name in sorted(layout.categorical):
                words = episode.words(name)[: steps.count + (name in layout.roles["obs"])]
                if name in layout.successors:
                    words.append(episode.words(layout.successors[name])[steps.count - 1])
                survey.words.setdefault(name, Counter()).update(words)
                digest.update("\0".join(words).encode())
            for name in set(layout.roles["action"]) - layout.categorical:
                actions = episode.numbers(name, slice(steps.count)).reshape(steps.count, -1)
                rows = np.vstack([actions, *survey.extremes.get(name, [])]).astype(float)
                survey.extremes[name] = [rows.min(axis=0).tolist(), rows.max(axis=0).tolist()]
        survey.digests.append(digest.hexdigest())
    return pa.table({"survey": [survey.model_dump_json()]})
