import pytest

from support.hosts import lookups, public, secure_web, web  # noqa: F401
from support.programs import need


@pytest.fixture(autouse=True)
def bubblewrap(monkeypatch):
    need("bwrap")
    need("curl")
    monkeypatch.setenv("SOBA_SANDBOX", "bubblewrap")
