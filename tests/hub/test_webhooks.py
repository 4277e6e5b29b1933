"""Webhooks, from a real hub to a real address."""

import json
import ssl
import time
from datetime import datetime

import pytest
import trustme
from standardwebhooks import Webhook, WebhookVerificationError

from soba.cli.main import main
from support.hub import App, Hub, until
from support.script import Call, Turn
from support.socks_relay import SocksRelay
from support.stand_in_worker import FINISHED, StandInWorker
from support.webhook_receiver import WebhookReceiver, sql, wait_until_delivered

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)


@pytest.fixture
def receiver():
    with WebhookReceiver() as listening:
        yield listening


@pytest.fixture
def hooked(hub, capsys):
    """Makes an app that has a webhook, with the `secret` of that."""

    def create(url):
        made = manage(hub, capsys, "create", "Shop", "--monthly-budget=5", "--webhook", url)
        app = App(hub, made["id"], made["key"])
        app.secret = made["webhook_secret"]
        app.set = lambda *flags: manage(hub, capsys, "set", app.id, *flags)[0]
        return app

    return create


def manage(hub, capsys, *words):
    """`soba hub app`, in this process, which saves a second each time."""
    database = hub.database or str(hub.home / ".soba/hub.db")
    assert main(["hub", "app", *words, "--database", database, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def hosted_run(app):
    return app.ended(app.start(accept=["hosted"]).json()["id"])["id"]


def log_of(hub):
    return (hub.home / "log").read_text()


def test_each_event_comes_once_signed_and_with_no_content(hub, hooked, receiver, server):
    app = hooked(receiver.url.replace("://", "://me:hush@") + "/hook")
    server.play(Call("lookup", '{"word": "private"}', id="private_id"), "Private answer.")
    started = app.start("Private prompt", accept=["hosted"], tools=[{"name": "lookup"}]).json()
    run, ids = started["id"], {"app_id": app.id, "user": "ann", "session_id": started["session_id"]}
    (asked,) = receiver.wait("/hook")
    (call,) = app.state(run)["pending_calls"]
    app.http.post(f"/v1/runs/{run}/tool-results", json={"call_id": call["call_id"], "text": "x"})
    finished = receiver.wait("/hook", 2)[1]
    (seq,) = (event["seq"] for event in app.events(run) if event["type"] == "tool_requested")
    assert (asked.type, asked.data) == ("tool_requested", ids | {"run_id": run, "seq": seq})
    assert finished.data == ids | {"run_id": run, "status": "completed"}
    assert asked.headers["Authorization"] == "Basic bWU6aHVzaA=="

    # An app with no webhook has none queued, and hears nothing of another's.
    server.play("Unheard.", Turn("Partly", ending="hang"))
    hosted_run(hub.app("Plain", "--monthly-budget", 5))
    expected = {run: "completed"}
    cancelled = app.start(accept=["hosted"]).json()["id"]
    until(lambda: len(server.requests) == 4)
    for _ in range(2):
        app.http.post(f"/v1/runs/{cancelled}/cancel")
    expected[cancelled] = app.ended(cancelled)["state"]
    with StandInWorker(app, "bob") as worker:
        expected[worker.start_run(hub)] = "completed"
        request = {"type": "tool_requested", "call_id": "c", "name": "lookup", "arguments": {}}
        worker.send(request, {"type": "approval_requested", "call_id": "d"})
        for _ in range(2):  # as if no acknowledgement had come
            worker.acknowledged = 0
            worker.send(FINISHED)
    with StandInWorker(app, "cy") as worker:
        expected[worker.start_run(hub)] = "failed"
        expected[queued := app.start(user="cy").json()["id"]] = "cancelled"
        app.http.post(f"/v1/runs/{queued}/cancel")
        app.http.delete(f"/v1/machines/{worker.id}")
    assert {run: app.ended(run)["state"] for run in expected} == expected
    wait_until_delivered(hub)

    posts = receiver.received
    ended = [(p.data["run_id"], p.data["status"]) for p in posts if p.type == "run_finished"]
    assert sorted(ended) == sorted(expected.items())
    assert [p.data["user"] for p in posts if p.type == "tool_requested"] == ["ann", "bob"]
    assert [p.data["user"] for p in posts if p.type == "machine_online"] == ["bob", "cy"]
    assert len({posted.id for posted in posts}) == len(posts) == 9
    for posted in posts:
        event = Webhook(app.secret).verify(posted.body, posted.headers)
        assert datetime.fromisoformat(event["timestamp"]).tzinfo
        assert b"private" not in posted.body.lower()


def test_retries_survive_restarts_and_a_rotation(hub, hooked, receiver, server):
    server.otherwise = "Done."
    app = hooked(receiver.url.replace("://", "://me:hush@") + "/hook?token=hush")
    receiver.answers["/hook"] = 307, {"Location": "/elsewhere"}
    hosted_run(app)
    until(lambda: "HTTP 307, and redirects are not followed" in log_of(hub))
    hub.kill()
    listed = app.set()
    assert listed["webhook_pending"] == 1 and "HTTP 307" in listed["webhook_error"]
    ((delay,),) = sql(hub, "SELECT due - created FROM webhook_deliveries")
    assert delay >= 5
    new_secret = app.set("--rotate-webhook-secret")["webhook_secret"]

    receiver.answers["/hook"] = receiver.hang
    hub.start()
    retried = receiver.wait("/hook", 2)[-1]
    for secret in (app.secret, new_secret):
        Webhook(secret).verify(retried.body, retried.headers)
    hub.__exit__()
    assert sql(hub, "SELECT claim FROM webhook_deliveries") == [(None,)]

    del receiver.answers["/hook"]
    sql(hub, "UPDATE webhooks SET old_secret_until = old_secret_until - 86400")
    hub.start()
    wait_until_delivered(hub)
    first, *_, last = receiver.received
    assert {(p.path, p.id, p.body) for p in receiver.received} == {("/hook", first.id, first.body)}
    assert int(last.headers["webhook-timestamp"]) > int(first.headers["webhook-timestamp"])
    Webhook(new_secret).verify(last.body, last.headers)
    with pytest.raises(WebhookVerificationError):
        Webhook(app.secret).verify(last.body, last.headers)
    assert app.set()["webhook_error"] is None
    assert "hush" not in log_of(hub) and "whsec_" not in log_of(hub)


def queue(hub, app, count, **columns):
    now = time.time()
    rows = [
        {"id": f"msg_{now}_{n}", "app": app.id, "body": b"{}", "failures": 0, "due": now}
        | {"created": now + n / 1000}
        | columns
        for n in range(count)
    ]
    names = "id, app_id, body, failures, due, created"
    values = ":id, :app, :body, :failures, :due, :created"
    sql(hub, f"INSERT INTO webhook_deliveries ({names}) VALUES ({values})", rows)
    return [row["id"] for row in rows]


@on_sqlite
def test_what_an_address_answers(hub, hooked, receiver, server):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(4096))

    server.otherwise = "Done."
    receiver.answers = {
        "/slow": receiver.hang,
        "/busy": (429, {"Retry-After": "900"}),
        "/gone": (410, {}),
        "/endless": endless,
        "/echo": lambda handler: handler.wfile.write(handler.raw_requestline + b"\r\n"),
    }
    apps = {path[1:]: hooked(f"{receiver.url}{path}?token=hush") for path in receiver.answers}
    apps["dead"] = hooked("http://127.0.0.1:9/hush")
    queue(hub, apps["slow"], 50)
    for app in apps.values():
        hosted_run(app)
    until(lambda: log_of(hub).count("\n") >= 4 and not apps["endless"].set()["webhook_pending"])
    assert len(receiver.wait("/slow", 8)) == 8 or "no answer in 15 s" in log_of(hub)
    assert "cannot connect" in apps["dead"].set()["webhook_error"]
    assert "RemoteProtocolError" in apps["echo"].set()["webhook_error"]
    assert "answered 410" in log_of(hub) and "hush" not in log_of(hub)
    delays = "SELECT due - created FROM webhook_deliveries WHERE app_id = :id"
    assert sql(hub, delays, {"id": apps["busy"].id})[0][0] >= 900

    # Neither of these is sent anything more, though another app is.
    for name in ("busy", "gone", "endless"):
        hosted_run(apps[name])
    receiver.wait("/endless", 2)
    assert len(receiver.at("/busy")) == len(receiver.at("/gone")) == 1
    assert "HTTP 410: stopped" in apps["gone"].set()["webhook_error"]
    apps["gone"].set("--webhook", f"{receiver.url}/new")
    assert len({posted.data["run_id"] for posted in receiver.wait("/new", 2)}) == 2
    apps["busy"].set("--webhook", "none")
    assert sql(hub, delays, {"id": apps["busy"].id}) == []


def test_the_backlog_is_bounded_in_age_and_size(hub, hooked, receiver):
    full, old = hooked(f"{receiver.url}/full"), hooked(f"{receiver.url}/old")
    hub.kill()
    later, long_ago = time.time() + 999, time.time() - 3 * 86_400 - 1
    kept = queue(hub, full, 10_003, due=later)[3:] + queue(hub, old, 1, failures=9, due=later)
    queue(hub, old, 2, failures=9, created=long_ago, due=later)
    untried = queue(hub, old, 1, created=long_ago)
    hub.start()
    until(lambda: log_of(hub).count("Gave up") == 2 and old.set()["webhook_pending"] == 1)
    assert [posted.id for posted in receiver.received] == untried
    assert {id for (id,) in sql(hub, "SELECT id FROM webhook_deliveries")} == set(kept)
    assert (full.set()["webhook_dropped"], old.set()["webhook_dropped"]) == (3, 2)


@pytest.mark.parametrize("storage", ["postgresql"], indirect=True)
def test_replicas_share_the_work_and_take_over_from_a_dead_one(
    hub, hooked, receiver, storage, tmp_path
):
    receiver.answers["/held"] = receiver.hang
    app = hooked(f"{receiver.url}/hook")
    held = queue(hub, hooked(f"{receiver.url}/held"), 1)
    receiver.wait("/held")
    with Hub(tmp_path / "other", **storage).start():
        ids = queue(hub, app, 200)
        until(lambda: not app.set()["webhook_pending"])
        assert sorted(posted.id for posted in receiver.at("/hook")) == sorted(ids)
        assert len(receiver.at("/held")) == 1 or "no answer in 15 s" in log_of(hub)
        hub.kill()
        del receiver.answers["/held"]
        sql(hub, "UPDATE webhook_deliveries SET due = due - 30")
        wait_until_delivered(hub)
        assert receiver.wait("/held", 2)[-1].id == held[0]


@on_sqlite
def test_which_returns_of_a_machine_count(hub, hooked, receiver):
    app = hooked(f"{receiver.url}/hook")
    worker = StandInWorker(app, "ann")

    def connection():
        return sql(hub, "SELECT connection FROM machines")[0][0]

    def announced_after(seconds_away):
        shift = "online_until = online_until - :away, last_seen = last_seen - :away"
        sql(hub, f"UPDATE machines SET {shift}", {"away": seconds_away})
        earlier, count = connection(), len(receiver.received)
        worker.connect(hub)
        until(lambda: connection() != earlier)
        wait_until_delivered(hub)
        return len(receiver.received) - count

    def leave():
        worker.close()
        until(lambda: not connection())

    with worker:
        assert announced_after(0) == 1
        machine = app.machines()[0]["id"]
        assert receiver.received[0].data == {"app_id": app.id, "user": "ann", "machine_id": machine}
        assert announced_after(-20) == 0  # it replaces its own connection
        leave()
        assert announced_after(-2) == 0
        leave()
        assert announced_after(10) == 1
        for stop in (hub.kill, hub.__exit__):
            stop()
            hub.start()
            assert announced_after(3600) == 0
        leave()
        hub.kill()
        hub.start()
        assert announced_after(3600) == 1  # it had left before the hub did


@on_sqlite
def test_a_machine_that_wakes_is_announced(hub, hooked, receiver, machine):
    app = hooked(f"{receiver.url}/hook")
    machine.pair(app)
    machine.server.play("Awake.")
    with machine.asleep():
        run = app.start(wait_seconds=600).json()["id"]
        until(lambda: not app.machines()[0]["online"])
    assert app.ended(run)["result"]["text"] == "Awake."
    wait_until_delivered(hub)
    assert sorted(p.type for p in receiver.received) == ["machine_online"] * 2 + ["run_finished"]


@on_sqlite
def test_https_goes_through_the_proxy_and_is_verified(hub, hooked, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("shop.example").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with WebhookReceiver(context) as receiver, SocksRelay(receiver.server_port) as proxy:
        hub.kill()
        hub.variables["HTTPS_PROXY"] = f"socks5://me:hush@{proxy.address}"
        hub.variables["SSL_CERT_FILE"] = str(tmp_path / "authority.pem")
        ids = queue(hub, hooked("https://shop.example/hook"), 1)
        queue(hub, hooked("https://wrong.example/hook"), 1)
        hub.start()
        until(lambda: "CERTIFICATE_VERIFY_FAILED" in log_of(hub))
        assert [posted.id for posted in receiver.wait("/hook")] == ids
        assert proxy.requested == {("shop.example", 443), ("wrong.example", 443)}


def test_erasing_a_run_drops_only_its_waiting_webhooks(hub, hooked, receiver, server):
    with WebhookReceiver() as closed:
        app = hooked(closed.url + "/hook")
    server.otherwise = "Done."
    erased, kept = hosted_run(app), hosted_run(app)
    app.http.delete(f"/v1/runs/{erased}")
    assert app.set()["webhook_pending"] == 1
    app.set("--webhook", receiver.url + "/hook")
    assert receiver.wait("/hook")[0].data["run_id"] == kept
