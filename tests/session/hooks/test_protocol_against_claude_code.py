"""The same scripts get the same input, and have the same effects, under Claude Code and Soba."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import claude_code, own_loop
from support.command import write_json
from support.hooks import group, printing, recorded, recording, run
from support.script import call

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, sys

given = json.load(sys.stdin)
event, fields = given["hook_event_name"], given.get("tool_input", {})
assert os.environ["CLAUDE_PROJECT_DIR"] == os.getcwd() == given["cwd"]


def answer(**more):
    print(json.dumps({"hookSpecificOutput": {"hookEventName": event, **more}}))


if event == "SessionStart":
    print("MARK-start")
elif event == "UserPromptSubmit":
    answer(additionalContext="MARK-prompt")
elif event == "Stop" and not given["stop_hook_active"]:
    print(json.dumps({"decision": "block", "reason": "MARK-stop"}))
elif event == "PostToolUse" and given["tool_name"] == "Write":
    with open(fields["file_path"], "a") as file:
        file.write("formatted\\n")
    print("MARK-unseen")
elif event == "PostToolUse" and given["tool_name"] == "Edit":
    print("MARK-lint", file=sys.stderr)
    sys.exit(2)
elif event == "PreToolUse":
    command = fields.get("command", "")
    if "by-exit" in command:
        print("MARK-exit", file=sys.stderr)
        sys.exit(2)
    if "by-json" in command:
        answer(permissionDecision="deny", permissionDecisionReason="MARK-deny")
    elif "by-decision" in command:
        print(json.dumps({"decision": "block", "reason": "MARK-decision"}))
    elif "asks" in command:
        answer(permissionDecision="ask", permissionDecisionReason="Sure?")
    elif "before" in command:
        answer(permissionDecision="allow", updatedInput={"command": "touch after"})
    elif given["tool_name"] == "Read":
        answer(additionalContext="MARK-read")
"""
MARKS = ["start", "prompt", "stop", "unseen", "lint", "exit", "deny", "decision", "read"]
COMMANDS = ["touch by-exit", "touch by-json", "touch by-decision", "touch asks", "touch before"]
COMMANDS += ["echo hi", "git --version; exit 3"]
TOOLS = ["Bash", "Read", "Edit", "Write", "Grep", "Glob", "TodoWrite"]
EVENTS = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop", "SessionEnd"]
MATCHERS = ["Edit|Write", "Edit, Write", "Wri", "^Wri", "G.*p", "write", "*"]
CONDITIONS = ["Bash(git *)", "Bash(touch after)", "Edit(*.txt)", "Read(src/**)", "Write"]


def claude_calls():
    return [
        *(call("Bash", command=command) for command in COMMANDS),
        call("Bash", command="true", timeout=5000),
        call("Write", file_path="a.txt", content="één\n"),
        call("Edit", file_path="a.txt", old_string="één", new_string="two"),
        call("Read", file_path="a.txt", offset=1, limit=5),
        call("Grep", pattern="two", glob="*.txt", output_mode="content"),
        call("Glob", pattern="*.txt"),
        call("TodoWrite", todos=[{"content": "a", "status": "completed", "activeForm": "a"}]),
    ]


def soba_calls():
    return [
        *(call("bash", command=command) for command in COMMANDS),
        call("bash", command="true", timeout=5),
        call("write", path="a.txt", content="één\n"),
        call("edit", path="a.txt", old="één", new="two"),
        call("read", path="a.txt", offset=1, limit=5),
        call("search", pattern="two", glob="*.txt"),
        call("search", glob="*.txt"),
        call("plan", steps=[{"text": "a", "status": "done"}]),
    ]


def hooks(home):
    (script := home / "hook.py").write_text(SCRIPT)
    settings = {event: [group(recording(), f"{sys.executable} {script}")] for event in EVENTS}
    for number, matcher in enumerate(MATCHERS):
        settings["PreToolUse"].append(group(f"echo >> {home}/ran/m{number}", matcher=matcher))
    for number, rule in enumerate(CONDITIONS):
        settings["PreToolUse"].append(group(f"echo >> {home}/ran/if{number}", **{"if": rule}))
    program = {"type": "command", "command": "touch", "args": ["${CLAUDE_PROJECT_DIR}/a b;"]}
    settings["SessionStart"].append({"matcher": "startup", "hooks": [program]})
    settings["SessionStart"].append(group(printing({"continue": False}), matcher="resume"))
    (home / "ran").mkdir()
    return settings


def take_outcome(agent, home, workspace):
    """What the hooks were given and what came of them, leaving everything as it was before."""
    request = json.dumps(agent.server.last)
    outcome = {
        "inputs": recorded(),
        "files": {path.name: path.read_text() for path in workspace.iterdir()},
        "ran": {path.name: len(path.read_text()) for path in (home / "ran").iterdir()},
        "marks": [mark for mark in MARKS if f"MARK-{mark}" in request],
        "requests": len(agent.server.requests),
    }
    for path in (*workspace.iterdir(), home / "inputs"):
        path.unlink()
    shutil.rmtree(home / "ran")
    return outcome


def comparable(given):
    varying = ("session_id", "transcript_path", "tool_use_id", "permission_mode", "tool_response")
    return {name: type(value) if name in varying else value for name, value in given.items()}


@pytest.mark.parametrize("module", [own_loop, claude_code], ids=["own-loop", "claude-code"])
def test_the_same_scripts_under_claude_code_itself(module, monkeypatch, home, workspace):
    with claude_code.Harness(monkeypatch) as real:
        settings = {"hooks": hooks(home), "permissions": {"allow": TOOLS}}
        file = write_json(home / ".claude/settings.json", settings)
        real.play(*claude_calls(), "First.", "Second.")
        command = ["claude", "-p", f"--tools={','.join(TOOLS)}", "--permission-mode=manual"]
        environment = os.environ | {"CLAUDE_CODE_ENABLE_TASKS": "0"}
        subprocess.run(command, input=b"Do the task", env=environment, check=True, timeout=200)
        file.unlink()
    theirs = take_outcome(real, home, workspace)
    with module.Harness(monkeypatch) as agent:
        calls = soba_calls() if module is own_loop else claude_calls()
        run(agent, *calls, "First.", "Second.", settings=hooks(home))
    ours = take_outcome(agent, home, workspace)

    assert theirs["files"] == {"a b;": "", "after": "", "a.txt": "two\nformatted\n"}
    assert theirs["marks"] == [mark for mark in MARKS if mark != "unseen"]
    inputs = zip(ours.pop("inputs"), theirs.pop("inputs"), strict=True)
    assert ours == theirs
    only_theirs = set()
    for our, their in inputs:
        shared = our.keys() & their.keys()
        assert our.keys() - shared <= {"permission_mode"}
        assert comparable({n: our[n] for n in shared}) == comparable({n: their[n] for n in shared})
        only_theirs |= their.keys() - shared
        if our.get("tool_input") == {"command": "echo hi"} and "tool_response" in our:
            assert our["tool_response"]["stdout"].strip() == their["tool_response"]["stdout"]
    assert only_theirs <= {
        *("prompt_id", "effort", "model", "context_window", "duration_ms"),
        *("background_tasks", "session_crons"),
    }
