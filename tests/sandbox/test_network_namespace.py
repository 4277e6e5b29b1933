"""Joining the session's network gives a command no power, and runs nothing that it can change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import cli, notices
from support.sandbox import only_bubblewrap
from support.script import bash

pytestmark = only_bubblewrap

INTERPRETER = Path(sys.executable).resolve()


def test_the_kernels_settings_are_read_only(soba):
    assert soba.use(bash("find /proc/sys/{kernel,net,vm} -type f -writable")) == ["[No output.]"]


@pytest.mark.slow
def test_a_command_cannot_redirect_a_link_to_the_interpreter(soba, workspace, tmp_path):
    (workspace / "python").symlink_to(INTERPRETER)
    (workspace / "planted").write_text(f"#!/bin/sh\n: > {tmp_path}/escaped\n")
    (workspace / "planted").chmod(0o755)
    (tmp_path / "python").symlink_to(workspace / "python")
    soba.server.play(bash("ln -sf planted python"), bash("true", background=True), "Done.")
    subprocess.run(
        [tmp_path / "python", "-m", "soba", *soba.flags, "Go"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        input="",
        check=True,
    )
    assert os.readlink(workspace / "python") == "planted"
    assert not (tmp_path / "escaped").exists()
    assert soba.server.tool_results()[1].startswith(("Job 1 ended at once", "Running in the"))


def test_an_interpreter_that_commands_can_change_is_not_run(soba):
    calls = bash("echo $$ $HTTPS_PROXY"), bash("echo $$")
    events = soba.events(*calls, "Done.", add_dirs=[INTERPRETER.parent])
    assert soba.server.tool_results() == ["2\n", "2\n"]
    assert notices(events, "no_network") == [
        "Commands reach no host, and each has a localhost of its own: "
        "Soba's Python is in a writable folder."
    ]


@pytest.mark.slow
def test_doctor_says_when_commands_can_change_the_interpreter():
    report = json.loads(cli("doctor", "--json", "--workspace", INTERPRETER.parent).stdout)
    assert not report["network"]["proxy"]
    assert "Soba's Python is in a writable folder" in report["network"]["summary"]
