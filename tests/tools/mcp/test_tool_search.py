"""Many MCP tools, which the model searches for and calls through fixed tools."""

import asyncio
import json
import re

import pytest

from soba.config.loader import load
from soba.core.approvals import Decision
from soba.core.errors import ToolError
from soba.engine.tool_pipeline import ToolHooks
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support.command import of_type
from support.mcp_peers import serving
from support.mcp_scripted import scripted, tool
from support.script import Call, call

NOUNS = ["issue", "pull_request", "branch", "release", "label", "milestone", "repository", "gist"]
VERBS = ["create", "get", "list", "update", "delete"]
READS = {"annotations": {"readOnlyHint": True}}
FORGE = [
    tool(f"{verb}_{noun}", f"{verb} a {noun} in a repository.", title={"type": "string"})
    | (READS if verb in ("get", "list") else {})
    for noun in NOUNS
    for verb in VERBS
]
CHAT = [tool("postMessage", "Send text to a channel."), tool("get_issue", "查询工单"), "change"]
FIXED = ["mcp__search", "mcp__call"]


def many(settings=None, later=None, **entry):
    return serving(settings, forge=scripted(FORGE, **entry), chat=scripted(CHAT, None, later))


def through(name, /, **arguments):
    return call("mcp__call", tool=name, arguments=arguments)


def offered(server):
    return [name for name in server.tool_names() if name.startswith("mcp__")]


def test_thirty_tools_are_offered_directly_and_more_are_not(soba, server):
    soba.run("Done.", **serving(s=scripted(FORGE[:31], excludeTools=["get_issue"])))
    assert len(offered(server)) == 30
    soba.run("Done.", **serving(s=scripted(FORGE[:31])))
    assert offered(server) == FIXED


def test_a_search_ranks_tools_and_gives_their_schemas(soba, server):
    best = {
        "creating issues": "forge__create_issue",
        "list the branches": "forge__list_branch",
        "delete repo": "forge__delete_repository",
        "send a message to a channel": "chat__postMessage",
        "工单": "chat__get_issue",
        "update_label, mcp__forge__get_gist": "forge__update_label",
    }
    queries = [*best, "chat", "zebra", "delete gist"]
    searches = [call("mcp__search", query=query) for query in queries]
    *found, listed, nothing, gist = soba.use(searches, **many(excludeTools=["delete_gist"]))
    assert [text.partition("\n")[0] for text in found] == [f"mcp__{n}" for n in best.values()]
    assert 'Parameters: {"type":"object","properties":{"title":{"type":"string"}}}' in found[0]
    assert [text.count("Parameters:") for text in (found[0], found[-1])] == [5, 2]
    assert re.findall(r"mcp__chat__(\w+)", listed) == ["change", "get_issue", "postMessage"]
    assert nothing.startswith("No tool matches") and "delete_gist" not in nothing + gist
    description = server.last["tools"][-2]["function"]["description"]
    assert description.endswith("\n- chat (3 tools): change, get_issue, postMessage")


@pytest.mark.slow
def test_a_server_and_a_tools_name_give_only_that_tool(soba):
    [found] = soba.use(call("mcp__search", query="forge get_gist"), **many())
    assert re.findall(r"mcp__\w+", found) == ["mcp__forge__get_gist"]


@pytest.mark.slow
def test_the_description_stays_small_with_a_thousand_tools(soba, server):
    names = [f"operation_number_{n}" for n in range(1000)]
    soba.run("Done.", **serving(big=scripted(names), small=scripted(["only"])))
    description = server.last["tools"][-2]["function"]["description"]
    assert len(description.encode()) < 2300
    assert "big (1000 tools)" in description and "small (1 tool): only" in description


def test_everything_but_the_history_sees_the_real_call(soba, server):
    hooked, asked, events = [], [], []

    async def before(name, arguments):
        hooked.append((name, arguments))
        if "delete" in name:
            raise ToolError("Not that.")

    async def approve(request):
        asked.append((request.tool, request.subject))
        return Decision(True, remember=True)

    async def main():
        options = SessionOptions(hooks=ToolHooks([before]), approve=approve)
        async with open_local(load(**soba.options(**many({"permissions": "ask"}))), options) as s:
            await s.run("Go", events.append)

    name = "mcp__forge__create_issue"
    first = through(name, title="a")
    server.play(first, call(name, title="b"), through("delete_gist"), "Done.")
    asyncio.run(main())
    real = [(name, {"title": "a"}), (name, {"title": "b"}), ("mcp__forge__delete_gist", {})]
    assert hooked == real == [(e.name, e.arguments) for e in of_type(events, "tool_started")]
    assert [e.name for e in of_type(events, "tool_finished")] == [name for name, _ in real]
    assert asked == [(name, '{"title": "a"}')]
    titled = [f'create_issue {{"title": "{title}"}}' for title in "ab"]
    assert server.tool_results() == [*titled, "Not that."]
    [sent] = next(m["tool_calls"] for m in server.last["messages"] if m.get("tool_calls"))
    assert sent["function"] == {"name": "mcp__call", "arguments": first.arguments}


def test_slips_are_understood_or_explained(soba):
    failure = {"content": [{"type": "text", "text": "Bad."}], "isError": True}
    cases = [
        (call("mcp__call", tool="get_gist", arguments='{"title": "a"}'), 'get_gist {"title": "a"}'),
        (call("mcp__call", tool="get_gist", title="a"), 'get_gist {"title": "a"}'),
        (call("mcp__call", tool="get_gist", arguments={"a": 1}, b=2), "Put b inside `arguments`"),
        (call("mcp__call", tool="get_gist", arguments=[1]), "`arguments` must be a JSON object"),
        (call("mcp__call", name="get_gist"), "Give the tool's name in `tool`"),
        (Call("mcp__call", "{"), "not a JSON object"),
        (through("get_issue"), "mcp__forge__get_issue or mcp__chat__get_issue"),
        (through("mcp__forge__get_gists"), "Did you mean `mcp__forge__get_gist`?"),
        (through("delete_gist"), "There is no MCP tool `delete_gist`"),
        (call("mcp__forge__delete_gist"), "There is no tool"),
        (through("bash", command="true"), "There is no MCP tool `bash`"),
        (through("get_gist", result=failure), 'Bad.\nIts parameters: {"type":"object"'),
    ]
    results = soba.use([one for one, _ in cases], **many(excludeTools=["delete_gist"]))
    for result, (_, expected) in zip(results, cases, strict=True):
        assert expected in result


def test_read_only_mode_finds_and_runs_only_what_changes_nothing(soba, server):
    calls = [call("mcp__search", query="gist"), through("get_gist"), through("delete_gist")]
    found, got, denied = soba.use(calls, **many({"permissions": "read-only"}))
    assert set(re.findall(r"mcp__\w+", found)) == {"mcp__forge__get_gist", "mcp__forge__list_gist"}
    assert got == "get_gist {}" and denied.startswith("Denied")
    assert "delete_gist" not in json.dumps(server.requests[0])


def test_the_tool_list_outlasts_a_change_in_a_servers_own(soba, server):
    later = {"tools/list": {"tools": [tool("added"), tool("change")]}}
    calls = [through("change"), through("change"), through("change"), through("added")]
    assert soba.use(*calls, **many(later=later))[-1] == "added {}"
    assert all(request["tools"] == server.requests[0]["tools"] for request in server.requests)
