"""`read` of a PDF."""

import asyncio
import zlib
from contextlib import suppress

import psutil
import pytest

import soba as api
from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.tools.files import pdf_text
from support.sandbox import eventually
from support.script import call

FONT = b"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>"


def stream(data, fields=b""):
    data = zlib.compress(data)
    return b"<<%s/Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream" % (fields, len(data), data)


def text(*lines):
    shown = b"".join(b"(%s)'" % line.encode("cp1252") for line in lines)
    return b"BT /F 10 Tf 14 TL 50 750 Td %s ET" % shown


def pdf(*contents, forms=(), trailer=b""):
    """A PDF with one page for each of `contents`. `forms` are drawn with `/X0 Do` and so on."""
    first_page = 3 + len(forms)
    kids = b" ".join(b"%d 0 R" % (first_page + 2 * n) for n in range(len(contents)))
    names = b"".join(b"/X%d %d 0 R" % (n, 3 + n) for n in range(len(forms)))
    resources = b"/Resources<<%s/XObject<<%s>>>>" % (FONT, names)
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[%s]/Count %d/MediaBox[0 0 612 792]>>" % (kids, len(contents)),
        *(stream(form, b"/Subtype/Form/BBox[0 0 612 792]" + resources) for form in forms),
    ]
    for content in contents:
        page = b"<</Type/Page/Parent 2 0 R%s/Contents %d 0 R>>" % (resources, len(objects) + 2)
        objects += [page, stream(content)]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    end = b"trailer\n<</Size %d/Root 1 0 R%s>>\n" % (len(objects) + 1, trailer)
    return data + table + end + b"startxref\n%d\n%%%%EOF\n" % len(data)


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
    monkeypatch.setattr(pdf_text, limit, value)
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
