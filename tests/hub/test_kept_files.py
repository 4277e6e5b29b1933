"""Kept files, and images from an app's tools, through a hub."""

import asyncio
import base64
import contextlib
import copy
import json
import pickle
import socket
import threading

import httpx2
import msgspec
import pytest

import soba
from support.cable import Cable
from support.hub import Hub, until
from support.kept_files import refusal
from support.pictures import picture
from support.script import bash, call

pytestmark = pytest.mark.slow
only_sqlite = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)

PHOTO = picture()
ENCODED = base64.b64encode(PHOTO).decode()
WRITE = call("write", path="a.txt", content="text")


def photo():
    """Take a photo."""
    return PHOTO


def error_of(app, run, path="a.txt"):
    answer = app.http.get(f"/v1/runs/{run}/files/{path}")
    return answer.status_code, answer.json()["error"]["code"]


def start_waiting(app, **fields):
    """Start a run whose script calls `wait`, and return its id once it has."""
    run = app.start(tools=[{"name": "wait"}], **fields).json()["id"]
    until(lambda: app.state(run)["waiting_for"] == "tool")
    return run


def answer(app, run, asked, **fields):
    body = {"call_id": asked.id, "text": "Go on.", **fields}
    return app.http.post(f"/v1/runs/{run}/tool-results", json=body)


class UploadBlocker(Cable):
    """A cable that cuts each upload while `blocking`, and all else too while `unplugged`."""

    blocking, unplugged = True, False

    def __init__(self, port):
        super().__init__(port)
        self.blocked = threading.Event()

    def join(self, near):
        with contextlib.suppress(OSError):
            if self.blocking and near.recv(3, socket.MSG_PEEK) == b"PUT":
                self.blocked.set()
            elif not self.unplugged:
                super().join(near)
        near.close()


def test_files_are_downloaded_safely_until_they_expire(hub, machine):
    async def stream():
        options = {"hub": hub.url, "key": app.key, "user": "ann", "keep_files": True}
        async for event in soba.stream("Work", **options):
            if event.type == "run_finished":
                assert event.result.read_file("a.txt") == b"text"
                assert event.result.run_id == event.run_id
                return event.result
        return None

    app, page = hub.app(), 'dé jà/50% "a"?#+.html'
    machine.pair(app).server.play(
        [WRITE, call("write", path=page, content="<script>")],
        bash("head -c 20M /dev/urandom > big; : > empty; truncate -s 65M huge"),
        "Done.",
    )
    result = asyncio.run(stream())
    run = result.run_id
    until(lambda: not list(machine.home.glob(".soba/worker/*/runs/*")))
    assert not list(machine.home.glob(".soba/kept-files/*"))
    machine.kill()

    assert result.read_file("big") == (machine.folder / "big").read_bytes()
    assert (result.read_file("empty"), copy.copy(result).read_file(page)) == (b"", b"<script>")
    assert refusal(result, "huge") == "file_too_large"
    assert app.state(run)["result"]["run_id"] == run
    for form in (repr(result).encode(), msgspec.json.encode(result), pickle.dumps(result)):
        assert app.key.encode() not in form
    headers = app.http.get(
        f"/v1/runs/{run}/files/d%C3%A9 j%C3%A0%2F50%25 %22a%22%3F%23+.html"
    ).headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"] == (
        "attachment; filename*=UTF-8''50%25%20%22a%22%3F%23%2B.html"
    )
    assert headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in headers["content-security-policy"]
    for path in ("%2E%2E%2F0", "%2Fetc%2Fpasswd", "a%00", ""):
        assert error_of(app, run, path) == (400, "invalid_path")
    assert error_of(hub.app("Other"), run) == (404, "not_found")

    hub.kill()
    hub.start("--retention-days", "0.00001")
    until(lambda: not app.state(run)["result"])
    assert error_of(app, run) == (410, "expired")
    assert refusal(result, "a.txt") == "expired"
    assert b"<script>" not in hub.stored() or not hub.database  # SQLite has a log of its own


@only_sqlite
def test_a_machine_uploads_only_for_its_own_attempt_and_within_the_limits(hub, machine):
    def put(run, route, attempt=None, token=None, **keywords):
        address = f"{hub.url}/v1/worker/runs/{run}/attempts/{attempt or number}/{route}"
        headers = {"Authorization": f"Bearer {token or own_token}"}
        return httpx2.put(address, headers=headers, trust_env=False, **keywords).status_code

    app = hub.app()
    machine.pair(app, user="bob").pair(app)
    grants = json.loads((machine.home / ".soba/worker/grants.json").read_text())["grants"]
    other_token, own_token = (grant["token"] for grant in grants)
    machine.server.play(asked := call("wait"), call("wait"), "Done.")
    run, plain = start_waiting(app, keep_files=True), start_waiting(app)
    number = int(next(machine.home.glob(f".soba/worker/*/runs/{run}.*.jsonl")).suffixes[0][1:])
    assert error_of(app, run) == (409, "run_not_finished")
    assert error_of(app, plain) == (404, "files_not_kept")

    listed = {"sizes": {"a": 2, "b": 1}}
    assert put(run, "file-list", token=app.key, json=listed) == 401
    assert put(run, "file-list", token=other_token, json=listed) == 404
    assert put(run, "file-list", attempt=number + 1, json=listed) == 404
    assert put(plain, "file-list", json=listed) == 409
    assert put(run, "file-list", json={"sizes": {"../a": 1}}) == 400
    assert put(run, "file-list", json={"sizes": {str(n): 0 for n in range(1001)}}) == 400
    assert put(run, "file-list", json={"sizes": {"a": (64 << 20) + 1}}) == 413
    assert put(run, "file-list", json={"sizes": dict.fromkeys("abcde", 60 << 20)}) == 413
    assert put(run, "file?path=a", content=b"ab") == 404
    assert put(run, "file-list", json=listed) == 200
    assert put(run, "file-list", json={"sizes": {"c": 1}}) == 200
    assert put(run, "file?path=c", content=b"c") == 404
    assert put(run, "file?path=a", content=b"abc") == 400
    assert put(run, "file?path=a", content=b"ab") == put(run, "file?path=a", content=b"xy") == 204
    assert error_of(app, run, "a") == (409, "run_not_finished")
    answer(app, run, asked)
    app.ended(run)
    assert put(run, "file?path=b", content=b"b") == 404
    assert app.http.get(f"/v1/runs/{run}/files/a").content == b"ab"
    assert error_of(app, run, "b") == (404, "file_not_delivered")


@only_sqlite
def test_delivery_outlasts_restarts_and_a_lost_machine(hub, machine):
    app, line = hub.app(), UploadBlocker(hub.port)
    machine.pair(app, url=line.url).server.play(WRITE, "Done.")
    run = app.start(keep_files=True).json()["id"]
    line.blocked.wait()
    assert app.state(run)["result"] is None
    machine.kill()
    hub.kill()
    (machine.folder / "a.txt").unlink()
    line.blocking = False
    hub.start()
    machine.start()
    assert app.ended(run)["state"] == "completed"
    assert app.http.get(f"/v1/runs/{run}/files/a.txt").content == b"text"

    hub.kill()
    hub.start("--grace-seconds", "1")
    until(lambda: app.machines()[0]["online"])
    line.blocked.clear()
    line.blocking = True
    machine.server.play(WRITE, "Done.")
    run = app.start(keep_files=True).json()["id"]
    line.blocked.wait()
    line.unplugged = True
    line.cut()
    assert app.ended(run)["result"]["run_id"] == run
    assert error_of(app, run) == (404, "machine_lost")
    line.blocking = line.unplugged = False
    until(lambda: app.state(run)["result"]["receipt_complete"])
    assert app.state(run)["result"]["run_id"] == run
    assert app.http.get(f"/v1/runs/{run}/files/a.txt").content == b"text"


@only_sqlite
def test_images_reach_a_hosted_model_and_a_released_worker_says_that_they_are_lost(
    hub, server, machine, old_release
):
    app = hub.app("Shop", "--monthly-budget", 5)
    server.play(call("photo"), "Done.", asked := call("wait"), "Done.")
    result = app.run(accept=["hosted"], tools=[photo], keep_files=True)
    assert server.tool_results() == ["[Image 1]"] and ENCODED in json.dumps(server.last)
    assert refusal(result, "a.txt") == "file_unchanged"

    run = start_waiting(app, accept=["hosted"])
    for images in (["bm90IGFuIGltYWdl"], ["?"], [ENCODED] * 21):
        assert answer(app, run, asked, images=images).status_code == 400
    assert answer(app, run, asked, images=[ENCODED]).status_code == 204
    app.ended(run)
    assert server.tool_results() == ["Go on."] and ENCODED in json.dumps(server.last)

    machine.variables = old_release
    machine.pair(app).server.play(call("photo"), "Done.")
    assert app.run(tools=[photo]).status == "completed"
    assert machine.server.tool_results()[0].count("images are left out") == 1


def test_the_released_hub_says_that_images_are_lost(tmp_path, machine, old_release):
    with Hub(tmp_path / "hub") as hub:
        hub.variables = old_release
        app = hub.start().app()
        machine.pair(app).server.play(call("photo"), "Done.")
        result = app.run(tools=[photo])
        assert "images are left out" in machine.server.tool_results()[0]
        assert app.state(result.run_id)["state"] == "completed"
        assert refusal(result, "a.txt") == "files_not_kept"
