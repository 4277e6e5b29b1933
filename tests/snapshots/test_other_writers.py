"""Other sessions and other programs that write in the workspace during a run."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from soba import SobaError
from support.command import Soba, notices
from support.script import bash
from support.server import ModelServer
from support.undo import kill_during, state, undo, write


@contextmanager
def long_command(project, script):
    """Have another session's command run throughout the block. It ends with `script`."""
    started, ended = threading.Event(), []
    wait = "echo started; until test -e .venv/go; do sleep 0.02; done"
    (project / ".venv").mkdir()

    def watch(event):
        if event.type == "tool_output":
            started.set()

    with ModelServer() as server, ThreadPoolExecutor() as pool:
        run = pool.submit(Soba(server).run, bash(f"{wait}; {script}"), "Done.", on_event=watch)
        try:
            assert started.wait(30)
            yield ended
        finally:
            (project / ".venv/go").touch()
            ended.append(run.result())


@pytest.mark.parametrize("step", [write("new/b"), bash("mkdir new; printf new > new/b")])
def test_undo_reverts_only_one_sessions_work(soba, project, step):
    with long_command(project, "echo first > a.txt") as first:
        second = soba.run(step, "Done.")
    assert (first[0].changed, second.changed) == (("a.txt",), ("new/b",))
    undone = undo()
    assert (undone.restored, undone.removed, undone.run.caveat) == (["a.txt"], [], "")
    assert (project / "new/b").read_text() == "new"
    assert undo().removed == ["new/b"] and not (project / "new").exists()


def test_a_file_that_both_sessions_edit_goes_back_one_edit_at_a_time(soba, project):
    before = (project / "a.txt").read_bytes()
    with long_command(project, "echo first >> a.txt"):
        soba.use(write("a.txt", "second\n"))
    undo()
    assert (project / "a.txt").read_text() == "second\n"
    undo()
    assert (project / "a.txt").read_bytes() == before


def test_a_change_that_could_be_either_sessions_is_not_reverted_unasked(soba, project):
    (project / "generate").write_text("echo made > out")
    with long_command(project, "echo first > a.txt") as first:
        soba.use(bash("sh generate"))
    assert first[0].changed == ("a.txt",)
    assert "out (changed by another program or session)" in undo().run.caveat
    with pytest.raises(SobaError, match=r"not the run's: out\. "):
        undo()
    assert undo(force=True).removed == ["out"]


def test_a_killed_run_is_not_charged_with_a_later_runs_work(soba, project):
    (project / "generate").write_text("echo made > out")
    kill_during(soba, "rm a.txt")
    killed = next(project.parent.glob("home/.soba/snapshots/*/runs/*")).stem
    soba.use(write("b.txt"), bash("sh generate"))
    undone = undo(run_id=killed, force=True)
    assert (undone.restored, undone.removed) == (["a.txt"], [])


def test_an_edit_beside_a_background_command_is_the_runs_own(soba, project):
    before = state(project)
    server = bash("sh -c 'sleep 100'", background=True)
    result = soba.run(server, write("a.txt"), write("new/x"), write(".env"), "Done.")
    assert result.changed == ("a.txt", "new/x", ".env")
    assert not undo().run.caveat and state(project) == before and not (project / "new").exists()


@pytest.mark.parametrize("pause", [0.2, pytest.param(0, marks=pytest.mark.slow)])
def test_only_a_file_that_another_program_keeps_rewriting_is_left_out(soba, project, pause):
    before, stop, data = state(project), threading.Event(), os.urandom(2_000_000)

    def rewrite():
        while True:
            (project / "busy.db").write_bytes(os.urandom(8) + data)
            if stop.wait(pause):
                return

    with ThreadPoolExecutor() as pool:
        pool.submit(rewrite)
        try:
            steps = bash("echo 1 > a.txt; sleep 0.5"), bash("echo 2 > b.txt")
            events = soba.events(*steps, "Done.")
            assert events[-1].result.changed == ("a.txt", "b.txt")
            assert not notices(events, "no_snapshot")
            undone = undo()
        finally:
            stop.set()
    assert undone.restored == ["a.txt", "b.txt"]
    # With no pause, every snapshot may find the file just emptied, and so unchanged.
    assert "busy.db (changed by another program" in undone.run.caveat or not pause
    (project / "busy.db").unlink()
    assert state(project) == before


@pytest.mark.parametrize(
    ("command", "is_the_runs"),
    [("sed -i /first/d src/log", True), ("echo > src/log", True), ("cd src; tail log", False)],
)
def test_an_edit_to_a_file_that_another_program_keeps_writing_is_the_runs(
    soba, project, command, is_the_runs
):
    log, stop = project / "src/log", threading.Event()
    log.write_text("first\n")

    def append():
        while not stop.wait(0.02):
            with log.open("a") as file:
                file.write("more\n")

    with ThreadPoolExecutor() as pool:
        pool.submit(append)
        try:
            step = bash(f"touch new; sleep 0.1; {command}")
            result = soba.run(step, lambda body: time.sleep(0.1) or "Done.")
        finally:
            stop.set()
    assert result.changed == (("new", "src/log") if is_the_runs else ("new",))
    if is_the_runs:
        with pytest.raises(SobaError, match=r"not the run's: src/log\. "):
            undo()
    undo(force=is_the_runs)
    assert log.read_text().startswith("first\n")
