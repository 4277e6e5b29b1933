"""Previews reach the app with no transaction, and a stream still resumes exactly."""

import contextlib
import itertools
import json
import random
import sqlite3
import threading

import psycopg
import pytest
from websockets.exceptions import ConnectionClosed

from support.hub import App, Hub, Machine, until
from support.script import Raw, Turn
from support.servers import Nats, query
from support.stand_in_worker import FINISHED, StandInWorker, StreamReader, deltas, text_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


def sqlite_file(hub):
    return contextlib.closing(sqlite3.connect(hub.home / ".soba/hub.db", timeout=30))


@contextlib.contextmanager
def writes_blocked(hub):
    """No event can be stored. On SQLite, the hub cannot read either."""
    if hub.database:
        with psycopg.connect(hub.database) as db:
            db.execute("LOCK TABLE events IN EXCLUSIVE MODE")
            yield
    else:
        with sqlite_file(hub) as db:
            db.execute("BEGIN IMMEDIATE")
            yield


def count_rows(hub, run):
    if hub.database:
        return query(hub.database, "SELECT count(*) FROM events WHERE run_id = %s", run)[0][0]
    with sqlite_file(hub) as db:
        return db.execute("SELECT count(*) FROM events WHERE run_id = ?", [run]).fetchone()[0]


def assert_whole(app, run, seen):
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert [event["type"] for event in seen].count("run_finished") == 1
    assert app.events(run) == seen


def gated_reply(server, text):
    """A model's reply whose every piece waits for a release of the returned semaphore."""
    gate, (content, end) = threading.Semaphore(0), server.wire.stream(Turn(text))

    def pieces():
        for piece in content:
            yield piece
            if text_in(piece):
                gate.acquire()
        yield from end

    server.play(Raw(pieces()))
    return gate, list(itertools.accumulate(filter(None, map(text_in, content))))


def text_in(piece):
    return piece["choices"][0]["delta"].get("content")


@pytest.fixture
def app(hub):
    return hub.app("Shop", "--monthly-budget", 5, "--rate-limit", 10**6)


@pytest.fixture
def worker(app):
    with StandInWorker(app, "ann") as stand_in:
        stand_in.start_run(app.hub)
        yield stand_in


def test_previews_need_no_transaction_and_only_stored_events_are_acknowledged(app, worker):
    assert app.state(worker.run)["state"] == "running"
    output = {"type": "tool_output", "call_id": "c", "text": "printed"}
    with StreamReader(app, worker.run) as reader:
        reader.read_until("")
        with writes_blocked(app.hub):
            assert worker.send(*deltas("One "))["received"] == 1
            assert worker.send(output, *deltas("two "))["received"] == 1
            reader.read_until("One two ")
            worker.events += [*deltas("three"), {"type": "message", "text": "One two three"}]
            worker.post(1, worker.events[1:])
            reader.read_until("One two three")
            with pytest.raises(TimeoutError):
                worker.socket.recv(0.2)
        assert worker.receive("ack")["received"] == 6
        assert worker.send(FINISHED)["over"]
        assert_whole(app, worker.run, seen := reader.read_to_end())
    assert [event["type"] for event in seen[2:]] == [e["type"] for e in worker.events[1:]]


def test_previews_are_stored_unasked_in_few_rows_and_resume_anywhere(app, worker):
    chance = random.Random(3)
    texts = ["".join(chance.choices('a é\n"\0😀', k=chance.randrange(4))) for _ in range(300)]
    with StreamReader(app, worker.run) as reader:
        worker.send(*deltas(*texts))
        until(lambda: app.state(worker.run)["last_seq"] == 302)
        assert worker.send()["received"] == 301
        worker.send(FINISHED)
        assert_whole(app, worker.run, seen := reader.read_to_end())
    assert [event["text"] for event in seen[2:-1]] == texts
    assert count_rows(app.hub, worker.run) == 5
    for after in (2, 3, 100, 251, 252, 253, 302, 303):
        assert app.events(worker.run, after) == seen[after:]


def test_random_batches_are_streamed_as_sent(app, worker):
    chance, expected = random.Random(4), []
    with StreamReader(app, worker.run) as reader:
        for _ in range(40):
            new = []
            for _ in range(chance.randrange(4)):
                kind = chance.choice(["text_delta"] * 4 + ["tool_output", "message", "later"])
                count, size = chance.choice([(1, 5), (6, 5), (6, 5), (1, 100_000), (600, 1)])
                fields = {"type": kind, "call_id": chance.choice("ab")}
                new += [fields | {"text": str(chance.random())[-1] * size} for _ in range(count)]
            expected += new
            worker.send(*new)
        worker.send(FINISHED)
        assert_whole(app, worker.run, seen := reader.read_to_end())
    assert [{name: event[name] for name in expected[0]} for event in seen[2:-1]] == expected


def test_each_batch_is_answered_in_order(app, worker):
    worker.post(1, deltas("a"))
    worker.post(1, [])
    worker.post(1, deltas("a", "b"))
    worker.post(1, [*deltas("a", "b"), FINISHED])
    acks = [worker.receive("ack") for _ in range(4)]
    assert [ack["over"] for ack in acks] == [False, False, False, True]
    assert (acks[1]["received"], acks[3]["received"]) == (2, 4)


def test_a_run_ended_in_mid_message_keeps_its_previews(app):
    def revoke(worker):
        app.http.delete(f"/v1/machines/{worker.id}").raise_for_status()

    def bad_events(worker):
        assert worker.send({"type": 7})["over"]

    def too_many_values(worker):
        assert worker.send({"type": "notice", "more": [0] * 600_000})["over"]

    def cancel(worker):
        app.http.post(f"/v1/runs/{worker.run}/cancel")
        assert worker.receive("cancel")["run"] == worker.run
        assert [worker.send(*deltas(""))["received"] for _ in range(2)] == [4, 5]
        worker.send({"type": "run_finished", "result": {"status": "cancelled"}})

    def cancel_offline(worker):
        worker.socket.close()
        until(lambda: not app.machines(worker.user)[0]["online"])
        app.http.post(f"/v1/runs/{worker.run}/cancel")

    for end in (revoke, bad_events, too_many_values, cancel, cancel_offline):
        with (
            StandInWorker(app, end.__name__) as worker,
            StreamReader(app, worker.start_run(app.hub)) as reader,
        ):
            worker.send(*deltas("One ", "two"))
            reader.read_until("One two")
            end(worker)
            assert_whole(app, worker.run, seen := reader.read_to_end())
        assert text_of(seen) == "One two"


def test_a_replaced_connection_publishes_nothing(app, worker):
    old = worker.socket
    with StreamReader(app, worker.run) as reader:
        worker.send(*deltas("One "))
        worker.connect(app.hub)
        worker.receive("start")
        with pytest.raises(ConnectionClosed):
            worker.post(1, deltas("One ", "stale"), old)
            while True:
                old.recv()
        worker.send(*deltas("two"), FINISHED)
        assert text_of(reader.read_to_end()) == "One two"


def test_a_revoked_key_closes_a_busy_stream(app, worker):
    with StreamReader(app, worker.run) as reader:
        (reading := threading.Thread(target=reader.read_to_end)).start()
        worker.send(*deltas("."))
        until(lambda: text_of(reader.seen))
        app.hub.manage("key", "revoke", app.hub.manage("key", "list", app.id)[0]["id"])
        while reading.is_alive():
            assert not worker.send(*deltas("."))["over"]
    assert reader.seen[-1]["type"] == "text_delta"


def test_a_reader_that_stalls_gets_everything_afterwards(app, worker):
    texts = [f"{number:06}" * 5000 for number in range(400)]
    with StreamReader(app, worker.run) as reader:
        for first in range(0, len(texts), 4):
            worker.send(*deltas(*texts[first : first + 4]))
        reader.read_until("".join(texts))


@pytest.mark.parametrize("source", ["hosted", "worker", "released worker"])
def test_a_real_run_streams_while_nothing_can_be_stored(
    app, server, tmp_path, source, request, monkeypatch
):
    with Machine(tmp_path / "machine") as machine:
        if source == "released worker":
            for name, value in request.getfixturevalue("old_release").items():
                monkeypatch.setenv(name, value)
        model = server if source == "hosted" else machine.pair(app).server
        gate, texts = gated_reply(model, "One two three four five six seven eight.")
        run = app.start(accept=["hosted" if source == "hosted" else "local"]).json()["id"]
        with StreamReader(app, run) as reader:
            reader.read_until(texts[0])
            with writes_blocked(app.hub):
                for text in texts[1:]:
                    gate.release()
                    reader.read_until(text)
            gate.release()
            assert_whole(app, run, seen := reader.read_to_end())
    assert len(texts) > 2 and seen[-1]["result"]["text"] == text_of(seen)


@pytest.fixture
def two_replicas(tmp_path, cluster, server):
    database = cluster[0].database()
    with Nats() as nats, contextlib.ExitStack() as stack:
        hubs = [stack.enter_context(Hub(tmp_path / name, database, nats.url)) for name in "ab"]
        for hub in hubs:
            house = server.provider("house", pricing={"input": 1, "output": 1})
            hub.configure(registry={"customProviders": [house]})
            hub.begin("--grace-seconds", "5")
        first = hubs[0].ready().app("Shop", "--monthly-budget", 5, "--rate-limit", 10**6)
        yield first, App(hubs[1].ready(), first.id, first.key), nats


def test_a_killed_replica_loses_and_doubles_nothing(two_replicas):
    doomed, survivor, _ = two_replicas
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(StandInWorker(survivor, user)) for user in "abc"]
        readers = [
            stack.enter_context(StreamReader(doomed, w.start_run(doomed.hub))) for w in workers
        ]
        with writes_blocked(doomed.hub):
            for worker, reader in zip(workers, readers, strict=True):
                reader.read_until("")
                worker.send(*deltas("One ", "two "))
                reader.read_until("One two ")
                with StreamReader(survivor, worker.run) as late:
                    late.read_until("One two ")
            doomed.hub.kill()
        returns, never_returns, loses_its_journal = workers

        returns.connect(survivor.hub)
        assert returns.receive("start")["received"] == 1
        returns.send(*deltas("three"), FINISHED)
        survivor.http.delete(f"/v1/machines/{never_returns.id}").raise_for_status()
        loses_its_journal.connect(survivor.hub)
        loses_its_journal.receive("start")
        lost = {"status": "failed", "error": {"code": "machine_lost", "message": "No journal."}}
        loses_its_journal.post(1, [{"type": "run_finished", "result": lost}])

        for worker, reader in zip(workers, readers, strict=True):
            with StreamReader(survivor, worker.run, reader.seen) as resumed:
                seen = resumed.read_to_end()
            assert text_of(seen) == ("One two three" if worker is returns else "One two ")
            assert [event["type"] for event in seen].count("run_finished") == 1
            assert survivor.events(worker.run)[-1] == seen[-1]
            assert survivor.events(worker.run, seen[-1]["seq"]) == []


def test_a_hosted_run_that_moves_after_its_replica_dies_skips_no_event(two_replicas, server):
    doomed, survivor, _ = two_replicas
    survivor.hub.kill()  # so that the other claims the run
    gate, texts = gated_reply(server, "One two three four five six.")
    run = doomed.start(accept=["hosted", "local"]).json()["id"]
    with StreamReader(doomed, run) as reader:
        reader.read_until(texts[0])
        survivor.hub.start("--grace-seconds", "5")
        with StandInWorker(survivor, "ann") as worker:
            worker.connect(survivor.hub)
            with writes_blocked(doomed.hub):
                gate.release()
                reader.read_until(texts[1])
                doomed.hub.kill()
            gate.release(len(texts))
            start = worker.receive("start")
            batch = {"run": run, "attempt": start["attempt"], "first": 0, "events": [FINISHED]}
            worker.socket.send(json.dumps({"type": "events", **batch}))
            with StreamReader(survivor, run, reader.seen) as resumed:
                rest = resumed.read_to_end()[len(reader.seen) :]
    assert [event["type"] for event in rest] == ["notice", "routed", "run_finished"]


def test_a_stream_survives_lost_messages_and_revocation_elsewhere(two_replicas):
    beside, remote, nats = two_replicas
    with (
        StandInWorker(remote, "ann") as worker,
        StreamReader(remote, worker.start_run(beside.hub)) as reader,
    ):
        worker.send(*deltas("One "))
        reader.read_until("One ")
        nats.kill()
        worker.send(*deltas("two "))
        reader.read_until("One two ")
        worker.send(*deltas("three "))
        nats.start()
        until(lambda: all('"ok"' in one.http.get("/readyz").text for one in (beside, remote)))
        worker.send(*deltas("four"))
        reader.read_until("One two three four")
        remote.http.delete(f"/v1/machines/{worker.id}").raise_for_status()
        assert_whole(remote, worker.run, reader.read_to_end())
