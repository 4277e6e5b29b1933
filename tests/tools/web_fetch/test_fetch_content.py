"""What `web_fetch` makes of a response: conversion, pages and limits."""

import asyncio
import gzip
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import soba as api
from soba.system import parser_process
from soba.tools.files.pages import break_long_lines
from soba.tools.web_fetch import download
from support.command import defining
from support.pdf import pdf, text
from support.script import call
from support.website import Reply

PAGE = """<!doctype html><title>Guide &amp; more</title><style>p { color: red }</style>
<script>track()</script><header><h1>Install</h1><nav><a href="/">Home</a></nav></header>
<div role="navigation">Sidebar</div>
<form><p>See <a href="../api?x=1#top">the_api</a>.<a class="headerlink" href="#a">¶</a></form>
<pre><code class="language-py">if a &lt; b:
    print("```")</code><button class="copy-button">copy</button></pre>
<table><tr><th>Name<th>Use<tr><td>a|b<td>Either</table>
<div role="tabpanel" hidden>With conda</div><img alt="Chart" src="data:image/png;base64,AAAA">"""
MARKDOWN = """Title: Guide & more

# Install

See [the_api](SITE/api?x=1#top).

````py
if a < b:
    print("```")
````

| Name | Use |
| --- | --- |
| a\\|b | Either |

With conda

Chart
"""


def html(body):
    return Reply(body, "text/html")


def body_of(result):
    return result.partition("\n")[2]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "none"])
def test_a_page_becomes_markdown(get, monkeypatch, backend):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    assert get(html(PAGE)) == [f"[From SITE/0]\n{MARKDOWN}"]


def test_pages_with_little_to_show(get):
    results = get(
        html("<div id=app></div><script>run()</script>"),
        html("<nav><a href=a>Only this</a></nav>"),
        html("<p>Shallow</p>" + "<div>" * 100_000 + "deep"),
        Reply(status=204),
    )
    assert list(map(body_of, results)) == [
        "[It has no text. It may need JavaScript.]",
        "[Only this](SITE/a)\n",
        "Shallow\n\n[Parts of the page are left out: they are nested too deeply.]\n",
        "[It is empty.]",
    ]


def test_text_is_decoded_and_otherwise_left_alone(get):
    word = "<b>Привет</b>"
    results = get(
        Reply(word),
        Reply(word.encode("koi8-r"), "text/plain; charset=koi8-r"),
        Reply(word.encode("utf-16"), "application/octet-stream"),
        Reply(word, "image/svg+xml; charset=no-such-thing"),
        Reply(gzip.compress(word.encode()), "application/json", 200, {"Content-Encoding": "gzip"}),
        Reply(f"<html><meta charset=windows-1251>{word}".encode("cp1251"), None),
    )
    assert list(map(body_of, results)) == [word] * 5 + ["**Привет**\n"]


def test_a_pdf(get):
    good, damaged = get(
        Reply(pdf(text("One"), text("Two")), "application/octet-stream"),
        Reply(b"%PDF-1.4 no more", "application/pdf"),
    )
    assert good == "[From SITE/0]\n[page 1 of 2]\nOne\n[page 2 of 2]\nTwo\n"
    assert damaged.startswith("SITE/1 is a damaged or incomplete PDF")


def test_later_pages_come_from_the_same_download(soba, site):
    site.pages["/"] = lambda _: Reply("".join(f"{n} v{len(site.received)}\n" for n in range(1000)))
    first, second, third, part, past, again = soba.use(
        [site.fetch(), site.fetch(offset=401)],
        site.fetch("/#part", offset=801),
        site.fetch(start_line=3, end_line=4, prompt="What is it?", format="markdown"),
        site.fetch(offset=1001),
        call("web_fetch", urls=[site.origin], limit=1),
        overrides=site.allowed,
    )
    assert first.endswith(
        "[Lines 1-400 of 1000. You can ask for all the other pages in one turn: offset=401, 801.]"
    )
    assert re.findall(r"(\d+) v1\n", first + second + third) == list(map(str, range(1000)))
    assert body_of(part) == "2 v1\n3 v1\n\n[Lines 3-4 of 1000. For more, use offset=5.]"
    assert past == "offset 1001 is past the end: the text has 1000 lines."
    assert body_of(again).startswith("0 v2\n")


def test_one_long_line_can_be_read_whole_in_a_small_window(soba, server, site):
    line, path = ",".join(f'"键{n}":{n}' for n in range(1500)), "/" + "a" * 300
    site.pages[path] = Reply(line, "application/json")
    pages = []

    def next_page(body):
        pages.append(server.wire.tool_results(body)[-1])
        more = re.search(r"offset=(\d+)", pages[-1])
        if not more:
            return "Done."
        server.play(next_page)
        return site.fetch(path, offset=int(more[1]))

    overrides = defining(server.provider(contextWindow=24_000), **site.allowed)
    soba.run(site.fetch(path), next_page, overrides=overrides | {"compaction": {"auto": False}})
    assert len(pages) > 1 and "with lines of over 2000 characters broken]" in pages[0]
    assert "".join(body_of(p).partition("\n[Lines")[0] for p in pages).replace("\n", "") == line


@given(
    st.lists(st.tuples(st.sampled_from(["a", " ", ",", "\n", "汉", "\r"]), st.integers(1, 2100)))
)
def test_breaking_lines_only_adds_breaks_to_long_ones(runs):
    original = "".join(character * count for character, count in runs)
    broken = break_long_lines(original)
    assert broken.replace("\n", "") == original.replace("\n", "")
    assert max(map(len, broken.split("\n"))) <= 2000
    assert broken.count("\n\n") == original.count("\n\n")
    assert (broken == original) == (max(map(len, original.split("\n"))) <= 2000)


def test_an_error_status_comes_with_the_start_of_its_text(get):
    missing, busy, long, binary = get(
        Reply("<h1>No such version</h1>", "text/html", 404),
        Reply(status=429, headers={"Retry-After": "30"}),
        Reply("x" * 9000, status=599),
        Reply(b"\0", "image/png", 403),
    )
    assert missing == "[From SITE/0]\n# No such version\n\nSITE/0 answered HTTP 404 Not Found."
    assert busy == "SITE/1 answered HTTP 429 Too Many Requests. Retry-After: 30."
    assert body_of(long) == "x" * 2000 + "…\n\nSITE/2 answered HTTP 599."
    assert binary == "SITE/3 answered HTTP 403 Forbidden."


def test_what_cannot_be_read_is_refused_with_the_cause(get):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/zip\r\n\r\n")
        while True:
            handler.wfile.write(bytes(1 << 16))

    def raw(data):
        return lambda handler: handler.wfile.write(data) and None

    zipped = {"Content-Encoding": "gzip"}
    cases = {
        "is a binary file (image/png)": Reply("PNG", "image/png"),
        "is a binary file (application/zip)": endless,
        "at least 99000000000 bytes": Reply(headers={"Content-Length": 99 * 10**9}),
        "takes 10 MiB of HTML or text": Reply(
            gzip.compress(b"a" * (1 << 20)) * 999, headers=zipped
        ),
        "unsupported encoding: gzip, gzip": Reply(headers={"Content-Encoding": "gzip, gzip"}),
        "broken (Gzip data is incomplete)": Reply(gzip.compress(b"abc")[:-9], headers=zipped),
        "without sending complete message body": Reply("cut", headers={"Content-Length": 9}),
        "its response is broken (illegal": raw(b"SSH-2.0\r\n\r\n"),
        "Server disconnected": lambda handler: None,
    }
    for expected, result in zip(cases, get(*cases.values()), strict=True):
        assert expected in result


@pytest.fixture
def stalled(site):
    """A response that never ends. The events say that it has begun, and that the client left."""
    begun, left = threading.Event(), threading.Event()

    def stall(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nsome")
        begun.set()
        try:
            handler.rfile.read()
        finally:
            left.set()

    site.pages["/"] = stall
    return begun, left


def test_the_time_is_limited(soba, site, stalled, monkeypatch):
    monkeypatch.setattr(download, "MAX_SECONDS", 0.05)
    (result,) = soba.use(site.fetch(), overrides=site.allowed)
    assert result == f"Cannot get {site.origin}/: it took over 0.05 s."


def test_cancelling_closes_the_connection(soba, server, site, stalled):
    begun, left = stalled
    server.play(site.fetch(), "Done.")

    async def main():
        running = asyncio.create_task(api.arun("Get it", **soba.options(site.allowed)))
        assert await asyncio.to_thread(begun.wait, 30)
        running.cancel()
        await asyncio.wait([running])
        assert await asyncio.to_thread(left.wait, 30)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("limit", "value", "ending"),
    [
        ("MAX_SECONDS", 0, "to Markdown: extracting its text took over 0 s. Use bash (curl)."),
        ("MAX_MEMORY_BYTES", 1, "the HTML parser crashed or ran out of memory. Use bash (curl)."),
        (
            "MAX_TEXT_BYTES",
            1000,
            "[The rest of the page is left out: it has over 0 MiB of text.]\n",
        ),
    ],
)
def test_the_conversion_is_limited(get, monkeypatch, limit, value, ending):
    monkeypatch.setattr(parser_process, limit, value)
    (result,) = get(html("<p>Some words" * 150))
    assert result.endswith(ending)
