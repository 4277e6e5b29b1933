"""`write` replaces only what the model has seen."""

import pytest

from support.script import bash, call

TEXT = "first = 1\nsecond = 2\nthird = 3\n"
UNREAD = "you have not read all of it"


def read(path="a", **arguments):
    return call("read", path=path, **arguments)


def write(path="a", content="new"):
    return call("write", path=path, content=content)


@pytest.fixture
def file(workspace):
    (workspace / "a").write_text(TEXT)
    return workspace / "a"


def test_an_unread_file_is_kept_however_often_it_is_tried(soba, file):
    glances = [call("search", pattern="first"), read("."), read(offset=9)]
    result = soba.run([write(), *glances, write()], "Done.")
    first, *_, second = soba.server.tool_results()
    assert first == second and UNREAD in first and "Read it first" in first
    assert (file.read_text(), result.changed) == (TEXT, ())


def test_an_edit_keeps_a_file_known_but_does_not_make_it_so(soba, file):
    edits = [call("edit", path="a", old=old, new="0") for old in "12"]
    results = soba.use([edits[0], write(content="lost"), read(), edits[1], write()])
    assert UNREAD in results[1] and file.read_text() == "new"


def test_pages_add_up_in_any_order_but_not_across_a_change(soba, file):
    def change(body):
        file.write_text(TEXT.upper())
        return [read(offset=2, limit=1), write(), read(offset=3), read(limit=1), write()]

    results = soba.use([read(limit=1), read(offset=3), write()], change)
    assert "only part of a" in results[2] and "offset=2" in results[2]
    assert UNREAD in results[4] and file.read_text() == "new"


@pytest.mark.slow
def test_what_cannot_be_read_in_full_can_be_replaced_after_one_try(soba, workspace):
    files = {
        "binary": b"\x7fELF\0\0",
        "image": b"\x89PNG\r\n\x1a\n\0\0",
        "large image": b"\xff\xd8\xff" + bytes(5_000_000),
        "large": b"line\n" * 60_000,
        "one line": b"x" * 100_000,
    }
    for name, data in files.items():
        (workspace / name).write_bytes(data)
    first = soba.run([*map(write, files), *map(read, files)], "Done.")
    assert [UNREAD in result for result in soba.server.tool_results()[:5]] == [True] * 5
    soba.use([*map(write, files)], session=first.session_id)
    assert [(workspace / name).read_bytes() for name in files] == [b"new"] * 5


def test_no_read_is_needed_where_nothing_unseen_is_lost(soba, workspace, file):
    (workspace / "empty").touch()
    results = soba.use(
        [
            write(content=TEXT),
            write("own", "old"),
            bash("seq 3 > $TMPDIR/scratch"),
            *map(write, ["a", "own", "empty", "$TMPDIR/scratch"]),
        ]
    )
    assert results[0] == "a already has that content."
    assert [result.split()[0] for result in results[3:]] == ["Replaced"] * 4


def test_a_command_counts_only_if_it_shows_the_whole_file(soba, workspace):
    for name in ("printed", "patched", "appended", "source", "cut"):
        (workspace / name).write_text(f"{TEXT}# {name}\n")
    shown, unseen = ["printed", "heredoc", "printf"], ["patched", "appended", "moved", "cut"]
    command = (
        "cat printed; head -n 2 cut; sed -i s/1/0/ patched; echo x >> appended; mv source moved\n"
        "printf 'c\\nd\\n' > printf; cat > heredoc <<EOF\none\ntwo\nEOF"
    )
    edit = call("edit", path="heredoc", old="one", new="1")
    soba.use(bash(command), [edit, *map(write, shown + unseen)])
    assert [name for name in shown + unseen if (workspace / name).read_text() == "new"] == shown


def test_only_a_read_counts_once_a_known_file_has_changed(soba, file):
    results = soba.use([read(), bash("echo changed > a; cat a"), write(), read(), write()])
    assert "has changed since you read it" in results[2] and file.read_text() == "new"


def test_a_prompt_counts_only_if_it_holds_the_files_present_text(soba, workspace):
    names = ["attached.py", "outdated.py", "named.py"]
    for name in names:
        (workspace / name).write_text(f"{TEXT}# {name}\n")
    attached = f"attached.py:\n```\n{TEXT}# attached.py\n```\noutdated.py:\n```\n{TEXT}```"
    result = soba.run([*map(write, names)], "Done.", prompt=f"Redo @named.py\n\n{attached}")
    assert result.changed == ("attached.py",)


def test_a_resumed_session_knows_what_it_knew_and_no_more(soba, workspace):
    names = ["edited", "paged", "read", "written"]
    for name in names[:3]:
        (workspace / name).write_text(TEXT)
    edit = call("edit", path="edited", old="1", new="0")
    first = soba.run([edit, read("paged", limit=1), read("read"), write("written", "old")], "Done.")
    second = soba.run([*map(write, names)], "Done.", session=first.session_id)
    assert second.changed == ("read", "written")
