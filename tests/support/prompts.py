"""Looking at what Soba's own loop tells a model, and making git repositories for it to describe."""

import asyncio
import subprocess

from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions


def git(*arguments, cwd="."):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def repository(folder, *options, files=("a.txt",)):
    """Make `folder` a repository with one commit on `main`."""
    folder.mkdir(exist_ok=True)
    git("init", "-b", "main", *options, cwd=folder)
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("one\n")
    git("add", "-A", cwd=folder)
    git("commit", "-m", "First", cwd=folder)
    return folder


def in_session(soba, work, workspace=".", overrides=None, **options):
    """Await `work(session)` in a session as a front end opens it."""

    async def main():
        config = load(workspace, **soba.options(overrides))
        async with open_local(config, SessionOptions(**options)) as session:
            return await work(session)

    soba.server.otherwise = "Done."
    return asyncio.run(main())


def system_prompt(server):
    return server.last["messages"][0]["content"]


def first_prompt(soba, workspace=".", overrides=None, **options):
    """The system prompt of a new session."""
    result = in_session(soba, lambda session: session.run("Hi"), workspace, overrides, **options)
    assert result.status == "completed", result.error
    return system_prompt(soba.server)
