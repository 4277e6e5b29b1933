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
GRACE_SECONDS = 12
OUTPUT_LIMIT = 10_000
"""Only output has a price, and each reply uses all of its limit, so a request costs `PRICE`."""


class Model:
    """Has each task call a tool of the app and run a command, and notes when it was asked."""

    def __init__(self):
        self.first_asked, self.billed = {}, []

    def __call__(self, body):
        task, turn = body["messages"][1]["content"], len(body["messages"]) // 2
        self.first_asked.setdefault(task, time.time())
        calls = [call("note", mark=task)]
        usage = {"output_tokens": body.get("max_tokens") or body["max_completion_tokens"]}
        if task.startswith("hosted"):
            self.billed.append(usage["output_tokens"] / 1e6)
        else:
            calls.append(bash(f"echo {task} >> ledger"))
        time.sleep(0.05)
        return Turn(calls=calls, **usage) if turn == 1 else Turn("Finished. " * 20, **usage)


def freeze(worker, seconds):
    with worker.asleep():
        time.sleep(seconds)


def test_a_storm(tmp_path, server):
    server.otherwise = model = Model()
    chance, workers = random.Random(9), []
    noted, heard, tasks, faults = [], {}, {}, Counter()
    with contextlib.ExitStack() as stack:
        postgres, nats = stack.enter_context(Postgres()), stack.enter_context(Nats())
        database = postgres.database()
        hubs = [stack.enter_context(Hub(tmp_path / f"hub{n}", database, nats.url)) for n in "abc"]
        for hub in hubs:
            house = server.provider("house", pricing={"input": 0, "output": 1})
            hub.configure(registry={"customProviders": [house]}, maxCompletionTokens=OUTPUT_LIMIT)
            hub.begin("--grace-seconds", str(GRACE_SECONDS))
        ports = [hub.ready().port for hub in hubs]
        front, back = Cable(*ports), Cable(*ports)
        app = hubs[0].app("Shop", "--monthly-budget", BUDGET, "--rate-limit", 10**6)
        app = App(front, app.id, app.key)
        for number in range(WORKERS):
            worker = stack.enter_context(Party(tmp_path / f"worker{number}"))
            worker.configure(registry={"customProviders": [server.provider()]})
            worker.command("soba-worker", "pair", back.url, app.link(f"u{number}")["code"])
            worker.launch("soba-worker", "--max-runs", "1")
            workers.append(worker)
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
            heard[seen[0].run_id], tasks[seen[0].run_id] = seen, f"{kind}-{number}"

        pool = stack.enter_context(ThreadPoolExecutor(AT_ONCE))
        running = [pool.submit(run, number) for number in range(RUNS)]
        targets, frozen, slept = [], {}, set()
        sleepers = stack.enter_context(ThreadPoolExecutor(WORKERS))
        while len(faults) < 5 or not all(one.done() for one in running):
            time.sleep(chance.uniform(0.5, 2))
            # Half of the workers are laptops. They nap, miss pings, or outsleep the grace period.
            number = chance.randrange(0, WORKERS, 2)
            if number not in frozen or (frozen[number].done() and chance.random() < 0.3):
                seconds = chance.choice([1, 6, 3 * GRACE_SECONDS] if slept else [3 * GRACE_SECONDS])
                frozen[number] = sleepers.submit(freeze, workers[number], seconds)
                slept.add(f"u{number}")
                faults["sleep"] += 1
            targets = targets or chance.sample([*hubs, postgres, nats, back, front], 7)
            target = targets.pop()
            faults[type(target).__name__] += 1
            if isinstance(target, Cable):
                target.cut()
                continue
            target.kill()
            time.sleep(chance.uniform(0, 1))
            target.start(*(("--grace-seconds", str(GRACE_SECONDS)) if target in hubs else ()))
        for one in running:
            one.result()
        # Every worker has woken, and has dealt with whatever it held, once it has no journal left.
        sleepers.shutdown()
        until(lambda: not list(tmp_path.glob("worker*/.soba/worker/*/runs/*.jsonl")))
        until(lambda: not query(database, "SELECT id FROM reservations WHERE NOT charged"))
        stored = {run_id: app.events(run_id) for run_id in heard}
        columns = "id, user_id, dispatched, finished"
        accepted = {row[0]: row[1:] for row in query(database, f"SELECT {columns} FROM runs")}
        ((charged,),) = query(database, "SELECT dollars FROM spending WHERE cost_class = 'hosted'")

    assert set(faults) == {"Hub", "Postgres", "Nats", "Cable", "sleep"}
    assert accepted.keys() == heard.keys()
    ledgers = tmp_path.glob("worker*/soba-apps/*/ledger")
    commands = [mark for ledger in ledgers for mark in ledger.read_text().split()]
    assert len(commands) == len(set(commands)) and len(noted) == len(set(noted))
    asked = [(body["messages"][1]["content"], len(body["messages"])) for body in server.requests]
    assert len(asked) == len(set(asked))

    endings = Counter()
    for run_id, seen in heard.items():
        (user, dispatched, finished), task, result = (
            accepted[run_id],
            tasks[run_id],
            seen[-1].result,
        )
        ending = result.error.code if result.error else result.status
        endings[seen[1].cost_class, ending] += 1
        assert [event.type for event in seen].count("run_finished") == 1
        live = json.loads(msgspec.json.encode(seen))
        if ending in ("hub_lost", "machine_lost"):  # previews may have gone with a replica
            assert [event for event in live if event in stored[run_id]] == stored[run_id]
            assert not result.receipt_complete
        else:
            assert stored[run_id] == live
            assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
        if task.startswith("local"):
            # A machine that never slept finished each of its runs, whatever else died.
            assert ending == "completed" or user in slept, (task, result)
            assert task in commands or ending != "completed"
            assert dispatched or task not in model.first_asked
            # A freeze can come between the hub's confirmation and the request that it allowed.
            if model.first_asked.get(task, 0) > finished:
                assert task not in commands and (task, 2) == max(a for a in asked if a[0] == task)
                endings["local", "a request was on its way"] += 1
    assert endings["local", "no_runtime"] or endings["local", "machine_lost"], endings

    paid = sum(model.billed)
    assert BUDGET / 2 < paid <= BUDGET + 1e-9 and charged <= BUDGET + 1e-9
    print(dict(faults), dict(endings), f"budget {BUDGET:.2f}, the provider billed {paid:.2f}")
