import json
import os
import random
import re
import subprocess
from codecs import BOM_UTF8, BOM_UTF16_BE

import pytest

from support.script import call


def read(path, **arguments):
    return call("read", path=path, **arguments)


def numbered(first, last):
    return "".join(f"line {n}\n" for n in range(first, last + 1))


def test_text_keeps_its_tabs_and_loses_its_bom_and_crs(soba, workspace):
    (workspace / "main.go").write_bytes(BOM_UTF8 + "func é() {\r\n\treturn\r\n}".encode())
    assert soba.use(read("main.go")) == ["func é() {\n\treturn\n}"]


def test_a_page_says_what_it_left_out_and_how_to_get_it(soba, workspace):
    (workspace / "a").write_text(numbered(1, 450))
    first, rest, part, greedy, past = soba.use(
        read("a"),
        read("a", offset=401),
        read("a", offset=7, limit=2),
        read("a", limit=9999),
        read("a", offset=451),
    )
    assert first == greedy == numbered(1, 400) + "\n[Lines 1-400 of 450. For more, use offset=401.]"
    assert rest == numbered(401, 450)
    assert part == numbered(7, 8) + "\n[Lines 7-8 of 450. For more, use offset=9.]"
    assert "past the end: a has 450 lines" in past


def test_a_far_offset_in_a_large_file(soba, workspace):
    (workspace / "a").write_text(numbered(1, 300_000))
    assert soba.use(read("a", offset=299_999)) == [numbered(299_999, 300_000)]


def test_the_limits_are_settings(soba, workspace):
    (workspace / "short").write_text("a\nb\nc\nd\n")
    (workspace / "wide").write_text(numbered(1, 9))
    limits = {"limits": {"readLines": 3, "readBytes": 15}}
    short, wide = soba.use(read("short"), read("wide"), overrides=limits)
    assert short.startswith("a\nb\nc\n\n[Lines 1-3 of 4.")
    assert wide.startswith(numbered(1, 2) + "\n[Lines 1-2 of 9.")


def test_a_small_window_bounds_a_page_whatever_the_limits_say(soba, workspace):
    (workspace / "a").write_text(numbered(1, 20_000))
    overrides = {"contextWindow": 8192, "limits": {"readLines": 10**6, "readBytes": 10**9}}
    (page,) = soba.use(read("a"), overrides=overrides)
    following = int(re.search(r"offset=(\d+)", page)[1])
    assert len(page) <= 8192 and page.startswith(numbered(1, following - 1) + "\n[")


def test_a_long_line_is_cut_between_characters_and_its_command_gives_the_rest(soba, workspace):
    (workspace / "a b").write_text("x" + "я" * 60 + "\nnext\n")
    (page,) = soba.use(read("a b"), overrides={"limits": {"readBytes": 100}})
    command = re.search(r"use bash: (.*)", page)[1]
    rest = subprocess.run(command, shell=True, capture_output=True, encoding="utf-8").stdout
    assert page.partition("\n")[0] + rest == (workspace / "a b").read_text()


def test_a_folder_is_listed_in_order_and_in_pages(soba, workspace):
    for name in ("b", "a\nz", ".hidden"):
        (workspace / name).touch()
    (workspace / "sub").mkdir()
    (workspace / "loop").symlink_to("loop")
    whole, page, empty = soba.use(read("."), read(".", offset=3, limit=1), read("sub"))
    assert whole == ".hidden\na\\nz\nb\nloop\nsub/\n"
    assert page == "b\n\n[Lines 3-3 of 5. For more, use offset=4.]"
    assert empty == "[The folder is empty.]"


def test_what_is_not_utf8_text_is_explained(soba, workspace):
    expected = {
        "empty": (b"", "is empty"),
        "latin": (b"caf\xe9\n", "not UTF-8"),
        "binary": (b"\x7fELF\0\0", "binary file (6 bytes)"),
        "wide": ("text".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        "wider": ("text".encode("utf-32"), "UTF-32"),
        "odd": ("text".encode("utf-16") + b"x", "text\ufffd\n[\ufffd may stand for bytes that are"),
        "bare": ("".encode("utf-16"), "is empty"),
    }
    for name, (data, _) in expected.items():
        (workspace / name).write_bytes(data)
    for result, (_, note) in zip(soba.use(*map(read, expected)), expected.values(), strict=True):
        assert note in result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "missing"}, "does not exist"),
        ({"path": "file/inner"}, "not a folder"),
        ({"path": "pipe"}, "not a regular file"),
        ({"path": "a\0b"}, "NUL"),
        ({"path": "x" * 5000}, "too long"),
        ({"path": "file", "offset": -1}, "Invalid arguments"),
        ({"lines": "file"}, "Invalid arguments"),
    ],
)
def test_a_bad_call_gets_its_reason(soba, workspace, arguments, message):
    (workspace / "file").touch()
    os.mkfifo(workspace / "pipe")
    assert message in soba.use(call("read", **arguments))[0]


def test_a_guessed_name_is_answered_with_the_real_ones(soba, workspace):
    for name in ("users.py", "src/app.py", *(f"many/{n}" for n in range(31))):
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).touch()
    top, inner, crowded, edit = soba.use(
        read("user.py"),
        read("src/lib/app.py"),
        read("many/x"),
        call("edit", path="src/main.py", old="a", new="b"),
    )
    assert top == "user.py does not exist. The workspace holds: many/, src/, users.py"
    assert inner == "src/lib/app.py does not exist. src holds: app.py"
    assert crowded == "many/x does not exist. Use search to find the right path."
    assert edit.startswith("src/main.py does not exist. src holds: app.py\nTo find which file")


def offsets_in(page):
    return [int(n) for n in re.search(r"offset=([\d, ]+)\.\]", page)[1].split(", ")]


def test_the_schema_states_the_configured_limit_in_few_bytes(soba, server):
    soba.run("Done.", overrides={"contextWindow": 200_000, "limits": {"readLines": 1234}})
    spec = next(t["function"] for t in server.last["tools"] if t["function"]["name"] == "read")
    fields = spec["parameters"]["properties"]
    assert "at most 1234" in fields["limit"]["description"] and "numbered" in fields
    assert len(json.dumps(spec, separators=(",", ":"))) < 420


def test_a_cut_page_lists_the_other_pages_and_one_turn_gets_them(soba, workspace):
    (workspace / "a").write_text(numbered(1, 3000))
    first, *rest, written = soba.use(
        read("a"),
        [read("a", offset=n) for n in range(401, 3000, 400)],
        call("write", path="a", content="new"),
    )
    assert first == numbered(1, 400) + (
        "\n[Lines 1-400 of 3000. You can ask for all the other pages in one turn: "
        "offset=401, 801, 1201, 1601, 2001, 2401, 2801.]"
    )
    assert "".join(page.partition("\n[")[0] for page in rest) == numbered(401, 3000)
    assert written.startswith("Replaced")


@pytest.mark.parametrize(
    ("seed", "window", "read_bytes"), [(0, 200_000, 3000), (1, 40_000, 9000), (2, 60_000, 10**6)]
)
def test_following_the_offsets_gives_every_line_once(soba, workspace, seed, window, read_bytes):
    """Pages are cut by bytes, and each call gets fewer bytes the more calls its turn has."""
    chance = random.Random(seed)
    lines = ["я" * chance.choice([0, 3, 20, 90]) + "\n" for _ in range(1200)]
    (workspace / "a").write_text("".join(lines), newline="\r\n")
    limits = {"readBytes": read_bytes, "readLines": 150}
    pages, offsets, batches = [], [1], []
    while offsets:
        batches.append(len(offsets))
        pages += soba.use(
            [read("a", offset=n, numbered=True) for n in offsets],
            overrides={"contextWindow": window, "limits": limits},
        )
        offsets = offsets_in(pages[-1]) if "offset=" in pages[-1] else []
    shown = "".join(page.partition("\n[")[0] for page in pages)
    assert shown == "".join(f"{n}\t{line}" for n, line in enumerate(lines, 1))
    assert max(batches) > 1


def test_a_large_file_has_a_total_and_a_huge_one_a_size(soba, workspace):
    (workspace / "large").write_text(numbered(1, 200_000))
    with open(workspace / "huge", "w") as file:
        file.write(numbered(1, 2000))
        file.truncate(1 << 30)
    large, huge = soba.use([read("large", limit=1), read("huge", limit=1)])
    assert "[Lines 1-1 of 200000. " in large and f"of a file of {1 << 30} bytes. " in huge


def test_utf16_is_paged_like_other_text(soba, workspace):
    text = "日本\u0a0a\r\n😀\r\nlast"  # the third character's bytes are two newlines
    (workspace / "little").write_bytes(text.encode("utf-16"))
    (workspace / "big").write_bytes(BOM_UTF16_BE + text.encode("utf-16-be"))
    assert soba.use([read("little"), read("big", offset=2, limit=1, numbered=True)]) == [
        "日本\u0a0a\n😀\nlast",
        "2\t😀\n\n[Lines 2-2 of 3. For more, use offset=3.]",
    ]
