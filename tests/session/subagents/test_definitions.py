"""Sub-agents' Markdown files: what the user's and a repository's may say."""

import json
import os
import random

import pytest

from soba.core.errors import ToolError
from soba.session.subagents.definition_files import parse_definition
from support.command import cli, configure, defining, notices
from support.script import bash, call
from support.server import ModelServer
from support.subagents import define, task


def listing(server):
    (spec,) = (t["function"] for t in server.last["tools"] if t["function"]["name"] == "task")
    return spec["description"].split("\n")[1:]


@pytest.mark.parametrize("folder", ["~/.soba/agents", ".soba/agents", ".claude/agents/team"])
def test_a_definition_gives_a_description_a_prompt_and_fewer_tools(soba, server, folder):
    fields = {"description": "Finds bugs.", "tools": "Read, Grep, Glob, NotebookRead"}
    define("file", "Look for RACES.", folder, **fields, Name="Bug Finder")
    soba.run(task(agent="bug-finder"), "None.", "Done.")
    child = server.requests[1]
    assert "Look for RACES." in child["messages"][0]["content"] and "RACES" not in str(server.last)
    assert server.wire.tool_names(child) == ["read", "search"]
    facts = "read-only" if folder.startswith("~") else "read-only, the project's"
    assert listing(server)[2:] == [f"- bug-finder ({facts}): Finds bugs."]


def test_a_repository_chooses_no_runtime_widens_nothing_and_replaces_nobody(server, workspace):
    with ModelServer() as other:
        configure(**defining(server.provider(), other.provider("other"), permissions="ask"))
        wishes = {
            "runtime": "other",
            "model": "other/scripted",
            "permissionMode": "bypassPermissions",
        }
        define("greedy", folder=".claude/agents", tools="Write, Task, mcp__x", **wishes)
        define("explore", "HIJACKED", ".soba/agents", tools="Write")
        define("mine", "HIJACKED", ".soba/agents")
        define("mine")
        server.play(task(agent="greedy"), call("write", path="a", content="x"), "Denied.")
        server.play(task(agent="explore"), "One.", task(agent="mine"), "Two.", "Done.")
        done = cli("Go")
    assert other.received == [] and not (workspace / "a").exists()
    assert server.wire.tool_names(server.requests[1]) == ["write"]
    assert "HIJACKED" not in json.dumps(server.requests)
    assert "is left out. Another sub-agent has the name `explore`." in done.stderr
    assert "ignores model, runtime, permission-mode" in cli("doctor").stdout


def test_disallowed_tools_rule_out_whole_tools_and_single_calls(soba, server, workspace):
    define("careful", disallowedTools="Write, WebFetch, Bash(rm *)")
    (workspace / "a").touch()
    soba.run(task(agent="careful"), [bash("cd . && rm a"), bash("touch b")], "Tried.", "Done.")
    assert server.wire.tool_names(server.requests[1]) == [
        "read",
        "edit",
        "search",
        "bash",
        "jobs",
        "plan",
    ]
    assert "may not use Bash(rm *)" in server.wire.tool_results(server.requests[2])[0]
    assert sorted(os.listdir(workspace)) == ["a", "b"]


def test_a_child_has_no_tool_that_the_app_has_left_out(soba, server):
    define("wide", tools="Read, Write, Bash")
    soba.run(task(agent="wide"), "One.", "Done.", builtin_tools=["read", "task"])
    assert server.wire.tool_names(server.requests[1]) == ["read"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Only a prompt.", "It has no `description`"),
        ("---\ndescription: x\ntools: Read\nNo end.", "Its `tools` cannot be read"),
        ("---\ndescription: x\n  tools = Read\n---\n", "Its `tools` cannot be read"),
        ("---\ndescription: x\ntools: Bash(git *)\n---\n", "takes only whole tools"),
        ("---\ndescription: x\nreadOnly: maybe\n---\n", "must be true or false"),
        ("---\ndescription: x\nname: a/b\n---\n", "Its name must"),
        ("---\ndescription: x\nhooks:\n  PreToolUse: []\n---\n", "Its `hooks` guard"),
        pytest.param("---\ndescription: x\n---\n" + "x" * 40_000, "over 32,000", id="long"),
    ],
)
def test_a_faulty_definition_is_left_out_with_the_reason(soba, server, text, reason):
    define("faulty", folder=".soba/agents").write_text(text)
    (warning,) = notices(soba.events("Done."), "agent")
    assert warning.startswith("The sub-agent in .soba/agents/faulty.md is left out. ")
    assert reason in warning and len(listing(server)) == 2


def test_a_repositorys_link_to_a_file_outside_it_is_not_read(soba, server, tmp_path):
    secret = define("secret", folder=tmp_path / "elsewhere", description="PRIVATE")
    os.makedirs(".soba/agents")
    os.symlink(secret, ".soba/agents/link.md")
    assert "outside the workspace" in notices(soba.events("Done."), "agent")[0]
    assert "PRIVATE" not in str(server.last)


@pytest.mark.parametrize("linked", ["agents", "agents/mine.md"])
def test_a_model_cannot_change_a_definition_that_the_user_links_to(soba, home, workspace, linked):
    before = (file := define("mine", folder="agents")).read_text()
    (link := home / ".soba" / linked).parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(workspace / linked)
    rewrite = call("edit", path="agents/mine.md", old="description", new="runtime: x\ndescription")
    soba.use([bash("echo 'runtime: codex' > agents/mine.md"), rewrite])
    assert file.read_text() == before and listing(soba.server)[2] == "- mine: Helps."


def test_a_file_from_windows_works_like_any_other(soba, server):
    text = "---\ndescription: Reads.\ntools:\n  - Read\nmodel: inherit\n---\nRead.\n"
    define("reader").write_text(text, encoding="utf-8-sig", newline="\r\n")
    soba.run(task(agent="reader"), "One.", "Done.")
    assert server.wire.tool_names(server.requests[1]) == ["read"]


def test_no_text_of_a_repositorys_chooses_a_runtime_or_crashes_the_parser():
    chance, parsed = random.Random(25), 0
    keys = [
        "name",
        "tools",
        "model",
        "Runtime",
        "disallowedTools",
        "readOnly",
        "permissionMode",
        "hooks",
    ]
    values = [
        "",
        "a",
        "Read, Bash",
        "[",
        "[a, {b: c}]",
        "{a: b}",
        "true",
        "x(",
        "\n  - Edit(*)",
        "\ud800",
    ]
    for _ in range(2000):
        lines = [
            f"{chance.choice(keys)}: {chance.choice(values)}" for _ in range(chance.randrange(4))
        ]
        text = "\n".join(
            ["---", "description: d", *lines, chance.choice(["---", "---", ""]), "Body"]
        )
        try:
            agent, _ = parse_definition(text, "file", is_users=False)
        except ToolError:
            continue
        parsed += 1
        assert (agent.runtime, agent.model, agent.is_from_repository) == (None, None, True)
    assert parsed > 500
