"""Adding a folder to a session that is under way."""

import asyncio
import os
import shutil

import pytest

from soba.config.loader import load
from soba.core.errors import ConfigError
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support.command import configure, defining
from support.every_runtime import agent, also_acp
from support.script import bash, call
from support.worktrees import git

__all__ = ["agent"]


@pytest.fixture
def library(tmp_path):
    (folder := tmp_path / "my library").mkdir()
    (folder / "notes.txt").write_text("needle\n")
    return folder


def in_session(steps, overrides=None, **options):
    async def main():
        async with open_local(load(overrides=overrides), SessionOptions(**options)) as session:
            await steps(session)
            return session.id

    return asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_tools_reach_it_with_the_same_guards_and_the_prefix_stays(
    server, library, monkeypatch, backend
):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    configure(**defining(server.provider()), denyPaths=[".env"])
    git("init", "-q", folder=library)
    (library / "out").mkdir()  # under Landlock no file can be made beside a private one
    (library / ".env").write_text("the-secret needle\n")
    settings = (library / ".git/config").read_text()

    async def steps(session):
        server.play(bash(f"touch '{library}/out/early'"), "Done.")
        await session.run("First")
        before = server.last
        assert session.add_folder(library) == library and session.added_folders == (library,)
        server.play(
            bash(f"cd '{library}'; touch out/late; cat .env; echo '# x' >> .git/config"),
            call("write", path=f"{library}/new.txt", content="new"),
            call("write", path=f"{library}/.git/hooks/pre-commit", content="x"),
            call("read", path=f"{library}/.env"),
            call("search", pattern="needle", path=str(library)),
            "Done.",
        )
        await session.run("Second")
        count = len(before["messages"])
        assert server.last["messages"][:count] == before["messages"]
        assert server.last["tools"] == before["tools"]
        assert f"Also open to you: {library}" in server.last["messages"][count + 1]["content"]

    session_id = in_session(steps)
    assert "notes.txt" in server.tool_results()[-1] and "the-secret" not in str(server.last)
    assert sorted(os.listdir(library)) == [".env", ".git", "new.txt", "notes.txt", "out"]
    assert os.listdir(library / "out") == ["late"]
    assert (library / ".git/config").read_text() == settings
    assert not (library / ".git/hooks/pre-commit").exists()

    async def resumed(session):
        server.play("Done.")
        await session.run("Third")
        assert session.added_folders == () and "closed again" in str(server.last["messages"][-2:])

    in_session(resumed, resume=session_id)


@pytest.mark.slow
@also_acp
def test_every_runtime_can_edit_there_and_is_told(agent, library):
    async def steps(session):
        agent.play("Done.")
        await session.run("First")
        session.add_folder(library)
        path = str(library / "notes.txt")
        reading = [call("Read", file_path=path)] if agent.runtime == "claude-code" else []
        agent.play(*reading, agent.edit(path, "needle", "thread"), "Done.")
        events = []
        assert (await session.run("Second", events.append)).status == "completed"
        assert not [event for event in events if getattr(event, "code", "") == "handoff"]

    in_session(steps, {"runtime": agent.runtime})
    assert (library / "notes.txt").read_text() == "thread\n"
    assert "Also open to you" in str(agent.server.last)


@pytest.mark.slow
def test_it_can_be_added_during_a_run(server, library):
    configure(**defining(server.provider()))

    async def steps(session):
        def listen(event):
            if event.type == "tool_finished":
                session.add_folder(library)

        server.play(bash(f"touch '{library}/early'"), bash(f"touch '{library}/late'"), "Done.")
        await session.run("Work", listen)

    in_session(steps)
    assert sorted(os.listdir(library)) == ["late", "notes.txt"]


@pytest.mark.slow
def test_the_home_folder_opens_without_the_users_settings(server, home):
    file = configure(**defining(server.provider()))
    settings = file.read_text()

    async def steps(session):
        server.play(bash("true"), "Done.")
        await session.run("First")
        session.add_folder("~")
        server.play(bash(f"touch ~/made; cat {file}; echo x > {file}; echo x > ~/.netrc"), "Done.")
        await session.run("Second")

    in_session(steps)
    assert file.read_text() == settings and "customProviders" not in server.tool_results()[-1]
    assert sorted(os.listdir(home)) == [".soba", "made"]


def test_a_folder_that_cannot_be_opened_changes_nothing(server, library, home, monkeypatch):
    configure(**defining(server.provider()), denyPaths=["~/diary"])
    for name in (".ssh", "diary", "bin"):
        (home / name).mkdir()
    (home / "bin/git").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    refused = {
        library / "missing": "is not a folder",
        library / "notes.txt": "is not a folder",
        "~/.ssh": "may hold credentials",
        "~/.soba": "may hold credentials",
        "~/diary": "`denyPaths` covers",
        "~/bin": "holds the git",
    }

    async def steps(session):
        for path, cause in refused.items():
            with pytest.raises(ConfigError, match=cause):
                session.add_folder(path)
        session.add_folder(".")
        assert session.added_folders == () and session._session_tools.workspace.temp.is_dir()

    in_session(steps, {"permissions": "full"})
