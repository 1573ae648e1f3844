import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Discrete, Text

import offline_rl as orl
from offline_rl.fs.atomic import staged_folder
from support.data import NUMBER, dataset_of, episode, warned


@pytest.fixture
def dataset():
    return dataset_of(episode(range(50)))


def data_file(dataset):
    return dataset.path / dataset.manifest.files[0].path


def edit_manifest(dataset, change):
    path = dataset.path / "manifest.json"
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_a_truncated_file_is_named_in_the_error(dataset):
    data_file(dataset).write_bytes(data_file(dataset).read_bytes()[:-8])
    with pytest.raises(orl.InputError, match=r"part-00000\.parquet is cut off"):
        list(dataset.episodes())


def test_a_flipped_byte_is_noticed(dataset):
    chunk = pq.read_metadata(data_file(dataset)).row_group(0).column(3)
    content = bytearray(data_file(dataset).read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size - 5] ^= 1
    data_file(dataset).write_bytes(content)
    with pytest.raises(orl.InputError, match=r"part-00000\.parquet is missing or damaged"):
        list(dataset.episodes())


def test_an_extension_type_is_refused_before_its_code_runs(dataset, watched):
    pq.write_table(pa.table({"obs": watched.column}), data_file(dataset))
    watched.ran.clear()
    with pytest.raises(orl.InputError, match="could name code"):
        list(dataset.episodes())
    assert not watched.ran
    pq.read_table(data_file(dataset))
    assert watched.ran


def test_a_newer_format_is_refused(dataset):
    edit_manifest(dataset, lambda document: document.update(format_version=3))
    with pytest.raises(orl.InputError, match=r"format version 3.*Upgrade"):
        orl.Dataset(dataset.path)


def test_a_manifest_cannot_point_outside_the_dataset(dataset):
    edit_manifest(dataset, lambda document: document["files"][0].update(path="../../../other.parquet"))
    with pytest.raises(orl.InputError, match=r"manifest\.json is damaged: files\.0\.path"):
        orl.Dataset(dataset.path)


@pytest.mark.parametrize(
    ("bad_episode", "message"),
    [
        (episode([0, 1, 2], rewards=[1, np.nan]), "reward is NaN at step 1 of episode 1"),
        (episode([0, np.inf, 2]), "obs is infinite at step 1 of episode 1"),
        (episode([0, 1, 2], [0, 2]), r"action is 2 at step 1 of episode 1, which is outside Discrete\(2\)"),
        (episode([0, 1, 2], [0, 0.5]), "action is 0.5 at row 1"),
        (episode([0, 1, 2, 3], [0]), "obs has 4 rows; 1 actions need 2 or 1"),
        (episode([0]), "it has no steps"),
        (episode([0, 1], end="done"), "its end is 'done'"),
        (episode([0, 1], id="0"), "Two episodes have the id '0'"),
        (episode([0, 1], action_masks=np.array([[0, 1], [1, 1]])), "step 0 of episode 1 is one that its action mask"),
        (episode([0, 1], infos=[{}, {"socket": object()}]), "info.socket holds a object"),
    ],
)
def test_a_bad_episode_is_refused_and_nothing_is_left(bad_episode, message, home):
    with pytest.raises(orl.InputError, match=message):
        dataset_of(episode([0, 1]), bad_episode)
    assert orl.list_datasets() == []
    assert not list(home.rglob("*.parquet"))


def test_an_unsupported_space_is_refused():
    with pytest.raises(orl.InputError, match="Text spaces are not supported"):
        dataset_of(episode([0, 1]), spaces=orl.AgentSpaces(Text(5), Discrete(2)))


def test_an_action_out_of_bounds_is_reported_with_its_step():
    spaces = orl.AgentSpaces(NUMBER, Box(300, 500, (1,)))
    dataset = dataset_of(episode([0, 1, 2], [[400.0], [600.0]]), spaces=spaces)
    assert warned(dataset, "action is [600.0] at step 1 of episode 0")


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    with staged_folder(tmp_path / "policy") as staging:
        (staging / "old").touch()
    with pytest.raises(ZeroDivisionError), staged_folder(tmp_path / "policy") as staging:
        (staging / "new").write_text(str(1 / 0))
    assert [path.name for path in tmp_path.rglob("*")] == ["policy", "old"]
