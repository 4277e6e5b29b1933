"""The model is told when the sandbox caused a failure, however the command hides its exit code."""

import os
import socket

import pytest

from support.programs import need
from support.script import bash

HINT = "The sandbox may have caused"
ENDINGS = ("2>&1 | tail -4", "|| true", "; echo done", "2>&1 | head", "2>&1 | grep -v x1x | cat")
LOG = (
    "touch: cannot touch '/a': Read-only file system\n"
    "bash: line 1: /a: Permission denied\n"
    "curl: (6) Could not resolve host: example.invalid\n"
)


@pytest.fixture(params=["bubblewrap", pytest.param("landlock", marks=pytest.mark.slow)])
def hinted(request, soba, monkeypatch):
    """Run commands under each back end, and return those whose result has the hint."""
    monkeypatch.setenv("SOBA_SANDBOX", request.param)

    def hinted(commands):
        soba.run([bash(command) for command in commands], "Done.")
        results = zip(commands, soba.server.tool_results(), strict=True)
        return [command for command, result in results if HINT in result]

    return hinted


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_a_hidden_exit_code_does_not_hide_the_hint(hinted, workspace, home):
    need("curl")
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        program(workspace / "client", f"curl -sS {url}")
        failures = ("touch ~/file", "cat ~/.ssh/config", "./client", f"curl -s {url}")
        commands = [f"{failure} {ending}" for failure in failures for ending in ENDINGS]
        commands += [
            "echo a > ~/file; echo done",
            "./client 2>&1 | tail -4 && echo done",
            "if ./client; then echo up; fi",
            "sh -c './client; true'",
            "./client > out 2>&1; tail out",
        ]
        assert hinted(commands) == commands


def test_the_hint_comes_although_tail_has_cut_the_cause(hinted, workspace):
    program(
        workspace / "npm", "echo 'npm error code EAI_AGAIN'; echo 'npm error See the log'; exit 1"
    )
    program(workspace / "setup", "echo 'ERROR: No version of x (from versions: none)'; exit 1")
    commands = [
        "./npm install 2>&1 | tail -1",
        "./npm install 2>&1 | tail -1; echo done",
        "./setup 2>&1 | tail -1 || true",
    ]
    assert hinted(commands) == commands


def test_printing_such_words_gives_no_hint(hinted, workspace):
    (workspace / "logs").mkdir()
    (workspace / "logs/old.log").write_text(LOG)
    os.utime(workspace / "logs/old.log", (0, 0))
    (workspace / "plain").touch()
    program(workspace / "suite", "echo 'ok: retries when the connection refused'")
    program(workspace / "npm", "echo 'added 1 package'")
    commands = [
        "cat logs/old.log",
        "cat -n logs/old.log 2>&1 | tail -4; exit 1",
        "grep -rn 'Read-only' . || true",
        "grep -r denied logs; ./suite | wc -l",
        "cd logs && touch new; tail old.log; false",
        "cat logs/old.log | sh -c cat",
        "./npm; diff -u plain logs/old.log",
        "sed s/a/b/ logs/old.log > new.log; git diff --no-index plain new.log",
        "echo 'Network is unreachable'; echo done",
        "grep -c wget plain",
        "curl --version | head -1; echo done",
        "./suite",
        "./suite 2>&1 | tail -4",
        "./plain; echo done",
        "./npm install | tail -1; echo done",
    ]
    assert hinted(commands) == []
