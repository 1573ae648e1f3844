"""D4RL's datasets by id: where each file is, its reference scores, and its Gymnasium environment."""

import http.client
import os
import shutil
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from offline_rl.errors import InputError, suggestion
from offline_rl.sources.untrusted_hdf5 import open_hdf5
from offline_rl.storage.manifest import EnvironmentSpec, ReferenceScores

_SERVER = "https://rail.eecs.berkeley.edu/datasets/offline_rl"
_TIMEOUT_SECONDS = 60
_ATTEMPTS = 3

# The returns of random play and of an expert, as D4RL publishes them.
_LOCOMOTION = {
    "halfcheetah": ("HalfCheetah", -280.178953, 12135.0),
    "hopper": ("Hopper", -20.272305, 3234.3),
    "walker2d": ("Walker2d", 1.629008, 4592.3),
    "ant": ("Ant", -325.6, 3879.7),
}
_ADROIT = {
    "pen": (96.262799, 3076.8331017826877),
    "hammer": (-274.856578, 12794.134825156867),
    "door": (-56.512833, 2880.5693087298737),
    "relocate": (-6.425911, 4233.877797728884),
}
_MAZES = {
    "umaze": {"sparse": (23.85, 161.86), "dense": (68.537689, 193.66285642381482)},
    "medium": {"sparse": (13.13, 277.39), "dense": (44.264742, 297.4552547777125)},
    "large": {"sparse": (6.7, 273.99), "dense": (30.569041, 303.4857382709002)},
}
_ANT_MAZES = {
    "umaze": ("u", False, False),
    "umaze-diverse": ("u", True, True),
    "medium-play": ("big", True, False),
    "medium-diverse": ("big", True, True),
    "large-play": ("hardest", True, False),
    "large-diverse": ("hardest", True, True),
}
_KITCHENS = {
    "complete": "mini_kitchen_microwave_kettle_light_slider",
    "partial": "kitchen_microwave_kettle_light_slider",
    "mixed": "kitchen_microwave_kettle_bottomburner_light",
}


class Entry(NamedTuple):
    file: str
    scores: ReferenceScores
    environment: EnvironmentSpec | None = None
    """None where Gymnasium's version of the task has other observations."""


def _entries() -> Iterator[tuple[str, Entry]]:
    def between(random: float, expert: float) -> ReferenceScores:
        return ReferenceScores(random=random, expert=expert)

    for task, (name, *scores) in _LOCOMOTION.items():
        # Version 4 has the models and the rewards that D4RL was recorded with; version 5 changed some.
        environment = EnvironmentSpec(id=f"{name}-v4", args={"use_contact_forces": True} if task == "ant" else {})
        for quality in ("random", "medium", "expert", "medium-replay", "medium-expert", "full-replay"):
            stem = f"{task}_{quality.replace('-', '_')}"
            files = {version: f"gym_mujoco_v{version}/{stem}-v{version}" for version in (1, 2)}
            if quality != "full-replay":
                files[0] = (
                    f"gym_mujoco/{stem.replace('medium_replay', 'mixed').replace('walker2d_mixed', 'walker_mixed')}"
                )
            for version, file in files.items():
                yield f"{task}-{quality}-v{version}", Entry(file, between(*scores), environment)
    for task, returns in _ADROIT.items():
        environment = EnvironmentSpec(
            id=f"gymnasium_robotics:AdroitHand{task.title()}-v1",
            args={"max_episode_steps": 100 if task == "pen" else 200},
        )
        for quality, v0_suffix in (
            ("human", "v0_demos_clipped"),
            ("cloned", "demos-v0-bc-combined"),
            ("expert", "v0_expert_clipped"),
        ):
            yield f"{task}-{quality}-v0", Entry(f"hand_dapg/{task}-{v0_suffix}", between(*returns), environment)
            yield f"{task}-{quality}-v1", Entry(f"hand_dapg_v1/{task}-{quality}-v1", between(*returns), environment)
    for size, rewards in _MAZES.items():
        for kind, returns in rewards.items():
            suffix = "-dense" if kind == "dense" else ""
            yield f"maze2d-{size}{suffix}-v1", Entry(f"maze2d/maze2d-{size}-{kind}-v1", between(*returns))
    for task, (maze, multistart, multigoal) in _ANT_MAZES.items():
        stem = f"Ant_maze_{maze}-maze_noisy_multistart_{multistart}_multigoal_{multigoal}_sparse"
        yield f"antmaze-{task}-v0", Entry(f"ant_maze_new/{stem}", between(0, 1))
        yield f"antmaze-{task}-v2", Entry(f"ant_maze_v2/{stem}_fixed", between(0, 1))
    for task, stem in _KITCHENS.items():
        yield f"kitchen-{task}-v0", Entry(f"kitchen/{stem}-v0", between(0, 4))


CATALOGUE = dict(_entries())


def scores_fit_rollouts(random: float, expert: float) -> bool:
    """Whether these reference scores apply to rollouts. Adroit's do not.

    Gymnasium-Robotics' Adroit tasks reward distance that D4RL's penalise, and go on after the pen has dropped.
    """
    return (random, expert) not in _ADROIT.values()


def fetch(dataset_id: str) -> tuple[Path, Entry]:
    """Returns the file in the cache shared with the d4rl package. A download enters it only once it is complete."""
    if (entry := CATALOGUE.get(dataset_id)) is None:
        raise InputError(
            f"D4RL has no dataset {dataset_id!r} that can be imported. {suggestion(dataset_id, CATALOGUE)}"
        )
    server = (os.environ.get("OFFLINE_RL_D4RL_URL") or _SERVER).rstrip("/")
    url = f"{server}/{entry.file}.hdf5"
    path = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / url.rpartition("/")[2]
    if not path.exists():
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _download_from([url, f"{server}/{path.name}"], partial)
            partial.replace(path)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"Could not download {url}: {error}. Try again, or put the file at {path}.") from None
        finally:
            partial.unlink(missing_ok=True)
    return path, entry


def _download_from(urls: list[str], path: Path, attempts: int = _ATTEMPTS) -> None:
    """Tries each URL in turn, with retries. A mirror may keep its files in D4RL's folders, or all in one."""
    try:
        _download(urls[0], path)
    except (OSError, http.client.HTTPException) as error:
        is_absent = isinstance(error, urllib.error.HTTPError) and error.code < http.HTTPStatus.INTERNAL_SERVER_ERROR
        if is_absent:
            urls = urls[1:]
        else:
            attempts -= 1
        if not urls or not attempts:
            raise
        _download_from(urls, path, attempts)


def _download(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
        expected = int(response.headers.get("Content-Length") or file.tell())
        if expected != file.tell():
            raise OSError(f"the transfer was cut off after {file.tell():,} of {expected:,} bytes")
    try:
        with open_hdf5(path):
            pass
    except InputError:
        raise OSError("what arrived is cut off, or is not HDF5") from None
