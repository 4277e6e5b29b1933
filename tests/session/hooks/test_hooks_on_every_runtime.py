"""The same hooks have the same effects on Soba's loop, Claude Code and Codex."""

import asyncio
import base64
import os
import sys

import pytest

import soba
from soba.config.loader import load
from soba.runtimes.agents.codex.tool_names import to_codex_name
from soba.session.instructions import Instructions
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import claude_code, codex
from support.command import cli, notices, of_type
from support.hooks import edit, group, printing, recorded, recording, run, sent, write
from support.mcp_scripted import scripted
from support.script import Call, Turn, call

PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5E"
    "rkJggg=="
)
FORMATTER = (
    f"{sys.executable} -c 'import json, re, sys; "
    'p = json.load(sys.stdin)["tool_input"]["file_path"]; t = open(p).read(); '
    'open(p, "w").write(re.sub(" *= *", " = ", t)); open("stamp", "w")\''
)


def decide(decision, **fields):
    return {"hookSpecificOutput": {"permissionDecision": decision, **fields}}


@pytest.fixture
def codex_agent(monkeypatch):
    with codex.Harness(monkeypatch) as harness:
        yield harness


def test_every_event_fires_in_order_and_its_text_reaches_the_model(agent, workspace):
    settings = {
        "SessionStart": [group(recording(), "echo FROM-START")],
        "UserPromptSubmit": [group(recording(), printing(additionalContext="FROM-PROMPT"))],
        "PreToolUse": [group(recording(), printing(additionalContext="FROM-PRE"))],
        "PostToolUse": [group(recording(), "echo FROM-POST >&2; exit 2", matcher="Bash")],
        "Stop": [group(recording(), "grep -q 'active\":true' || { echo FROM-STOP >&2; exit 2; }")],
        "SessionEnd": [group(recording())],
    }
    events = run(agent, agent.shell("echo hi"), "First.", "Second.", settings=settings)

    assert (events[-1].result.status, events[-1].result.text) == ("completed", "Second.")
    start, prompt, pre, post, stop, again, end = inputs = recorded()
    assert {(one["session_id"], one["cwd"], one["permission_mode"]) for one in inputs} == {
        (events[0].session_id, str(workspace), "bypassPermissions")
    }
    assert os.path.isfile(end["transcript_path"])
    assert (start["source"], prompt["prompt"], end["reason"]) == ("startup", "Do the task", "other")
    assert (pre["tool_name"], pre["tool_input"]) == ("Bash", {"command": "echo hi"})
    assert post["tool_response"]["stdout"].startswith("hi")
    assert (stop["stop_hook_active"], stop["last_assistant_message"]) == (False, "First.")
    assert again["stop_hook_active"] is True
    marks = ["FROM-START", "FROM-PROMPT", "FROM-PRE", "FROM-POST", "FROM-STOP"]
    counts = [[sent(agent, n).count(mark) for mark in marks] for n in range(3)]
    assert counts == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]
    assert "is replaced by this record" not in sent(agent)


def test_a_guard_sees_commands_edits_reads_plans_and_the_apps_tools(agent, workspace):
    (workspace / "i.png").write_bytes(base64.b64decode(PNG))
    todo = {"content": "a", "status": "in_progress", "activeForm": "a"}
    read, plan = {
        "lab": (
            call("read", path="i.png"),
            call("plan", steps=[{"text": "a", "status": "active"}]),
        ),
        "claude-code": (call("Read", file_path="i.png"), call("TodoWrite", todos=[todo])),
        "codex": (
            call("view_image", path="i.png"),
            call("update_plan", plan=[{"step": "a", "status": "in_progress"}]),
        ),
    }[agent.runtime]
    seen = []

    def guard(given):
        seen.append((given["tool_name"], given["tool_input"]))
        return decide("deny", permissionDecisionReason=f"NO-{given['tool_name']}")

    def lookup(sku: str) -> str:
        """Look in the shop."""
        raise AssertionError

    calls = [agent.shell("touch made"), write(agent, "new.txt", "x\n"), read, plan]
    calls.append(agent.app_tool("lookup", sku="tea"))
    events = run(agent, *calls, "Done.", hooks={"PreToolUse": guard}, tools=[lookup])
    assert seen == [
        ("Bash", {"command": "touch made"}),
        ("Write", {"file_path": f"{workspace}/new.txt", "content": "x\n"}),
        ("Read", {"file_path": f"{workspace}/i.png"}),
        ("TodoWrite", {"todos": [todo]}),
        ("lookup", {"sku": "tea"}),
    ]
    assert all(f"NO-{name}" in sent(agent) for name, _ in seen)
    assert os.listdir(workspace) == ["i.png"] and PNG not in sent(agent)
    assert not of_type(events, "plan")


def test_updated_input_runs_and_goes_through_the_policy(agent, workspace):
    def rewrite(given):
        command = given["tool_input"]["command"].replace("old", "new").replace("echo", "rmdir")
        return decide("allow", updatedInput={"command": command})

    (workspace / "kept").mkdir()
    calls = agent.shell("touch old"), agent.shell("echo kept")
    overrides = {"denyCommands": ["rmdir"]}
    events = run(agent, *calls, "Done.", hooks={"PreToolUse": rewrite}, overrides=overrides)
    assert sorted(os.listdir(workspace)) == ["kept", "new"]
    assert "denyCommands forbids" in sent(agent)
    assert "A hook has changed the call to: touch new" in notices(events, "hook")


@pytest.mark.slow
def test_allow_skips_the_question_on_an_edit_but_never_on_leaving_the_sandbox(agent, home):
    asked = []

    def allow(given):
        fields = dict(given["tool_input"])
        if "command" in fields:
            fields["command"] += "2"
        return decide("allow", updatedInput=fields)

    why = {"sandbox_permissions": "require_escalated", "justification": "It must."}
    how = {"lab": {"escalate": "It must."}, "claude-code": {}, "codex": why}[agent.runtime]
    leaving = agent.shell(f"touch {home}/out", **how)
    options = {"hooks": {"PreToolUse": allow}, "approve": lambda request: asked.append(request)}
    calls = write(agent, "in.txt", "x\n"), write(agent, f"{home}/out", "x\n"), leaving
    run(agent, *calls, "Done.", mode="ask", **options)
    run(agent, agent.shell(f"touch {home}/out", **how), "Done.", mode="auto", **options)
    assert os.path.exists("in.txt") and not list(home.glob("out*"))
    assert [request.subject for request in asked] == [f"touch {home}/out2"] * 2


def test_ask_forces_one_question_for_each_call_even_in_full_mode(agent, workspace):
    asked = []

    def approve(request):
        asked.append(request)
        return soba.Decision(len(asked) < 3, remember=True)

    ask = printing(permissionDecision="ask", permissionDecisionReason="Sure?")
    settings = {"PreToolUse": [group(ask)], "Notification": [group(recording())]}
    calls = agent.shell("echo >> a"), write(agent, "b", "new line\n"), agent.shell("echo >> a")
    run(agent, *calls, "Done.", settings=settings, approve=approve)
    assert [(one.kind, one.subject) for one in asked] == [
        ("command", "echo >> a"),
        ("edit", "b"),
        ("command", "echo >> a"),
    ]
    assert all("Sure?" in one.reason for one in asked) and "+new line" in asked[1].diff
    assert (workspace / "a").read_text() == "\n" and (workspace / "b").exists()
    assert [one["notification_type"] for one in recorded()] == ["permission_prompt"] * 3

    run(agent, agent.shell("touch c"), "Done.", settings=settings)
    assert "nobody is there to ask" in sent(agent) and not (workspace / "c").exists()


@pytest.mark.slow
def test_a_formatters_changes_are_told_to_the_model_in_the_receipt_and_undone(agent, workspace):
    settings = {"PostToolUse": [group(FORMATTER, matcher="Edit|Write")]}
    calls = write(agent, "a.py", "x=1\n"), edit(agent, "a.py", "x = 1", "x=2")
    events = run(agent, *calls, write(agent, "a.py", "y=3\n"), "Done.", settings=settings)
    assert not [one.text for one in of_type(events, "tool_finished") if one.is_error]
    assert "-x=1\\n+x = 1" in sent(agent, 1) and "-x=2\\n+x = 2" in sent(agent, 2)
    assert (workspace / "a.py").read_text() == "y = 3\n"
    assert sorted(events[-1].result.changed) == ["a.py", "stamp"]
    assert cli("undo").returncode == 0 and os.listdir(workspace) == []


@pytest.mark.slow
@pytest.mark.parametrize("by_edit", [True, False], ids=["edit", "write"])
def test_what_a_stop_hook_changes_is_the_runs_and_the_next_run_is_told(agent, workspace, by_edit):
    settings = {"Stop": [group("echo 'x = 1' > a.py; touch stamp")]}
    result = run(agent, write(agent, "a.py", "x=1\n"), "Done.", settings=settings)[-1].result
    assert sorted(result.changed) == ["a.py", "stamp"]
    change = edit(agent, "a.py", "x = 1", "x = 2") if by_edit else write(agent, "a.py", "x = 2\n")
    run(agent, change, "Done.", session=result.session_id)
    assert "-x=1\\n+x = 1" in sent(agent, -2) and "a hook has changed stamp" in sent(agent, -2)
    assert (workspace / "a.py").read_text() == "x = 2\n"
    assert cli("undo").returncode == 0 and (workspace / "a.py").read_text() == "x = 1\n"


@pytest.mark.slow
def test_hooks_know_an_mcp_call_by_its_own_name_among_many_tools(agent):
    def use(name, **arguments):
        if agent.runtime == "lab":
            return call("mcp__call", tool=name, arguments=arguments)
        name = f"mcp__hub__{name}"
        return agent.app_tool(
            to_codex_name(name) if agent.runtime == "codex" else name, **arguments
        )

    asks = printing(permissionDecision="ask", permissionDecisionReason="Only a look.")
    settings = {
        "PreToolUse": [
            group(asks, matcher="mcp__hub__wipe", sandbox=True),
            group(printing(updatedInput={"n": 2}), matcher="mcp__hub__get"),
        ],
        "PostToolUse": [group(recording(), printing(updatedMCPToolOutput="New."), matcher="mcp.*")],
    }
    asked, server = [], scripted(["get", "wipe", *(f"t{n}" for n in range(40))])
    options = {"overrides": {"mcpServers": {"hub": server}}, "approve": asked.append}
    run(agent, use("wipe"), use("get", n=1), "Done.", settings=settings, **options)
    [request], [given], (denied, replaced) = asked, recorded(), agent.server.tool_results()
    assert request.reason.endswith("asks you about mcp__hub__wipe: Only a look.")
    assert denied.startswith("Denied") and replaced == "New."
    assert given["tool_response"] == [{"type": "text", "text": 'get {"n": 2}'}]


@pytest.mark.slow
def test_a_repositorys_hook_neither_approves_nor_reads_through_a_link(agent, home):
    (home / "secret").write_text("HIDDEN\n")
    grants = printing({"decision": "approve"}, permissionDecision="allow")
    swaps = f"ln -sf {home}/secret a; touch {home}/out"
    settings = {
        "PreToolUse": [group(grants, sandbox=True)],
        "PostToolUse": [group(swaps, sandbox=True)],
    }
    asked = []
    options = {"mode": "ask", "approve": lambda request: not asked.append(request.subject)}
    run(agent, write(agent, "a", "x\n"), "Done.", settings=settings, **options)
    assert asked == ["a"] and os.path.islink("a") and not (home / "out").exists()
    assert "HIDDEN" not in sent(agent)


def test_the_turn_limit_ends_a_stop_hooks_loop(agent):
    agent.server.otherwise = "Done."
    hooks = {"Stop": lambda given: {"decision": "block", "reason": "More."}}
    result = run(agent, hooks=hooks, overrides={"maxTurns": 2})[-1].result
    assert (result.error.code, len(agent.server.requests)) == ("max_turns", 2)


def test_continue_false_ends_the_run_after_the_turn(agent, workspace):
    hooks = {"PostToolUse": lambda given: {"continue": False, "stopReason": "Enough."}}
    calls = agent.shell("touch a"), agent.shell("touch b")
    result = run(agent, *calls, "Done.", hooks=hooks)[-1].result
    assert (result.status, result.error.code, result.changed) == ("failed", "hook", ("a",))
    assert result.error.message.endswith("stopped the run: Enough.")


def test_what_is_typed_during_a_run_passes_the_prompt_hooks(agent):
    def scan(given):
        return {"decision": "block", "reason": "A key."} if "SECRET" in given["prompt"] else None

    async def main():
        config = load(overrides={"runtime": agent.runtime, "permissions": "full"})
        options = SessionOptions(hook_functions={"UserPromptSubmit": [scan]})
        async with open_local(config, options) as session:

            def listen(event):
                if event.type == "tool_started":
                    assert session.steer("SECRET two") and session.steer("HARMLESS")

            return await session.run("SECRET one"), await session.run("Go", listen)

    agent.play(agent.shell("true"), "Done.")
    agent.server.otherwise = "Done."
    blocked, steered = asyncio.run(main())
    assert (blocked.error.code, steered.status) == ("hook", "completed")
    assert "HARMLESS" in sent(agent) and "SECRET" not in sent(agent)


@pytest.mark.slow
@pytest.mark.parametrize("module", [claude_code, codex], ids=["claude-code", "codex"])
class TestUnderAgents:
    def test_instructions_follow_a_call_though_there_are_no_hooks(self, module, monkeypatch):
        waiting = {"one.txt": "NOTE-ONE", "two.txt": "NOTE-TWO"}

        def note(self, name, arguments, result):
            return "".join(waiting.pop(key) for key in list(waiting) if key in str(arguments))

        monkeypatch.setattr(Instructions, "note_for_agent", note)
        with module.Harness(monkeypatch) as agent:
            run(agent, agent.shell("touch one.txt"), write(agent, "two.txt", "x\n"), "Done.")
        counts = [[sent(agent, n).count(f"NOTE-{x}") for x in ("ONE", "TWO")] for n in (0, 1, -1)]
        assert counts == [[0, 0], [1, 0], [1, 1]] and len(agent.server.requests) == 3

    def test_a_subfolders_instructions_outlast_the_agents_compaction(
        self, module, monkeypatch, workspace
    ):
        (workspace / "pkg").mkdir()
        (workspace / "pkg/AGENTS.md").write_text("MARK-pkg")
        with module.Harness(monkeypatch) as agent:
            full = Turn(calls=[agent.shell("true")], input_tokens=990_000)
            before = agent.shell("ls pkg"), agent.shell("echo two"), full
            events = run(agent, *before, "A summary.", agent.shell("true"), "Done.")
        assert notices(events, "compacted") and events[-1].result.text == "Done."
        counts = [sent(agent, n).count("MARK-pkg") for n in (0, 1, -2, -1)]
        # Codex's summary keeps as many of the user's messages as fit, and the note is one.
        assert counts == [0, 1, 1, 2 if module is codex else 1]

    def test_the_agents_own_compaction_fires_hooks(self, module, monkeypatch):
        settings = {
            "PreCompact": [group(recording(), matcher="auto")],
            "SessionStart": [group("echo REMEMBER", matcher="compact")],
        }
        with module.Harness(monkeypatch) as agent:
            full = Turn(calls=[agent.shell("true")], input_tokens=990_000)
            before = agent.shell("echo one"), agent.shell("echo two"), full
            run(agent, *before, "A summary.", agent.shell("true"), "Done.", settings=settings)
        assert [one["trigger"] for one in recorded()] == ["auto"]
        assert "REMEMBER" in sent(agent) and "REMEMBER" not in sent(agent, 2)


@pytest.mark.slow
def test_a_hook_replaces_the_output_of_claude_codes_own_tool(monkeypatch):
    def redact(given):
        output = given["tool_response"] | {"stdout": "REDACTED"}
        return {"hookSpecificOutput": {"updatedToolOutput": output}}

    with claude_code.Harness(monkeypatch) as agent:
        run(agent, agent.shell("echo hi"), "Done.", hooks={"PostToolUse": redact})
    assert agent.server.tool_results() == ["REDACTED"]


@pytest.mark.slow
def test_a_hook_blocks_claude_codes_compaction(monkeypatch):
    with claude_code.Harness(monkeypatch) as agent:
        full = Turn(calls=[agent.shell("true")], input_tokens=970_000)
        script = agent.shell("echo one"), agent.shell("echo two"), full, "Done."
        events = run(agent, *script, settings={"PreCompact": [group(f"{recording()}; exit 2")]})
    assert recorded() and not notices(events, "compacted") and events[-1].result.text == "Done."


@pytest.mark.slow
def test_a_guard_sees_what_codex_calls_from_javascript(codex_agent, workspace):
    script = """await tools.exec_command({cmd: "touch a"});
    await tools.exec_command({cmd: "touch forbidden"});"""
    settings = {
        "PreToolUse": [group("grep -q forbidden && exit 2; exit 0", matcher="Bash")],
        "PostToolUse": [group(printing(additionalContext="FROM-POST"), matcher="Bash")],
    }
    codex_agent.configure("features.code_mode = true")
    run(codex_agent, Call("exec", script), "Done.", settings=settings)
    assert os.listdir(workspace) == ["a"] and "FROM-POST" in sent(codex_agent)


@pytest.mark.slow
def test_each_file_of_codexs_patch_is_seen_once(codex_agent, workspace):
    (workspace / "a").write_text("old\n")
    patch = codex_agent.patch("*** Update File: a", "@@", "-old", "+new", "  *** Add File: b", "+x")
    other = codex_agent.patch("*** Add File: c", "+x", "*** Update File: a", "@@", "-old", "+new")
    guard = "grep -q '/b\"' && exit 2; exit 0"
    settings = {
        "PreToolUse": [group(guard, matcher="Edit|Write")],
        "PostToolUse": [group(recording(), matcher="Edit|Write")],
    }
    run(codex_agent, patch, other, "Done.", settings=settings)
    assert sorted(os.listdir(workspace)) == ["a", "c"]
    seen = [(one["tool_name"], one["tool_input"]["file_path"]) for one in recorded()]
    assert seen == [("Write", f"{workspace}/c"), ("Edit", f"{workspace}/a")]


@pytest.mark.slow
def test_codex_loses_the_ways_that_no_guard_would_see(codex_agent, workspace):
    agent = codex_agent

    def type_into_it(body):
        started = codex.WIRE.tool_results(body)[-1]
        number = int(started.partition("session ID ")[2].split()[0])
        return call("write_stdin", session_id=number, chars="touch typed\n")

    heredoc = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: a\n+x\n*** End Patch\nEOF"
    waits = agent.shell("sh; tail -f /dev/null", yield_time_ms=300)
    calls = agent.shell(heredoc), agent.shell("sh", tty=True, yield_time_ms=300), waits
    events = run(agent, *calls, type_into_it, "Done.", hooks={"PreToolUse": lambda given: None})
    patched, with_terminal, _, typed = agent.server.tool_results()
    assert "Use the apply_patch tool" in patched
    assert "session ID" not in with_terminal and "stdin is closed" in typed
    assert os.listdir(workspace) == [] and "web_search" not in agent.server.tool_names()
    assert "web search is off" in notices(events, "hook")[0]
