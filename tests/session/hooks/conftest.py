import pytest

from support import own_loop
from support.every_runtime import agent  # noqa: F401


@pytest.fixture
def loop(monkeypatch):
    with own_loop.Harness(monkeypatch) as harness:
        yield harness
