"""The real Claude Code, with the hub as its model provider."""

import json
import os
import subprocess

import pytest

from support import claude_code
from support.programs import need
from support.script import Fail, Turn, call

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _claude(endpoint):
    need("claude")
    endpoint.servers["messages"].wire = claude_code.WIRE


def claude(endpoint, model, *arguments):
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.hub.url,
        "ANTHROPIC_API_KEY": endpoint.app.key,
        "ANTHROPIC_MODEL": model,
        "NO_PROXY": "127.0.0.1,localhost",
    }
    if model.startswith("hosted"):
        variables["ANTHROPIC_CUSTOM_HEADERS"] = "Soba-User: ann\nSoba-Accept: hosted"
    done = subprocess.run(
        ["claude", "--output-format", "json", "-p", *arguments],
        env=os.environ | variables,
        input="",
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_it_completes_a_tool_call(endpoint, workspace):
    (workspace / "note.txt").write_text("The word is buckwheat.")
    for place in ("own", "hosted"):
        for wire, server in endpoint.servers.items():
            before = len(server.requests)
            read = call("Read", file_path=str(workspace / "note.txt"))
            server.play(Turn("Reading it.", [read], "The note has it."), "It is buckwheat.")
            result = claude(endpoint, f"{place}-{wire}/scripted", "What is the word?")
            assert result["result"] == "It is buckwheat."
            _, second = map(json.dumps, server.requests[before:])
            assert "The word is buckwheat." in server.tool_results()[0]
            assert "The note has it." in second and "x-anthropic-billing-header" not in second
            assert not server.rejections


def test_it_loads_a_deferred_tool_and_compacts_at_an_overflow(endpoint):
    server = endpoint.servers["chat"]
    overflow = server.wire.error(server.wire.OVERFLOW.format(window=200_000, tokens=210_000))
    server.play(
        call("ToolSearch", query="select:CronList"),
        call("CronList"),
        Fail(400, overflow),
        "<summary>It was listing the jobs.</summary>",
        "There are none.",
    )
    assert claude(endpoint, "own-chat/scripted", "List the jobs.")["result"] == "There are none."
    first, second, *_, last = server.requests
    assert "CronList" not in server.wire.tool_names(first)
    assert "CronList" in server.wire.tool_names(second)
    assert second["messages"][: len(first["messages"])] == first["messages"]
    assert "It was listing the jobs." in json.dumps(last)
