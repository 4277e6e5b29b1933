"""The file tools see what a sandboxed command sees, under each back end."""

import os
import tempfile
from pathlib import Path

import pytest

from support.command import configure
from support.sandbox import only_bubblewrap, only_landlock
from support.script import bash, call


def read(path):
    return call("read", path=str(path))


@pytest.fixture
def real_tmp():
    """A folder of the host's /tmp that holds nothing that a command needs."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (Path(folder) / "file").write_text("host")
        yield Path(folder)


def test_read_and_cat_agree(soba, home, workspace, tmp_path, real_tmp, backend):
    configure(maxTurns=9)
    for file in (tmp_path / "sibling", home / "notes", home / ".ssh/id", home / "dotfiles/aws"):
        file.parent.mkdir(exist_ok=True)
        file.write_text(file.name)
    (home / ".aws").mkdir()
    (home / ".aws/credentials").symlink_to("../dotfiles/aws")
    (workspace / "key").symlink_to(home / ".ssh/id")
    (workspace / "host").symlink_to(real_tmp)
    (tmp_path / "keys").symlink_to("home/.ssh")
    (private := tmp_path / "private").mkdir(0o700)
    (private / "file").write_text("private")
    if os.geteuid() == 0:
        os.chown(private, 12345, 12345)
    else:
        private.chmod(0)
    host = "host" if backend == "landlock" else None
    expected = {
        "../sibling": "sibling",
        "~/notes": "notes",
        f"/tmp/..{home}/notes": "notes",
        f"{real_tmp}/file": host,
        "host/file": host,
        **dict.fromkeys(["~/.ssh/id", "key", "../keys/id", "~/dotfiles/../.ssh/id"]),
        **dict.fromkeys(["~/.soba/config.json", "../private/file"]),
    }
    script = "".join(f"cat {path} 2>/dev/null || printf None; echo\n" for path in expected)
    try:
        catted, linked, *results = soba.use(
            [bash(script), read("~/.aws/credentials"), *map(read, expected)]
        )
    finally:
        private.chmod(0o700)
    assert catted.split() == list(map(str, expected.values()))
    assert "closed to tools" in linked
    for result, (path, text) in zip(results, expected.items(), strict=True):
        assert result == text if text else path in result, path


@only_bubblewrap
def test_tmp_is_one_folder_to_commands_and_to_every_file_tool(soba, workspace, real_tmp):
    name = f"{real_tmp}/file"
    (workspace / "link").symlink_to(name)
    missing, _, _, shown, linked, relative, listed = soba.use(
        [
            read(name),
            call("write", path=name, content="one"),
            call("edit", path="link", old="one", new="two"),
            bash(f"cat {name}; echo 3 > {name}; ln -s ..{workspace} /tmp/up; echo 4 > a"),
            *map(read, [name, "/tmp/up/a", "/tmp"]),
        ]
    )
    assert "/tmp is the session's own temp folder" in missing
    assert (shown, linked, relative) == ("two", "3\n", "4\n") and "up" in listed.split()
    assert (real_tmp / "file").read_text() == "host"


@only_bubblewrap
@pytest.mark.parametrize("way", ["added", "full"])
def test_tmp_is_the_real_one_where_it_is_so_for_a_command(soba, real_tmp, way):
    ways = {"added": {"add_dirs": [real_tmp]}, "full": {"overrides": {"permissions": "full"}}}
    name = f"{real_tmp}/file"
    assert soba.use([bash(f"cat {name}"), read(name)], **ways[way]) == ["host", "host"]


@only_landlock
def test_a_tmp_that_is_read_only_to_commands_is_so_to_write(soba, real_tmp):
    (refused,) = soba.use(call("write", path=f"{real_tmp}/new", content="x"))
    assert "use $TMPDIR in place of /tmp" in refused and not (real_tmp / "new").exists()


def test_search_outside_the_workspace_finds_what_a_command_could(soba, home, real_tmp, backend):
    for name in ("notes/a", ".ssh/id", "private/b"):
        (home / name).parent.mkdir()
        (home / name).write_text("needle")
    (home / "private/secret-name").symlink_to("/etc")
    (home / "notes/key").symlink_to("../.ssh/id")
    (home / "notes/environ").symlink_to("/proc/self/environ")
    (home / "private").chmod(0o700 if os.geteuid() == 0 else 0)
    if os.geteuid() == 0:
        os.chown(home / "private", 12345, 12345)
    try:
        found, one, written, system = soba.use(
            [
                call("search", pattern="needle|PATH", path="~"),
                call("search", pattern="needle", path="~/notes/a"),
                call("search", pattern="host", path=str(real_tmp)),
                call("search", pattern="PATH", path="/proc/self"),
            ]
        )
    finally:
        (home / "private").chmod(0o700)
    assert [line for line in found.split("\n") if line[0] != "["] == [one]
    assert one == f"{home}/notes/a:1:needle"
    assert "could not be read" in found and "secret-name" not in found and ".ssh" not in found
    assert ("file:1:host" in written) == (backend == "landlock")
    assert "never open" in system
