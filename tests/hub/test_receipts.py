"""Failing stages and interruptions reach an app through a hub."""

import pytest

from soba.core.results import ReceiptCheck
from support.hub import Machine, until
from support.pages import page_text
from support.script import bash, call

pytestmark = pytest.mark.slow


def test_an_app_gets_the_true_outcome_of_each_check(hub, tmp_path):
    app = hub.app("Shop", "--monthly-budget", "1")
    piped, hidden = "sh -c 'exit 3' | tail", "make absent | tail; echo done"
    with Machine(tmp_path / "machine") as machine:
        model = machine.pair(app).server
        model.play(call("write", path="a", content="a"), bash(piped), bash(hidden), "Done.")
        events = []
        result = app.run(on_event=events.append)
        assert result.checks == (ReceiptCheck(piped, 3), ReceiptCheck(hidden, None, True))
        page = page_text(app, f"/runs/{events[0].run_id}")
        assert f"Checked {piped} exit 3" in page
        assert f"{hidden} result unknown A pipe or a later command hid the exit code." in page

        model.play(bash(command := "echo so far; touch printed; sleep 600"))
        run = app.start().json()["id"]
        until((machine.folder / "printed").exists)
        app.http.post(f"/v1/runs/{run}/cancel")
        seen = app.events(run)
    (finished,) = [event for event in seen if event["type"] == "tool_finished"]
    assert finished["interrupted"] and finished["text"].startswith("so far\n[Interrupted")
    assert seen[-1]["result"]["checks"] == [{"command": command, "exit_code": None}]


def test_an_app_gets_the_lines_of_a_read_and_no_more_output_than_the_model(hub, tmp_path):
    app, events = hub.app("Shop", "--monthly-budget", "1"), []
    with Machine(tmp_path / "machine") as machine:
        model = machine.pair(app).server
        (machine.folder / "notes").write_text("one\ntwo\n")
        model.play(call("read", path="notes"), bash("seq 100000"), "Done.")
        app.run(on_event=events.append)
    read, command = (event for event in events if event.type == "tool_finished")
    assert (read.extent.first_line, read.extent.last_line, read.skipped) == (1, 2, False)
    assert "bytes cut" in command.text and command.uncut_text() == command.text
    stored = [event for event in app.events(read.run_id) if event["type"] == "tool_finished"]
    assert stored[0]["extent"] == {"first_line": 1, "last_line": 2, "total_lines": 2}
    assert not {"extent", "skipped"} & stored[1].keys()
