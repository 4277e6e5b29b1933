"""Text that a server has cut in the middle of a character."""

from support.mcp_peers import serving
from support.mcp_scripted import scripted, tool
from support.script import call


def test_half_an_emoji_in_a_description_costs_no_tool(soba, server):
    entry = scripted([tool("cut", "Fine 😀, cut \ud83d"), "other"])
    assert soba.use(call("mcp__s__other"), **serving(s=entry)) == ["other {}"]
    assert server.last["tools"][-2]["function"]["description"] == "Fine 😀, cut ?"
