"""A path means the existing file whose name differs from it only in Unicode normalisation."""

import os
import sys
from unicodedata import normalize

import pytest

from support.script import call

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="its file systems allow no twins")


def nfd(path):
    return normalize("NFD", path)


def write(path):
    return call("write", path=path, content="new")


@pytest.mark.parametrize(("on_disk", "given"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_every_tool_uses_the_existing_file_and_folders(soba, workspace, on_disk, given):
    real, path = (normalize(form, "café/sub/が.txt") for form in (on_disk, given))
    (file := workspace / real).parent.mkdir(parents=True)
    file.write_text("old")
    result = soba.run(
        [
            write(path),
            call("read", path=path),
            call("edit", path=path, old="old", new="edited"),
            call("search", path=path, pattern="edited"),
            write(path),
            write(f"{path}.bak"),
        ],
        "Done.",
    )
    refused, text, _, found, *_ = soba.server.tool_results()
    assert "already exists" in refused and (text, found) == ("old", f"{real}:1:edited")
    assert file.read_text() == "new" and len(os.listdir(workspace)) == 1
    assert result.changed == (real, f"{os.path.dirname(real)}/{os.path.basename(path)}.bak")


def test_an_exact_name_wins_and_a_tie_is_refused(soba, workspace):
    for name in ("éé", nfd("éé"), "1"):
        (workspace / name).touch()
    result = soba.run([write(nfd("éé")), write("é" + nfd("é")), write("①")], "Done.")
    assert "matches 2 names" in soba.server.tool_results()[1]
    assert set(result.changed) == {nfd("éé"), "①"} and len(os.listdir(workspace)) == 4


def test_permissions_apply_to_the_path_that_is_used(soba, workspace, tmp_path):
    (outside := tmp_path / "private").mkdir()
    (outside / "file").write_text("secret")
    (workspace / nfd("é")).symlink_to(outside)
    (workspace / nfd("ü")).symlink_to(".soba")
    (workspace / nfd("ö")).symlink_to("ö")
    read, written, protected, loop = soba.use(
        [call("read", path="é/file"), write("é/new"), write("ü/config.json"), write("ö")]
    )
    assert read == "secret" and written.startswith("é/new is outside")
    assert "read-only" in protected and "is a loop" in loop
    assert os.listdir(outside) == ["file"] and len(os.listdir(workspace)) == 3
