"""An app's files and images, under Soba's own loop, the real Claude Code and the real Codex."""

import json
import os

import msgspec
import pytest

import soba
from support import pdf
from support.command import cli, of_type
from support.every_runtime import (
    agent,  # noqa: F401
    also_acp,
)
from support.pictures import picture

# ruff: noqa: F811
pytestmark = pytest.mark.slow


def run(agent, mode="auto", **options):
    events = []
    overrides = {"runtime": agent.runtime, "permissions": mode}
    return events, soba.run("Triage it", overrides=overrides, on_event=events.append, **options)


@also_acp
def test_files_are_approved_written_read_and_undone(agent, workspace):
    (workspace / "note.txt").write_text("The owner's own.\n")
    asked, files = [], {"in/a.csv": b"TOTAL,42\r\n", "note.txt": b"The app's."}
    agent.play(agent.shell("cat in/a.csv"), "Done.")
    events, result = run(agent, "ask", files=files, approve=lambda r: not asked.append(r.subject))
    first, renamed = result.changed
    assert (result.text, first, asked[:2]) == ("Done.", "in/a.csv", [first, renamed])
    assert (workspace / first).read_bytes() == files[first]
    assert (workspace / renamed).read_bytes() == files["note.txt"]
    sent = json.dumps(agent.server.last)
    assert "TOTAL,42" in sent and sent.index(f"`{renamed}` is what") < sent.rindex("Triage it")
    assert b"The app's." not in msgspec.json.encode(events)
    assert [event.name for event in of_type(events, "tool_finished")][:2] == ["write", "write"]
    assert cli("undo").returncode == 0 and os.listdir(workspace) == ["note.txt"]
    assert (workspace / "note.txt").read_text() == "The owner's own.\n"


def test_with_no_write_access_files_are_attached_to_a_model_that_sees(agent, workspace):
    files = {
        "a.pdf": pdf.pdf(pdf.text("Invoice 77")),
        "b.txt": "Café ```\r\n".encode("utf-16"),
        "c.png": picture(color=(9, 9, 9)),
    }
    agent.play("Done.")
    matching = {"runtimes": [agent.runtime], "accept": ["subscription", "own-key", "local"]}
    needs = [] if agent.runtime == "lab" else ["vision"]
    _, result = run(agent, "read-only", files=files, images=[picture()], needs=needs, **matching)
    sent = json.dumps(agent.server.last, ensure_ascii=False)
    assert (result.text, result.changed, os.listdir(workspace)) == ("Done.", (), [])
    assert "Invoice 77" in sent and "````\\nCafé ```\\n````" in sent
    assert sent.count("iVBORw0KGgo") == 2
