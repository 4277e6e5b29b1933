import os
from codecs import BOM_UTF8

import pytest

from support.script import call


def write(content, path="a"):
    return call("write", path=path, content=content)


@pytest.fixture
def file(workspace):
    return workspace / "a"


def after(action, step):
    """`step`, once the user has done `action`."""

    def play(body):
        action()
        return step

    return play


def test_a_new_file_gets_its_folders_and_exactly_its_bytes(soba, workspace):
    result = soba.run(write("é\r\nb\n", path="x/y/z"), "Done.")
    assert (workspace / "x/y/z").read_bytes() == "é\r\nb\n".encode()
    assert result.changed == ("x/y/z",) and os.listdir(workspace / "x/y") == ["z"]


def test_a_replaced_file_keeps_its_bom_endings_and_mode(soba, file):
    file.write_bytes(BOM_UTF8 + b"a\r\nb\r\n")
    file.chmod(0o751)
    soba.use(call("read", path="a"), write("c\nd\n"))
    assert file.read_bytes() == BOM_UTF8 + b"c\r\nd\r\n"
    assert file.stat().st_mode & 0o7777 == 0o751


def test_a_reader_of_the_old_file_never_sees_part_of_the_new(soba, file):
    file.write_text("old")
    with file.open() as reader:
        soba.use(call("read", path="a"), write("new"))
        assert (reader.read(), file.read_text()) == ("old", "new")


def test_a_link_is_written_through(soba, workspace, file):
    file.write_text("old")
    (workspace / "link").symlink_to("a")
    soba.use(call("read", path="a"), write("new", path="link"))
    assert (workspace / "link").is_symlink() and file.read_text() == "new"


def test_a_file_that_changed_since_it_was_read_must_be_read_again(soba, file):
    file.write_text("one")
    results = soba.use(
        call("read", path="a"),
        after(lambda: file.write_text("two"), write("lost")),
        call("read", path="a"),
        write("three"),
        write("four"),
    )
    assert "changed since you read it" in results[1] and results[2] == "two"
    assert file.read_text() == "four"


def test_an_edit_does_not_count_as_reading_the_users_change(soba, file):
    file.write_text("one\n")
    results = soba.use(
        call("read", path="a"),
        after(lambda: file.write_text("one\nmine\n"), call("edit", path="a", old="one", new="1")),
        write("lost"),
    )
    assert "changed since you read it" in results[2] and file.read_text() == "1\nmine\n"


def test_touching_a_file_is_not_a_change(soba, file):
    file.write_text("one")
    soba.use(call("read", path="a"), after(lambda: os.utime(file, (1, 1)), write("two")))
    assert file.read_text() == "two"


def test_the_same_content_changes_nothing(soba, file):
    file.write_text("same")
    assert soba.run(write("same"), "Done.").changed == ()


def test_bytes_that_the_model_could_not_see_are_not_destroyed(soba, file):
    file.write_bytes(b"caf\xe9\n")
    assert "would destroy them" in soba.use(write("caf\ufffd\nmore\n"))[0]
    assert file.read_bytes() == b"caf\xe9\n"


def test_a_key_is_hidden_from_the_model_and_survives_on_disk(soba, file):
    key = "sk-test-0123456789"
    file.write_text(f"KEY={key}\nDEBUG=0\n")
    events, asked = [], []
    results = soba.use(
        call("read", path="a"),
        write("KEY=[key hidden]\nDEBUG=1\n"),
        call("edit", path="a", old="KEY=[key hidden]", new="TOKEN=[key hidden]"),
        call("edit", path="a", old="DEBUG=0", new="DEBUG=1"),
        call("search", pattern="KEY"),
        overrides={"apiKey": key, "permissions": "ask"},
        approve=lambda request: asked.append(request.diff) or True,
        on_event=events.append,
    )
    assert "holds a key" in results[1] and "holds a key" in results[2]
    assert key not in str(results) + str(events)
    assert [" KEY=[key hidden]\n" in diff for diff in asked] == [True]
    assert file.read_text() == f"KEY={key}\nDEBUG=1\n"


def test_a_path_that_cannot_be_a_file_gets_its_reason(soba, workspace, file):
    file.touch()
    (workspace / "folder").mkdir()
    os.mkfifo(workspace / "pipe")
    expected = {
        "new/": "file's name",
        "folder": "it is a folder",
        "a/b": "not a folder",
        "pipe": "not a regular file",
    }
    results = soba.use([write("x", path=path) for path in expected])
    for result, message in zip(results, expected.values(), strict=True):
        assert message in result


def test_a_try_at_converting_crlf_is_told_how(soba, workspace):
    (workspace / "run.sh").write_bytes(b"echo\r\n")
    results = soba.use(
        call("write", path="run.sh", content="echo\n"),
        call("edit", path="run.sh", old="\r\n", new="\n"),
    )
    assert ["end in CRLF" in result for result in results] == [True, True]
