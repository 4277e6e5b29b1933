"""Allowing and saving a prefix in the interface, and its notice about withheld variables."""

import json

import pytest

from support.command import configure, defining
from support.screen import Screen
from support.script import bash


@pytest.mark.slow
def test_a_saved_prefix_outlasts_a_new_session_and_the_other_does_not(server, workspace):
    file = configure(**defining(server.provider()), permissions="ask")
    server.play(*map(bash, ("touch a.txt", "touch b.txt", "mkdir c")), "First done.")
    server.play(bash("mkdir d"), bash("touch e.txt"), "Second done.")
    with Screen("-i", "Work") as ui:
        ui.until("p  yes, and `touch …`").answer("p").until("s  yes, and save `mkdir …`")
        ui.answer("s").until("Added `mkdir`").until("First done.").idle()
        ui.enter("/new").until("Session ").idle().enter("More")
        ui.until(r"touch e.txt[\s\S]*Allow this").answer("y").until("Second done.")
    assert len(list(workspace.iterdir())) == 5
    entry = json.loads(file.read_text())["workspaces"][str(workspace)]
    assert entry == {"allowSandboxedCommands": ["mkdir"]}


@pytest.mark.slow
def test_withheld_variables_are_named_at_the_first_start_only(server, monkeypatch):
    configure(**defining(server.provider()))
    monkeypatch.setenv("JAVA_HOME", "/java")
    monkeypatch.setenv("GOPROXY", "https://ann:hunter2@example.com")
    for expected in (True, False):
        with Screen() as ui:
            shown = ui.idle().text
        assert ("""soba config set commandEnv '["JAVA_HOME"]'""" in shown) is expected
        assert ("GOPROXY, which seems to hold" in shown) is expected and "hunter2" not in shown
