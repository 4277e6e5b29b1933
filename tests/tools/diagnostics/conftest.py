import pytest

from soba.tools.diagnostics import reporter


@pytest.fixture
def patient(monkeypatch):
    """A change waits for its language server however loaded the machine is."""
    monkeypatch.setattr(reporter, "TIME_LIMIT_SECONDS", 80)
