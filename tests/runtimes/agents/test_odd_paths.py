"""No path that a model names ends a run, or makes it wait, on any runtime."""

import asyncio
import os

import pytest

from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import claude_code, codex, own_loop
from support.command import of_type
from support.hooks import group, run, write
from support.script import call

pytestmark = pytest.mark.slow
PATHS = ["closed", "closed/../x", "closed/x", "loop/x", "~a\0b"]


@pytest.fixture(params=[own_loop, claude_code, codex], ids=["own-loop", "claude-code", "codex"])
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness


@pytest.fixture(autouse=True)
def links(workspace, monkeypatch):
    """A loop, and a link that cannot be read, as another user's in /proc cannot."""
    os.symlink("loop", "loop")
    os.symlink("elsewhere", "closed")
    read = os.readlink

    def readlink(path, **options):
        if os.fsdecode(path) == f"{workspace}/closed":
            raise PermissionError(13, "Permission denied")
        return read(path, **options)

    monkeypatch.setattr(os, "readlink", readlink)


def reading(agent, path):
    if agent.runtime == "claude-code":
        return [call("Read", file_path=path), call("Glob", pattern=f"{path}/*")]
    return [call("view_image" if agent.runtime == "codex" else "read", path=path)]


@pytest.mark.parametrize("has_hooks", [False, True], ids=["plain", "hooks"])
def test_the_run_continues_and_no_call_crashes(agent, has_hooks):
    paths = PATHS if agent.runtime == "codex" else [*PATHS, "a\ud800"]  # a patch is not JSON
    calls = [one for path in paths for one in (*reading(agent, path), write(agent, path, "x\n"))]
    calls.append(agent.shell("cd closed && ls"))
    settings = {event: [group("true")] for event in ("PreToolUse", "PostToolUse", "Stop")}
    events = run(agent, calls, "Done.", settings=settings if has_hooks else {}, mode="auto")
    assert (events[-1].result.error, events[-1].result.text) == (None, "Done.")
    results = [one.text for one in of_type(events, "tool_finished")] + agent.server.tool_results()
    assert not [text for text in results if "Error(" in text]


def test_a_link_that_cannot_be_read_counts_as_private(soba):
    async def main():
        config = load(overrides=soba.options()["overrides"] | {"denyPaths": [".env"]})
        async with open_local(config, SessionOptions()) as session:
            return session.is_private("closed"), session.is_private("other")

    assert asyncio.run(main()) == (True, False)
