"""Restricted entries, faulty lists and uneven results, in a run."""

import asyncio
import functools
import json

import pytest

import soba as api
from soba.config.loader import load
from soba.core.errors import ToolError
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import claude_code, codex
from support.command import notices, of_type
from support.mcp_peers import everything, serving
from support.mcp_scripted import scripted, tool
from support.sandboxed_programs import in_session
from support.script import call

RESOURCES = {"resources/list": {"resources": [{"uri": "doc://kept"}, {"name": "no address"}, 5]}}


def offered(server):
    return [name.removeprefix("mcp__") for name in server.tool_names() if name.startswith("mcp__")]


def text(words):
    return {"type": "text", "text": words}


def test_filters_hold_when_the_list_changes(soba, server):
    later = {
        "tools/list": {"tools": [tool(n) for n in ("change", "get", "Wipe", "drop.all", "new")]}
    }
    servers = serving(
        a=scripted(["change", "get"], None, later, disabledTools=["wipe", "mcp__a__drop_*"]),
        b=scripted(["get", "get_all", "put"], RESOURCES, enabled_tools=["get", "putt"]),
        c=scripted(["get"], enabled=False),
        d=scripted(["get"], readOnly=True),
    )
    calls = [
        call(f"mcp__{name}") for name in ("a__change", "a__get", "a__get", "a__Wipe", "b__put")
    ]
    events = soba.events(*calls, "Done.", **servers)
    assert offered(server) == ["a__change", "a__get", "a__new", "b__get"]
    assert all(result.startswith("There is no tool") for result in server.tool_results()[-2:])
    assert "doc://kept" not in json.dumps(server.last)
    warning = "The MCP server b: It has no tool `putt`, which `includeTools` names."
    assert f"{warning} Did you mean `put`?" in notices(events, "mcp")
    assert "d is left out. `readOnly`" in notices(events, "config")[0]


@pytest.mark.slow
@pytest.mark.parametrize("program", [claude_code, codex], ids=["claude-code", "codex"])
def test_an_agent_gets_each_allowed_tool_however_many_there_are(program, monkeypatch):
    tools = [tool("get", ids={"type": "array"}), "wipe", {}, *(f"t{n}" for n in range(40))]
    entry, events = scripted(tools, excludeTools=["wipe"]), []
    with program.Harness(monkeypatch) as agent:
        name = "app__mcp__s__get" if program is codex else "mcp__s__get"
        agent.play(agent.app_tool(name, ids=[1]), "Done.")
        api.run("Go", on_event=events.append, **serving({"runtime": agent.runtime}, s=entry))
    [finished] = of_type(events, "tool_finished")
    assert (finished.name, finished.text) == ("mcp__s__get", 'get {"ids": [1]}')
    assert "mcp__s__wipe" not in json.dumps(agent.server.requests)


def test_a_faulty_tool_costs_only_itself(soba, server):
    deep = functools.reduce(lambda inner, _: {"items": inner}, range(40), {})
    tools = [
        tool("good", "First."),
        tool("good", "Second."),
        {"name": "bare", "description": 5, "annotations": {"readOnlyHint": "no"}, "icons": 1},
        tool("odata", **{"$top": {"type": "int"}, "top": {"type": "array"}}) | {"outputSchema": []},
        {"inputSchema": {}},
        None,
        {"name": "listy\x1b[2J", "inputSchema": []},
        {"name": "stringy", "inputSchema": {"type": "string"}},
        tool("deep", x=deep),
        tool("huge", x={"description": "x" * 100_000}),
    ]
    calls = call("mcp__s__bare"), call("mcp__s__odata", top_2=3, top="[1]")
    events = soba.events(*calls, "Done.", **serving(s=scripted(tools, RESOURCES)))
    assert offered(server) == ["s__bare", "s__good", "s__odata", "s__read_resource"]
    assert server.tool_results() == ["bare {}", 'odata {"$top": 3, "top": [1]}']
    assert of_type(events, "tool_started")[1].arguments == {"$top": 3, "top": [1]}
    _, good, odata, _ = (one["function"] for one in server.last["tools"][-4:])
    assert good["description"] == "First." and "doc://kept" in json.dumps(server.last)
    repaired = {"top_2": {"type": "integer"}, "top": {"type": "array", "items": {}}}
    assert odata["parameters"]["properties"] == repaired
    assert [message.removeprefix("The MCP server s: ") for message in notices(events, "mcp")] == [
        "One of its tools is left out, as it has no `name`.",
        "Its tool `listy\\x1b[2J` is left out, as its input schema is not a JSON object.",
        "Its tool `stringy` is left out, as its input schema does not describe an object.",
        "Its tool `deep` is left out, as its input schema is nested over 32 deep.",
        "Its tool `huge` is left out, as its input schema is over 100,000 bytes.",
        "Two of its tools are named `good`. The first is used.",
        "Its resource `no address` is left out, as it has no `uri`.",
        "One of its resources is left out, as it has no `uri`.",
    ]


def test_structured_content_is_sent_once(soba):
    rows = {"rows": [{"id": 1, "name": "é"}], "more": False}
    compact, fenced = (
        json.dumps(rows, ensure_ascii=False),
        f"[ok] ```{json.dumps(rows, indent=1)}```",
    )
    cases = [
        (["Found 1 row."], rows, f"Found 1 row.\n{compact}"),
        ([fenced], rows, fenced),
        (["hello"], {"result": "hello"}, "hello"),
        (["7"], {"result": 7}, "7"),
        (["Found 17."], {"count": 7}, 'Found 17.\n{"count": 7}'),
        (['{"a": 1}', '{"a": 2}'], {"result": [{"a": 1}, {"a": 2}]}, '{"a": 1}\n{"a": 2}'),
        (["The page."], {"content": "The page.", "next": 2}, 'The page.\n{"next": 2}'),
        (["Done."], {}, "Done."),
        ([], [1], '{"result": [1]}'),
    ]
    results = [{"content": [*map(text, texts)], "structuredContent": s} for texts, s, _ in cases]
    results += [{"structuredContent": rows}, {"content": [{"type": "image", "data": 1}, "plain"]}]
    calls = [call("mcp__s__get", result=result) for result in results]
    assert soba.use(calls, **serving(s=scripted(["get"]))) == [
        *(expected for _, _, expected in cases),
        compact,
        "[Malformed content is left out.]\nplain",
    ]


def with_servers(soba, use, **servers):
    """Give `use` a session's `McpServers`."""

    async def main():
        config = load(**soba.options(**serving(**servers)))
        async with open_local(config, SessionOptions()) as session:
            await session.wait_for_mcp_servers()
            await use(session._session_tools.mcp, session)

    asyncio.run(main())


def test_prompts(soba, server, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "lab-0123456789")
    arguments = [{"name": "file", "required": True}, {"name": "file", "required": True}, {}, 7]
    listed = [{"name": "review", "description": "A\n\x1b[2Jreview", "arguments": arguments}, {}]
    listed += [{"name": name} for name in ("talk", "huge", "empty", "broken")]
    parts = [
        text("Review with lab-0123456789."),
        {"type": "resource", "resource": {"uri": "doc://a", "text": "Embedded."}},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    dialogue = [{"role": "system", "content": "Q"}, {"role": "assistant", "content": [text("A")]}]
    answers = {
        "prompts/list": {"prompts": listed},
        "prompts/get review": {"messages": [{"role": "user", "content": part} for part in parts]},
        "prompts/get talk": {"messages": dialogue},
        "prompts/get huge": {"messages": [{"role": "user", "content": text("x" * 300_000)}]},
        "prompts/get empty": {"messages": None},
    }

    async def use(mcp, session):
        review, talk, *faulty = mcp.prompts()
        assert review.description == "A review"
        assert [(one.name, one.required) for one in review.arguments] == [("file", True)]
        assert await mcp.get_prompt(review, {"file": "a"}) == (
            "Review with [key hidden].\n\nResource doc://a:\nEmbedded.\n\n"
            "[Content of type audio/wav is left out.]"
        )
        assert await mcp.get_prompt(talk, {}) == "User: Q\n\nAssistant: A"
        for prompt, why in zip(faulty, ("over 256 KiB", "empty", "No such thing"), strict=True):
            with pytest.raises(ToolError, match=f"{prompt.name} from the MCP server s.*{why}"):
                await mcp.get_prompt(prompt, {})
        server.play(call("mcp__s__change"), call("mcp__s__get"), call("mcp__s__get"), "Done.")
        await session.run("Go")
        assert [prompt.name for prompt in mcp.prompts()] == ["new"]

    later = {"prompts/list": {"prompts": [{"name": "new"}]}}
    with_servers(
        soba, use, s=scripted(["change", "get"], answers, later, env={"T": "${LAB_TOKEN}"})
    )


@pytest.mark.slow
def test_prompts_of_the_reference_server_beside_one_that_never_lists_its_own(soba):
    async def use(mcp, session):
        prompts = {prompt.name: prompt for prompt in mcp.prompts()}
        given = {"resourceType": "Text", "resourceId": "7"}
        assert "Resource 7" in await mcp.get_prompt(prompts["resource-prompt"], given)
        assert session.mcp_servers()[1].tools == ("mcp__s__get",)

    with_servers(soba, use, e=everything(), s=scripted(["get"], {"prompts/list": "hang"}))


def test_the_status_of_a_refused_entry_says_why(soba):
    async def work(session):
        return [state.problem for state in session.mcp_servers()]

    servers = {"a": {"command": "a", "enabled": False}, "b": {"command": "b", "readOnly": True}}
    off, refused = in_session(soba, work, mcpServers=servers)
    assert off == "It is disabled." and refused.startswith("It is disabled. `readOnly` is unknown")
