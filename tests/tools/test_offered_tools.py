"""Which tools, and which of their options, a model is offered."""

from support.prompts import in_session
from support.script import call


def fields(request):
    functions = (tool["function"] for tool in request["tools"])
    return {one["name"]: list(one["parameters"]["properties"]) for one in functions}


def test_a_small_window_gets_short_schemas_and_can_still_use_every_option(soba, server, workspace):
    (workspace / "a").write_text("x\n")
    calls = [
        call("edit", path="a", edits=[{"old": "x", "new": "y"}]),
        call("read", path="a", numbered=True),
    ]
    assert soba.use(calls, overrides={"contextWindow": 32_768})[1] == "1\ty\n"
    short = fields(server.last)
    soba.run("Done.", overrides={"contextWindow": 32_769})
    full = fields(server.last)
    assert full.pop("task") == ["prompt", "agent"] and "task" not in short
    assert {name: full[name][len(short[name]) :] for name in full} == {
        "read": ["numbered"],
        "write": [],
        "edit": ["edits"],
        "search": ["context", "files_only", "ignore_case", "multiline"],
        "bash": [],
        "jobs": ["timeout", "input", "eof"],
        "plan": [],
        "web_fetch": ["limit"],
    }


def test_editing_tools_come_with_a_mode_that_allows_them_and_then_stay(soba, server, workspace):
    async def converse(session):
        for mode in ("read-only", "auto", "read-only"):
            session.permissions = mode
            await session.run("Go on")

    server.play("One.", "Two.", call("write", path="a", content=""), "Three.", "Four.")
    in_session(soba, converse)
    soba("-c", "--permissions", "read-only", "Go on")
    first, second, *later = server.requests
    assert "write" not in fields(first) and "write" in fields(second)
    assert len(later) == 3
    for request in later:
        assert request["tools"] == second["tools"]
        assert request["messages"][0] == second["messages"][0]
    assert "read-only" in server.tool_results()[0] and not any(workspace.iterdir())
