import re
from codecs import BOM_UTF8

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.command import full_disk
from support.script import call


def edit(old, new, path="a", **arguments):
    return call("edit", path=path, old=old, new=new, **arguments)


@pytest.fixture
def file(workspace):
    return workspace / "a"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nb\nC\nd", b"a\r\nb\nC\r\nd\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (BOM_UTF8 + b"a\n", "a", "b", BOM_UTF8 + b"b\n"),
        (b"caf\xe9 a=1\r", "a=1", "a=2", b"caf\xe9 a=2\r"),
        (b"a.*b \\1\n", ".*", "\\g<0>$&", b"a\\g<0>$&b \\1\n"),
    ],
    ids=["crlf", "lf", "mixed", "unfinished", "bom", "not-utf8", "not-a-regex"],
)
def test_only_the_matched_text_changes(soba, file, before, old, new, after):
    file.write_bytes(before)
    result = soba.run(edit(old, new), "Done.")
    assert (file.read_bytes(), result.changed) == (after, ("a",))


@st.composite
def cases(draw):
    """A file as the units that the model sees as one character each, and an edit of it."""
    endings = draw(st.sampled_from([["\n"], ["\r\n"], ["\n", "\r\n"]]))
    units = draw(st.lists(st.sampled_from([*"ab\té😀", *endings * 2]), min_size=1, max_size=14))
    start = draw(st.integers(0, len(units) - 1))
    end = draw(st.integers(start + 1, len(units)))
    old = "".join(unit[-1] for unit in units[start:end])
    new = draw(st.text("abé\n", max_size=5).filter(lambda text: text != old))
    return draw(st.sampled_from(["", "\ufeff"])), units, old, new, draw(st.booleans())


@settings(max_examples=15)
@given(batch=st.lists(cases(), min_size=12, max_size=12))
@pytest.mark.slow
def test_an_edit_is_a_plain_replacement_that_keeps_every_other_byte(soba, workspace, batch):
    calls = []
    for index, (bom, units, old, new, everywhere) in enumerate(batch):
        (workspace / str(index)).write_bytes((bom + "".join(units)).encode())
        calls.append(edit(old, new, path=str(index), all=everywhere))
    soba.use(calls)
    for index, (bom, units, old, new, everywhere) in enumerate(batch):
        after = (workspace / str(index)).read_bytes().decode()
        seen = "".join(unit[-1] for unit in units)
        if not everywhere and seen.find(old) != seen.rfind(old):
            assert after == bom + "".join(units)
            continue
        assert after.replace("\r\n", "\n") == bom + seen.replace(old, new)
        kept, end = [], 0
        for match in re.finditer(re.escape(old), seen):
            kept.append("".join(units[end : match.start()]))
            end = match.end()
        pattern = ".*".join(map(re.escape, [*kept, "".join(units[end:])]))
        assert re.fullmatch(bom + pattern, after, re.DOTALL)
        if "\r\n" not in units:
            assert "\r" not in after
        elif "\n" not in units:
            assert after.count("\n") == after.count("\r\n")


def test_a_script_stays_executable_and_a_link_stays_a_link(soba, workspace, file):
    file.write_text("echo 1\n")
    file.chmod(0o755)
    (workspace / "link").symlink_to("a")
    result = soba.run(edit("1", "2", path="link"), "Done.")
    assert (file.read_text(), file.stat().st_mode & 0o7777) == ("echo 2\n", 0o755)
    assert (workspace / "link").is_symlink() and result.changed == ("a",)


def test_several_matches_are_refused_with_their_lines_unless_all_is_set(soba, file):
    file.write_text("x\ny\nx\n")
    refused, done = soba.use(edit("x", "1"), edit("x", "2", all=True))
    assert "2 places in a (lines 1, 3)" in refused and done == "Edited a in 2 places."
    assert [line[:3] for line in refused.splitlines()[1:]] == ["1: ", "3: "]
    assert file.read_text() == "2\ny\n2\n"


@pytest.mark.parametrize(
    ("text", "old", "hints"),
    [
        ("f() {\n\tgo()\n}\n", "f() {\n    go()", ["1 tab where `old` has 4 spaces", "\n\tgo()"]),
        ("one  \ntwo\n", "one\ntwo", ["at the end of a line"]),
        ("one\u00a0two\n", "one two", ["no-break spaces"]),
        ("#\n" * 50 + "total = price * 3\n", "total = cost * 3", ["line 49", "total = price * 3"]),
        ("value = NEW\n", "value = OLD", ["already there"]),
        ("abc\n", "zzzzzz", ["Nothing there is like it"]),
    ],
)
def test_a_miss_names_its_cause_and_shows_the_nearest_text(soba, file, text, old, hints):
    file.write_text(text)
    (result,) = soba.use(edit(old, "value = NEW"))
    assert all(hint in result for hint in hints), result
    assert file.read_text() == text


def test_an_edit_that_partly_matches_applies_nothing_however_often_it_is_retried(soba, file):
    file.write_text("one\ntwo\n")
    results = soba.use(*(edit("one\nthree", "one\nadded\nthree") for _ in range(2)))
    assert all("not found" in result for result in results) and file.read_text() == "one\ntwo\n"


def test_the_edits_of_one_turn_run_in_order_and_each_has_its_own_result(soba, file):
    file.write_text("a\n")
    results = soba.use([edit("a", "b"), edit("a", "x"), edit("b", "c")])
    assert ["Edited" in result for result in results] == [True, False, True]
    assert file.read_text() == "c\n"


def test_what_cannot_be_edited_gets_its_reason(soba, workspace, file):
    file.write_text("a\n")
    (workspace / "wide").write_text("a\n", encoding="utf-16")
    (workspace / "huge").write_bytes(b"a" * ((8 << 20) + 1))
    (workspace / "many").write_text("a" * 50_001)
    expected = {
        "is empty": edit("", "b"),
        "are the same": edit("a", "a"),
        "use search": edit("a", "b", path="missing"),
        "UTF-16": edit("a", "b", path="wide"),
        "over 8 MiB": edit("a", "b", path="huge"),
        "too much": edit("a", "b", path="many", all=True),
        "it is a folder": edit("a", "b", path="."),
    }
    assert soba.run(*expected.values(), "Done.").changed == ()
    for result, message in zip(soba.server.tool_results(), expected, strict=True):
        assert message in result


def test_the_event_carries_a_diff(soba, file):
    file.write_text("".join(f"{n}\n" for n in range(1, 21)))
    events = []
    soba.run(edit("10\n", "ten\n"), "Done.", on_event=events.append)
    assert [event.diff for event in events if event.type == "tool_finished"] == [
        "--- a/a\n+++ b/a\n@@ -7,7 +7,7 @@\n 7\n 8\n 9\n-10\n+ten\n 11\n 12\n 13\n"
    ]


def test_a_full_disk_leaves_files_whole(soba, server, workspace, file):
    text = "start\n" + "x" * 9000
    file.write_text(text)
    server.play(
        call("read", path="a"),
        edit("start", "begin"),
        call("write", path="a", content="y" * 9000),
        call("write", path="new", content="y" * 9000),
        "Done.",
    )
    done = soba(
        "--no-session",
        "Change it",
        **full_disk(4096),
    )
    assert done.returncode == 0, done.stderr
    assert ["Nothing was changed" in result for result in server.tool_results()[1:]] == [True] * 3
    assert list(workspace.iterdir()) == [file] and file.read_text() == text
