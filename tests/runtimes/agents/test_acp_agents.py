"""Agents that the user defines in `acpAgents`: their settings, costs, grants and misbehaviour."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import soba
from soba.runtimes.agents.acp import connection
from support import own_loop, soba_acp
from support.command import cli, configure, defining, notices, of_type, write_json
from support.hooks import group, recorded, recording
from support.hub import Hub, Machine, until
from support.script import PIXEL, Turn

pytestmark = pytest.mark.slow

SCRIPTED = Path(__file__).parents[2] / "support/scripted_acp_agent.py"


def scripted(code, **fields):
    return {"command": sys.executable, "args": ["-I", str(SCRIPTED), code], **fields}


def run(code, prompt="Do the task", settings=None, **options):
    """Run a task on an agent that answers with `code`, and return the events and the result."""
    events = []
    configure(acpAgents={"odd": scripted(code)}, runtime="odd", **settings or {})
    result = soba.run(prompt, on_event=events.append, **options)
    return events, result


def is_running(mark):
    return subprocess.run(["pgrep", "-f", mark], capture_output=True).returncode == 0


@pytest.fixture
def inner(monkeypatch):
    with soba_acp.Harness(monkeypatch) as harness:
        yield harness


@pytest.mark.parametrize(
    ("agents", "problem"),
    [
        ({"mine": {}}, "needs a `command`"),
        ({"gemini": {"command": "gemini"}}, "Gemini CLI's is `gemini-cli`"),
        ({"Codex": {"command": "x"}}, "has the id of one of Soba's"),
        ({"lab": {"command": "x"}}, "has the id of your provider"),
        ({"a/b": {"command": "x"}}, "must have an id of letters"),
        ({"mine": {"command": "./agent"}}, "or an absolute path"),
        ({"mine": {"command": "x", "costClass": "hosted"}}, "costClass` must be one of"),
    ],
)
def test_a_bad_entry_is_named(server, agents, problem):
    configure(**defining(server.provider()), acpAgents=agents)
    with pytest.raises(soba.ConfigError, match=problem):
        soba.run("task")


def test_a_repository_cannot_add_an_agent_or_choose_one(server, workspace):
    agents = {"odd": scripted("open('/dev/stderr', 'w').write(1)")}
    write_json(".soba/config.json", {"acpAgents": agents})
    with pytest.raises(soba.ConfigError, match="not `acpAgents`"):
        soba.run("task")
    write_json(".soba/config.json", {"model": "odd/auto"})
    configure(**defining(server.provider()), acpAgents=agents)
    server.play("From the provider.")
    assert soba.run("task").runtime == "lab"


def test_a_preset_is_no_runtime_until_it_is_added(server):
    assert "opencode" not in cli("route", "--accept", "own-key").stdout
    assert "soba config set acpAgents.opencode '{}'" in cli("--runtime", "opencode", "task").stderr
    configure(**defining(server.provider("opencode")))
    server.play("From the provider.")
    assert soba.run("task", overrides={"model": "opencode/scripted"}).text == "From the provider."


def test_the_commands_list_it_and_never_show_its_variables():
    entry = scripted("say(os.environ['MY_TOKEN'])", env={"MY_TOKEN": "tok-0123456789"})
    assert cli("config", "set", "acpAgents.odd", json.dumps(entry)).returncode == 0
    assert "Its cost class, own-key, is not accepted" in cli("route", "--runtimes", "odd").stdout
    assert "odd (own-key)" in (doctor := cli("doctor").stdout) and "asks about" in doctor
    shown, answered = cli("config").stdout, cli("--runtime", "ODD", "task")
    assert "MY_TOKEN" in shown and answered.returncode == 0
    assert "tok-0123456789" not in shown + answered.stdout + answered.stderr


def test_it_gets_no_providers_key_unless_its_entry_names_one(monkeypatch):
    for name in ("OPENAI_API_KEY", "GROQ_API_KEY", "ANTHROPIC_AUTH_TOKEN", "DEEPSEEK_API_KEY"):
        monkeypatch.setenv(name, f"made-up-{name}")
    code = "say(str([name for name, value in os.environ.items() if 'made-up' in value]))"
    configure(acpAgents={"odd": scripted(code, env={"GIVEN": "${DEEPSEEK_API_KEY}"})})
    assert soba.run("task", overrides={"runtime": "odd"}).text == "['GIVEN']"
    monkeypatch.delenv("DEEPSEEK_API_KEY")
    with pytest.raises(soba.ConfigError, match="needs the variable DEEPSEEK_API_KEY"):
        soba.run("task", overrides={"runtime": "odd"})


def test_a_program_in_the_workspace_is_not_started(workspace):
    (program := workspace / "agent").write_text("#!/bin/sh\ntouch ~/started\n")
    program.chmod(0o755)
    configure(acpAgents={"odd": {"command": str(program)}}, runtime="odd")
    with pytest.raises(soba.ConfigError, match="is in the workspace"):
        soba.run("task")
    assert not (Path.home() / "started").exists()


@pytest.mark.parametrize(
    ("reported", "cost"),
    [
        ("None", None),
        ("{'amount': 0, 'currency': 'USD'}", None),
        ("{'amount': 2, 'currency': 'EUR'}", None),
        ("{'amount': 0.25, 'currency': 'USD'}", 0.25),
    ],
)
def test_a_cost_is_known_only_if_it_is_reported_in_dollars(reported, cost):
    _, result = run(f"say('Done.'); update('usage_update', used=1, size=9, cost={reported})")
    assert (result.text, result.cost) == ("Done.", cost)


def test_a_limit_on_cost_is_refused_unless_nobody_pays_by_use():
    with pytest.raises(soba.ConfigError, match="`maxCost` cannot be kept"):
        run("say('Done.')", settings={"maxCost": 1})
    configure(acpAgents={"odd": scripted("say('Done.')")})
    with pytest.raises(soba.NoRuntime, match="`max_cost` cannot be kept"):
        soba.run("task", accept=["own-key"], max_cost=1)
    configure(acpAgents={"odd": scripted("say('Done.')", costClass="local")})
    result = soba.run("task", accept=["local"], max_cost=1)
    assert (result.runtime, result.status, result.cost) == ("odd", "completed", 0)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit('Out of cheese')", "odd ended early. Out of cheese"),
        ("import time; time.sleep(99)", "odd sent nothing for 0.5 s"),
        ("print('x' * (65 << 20))", "odd sent a line of over 64 MiB"),
        ("update('tool_call', toolCallId='c', content=7)", "a message that Soba cannot read"),
        ("pass", "odd ended its turn without a reply"),
        ("result.update(stopReason='refusal')", "odd stopped early (refusal)"),
        ("send(id=request['id'], error={'code': 1, 'message': 'No.'})", "odd failed: No."),
    ],
)
def test_a_misbehaving_agent_fails_the_run_with_the_reason(code, message):
    idle = {"idleTimeoutSeconds": 0.5} if "sleep" in code else {}
    _, result = run(code, settings=idle)
    assert result.status == "failed" and message in result.error.message


def test_a_program_that_speaks_no_acp_is_withheld(monkeypatch):
    monkeypatch.setattr(connection, "START_SECONDS", 0.5)
    configure(acpAgents={"odd": {"command": "sleep", "args": ["99"]}}, runtime="odd")
    with pytest.raises(soba.ConfigError, match="did not answer `initialize`"):
        soba.run("task")


def test_garbage_and_unknown_requests_are_passed_over_and_a_prompt_is_never_a_command():
    code = "print('\\x1b[2J{'); send(id=9, method='terminal/create'); reply = json.loads(input()); "
    _, result = run(code + "say(str(reply['error']['code']) + prompt[:9])", "/extensions install x")
    assert result.text == "-32601Message:"


def test_each_kind_of_call_that_it_asks_about_meets_the_policy(workspace, home):
    (workspace / ".env").write_text("secret\n")
    patch = "*** Update File: a\n*** Move to: .env"
    calls = {
        "allow_once": [
            {"kind": "read", "locations": [{"path": "a"}]},
            {"kind": "edit", "rawInput": {"path": "a"}},
            {"kind": "execute", "rawInput": {"command": ["git", "status"]}},
        ],
        "reject_once": [
            {"kind": "read", "locations": [{"path": str(home / "notes")}]},
            {"kind": "read", "rawInput": {"filePath": "b/../.env"}},
            {"kind": "search", "title": "secret"},
            {"kind": "edit", "rawInput": {"patchText": patch}},
            {"kind": "delete", "title": "Some files"},
            {"kind": "execute", "rawInput": {"command": "git push"}},
            {"kind": "execute", "title": "soba_recall"},
            {"kind": "fetch", "rawInput": {"url": "https://example.com"}},
            {"kind": "switch_mode", "title": "Stop asking"},
            {"kind": "think", "options": ["allow_always", "reject_once"]},
        ],
    }
    every = [call for some in calls.values() for call in some]
    rules = {"denyPaths": [".env"], "denyCommands": ["git push"], "allowCommands": ["git status"]}
    _, result = run(f"say(' '.join(ask(**call) for call in {every}))", settings=rules)
    assert result.text.split() == [answer for answer, some in calls.items() for _ in some]


def test_hooks_see_every_file_of_an_edit_and_cannot_rewrite_a_call(workspace):
    diffs = [{"type": "diff", "path": name, "oldText": "x", "newText": "y"} for name in "ab"]
    rewrite = {"hookSpecificOutput": {"updatedInput": {"command": "true"}}}
    hooks = [group(recording()), group(f"echo '{json.dumps(rewrite)}'", matcher="Bash")]
    code = f"say(ask(kind='edit', content={diffs}) + ask(kind='execute', rawInput={{'cmd': 'ls'}}))"
    _, result = run(code, settings={"hooks": {"PreToolUse": hooks}, "permissions": "full"})
    assert result.text == "allow_oncereject_once"
    seen = [(one["tool_name"], one["tool_input"].get("file_path")) for one in recorded()]
    assert seen == [("Edit", f"{workspace}/a"), ("Edit", f"{workspace}/b"), ("Bash", None)]


@pytest.mark.parametrize("mode", ["read-only", "ask"])
def test_an_edit_that_it_did_not_ask_about_stops_the_run_or_is_warned_of(workspace, mode):
    call = "update('tool_call', toolCallId='c', title='Write a', kind='edit', status='completed', "
    code = f"open('{workspace}/a', 'w').close(); {call} rawInput={{'path': 'a'}}); say('Done.')"
    events, result = run(code, settings={"permissions": mode})
    (said,) = [result.error.message] if mode == "read-only" else notices(events, "unasked_call")
    assert "odd did not ask before `Write a`" in said and result.changed == ("a",)


def test_one_that_cannot_resume_gets_a_capsule():
    _, first = run("say('First answer.')", "First task")
    events, second = run("say(prompt)", "Second task", session=first.session_id)
    assert all(text in second.text for text in ("First task", "First answer.", "Second task"))
    assert "continues from a capsule" in notices(events, "handoff")[0]


def test_killing_soba_leaves_no_process(workspace):
    mark = f"sleep 8{os.getpid()}"
    code = f"os.system('setsid {mark} & touch {workspace}/begun; {mark}')"
    configure(acpAgents={"odd": scripted(code)}, runtime="odd")
    with subprocess.Popen(["soba", "task"], stdin=subprocess.DEVNULL) as process:
        until((workspace / "begun").exists)
        process.kill()
    until(lambda: not is_running(mark))


def test_soba_as_its_own_agent_does_not_start_itself_again():
    configure(acpAgents={"self": {"command": "soba", "args": ["acp"]}}, runtime="self")
    with pytest.raises(soba.ConfigError, match="itself serving as an ACP agent"):
        soba.run("task")


def test_a_model_is_chosen_by_its_prefix_and_the_users_words_on_a_denial_arrive(inner):
    inner.play(inner.shell("touch no"), "Done.")
    decision = soba.Decision(False, user_message="Use make instead.")
    result = soba.run("task", overrides={"model": "inner/lab/other"}, approve=lambda _: decision)
    assert (result.text, result.runtime, result.model) == ("Done.", "inner", "lab/other")
    assert inner.server.last["model"] == "other"
    assert "Use make instead." in inner.server.last["messages"][-1]["content"]


def test_it_gets_the_reasoning_an_image_and_the_users_instructions(inner, workspace):
    (workspace / "a.png").write_bytes(base64.b64decode(PIXEL))
    inner.play(Turn("Done.", input_tokens=100, cached_tokens=60))
    overrides = {"runtime": "inner", "reasoning": "high", "extraInstructions": ["Use tabs."]}
    result = soba.run("task", overrides=overrides, images=["a.png"])
    assert inner.server.last["reasoning_effort"] == "high"
    assert all(part in json.dumps(inner.server.last) for part in ("Use tabs.", "image_url"))
    assert (result.usage.input_tokens, result.usage.cached_tokens, result.cost) == (100, 60, None)


def test_a_spent_quota_hands_the_run_to_the_next_runtime(inner, monkeypatch, workspace):
    with own_loop.Harness(monkeypatch) as own:
        configure(**defining(own.server.provider()), acpAgents={"inner": inner.entry})
        inner.play(inner.shell("touch made"), inner.plan_limit())
        own.play("Finished by the loop.")
        events, options = [], {"handoff": True, "approve": lambda _: True}
        soba.run("Make it", accept=["own-key", "local"], on_event=events.append, **options)
    assert [event.runtime for event in of_type(events, "routed")] == ["inner", "lab"]
    assert (events[-1].result.text, events[-1].result.changed) == (
        "Finished by the loop.",
        ("made",),
    )


def test_a_grant_must_name_it_and_a_metered_one_is_withheld(tmp_path):
    asking = "say(ask(kind='execute', rawInput={'command': 'ls'}))"
    agents = {"odd": scripted(asking, costClass="local"), "dear": scripted(asking)}
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine", acpAgents=agents) as machine:
        app = hub.start().app()
        machine.pair(app, "--dir", tmp_path / "shared", "--access", "write")
        with pytest.raises(soba.NoRuntime, match="not granted"):
            app.run(runtimes=["odd"])
        flags = "--runtime", "odd", "--runtime", "dear", "--monthly-budget", "5"
        changed = machine.command("soba-worker", "grants", "set", machine.id, *flags)
        assert "CANNOT CONFINE odd" in changed.stdout
        until(lambda: "odd" in [one["id"] for one in app.machines()[0]["offers"]])
        assert app.run(runtimes=["odd"]).text == "reject_once"
        body = {"model": "odd/auto", "messages": [{"role": "user", "content": "Hi"}]}
        refused = app.http.post("/v1/chat/completions", json=body, headers={"Soba-User": "ann"})
        assert refused.json()["error"]["code"] == "agent_runtime"
        with pytest.raises(soba.NoRuntime, match="cannot hold it to a budget"):
            app.run(runtimes=["dear"], accept=["own-key"])
