"""A command's output reaches the model as a terminal would show it, with binary data described."""

import asyncio
import gzip
import random
import re
import shutil
from pathlib import Path

import pytest

from soba import open_session
from soba.core.secrets import Secrets
from soba.core.text import apply_carriage_returns
from soba.tools.shell.output import SpillFiles
from soba.tools.shell.rendered_output import RenderedOutput
from support.command import of_type
from support.sandbox import eventually
from support.script import bash

KEY = "sk-test-q8Zr4Lm2Xv7Tn5Wd"
FULL = {"permissions": "full"}
NOTE = r"\[Binary output: (\d+) bytes, saved in ([^\s\]]+)(?: from offset (\d+))?\]\n"
NOISE = random.Random(16).randbytes(100_000)


@pytest.fixture
def render(tmp_path):
    """Render `data` in chunks of `size` bytes, which a real pipe does not let a test choose."""

    def render(data, size=65536, on_screen=None):
        parts, data = [], data.encode() if isinstance(data, str) else data
        output = RenderedOutput(Secrets([KEY]), SpillFiles(lambda: tmp_path), parts.append)
        for start in range(0, len(data), size):
            output.feed(data[start : start + size])
            if on_screen:
                on_screen(output.screen())
        output.finish()
        return "".join(parts)

    return render


SCREENS = {
    "\x1b[1;31mred\x1b[0m \x1b[38:2::1:2:3mrgb\x1b(B\x1b[m\x0f\a\n": "red rgb\n",
    "\x1b]0;title\a\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\\x1bPq#0\x1b\\\n": "link\n",
    "\x1b]never ended\nnext\n": "\nnext\n",
    "\x1b[?25l\x1b[?1049h\x1b=text\x1b[6n\x1b[2 q\x1b": "text",
    "10%\r50%\r100%\n": "100%\n",
    "longer\rab\n": "abnger\n",
    "longer\r\x1b[Kab\n": "ab\n",
    "longer\x1b[2K\x1b[1Gab": "ab",
    "abcdef\x1b[3D\x1b[1K": "    ef",
    "abcdef\r\x1b[2P\x1b[C\x1b[2X": "c  f",
    "last\r": "last",
    "N\bNA\bA_\bM\b\b\b\b\bn": "nAM",
    "a\r\n\r\nb\tc \r\n": "a\r\n\r\nb\tc \r\n",
    "a\r\x1b[0m\nb\r\r\n": "a\r\nb\r\n",
    "page\fone\x1ftwo 日本語 😀\n\n\n": "page\fone\x1ftwo 日本語 😀\n\n\n",
    "a: wait\nb: wait\n\x1b[2A\x1b[2K\ra: done\r\x1b[2B": "a: done\nb: wait\n",
    "top\none\ntwo\r\x1b[2K\x1b[1A\x1b[2Kdone\n": "top\ndone\n",
    "top\none\ntwo\n\x1b[2F\x1b[Jdone\n": "top\ndone\n",
    "top\n\x1b7one\ntwo\x1b8\x1b[0Jdone": "top\ndone",
    "one\n\x1b[99Atwo\n": "two\n",
    "kept\n\x1b[H\x1b[2Jframe 1\nmore\n\x1b[2J\x1b[3J\x1b[Hframe 2\n": "kept\nframe 2\n",
    "kept\n\x1bcframe 1\n\x1bcframe 2\n\x1b[1;7H3\n": "kept\nframe 3\n",
}


@pytest.mark.parametrize("size", [1, 2, 3, 65536])
def test_output_is_what_a_terminal_would_show(render, size):
    assert {output: render(output, size) for output in SCREENS} == SCREENS


def test_long_lines_and_many_lines_are_not_changed(render):
    text = "".join(f"{n}\t{'é' * (n % 7)}\r\n" for n in range(3000)) + "word " * 60_000 + "\nend"
    assert render(text) == render(text, 999) == text
    assert render("x" * 100_000 + "\rdone") == "x" * 100_000 + "\ndone"


PIECES = (
    *("a", "word ", "é", "日本", "\t", "\n", "\n", "\r", "\r\n", "\b", "\a", "\x1b", "[", "3", ";"),
    *("\x1b[31m", "\x1b]0;t", "\x1b\\", "\x1b7", "\x1b8", "\x1bM", "\x1bc", "\x1b[999B", "\n" * 90),
    *(f"\x1b[{number}{final}" for number in ("", "1", "2") for final in "ABCDEFGHJKPXd"),
)


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_the_result_has_no_escapes_and_does_not_depend_on_the_chunks(render, count):
    rng = random.Random(16)
    for _ in range(count):
        output = "".join(rng.choices(PIECES, k=rng.randrange(1, 25)))
        whole = render(output)
        assert not re.search(r"[\x1b\b\a]|\r(?!\n)", whole), repr(output)
        assert render(output, rng.randrange(1, 9)) == whole, repr(output)


def test_a_key_is_masked_however_it_is_drawn(render):
    rng = random.Random(16)
    between = ("\x1b[1m", "\x1b[m\x1b[K", "?\b", "\x1b]0;t\a", "\a", "??\x1b[2D\x1b[K", "", "")
    for _ in range(100):
        drawn = "".join(character + rng.choice(between) for character in KEY)
        screens = []
        assert render(f"{drawn}\x1b[K\n", rng.randrange(1, 40), screens.append) == "[key hidden]\n"
        assert not any(KEY[:16] in screen for screen in screens)
    assert render(f"{' ' * 12}{KEY[12:]}\r{KEY[:12]}\n") == "[key hidden]\n"
    assert render(f"{KEY}\b\b\b\b....\r....\n") == ".... hidden]....\n"


def test_the_screen_stays_small_whatever_is_printed(render):
    floods = ("x" * 999, "\x1b[999Cx", "x" * 60_000 + "\n", "a\n\x1b[A" + "x" * 9999 + "\x1b[B")
    for flood in floods:
        sizes = []
        render(flood * (400_000 // len(flood) // (20 if "C" in flood else 1)), 65536, sizes.append)
        assert max(map(len, sizes)) < 300_000
    assert render("a\x1b]52;c;" + "QUJD" * 500_000 + "\ab") == "ab"


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(Path(shutil.which("bash")).read_bytes(), id="program"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + NOISE + b"IEND\xaeB`\x82", id="image"),
        pytest.param(gzip.compress(NOISE[:60], mtime=0), id="small archive"),
        pytest.param(b"SQLite format 3\0" + bytes(4080), id="database"),
        pytest.param(b"\xff" * 20_000, id="padding"),
        pytest.param(("some text\n" * 50).encode("utf-16"), id="utf-16"),
    ],
)
@pytest.mark.parametrize("size", [4096, 65536])
def test_binary_data_is_described_and_saved_between_the_text(render, data, size):
    result = render(b"before\n" + data + b"after\n", size)
    found = re.fullmatch(f"before\n{NOTE}after\n", result)
    assert found, result[:500]
    assert int(found[1]) == len(data) and Path(found[2]).read_bytes() == data


def test_text_between_binary_files_is_kept(render):
    archive, text = gzip.compress(NOISE, mtime=0) + b"\0", "a line of a small text file\n" * 2
    result = render(archive + text.encode() + archive + b"caf\xe9 au lait, " * 1000)
    found = re.fullmatch(f"{NOTE}{text}{NOTE}(.*)", result)
    assert found[6] == found[1] == str(len(archive))
    assert found[7].endswith("caf\ufffd au lait, " * 999)


@pytest.mark.parametrize("header", [b"\0\0\0\1Bud1", b"\0asm\1", b"SQLite format 3\0\x10"])
def test_text_before_a_file_whose_header_has_a_nul_is_kept(render, header):
    text = "a line of a small text file\n" * 2
    assert re.fullmatch(
        f"{NOTE}{text}{NOTE}", render(bytes(99) + text.encode() + header + bytes(99))
    )
    assert re.fullmatch(NOTE, render(bytes(99) + f"{text}\0\0a C string".encode() + bytes(99)))


def test_random_bytes_cost_one_line_however_they_come(render):
    rng = random.Random(16)
    for size in (1, 7, 100, 4096, 65536):
        data = rng.randbytes(min(size * 3000, 300_000))
        assert len(render(data, size)) < 400


@pytest.mark.parametrize(
    "data",
    [
        "Größe: café, naïve, à côté\n".encode("latin-1") * 500,
        "Это текст в старой кодировке\n".encode("cp1251") * 500,
        "这是旧编码的文本\n".encode("gbk") * 500,
        b"".join(b"./src/caf\xe9 %d.py\0" % number for number in range(500)),
        b"".join(b"%d\0" % number for number in range(500)),
        b"abc123\x1fAda\x1fFix it\x1e\0" * 500,
        b"a log line\n" * 50 + b"stray \0\x01\xff\xfe bytes\n" + b"a log line\n" * 50,
    ],
    ids=["latin-1", "cp1251", "gbk", "print0", "short print0", "separators", "stray"],
)
def test_text_with_odd_bytes_is_still_text(render, data):
    assert render(data) == render(data, 100) == data.decode(errors="replace").replace("\0", "␀")


def test_a_key_in_binary_data_is_not_saved(render):
    found = re.fullmatch(NOTE, render(bytes(4090) + KEY.encode() + bytes(100), 4096))
    assert Path(found[2]).read_bytes() == bytes(4090) + b"[key hidden]" + bytes(100)


PROGRESS = r"for n in $(seq 2000); do printf '\r\e[32m%s of 2000\e[0m' $n; done"
COLOURED_KEY = r"sed 's/./&\x1b[1m/g' key"


def test_the_model_the_spill_file_the_preview_and_the_judge_see_the_screen(soba, workspace):
    (workspace / "key").write_text(f"{KEY}\n")
    events = soba.events(
        bash(f"{PROGRESS}; echo; {COLOURED_KEY}"),
        bash(f"{PROGRESS}; echo; {COLOURED_KEY}; seq 9999"),
        bash("head -3 $TMPDIR/*.log"),
        bash("echo before; cat $BASH; echo after"),
        bash("cmp $BASH $TMPDIR/*.bin && find . -name key -print0"),
        bash(r"(printf '\e[31mFAILED\e[0m\n'; exit 3) | head -1"),
        "Done.",
        overrides={"apiKey": KEY},
    )
    progress, _, spilled, binary, names, judged = soba.server.tool_results()
    assert progress == "2000 of 2000\n[key hidden]\n"
    assert spilled == f"{progress}1\n"
    assert re.fullmatch(f"before\n{NOTE}after\n", binary)
    assert names == "./key␀"
    assert judged.startswith("FAILED\n[Exit code 3 from stage 1")
    previews = of_type(events, "tool_output")
    live = "".join(event.text for event in previews if event.call_id == previews[0].call_id)
    assert apply_carriage_returns(live) == progress


def test_the_model_is_told_when_a_files_carriage_returns_hide_its_text(soba, workspace):
    (workspace / "dos.csv").write_bytes(b"a,b\r\n")
    (workspace / "mac.csv").write_bytes(b"apple,10\rfig,2\r")
    hiding = (
        *("cat mac.csv", "awk -F, '{print $2, $1}' dos.csv", "paste dos.csv dos.csv"),
        "grep --color=always 'a.*' dos.csv",
    )
    others = ("cat dos.csv", "cat mac.csv | cat -v", r"printf '1\r2' | tee log; cat log")
    soba.run([bash(command) for command in (*hiding, *others)], "Done.", overrides=FULL)
    told = ["`| cat -v` shows it" in result for result in soba.server.tool_results()]
    assert told == [True] * len(hiding) + [False] * len(others)


def test_a_background_log_shows_the_screen_while_the_command_runs(soba):
    def watch(body):
        log = Path(re.search(r"/\S+\.log", body["messages"][-1]["content"])[0])
        eventually(lambda: re.fullmatch(f"{NOTE}a: waiting\n2000 of 2000", log.read_text()))
        Path("go").touch()
        eventually(lambda: re.fullmatch(rf"{NOTE}a: ok\n\n\[Exit code 0.\]\n", log.read_text()))
        return "Done."

    command = (
        f"head -c 999 /dev/zero; echo a: waiting; {PROGRESS}; "
        r"until [ -e go ]; do sleep 0.01; done; printf '\e[F\e[Ja: ok\n'"
    )
    assert soba.run(bash(command, background=True), watch, overrides=FULL).text == "Done."


def test_a_cancelled_command_keeps_its_screen(soba):
    async def scenario():
        def on_event(event):
            if event.type == "tool_output" and "2000 of 2000" in event.text:
                session.cancel()

        async with open_session(**soba.options(FULL)) as session:
            assert (await session.run("Wait", on_event=on_event)).status == "cancelled"
            await session.run("Go on")

    soba.server.play(bash(f"{PROGRESS}; sleep 60"), "Done.")
    asyncio.run(scenario())
    [result] = soba.server.tool_results()
    assert "2000 of 2000" in result and "1999" not in result and "\x1b" not in result
