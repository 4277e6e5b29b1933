"""A program that leaves a run on a hub, in any way, has cancelled it by the time it exits."""

import asyncio
import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
import threading

import pytest

import soba
from support.cable import Cable
from support.hub import until
from support.script import Turn

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("storage", [{}])]

PROGRAM = """
import asyncio, os, signal, sys, soba
HOSTED = {{"accept": ["hosted"]}}

def interrupt(event=None):
    if not event or event.type == "text_delta":
        os.kill(os.getpid(), signal.SIGINT)

async def until_text(events):
    async for event in events:
        if event.type == "text_delta":
            return

async def main():
{}

{}
"""
LOOP = """
async for event in soba.stream("Go", **HOSTED):
    if event.type == "text_delta":
        {}
"""
WAYS = {
    "break": LOOP.format("break"),
    "an exception": LOOP.format("raise KeyError"),
    "sys.exit": LOOP.format("sys.exit(3)"),
    "Ctrl-C": LOOP.format("interrupt()"),
    "Ctrl-C twice": LOOP.format("interrupt(); interrupt()"),
    "break, and a moment more": LOOP.format("break") + "for _ in range(4): await asyncio.sleep(0)",
    "a stream that is kept": 'global kept; await until_text(kept := soba.stream("Go", **HOSTED))',
    "a session": """
async with soba.open_session(**HOSTED) as session:
    await until_text(session.stream("Go"))
""",
    "a task that is left": """
seen = asyncio.Event()
on_event = lambda event: event.type == "text_delta" and seen.set()
task = asyncio.create_task(soba.arun("Go", on_event=on_event, **HOSTED))
await seen.wait()
""",
}


def start(app, body, last="asyncio.run(main())", url=None):
    text = PROGRAM.format(textwrap.indent(body, "    "), last)
    env = os.environ | {"SOBA_HUB_URL": url or app.hub.url, "SOBA_HUB_KEY": app.key}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", text], env=env, text=True, **pipes)


def stored_runs(hub):
    """Whether each run has been cancelled, or is being."""
    with contextlib.closing(sqlite3.connect(hub.home / ".soba/hub.db")) as db:
        rows = db.execute("SELECT cancelling, status FROM runs ORDER BY created").fetchall()
    return [bool(cancelling) or status == "cancelled" for cancelling, status in rows]


@pytest.fixture
def app(hub, server):
    server.otherwise = Turn("Thinking", ending="hang")
    return hub.app("Shop", "--monthly-budget", "99")


def test_every_way_of_leaving_cancels_the_run(app):
    programs = {name: (body,) for name, body in WAYS.items()}
    programs["soba.run"] = "pass", 'soba.run("Go", on_event=interrupt, **HOSTED)'
    cancelled, noisy = {}, {}
    for name, program in programs.items():
        errors = start(app, *program).communicate()[1]
        cancelled[name] = stored_runs(app.hub)[len(cancelled)]
        if "RuntimeError" in errors or "never retrieved" in errors:
            noisy[name] = errors
    assert cancelled == dict.fromkeys(programs, True)
    assert not noisy


class SlowAnswer(Cable):
    """It holds back the hub's answers on its first connection, until `release` is set."""

    def __init__(self, port):
        self.release, self._first = threading.Event(), threading.Lock()
        super().__init__(port)

    def _carry(self, source, sink):
        if source.getpeername()[1] in self.ports and self._first.acquire(blocking=False):
            self.release.wait()
        super()._carry(source, sink)


def test_a_run_is_cancelled_if_the_program_ends_before_it_has_learnt_the_id(app):
    body = """
task = asyncio.create_task(soba.arun("Go", **HOSTED))
await asyncio.to_thread(input)
"""
    cable = SlowAnswer(app.hub.port)
    program = start(app, body, url=cable.url)
    until(lambda: stored_runs(app.hub))
    assert program.communicate("\n") == ("", "")
    cable.release.set()
    assert stored_runs(app.hub) == [True]


def test_a_cancel_waits_for_the_id_of_a_run_that_is_being_created(app):
    cable = SlowAnswer(app.hub.port)

    async def main():
        task = asyncio.create_task(soba.arun("Go", hub=cable.url, key=app.key, accept=["hosted"]))
        await asyncio.to_thread(until, lambda: stored_runs(app.hub))
        task.cancel()
        await asyncio.sleep(0)
        cable.release.set()
        await asyncio.wait([task])

    asyncio.run(main())
    assert stored_runs(app.hub) == [True]


def test_a_cancel_ends_the_tries_to_reach_a_hub_that_is_down(app):
    async def main(url):
        async with soba.open_session(hub=url, key=app.key) as session:
            task = asyncio.create_task(session.run("Go"))
            await asyncio.to_thread(until, lambda: session.status().running)
            session.cancel()
            return await task

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = asyncio.run(main(f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert (result.status, result.error.code) == ("cancelled", "cancelled")


def test_programs_exit_although_the_hub_has_frozen(app):
    leave = "print(flush=True); input(); "
    programs = [start(app, LOOP.format(leave + way)) for way in ("break", "interrupt()")]
    for program in programs:
        program.stdout.readline()
    app.hub.process.send_signal(signal.SIGSTOP)
    try:
        for program in programs:
            program.stdin.write("\n")
            program.stdin.flush()
        for program in programs:
            assert "RuntimeError" not in program.communicate()[1]
    finally:
        app.hub.process.send_signal(signal.SIGCONT)
    until(lambda: stored_runs(app.hub) == [True, True])
