"""Ordinary accidents with datasets, none of which may lose or mix up data."""

import shutil

import pytest

import offline_rl as orl
from offline_rl.config.job import EvaluationSettings
from support.data import outline, small_job, table

LOG = "episode,obs,action,reward\n" + "\n".join(f"{row // 3},{row},{row % 2},1" for row in range(60))
LATER_LOG = "episode,obs,action,reward\n100,7,1,1"


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
@pytest.mark.parametrize("file", [0, -2], ids=["data", "index"])
def test_importing_the_source_again_repairs_a_version(damage, file):
    first = table(LOG)
    expected = outline(first)
    damage(first.path / first.files()[file])
    with pytest.raises(orl.InputError, match="import the data again"):
        orl.verify_dataset("data")
    with pytest.warns(orl.OfflineRLWarning, match="data@1 had 1 damaged files, and this import repaired 1"):
        assert table(LOG).reference == "data@1"
    assert (orl.verify_dataset("data"), outline(orl.open_dataset("data"))) == (2, expected)


def test_importing_again_also_repairs_appended_versions():
    first = table(LOG)
    table(LATER_LOG, path="later.csv", append=True)
    (first.path / first.files()[0]).write_bytes(b"overwritten in place")
    with pytest.warns(orl.OfflineRLWarning, match="repaired"):
        table(LOG)
    assert [orl.verify_dataset(f"data@{version}") for version in (1, 2)] == [2, 4]


def test_a_version_whose_folder_is_gone_is_stored_anew():
    shutil.rmtree(table(LOG).path)
    assert table(LOG).reference == "data@2"
    assert orl.verify_dataset("data") == 2


def test_a_name_opens_the_last_import():
    right, wrong = table(LOG), table(LOG, columns={"obs": "reward", "reward": "obs"})
    assert wrong.fingerprint != right.fingerprint
    table(LOG)
    assert orl.open_dataset("data").fingerprint == right.fingerprint


def test_appending_to_a_misspelt_name_warns():
    table(LOG, name="boiler")
    with pytest.warns(orl.OfflineRLWarning, match="no dataset 'boilr' to append to.*Did you mean 'boiler'"):
        table(LATER_LOG, name="boilr", append=True)


@pytest.mark.parametrize("text", ["0.2", ".2", "20%", "20 %"])
def test_a_holdout_in_quotes_or_percent_is_a_fraction(text):
    assert EvaluationSettings(holdout=text).holdout == 0.2


def train_then_delete_the_dataset():
    evaluation = {"holdout": 0.3, "estimates": {"fqe_updates": 5}}
    run = orl.train(small_job(table(LOG), evaluation=evaluation), out="run")
    with pytest.warns(orl.OfflineRLWarning, match=f"These need data@1.*{run.path.name}"):
        orl.delete_dataset("data")
    return run


def test_a_run_resumes_and_is_evaluated_on_data_that_was_deleted_and_imported_again():
    run = train_then_delete_the_dataset()
    table(LOG)
    assert not orl.estimate(run, progress=False).trained_on
    resumed = orl.train(orl.load_job("run/job.yaml", {"training.updates": 8}), out="run", resume=True)
    assert (resumed.record.updates, resumed.record.job["dataset"]) == (8, "data@2")


def test_data_imported_again_with_other_ids_is_refused_since_the_holdout_would_change():
    run = train_then_delete_the_dataset()
    assert table(LOG.replace("\n", "\n10")).fingerprint == run.record.job["fingerprint"]
    for use in (lambda: orl.train("run/job.yaml", out="run", resume=True), lambda: orl.estimate(run)):
        with pytest.raises(orl.InputError, match="other ids"):
            use()
