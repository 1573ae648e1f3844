import tarfile
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"


def unpack(archive, folder):
    with tarfile.open(FIXTURES / archive) as tar:
        tar.extractall(folder, filter="data")


@pytest.fixture
def lerobot(tmp_path):
    """The folder with `v2.1` and `v3.0`, as fixtures/make_lerobot.py recorded them."""
    pytest.importorskip("av")
    unpack("lerobot.tar.xz", tmp_path)
    return tmp_path / "lerobot"


@pytest.fixture
def rlds(tmp_path):
    """The dataset that fixtures/make_rlds.py wrote."""
    unpack("rlds.tar.xz", tmp_path)
    return tmp_path / "rlds/arm/1.0.0"
