"""Hub, worker and app as separate processes. Each test tells a long story, as starting is slow."""

import asyncio
import json
import re
import signal
import threading

import httpx2
import openai
import pytest

import soba
from support import ollama_chat
from support.hub import App, Hub, Machine, until
from support.script import Turn, bash, call
from support.server import ModelServer


@pytest.fixture
def hub(tmp_path, storage, server):
    with Hub(tmp_path / "hub", **storage) as party:
        hosted = server.provider("house", pricing={"input": 1, "output": 1})
        party.configure(registry={"customProviders": [hosted]})
        yield party.start("--grace-seconds", "4")


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "machine", extraInstructions=["The owner's own"]) as party:
        yield party


def lookup(order: int):
    """Find an order."""
    return f"Order {order} is in Oslo."


def test_a_run_with_files_a_shell_an_apps_tool_and_a_session(hub, machine):
    app, model = hub.app(), machine.server
    machine.pair(app)
    (machine.home / "private").write_text("the owner's secret")
    model.play(
        [call("write", path="a.txt", content="made"), bash("cat a.txt"), call("lookup", order=7)],
        [
            bash(f"cat {machine.home}/private; ls {machine.home}"),
            call("read", path=f"{machine.home}/private"),
            bash(f"cat {machine.home}/private", escalate="Please"),
        ],
        "It is in Oslo.",
        "Second answer.",
    )
    events = []
    result = app.run(tools=[lookup], on_event=events.append)
    assert (result.status, result.text, result.changed) == (
        "completed",
        "It is in Oslo.",
        ("a.txt",),
    )
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert (events[1].type, events[1].profile, events[1].machine) == (
        "routed",
        "machine",
        machine.id,
    )
    assert model.tool_results()[1:3] == ["made", "Order 7 is in Oslo."]
    assert (
        "owner's" not in json.dumps(model.last)
        and "only inside the sandbox" in model.tool_results()[5]
    )
    assert list((machine.home / ".soba/runs").iterdir())

    assert app.run("More", session=result.session_id).session_id == result.session_id
    assert "It is in Oslo." in json.dumps(model.last)
    assert [event["seq"] for event in app.events(events[0].run_id, 5)] == list(
        range(6, len(events) + 1)
    )

    async def cancelled():
        async with soba.open_session(hub=hub.url, key=app.key, user="ann") as session:
            return await session.run(
                "Wait", on_event=lambda e: e.type == "tool_output" and session.cancel()
            )

    model.play(bash("echo begun; sleep 100"), "Once.")
    assert asyncio.run(cancelled()).status == "cancelled"

    body, once = {"prompt": "Hi", "user": "ann"}, {"Idempotency-Key": "one"}
    first, again = (app.http.post("/v1/runs", json=body, headers=once) for _ in range(2))
    assert (first.status_code, first.json()["id"]) == (201, again.json()["id"])
    assert (
        app.http.post("/v1/runs", json=body | {"prompt": "Other"}, headers=once).status_code == 409
    )
    assert app.events(first.json()["id"])[-1]["result"]["text"] == "Once."


@pytest.mark.parametrize("runtime", ["lab", "ollama", "house"])
@pytest.mark.slow
def test_the_openai_client(hub, machine, server, runtime, monkeypatch):
    with ModelServer(ollama_chat) as ollama:
        ollama.routes = ollama_chat.routes(scripted=["tools"])
        monkeypatch.setenv("OLLAMA_HOST", ollama.origin)
        app, model = (
            hub.app("Shop", "--monthly-budget", 1),
            {"lab": machine.server, "ollama": ollama, "house": server}[runtime],
        )
        machine.pair(app)
        headers = {"Soba-User": "ann", "Soba-Accept": "local, hosted"}
        http = httpx2.Client(trust_env=False)
        client = openai.OpenAI(
            base_url=f"{hub.url}/v1",
            api_key=app.key,
            default_headers=headers,
            max_retries=0,
            http_client=http,
        )
        assert any(one.id.startswith(f"{runtime}/scripted") for one in client.models.list())
        tools = [
            {"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}
        ]
        messages = [{"role": "user", "content": "A private question"}]

        def ask(**options):
            return client.chat.completions.create(
                model=f"{runtime}/scripted", messages=messages, tools=tools, **options
            )

        model.play(
            Turn(calls=[call("lookup", order=7)], input_tokens=12),
            Turn("It is in Oslo.", output_tokens=4),
        )
        first = ask(seed=3)
        (asked,) = first.choices[0].message.tool_calls
        assert (json.loads(asked.function.arguments), first.usage.prompt_tokens) == (
            {"order": 7},
            12,
        )
        assert '"seed": 3' in json.dumps(model.last)
        messages += [
            first.choices[0].message.to_dict(),
            {"role": "tool", "tool_call_id": asked.id, "content": "Oslo"},
        ]
        *chunks, last = ask(stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is in Oslo."
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("stop", 4)

        model.play(model.wire.THROTTLED, Turn("Half", ending="cut"))
        with pytest.raises(openai.RateLimitError):
            ask()
        with pytest.raises(openai.APIError, match="stopped before the end"):
            list(ask(stream=True))
        with pytest.raises(openai.BadRequestError, match=r"soba\.run"):
            client.chat.completions.create(model="claude-code/sonnet", messages=messages)
    assert b"private question" not in hub.stored()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_outlives_the_hub_and_is_never_begun_twice(hub, machine):
    app, model, results = hub.app(), machine.server, []
    machine.pair(app)
    ledger = machine.folder / "ledger"
    model.play(
        bash("echo one >> ledger; until test -e go; do sleep 0.02; done"),
        call("lookup", order=1),
        "Done.",
    )
    events = []
    reader = threading.Thread(
        target=lambda: results.append(app.run(tools=[lookup], on_event=events.append))
    )
    reader.start()
    until(ledger.exists)
    hub.kill()
    (machine.folder / "go").touch()
    until(lambda: len(model.requests) == 2)
    hub.start("--grace-seconds", "4")
    reader.join()
    assert results[0].text == "Done." and [e.seq for e in events] == list(range(1, len(events) + 1))

    for word, number, returns in (
        ("two", signal.SIGKILL, True),
        ("three", signal.SIGTERM, True),
        ("four", signal.SIGKILL, False),
    ):
        until(lambda: app.machines()[0]["online"])
        model.play(bash(f"echo {word} >> ledger; sleep 100"))
        run = app.start().json()["id"]
        until(lambda word=word: word in ledger.read_text())
        machine.process.send_signal(number)
        machine.process.wait()
        if returns:
            machine.start()
        endings = [event["result"] for event in app.events(run) if event["type"] == "run_finished"]
        assert [ending["error"]["code"] for ending in endings] == ["machine_lost"]
    assert ledger.read_text().split() == ["one", "two", "three", "four"]


@pytest.mark.slow
def test_one_command_gives_a_working_system_that_forgets_old_content(
    tmp_path, storage, server, monkeypatch
):
    with Hub(tmp_path / "hub", **storage) as hub:
        hub.configure(registry={"customProviders": [server.provider()]})
        hub.start("--with-worker", "--retention-days", "0.00002")
        for name, value in re.findall(r"(SOBA_HUB_\w+)=(\S+)", hub.said):
            monkeypatch.setenv(name, value)
        app = App(hub, "", re.search(r"SOBA_HUB_KEY=(\S+)", hub.said)[1])
        server.play("Hello.")
        events = []
        assert soba.run("Hi", on_event=events.append).text == "Hello."
        until(lambda: app.http.get(f"/v1/runs/{events[0].run_id}/events").status_code == 410)
        assert app.state(events[0].run_id)["state"] == "completed"
        assert "soba_runs_total" in app.http.get("/metrics").text
        assert "/v1/runs" in app.http.get("/openapi.json").json()["paths"]
