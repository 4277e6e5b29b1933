"""What an operator can learn of why work fails, and what an app is told of it."""

import json
import time

import pytest
import sqlalchemy as sa

import soba
from soba.hub import ending_counts, retention, tables
from soba.hub.ending_counts import CountKey, Tally
from support.hub import App, Hub, until
from support.hub_health import (
    NO_WAIT,
    complete,
    database_of,
    endings,
    provider_when,
    providers,
    recent_endings,
)
from support.script import Fail, Turn, call
from support.server import ModelServer

pytestmark = pytest.mark.slow

ROUTES = ("chat/completions", "responses", "messages", "embeddings")


def lookup():
    """Look it up."""
    return "Found."


@pytest.fixture
def app(hub):
    return hub.app("Shop", "--monthly-budget", 5)


def test_a_providers_failures_show_by_cause_and_without_content(hub, app, server):
    provider_when(hub, "working")
    failures = {
        "auth": (401, "refused the hub's key"),
        "server": (500, "server error"),
        "rate_limit": (429, "rate limit"),
        "quota": (402, "credit"),
    }
    for status, reason in failures.values():
        error = {"error": {"message": "A secret reply", "code": "secret_code"}}
        server.otherwise = Fail(status, error, {} if status == 402 else NO_WAIT)
        assert complete(app).is_error and complete(app, stream=True).is_error
        assert app.run(accept=["hosted"]).status == "failed"
        assert provider_when(hub, "failing", reason).fix
    server.otherwise = "Done."
    for route in ROUTES[:3]:
        assert complete(app, route=route).is_success
        assert complete(app, route=route, stream=True).is_success
    assert app.run(accept=["hosted"]).text == "Done."
    assert not provider_when(hub, "working").reason
    expected = {f"{cause}@house": 3 for cause in reversed(failures)} | {"completed@house": 7}
    assert list(endings(app, 19).items()) == list(expected.items())
    found = {one.cause: one for one in recent_endings(app)}
    assert "`soba login house`" in found["auth"].fix and not found["completed"].fix
    with database_of(hub) as db:
        rows = [db.execute(one.select()).all() for one in (tables.endings, tables.providers)]
    assert "secret" not in repr(rows) and "ann" not in repr(rows)
    assert not recent_endings(hub.app("Other"))


def test_a_provider_that_fails_shows_though_the_work_falls_back(hub, app, server, machine):
    machine.pair(app)
    machine.server.otherwise = "Done."
    server.otherwise = Fail(500, "Broken", NO_WAIT)
    assert complete(app, "hosted local").is_success
    provider_when(hub, "failing", "server error")
    server.otherwise = Fail(401, "Who are you?")
    assert app.run(accept=["hosted", "local"]).text == "Done."
    provider_when(hub, "failing", "refused the hub's key")
    assert endings(app, 2) == {"completed": 2}


def test_a_failed_request_brings_on_a_probe_and_a_good_probe_recovers(hub, app, server):
    listing = server.routes["/v1/models"]
    server.otherwise = server.routes["/v1/models"] = Fail(401, "Who are you?")
    assert complete(app).is_error
    assert provider_when(hub, "withheld", "key was refused").fix == "Run `soba login house`."

    with pytest.raises(soba.NoRuntime) as raised:
        app.run(accept=["hosted"])
    route = app.http.post("/v1/route", json={"user": "ann", "accept": ["hosted"]})
    told = [str(raised.value), route.text, *(complete(app, route=one).text for one in ROUTES)]
    told.append(complete(app, "local hosted", model="house/scripted").text)
    told.append(app.http.get("/v1/models", headers={"Soba-Accept": "hosted"}).text)
    for text in told:
        assert "provider is unavailable" in text
        assert not any(word in text for word in ("paired", "soba login", server.origin))
    either = complete(app, "local hosted").json()["error"]["message"]
    assert either.index("provider is unavailable") < either.index("No machine is paired")
    assert "soba-worker connect URL CODE" in either
    assert "house" not in app.start().text  # it does not accept `hosted`
    assert endings(app, 9) == {"auth@house": 1, "provider_withheld@house": 7, "no_machine": 1}

    server.routes["/v1/models"] = listing
    provider_when(hub, "working")


def test_providers_that_are_down_unpriced_or_removed(tmp_path, storage):
    with Hub(tmp_path / "hub", **storage) as hub, ModelServer() as other:
        with ModelServer() as server:
            priced = server.provider("house", pricing={"input": 1, "output": 1})
            unpriced = other.provider("vague") | {"costClass": "own-key"}
            hub.configure(registry={"customProviders": [priced, unpriced]})
            app = hub.start().app("Shop", "--monthly-budget", 5)
            provider_when(hub, "working")
        assert "`pricing`" in provider_when(hub, "withheld", "known price", "vague").fix
        assert "known price" in complete(app, model="vague/scripted").text
        assert complete(app).status_code == 502
        provider_when(hub, "failing")
        hub.process.terminate()  # what it has yet to store is stored as it stops
        hub.process.communicate()
        found = {(one.cause, one.provider) for one in recent_endings(app)}
        assert found == {("connection", "house"), ("no_priced_model", "vague")}

        hub.configure()
        hub.start()
        until(lambda: not providers(hub))
        with pytest.raises(soba.NoRuntime, match="no hosted provider") as raised:
            app.run(accept=["hosted"])
        told = str(raised.value) + complete(app).json()["error"]["message"]
        assert told.count("no hosted provider") == 2 and "paired" not in told
        assert endings(app, 4)["no_provider"] == 2


def test_refusals_name_the_limit_that_was_reached(hub, server):
    poor = hub.app("Poor")
    assert "no budget left" in complete(poor).text and "paired" not in complete(poor).text
    assert poor.start(accept=["hosted"]).status_code == 409
    assert endings(poor, 3) == {"app_budget": 3}
    assert f"soba hub app set {poor.id} --monthly-budget" in recent_endings(poor)[0].fix

    capped = hub.app("Capped", "--monthly-budget", 5, "--user-budget", 0.0001)
    long = "word " * 2000
    assert complete(capped, messages=[{"role": "user", "content": long}]).status_code == 429
    assert capped.run(long, accept=["hosted"]).error.code == "budget"
    assert complete(capped, messages="Hi").status_code == 400
    assert capped.http.get("/v1/runs/none").status_code == 404  # it starts no work
    assert endings(capped, 3) == {"user_budget": 2, "invalid_request": 1}

    limited = hub.app("Limited", "--rate-limit", 1)
    refused = [limited.http.get("/v1/runs").status_code for _ in range(30)].count(429)
    hub.manage("key", "revoke", limited.key_id)
    assert complete(limited).status_code == 401
    assert endings(limited, refused + 1) == {"rate_limit_exceeded": refused, "revoked_key": 1}


def test_endings_on_machines(hub, app, machine):
    assert app.start().status_code == complete(app, "local").status_code == 409
    machine.pair(app)
    assert app.start(model="none").is_error and complete(app, "local", model="none").is_error
    machine.server.play(Fail(400, {"error": {"message": "No", "code": "app_budget"}}))
    assert complete(app, "local").status_code == 400

    machine.server.otherwise = Turn("Partly", ending="hang")
    body = {"messages": [{"role": "user", "content": "Hi"}], "user": "ann", "stream": True}
    with app.http.stream("POST", "/v1/chat/completions", json=body) as left:
        next(left.iter_bytes())
    run = app.start().json()["id"]
    app.http.post(f"/v1/runs/{run}/cancel")
    app.ended(run)
    with app.http.stream("POST", "/v1/chat/completions", json=body) as lost:
        machine.kill()
        assert b"machine_lost" in lost.read()
    until(lambda: not app.machines()[0]["online"])
    assert app.start().status_code == complete(app, "local").status_code == 409
    assert endings(app, 10) == {
        "no_machine": 2,
        "no_runtime": 2,
        "rejected": 1,
        "cancelled": 2,
        "machine_lost": 1,
        "machine_offline": 2,
    }
    assert [one.cause for one in recent_endings(app) if not one.fix] == ["cancelled"]


def test_no_error_or_notice_tells_an_app_a_providers_address(hub, app, server):
    host = server.origin.removeprefix("http://").partition(":")[0]
    moved = Fail(307, "", {"Location": "http://127.0.0.1:9/inner"})
    for failure in (Fail(401, "No"), Fail(500, f"No route to host: {host}", NO_WAIT), moved):
        server.otherwise = failure
        run = app.start(accept=["hosted"]).json()["id"]
        assert app.ended(run)["result"]["error"]["message"].startswith("The hub's provider ")
        answers = [complete(app, route=route, stream=True) for route in ROUTES[:3]]
        assert all(answer.is_error for answer in answers)
        assert host not in json.dumps(app.events(run)) + "".join(one.text for one in answers)
    assert "it redirects to [address hidden]." in answers[0].text


def test_a_grants_budget_and_its_narrowing_are_named(hub, app, machine):
    machine.pair(app, "--runtime", "paid", "--monthly-budget", 0.001)
    long = "word " * 2000
    assert app.run(long, accept=["own-key"]).error.code == "budget"
    assert complete(app, "own-key", messages=[{"role": "user", "content": long}]).is_error
    assert endings(app, 2) == {"grant_budget": 2}

    other = hub.app("Other")
    machine.pair(other).server.otherwise = Turn("Partly", ending="hang")
    other.start()
    until(lambda: machine.server.requests)
    machine.command("soba-worker", "grants", "set", machine.id, "--access", "read")
    assert endings(other, 1) == {"grant_changed": 1}
    machine.server.otherwise = call("lookup")
    other.run(tools=[lookup], max_turns=1)
    assert endings(other, 2) == {"grant_changed": 1, "limit": 1}


def test_a_run_that_its_replica_abandons_is_named(hub, app, server):
    server.otherwise = Turn("Partly", ending="hang")
    app.start(accept=["hosted"])
    until(lambda: server.requests)
    hub.process.terminate()
    hub.process.communicate()
    hub.start()
    assert endings(app, 1) == {"hub_lost@house": 1}
    assert "--drain-seconds" in recent_endings(app)[0].fix
    provider_when(hub, "working")


def test_old_endings_are_left_out_and_purged(hub, app):
    with database_of(hub) as db:
        for hours in (1, 23, 25):
            at = time.time() - hours * 3600
            key = CountKey(app.id, int(at // 3600), "from_a_later_release", "")
            ending_counts.add(db, {key: Tally(hours, at)})
    (found,) = recent_endings(app)
    assert (found.count, found.summary) == (24, "It failed for another reason")
    with database_of(hub) as db:
        retention.purge_expired(db, 3600)
        assert db.scalar(sa.select(sa.func.count()).select_from(tables.endings)) == 2


def test_health_survives_a_move_and_is_shared_by_replicas(tmp_path, cluster, server):
    postgres, nats = cluster
    storage = {"database": postgres.database(), "nats": nats.url}
    house = server.provider("house", pricing={"input": 1, "output": 1})
    server.otherwise = Fail(401, "Who are you?")
    with (
        Hub(tmp_path / "old") as old,
        Hub(tmp_path / "a", **storage) as first,
        Hub(tmp_path / "b", **storage) as second,
    ):
        for hub in (old, first, second):
            hub.configure(registry={"customProviders": [house]})
        app = old.start().app("Shop", "--monthly-budget", 5)
        assert complete(app).is_error
        provider_when(first.start(), "working")  # a replica that was started too early
        old.process.terminate()
        old.process.communicate()
        moved = old.command("soba", "hub", "move", "--to", storage["database"], "--json")
        assert json.loads(moved.stdout)["endings"] == 1
        provider_when(first, "failing")

        apps = [App(hub, app.id, app.key) for hub in (first, second.start())]
        assert all(complete(one).is_error for one in apps)
        assert endings(apps[0], 3) == {"auth@house": 3}
        server.otherwise = "Done."
        assert complete(apps[1]).is_success
        provider_when(first, "working")
