"""Claude Code and Codex get each instruction file once, on the real programs."""

import asyncio
import os

import pytest

from soba.config.loader import load
from soba.core.protocols import ToolResult
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import claude_code, codex
from support.command import defining
from support.instructions import marks, write
from support.script import call

pytestmark = pytest.mark.slow


@pytest.fixture(params=[claude_code, codex], ids=["claude-code", "codex"])
def agent(request, monkeypatch):
    write(
        {"CLAUDE.md": "MARK-root @more.md", "more.md": "MARK-more", "~/.soba/AGENTS.md": "MARK-me"}
    )
    write(
        {"pkg/CLAUDE.md": "MARK-pkg", "pkg/a.py": "", "web/AGENTS.md": "MARK-web", "web/a.js": ""}
    )
    with request.param.Harness(monkeypatch) as harness:
        yield harness


def in_session(settings, work, **options):
    async def main():
        async with open_local(load(overrides=settings), SessionOptions(**options)) as session:
            await work(session)
            return session.id

    return asyncio.run(main())


def test_a_hand_off_brings_what_is_in_force_and_a_note_the_rest(agent, server):
    settings = defining(server.provider(), permissions="full")
    in_force = ["root", "more", "pkg", "me"]

    def note(session):
        if agent.runtime == "codex":
            arguments = {"command": "cat pkg/a.py web/a.js"}
            return session._instructions.note_for_agent("exec_command", arguments, ToolResult(""))
        arguments = {"pattern": "x", "path": os.path.abspath("web")}
        return session._instructions.note_for_agent("Grep", arguments, ToolResult(""))

    async def first(session):
        server.play(call("read", path="pkg/a.py"), "Done.")
        await session.run("One")
        await session.switch(agent.runtime, None)
        agent.play(agent.shell("cat pkg/a.py"), "Done.", "Done.")
        await session.run("Two")
        assert marks(agent.server.last) == in_force
        assert [marks(note(session)) for _ in range(2)] == [["web"], []]
        assert marks(session._instructions.note_after_compaction()) == ["web"]
        # The thread has the note, so its instructions stay as they were.
        await session.run("Three")
        assert marks(agent.server.last) == in_force

    async def resumed(session):
        await session.switch(agent.runtime, None)
        agent.play("Done.")
        await session.run("Four")
        assert marks(agent.server.last) == in_force and note(session) == ""
        await session.switch("lab", None)
        server.play("Done.")
        await session.run("Five")
        assert marks(server.last) == ["root", "more", "me", "pkg", "web"]

    in_session(settings, resumed, resume=in_session(settings, first))


def test_codex_is_not_given_a_copy_of_its_own_file(soba):
    write({"~/.codex/AGENTS.md": "MARK-codex\r\n", "~/.soba/AGENTS.md": "MARK-me\n\nMARK-codex\n"})

    async def work(session):
        assert marks(session._instructions.for_agent("codex")) == ["me"]
        assert marks(session._instructions.for_agent("claude-code")) == ["me", "codex"]

    in_session(soba.options()["overrides"], work)
