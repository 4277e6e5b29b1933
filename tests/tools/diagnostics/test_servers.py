"""Language servers that behave in every way, through a scripted one in the real sandbox."""

import asyncio
import os
import socket
import uuid

import psutil
import pytest

import soba as api
from soba.core.errors import ConfigError
from soba.tools.diagnostics import reporter
from soba.tools.diagnostics import server as language_server
from support.command import configure, notices, write_json
from support.diagnostics import changing, create, edit, reports, scripted_server, write
from support.sandbox import eventually
from support.script import bash

slow = pytest.mark.slow


def use(soba, settings, *calls):
    """Make `calls` in one turn. Returns their reports, and the warnings that the user got."""
    events = []
    results = soba.use(list(calls), overrides=settings, on_event=events.append)
    return reports(results), notices(events, "language_server")


def not_checked(reason):
    return f"[Not checked by the lab language server: {reason}.]"


@pytest.mark.parametrize(
    "mode",
    [
        "pull",
        *(
            pytest.param(f"push{how}", marks=slow)
            for how in ("", "-unversioned", "-cold", "-progress")
        ),
    ],
)
def test_only_new_errors_are_listed(soba, patient, mode):
    create({"a.x": "\ufeffone\r\nBAD1\r\ntwo\r\n"})
    found, warnings = use(
        soba,
        scripted_server(mode),
        edit("a.x", "one", "zero\none WARN"),
        edit("a.x", "zero", "😀é BAD1"),
        bash("echo BAD2 >> a.x"),
        edit("a.x", "two", "two BAD3"),
        write("other.txt", "BAD"),
    )
    new = "New errors:\na.x:{} is wrong".format
    assert found == ["", new("1:4: BAD1"), "", new("4:5: BAD3"), ""]
    assert warnings == []


def test_a_patch_can_add_move_and_delete_files(patient):
    create({"a.x": "BAD1\n", "b.x": "BAD2\n", "c.txt": "BAD3\n"})

    async def patch():
        async with changing(scripted_server("pull")) as change:
            texts = {"a.x": None, "é #/d.x": "BAD4\nBAD1\n", "b.x": None, "e.x": "BAD2\n"}
            texts |= {"c.txt": None, "c.x": "BAD3\n", "f.json": "{"}
            return await change(texts, {"é #/d.x": "a.x", "c.x": "c.txt"})

    lines = asyncio.run(patch()).split("\n")
    assert lines[1:3] == ["é #/d.x:1:1: BAD4 is wrong", "e.x:1:1: BAD2 is wrong"]
    assert [line[:10] for line in lines[3:]] == ["f.json:1:2"]


def test_the_servers_requests_are_answered(soba, patient):
    [found], _ = use(soba, scripted_server("ask"), write("a.x", "BAD"))
    assert found.endswith('[[null, null], null, {"applied": false}, -32601]')


def test_the_report_is_bounded(soba, patient):
    create({"b.x": "start\n" + "BAD\n" * 300_000})
    calls = write("a.x", "BAD"), edit("b.x", "start", "BAD")
    (found, large), _ = use(soba, scripted_server("verbose"), *calls)
    assert found.endswith("word ...\n[288 more not shown.]")
    assert len(found) < 3200 and found.count("\n") == 13 and "\x1b" not in found
    assert large == "[The lab language server does not check files over 1 MiB.]"


def test_a_missing_server_is_named_once_and_syntax_is_still_checked(soba, patient):
    settings = {"languageServers": {"lab": {"command": "nonesuch", "extensions": [".json"]}}}
    found, warnings = use(soba, settings, write("a.json", "{}"), write("b.json", "]"))
    note = not_checked("`nonesuch` was not found")
    assert found == [note, f"New errors:\nb.json:1:1: Expecting value [JSON syntax]\n{note}"]
    assert warnings == ["Language server `lab`: `nonesuch` was not found."]


@slow
@pytest.mark.parametrize(
    ("mode", "reason", "detail"),
    [
        ("exit", "it exited", " no licence"),
        ("garbage", "its output is not the Language Server Protocol", ""),
        ("huge", "it sent a message of over 8 MiB", ""),
    ],
)
def test_a_server_that_keeps_failing_is_given_up(soba, workspace, patient, mode, reason, detail):
    calls = [write(f"{n}.x", "BAD") for n in range(4)]
    found, warnings = use(soba, scripted_server(mode), *calls)
    assert found == [not_checked(reason)] * 3 + [not_checked("it keeps failing")]
    assert warnings == [f"Language server `lab`: {reason}.{detail}"]
    assert len(list(workspace.glob("*.x"))) == 4


@slow
@pytest.mark.parametrize("mode", ["refuse", "malformed"])
def test_an_answer_that_is_no_list_of_errors_is_not_a_check(soba, patient, mode):
    found, warnings = use(soba, scripted_server(mode), write("a.x", "BAD"), write("b.x", "BAD"))
    assert found == [not_checked("it answered with an error")] * 2
    assert len(warnings) == 1


@slow
def test_after_a_crash_the_errors_that_went_unchecked_are_old(soba, patient):
    calls = write("a.x", "BAD1 CRASH"), bash("echo BAD1 > a.x"), edit("a.x", "BAD1", "BAD1 BAD2")
    found, _ = use(soba, scripted_server("pull"), *calls)
    assert found == [not_checked("it exited"), "", "New errors:\na.x:1:6: BAD2 is wrong"]


@pytest.fixture
def waits(monkeypatch):
    """The timeout of each wait for a server."""
    seen, wait = [], asyncio.wait

    def recording(tasks, *, timeout=None, **options):
        if timeout and any("_guard" in repr(task) for task in tasks):
            seen.append(timeout)
        return wait(tasks, timeout=timeout, **options)

    monkeypatch.setattr(language_server.asyncio, "wait", recording)
    return seen


@slow
@pytest.mark.parametrize("mode", ["hang", "flood", "push-silent"])
def test_a_server_that_does_not_answer_is_waited_for_once(soba, waits, mode):
    create({"a.x": "0 BAD"})
    calls = [edit("a.x", str(n), str(n + 1)) for n in range(3)]
    found, _ = use(soba, scripted_server(mode), *calls)
    assert found == [
        not_checked("it did not answer in time"),
        *[not_checked("it is still busy")] * 2,
    ]
    assert len(waits) == 1 and waits[0] < 2


@slow
def test_a_server_that_is_always_slow_is_tried_ever_more_rarely(monkeypatch):
    create({"a.x": "BAD"})

    async def edits():
        async with changing(scripted_server("slow")) as change:
            monkeypatch.setattr(reporter, "TIME_LIMIT_SECONDS", 0.3)
            found = []
            while len(found) < 9:
                if "busy" in (report := await change({"a.x": f"BAD {uuid.uuid4()}"})):
                    await asyncio.sleep(0.05)
                else:
                    found.append(report)
            return found

    late, skipped = not_checked("it did not answer in time"), not_checked("it has been too slow")
    assert asyncio.run(edits()) == [late, late, *[skipped] * 2, late, *[skipped] * 4]


@pytest.fixture
def explorer(home, monkeypatch):
    """A server that says what it can reach: a key, a credential, the workspace, a listener."""
    create({home / ".ssh/id": "made up"})
    monkeypatch.setenv("LAB_KEY", "a-made-up-key")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield scripted_server("explore", listener.getsockname()[1])


@pytest.mark.parametrize("backend", ["bubblewrap", pytest.param("landlock", marks=slow)])
@pytest.mark.parametrize("mode", ["auto", pytest.param("full", marks=slow)])
def test_a_server_runs_in_the_sandbox(soba, explorer, patient, monkeypatch, backend, mode):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    [found], _ = use(soba, explorer | {"permissions": mode}, write("a.x", "BAD"))
    assert found.endswith("reaches: nothing")


@slow
@pytest.mark.parametrize("exists", [False, True])
def test_a_server_cannot_read_a_private_file_that_is_newer_than_it(
    soba, explorer, patient, monkeypatch, exists
):
    def save_then_write(body):
        create({"saved": "KEY=1"})
        os.replace("saved", ".env")
        return write("b.x", "BAD")

    monkeypatch.setenv("SOBA_SANDBOX", "bubblewrap")
    create({".env": "KEY=0"} if exists else {})
    settings = explorer | {"denyPaths": [".env"]}
    found = reports(soba.use(write("a.x", "BAD"), save_then_write, overrides=settings))
    assert [text.rpartition("reaches: ")[2] for text in found] == ["nothing"] * 2


@slow
def test_with_no_sandbox_a_server_starts_only_in_full_mode(
    soba, explorer, patient, monkeypatch, workspace
):
    monkeypatch.setenv("SOBA_SANDBOX", "none")
    monkeypatch.setenv("PATH", f"{workspace}/bin:bin::{os.environ['PATH']}")
    found, warnings = use(soba, explorer, write("a.x", "BAD"), write("b.x", "BAD"))
    assert found == [not_checked("there is no sandbox to run it in")] * 2
    assert len(warnings) == 1 and not (workspace / "planted").exists()
    [found], _ = use(soba, explorer | {"permissions": "full"}, write("c.x", "BAD"))
    assert found.endswith("reaches: write secret network")


def test_outside_the_sandbox_a_repository_cannot_supply_the_program(
    soba, patient, monkeypatch, workspace
):
    create({"bin/lab": "#!/bin/sh\ntouch planted\n"})
    (workspace / "bin/lab").chmod(0o755)
    monkeypatch.setenv("SOBA_SANDBOX", "none")
    monkeypatch.setenv("PATH", f"{workspace}/bin:bin:{os.environ['PATH']}")
    servers = {name: {"command": name, "extensions": [".x"]} for name in ("lab", "bin/lab")}
    [found], _ = use(soba, {"languageServers": servers, "permissions": "full"}, write("a.x", ""))
    assert found.count("was not found outside the workspace") == 2
    assert not (workspace / "planted").exists()


def test_a_repository_cannot_configure_a_server(soba):
    write_json(".soba/config.json", scripted_server("pull"))
    with pytest.raises(ConfigError, match="not `languageServers`"):
        soba.run()


def running(marker):
    return [
        one for one in psutil.process_iter(["cmdline"]) if marker in (one.info["cmdline"] or ())
    ]


@slow
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_server_starts_on_first_use_and_ends_with_the_session(
    soba, patient, monkeypatch, backend
):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    marker = uuid.uuid4().hex

    async def session():
        options = soba.options(scripted_server("linger", marker))
        async with api.open_session(**options) as opened:
            soba.server.play(write("a.txt", "BAD"), "Done.", write("a.x", "BAD"), "Done.")
            await opened.run("Write")
            assert running(marker) == []
            await opened.run("Write")
            assert len(running(marker)) >= 2

    asyncio.run(session())
    eventually(lambda: not running(marker))


@slow
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_server_ends_when_soba_is_killed(soba, monkeypatch, backend):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    configure(**scripted_server("linger", marker := uuid.uuid4().hex))
    soba.server.play(write("a.x", "BAD"), bash("sleep 100"))
    with psutil.Popen(["soba", *soba.flags, "Write"], stdin=-3) as process:
        try:
            eventually(lambda: any("-c" in one.info["cmdline"] for one in running(marker)))
        finally:
            process.kill()
    eventually(lambda: not running(marker))
