import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import offline_rl as orl
from offline_rl.training.auto.plan import make_plan
from support.data import warned

zarr = pytest.importorskip("zarr")

ENDS = [3, 8, 12]
STATE = np.arange(1, 25, dtype=np.float32).reshape(12, 2)


def imported(source, name="push", **options):
    return orl.import_dataset(source, name=name, **options)


def write_buffer(path="push.zarr", version=2, ends=ENDS, settings=None, **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in ({"state": STATE, "action": -STATE} | arrays).items():
        if values is not None:
            root.create_array(f"data/{name}", data=values, **settings or {"chunks": (4, *values.shape[1:])})
    return Path(path)


def edit_metadata(array, **changes):
    path = array / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_both_versions_are_read_from_folders_and_zips():
    dataset = imported(write_buffer())
    episodes = list(dataset.episodes())
    assert [(len(episode), episode.end) for episode in episodes] == [
        (3, "truncated"),
        (5, "truncated"),
        (4, "truncated"),
    ]
    assert (episodes[1].observations == STATE[3:8]).all()
    assert (episodes[1].actions == -STATE[3:8]).all()
    sharded = write_buffer("sharded", 3, settings={"chunks": (2, 2), "shards": (6, 2)})
    sources = [
        sharded,
        shutil.make_archive("inside", "zip", ".", "push.zarr"),
        shutil.make_archive("top", "zip", sharded),
    ]
    assert [imported(source).fingerprint for source in sources] == [dataset.fingerprint] * 3


def test_float_colours_become_bytes_and_images_keep_their_layout_when_shrunk():
    colours = np.zeros((12, 16, 32, 3), np.float32)
    colours[:, :, 16:] = [255, 128, 0]
    depth = np.where(np.arange(32) < 15, 0.5, 2.5).astype(np.float32) * np.ones((12, 32, 32), np.float32)
    folder = write_buffer(img=colours, head=colours.astype(np.uint8).transpose(0, 3, 1, 2), depth=depth)
    observations = next(imported(folder, image_size=(8, 10)).episodes()).observations
    assert (observations["img"].dtype, observations["img"].shape) == (np.uint8, (3, 8, 10, 3))
    assert observations["img"][0, 0, [0, -1]].tolist() == [[0, 0, 0], [255, 128, 0]]
    assert (observations["head"] == observations["img"].transpose(0, 3, 1, 2)).all()
    assert np.unique(observations["depth"]).tolist() == [0.5, 2.5]
    assert imported(folder, video=False).spaces["agent"].observation.shape == (2,)


def test_a_later_frame_that_bytes_cannot_hold_is_refused():
    colours = np.full((12, 8, 8, 3), 200, np.float32)
    colours[4] = 0.5
    with pytest.raises(orl.InputError, match=r"episode 1 .* 'img' has values other than whole numbers"):
        imported(write_buffer(img=colours))


def test_an_episode_that_memory_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr("offline_rl.sources.robots.reader._MAX_MEMORY_SHARE", 0)
    with pytest.raises(orl.InputError, match=r"Episode 1 of .* when decoded.*image_size"):
        imported(write_buffer(img=np.ones((12, 8, 8, 3), np.uint8)))


def test_images_in_umis_codec_are_decoded():
    imagecodecs = pytest.importorskip("imagecodecs")
    frames = np.random.default_rng(0).integers(0, 255, (12, 8, 8, 3), np.uint8)
    camera = write_buffer(camera0_rgb=frames) / "data/camera0_rgb"
    edit_metadata(camera, chunks=[1, 8, 8, 3], compressor={"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1})
    for row, frame in enumerate(frames):
        (camera / f"{row}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, lossless=True, effort=1))
    assert (next(imported("push.zarr").episodes()).observations["camera0_rgb"] == frames[:3]).all()


def test_unconventional_keys_must_be_named():
    folder = write_buffer(state=None, eef_pos=STATE, stage=np.arange(12), rgb=np.ones((12, 8, 8, 3), np.uint8))
    with pytest.raises(orl.InputError, match=r"hold the obs. The keys are: action, eef_pos, rgb, stage"):
        imported(folder)
    dataset = imported(folder, columns={"obs": "data/eef_pos", "cost": "stage"}, split="[1:]")
    assert dataset.returns().tolist() == [-25, -38]
    assert warned(dataset, "no role, and were left out: rgb")


def test_what_lies_beside_the_buffer_is_named():
    write_buffer("recording/replay_buffer.zarr")
    Path("recording/videos").mkdir()
    assert warned(imported("recording"), "replay_buffer.zarr was read", "videos")


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize("field", ["compressor", "filters"])
def test_no_codec_unpickles(field):
    notes = write_buffer(notes=STATE) / "data/notes"
    codec = {"id": "pickle"}
    edit_metadata(notes, **{"compressor": None} | {field: [codec] if field == "filters" else codec})
    (notes / "0.0").write_bytes(pickle.dumps(Touch()))
    assert warned(imported("push.zarr"), "notes (has the codec 'pickle'")
    with pytest.raises(orl.InputError, match="could run code"):
        imported("push.zarr", columns={"obs": "notes"})
    assert not Path("ran").exists()


def test_a_codec_inside_a_shard_is_checked_too():
    path = write_buffer(version=3, settings={"chunks": (2, 2), "shards": (6, 2)}) / "data/state/zarr.json"
    path.write_text(path.read_text().replace('"zstd"', '"numcodecs.pickle"'))
    with pytest.raises(orl.InputError, match="has the codec 'pickle'"):
        imported("push.zarr", columns={"obs": "state"})


def test_a_lost_chunk_is_refused_but_sparse_rewards_are_not():
    folder = write_buffer(version=3, reward=(np.arange(12) == 11) * 1.0)
    assert not (folder / "data/reward/c/0").exists()
    assert imported(folder).returns().tolist() == [0, 0, 1]
    (folder / "data/state/c/1/0").unlink()
    with pytest.raises(orl.InputError, match=r"'state' .* lacks chunks \(first: c/1/0\)") as refusal:
        imported(folder)
    assert not list(imported(folder, **refusal.value.cures[0].options).episodes())[1].observations[1:].any()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: write_buffer(ends=[2, 7, 11]), "has 12 rows, but meta/episode_ends needs 11"),
        (lambda folder: write_buffer(ends=[8, 3, 12]), "does not rise"),
        (lambda folder: (folder / "data/state/1.0").write_bytes(b"junk" * 9), "'state' has a chunk that is cut off"),
        (lambda folder: (folder / "data/state/.zarray").unlink(), "with its hidden files"),
        (lambda folder: edit_metadata(folder / "data/state", shape=[10**9, 2]), "expands from"),
    ],
)
def test_damage_is_refused(damage, message):
    damage(write_buffer())
    with pytest.raises(orl.InputError, match=message):
        imported("push.zarr")


@pytest.mark.parametrize(
    ("name", "shape", "chunk_rows", "lost"),
    [("action", (1,), 4, [1]), ("state", (2,), 12, [0]), ("state", (2,), 1, [5]), ("img", (8, 8, 3), 1, [5, 6])],
)
def test_lost_observations_and_actions_never_become_zeros(name, shape, chunk_rows, lost):
    folder = write_buffer(**{name: None})
    zarr.open_group(folder).create_array(f"data/{name}", data=np.ones((12, *shape)), chunks=(chunk_rows, *shape))
    for chunk in lost:
        (folder / "data" / name / f"{chunk}{'.0' * len(shape)}").unlink()
    with pytest.raises(orl.InputError, match=f"'{name}' .* lacks chunks"):
        imported(folder)


def test_single_black_frames_are_read_but_lost_episode_ends_are_refused():
    frames = np.ones((12, 8, 8, 3), np.uint8)
    frames[[2, 7]] = 0
    root = zarr.open_group(write_buffer())
    root.create_array("data/img", data=frames, chunks=(1, 8, 8, 3))
    assert warned(imported("push.zarr"), "'img' lacks chunks (first: 2.0.0.0)")
    root.create_array("meta/episode_ends", data=np.array(ENDS), chunks=(1,), overwrite=True)
    Path("push.zarr/meta/episode_ends/0").unlink()
    with pytest.raises(orl.InputError, match="episode_ends lacks chunks"):
        imported("push.zarr")


def test_auto_tries_a_flow_on_demonstrations_that_have_rewards_too():
    dataset = imported(write_buffer(reward=np.arange(12.0)))
    assert dataset.index["return"].to_pylist() == [3, 25, 38]
    assert make_plan(orl.Job(dataset=dataset), dataset, has_rollouts=False).tries_flow
