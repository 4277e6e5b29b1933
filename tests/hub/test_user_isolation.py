"""No app or user can see or change the data of another, or of a machine's owner."""

import json
import re

import httpx2
import pytest

import soba
from support import claude_code
from support.hub import App, Hub, Machine, until
from support.script import Turn, bash, call


@pytest.mark.slow
def test_apps_and_users_are_kept_apart_and_revocation_is_at_once(hub, machine):
    app, other = hub.app(), hub.app("Other", "--rate-limit", 8)
    code = app.link()["code"]
    assert app.http.post("/v1/pair", json={"code": code.lower(), "name": "x"}).status_code == 201
    assert app.http.post("/v1/pair", json={"code": code, "name": "x"}).status_code == 403
    machine.pair(app)
    machine.server.play(Turn("Partly", ending="hang"))
    started = app.start().json()
    run, session = started["id"], started["session_id"]

    assert other.machines() == []
    for method, path, body in [
        ("GET", f"/v1/runs/{run}", None),
        ("GET", f"/v1/runs/{run}/events", None),
        ("POST", f"/v1/runs/{run}/cancel", None),
        ("POST", f"/v1/runs/{run}/tool-results", {"call_id": "a", "text": ""}),
        ("DELETE", f"/v1/machines/{machine.id}", None),
        ("POST", "/v1/runs", {"prompt": "Hi", "user": "ann", "session": session}),
    ]:
        assert other.http.request(method, path, json=body).status_code == 404, path
    limited = until(lambda: (r := other.http.get("/v1/models")).status_code == 429 and r)
    assert int(limited.headers["retry-after"]) <= 60
    with pytest.raises(soba.NoRuntime, match="No machine is paired"):
        app.run(user="bob")
    assert app.start(user="bob", session=session).status_code == 404
    assert app.start(session=session).json()["error"]["code"] == "session_busy"
    assert app.http.post("/v1/runs", content=bytes(21 << 20)).status_code == 413

    with app.http.stream("GET", f"/v1/runs/{run}/events") as stream:
        lines = stream.iter_lines()
        until(lambda: "Partly" in next(lines))
        fresh = hub.manage("key", "rotate", hub.manage("key", "list", app.id)[0]["id"])
        assert "run_finished" not in "".join(lines)
    with pytest.raises(soba.ConfigError, match="revoked"):
        app.run()
    app = App(hub, app.id, fresh["key"])
    assert app.http.delete(f"/v1/machines/{machine.id}").status_code == 204
    assert app.state(run)["result"]["error"]["code"] == "machine_lost"
    until(lambda: "has revoked" in (machine.home / "log").read_text())

    stored = hub.stored()
    token = json.loads((machine.home / ".soba/worker/grants.json").read_text())["grants"][0][
        "token"
    ]
    assert not any(secret.encode() in stored for secret in (app.key, other.key, token, code))


@pytest.mark.slow
def test_users_of_a_shared_machine_are_kept_apart(hub, machine):
    app, model = hub.app(), machine.server
    machine.command("soba-worker", "pair", hub.url, hub.manage("pair", app.id)["code"])
    machine.start()
    until(lambda: app.machines()[0]["online"])
    model.play(bash("echo diary > own"), "Saved.")
    assert app.run().changed == ("own",)
    for user in ("Ann", "../ann", "."):
        model.play([bash("cat own ../ann/own ann/own"), call("read", path="../ann/own")], "No.")
        assert app.run(user=user).text == "No." and "diary" not in json.dumps(model.last)


@pytest.mark.slow
def test_a_routed_run_reads_nothing_in_claude_codes_home(tmp_path, home, monkeypatch):
    def read_saved(body):
        said = agent.server.wire.tool_results(body)[-1]
        return call("Read", file_path=re.search(r"saved to: (\S+)", said)[1])

    with (
        claude_code.Harness(monkeypatch) as agent,
        Hub(tmp_path / "hub") as hub,
        Machine(home) as machine,
    ):
        app = hub.start().app()
        machine.pair(app, "--runtime", agent.runtime, "--monthly-budget", 5)
        (machine.folder / "long.txt").write_text(("word " * 20 + "\n") * 1000)
        every_line = {"pattern": "word", "output_mode": "content", "head_limit": 0}
        agent.play(call("Grep", **every_line), read_saved, "Done.")
        assert app.run(accept=["own-key"]).text == "Done."
    assert "outside" in agent.server.tool_results()[-1]


@pytest.mark.slow
def test_the_pages_show_a_run_and_a_machine_only_to_their_user(hub, machine):
    app, other = hub.app(), hub.app("Other")
    machine.pair(app, "--name", "laptop-of-ann").server.play("Done.")
    run = app.start("A private task").json()["id"]
    app.events(run)
    paths = (f"/runs/{run}", f"/machines/{machine.id}/runtimes/lab")
    for link, is_owner in ((app.link(), True), (app.link("bob"), False), (other.link(), False)):
        with httpx2.Client(base_url=hub.url, trust_env=False, follow_redirects=True) as browser:
            home_page = browser.get(link["url"]).raise_for_status().text
            assert ("A private task" in home_page) is is_owner
            assert ("laptop-of-ann" in home_page) is is_owner
            for path in paths:
                assert browser.get(path).status_code == (200 if is_owner else 404), path
