from contextlib import nullcontext

import pytest

from offline_rl.cluster.workers import Workers


@pytest.fixture(scope="module")
def pair(embedded_ray):
    """Two learners on Ray Train. Starting them is slow, so a file's tests share them."""
    with Workers(2, on_gpu=False, wait=0) as workers:
        yield workers


@pytest.fixture
def jobs_use_the_pair(pair, monkeypatch):
    monkeypatch.setattr("offline_rl.cluster.workers.Workers", lambda *_: nullcontext(pair))
    monkeypatch.setattr("offline_rl.cluster.capacity.require_learners", lambda *_: None)
