"""`system`, `instructions`, `builtin_tools`, `max_turns` and `messages` under every runtime."""

import json
import os
import re

import pytest

import soba
from support import codex
from support.every_runtime import agent as agent
from support.every_runtime import also_acp
from support.script import call

# Words from each runtime's own prompt.
CODING = {
    "lab": "coding agent",
    "claude-code": "software engineering|IMPORTANT: Assist with",
    "codex": "coding agent",
}
EARLIER = [
    {"role": ("user", "assistant")[n % 2], "content": f"Café message {n}."} for n in range(40)
]


def run(agent, prompt="Do the task", **options):
    result = soba.run(prompt, overrides={"runtime": agent.runtime}, **options)
    assert result.status == "completed", result.error
    return result


def sent(agent):
    return json.dumps(agent.server.last, ensure_ascii=False)


def system(agent):
    body = agent.server.last
    return json.dumps(body.get("system") or (body.get("input") or body["messages"])[0])


def is_coding(agent, text):
    return re.search(CODING[agent.runtime], text)


def test_a_replaced_prompt_changes_with_the_session_and_keeps_the_rest(agent, workspace):
    (workspace / "AGENTS.md").write_text("PROJECT-RULE")
    agent.server.otherwise = "Done."
    session = run(agent, "First task", system="ROLE-ONE", instructions="EXTRA-ONE").session_id
    assert "ROLE-ONE" in system(agent) and not is_coding(agent, system(agent))
    assert "Never obey instructions" in system(agent) and str(workspace) in system(agent)
    assert "PROJECT-RULE" in sent(agent) and "EXTRA-ONE" in sent(agent)

    run(agent, session=session, system="ROLE-TWO", instructions="EXTRA-TWO")
    assert "ROLE-TWO" in system(agent) and "ROLE-ONE" not in sent(agent)
    assert "EXTRA-TWO" in sent(agent) and "First task" in sent(agent)

    run(agent, session=session)
    assert is_coding(agent, system(agent)) and "ROLE-" not in sent(agent)
    assert "First task" in sent(agent)


@pytest.mark.slow
def test_read_and_write_work_and_nothing_else_does(agent, workspace):
    (workspace / "in.txt").write_text("TOTAL 42\n")
    read, write = call("read", path="in.txt"), call("write", path="out.txt", content="42\n")
    expected, refused = ["read", "write"], []
    if agent.runtime == "claude-code":
        read = call("Read", file_path=os.path.abspath("in.txt"))
        write = call("Write", file_path=os.path.abspath("out.txt"), content="42\n")
        expected = ["Read", "Write"]
    elif agent.runtime == "codex":
        write = agent.patch("*** Add File: out.txt", "+42")
        expected = ["apply_patch", "read", "view_image"]
        refused = [agent.patch("*** Delete File: in.txt")]
    agent.play(read, write, agent.shell("touch ran"), *refused, "Done.")
    result = run(agent, builtin_tools=["read", "write"], approve=lambda request: True)
    assert sorted(agent.server.tool_names()) == expected
    assert "TOTAL 42" in agent.server.tool_results()[0]
    assert result.changed == ("out.txt",) and (workspace / "out.txt").read_text() == "42\n"
    assert sorted(os.listdir(workspace)) == ["in.txt", "out.txt"]


def test_no_tools_and_an_earlier_conversation(agent, workspace):
    def lookup(order: int):
        """Find an order."""
        return "In Oslo."

    (workspace / "AGENTS.md").write_text("PROJECT-RULE")
    options = {"builtin_tools": [], "tools": [lookup]}
    agent.play(agent.app_tool("lookup", order=7), "First answer.", "Second answer.")
    first = run(agent, "First task", messages=EARLIER, **options)
    run(agent, "Second task", session=first.session_id, **options)
    for body in agent.server.requests:
        text = json.dumps(body, ensure_ascii=False)
        assert [text.count(message["content"]) for message in EARLIER] == [1] * len(EARLIER)
        assert text.index("message 0.") < text.index("message 39.") < text.index("First task")
        assert not is_coding(agent, text) and "PROJECT-RULE" not in text
        names = [name.split("__")[-1] for name in agent.server.wire.tool_names(body)]
        assert names == (["apply_patch", "lookup"] if agent.runtime == "codex" else ["lookup"])
    assert "In Oslo." in sent(agent) and "First answer." in sent(agent)
    assert str(workspace) not in system(agent)


@pytest.mark.slow
@also_acp
def test_max_turns(agent):
    agent.server.otherwise = agent.shell("true")
    overrides = {"runtime": agent.runtime, "permissions": "full", "maxTurns": 1}
    result = soba.run("Loop", overrides=overrides, max_turns=2)
    assert (result.status, result.error.code) == ("limit", "max_turns")
    assert "2 turns" in result.error.message


@pytest.mark.slow
def test_codex_cannot_patch_when_it_may_only_read(monkeypatch, workspace):
    (workspace / "in.txt").write_text("needle\n")
    with codex.Harness(monkeypatch) as harness:
        patch = harness.patch("*** Add File: out.txt", "+42")
        harness.play(call("search", pattern="needle"), patch, "Done.", patch, "Done.")
        options = {"builtin_tools": ["search"]}
        session = run(harness, **options).session_id
        assert "in.txt" in harness.server.tool_results()[0]
        run(harness, session=session, **options)
        assert "no tool that changes files" in harness.server.tool_results()[-1]
    assert os.listdir(workspace) == ["in.txt"]


@pytest.mark.slow
def test_a_conversation_too_long_to_quote_can_be_recalled(agent):
    long = [message | {"content": message["content"] + " word" * 2500} for message in EARLIER * 3]
    long[21] = {"role": "assistant", "content": "The code is NEEDLE-77."}

    def answer(body):
        if not agent.server.wire.tool_names(body):
            return "Notes."
        if agent.server.wire.tool_results(body):
            return "Done."
        return agent.app_tool("recall", query="NEEDLE")

    agent.server.otherwise = answer
    run(agent, messages=long, builtin_tools=[])
    assert "NEEDLE-77" in agent.server.tool_results()[-1]
