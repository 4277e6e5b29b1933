"""Choosing one back end for a test of the sandbox, and waiting for a background command."""

import time

import pytest

only_bubblewrap = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
only_landlock = pytest.mark.parametrize("backend", ["landlock"], indirect=True)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
