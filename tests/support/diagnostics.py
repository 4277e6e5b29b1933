"""Making changes to files, and reading what their results say about errors."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

from soba.config.loader import load
from soba.core.secrets import Secrets
from soba.session.session_tools import SessionTools
from soba.tools.diagnostics import Diagnostics, FileChange
from support.script import call


def scripted_server(*arguments, extension=".x"):
    """The setting for tests/support/language_server.py."""
    program = str(Path(__file__).with_name("language_server.py"))
    args = ["-IS", program, *map(str, arguments)]
    return {
        "languageServers": {
            "lab": {"command": sys.executable, "args": args, "extensions": [extension]}
        }
    }


def write(path, content):
    return call("write", path=path, content=content)


def edit(path, old, new):
    return call("edit", path=path, old=old, new=new)


def reports(results):
    """What each result says after its summary."""
    return [result.partition("\n")[2] for result in results]


def create(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@asynccontextmanager
async def changing(settings):
    """Yield a function that changes several files at once, as a patch does, and gives the report.

    It takes each file's new text, or None to delete it, and the old names of those that move.
    """
    config = load(".", overrides=settings)
    tools = SessionTools(config, Secrets(()), (), (), (), print)
    diagnostics = Diagnostics(tools.permissions, config.settings, tools.shell, print)

    async def change(texts, moves=None):
        changes = []
        for name, text in texts.items():
            origin = Path((moves or {}).get(name, name)).absolute()
            target = Path(name).absolute()
            before = origin.read_bytes() if origin.exists() else None
            after = None if text is None else text.encode()
            changes.append(FileChange(target, before, after, None if origin == target else origin))
        baseline = await diagnostics.before_change(changes)
        for name, text in texts.items():
            Path(name).unlink() if text is None else create({name: text})
        return await diagnostics.after_change(baseline)

    try:
        yield change
    finally:
        await diagnostics.aclose()
        await tools.aclose()
