"""Reading when a file was created."""

import os
import time

import pytest

from soba.system.files import birth_time_ns


def test_a_birth_time_survives_a_move_and_new_times(workspace):
    (workspace / "a").touch()
    born = birth_time_ns("a")
    if not born:
        pytest.skip("this file system keeps no birth times")
    assert abs(born / 10**9 - time.time()) < 60
    os.rename("a", "b")
    os.utime("b", (1, 1))
    assert birth_time_ns("b") == born
    assert birth_time_ns("a") is None
    os.symlink("a", "link")
    assert birth_time_ns("link") >= born
