"""The hub under faults, under a fuzzer, and with the real agents behind it."""

import json
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import soba
from support import claude_code, codex
from support.cable import Cable
from support.hub import Hub, Machine, until
from support.script import bash, call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_fifty_faults(tmp_path, storage):
    def step(body):
        task, turn = body["messages"][1]["content"], len(body["messages"]) // 2
        if turn > 4:
            return "Finished, at some length. " * 20
        return (
            call("note", mark=f"{task}-{turn}")
            if turn == 2
            else bash(f"echo {task}-{turn} >> ledger")
        )

    def note(mark: str):
        """Take a note."""
        noted.append(mark)

    def connections():
        return (machine.home / "log").read_text().count("Connected")

    chance, noted, endings = random.Random(8), [], []
    with (
        Hub(tmp_path / "hub", **storage) as hub,
        Machine(tmp_path / "machine") as machine,
        ThreadPoolExecutor() as pool,
    ):
        app, cable = hub.start().app(), Cable(hub.port)
        machine.pair(app, url=cable.url).server.otherwise = step
        for number in range(50):
            until(lambda: app.machines()[0]["online"])
            seen, options = [], {"hub": cable.url, "key": app.key, "user": "ann", "tools": [note]}
            running = pool.submit(soba.run, f"t{number}", on_event=seen.append, **options)
            point = chance.randrange(1, 16)
            while len(seen) < point and not running.done():
                time.sleep(0.002)
            time.sleep(chance.random() / 50)
            fault = chance.choice([hub, machine, None])
            if fault:
                fault.kill()
                connected = connections()
                fault.start()
            else:
                cable.cut()
            result = running.result()
            assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
            stored = app.events(seen[0].run_id)
            assert [event["type"] for event in stored] == [event.type for event in seen]
            assert [event["type"] for event in stored].count("run_finished") == 1
            assert result.status == "completed" or (
                fault is machine and result.error.code == "machine_lost"
            )
            endings.append(result.status)
            if fault is machine:  # until the hub has seen the old connection end, it seems online
                until(lambda before=connected: connections() > before)
        marks = [*(machine.folder / "ledger").read_text().split(), *noted]
    assert len(marks) == len(set(marks)) >= 4 * endings.count("completed") > 100


def test_schemathesis_finds_no_500(tmp_path, storage, server):
    with Hub(tmp_path / "hub", **storage) as hub:
        hub.configure(registry={"customProviders": [server.provider()]})
        server.otherwise = "Hello."
        app = hub.start().app("Shop", "--monthly-budget", 1, "--rate-limit", 10**6)
        options = ["--checks", "not_a_server_error", "--max-examples", "40", "--seed", "8"]
        command = [
            "schemathesis",
            "run",
            f"{hub.url}/openapi.json",
            "-H",
            f"Authorization: Bearer {app.key}",
            *options,
        ]
        done = subprocess.run(
            command, env=hub.env | {"NO_PROXY": "127.0.0.1"}, capture_output=True, text=True
        )
    assert done.returncode == 0 and re.search(r"Tested: 26", done.stdout), done.stdout[-3000:]


@pytest.mark.parametrize("module", [claude_code, codex], ids=["claude-code", "codex"])
def test_an_agent_runtime_through_the_hub(tmp_path, storage, home, monkeypatch, module):
    def lookup(order: int):
        """Find an order."""
        return f"Order {order} is in Oslo."

    with (
        module.Harness(monkeypatch) as agent,
        Hub(tmp_path / "hub", **storage) as hub,
        Machine(home) as machine,
    ):
        app = hub.start().app()
        machine.pair(app, "--runtime", agent.runtime, "--monthly-budget", 5)
        (machine.folder / "a.txt").write_text("old line\n")
        monkeypatch.chdir(machine.folder)
        agent.play(
            agent.edit("a.txt", "old line", "new line"), agent.app_tool("lookup", order=7), "Done."
        )
        with pytest.raises(soba.NoRuntime, match="own-key, is not accepted"):
            app.run()
        result = app.run(accept=["own-key"], tools=[lookup])
    assert (result.status, result.runtime, result.changed) == (
        "completed",
        agent.runtime,
        ("a.txt",),
    ), result
    assert "Order 7 is in Oslo." in json.dumps(agent.server.last)
