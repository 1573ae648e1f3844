from contextlib import nullcontext

import pytest

from offline_rl.distributed.worker_group import WorkerGroup


@pytest.fixture(scope="module")
def pair(embedded_ray):
    """Two learners on Ray Train. Starting them is slow, so a file's tests share them."""
    with WorkerGroup(2, on_gpu=False, wait=0) as workers:
        yield workers


@pytest.fixture
def jobs_use_the_pair(pair, monkeypatch):
    monkeypatch.setattr("offline_rl.distributed.worker_group.WorkerGroup", lambda *_: nullcontext(pair))
    monkeypatch.setattr("offline_rl.distributed.capacity.require_learners", lambda *_: None)
