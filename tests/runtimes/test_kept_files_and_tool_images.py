"""Kept files, and an app tool's models and images, are the same under every runtime."""

import base64
import json

import pytest
from pydantic import BaseModel

import soba
from support.command import defining
from support.every_runtime import agent  # noqa: F401
from support.hub import Hub, Machine
from support.kept_files import refusal
from support.pictures import picture

CHART = picture(color=(200, 0, 0))


class Period(BaseModel):
    year: int


def chart(period: Period):
    """Draw a chart."""
    return {"period": period, "chart": CHART}


def play(agent, folder):  # noqa: F811
    """Script a run, during which the owner of `folder` writes files too."""
    for name in ("a.txt", "gone.txt", "same.txt"):
        (folder / name).write_text("old line\n")

    def after_writing(name, step):
        def write(body):
            (folder / name).write_text("The owner's words.")
            return step

        return write

    first = (
        "mkdir -p 'out/été 1'; printf '\\377\\000' > 'out/été 1/b c.bin'; echo run > draft.txt; "
        "rm gone.txt; ln -s same.txt link"
    )
    agent.play(
        agent.edit("a.txt", "old line", "new line"),
        agent.shell(first),
        after_writing("diary.txt", agent.shell("echo two > two.txt")),
        after_writing("draft.txt", agent.app_tool("chart", period={"year": 2030})),
        after_writing("late.txt", "Done."),
    )


def check(agent, result, has_shell=True):  # noqa: F811
    assert result.status == "completed", result
    assert result.read_file("a.txt") == b"new line\n"
    assert refusal(result, "same.txt") == "file_unchanged"
    if has_shell:
        assert result.read_file("out/été 1/b c.bin") == b"\xff\0"
        assert result.read_file("two.txt") == b"two\n"
        assert refusal(result, "gone.txt") == "file_deleted"
        assert refusal(result, "link") == refusal(result, "draft.txt") == "file_withheld"
    for name in ("diary.txt", "late.txt"):
        assert refusal(result, name) in ("file_unchanged", "file_withheld")
    assert '{"period":{"year":2030},"chart":"[Image 1]"}' in agent.server.tool_results()[-1]
    sent = json.dumps(agent.server.last)
    assert base64.b64encode(CHART).decode() in sent and "left out" not in sent


@pytest.mark.parametrize("mode", ["auto", pytest.param("full", marks=pytest.mark.slow)])
def test_in_process(agent, workspace, mode):  # noqa: F811
    play(agent, workspace)
    overrides = {"provider": agent.runtime, "permissions": mode}
    result = soba.run(
        "Work", overrides=overrides, tools=[chart], keep_files=True, approve=lambda _: True
    )
    (workspace / "a.txt").write_text("Written after the run.")
    check(agent, result)


@pytest.mark.slow
def test_through_a_hub(agent, tmp_path, home, monkeypatch):  # noqa: F811
    with Hub(tmp_path / "hub") as hub, Machine(home) as machine:
        if agent.runtime == "lab":
            machine.configure(**defining(agent.server.provider()))
        app = hub.start().app()
        machine.pair(app, "--runtime", agent.runtime, "--monthly-budget", 5)
        monkeypatch.chdir(machine.folder)
        play(agent, machine.folder)
        result = app.run(accept=["local", "own-key"], tools=[chart], keep_files=True)
        with machine.asleep():
            # Claude Code's commands have no sandbox, so a run from a hub gets none.
            check(agent, result, has_shell=agent.runtime != "claude-code")
