import pytest

import offline_rl as orl

MINIMAL = "dataset: cartpole\nalgorithm: bc\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **overrides):
        (tmp_path / "job.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return orl.load_job("job.yaml", overrides)

    return write_and_load


def test_only_the_dataset_and_the_algorithm_are_required(load):
    assert load(MINIMAL) == orl.Job(dataset="cartpole", algorithm=orl.BC())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n").encode(encoding)) == load(MINIMAL)


def test_overrides_reach_nested_keys_short_forms_and_lists(load):
    overrides = {"algorithm.learning_rate": 0.5, "model.memory.size": 8, "connectors.0.frames": 2, "training.seed": 3}
    job = load(MINIMAL + "model: {memory: lstm}\nconnectors: [frame_stacking]", **overrides)
    assert (job.algorithm, job.model.memory.size, job.training.seed) == (orl.BC(learning_rate=0.5), 8, 3)
    assert job.connectors == [{"type": "frame_stacking", "frames": 2}]


def test_scientific_notation_is_a_number_even_in_free_arguments(load):
    assert load(MINIMAL + "evaluation: {env_args: {g: 1e-3}}").evaluation.env_args == {"g": 0.001}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "trainig: {}", "unknown key 'trainig'. Did you mean 'training'"),
        (MINIMAL + "training: {update: 5}", "training: unknown key 'update'. Did you mean 'updates'"),
        (MINIMAL + "training: {updates: -5}", r"training\.updates: Input should be greater than 0, got -5"),
        (MINIMAL + "training: {updates: yes}", r"training\.updates: .*got True"),
        (MINIMAL + "training: 5", "training: expected keys with values"),
        (MINIMAL + "resources: {memory: lots}", "Write it like 500MB"),
        (MINIMAL + "model: {memory: {type: gru}}", "unknown type of memory 'gru'"),
        (MINIMAL + "model: {memory: {type: lstm, context: 3}}", "unknown key 'context'"),
        (MINIMAL + "algorithm: cql", "line 3: the key 'algorithm' is given twice"),
        (MINIMAL + "training:\n\tupdates: 5", "Indent with spaces"),
        (MINIMAL + "x: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("dataset: a\nalgorithm: cqll", "Did you mean 'cql'"),
        ("dataset: a\nalgorithm: {name: bc, beta: 1}", "unknown key 'beta'"),
        ("dataset: a\nalgorithm: json:loads", r"is not a subclass of offline_rl\.Algorithm"),
        ("algorithm: bc", "dataset: this key is required"),
        ("", "is not a job file"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(orl.InputError, match=message):
        load(text)
