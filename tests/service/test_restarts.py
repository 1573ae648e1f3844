"""Servers, jobs and databases that die."""

import os
import signal
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import offline_rl as orl
from offline_rl_api import uploads
from offline_rl_api.jobs import store
from offline_rl_api.jobs.registered_runs import new_location, register_job
from support.data import dataset_of, episode
from support.databases import administer, new_database
from support.runs import assert_identical
from support.service import Server, error_of, job_of, wait_until

HOOKS = '''
import os, signal, time
from pathlib import Path
from filelock import FileLock
import offline_rl as orl

class Gate(orl.Callback):
    """Logs each training process, fails if two run at once, and waits at updates 30 and 50 for a file to exist."""

    def on_train_result(self, context):
        if not hasattr(self, "alone"):
            self.alone = FileLock("alone").acquire(blocking=False)
            with open("trainers", "a") as file:
                print(os.getpid(), file=file)
        Path(f"at-{context.updates}").touch()
        while context.updates in (30, 50) and not Path(f"open-{context.updates}").exists():
            time.sleep(0.02)

class Dies(orl.Callback):
    def on_train_result(self, context):
        os.kill(os.getpid(), signal.SIGKILL)
'''
TRAINING = {"updates": 60, "log_every": 10, "checkpoint_every": 20}


@pytest.fixture
def server(database, tmp_path):
    Path("hooks.py").write_text(HOOKS)
    dataset_of(episode(range(30), actions=[0, 1, 1] * 10))
    with Server(tmp_path, "--allow-module=hooks", "--max-running=1", database=database).running() as running:
        yield running


@pytest.mark.slow
def test_kill_9_loses_nothing_and_runs_nothing_twice_at_once(server):
    job = job_of("data", training=TRAINING, callbacks=["hooks:Gate"])
    key = {"Idempotency-Key": "first"}
    run = server.submit("/v1/runs", job, headers=key)
    source = server.upload()
    wait_until(Path("at-30").exists)
    (worker,) = server.workers()
    waiting = server.submit("/v1/datasets", {"name": "later", "source": source})

    # The server alone dies, and the next one leaves the job to its process.
    server.kill()
    partial_upload = server.home / "service/uploads" / ("0" * 32)
    partial_upload.mkdir()
    (partial_upload / ".partial").write_text("half")
    server.start()
    assert not partial_upload.exists()
    assert server.submit("/v1/runs", job, headers=key) == run
    Path("open-30").touch()
    wait_until(Path("at-50").exists)
    assert ([server.job(job_id)["attempts"] for job_id in (run, waiting)], server.workers()) == ([1, 0], [])

    # Both die, as in a power cut.
    server.kill()
    worker.kill()
    Path("open-50").touch()
    server.start()
    resumed = server.wait_until_ended(run)
    assert (resumed["attempts"], len(Path("trainers").read_text().split())) == (2, 2)
    assert server.wait_until_ended(waiting)["result"]["steps"] == 160
    assert [row["update"] for row in server.all_items(f"/v1/runs/{run}/metrics", 50)] == [10, 20, 30, 40, 50, 60]
    assert_identical(resumed["result"]["run"], orl.train(orl.Job(**job_of("data", training=TRAINING))).path)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.slow
def test_a_worker_that_starts_late_leaves_the_job_to_the_next_servers_worker(server):
    for gate in ("open-30", "open-50"):
        Path(gate).touch()
    run = server.submit("/v1/runs", job_of("data", training=TRAINING, callbacks=["hooks:Gate"]))
    (late,) = wait_until(server.workers)
    late.suspend()
    server.kill()
    server.start()
    wait_until(server.workers)
    late.resume()
    server.wait_until_ended(run)
    assert str(late.pid) not in Path("trainers").read_text().split()


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_sigterm_checkpoints_the_running_job_and_the_next_server_goes_on(server):
    run = server.submit("/v1/runs", job_of("data", 10**8))
    server.wait_for_updates(run)
    (worker,) = server.workers()
    server.process.send_signal(signal.SIGTERM)
    assert (server.process.wait(60), worker.is_running(), store.find(run).status) == (0, False, "queued")
    saved_updates = orl.load_policy(server.home / "runs" / run).updates
    server.start()
    server.wait_for_updates(run, saved_updates + 1)
    assert saved_updates in [row["update"] for row in server.all_items(f"/v1/runs/{run}/metrics", 1000)]


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_job_that_keeps_dying_fails_in_the_end(server):
    job = server.wait_until_ended(server.submit("/v1/runs", job_of("data", 500, callbacks=["hooks:Dies"])), "failed")
    assert job["error"] == "The job's process died 3 times, last with signal 9. It may have run out of memory."


def test_the_service_is_not_ready_while_its_database_is_down(tmp_path):
    url = new_database("postgresql")
    name = url.rpartition("/")[2]
    with Server(tmp_path, database=url).running() as server:
        source = server.upload()
        administer(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        administer(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
        assert error_of(server.get("/readyz"))[0] == error_of(server.get("/v1/jobs"))[0] == 503
        assert (server.get("/healthz").status_code, "database_up 0" in server.get("/metrics").text) == (200, True)
        administer(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        server.wait_until_ended(server.submit("/v1/datasets", {"name": "data", "source": source}))
        assert server.get_json("/readyz") == {"status": "ready"}


@pytest.mark.slow
def test_datasets_and_runs_may_be_in_object_storage(s3, tmp_path):
    (s3 / "in" / "log.csv").write_bytes(b"episode,obs,action,reward\n0,1.5,0,1\n0,2.5,1,1\n")
    with Server(tmp_path, "--allow-root", s3 / "in", OFFLINE_RL_STORAGE=str(s3 / "out")).running() as server:
        server.wait_until_ended(server.submit("/v1/datasets", {"name": "data", "source": str(s3 / "in" / "*.csv")}))
        run = server.wait_until_ended(server.submit("/v1/runs", job_of("data")))
        assert run["result"]["run"].startswith(str(s3))
        assert orl.load_policy(server.download_and_unzip(f"/v1/runs/{run['id']}/policy")).updates == 5
        assert orl.verify_dataset(server.download_and_unzip("/v1/datasets/data/download")) == 2


def test_an_upload_is_removed_after_a_day_unless_a_job_needs_it():
    sources = []
    for old in (True, True, False):
        with uploads.Upload("log.csv", 100) as upload:
            upload.write(b"text")
            upload.finish()
        sources.append(upload.source)
        if old:
            os.utime(uploads.file_of(upload.source).parent, (0, 0))
    uploads.remove_unused(sources[1:2])
    assert [uploads.file_of(source).read_text() for source in sources[1:]] == ["text", "text"]
    with pytest.raises(orl.NotFound):
        uploads.file_of(sources[0])


@pytest.mark.parametrize(("status", "listed"), [("running", "running"), ("cancelled", "interrupted")])
def test_a_run_has_its_jobs_status_even_if_that_changed_before_the_run_was_listed(database, status, listed):
    assert orl.list_runs() == []
    run = "0123456789ab"
    work = {"folder": new_location(run), "arguments": {"dataset": "data@1"}, "trials": []}
    queued = store.add(run, kind="train", run=run, request={}, work=work, datasets=[])
    store.update_if(run, ["queued"], status=status)
    register_job(queued)
    assert [entry["id"] for entry in orl.list_runs(status=listed)] == [run]


def test_the_migrations_build_exactly_the_declared_tables(database):
    with store.tables.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": store.tables.version_table})
        assert context.get_current_revision() == store.tables.revision
        assert compare_metadata(context, store.metadata) == []
