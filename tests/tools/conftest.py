import pytest

from soba.tools.search import files


@pytest.fixture(autouse=True)
def patient_search(monkeypatch):
    """A busy machine must not change a search's result."""
    for name in ("_IGNORED_SECONDS", "_OVERFLOW_SECONDS", "_EXTRA_SECONDS"):
        monkeypatch.setattr(files, name, 60)
