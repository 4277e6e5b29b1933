"""What the model is told of its mode and tools, and how it learns of later changes."""

import datetime
import itertools
import json
import re
import types

import pytest

from soba.core.protocols import ToolSpec
from soba.session import session_prompt
from support import codex, ollama_chat
from support.command import cli, defining
from support.prompts import first_prompt, git, in_session, repository, system_prompt
from support.script import Fail, call
from support.server import ModelServer
from support.subagents import define, task

SANDBOXED = "Commands are sandboxed: no network, and writes only to"
PROXIED = SANDBOXED.replace(
    "no network", "network only through the preset proxy (the user is asked about new hosts)"
)
READS = "You can read outside the workspace, except credentials."
LIMITED = "File tools are limited to the workspace."


class AppTool:
    read_only = True

    def __init__(self, name):
        self.spec = ToolSpec(name, "The app's.", {"type": "object", "properties": {}})


def mode_line(prompt):
    return re.search(r"^Mode: (.*)", prompt, re.MULTILINE)[1]


def said(server):
    return [message["content"] for message in server.last["messages"] if message["role"] == "user"]


def assert_each_extends_the_last(server):
    for earlier, later in itertools.pairwise(server.requests):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
        assert later["tools"] == earlier["tools"]


@pytest.mark.parametrize(
    ("mode", "sandbox", "access", "wanted"),
    [
        ("auto", "", None, f"{PROXIED} the workspace and $TMPDIR. {READS}"),
        ("auto", "landlock", None, f"{SANDBOXED} the workspace and $TMPDIR. {READS}"),
        ("full", "", None, "There is no sandbox: the network and all paths are open."),
        (
            *("read-only", "", None),
            f"Do not try to change files. {SANDBOXED} $TMPDIR. They cannot leave the sandbox. "
            + READS,
        ),
        (
            *("ask", "", None),
            f"The user is asked before edits and commands. {PROXIED} the workspace and $TMPDIR. "
            "Reading outside the workspace asks too.",
        ),
        (
            *("auto", "none", None),
            "This machine has no sandbox, so the user is asked before commands. "
            "Reading outside the workspace asks too.",
        ),
        (
            *("auto", "seatbelt", "write"),
            f"This machine has no sandbox, so commands are refused. {LIMITED}",
        ),
        (
            *("auto", "", "write"),
            f"{SANDBOXED} the workspace and $TMPDIR. They cannot leave the sandbox. "
            "Outside the workspace, only commands can read, and only system folders.",
        ),
    ],
)
def test_the_mode_and_what_is_closed(soba, monkeypatch, mode, sandbox, access, wanted):
    monkeypatch.setenv("SOBA_SANDBOX", sandbox)
    prompt = first_prompt(soba, overrides={"permissions": mode}, access=access)
    assert mode_line(prompt) == f"{mode}. {wanted}"
    assert "Command timeout: 120 s by default, 300 s at most." in prompt
    assert bool(re.search("with edit or write|send edits", prompt)) == (mode != "read-only")


def test_a_small_window_gets_fewer_facts_and_a_reminder_to_read(soba):
    prompt = first_prompt(soba, overrides={"contextWindow": 32_768})
    assert mode_line(prompt) == f"auto. {PROXIED} the workspace and $TMPDIR."
    assert "You have not seen its files yet" in prompt and "Calls run in order" not in prompt


def test_the_default_timeout_is_never_above_the_longest(soba):
    prompt = first_prompt(soba, overrides={"bashMaxTimeoutSeconds": 45})
    assert "45 s by default, 45 s at most" in prompt


def test_a_run_without_files_is_told_nothing_of_the_machine(soba, workspace):
    repository(workspace)
    prompt = first_prompt(soba, access="none")
    assert prompt.endswith("You have no access to this machine's files or shell.")
    assert not re.search(r"a\.txt|main|[Ww]orkspace|Mode|edit|[Ss]earch|tests", prompt)


def test_an_apps_tool_is_not_said_to_have_a_built_ins_limits(soba):
    prompt = first_prompt(soba, tools=[AppTool("bash")])
    assert mode_line(prompt) == f"auto. {LIMITED} The mode does not limit the app's own bash."
    assert "timeout" not in prompt


def test_only_tools_that_the_model_has_are_named(soba, server):
    define("child", tools="read, write")
    server.play(task(agent="child"))
    tools = [AppTool("apply_patch")]
    assert "with edit or apply_patch or write." in first_prompt(soba, tools=tools)
    child = server.requests[1]["messages"]
    assert "each change with write." in child[0]["content"] and len(child) == 2
    assert "Command" not in child[0]["content"]


def test_a_model_that_cannot_call_tools_is_told_of_none(soba):
    with ModelServer(ollama_chat) as server:
        server.routes |= ollama_chat.routes(scripted=["completion"])
        server.otherwise = "Done."
        soba.run(overrides=defining(server.provider()))
    assert "tools" not in server.last and not re.search("Mode|edit|Command", system_prompt(server))


def test_changes_during_a_run_are_appended_once(soba, server, workspace, monkeypatch):
    repository(workspace)
    later = types.SimpleNamespace(today=lambda: datetime.date(2099, 1, 2))

    async def work(session):
        def change(body):
            session.permissions = "full"
            git("switch", "-c", "next")
            monkeypatch.setattr(session_prompt, "datetime", types.SimpleNamespace(date=later))
            return call("write", path="b.txt", content="Not news.")

        server.play(change, call("read", path="b.txt"))
        await session.run("One")
        await session.run("Two")
        session.permissions = "auto"
        await session.run("Three")
        return session.id

    session_id = in_session(soba, work)
    assert said(server) == [
        "One",
        "[Soba: Today is 2099-01-02. Mode: full. There is no sandbox: the network and all paths "
        'are open. Git: branch "next".]',
        "Two",
        f"[Soba: Mode: auto. {PROXIED} the workspace and $TMPDIR. {READS}]",
        "Three",
    ]
    assert_each_extends_the_last(server)
    assert "Mode:" not in cli("sessions", "show", session_id).stdout


def test_leaving_read_only_or_full_tells_what_was_not_needed_before(soba, server, monkeypatch):
    monkeypatch.setenv("SOBA_SANDBOX", "none")

    async def work(session):
        await session.run("One")
        session.permissions = "auto"
        await session.run("Two")
        first, last = (body["messages"][0] for body in server.requests[-2:])
        assert first == last
        return "".join(said(server))

    assert "Change files with edit or write." in in_session(
        soba, work, overrides={"permissions": "read-only"}
    )
    assert "has no sandbox" in in_session(soba, work, overrides={"permissions": "full"})


def test_a_resumed_session_extends_its_last_request(soba, server, workspace):
    repository(workspace)
    (workspace / "AGENTS.md").write_text("Use tabs.")
    first = soba.run("Done.", prompt="One", overrides={"extraInstructions": ["Be brief."]})
    (workspace / "AGENTS.md").write_text("Use spaces.")
    (workspace / "new.txt").touch()
    git("switch", "-c", "next")
    for prompt in ("Two", "Three"):
        soba.run("Done.", prompt=prompt, session=first.session_id)
    assert_each_extends_the_last(server)
    one, note, *rest = said(server)
    assert [one, *rest] == ["One", "Two", "Three"]
    assert note.startswith(
        '[Soba: Git: branch "next". Disregard what you were told of the user\'s standing'
    )
    assert note.endswith('<project_file path="AGENTS.md">\nUse spaces.\n</project_file>')


def test_a_session_resumed_elsewhere_gets_that_workspaces_prompt(soba, server, tmp_path):
    first = soba.run("Done.")
    soba.run("Done.", session=first.session_id, workspace=repository(tmp_path / "other"))
    assert system_prompt(server).endswith("Top level at the start: a.txt")


def test_compaction_moves_the_notes_into_the_prompt(soba, server, workspace):
    async def work(session):
        server.play("word " * 3000, "word " * 3000)
        await session.run("One")
        session.permissions = "full"
        await session.run("Two")
        await session.compact()
        await session.run("Three")
        assert [words.text for words in session.capsule.said] == ["One", "Two"]
        return session.id

    session_id = in_session(soba, work)
    prompt = system_prompt(server)
    assert mode_line(prompt).startswith("full.") and "Mode:" not in "".join(said(server))
    (workspace / "new.txt").touch()
    soba.run("Done.", session=session_id, overrides={"permissions": "full"})
    assert system_prompt(server) == prompt and "Mode:" not in "".join(said(server))


def test_the_request_right_after_an_automatic_compaction_has_the_mode(soba, server):
    async def work(session):
        server.play("word " * 5000)
        await session.run("One")
        session.permissions = "full"
        await session.run("Two")
        assert session.capsule

    in_session(soba, work, overrides={"contextWindow": 12_000})
    assert mode_line(system_prompt(server)).startswith("full.") and said(server)[1:] == ["Two"]


@pytest.mark.slow
def test_an_agent_that_takes_over_gets_no_note(soba, server, monkeypatch):
    async def work(session):
        server.play(Fail(400, "No."), Fail(400, "No."))
        await session.run("One")
        session.permissions = "full"
        await session.run("Two")
        assert "Mode: full" in said(server)[1]
        await session.switch("codex", None)
        assert (await session.run("Three")).status == "completed"

    with codex.Harness(monkeypatch) as agent:
        agent.play("Done.")
        in_session(soba, work)
        sent = json.dumps(agent.server.last)
    assert "Three" in sent and "Mode: full" not in sent


@pytest.mark.slow
def test_the_first_release_opens_the_log_whole(soba, server, old_release):
    server.otherwise = "Done."
    soba("One")
    soba("-c", "--permissions", "full", "Two")
    done = soba("-c", "Three", env=old_release)
    assert done.returncode == 0 and "Skipped" not in done.stderr
    assert said(server)[-1] == "Three" and "Mode: full" in json.dumps(said(server))
