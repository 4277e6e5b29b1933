"""One replica on PostgreSQL and NATS, with 2,000 workers and then 200 streams.

Run it with the Python that `bin/test` sets up. The workers are stand-ins that speak the real
protocol from this process. It exits with 1 if memory or the time to match is over its budget.
"""

import asyncio
import contextlib
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil
from websockets.asyncio.client import connect

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from soba.hub import machines, tickets
from soba.hub.database import Database
from support.hub import App, Hub
from support.servers import Nats, Postgres, query

WORKERS, BASELINE_WORKERS, STREAMS = 2000, 200, 200
SECONDS = 30
EVENT_SECONDS = 0.04
"""As often as a real worker cuts a model's text into events."""
BUDGET_MIB, BUDGET_RATIO = 500, 1.25

MODELS = [{"id": f"model-{number}"} for number in range(5)]
OFFER = {"id": "lab", "name": "lab", "family": "model", "cost_class": "local"}
REPORT = {"offers": [OFFER | {"models": MODELS, "default_model": "model-0"}]}


async def fake_worker(port: int, token: str, connected: asyncio.Event) -> None:
    """Connect as a worker, and answer one run with text deltas that hold their own due times."""
    address, headers = f"ws://127.0.0.1:{port}/v1/worker", {"Authorization": f"Bearer {token}"}
    options = {"proxy": None, "compression": None, "ping_interval": 10}
    async with connect(address, additional_headers=headers, **options) as socket:
        await socket.send(json.dumps({"type": "status", "version": 1, "report": REPORT}))
        connected.set()
        start = json.loads(await socket.recv())
        batch, first = {"type": "events", "run": start["run"], "attempt": 1}, 0
        began, over = time.time(), False
        # Like a real one, it has one batch in flight, and sends all that has piled up in the next.
        while not over:
            await asyncio.sleep(max(0, began + (first + 1) * EVENT_SECONDS - time.time()))
            due = range(first + 1, int((time.time() - began) / EVENT_SECONDS) + 1)
            events = [{"type": "text_delta", "text": f"{began + n * EVENT_SECONDS} "} for n in due]
            if time.time() - began > SECONDS:
                events.append({"type": "run_finished", "result": {"status": "completed"}})
            await socket.send(json.dumps(batch | {"first": first, "events": events}))
            while (ack := json.loads(await socket.recv()))["type"] != "ack":
                pass
            first, over = ack["received"], ack["over"]
        await socket.wait_closed()


async def measure_stream_delays(http: httpx2.AsyncClient, user: str) -> list[float]:
    """Start a run, and return how many seconds late each of its deltas arrived."""
    run = (await http.post("/v1/runs", json={"prompt": "Hi", "user": user})).json()["id"]
    delays, event = [], {}
    async with http.stream("GET", f"/v1/runs/{run}/events") as response:
        async for line in response.aiter_lines():
            if (
                line.startswith("data: ")
                and (event := json.loads(line[6:]))["type"] == "text_delta"
            ):
                delays += (time.time() - float(made) for made in event["text"].split())
    assert (
        event["result"]["status"] == "completed" and len(delays) >= SECONDS / EVENT_SECONDS - 1
    ), event
    return delays


async def measure_match_time(http: httpx2.AsyncClient) -> float:
    """Return the median time of `/v1/route`, as a multiple of that of `/healthz` in between."""
    routes, baselines = [], []
    for number in range(1000):
        started = time.perf_counter()
        answer = await http.post(
            "/v1/route", json={"user": f"u{number % (BASELINE_WORKERS // 2) * 2}"}
        )
        routes.append((middle := time.perf_counter()) - started)
        await http.get("/healthz")
        baselines.append(time.perf_counter() - middle)
        assert len(answer.json()["choices"]) == 26
    print(f"  match: {statistics.median(routes) * 1000:.2f} ms")
    return statistics.median(routes) / statistics.median(baselines)


@contextlib.contextmanager
def report_cpu_use(**processes: psutil.Process) -> Iterator[None]:
    """Print how many cores each process used during the `with` block."""

    def used(process: psutil.Process) -> float:
        return sum(sum(one.cpu_times()[:4]) for one in (process, *process.children()))

    before, started = {name: used(one) for name, one in processes.items()}, time.monotonic()
    yield
    for name, one in processes.items():
        print(f"  {name}: {(used(one) - before[name]) / (time.monotonic() - started):.3f} cores")


def pair(database: Database, app_id: str, number: int) -> str:
    """Pair a machine and return its token.

    Every other machine is shared, as those are candidates for every user.
    """
    owner = tickets.TicketOwner(app_id, None if number % 2 else f"u{number}")
    with database.engine.begin() as db:
        return machines.pair(db, tickets.issue(db, "pairing", owner), "machine").token


async def measure(hub: Hub, app: App, watched: dict[str, psutil.Process]) -> bool:
    """Run every stage, print the figures, and return whether they are within budget."""
    database, tasks, times = Database(hub.database), [], []
    limits = httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(
        base_url=hub.url, headers=app.http.headers, trust_env=False, timeout=120, limits=limits
    ) as http:
        for count in (BASELINE_WORKERS, WORKERS):
            while len(tasks) < count:
                token, connected = pair(database, app.id, len(tasks)), asyncio.Event()
                tasks.append(asyncio.create_task(fake_worker(hub.port, token, connected)))
                await connected.wait()
            await asyncio.sleep(3)
            print(f"{count} workers: {watched['replica'].memory_info().rss >> 20} MiB")
            times.append(await measure_match_time(http))
        print(f"Match at {WORKERS} over match at {BASELINE_WORKERS}: {times[1] / times[0]:.2f}")
        print("Idle:")
        with report_cpu_use(**watched):
            await asyncio.sleep(SECONDS)
        print(f"{STREAMS} streams:")
        with report_cpu_use(**watched):
            streams = await asyncio.gather(
                *(measure_stream_delays(http, f"u{n * 2}") for n in range(STREAMS))
            )
        assert f"soba_workers {WORKERS}.0" in (await http.get("/metrics")).text
    delays = sorted(delay for one in streams for delay in one)
    late = (f"{delays[int(len(delays) * part)]:.2f} s" for part in (0.5, 0.99))
    print(f"  {len(delays) / SECONDS:.0f} deltas a second; median and p99 delay:", *late)
    sizes = "SELECT count(*), pg_total_relation_size('events') FROM events"
    ((rows, size),) = query(hub.database, sizes)
    print(f"  {rows / SECONDS:.0f} rows a second, of {size // rows} bytes with their index")
    status = Path(f"/proc/{hub.process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) >> 10
    print(f"Peak memory: {peak} MiB")
    for task in tasks:
        task.cancel()
    return peak < BUDGET_MIB and times[1] / times[0] < BUDGET_RATIO


def main() -> int:
    """Start PostgreSQL, NATS and a hub, run the benchmark, and return the exit code."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.clear()
    os.environ["PATH"] = path
    with (
        tempfile.TemporaryDirectory() as home,
        Postgres() as postgres,
        Nats() as nats,
        Hub(home, postgres.database(), nats.url) as hub,
    ):
        app = hub.start().app("Load", "--rate-limit", 10**9)
        parts = {"replica": hub, "PostgreSQL": postgres, "NATS": nats}
        watched = {name: psutil.Process(part.process.pid) for name, part in parts.items()}
        return 0 if asyncio.run(measure(hub, app, watched)) else 1


if __name__ == "__main__":
    sys.exit(main())
