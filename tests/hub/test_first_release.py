"""The first release's hub with this worker, and its database under this hub."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from soba.hub import db_engines, tables
from support.hub import App, Hub, until
from support.script import call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


@pytest.fixture
def old_hub(tmp_path, storage, server, old_release):
    with Hub(tmp_path / "hub", **storage) as hub:
        hosted = server.provider("house", pricing={"input": 1, "output": 1})
        hub.configure(registry={"customProviders": [hosted]})
        hub.variables = old_release
        yield hub.start()


@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_this_worker_serves_the_released_hub(old_hub, machine):
    def answer(body):
        return call("ask") if body.get("tools") and len(body["messages"]) == 2 else "Done."

    def ask():
        """Ask the model."""
        all_waiting.wait(100)
        body = {"user": "ann", "messages": [{"role": "user", "content": "Hi"}]}
        return str(app.http.post("/v1/chat/completions", json=body).status_code)

    app, all_waiting = old_hub.app(), threading.Barrier(6)
    machine.pair(app).server.otherwise = answer
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: app.run(tools=[ask]), range(6)))
    assert {one.text for one in results} == {"Done."}
    assert [body["messages"][-1]["content"] for body in machine.server.requests].count("200") == 6
    assert "unknown field `wait_seconds`" in app.start(wait_seconds=5).text


def test_the_released_database_migrates_whole(old_hub, machine, server):
    hub, app = old_hub, old_hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app).server.play("On the machine.", call("lookup"))
    server.otherwise = "On the hub."
    local, hosted = app.run(), app.run(accept=["hosted"])
    calling = app.start(tools=[{"name": "lookup"}]).json()["id"]
    engine = db_engines.open_engine(hub.database or str(hub.home / ".soba/hub.db"))
    (wait,) = until(lambda: rows(engine)["waits"])
    with machine.asleep():
        # A hub that restarts counts its machines as online, and so queues a run for this one.
        hub.process.terminate()
        hub.process.communicate()
        hub.start()
        queued = app.start().json()["id"]
        hub.kill()
        before = rows(engine)
        assert all(before.values())

        hub.variables = {}
        hub.manage("app", "list")
        after = rows(engine)
        for name in before.keys() - {"alembic_version"}:
            columns = before[name][0].keys()
            assert [{key: row[key] for key in columns} for row in after[name]] == before[name]
        with engine.connect() as db:
            assert compare_metadata(MigrationContext.configure(db), tables.metadata) == []
        engine.dispose()
        machine.server.otherwise = "After the upgrade."
        hub.start()

    answer = {"call_id": wait["call_id"], "text": "Found."}
    assert app.http.post(f"/v1/runs/{calling}/tool-results", json=answer).status_code == 204
    assert {app.ended(run)["result"]["text"] for run in (calling, queued)} == {"After the upgrade."}
    assert app.run(session=local.session_id).status == "completed"
    assert "On the machine." in str(machine.server.last)
    assert app.run(session=hosted.session_id, accept=["hosted"]).status == "completed"
    assert "On the hub." in str(server.last)
    (key,) = hub.manage("key", "list", app.id)
    assert key["prefix"] == app.key[:9] and key["last_used_at"]


@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_the_released_file_moves_straight_to_postgresql(old_hub, cluster, server, tmp_path):
    app, server.otherwise = old_hub.app("Shop", "--monthly-budget", 5), "On the hub."
    run = app.run(accept=["hosted"]).run_id
    old_hub.process.terminate()
    old_hub.process.communicate()
    old_hub.variables, address = {}, cluster[0].database()
    assert old_hub.manage("move", "--to", address)["runs"] == 1
    with Hub(tmp_path / "new", address) as hub:
        assert App(hub.start(), app.id, app.key).state(run)["result"]["text"] == "On the hub."
        assert hub.manage("key", "list", app.id)[0]["prefix"] == app.key[:9]


def rows(engine):
    found = sa.MetaData()
    with engine.begin() as db:
        found.reflect(db)
        return {
            name: list(db.execute(table.select().order_by(*table.primary_key)).mappings())
            for name, table in found.tables.items()
        }
