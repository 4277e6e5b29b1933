import pytest

from support.programs import need
from support.servers import free_port


@pytest.fixture(autouse=True)
def bubblewrap(monkeypatch, home):
    need("bwrap")
    monkeypatch.setenv("SOBA_SANDBOX", "bubblewrap")


@pytest.fixture
def port():
    return free_port()
