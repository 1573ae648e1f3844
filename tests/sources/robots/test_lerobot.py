import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl as orl
from support.data import assert_same, random_dataset, warned

av = pytest.importorskip("av")

ROOT = Path(__file__).parents[3]
VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])
TOP = "observation.images.top"
V3_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
V3_DATA = "data/chunk-000/file-000.parquet"
V3_EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def imported(source, name="arm", **options):
    return orl.import_dataset(source, name=name, **options)


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_video(path, levels, numbers=None, **options):
    """Grey frames at 30 a second, in H.264. `numbers` are their positions in time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=48, options={"crf": "10"} | options)
        for number, level in zip(numbers or range(len(levels)), levels, strict=True):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8), format="rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_long_recording(folder, episodes, length=13):
    """One video with reordered frames, whose key frames are not at the episodes' starts. The state is its grey."""
    index = np.arange(episodes * length)
    levels = 20 + index * 37 % 200
    write_video(folder / V3_VIDEO, levels, g="20", bf="3", **{"x264-params": "open-gop=1:scenecut=0:b-adapt=0"})
    rows = {"episode_index": index // length, "frame_index": index % length, "timestamp": index % length / 30}
    starts = np.arange(episodes) * length / 30
    segments = {"chunk_index": 0, "file_index": 0, "from_timestamp": starts}
    listed = {"episode_index": range(episodes), "length": length}
    for file, columns in (
        (V3_DATA, rows | {"observation.state": levels, "action": index / 7}),
        (V3_EPISODES, listed | {f"videos/{TOP}/{name}": values for name, values in segments.items()}),
    ):
        (folder / file).parent.mkdir(parents=True)
        pd.DataFrame(columns).to_parquet(folder / file, row_group_size=50)
    info = {
        "codebase_version": "v3.0",
        "fps": 30,
        "features": {TOP: {"dtype": "video"}},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


@VERSIONS
def test_reads_what_lerobot_recorded(lerobot, version):
    dataset = imported(lerobot / version)
    tasks = dataset.spaces["agent"].naming.vocabularies["obs.task"]
    episodes = list(dataset.episodes())
    assert [(episode.id, len(episode), episode.end, episode.tags) for episode in episodes] == [
        ("0", 5, "terminated", {"success": True}),
        ("1", 7, "truncated", {"success": False}),
        ("2", 4, "terminated", {"success": True}),
    ]
    for number, episode in enumerate(episodes):
        steps, observations = np.arange(len(episode)), episode.observations
        colours = np.array([[40 + 80 * number, 20 + 30 * step, 200] for step in steps])[:, None, None]
        assert observations["state"].tolist() == [[number, step] for step in steps]
        assert (observations["touch"] == np.arange(6).reshape(2, 3) + steps[:, None, None]).all()
        assert (observations["images"]["wrist"] == colours).all()
        assert np.abs(observations["images"]["top"] - colours).max() < 8
        assert {tasks[code] for code in observations["task"]} == {
            "open the drawer" if number == 1 else "pick up the cube"
        }
        assert episode.rewards.tolist() == steps.tolist()
        np.testing.assert_allclose(episode.actions, [[step / 10, -number] for step in steps], rtol=1e-6)


def test_a_long_video_is_decoded_by_time_in_small_parts_and_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("offline_rl.sources.robots.reader._IMAGE_PART_BYTES", 2**18)
    monkeypatch.setattr("offline_rl.distributed.engine.LOCAL_LIMIT_BYTES", 2**18)
    monkeypatch.setattr("offline_rl.distributed.engine.ray_session", lambda: pytest.fail("Ray was asked for"))
    dataset = imported(write_long_recording(tmp_path / "long", 20))
    assert max(file.decoded_bytes for file in dataset.manifest.files) < 2**19 < dataset.decoded_bytes / 4
    for episode in dataset.episodes():
        greys = episode.observations["images"]["top"][:, 0, 0, :1]
        assert np.abs(greys - episode.observations["state"]).max() < 6


def test_images_can_be_shrunk_or_left_out(lerobot, cli):
    command = ["datasets", "import", lerobot / "v3.0", "--name=arm", "--json"]
    preview = cli(*command, "--image-size=8,12", "--dry-run").json
    assert preview["agents"]["agent"]["observation_space"].count("(8, 12, 3), uint8") == 2
    assert preview["rows"][0]["obs.images.top"] == "288 bytes"
    shutil.rmtree(lerobot / "v3.0/videos")
    refusal = cli(*command).err
    assert f"{V3_VIDEO} is missing" in refusal
    assert "--no-video" in refusal
    assert cli(*command, "--no-video").json["origin"]["roles"]["obs"] == [
        "observation.state",
        "observation.touch",
        "task",
    ]


def test_keys_are_chosen_by_name_group_or_glob(lerobot):
    def space(obs):
        return imported(lerobot / "v3.0", columns={"obs": obs}).spaces["agent"].observation

    assert space("state") == space("observation.state") == Box(-np.inf, np.inf, (2,))
    assert list(space("observation.images")["images"]) == ["top", "wrist"]
    assert list(space("*.wrist,task")) == ["images", "task"]
    with pytest.raises(orl.InputError, match=r"Did you mean 'observation\.state'"):
        space("observation.stat")


def test_inspecting_shows_keys_and_roles_that_can_be_passed_back(lerobot):
    found = orl.inspect_source(lerobot / "v2.1")
    assert found["columns"]["task"][0] == "pick up the cube"
    assert imported(lerobot / "v2.1", columns=found["roles"]).fingerprint == found["preview"]["fingerprint"]
    shutil.rmtree(lerobot / "v2.1/videos")
    refused = orl.inspect_source(lerobot / "v2.1")
    assert refused["error"]
    assert (refused["columns"], refused["roles"]) == (found["columns"], found["roles"])


def test_a_zip_is_read_as_its_folder_is(lerobot):
    archive = shutil.make_archive("arm", "zip", lerobot, "v3.0")
    assert imported(archive).fingerprint == imported(lerobot / "v3.0").fingerprint
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("v3.0/../../escaped", "x")
    with pytest.raises(orl.InputError, match="leads outside"):
        imported(archive)
    with pytest.raises(orl.InputError, match="holds several datasets"):
        imported(lerobot)


def test_an_append_takes_only_the_episodes_that_were_recorded_since(lerobot):
    folder = lerobot / "v2.1"
    whole = imported(folder, name="whole")
    imported(folder, split="[:2]")
    assert imported(folder, append=True).returns().tolist() == whole.returns().tolist()
    with pytest.warns(orl.OfflineRLWarning, match="already holds"):
        assert imported(shutil.copytree(folder, "copy"), append=True).version == 2
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    features["action"]["names"].reverse()
    edit_info(folder, features=features)
    with pytest.raises(orl.InputError, match=r"names of action .* is \['elbow', 'shoulder'\]"):
        imported(folder, append=True)


def test_a_merge_refuses_other_motor_names_and_keeps_its_own(lerobot):
    folder = lerobot / "v2.1"
    dataset = imported(folder, video=False)
    merged = orl.merge_datasets(dataset, dataset, name="twice")
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    features["action"]["names"].reverse()
    edit_info(folder, features=features)
    with pytest.raises(orl.InputError, match=r"names of action of other@1 is \['elbow', 'shoulder'\]"):
        orl.merge_datasets(merged, imported(folder, name="other", video=False), name="both")


def test_the_data_wins_over_stale_metadata(lerobot):
    folder = lerobot / "v2.1"
    edit_info(folder, total_episodes=2, splits={"train": "0:2", "test": "2:3"})
    listed = folder / "meta/episodes.jsonl"
    listed.write_text(listed.read_text().replace('"length": 7', '"length": 6'))
    dataset = imported(folder)
    assert dataset.summary()["steps"] == 16
    assert warned(dataset, "another length", "episode 1")
    assert [episode.id for episode in imported(folder, split="test").episodes()] == ["2"]


def test_a_video_of_depths_is_not_read_as_colours(lerobot):
    path = lerobot / "v3.0/meta/info.json"
    path.write_text(path.read_text().replace("yuv420p", "gray12le"))
    dataset = imported(lerobot / "v3.0")
    assert list(dataset.spaces["agent"].observation["images"]) == ["wrist"]
    assert warned(dataset, TOP, "more than 8 bits")


def test_an_incomplete_download_offers_its_first_episodes(lerobot):
    (lerobot / "v2.1/data/chunk-000/episode_000002.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(orl.InputError, match=r"lists episode 2, but .* is only a Git LFS pointer") as refusal:
        imported(lerobot / "v2.1")
    assert imported(lerobot / "v2.1", **refusal.value.cures[0].options).summary()["episodes"] == 2


def drop_a_row(folder):
    table = pq.read_table(folder / V3_DATA)
    pq.write_table(table.take([0, 1, *range(3, len(table))]), folder / V3_DATA)


def shorten_a_segment(folder):
    listed = pd.read_parquet(folder / V3_EPISODES)
    listed.loc[1, f"videos/{TOP}/from_timestamp"] -= 1 / 30
    listed.to_parquet(folder / V3_EPISODES)


def write_playlist(folder):
    shutil.move(folder / V3_VIDEO, (folder / V3_VIDEO).with_name("other.mp4"))
    (folder / V3_VIDEO).write_text("ffconcat version 1.0\nfile other.mp4\n")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: write_video(folder / V3_VIDEO, range(14)), "episode 2 .* no frame at 0.467 s"),
        (lambda folder: write_video(folder / V3_VIDEO, range(15), [0, *range(2, 16)]), "no frame at 0.033 s"),
        (lambda folder: os.truncate(folder / V3_VIDEO, 300), "cut off or damaged|no pictures"),
        (write_playlist, "cannot be decoded"),
        (shorten_a_segment, "the episode's frames lie between 0.000 and 0.133 s"),
        (drop_a_row, "frame_index goes from 1 to 3"),
        (lambda folder: os.truncate(folder / V3_DATA, 300), "file-000.parquet is cut off"),
        (lambda folder: shutil.copy(folder / V3_DATA, folder / V3_DATA.replace("e-000", "e-001")), "and again"),
        (lambda folder: edit_info(folder, video_path=f"../v3.0/{V3_VIDEO}"), "outside its folder"),
        (lambda folder: edit_info(folder, data_path=str(folder / V3_DATA)), "outside its folder"),
        (lambda folder: edit_info(folder, codebase_version="v4.0"), "Convert it"),
        (lambda folder: edit_info(folder, fps=0), "fps"),
    ],
)
def test_damage_is_refused(lerobot, damage, message):
    damage(lerobot / "v3.0")
    with pytest.raises(orl.InputError, match=message):
        imported(lerobot / "v3.0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episode_length": 3}, "does not apply to LeRobot datasets"),
        ({"columns": {"episode": "episode_index"}}, "role episode does not apply"),
        ({"video": False, "image_size": "8,8"}, "none is read"),
        ({"image_size": "8"}, "a height and a width"),
        ({"image_size": "9000,9000"}, "larger than the limit"),
        ({"image_size": "2000,2000", "max_expansion": 1}, "expands from"),
        ({"format": "zarr"}, "has no meta/episode_ends"),
        ({"split": "trian"}, "Did you mean 'train'"),
    ],
)
def test_options_that_cannot_apply_are_refused(lerobot, options, message):
    with pytest.raises(orl.InputError, match=message):
        imported(lerobot / "v3.0", **options)


def test_without_pyav_the_message_names_the_extra(lerobot, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(orl.InputError, match=r"pip install 'offline-rl\[video\]'"):
        imported(lerobot / "v3.0")
    assert imported(lerobot / "v3.0", video=False).summary()["steps"] == 16


def test_a_server_follows_no_link_out_of_its_roots(lerobot, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLINE_RL_RESTRICTIONS", json.dumps({"roots": [str(lerobot)], "modules": []}))
    videos = lerobot / "v3.0/videos"
    videos.symlink_to(shutil.move(videos, lerobot / "videos"))
    assert imported(lerobot / "v3.0").summary()["steps"] == 16
    (lerobot / V3_VIDEO).symlink_to(shutil.move(lerobot / V3_VIDEO, tmp_path / "secret.mp4"))
    with pytest.raises(orl.NotAllowed, match="holds a link"):
        imported(lerobot / "v3.0")


@pytest.mark.slow
def test_both_engines_store_the_same_from_object_storage(lerobot, s3):
    for path in (lerobot / "v3.0").rglob("*.*"):
        if path.is_file():
            (s3 / path.relative_to(lerobot).as_posix()).write_bytes(path.read_bytes())
    assert imported(str(s3), engine="ray").fingerprint == imported(lerobot / "v3.0", engine="local").fingerprint


def test_a_policy_trains_on_the_cameras_and_is_told_its_task_in_words(lerobot):
    dataset = imported(lerobot / "v3.0", image_size=(16, 16))
    job = orl.Job(dataset=dataset, algorithm="bc", model={"hidden": [8]}, training={"updates": 2, "batch_size": 4})
    picture = np.zeros((16, 16, 3), np.uint8)
    observation = {"images": {"top": picture, "wrist": picture}, "state": [0, 0], "touch": np.zeros((2, 3))}
    orl.train(job, out="run", progress=False)
    action, _ = orl.load_policy("run").act(observation | {"task": "open the drawer"})
    assert action.shape == (2,)


class TestExport:
    def test_comes_back_as_it_was(self, lerobot, cli, monkeypatch):
        monkeypatch.setattr("offline_rl.sources.lerobot.writer._DATA_FILE_MB", 0)
        dataset = imported(lerobot / "v2.1")
        assert cli("datasets", "export", "arm", "--out=out", "--format=lerobot").status == 0
        again = imported("out", name="again")
        assert again.fingerprint == dataset.fingerprint
        assert again.index["tags"] == dataset.index["tags"]
        info = json.loads(Path("out/meta/info.json").read_text())
        assert (info["fps"], info["features"]["action"]["names"]) == (30, ["shoulder", "elbow"])

    def test_statistics_are_those_that_lerobot_computed(self, lerobot):
        orl.export_dataset(imported(lerobot / "v3.0"), "out", format="lerobot")
        ours, theirs = (json.loads(Path(root, "meta/stats.json").read_text()) for root in ("out", lerobot / "v3.0"))
        # LeRobot squares pixels as bytes, so its own deviations of images overflow.
        greens = [(20 + 30 * step) / 255 for length in (5, 7, 4) for step in range(length)]
        theirs["observation.images.wrist"]["std"][1:] = [[[np.std(greens)]], [[0.0]]]
        for feature in ("action", "observation.state", "observation.images.wrist", "next.reward"):
            for measure in ("min", "max", "mean", "std"):
                np.testing.assert_allclose(ours[feature][measure], theirs[feature][measure], atol=2e-3, strict=True)

    def test_any_dataset_keeps_its_steps_and_ends(self):
        spaces = orl.AgentSpaces(Dict({"camera": Box(0, 255, (3, 8, 10), np.uint8), "x": Box(0, 1, (1,))}), Discrete(3))
        dataset = random_dataset(spaces)
        with pytest.warns(orl.OfflineRLWarning, match="no place for final observations"):
            orl.export_dataset(dataset, "out", format="lerobot", fps=5)
        for before, after in zip(dataset.episodes(), imported("out").episodes(), strict=True):
            assert after.end == before.end
            assert_same((after.actions, after.rewards), (before.actions, before.rewards))
            assert_same(
                after.observations["images"]["camera"], before.observations["camera"][:-1].transpose(0, 2, 3, 1)
            )

    @pytest.mark.slow
    def test_the_real_lerobot_loads_it(self, lerobot, tmp_path):
        python = ROOT / ".venv-lerobot/bin/python"
        if not python.exists():
            pytest.skip("lerobot is not installed: make .venv-lerobot")
        orl.export_dataset(imported(lerobot / "v3.0"), "out", format="lerobot")
        script = """if True:
            import json
            from real_lerobot import LeRobotDataset
            from lerobot.datasets.utils import dataset_to_policy_features
            dataset = LeRobotDataset("tests/out", root="out", delta_timestamps={"action": [0, 1 / 30]})
            item = {key: value if isinstance(value, str) else value.tolist() for key, value in dataset[11].items()}
            inputs = {key: feature.shape for key, feature in dataset_to_policy_features(dataset.features).items()}
            print(json.dumps([len(dataset), dataset.num_episodes, item, inputs, sorted(dataset.meta.stats)]))
        """
        variables = {"PYTHONPATH": str(ROOT / "tests/fixtures"), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
        process = subprocess.run([python, "-c", script], env=os.environ | variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        frames, episodes, item, inputs, statistics = json.loads(process.stdout.splitlines()[-1])
        assert (frames, episodes, item["task"], item["observation.state"]) == (16, 3, "open the drawer", [1, 6])
        assert (item["action_is_pad"], item["next.reward"], item["observation.touch"][1]) == (
            [False, True],
            6,
            [9, 10, 11],
        )
        np.testing.assert_allclose(
            np.array(item["observation.images.wrist"])[:, 0, 0] * 255, [120, 200, 200], atol=1e-3
        )
        assert inputs[TOP] == [3, 64, 96]
        assert set(inputs) <= set(statistics)
