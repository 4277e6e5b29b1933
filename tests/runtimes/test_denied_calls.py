"""`tool_finished.denied` tells a refusal from a failure in the same way under every runtime."""

import asyncio

import pytest

import soba
from support import own_loop
from support.command import of_type
from support.every_runtime import agent as agent
from support.every_runtime import also_acp
from support.hooks import edit, group, run, write
from support.hosts import site
from support.script import call

pytestmark = pytest.mark.slow


def outcomes(events):
    """How each call ended, as a reader of the JSON sees it."""
    found = []
    for event in of_type(events, "tool_finished"):
        fields = event.to_dict()
        marks = [name for name in ("is_error", "denied", "skipped") if fields.get(name)]
        found.append(" ".join(marks) or "ok")
    return found


DENIED, FAILED = "is_error denied", "is_error"


@also_acp
def test_the_users_no_is_a_denial_and_a_commands_failure_is_not(agent):
    script = [agent.shell(command) for command in ("touch yes", "touch no", "touch yes; exit 3")]
    script += [write(agent, "no.txt", "text\n"), "Done."]
    events = run(agent, *script, mode="ask", approve=lambda request: "yes" in request.subject)
    assert outcomes(events) == ["ok", DENIED, FAILED, DENIED]


def test_a_question_that_nobody_is_there_to_answer(agent):
    assert outcomes(run(agent, agent.shell("touch no"), "Done.", mode="ask")) == [DENIED]


@also_acp
def test_read_only_mode(agent):
    events = run(agent, write(agent, "new.txt", "text\n"), "Done.", mode="read-only")
    assert outcomes(events) == [DENIED]


def test_denied_commands_denied_paths_and_a_path_outside_the_folder(agent, workspace, home):
    (workspace / "secret.txt").write_text("old\n")
    script = [
        agent.shell("git push"),
        edit(agent, "secret.txt", "old", "new"),
        write(agent, str(home / "outside.txt"), "text\n"),
    ]
    if agent.runtime == "claude-code":
        script.append(call("Read", file_path=str(workspace / "secret.txt")))
    elif agent.runtime == "lab":
        script.append(call("read", path="secret.txt"))
    rules = {"denyCommands": ["git push"], "denyPaths": ["secret.txt"]}
    events = run(agent, *script, "Done.", mode="auto", overrides=rules, approve=lambda _: True)
    assert outcomes(events) == [DENIED] * len(script)


@also_acp
def test_a_hook_denies_the_agents_tools_and_the_apps(agent):
    def lookup(order: int):
        """Find an order."""

    hooks = {"PreToolUse": [group("echo Not today >&2; exit 2")]}
    script = agent.shell("touch no"), agent.app_tool("lookup", order=7), "Done."
    assert outcomes(run(agent, *script, settings=hooks, tools=[lookup])) == [DENIED, DENIED]


def test_an_app_tools_error_is_a_failure_whatever_it_says(agent):
    def lookup(order: int):
        """Find an order."""
        raise soba.ToolError("Denied, so nothing was done.")

    events = run(agent, agent.app_tool("lookup", order=7), "Done.", tools=[lookup])
    assert outcomes(events) == [FAILED]


@pytest.mark.parametrize(("act", "outcome"), [("cancel", FAILED), ("steer", "is_error skipped")])
@also_acp
def test_a_call_that_is_cancelled_or_skipped_at_its_question(agent, act, outcome):
    events = []

    async def main():
        async def approve(request):
            if act == "cancel":
                session.cancel()
                return False
            session.steer("Leave that.")
            return True

        overrides = {"runtime": agent.runtime, "permissions": "ask"}
        async with soba.open_session(overrides=overrides, approve=approve) as session:
            await session.run("Do the task", on_event=events.append)

    agent.play(agent.shell("touch no"), "Done.")
    asyncio.run(main())
    assert outcomes(events) == [outcome]


@pytest.mark.parametrize("tool", ["shell", "write"])
def test_a_call_whose_question_is_open_at_a_cancel_is_reported_as_not_run(agent, workspace, tool):
    events = []

    async def main():
        async def approve(request):
            session.cancel()
            await asyncio.Event().wait()

        overrides = {"runtime": agent.runtime, "permissions": "ask"}
        async with soba.open_session(overrides=overrides, approve=approve) as session:
            await session.run("Do the task", on_event=events.append)

    agent.play(agent.shell("touch no") if tool == "shell" else write(agent, "no", "text\n"))
    asyncio.run(main())
    (finished,) = of_type(events, "tool_finished")
    assert finished.text == "Not run: the run was interrupted first."
    assert not (workspace / "no").exists()


@pytest.mark.parametrize("agent", [own_loop], indirect=True)
def test_a_command_that_ran_and_was_refused_a_connection(agent, tmp_path):
    with site(tmp_path) as web:
        command = agent.shell(f"curl -fsS http://{web.entry}/")
        events = run(agent, command, "Done.", mode="auto", approve=lambda _: False)
    assert [event.allowed for event in of_type(events, "approval_resolved")] == [False]
    assert outcomes(events) == [FAILED]
