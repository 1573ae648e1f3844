import json
import os
import shutil

import numpy as np
import pytest

import offline_rl as orl
from offline_rl.sources.rlds.tfrecord import record_offsets
from support.data import warned

TRAIN = "arm-train.tfrecord-00000-of-00001"


def imported(source, name="arm", **options):
    return orl.import_dataset(source, name=name, **options)


def outline(dataset):
    return [
        (episode.rewards.tolist(), len(episode.observations["state"]), episode.end) for episode in dataset.episodes()
    ]


def test_a_last_step_is_only_a_final_observation(rlds):
    dataset = imported(rlds)
    assert outline(dataset) == [
        ([1, 2, 3], 4, "terminated"),
        ([1, 2, 3], 4, "truncated"),
        ([1, 2, 3, 4], 4, "unfinished"),
        ([1, 2, 3], 4, "terminated"),
    ]
    assert warned(dataset, "Rewards beside a final observation", ": 3 (first: episode train/0)", "reward_delay=1")
    assert outline(imported(rlds, reward_delay=1))[0] == ([2, 3, 4], 4, "terminated")


def test_every_encoding_of_tfds_is_decoded(rlds):
    dataset = imported(rlds)
    episode = list(dataset.episodes())[1]
    observations, rows = episode.observations, np.arange(4)
    colours = np.array([[80, 20 + 30 * row, 200] for row in rows])[:, None, None]
    assert observations["state"].tolist() == [[1, row] for row in rows]
    assert (observations["joints"] == np.arange(6).reshape(2, 3) / 3 + rows[:, None, None]).all()
    assert observations["ticks"].tolist() == [[-row, 70_000] for row in rows]
    assert np.abs(observations["image"] - colours).max() < 4
    assert observations["wrist"].shape == (4, 8, 12, 3)
    assert (observations["wrist"] == colours).all()
    assert observations["depth"][:, 5, 5, 0].tolist() == [0.25, 1.25, 2.25, 3.25]
    assert observations["range"][:, 5, 5, 0].tolist() == [0, 1000, 2000, 3000]
    assert episode.actions["grip"].tolist() == [0, 1, 0]
    assert episode.tags == {"robot": "toy", "success": False}
    assert dataset.rows(1)[0]["obs.language_instruction"] == "öffne die Tür"
    assert warned(dataset, "cannot be read", "observation/contacts")


def test_the_training_split_is_the_default(rlds):
    assert warned(imported(rlds.parents[1]), "Only the split 'train'", "val")
    assert imported(rlds, split="val").index["episode_id"].to_pylist() == ["val/0"]
    assert imported(rlds / "features.json", split="train[1:3]").index["episode_id"].to_pylist() == [
        "train/1",
        "train/2",
    ]
    with pytest.raises(orl.InputError, match="no split 'test'"):
        imported(rlds, split="test")


def test_shards_are_joined_and_a_missing_one_is_named(rlds):
    whole = imported(rlds).fingerprint
    content, cut = (rlds / TRAIN).read_bytes(), list(record_offsets(rlds / TRAIN, TRAIN))[3]
    (rlds / TRAIN).unlink()
    (rlds / "arm-train.tfrecord-00000-of-00002").write_bytes(content[:cut])
    with pytest.raises(orl.InputError, match="Shard 1 of the 2 of 'train' is missing") as refusal:
        imported(rlds)
    assert imported(rlds, **refusal.value.cures[0].options).summary()["episodes"] == 3
    (rlds / "arm-train.tfrecord-00001-of-00002").write_bytes(content[cut:])
    assert imported(rlds).fingerprint == whole
    (rlds / "dataset_info.json").unlink()
    assert imported(shutil.make_archive("arm", "zip", rlds)).fingerprint == whole


def test_the_older_form_of_features_json_is_read(rlds):
    def older(node):
        ((kind, settings),) = ((key, node[key]) for key in node.keys() - {"pythonClassName", "description"})
        if kind == "featuresDict":
            settings = {name: older(child) for name, child in settings["features"].items()}
        elif kind == "sequence":
            settings = {"feature": older(settings["feature"]), "length": None}
        elif "shape" in settings:
            settings |= {
                "shape": [None if size == "-1" else int(size) for size in settings["shape"].get("dimensions", [])]
            }
        return {"type": node["pythonClassName"], "content": settings}

    fingerprint = imported(rlds).fingerprint
    (rlds / "features.json").write_text(json.dumps(older(json.loads((rlds / "features.json").read_text()))))
    assert imported(rlds).fingerprint == fingerprint


def flip_a_bit(folder):
    content = bytearray((folder / TRAIN).read_bytes())
    content[len(content) // 2 + 99] ^= 1
    (folder / TRAIN).write_bytes(content)


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, f"{TRAIN} is cut off or damaged in the record at byte"),
        (lambda folder: os.truncate(folder / TRAIN, 9000), f"{TRAIN} is cut off"),
        (lambda folder: os.truncate(folder / "features.json", 900), "features.json is cut off"),
        (lambda folder: (folder / "features.json").unlink(), "is a TFRecord file"),
        (lambda folder: replace_in(folder / "features.json", '"state"', '"pose"'), "'observation/pose' is in features"),
        (lambda folder: replace_in(folder / "features.json", '"steps"', '"rows"'), "TFDS but not RLDS"),
        (lambda folder: replace_in(folder / "dataset_info.json", '"tfrecord"', '"riegeli"'), "stored as riegeli"),
    ],
)
def test_damage_is_refused(rlds, damage, message):
    damage(rlds)
    with pytest.raises(orl.InputError, match=message):
        imported(rlds)


def test_a_last_flag_before_the_last_row_is_refused(rlds):
    with pytest.raises(orl.InputError, match="'is_first' is set at step 0 of 4"):
        imported(rlds, columns={"done": "is_first"})
