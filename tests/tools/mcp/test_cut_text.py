"""Text that a server has cut in the middle of a character."""

import asyncio
import gzip
import json

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.core.text import replace_surrogates
from soba.tools.mcp.http_transport import _RepairedBody
from soba.tools.mcp.message_text import decode_lines
from support.mcp_peers import OddOverHttp, serving
from support.mcp_scripted import scripted, tool
from support.script import call


def test_half_an_emoji_in_a_description_costs_no_tool(soba, server):
    entry = scripted([tool("cut", "Fine 😀, cut \ud83d"), "other"])
    assert soba.use(call("mcp__s__other"), **serving(s=entry)) == ["other {}"]
    assert server.last["tools"][-2]["function"]["description"] == "Fine 😀, cut ?"


@pytest.mark.slow
def test_half_an_emoji_over_http_costs_no_tool(soba, server):
    with OddOverHttp() as remote:
        remote.odd.tools.append("cut \ud83d")
        assert soba.use(call("mcp__o__a_b"), **serving(o={"url": remote.url})) == ["a.b"]
    assert "cut ?" in [one["function"]["description"] for one in server.last["tools"]]


@pytest.mark.slow
@given(st.lists(st.sampled_from(["\\", "ud83d", "\ud83d", "\ude00", "é", '"'])).map("".join))
def test_only_a_lone_half_is_replaced(text):
    written = json.dumps(text)
    assert json.loads(decode_lines(written.encode())) == replace_surrogates(json.loads(written))


def test_a_compressed_stream_can_break_anywhere():
    body = 'data: "é \\uD83D\\uDE00 \\uD83D"\r\n\r\n"é"'

    async def chunks():
        for byte in gzip.compress(body.encode(), compresslevel=0):
            yield bytes([byte])

    async def read():
        response = httpx2.Response(200, headers={"Content-Encoding": "gzip"}, content=chunks())
        return b"".join([chunk async for chunk in _RepairedBody(response, 100)])

    assert asyncio.run(read()).decode() == body.replace('\\uD83D"', '?"')
