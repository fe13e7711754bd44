import pytest

from tests.integrations.loopback import Loopback


@pytest.fixture(autouse=True)
def exchange(tmp_path_factory, monkeypatch):
    """The folder through which adapters reach the server."""
    folder = tmp_path_factory.mktemp("exchange")
    monkeypatch.setenv("BINAC_ROLLOUT_FOLDER", str(folder))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("BINAC_ROLLOUT_API_KEY", raising=False)
    return folder


@pytest.fixture
def serve():
    servers = []

    def start(folder, **flags):
        servers.append(Loopback(folder, **flags))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
