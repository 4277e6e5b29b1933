"""`keep_files` and `read_file` in process."""

import asyncio
import copy
import gc
import os
import pickle
import random
from pathlib import Path

import msgspec
import pytest

import soba as api
from soba.core import kept_files
from soba.snapshots.kept_copies import KeptFileCopier
from support.kept_files import refusal
from support.script import bash, call


def write(path, content="text\n"):
    return call("write", path=path, content=content)


def test_each_run_of_a_session_keeps_its_own_version(soba, server, home):
    async def main():
        async with api.open_session(**soba.options(keep_files=True)) as session:
            first = await session.run("One")
            *_, last = [event async for event in session.stream("Two")]
        assert last.result.read_file(Path("a.txt")) == b"two"
        assert last.result.run_id == last.run_id != first.run_id
        return first

    server.play(write("a.txt", "one"), "Done.", write("a.txt", "two"), "Done.")
    result = asyncio.run(main())
    assert result.read_file("./a.txt") == b"one"
    for other in (copy.copy(result), copy.deepcopy(result)):
        assert (other, hash(other), other.read_file("a.txt")) == (result, hash(result), b"one")
    decoded = msgspec.json.decode(msgspec.json.encode(result), type=api.Result)
    for other in (pickle.loads(pickle.dumps(result)), decoded):
        assert (other, refusal(other, "a.txt")) == (result, "result_detached")
    for path in ("../a.txt", "/etc/passwd", "x/../a.txt", "", ".", "a.txt\n", "a\0", "x" * 2000):
        assert refusal(result, path) == "invalid_path"

    (folder,) = (home / ".soba/kept-files").glob(result.run_id)
    os.utime(folder, (0, 0))
    later = soba.run(write("b.txt"), "Done.", keep_files=True)
    assert refusal(result, "a.txt") == "expired"
    del later
    gc.collect()
    assert not list(folder.parent.iterdir())


def test_a_run_keeps_nothing_unless_asked(soba, home):
    result = soba.run(write("a.txt"), "Done.")
    assert result.run_id and refusal(result, "a.txt") == "files_not_kept"
    assert not (home / ".soba/kept-files").exists()


@pytest.mark.slow
def test_only_the_runs_own_regular_files_are_kept(soba, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-0123456789abcdefghij")
    (outside := tmp_path / "outside").mkdir()
    for path in (outside / "a", workspace / "owners", workspace / "private.pem"):
        path.write_text("The owner's words.")
    (workspace / ".gitignore").write_text("*.log\nbuild/\n")
    (workspace / "keys").write_text("x" * ((1 << 20) - 8) + key[:20])
    command = (
        f"ln -s {outside}/a soft; ln -s {outside} linked; ln owners hard; mkfifo pipe; "
        "cp keys copied; echo x >> private.pem; echo log > a.log; echo log > b.log; "
        "mkdir -p build/x; echo page > build/x/a.html; ln -s ../owners build/link; : > empty"
    )

    def owner_writes(body):
        for name in ("b.log", "build/notes"):
            (workspace / name).write_text("The owner's words.")
        return "Done."

    overrides = {"permissions": "full", "denyPaths": ["*.pem"]}
    result = soba.run(bash(command), owner_writes, keep_files=True, overrides=overrides)
    kept = {"a.log": b"log\n", "build/x/a.html": b"page\n", "empty": b""}
    assert {path: result.read_file(path) for path in kept} == kept
    for path in ("soft", "linked", "hard", "copied", "b.log", "build", "build/link", "build/notes"):
        assert refusal(result, path) == "file_withheld", path
    for path in ("linked/a", "owners", "pipe", "private.pem"):
        assert refusal(result, path) == "file_unchanged", path


def test_a_file_that_is_swapped_at_the_last_moment_is_withheld(
    soba, workspace, tmp_path, monkeypatch
):
    def swap_and_copy(*arguments):
        (workspace / "d").rename(tmp_path / "moved")
        (workspace / "d").symlink_to(tmp_path / "moved")
        for name in ("soft", "pipe", "hard", "other"):
            (workspace / name).unlink()
        (workspace / "soft").symlink_to(tmp_path / "owners")
        os.mkfifo(workspace / "pipe")
        os.link(tmp_path / "owners", workspace / "hard")
        (workspace / "other").write_text("TEXT\n")
        return original(*arguments)

    (tmp_path / "owners").write_text("text\n")
    original, names = KeptFileCopier.copy, ["d/a", "soft", "pipe", "hard", "other"]
    monkeypatch.setattr(KeptFileCopier, "copy", swap_and_copy)
    result = soba.run([write(name) for name in (*names, "good")], "Done.", keep_files=True)
    assert {refusal(result, name) for name in names} == {"file_withheld"}
    assert result.read_file("good") == b"text\n"


@pytest.mark.slow
def test_the_limits(soba):
    command = (
        "truncate -s 64M a1 a2 a3 a4; truncate -s 67108865 a0; echo x > b; "
        "for n in $(seq 1000 1999); do : > c$n; done"
    )
    result = soba.run(bash(command), "Done.", keep_files=True)
    assert result.read_file("a4") == bytes(64 << 20) and result.read_file("c1995") == b""
    assert refusal(result, "a0") == "file_too_large"
    assert refusal(result, "b") == refusal(result, "c1996") == "too_many_files"


def test_a_valid_path_stays_inside_its_folder():
    generator, accepted = random.Random(1), 0
    for _ in range(3000):
        path = "".join(generator.choices(["a", "é", ".", "..", "/", " ", "\n"], k=5))
        if kept_files.is_valid_path(path):
            accepted += 1
            assert os.path.normpath(os.path.join("/run", path)) == f"/run/{path}"
    assert accepted > 100
