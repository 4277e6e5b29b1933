"""A file that no rename can replace is written in place. Each test has its own mount namespace."""

import os
import shlex
import subprocess

import pytest

from support.programs import lacking, need
from support.script import call

pytestmark = pytest.mark.skipif(os.uname().sysname != "Linux", reason="needs mount namespaces")


@pytest.fixture
def run_mounted(soba, server):
    """Run a script, in which `soba` has the model make `calls`, and return their results."""
    unshare = [need("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        lacking("user namespaces are not allowed")
    # Without its capabilities, the namespace's root obeys a folder's mode.
    command = [need("setpriv"), "--bounding-set=-all", "soba", *soba.flags, "Change them"]

    def run(script, calls):
        server.play(calls, "Done.")
        script = f"soba() {{ {shlex.join(command)}; }}\n{script}"
        subprocess.run([*unshare, "sh", "-ec", script], stdin=subprocess.DEVNULL, check=True)
        return server.tool_results()

    return run


def edit(path, new):
    return call("edit", path=path, old="old", new=new)


def test_a_mounted_file_and_one_in_a_closed_folder_are_changed(run_mounted, workspace, tmp_path):
    script = """
        mkdir frozen closed
        for name in ../one ../two ../three closed/file closed/linked; do echo old text > $name; done
        touch mounted locked frozen/file
        ln closed/linked ../link
        chmod a-w closed
        mount --bind ../one mounted
        mount --bind -o ro frozen frozen
        mount --bind ../two frozen/file
        mount --bind -o ro ../three locked
        soba
    """
    *_, locked, linked, created = run_mounted(
        script,
        [
            edit("mounted", "much longer"),
            edit("closed/file", "new"),
            call("read", path="frozen/file"),
            call("write", path="frozen/file", content="short"),
            edit("locked", "new"),
            edit("closed/linked", "new"),
            call("write", path="frozen/new", content="new"),
        ],
    )
    names = ("one", "workspace/closed/file", "two", "three", "link")
    texts = [(tmp_path / name).read_text() for name in names]
    assert texts == ["much longer text\n", "new text\n", "short", "old text\n", "old text\n"]
    assert "read-only" in locked and "hard links" in linked and "Read-only file system" in created
    assert not [*workspace.rglob(".soba-*"), *(tmp_path / "tmp").glob("soba-backup-*")]


@pytest.mark.slow
def test_a_full_disk_leaves_a_mounted_file_as_it_was(run_mounted, tmp_path):
    # A file with a hole runs out of room while it is overwritten, after its start has changed.
    script = """
        mkdir ../disk
        mount -t tmpfs -o size=256k tmpfs ../disk
        for name in grows sparse; do
            echo old > ../disk/$name; touch $name; mount --bind ../disk/$name $name
        done
        truncate -s 200000 sparse
        head -c 300000 /dev/zero > ../disk/filler || true
        soba
        cp grows sparse ..
    """
    grows, _, sparse = run_mounted(
        script,
        [
            edit("grows", "x" * 70_000),
            call("read", path="sparse"),
            call("write", path="sparse", content="x" * 70_000),
        ],
    )
    assert all("No space left on device. Nothing was changed" in r for r in (grows, sparse))
    assert (tmp_path / "grows").read_bytes() == b"old\n"
    assert (tmp_path / "sparse").read_bytes() == b"old\n".ljust(200_000, b"\0")
    assert not [*(tmp_path / "tmp").glob("soba-backup-*")]
