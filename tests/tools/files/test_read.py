import os
import re
import subprocess
from codecs import BOM_UTF8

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
        "wide": ("text".encode("utf-16"), "UTF-16"),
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
