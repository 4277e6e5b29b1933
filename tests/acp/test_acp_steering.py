"""Plans, questions, rewinds, forks, reviews and names, as an editor gets them."""

import asyncio
import json
import subprocess

import pytest
from acp import schema

from soba.config.home import find_home
from support.editor import in_a_loop, refused, started
from support.prompt_commands import command, last_task
from support.script import bash, call
from support.subagents import task

pytestmark = pytest.mark.slow

WRITE = call("write", path="new.txt", content="x")
QUESTION = call("ask_user", question="Which store?", options=["SQLite", "Redis"])


@in_a_loop
async def test_a_plan_is_carried_out_once_it_is_approved(soba, server, workspace):
    async with started(*soba.flags) as editor:
        session = await editor.open(workspace)
        await editor.agent.set_session_mode(session_id=session, mode_id="plan")
        server.play(WRITE, "Plan one.", QUESTION, "Plan two.", WRITE, "Done.")
        editor.answers = ["reject_once"]
        assert await editor.ask(session, "Add it") == "end_turn"
        assert editor.questions[0].kind == "switch_mode" and not (workspace / "new.txt").exists()

        editor.answers = ["1", "approve"]
        assert await editor.ask(session, "Think again") == "end_turn"
        assert "Redis" in server.tool_results()[1] and (workspace / "new.txt").exists()
        assert editor.of("current_mode_update")[-1]["currentModeId"] == "auto"
        assert len({json.dumps(request["tools"]) for request in server.requests}) == 1

        asked = asyncio.Event()

        async def never_answer(**_):
            asked.set()
            await asyncio.Future()

        editor.answer_permission = never_answer
        server.play("Plan three.")
        waiting = asyncio.create_task(editor.ask(session, "/plan Remove it"))
        await asked.wait()
        await editor.agent.cancel(session_id=session)
        assert await waiting == "cancelled"


@in_a_loop
async def test_an_editor_with_forms_takes_an_answer_in_the_users_words(soba, server, workspace):
    forms = schema.ElicitationCapabilities(form=schema.ElicitationFormCapabilities())
    async with started(*soba.flags, elicitation=forms) as editor:
        server.play(QUESTION, QUESTION, "Noted.")
        editor.forms = [{"text": "Plain files"}, None]
        assert await editor.ask(await editor.open(workspace), "Choose") == "end_turn"
        typed, declined = server.tool_results()
        assert "Plain files" in typed and "SQLite" not in declined and not editor.questions


@in_a_loop
async def test_diff_review_fork_rewind_and_name(soba, server, workspace):
    subprocess.run(["git", "init", "-q"], check=True)
    async with started(*soba.flags) as editor:
        session = await editor.open(workspace)
        server.play("Hello.", bash("echo made > a.txt"), "Made.", bash("rm a.txt"), "Fine.")
        await editor.ask(session, "One")
        await editor.ask(session, "Two")
        await editor.ask(session, "/diff session")
        assert "+made" in editor.text()
        await editor.ask(session, "/review")
        assert "Fine." in editor.text() and (workspace / "a.txt").exists()

        fork = await editor.agent.fork_session(session_id=session, cwd=str(workspace))
        await editor.ask(session, "/rewind 2")
        assert "Removed: a.txt" in editor.text() and not (workspace / "a.txt").exists()
        assert (await refused(editor.ask(session, "/rewind x")))[0] == -32602
        server.otherwise = "Next."
        await editor.ask(session, "Three")
        assert "Made." not in json.dumps(server.last)
        await editor.ask(fork.session_id, "Four")
        assert "Made." in json.dumps(server.last) and "Three" not in json.dumps(server.last)

        await editor.ask(session, "/name Login")
        assert editor.of("session_info_update")[0]["title"] == "Login"
        await editor.agent.set_session_title(session_id=fork.session_id, title="Other")
        listed = await editor.agent.list_sessions(cwd=str(workspace))
        assert {"Login", "Other"} <= {one.title for one in listed.sessions}


@in_a_loop
async def test_only_the_users_own_file_takes_a_built_in_name(soba, server, workspace):
    command(".claude/commands/plan.md", "THE PROJECT'S")
    command(".claude/commands/fix.md", "FIX $ARGUMENTS")
    command(find_home().commands / "name.md", "MINE")
    async with started(*soba.flags) as editor:
        session = await editor.open(workspace)
        server.play(WRITE, "A plan.", "Done.")
        editor.answers = ["reject_once"]
        await editor.ask(session, "/Plan /fix it")
        assert "FIX it" in last_task(server) and not (workspace / "new.txt").exists()
        await editor.ask(session, "/plan")
        assert editor.of("current_mode_update")[-1]["currentModeId"] == "auto"

        await editor.ask(session, "/name Login")
        assert "MINE" in last_task(server)
        command(".claude/commands/new-one.md", "so that the list is sent again")
        await editor.ask(session, "/soba:name Login")
        assert editor.of("session_info_update")[0]["title"] == "Login"
        [listed] = editor.of("available_commands_update")
        names = {one["name"] for one in listed["availableCommands"]}
        assert {"plan", "project:plan", "name", "soba:name"} <= names


@in_a_loop
async def test_a_subagent_is_one_call_that_shows_its_steps_and_asks(soba, server, workspace):
    async with started(*soba.flags, "--permissions", "ask") as editor:
        server.play(task(), WRITE, "The child's.", "The parent's.")
        editor.answers = ["allow_once"]
        assert await editor.ask(await editor.open(workspace), "Go") == "end_turn"
        (shown,) = editor.of("tool_call")
        assert editor.questions[0].tool_call_id == shown["toolCallId"]
        assert "Sub-agent general: Edits ask first" in str(editor.questions[0])
        assert "write new.txt" in str(editor.of("tool_call_update"))
        assert "The child's." not in editor.text() and (workspace / "new.txt").exists()
