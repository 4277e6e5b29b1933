"""`read` of a PDF."""

import asyncio
from contextlib import suppress

import psutil
import pytest

import soba as api
from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.system import parser_process, pdf_text
from support.pdf import pdf, text
from support.sandbox import eventually
from support.script import call

# Each form draws the next ten times, so the second page has a billion words.
BOMB = pdf(
    text("fine"),
    b"/X0 Do",
    forms=[b"/X%d Do " % n * 10 for n in range(1, 10)] + [text("word")],
)


def read(path="a.pdf", **arguments):
    return call("read", path=path, **arguments)


@pytest.mark.parametrize("backend", ["", "landlock", "none"])
def test_text_comes_by_page_and_is_paged(soba, workspace, monkeypatch, backend):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    (workspace / "a.pdf").write_bytes(pdf(text("Café", "costs 3 €"), b"", text("The end")))
    write = call("write", path="a.pdf", content="new")
    page, refused, whole, written = soba.use([read(limit=2), write, read(), write])
    assert page == "[page 1 of 3]\nCafé\n\n[Lines 1-2 of 6. For more, use offset=3.]"
    assert whole == (
        "[page 1 of 3]\nCafé\ncosts 3 €\n[page 2 of 3: no text]\n[page 3 of 3]\nThe end\n"
    )
    assert "only part" in refused and written.startswith("Replaced")


def test_a_confined_run_reads_a_pdf_and_a_broken_word_keeps_its_lines(soba, server, workspace):
    async def main():
        async with open_local(load(**soba.options()), SessionOptions(access="read")) as session:
            await session.run("Read it", lambda event: None)

    (workspace / "a.pdf").write_bytes(pdf(text("a hyphen-", "ated word")))
    server.play(read(), "Done.")
    asyncio.run(main())
    assert server.tool_results() == ["[page 1 of 1]\na hyphen-\nated word\n"]


def test_a_changed_pdf_is_read_again_whatever_its_name(soba, workspace):
    def change(body):
        (workspace / "report").write_bytes(pdf(text("two")))
        return read("report")

    (workspace / "report").write_bytes(pdf(text("one")))
    assert soba.use(read("report"), change) == ["[page 1 of 1]\none\n", "[page 1 of 1]\ntwo\n"]


def test_a_pdf_with_no_text_to_give_says_why(soba, workspace):
    key = b"<%s>" % (b"ab" * 32)
    locked = b"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O%s/U%s>>" % (key, key)
    expected = {
        "scan.pdf": (pdf(b"0 0 9 9 re f", b""), "2 pages with no text, so it is probably scanned"),
        "locked.pdf": (pdf(text("secret"), trailer=locked), "encrypted PDF. It needs a password"),
        "cut.pdf": (pdf(text("half"))[:60], "damaged or incomplete"),
        "pointer.pdf": (b"version https://git-lfs\n", "version https://git-lfs\n"),
        "notes.txt": (b"A PDF starts with %PDF-1.4", "A PDF starts with"),
        "huge.pdf": (b"%PDF-1.4\n", "at most 256 MiB"),
    }
    for name, (data, _) in expected.items():
        (workspace / name).write_bytes(data)
    with open(workspace / "huge.pdf", "r+b") as file:
        file.truncate(1 << 30)
    for result, (_, part) in zip(soba.use([*map(read, expected)]), expected.values(), strict=True):
        assert part in result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "value", "data", "ending"),
    [
        ("MAX_PAGES", 1, BOMB, "read takes at most 1 pages"),
        ("MAX_SECONDS", 2, BOMB, "extracting its text took over 2 s"),
        ("MAX_MEMORY_BYTES", 150 << 20, BOMB, "the PDF parser crashed or ran out of memory"),
        ("MAX_TEXT_BYTES", 1000, pdf(text("fine"), text(*["long " * 20] * 2000)), "it has over"),
    ],
    ids=["pages", "time", "memory", "text"],
)
def test_a_limit_keeps_the_pages_before_it(
    soba, workspace, monkeypatch, limit, value, data, ending
):
    monkeypatch.setattr(pdf_text if limit == "MAX_PAGES" else parser_process, limit, value)
    (workspace / "a.pdf").write_bytes(data)
    (result,) = soba.use(read())
    assert result.startswith(f"[page 1 of 2]\nfine\n[Pages 2-2 are left out: {ending}")


@pytest.mark.slow
def test_cancelling_ends_the_parser(soba, server, workspace):
    (workspace / "a.pdf").write_bytes(BOMB)
    server.play(read(), "Done.")

    def parsers():
        children = psutil.Process().children(recursive=True)
        with suppress(psutil.NoSuchProcess):  # such as the probe of the sandbox
            # A fork of this process is as large, until it starts its own program.
            started = (child for child in children if "pypdfium2" in "".join(child.cmdline()))
            return [child for child in started if child.memory_info().rss > 60 << 20]
        return []

    async def main():
        running = asyncio.create_task(api.arun("Read it", **soba.options()))
        while not (found := await asyncio.to_thread(parsers)):
            assert not running.done()
        running.cancel()
        await asyncio.wait([running])
        return found

    (parser,) = asyncio.run(main())
    eventually(lambda: not parser.is_running() or parser.status() == psutil.STATUS_ZOMBIE)


def test_text_that_only_starts_like_a_pdf_is_text(soba, workspace):
    (workspace / "notes").write_text("%PDF-1.7 is the header.\n")
    assert soba.use(call("read", path="notes")) == ["%PDF-1.7 is the header.\n"]
