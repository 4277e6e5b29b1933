"""`files` and `images` through a hub."""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

import soba
from soba.core.errors import SobaError
from soba.core.hub_protocol import RunRequest
from soba.core.stored_files import StoredFile
from soba.engine.remote.input_downloads import download_inputs
from soba.hub.uploads import MAX_UNUSED_FILES
from support import pdf
from support.hub import Hub, until
from support.pictures import picture
from support.script import Fail, call
from support.servers import query

slow = pytest.mark.slow
sqlite_only = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)


def b64(data):
    return base64.b64encode(data).decode()


def sql(hub, statement):
    if hub.database:
        return query(hub.database, statement)
    with contextlib.closing(sqlite3.connect(hub.home / ".soba/hub.db")) as db, db:
        return db.execute(statement).fetchall()


def unused(hub):
    return sql(hub, "SELECT count(*) FROM files WHERE run_id IS NULL")[0][0]


@slow
def test_uploads_are_scoped_retried_and_fetched_only_by_the_runs_machine(hub, machine):
    app, other, data = hub.app(), hub.app("Other"), os.urandom(2_500_000)
    machine.pair(app).server.play(call("wait"), "Done.")

    def upload():
        return {"id": app.http.post("/v1/files", content=data).json()["id"]}

    def create(file):
        files = {"big.bin": file, "empty": "", "a.txt": b64(b"SMALL")}
        body = {"prompt": "Go", "user": "ann", "files": files, "tools": [{"name": "wait"}]}
        return app.http.post("/v1/runs", json=body, headers={"Idempotency-Key": "one"})

    first = upload()
    assert "no such upload" in other.start(files={"a": first}).text
    assert other.http.delete(f"/v1/files/{first['id']}").status_code == 404
    run = create(first).json()["id"]
    assert [create(one).json()["id"] for one in (first, upload(), b64(data))] == [run] * 3
    assert create(b64(b"other")).json()["error"]["code"] == "idempotency_conflict"
    assert app.start(files={"a": first}).json()["error"]["code"] == "upload_used"
    assert app.http.delete(f"/v1/files/{first['id']}").status_code == 404
    for bad in ({"files": {"../a": ""}}, {"files": {"a": "?"}}, {"images": [b64(b"text")]}):
        assert app.start(**bad).status_code == 400
    assert app.http.post("/v1/files", files={"file": b"x"}).status_code == 415
    until(lambda: unused(hub) == 0)
    assert sql(hub, "SELECT length(request) FROM runs")[0][0] < 1000

    (call_id,) = until(lambda: sql(hub, "SELECT call_id FROM waits"))[0]
    assert (machine.folder / "big.bin").read_bytes() == data
    machine.pair(app, user="bob")
    grants = json.loads((machine.home / ".soba/worker/grants.json").read_text())["grants"]

    def fetch(token):
        headers = {"Authorization": f"Bearer {token}"}
        return app.http.get(f"/v1/runs/{run}/inputs/2", headers=headers)

    own, bobs = (grant["token"] for grant in grants)
    assert fetch(own).content == b"SMALL"
    assert [fetch(token).status_code for token in (bobs, app.key)] == [404, 401]
    app.http.post(f"/v1/runs/{run}/tool-results", json={"call_id": call_id, "text": "ok"})
    assert app.ended(run)["result"]["changed"] == ["big.bin", "empty", "a.txt"]
    assert fetch(own).status_code == 404

    numbers = ", ".join(f"('f{n}', '{app.id}', 9e9)" for n in range(MAX_UNUSED_FILES))
    sql(hub, f"INSERT INTO files (id, app_id, created) VALUES {numbers} RETURNING id")
    assert app.http.post("/v1/files", content=b"x").json()["error"]["code"] == "uploads_full"
    assert other.http.post("/v1/files", content=b"x").status_code == 201


@slow
@sqlite_only
def test_parallel_moved_hosted_and_queued_runs_get_their_files(hub, machine, server, tmp_path):
    app = hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app).server.otherwise = server.otherwise = "Done."
    contents = [os.urandom(size) for size in (10, 20, 1_500_000, 3_000_000)]
    (tmp_path / "large").write_bytes(contents[-1])
    with ThreadPoolExecutor(4) as pool:
        given = [*contents[:-1], tmp_path / "large"]
        results = list(pool.map(lambda one: app.run(files={"a.pdf": one}), given))
    assert [(machine.folder / one.changed[0]).read_bytes() for one in results] == contents
    assert not list(machine.home.rglob("soba-inputs-*"))

    first = app.run(files={"memo.txt": b"MEMO"}, images=[picture()])
    assert b64(picture()) in json.dumps(machine.server.last)
    app.run(session=first.session_id, handoff=True, accept=["hosted"])
    assert "came with `memo.txt`, 1 image" in json.dumps(server.last)

    machine.kill()
    until(lambda: not app.machines()[0]["online"])
    queued = app.start(files={"later.txt": b64(b"LATER")}, wait_seconds=60).json()["id"]
    machine.start()
    assert app.ended(queued)["state"] == "completed"
    assert (machine.folder / "later.txt").read_bytes() == b"LATER"

    machine.pair(app, "--access", "read", user="bob")
    assert app.run(user="bob", files={"a.pdf": pdf.pdf(pdf.text("Invoice 5"))}).changed == ()
    assert "Invoice 5" in json.dumps(machine.server.last) and not os.listdir(machine.folder)
    with pytest.raises(soba.NoRuntime, match="cannot write `files`"):
        app.run(user="bob", files={"a.zip": b"\0"})

    machine.server.play(Fail(401, "No."))
    files = {"b.pdf": pdf.pdf(pdf.text("Invoice 77")), "b.png": picture(color=(1, 2, 3))}
    moved = app.run(files=files, accept=["local", "hosted"])
    assert (moved.runtime, moved.text) == ("house", "Done.")
    assert "Invoice 77" in json.dumps(server.last) and b64(files["b.png"]) in json.dumps(
        server.last
    )

    for keywords, why in [
        ({"files": {"a.zip": b"\0" * 2_000_000}}, "a.zip is not text, a PDF or an image"),
        ({"files": {"a.txt": b"x" * 400_000}}, "half of the model's window"),
        ({"needs": ["vision"]}, "not known to have vision"),
    ]:
        with pytest.raises(soba.NoRuntime, match=why):
            app.run(accept=["hosted"], **keywords)
    until(lambda: unused(hub) == 0)


@slow
@sqlite_only
def test_the_first_release_is_passed_over_or_refuses(hub, machine, old_release, tmp_path):
    machine.variables = old_release
    machine.pair(app := hub.app())
    for keywords in ({"files": {"a": b""}}, {"images": [picture()]}, {"needs": ["vision"]}):
        with pytest.raises(soba.NoRuntime, match="older Soba"):
            app.run(**keywords)
    machine.server.otherwise = "Done."
    assert app.ended(app.start(files={}, images=[]).json()["id"])["state"] == "completed"
    with Hub(tmp_path / "old") as old:
        old.variables = old_release
        app = old.start().app()
        for size in (1, 2_000_000):
            with pytest.raises(soba.ConfigError, match="`files`"):
                app.run(files={"a": b"x" * size})


def test_a_worker_checks_what_a_hub_sends(tmp_path):
    async def read(number):
        for chunk in (b"xy", None, b"da", b"ta"):
            yield chunk

    async def fetch(files):
        request = RunRequest(prompt="Go", files=files)
        async with download_inputs(request, read, tmp_path) as (_, (file,)):
            return file.content.read_bytes()

    good = StoredFile(size=6, sha256=hashlib.sha256(b"data").hexdigest())
    for files, why in [
        ({"../a": good}, "inside the run's folder"),
        ({"a": StoredFile(size=1 << 40)}, "200 MiB"),
        ({"a": good}, "not the one"),
    ]:
        with pytest.raises(SobaError, match=why):
            asyncio.run(fetch(files))
    good = StoredFile(size=4, sha256=good.sha256)
    assert asyncio.run(fetch({"a": good})) == b"data" and not list(tmp_path.glob("soba-inputs-*"))
