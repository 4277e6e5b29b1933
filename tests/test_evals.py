"""Each check in evals/ passes with its solution, and fails with no work."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.command import configure, defining
from support.script import bash

EVALS = Path(__file__).parent.parent / "evals"
TASKS = tomllib.loads((EVALS / "tasks.toml").read_text()).values()


@pytest.mark.slow
@pytest.mark.parametrize(("works", "score"), [(True, "5 of 5 | 10"), (False, "0 of 5 | 5")])
def test_the_runner_and_the_checks(server, works, score):
    configure(**defining(server.provider()))
    for task in TASKS:
        solving = [bash(task["solution"]), lambda body: body["messages"][-1]["content"]]
        server.play(*(solving if works else ["Done."]))
    bare = os.environ | {"PATH": os.defpath}  # as after bin/setup, which leaves PATH alone
    table = subprocess.check_output([sys.executable, EVALS / "run.py"], text=True, env=bare)
    assert f"| All | tuning | {score} |" in table and f"| All | held-out | {score} |" in table


def test_an_agent_that_is_not_installed_is_named():
    command = [sys.executable, EVALS / "run.py", "--pi"]
    done = subprocess.run(command, env=os.environ | {"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 2 and "pi is not installed" in done.stderr
