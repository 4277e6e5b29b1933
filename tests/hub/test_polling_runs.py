"""An app that keeps no connection open: pending calls, metadata and pages of events."""

import json

import pytest

import soba as api
from soba.hub.event_pages import prefers_json
from support.stand_in_worker import FINISHED, StandInWorker, deltas, text_of

JSON = {"Accept": "application/json"}
BAD_METADATA = [
    {"n": 1},
    {"": "x"},
    {"k" * 65: "x"},
    {"k": "x" * 513},
    {str(n): "x" for n in range(33)},
    ["x"],
]


def requested(call_id, **arguments):
    return {"type": "tool_requested", "call_id": call_id, "name": "find", "arguments": arguments}


@pytest.mark.slow
def test_pending_calls_and_pages_of_events(hub):
    app = hub.app()
    with StandInWorker(app, "ann") as worker:
        run = worker.start_run(hub)
        route = f"/v1/runs/{run}/events"
        question = {"type": "approval_requested", "call_id": "q"}
        worker.send(requested("a", order=1), requested("b", order="é"), question)
        assert app.state(run)["pending_calls"] == [
            {"call_id": "a", "name": "find", "arguments": {"order": 1}},
            {"call_id": "b", "name": "find", "arguments": {"order": "é"}},
        ]
        app.http.post(f"/v1/runs/{run}/tool-results", json={"call_id": "a", "text": "Here."})
        assert [call["call_id"] for call in app.state(run)["pending_calls"]] == ["b"]
        page = app.http.get(route, params={"after": 5}, headers=JSON).json()
        assert page == {"data": [], "next_after": 5, "has_more": False, "finished": False}

        texts = [*(f"{n} " for n in range(1500)), *["x" * 600_000] * 2, "y" * 1_200_000]
        worker.send(*deltas(*texts), FINISHED)
    assert app.ended(run)["pending_calls"] == []
    pages = [app.http.get(route, headers=JSON).json()]
    while not pages[-1]["finished"]:
        assert pages[-1]["has_more"]
        after = pages[-1]["next_after"]
        pages.append(app.http.get(route, params={"after": after}, headers=JSON).json())
    assert [len(page["data"]) for page in pages] == [1000, 506, 1, 1, 1]
    polled = [event for page in pages for event in page["data"]]
    assert polled == app.events(run) and text_of(polled) == "".join(texts)

    assert app.http.get(route, params={"after": 1508}).text.startswith("id: 1509\n")
    resumed = app.http.get(route, params={"after": 2}, headers={"Last-Event-ID": "1508"})
    assert resumed.text.startswith("id: 1509\n")
    for after in ("-1", "x", "", "1.5", "9" * 30):
        refusal = app.http.get(route, params={"after": after}, headers=JSON)
        assert refusal.status_code == 400 and "`after`" in refusal.text
    assert hub.app("Other").http.get(route, headers=JSON).status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_metadata_comes_back_and_stays_on_the_hub(hub, server):
    app, labels = hub.app("Shop", "--monthly-budget", 5), {"order": "zebra-é\0"}
    with StandInWorker(app, "ann") as worker:
        assert app.state(worker.start_run(hub))["metadata"] == {}
        run = app.start(metadata=labels).json()
        assert run["metadata"] == app.state(run["id"])["metadata"] == labels
        assert "zebra" not in json.dumps(worker.receive("start"))
    server.play("Done.")
    hosted = app.start(accept=["hosted"], metadata=labels).json()["id"]
    assert app.ended(hosted)["metadata"] == labels and "zebra" not in json.dumps(server.last)
    for metadata in BAD_METADATA:
        refusal = app.start(metadata=metadata)
        assert refusal.status_code == 400 and "metadata" in refusal.text


@pytest.mark.parametrize("metadata", [*BAD_METADATA, {"k": "\ud800"}])
def test_metadata_has_the_same_limits_in_process(metadata):
    with pytest.raises(api.ConfigError, match="`metadata` may have 32 keys"):
        api.run("Hello", metadata=metadata)


@pytest.mark.parametrize(
    ("accept", "plain", "with_after"),
    [
        ("", False, False),
        ("*/*", False, False),
        ("Application/JSON; charset=utf-8", True, True),
        ("application/json, text/plain, */*", False, True),
        ("application/json, text/event-stream", False, False),
        ("text/event-stream; q=0.5, application/json", True, True),
        ("application/json;q=0", False, False),
        ("application/json;q=x", False, False),
    ],
)
def test_which_accept_headers_ask_for_json(accept, plain, with_after):
    assert prefers_json(accept, has_after=False) == plain
    assert prefers_json(accept, has_after=True) == with_after


def test_a_run_forced_to_be_local_has_its_metadata_in_its_record(soba, server, home, monkeypatch):
    monkeypatch.setenv("SOBA_HUB_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("SOBA_HUB_KEY", "key")
    assert soba.run("Done.", hub=False, metadata={"order": "zebra"}).text == "Done."
    (record,) = home.glob(".soba/runs/*.jsonl")
    assert json.loads(record.read_text().partition("\n")[0])["metadata"] == {"order": "zebra"}
    assert "zebra" not in json.dumps(server.last)
    with pytest.raises(api.ConfigError, match="`key` and `user` are for a hub"):
        soba.run(hub=False, user="ann")
