"""Three replicas under a seeded storm. SOBA_FULL_STORM=1 makes it 50 workers and 1,000 runs."""

import contextlib
import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import soba
from support.cable import Cable
from support.hub import App, Hub, Party, until
from support.script import Turn, bash, call
from support.servers import Nats, Postgres, query

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

WORKERS, RUNS = (50, 1000) if os.environ.get("SOBA_FULL_STORM") else (6, 120)
AT_ONCE = 12
PRICE = 0.01
HOSTED_EVERY = 4
BUDGET = RUNS // HOSTED_EVERY * PRICE  # half of what the hosted runs would spend


def step(body):
    task, turn = body["messages"][1]["content"], len(body["messages"]) // 2
    calls = [call("note", mark=task)]
    if not task.startswith("hosted"):
        calls.append(bash(f"echo {task} >> ledger"))
    time.sleep(0.05)
    usage = {"input_tokens": int(PRICE * 1e6), "output_tokens": 0}
    return Turn(calls=calls, **usage) if turn == 1 else Turn("Finished. " * 20, **usage)


def test_a_storm(tmp_path, server):
    server.otherwise, chance = step, random.Random(9)
    noted, heard, faults = [], {}, Counter()
    with contextlib.ExitStack() as stack:
        postgres, nats = stack.enter_context(Postgres()), stack.enter_context(Nats())
        database = postgres.database()
        hubs = [stack.enter_context(Hub(tmp_path / f"hub{n}", database, nats.url)) for n in "abc"]
        for hub in hubs:
            house = server.provider("house", pricing={"input": 1, "output": 1})
            hub.configure(registry={"customProviders": [house]})
            hub.begin("--grace-seconds", "20")
        ports = [hub.ready().port for hub in hubs]
        front, back = Cable(*ports), Cable(*ports)
        app = hubs[0].app("Shop", "--monthly-budget", BUDGET, "--rate-limit", 10**6)
        app = App(front, app.id, app.key)
        for number in range(WORKERS):
            worker = stack.enter_context(Party(tmp_path / f"worker{number}"))
            worker.configure(registry={"customProviders": [server.provider()]})
            worker.command("soba-worker", "pair", back.url, app.link(f"u{number}")["code"])
            worker.launch("soba-worker")
        until(lambda: all(app.machines(f"u{n}")[0]["online"] for n in range(WORKERS)))

        def note(mark: str):
            """Take a note."""
            noted.append(mark)

        def run(number):
            kind, seen = "local" if number % HOSTED_EVERY else "hosted", []
            options = {"accept": [kind], "tools": [note], "on_event": seen.append}
            while not seen:
                try:
                    app.run(f"{kind}-{number}", f"u{number % WORKERS}", **options)
                except soba.NoRuntime:  # not accepted: the machine is away, or the budget is spent
                    if kind == "hosted":
                        return
                    time.sleep(0.2)
            heard[seen[0].run_id] = seen

        pool = stack.enter_context(ThreadPoolExecutor(AT_ONCE))
        running = [pool.submit(run, number) for number in range(RUNS)]
        targets = []
        while faults.total() < 7 or not all(one.done() for one in running):
            time.sleep(chance.uniform(0.5, 2))
            targets = targets or chance.sample([*hubs, postgres, nats, back, front], 7)
            target = targets.pop()
            faults[type(target).__name__] += 1
            if isinstance(target, Cable):
                target.cut()
                continue
            target.kill()
            time.sleep(chance.uniform(0, 1))
            target.start(*(("--grace-seconds", "20") if isinstance(target, Hub) else ()))
        for one in running:
            one.result()
        stored = query(database, "SELECT run_id, data FROM events ORDER BY run_id, seq")
        accepted = dict(query(database, "SELECT id, status FROM runs"))
        ((charged,),) = query(database, "SELECT dollars FROM spending WHERE cost_class = 'hosted'")

    assert set(faults) == {"Hub", "Postgres", "Nats", "Cable"}
    assert accepted.keys() == heard.keys() and all(accepted.values())
    events, endings = {}, Counter()
    for run_id, data in stored:
        events.setdefault(run_id, []).append(json.loads(data))
    for run_id, seen in heard.items():
        assert events[run_id] == json.loads(msgspec.json.encode(seen))
        assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
        assert [event.type for event in seen].count("run_finished") == 1
        result = seen[-1].result
        endings[seen[1].cost_class, result.error.code if result.error else result.status] += 1

    # No machine died, so each of their runs was picked up, whatever else did.
    local = RUNS - RUNS // HOSTED_EVERY
    assert endings["local", "completed"] == local, endings
    ledgers = tmp_path.glob("worker*/soba-apps/*/ledger")
    commands = [mark for ledger in ledgers for mark in ledger.read_text().split()]
    assert len(commands) == len(set(commands)) == local and len(noted) == len(set(noted))
    asked = [(body["messages"][1]["content"], len(body["messages"])) for body in server.requests]
    assert len(asked) == len(set(asked))

    paid = sum(task.startswith("hosted") for task, _ in asked) * PRICE
    assert BUDGET - 1e-9 <= charged <= BUDGET + AT_ONCE * PRICE
    assert paid <= charged + endings["hosted", "hub_lost"] * PRICE + 1e-9
    print(dict(faults), dict(endings), f"budget {BUDGET:.2f}, the provider billed {paid:.2f}")
