"""Commands that follow one another in one sandbox find it as if it were new."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from support.programs import need
from support.sandbox import eventually, only_bubblewrap
from support.script import bash

pytestmark = only_bubblewrap

STATE = (
    "ls -A /dev /dev/shm; stat -c %a /dev/pts/ptmx; ulimit -n; nice; ionice; "
    "wc -l < /proc/sysvipc/shm; cat /proc/[0-9]*/comm"
)


def first_processes():
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() == "soba-sandbox" and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_commands_share_a_sandbox_that_ends_with_the_session(soba):
    seen = []

    def look(body):
        seen.extend(first_processes())
        return bash("exit 3")

    # Another program's new socket or mount replaces the sandbox, so no one reuse is certain.
    calls = (bash(f"echo $$ # {number}") for number in range(10))
    *pids, failed, killed = soba.use(*calls, look, bash("kill -TERM $$"))
    assert max(map(int, pids)) > 2
    assert (failed, killed) == ("[Exit code 3.]", "[Exit code 143.]")
    [process] = seen
    eventually(lambda: has_ended(process))


@pytest.mark.slow
def test_nothing_that_a_command_leaves_reaches_the_next(soba):
    traces = [
        "(setsid env -i sleep 600 >/dev/null 2>&1 &)",
        "touch /dev/shm/left",
        "rm /dev/stdout",
        f"{need('ipcmk')} -M 4096",
        f"{need('prlimit')} --pid 1 --nofile=64",
        f"{need('renice')} -n 19 -p 1",
        f"{need('ionice')} -c 3 -p 1",
        "chmod 0 /dev/pts/ptmx",
    ]
    calls = [call for trace in traces for call in (bash(trace), bash(STATE))]
    original, *results = soba.use(bash(STATE), *calls)
    assert not any("Exit code" in result for result in results)
    assert results[1::2] == [original] * len(traces)


def test_a_command_cannot_take_over_or_stop_the_first_process(soba):
    *refused, after = soba.use(
        bash("readlink -v /proc/1/fd/0"),
        bash("head -c1 /proc/1/mem"),
        bash("for name in INT TERM STOP KILL; do kill -$name 1; done; sleep 0.05; echo on"),
    )
    assert all("Permission denied" in result for result in refused), refused
    assert after == "on\n"


def test_the_first_process_is_not_taken_for_python(soba):
    assert soba.use(bash(f"{need('pgrep')} -f '[p]ython|[i]mport'")) == ["[Exit code 1.]"]


@pytest.mark.parametrize("background", [False, True])
def test_a_command_inherits_nothing_from_python(soba, workspace, monkeypatch, background):
    def finish(body):
        eventually((workspace / "done").exists)
        return "Done."

    for name in ("LANG", "LC_ALL", "LC_CTYPE"):
        monkeypatch.delenv(name, raising=False)
    facts = "grep SigIgn /proc/self/status; ls /proc/self/fd; echo ${LC_CTYPE-unset}"
    soba.run(bash(f"({facts}) > facts; touch done", background=background), finish)
    _, ignored, *rest = (workspace / "facts").read_text().split()
    assert not int(ignored, 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)
    assert rest == ["0", "1", "2", "3", "unset"]


def test_a_sandbox_that_was_killed_or_timed_out_is_replaced(soba):
    def kill_it(body):
        [process] = first_processes()
        os.kill(process.pid, signal.SIGKILL)
        eventually(lambda: has_ended(process))
        return bash("echo $$")

    _, after_kill, timed_out, after_timeout = soba.use(
        bash("true"), kill_it, bash("sleep 600", timeout=0.05), bash("echo $$")
    )
    assert "Timed out" in timed_out
    assert after_kill == after_timeout == "2\n"


def test_an_app_with_no_interpreter_gets_a_new_sandbox_for_each_command(soba, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert soba.use(bash("echo $$"), bash("echo $$")) == ["2\n", "2\n"]


def test_a_command_that_signals_its_own_group_does_not_affect_the_next(soba):
    _, *results = soba.use(
        bash("true"),
        bash("trap 'kill 0' EXIT; echo done"),
        bash("trap '' TERM; kill 0; echo on"),
        bash("kill -KILL 0"),
        bash("kill -STOP 0", timeout=0.05),
        bash("echo next"),
    )
    assert results[:3] == ["done\n[Exit code 143.]", "on\n", "[Exit code 137.]"]
    assert "Timed out" in results[3] and results[4] == "next\n"
