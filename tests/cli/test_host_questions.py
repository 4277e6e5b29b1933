"""A question about a host, which comes while its command prints, in each front end."""

import asyncio
import json
import os

import pytest

from support.command import configure, defining
from support.hosts import ADDRESS, site
from support.programs import need
from support.screen import Screen
from support.script import bash

pytestmark = pytest.mark.slow


@pytest.fixture
def host(tmp_path):
    (tmp_path / "page").write_text("The page.")
    with site(tmp_path) as running:
        yield running


@pytest.fixture
def file(server, host, workspace, monkeypatch):
    """The user's file. The model's first command ends once `stop` exists. Its second fetches."""
    monkeypatch.setenv("NO_PROXY", ADDRESS)
    need("curl")
    fetch = f"curl -sS http://{host.entry}/page"
    (workspace / "wait.sh").write_text(
        f"{fetch} &\nuntil [ -e stop ]; do n=$((n+1)); echo tick $n; echo >>ticks; sleep 0.05; done"
    )
    server.play(bash("sh wait.sh"), bash(f"{fetch} >fetched"), "Done.")
    return configure(**defining(server.provider()))


def check_saved(file, host, workspace):
    assert json.loads(file.read_text())["network"]["allow"] == [host.entry]
    assert (workspace / "fetched").read_text() == "The page." and len(host.requests) == 1


def ticks(workspace):
    return (workspace / "ticks").stat().st_size if (workspace / "ticks").exists() else 0


def test_the_interface(file, host, workspace):
    with Screen("-i", "Work") as ui:
        ui.until(f"A lasting answer covers connections to {host.entry}")
        ui.until("s  yes, and save this host").press("half").until("Enter: half")
        (workspace / "stop").touch()
        ui.until(r"no longer needs an answer[\s\S]*Allow this").answer("s").until("Done.")
    check_saved(file, host, workspace)


def test_the_terminal_prompt(file, host, workspace):
    with Screen("Work") as ui:
        earlier = ui.until(r"\[y/a/s/N") and ticks(workspace)
        ui.press("half").until(lambda: ticks(workspace) > earlier + 5)
        ui.until(r"why not\] half")  # the command's output has not been drawn over it
        (workspace / "stop").touch()
        ui.until(r"withdrawn[\s\S]*why not\]").enter("s").until("Done.")
    check_saved(file, host, workspace)


def test_an_editor(file, host, workspace):
    import acp

    questions, statuses = [], {}

    class Editor:
        async def session_update(self, update, **_):
            if getattr(update, "status", None):
                statuses[update.tool_call_id] = update.status

        async def request_permission(self, tool_call, options, **_):
            questions.append((tool_call, [option.option_id for option in options]))
            if len(questions) == 1:
                (workspace / "stop").touch()
                await asyncio.Event().wait()
            outcome = acp.schema.AllowedOutcome(option_id="save")
            return acp.schema.RequestPermissionResponse(outcome=outcome)

    async def main():
        async with acp.spawn_agent_process(Editor(), "soba", "acp", env=os.environ) as (agent, _):
            await agent.initialize(acp.PROTOCOL_VERSION)
            session = await agent.new_session(cwd=str(workspace))
            await agent.prompt(session.session_id, [acp.schema.TextContentBlock(text="Work")])

    asyncio.run(main())
    (withdrawn, offered), (answered, _) = questions
    assert offered == ["once", "always", "save", "reject"] and "Connect to" in withdrawn.title
    assert [statuses[call.tool_call_id] for call in (withdrawn, answered)] == [
        "failed",
        "completed",
    ]
    check_saved(file, host, workspace)
