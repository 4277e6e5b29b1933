"""Sandboxed commands reaching the machine's services that `network.allow` lists."""

import hashlib
import json
import random
import resource
import socket
import struct
import threading

import pytest

from support.command import of_type
from support.ports import (
    checksum_at_end,
    greeting,
    is_free,
    meanwhile,
    python,
    service,
)
from support.programs import need
from support.script import bash, call
from support.servers import Postgres, free_port, query

REFUSED = "ConnectionRefusedError"
SUITE = """\
import psycopg

def test_a_row_is_stored():
    with psycopg.connect("postgresql://soba@localhost:{port}/postgres") as db:
        db.execute("CREATE TABLE notes AS SELECT 'from the sandbox' AS text")
"""


def listing(*ports, **settings):
    return {"network.allow": [f"localhost:{port}" for port in ports], **settings}


def client(port, code):
    return bash(
        python(f"import socket\ns = socket.create_connection(('localhost', {port}))\n{code}")
    )


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_service_is_reached_at_either_loopback_address(soba, port, host):
    calls = greeting(port), greeting(port, "::1")
    with service(port, host=host):
        events = soba.events(*calls, "Done.", overrides=listing(port))
    assert soba.server.tool_results() == ["machine\n"] * 2
    assert [(one.call_id, one.host, one.port) for one in of_type(events, "host_contacted")] == [
        (call.id, "localhost", port) for call in calls
    ]


def test_the_flag_lists_a_service_and_the_record_names_it(soba, port, home):
    soba.server.play(greeting(port), "Done.")
    with service(port):
        assert soba("--allow-host", f"localhost:{port}", "Go").returncode == 0
    assert soba.server.tool_results() == ["machine\n"]
    [record] = (home / ".soba" / "runs").rglob("*.jsonl")
    rows = [json.loads(row) for row in record.read_text().splitlines()]
    contacted = [(row["host"], row["port"]) for row in rows if row["type"] == "host_contacted"]
    assert contacted == [("localhost", port)]


@pytest.mark.slow
def test_a_test_suite_reaches_postgresql_only_once_it_is_listed(soba, workspace):
    with Postgres() as postgres:
        (workspace / "test_notes.py").write_text(SUITE.format(port=postgres.port))
        suite = "python -m pytest -q --tb=line -p no:cacheprovider"
        [unlisted] = soba.use(bash(suite))
        assert "1 failed" in unlisted and f"`--allow-host localhost:{postgres.port}`" in unlisted
        [listed] = soba.use(bash(suite), overrides=listing(postgres.port))
        assert "1 passed" in listed
        assert query(postgres.url(), "SELECT text FROM notes") == [("from the sandbox",)]


def test_an_unlisted_port_fails_with_a_hint_if_the_machine_listens_there(soba, port):
    need("curl")
    unused, other = free_port(), free_port()
    with service(port) as peers:
        silent, loud, nobody, unrelated = soba.use(
            bash(f"curl -s http://localhost:{port}"),
            bash(f"echo {port} > port; curl http://127.0.0.1:$(cat port) | cat"),
            bash(f"curl -s http://localhost:{unused}"),
            bash(f"echo http://localhost:{port}"),
            overrides=listing(other),
        )
    assert peers == []
    assert f"`--allow-host localhost:{port}`" in silent and "Exit code 7" in silent
    assert f"`--allow-host localhost:{port}`" in loud
    assert f"localhost:{unused}`" not in nobody and "Exit code 7" in nobody
    assert unrelated == f"http://localhost:{port}\n"


def test_a_job_that_fails_on_an_unlisted_port_gets_the_hint(soba, port):
    job = bash(python(f'import socket; socket.create_connection(("::1", {port}))'), background=True)
    with service(port):
        results = soba.use(job, call("jobs", action="wait", id=1))
    assert f"`--allow-host localhost:{port}`" in "".join(results)


def test_a_service_that_is_down_resets_the_connection_and_can_start_later(soba, port):
    running = service(port)
    down, up = soba.use(
        greeting(port), meanwhile(running.__enter__, greeting(port)), overrides=listing(port)
    )
    running.__exit__(None, None, None)
    assert "ConnectionResetError" in down and "may have to start the service" in down
    assert "escalate" not in down
    assert up == "machine\n"


def test_a_half_close_is_passed_on_after_all_the_data(soba, port):
    send = "import random; s.sendall(random.Random(1).randbytes(20 << 20)); s.shutdown(1)"
    with service(port, checksum_at_end):
        [result] = soba.use(
            client(port, f"{send}; print(s.makefile().read())"), overrides=listing(port)
        )
    assert result.strip() == hashlib.sha256(random.Random(1).randbytes(20 << 20)).hexdigest()


def test_a_service_that_has_finished_sending_can_still_receive(soba, port):
    received, done = [], threading.Event()

    def handle(connection):
        connection.shutdown(socket.SHUT_WR)
        received.append(connection.makefile().read())
        done.set()

    with service(port, handle):
        step = client(port, "assert s.recv(1) == b''; s.sendall(b'late')")
        soba.run(step, meanwhile(lambda: done.wait(30)), overrides=listing(port))
    assert received == ["late"]


@pytest.mark.slow
def test_a_service_that_does_not_read_holds_the_sender_back(soba, port):
    finished = threading.Event()
    fill = """\
import select
s.setblocking(False)
sent = 0
while sent < 1 << 30 and select.select([], [s], [], 0.3)[1]:
    sent += s.send(bytes(1 << 16))
print(sent)"""
    with service(port, lambda connection: finished.wait(60)):
        [sent] = soba.use(client(port, fill), overrides=listing(port))
        finished.set()
    assert 0 < int(sent) < 128 << 20  # the kernel's buffers


def test_a_reset_never_looks_like_the_end_of_the_data(soba, port):
    def handle(connection):
        connection.recv(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with service(port, handle):
        [result] = soba.use(client(port, "s.send(b'x'); s.recv(1)"), overrides=listing(port))
    assert "ConnectionResetError" in result


@pytest.mark.slow
def test_too_many_connections_are_reset_and_leave_soba_working(soba, port):
    flood = """\
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
held = []
for _ in range(400):
    try:
        held.append(socket.create_connection(("127.0.0.1", int(sys.argv[1]))))
        held[-1].recv(7)
    except ConnectionResetError:
        held.append(None)
print(400 - held.count(None))"""

    def handle(connection):
        connection.sendall(b"machine")
        connection.recv(1)

    soba.server.play(bash(python(flood, port)), greeting(port), "Done.")
    with service(port, handle):
        soba(
            *("--allow-host", f"localhost:{port}", "Go"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (300, 1000)),
        )
    assert soba.server.tool_results() == ["50\n", "machine\n"]


def test_a_port_that_is_listed_and_published_makes_no_loop(soba, port):
    events = soba.events(
        bash(python("import socket, sys; socket.create_server(('', int(sys.argv[1])))", port)),
        bash("sleep 60", background=True),
        greeting(port),
        lambda body: f"Free: {is_free(port)}",
        overrides=listing(port, **{"network.publish": True}),
    )
    in_use, _, down = soba.server.tool_results()
    assert "Address already in use" in in_use and "Choose another port" in in_use
    assert "may have to start the service" in down
    assert events[-1].result.text == "Free: True"
    # Nor is the proxy's listener published, or offered.
    assert not [one for one in of_type(events, "notice") if one.code.startswith("port_")]


def test_read_only_mode_gets_no_entry_and_no_hint(soba, port):
    with service(port) as peers:
        [result] = soba.use(greeting(port), overrides=listing(port, permissions="read-only"))
    assert REFUSED in result and "--allow-host" not in result
    assert peers == []


def test_under_landlock_a_listed_port_stays_closed(soba, port, monkeypatch):
    monkeypatch.setenv("SOBA_SANDBOX", "landlock")
    with service(port) as peers:
        [result] = soba.use(greeting(port), overrides=listing(port))
    assert "PermissionError" in result and peers == []
