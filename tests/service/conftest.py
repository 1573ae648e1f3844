import pytest

from support.databases import KINDS, new_database


@pytest.fixture(scope="module", params=KINDS)
def shared_database(request):
    return new_database(request.param)


@pytest.fixture
def server(shared_server, monkeypatch):
    """The test module's server. The library in this process is pointed at the same registry."""
    for name, value in shared_server.registry.items():
        monkeypatch.setenv(name, value)
    return shared_server
