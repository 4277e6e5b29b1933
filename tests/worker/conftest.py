"""A hub, and a machine whose worker never outlives the test, even in the background."""

import sys
from pathlib import Path

import pytest

from soba.config.home import HomePaths
from soba.worker.worker_process import log_file, running_worker, stop_worker
from support.hub import Hub, Machine


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as party:
        yield party.start()


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "machine") as party:
        # Soba's own commands, and no agent whose presence would change the questions.
        party.variables["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        home = HomePaths(party.home / ".soba", party.home / ".soba")
        try:
            yield party
        finally:
            stop_worker(home)
            assert not running_worker(home)
        assert not log_file(home).exists() or "Traceback" not in log_file(home).read_text()
