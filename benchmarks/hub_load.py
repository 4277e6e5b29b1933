"""One replica on PostgreSQL and NATS, with 2,000 workers and then 200 and 500 streams.

Run it with the Python that `bin/test` sets up. The workers are stand-ins that speak the real
protocol from this process. It exits with 1 if memory, the time to match or the deltas' delay is
over its budget.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import msgspec
import psutil
from websockets.asyncio.client import ClientConnection, connect

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from soba.hub import machines, tickets
from soba.hub.database import Database
from support.hub import App, Hub
from support.servers import Nats, Postgres, query

WORKERS, BASELINE_WORKERS = 2000, 200
SECONDS, SHORT_SECONDS = 30, 5
BUDGET_DELAYS = {200: 0.25, 500: 1.0}
"""For each number of streams, the most seconds that the 99th percentile of deltas may be late."""
EVENT_SECONDS = 0.04
"""As often as a real worker cuts a model's text into events."""
OPENED_AT_ONCE = 8
NOBODY = "http://127.0.0.1:9"
BUDGET_MIB, BUDGET_RATIO = 500, 1.25

MODELS = [{"id": f"model-{number}"} for number in range(5)]
OFFER = {"id": "lab", "name": "lab", "family": "model", "cost_class": "local"}
REPORT = {"offers": [OFFER | {"models": MODELS, "default_model": "model-0"}]}


class Period:
    """When the deltas that count are due. It starts once every stream is open."""

    start = end = math.inf


async def fake_worker(port: int, token: str, connected: asyncio.Event, period: Period) -> None:
    """Connect as a worker, and answer each run."""
    address, headers = f"ws://127.0.0.1:{port}/v1/worker", {"Authorization": f"Bearer {token}"}
    options = {"proxy": None, "compression": None, "ping_interval": 10}
    async with connect(address, additional_headers=headers, **options) as socket:
        await socket.send(json.dumps({"type": "status", "version": 1, "report": REPORT}))
        connected.set()
        async for data in socket:
            if (message := json.loads(data))["type"] == "start":
                await send_deltas(socket, message["run"], period)


async def send_deltas(socket: ClientConnection, run: str, period: Period) -> None:
    """Send text deltas that hold their own due times, until a second after the period ends.

    Like a real worker, it has one batch in flight, which holds all that is unacknowledged.
    """
    batch, first, events = {"type": "events", "run": run, "attempt": 1}, 0, []
    began, over = time.time(), False
    while not over:
        if not events:
            await asyncio.sleep(began + (first + 1) * EVENT_SECONDS - time.time())
        for n in range(first + len(events), int((time.time() - began) / EVENT_SECONDS)):
            delta = {"type": "text_delta", "text": f"{began + (n + 1) * EVENT_SECONDS} "}
            events.append(msgspec.Raw(msgspec.json.encode(delta)))
        if time.time() > period.end + 1:
            events.append({"type": "run_finished", "result": {"status": "completed"}})
        await socket.send(msgspec.json.encode(batch | {"first": first, "events": events}))
        while (ack := msgspec.json.decode(await socket.recv()))["type"] != "ack":
            pass
        del events[: ack["received"] - first]
        first, over = ack["received"], ack["over"]


async def read_delays(response: httpx2.Response, period: Period) -> list[float]:
    """Return how late each of the period's deltas was. None may be lost or doubled."""
    delays, event, previous = [], {}, None
    async with contextlib.aclosing(response):
        async for line in response.aiter_lines():
            if not line.startswith("data: "):
                continue
            event = msgspec.json.decode(line[6:])
            for due in map(float, event["text"].split() if event["type"] == "text_delta" else ()):
                assert not previous or math.isclose(due - previous, EVENT_SECONDS, rel_tol=0.01)
                previous = due
                if period.start <= due < period.end:
                    delays.append(time.time() - due)
    assert event["result"]["status"] == "completed" and previous >= period.end, event
    return delays


async def measure_streams(
    http: httpx2.AsyncClient,
    count: int,
    seconds: float,
    period: Period,
    watched: dict[str, psutil.Process],
) -> bool:
    """Open `count` streams, print their figures, and return whether the delay is within budget."""
    print(f"{count} streams:")
    # Or a collection of this process's own 2,000 connections would count as the hub's delay.
    gc.freeze()
    period.start = period.end = math.inf
    readers, users = [], iter(range(count))

    async def open_streams() -> None:
        for number in users:
            body = {"prompt": "Hi", "user": f"u{number * 2}"}
            run = (await http.post("/v1/runs", json=body)).json()["id"]
            request = http.build_request("GET", f"/v1/runs/{run}/events")
            response = await http.send(request, stream=True)
            readers.append(asyncio.create_task(read_delays(response, period)))

    await asyncio.gather(*(open_streams() for _ in range(OPENED_AT_ONCE)))
    await asyncio.sleep(1)
    period.start, period.end = time.time(), time.time() + seconds
    with report_cpu_use(**watched) as cores:
        await asyncio.sleep(seconds)
    delays = sorted(delay for one in await asyncio.gather(*readers) for delay in one)
    median, p99 = (delays[int(len(delays) * part)] for part in (0.5, 0.99))
    rate = len(delays) / seconds
    print(f"  {rate:.0f} deltas a second, {cores['replica'] / rate * 1e6:.0f} µs of CPU each")
    print(f"  delay: median {median:.3f} s, p99 {p99:.3f} s (budget {BUDGET_DELAYS[count]} s)")
    return p99 < BUDGET_DELAYS[count]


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
def report_cpu_use(**processes: psutil.Process) -> Iterator[dict[str, float]]:
    """Print how many cores each process used during the `with` block, and fill in the result."""

    def used(process: psutil.Process) -> float:
        if process.pid == os.getpid():  # its children are the servers
            return time.process_time()
        return sum(sum(one.cpu_times()[:4]) for one in (process, *process.children()))

    before, started = {name: used(one) for name, one in processes.items()}, time.monotonic()
    cores: dict[str, float] = {}
    yield cores
    for name, one in processes.items():
        cores[name] = (used(one) - before[name]) / (time.monotonic() - started)
        print(f"  {name}: {cores[name]:.3f} cores")


def pair(database: Database, app_id: str, number: int) -> str:
    """Pair a machine and return its token.

    Every other machine is shared, as those are candidates for every user.
    """
    owner = tickets.TicketOwner(app_id, None if number % 2 else f"u{number}")
    with database.engine.begin() as db:
        return machines.pair(db, tickets.issue(db, "pairing", owner), "machine").token


async def measure(hub: Hub, app: App, watched: dict[str, psutil.Process], short: bool) -> bool:
    """Run every stage, print the figures, and return whether they are within budget."""
    database, tasks, period, within_budget = Database(hub.database), [], Period(), []

    async def connect_workers(numbers: range) -> None:
        for number in numbers:
            token, connected = pair(database, app.id, number), asyncio.Event()
            tasks.append(asyncio.create_task(fake_worker(hub.port, token, connected, period)))
            await connected.wait()
        await asyncio.sleep(3)
        print(f"{len(tasks)} workers: {watched['replica'].memory_info().rss >> 20} MiB")

    # The hub closes a connection that is idle for 5 s, which must not race with a request.
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=1)
    async with httpx2.AsyncClient(
        base_url=hub.url, headers=app.http.headers, trust_env=False, timeout=120, limits=limits
    ) as http:
        if short:
            await connect_workers(range(0, max(BUDGET_DELAYS) * 2, 2))
        else:
            times = []
            for count in (BASELINE_WORKERS, WORKERS):
                await connect_workers(range(len(tasks), count))
                times.append(await measure_match_time(http))
            print(f"Match at {WORKERS} over match at {BASELINE_WORKERS}: {times[1] / times[0]:.2f}")
            within_budget.append(times[1] / times[0] < BUDGET_RATIO)
            print("Idle:")
            with report_cpu_use(**watched):
                await asyncio.sleep(SECONDS)
        for count in BUDGET_DELAYS:
            seconds = SHORT_SECONDS if short else SECONDS
            within_budget.append(await measure_streams(http, count, seconds, period, watched))
        assert f"soba_workers {len(tasks)}.0" in (await http.get("/metrics")).text
    sizes = "SELECT count(*), pg_total_relation_size('events') FROM events"
    ((rows, size),) = query(hub.database, sizes)
    ((events,),) = query(hub.database, "SELECT sum(last_seq) FROM runs")
    print(f"Stored: {events / rows:.0f} events a row, {size // events} bytes each with the index")
    status = Path(f"/proc/{hub.process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) >> 10
    print(f"Peak memory: {peak} MiB")
    for task in tasks:
        task.cancel()
    return peak < BUDGET_MIB and all(within_budget)


def main() -> int:
    """Start PostgreSQL, NATS and a hub, run the benchmark, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--short",
        action="store_true",
        help=f"measure only the streams, for {SHORT_SECONDS} s each, with no idle workers",
    )
    short = parser.parse_args().short
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.clear()
    # The hub must find no model server of this machine's, and reach nothing beyond it.
    closed = ["HTTP_PROXY", "HTTPS_PROXY", "OLLAMA_HOST"]
    closed += (f"SOBA_{name}_URL" for name in ("LMSTUDIO", "LLAMACPP", "VLLM"))
    os.environ.update(dict.fromkeys(closed, NOBODY), PATH=path)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    os.environ["AZURE_TOKEN_CREDENTIALS"] = "EnvironmentCredential"
    with (
        tempfile.TemporaryDirectory() as home,
        Postgres() as postgres,
        Nats() as nats,
        Hub(home, postgres.database(), nats.url) as hub,
    ):
        app = hub.start().app("Load", "--rate-limit", 10**9)
        parts = {"replica": hub, "PostgreSQL": postgres, "NATS": nats}
        watched = {name: psutil.Process(part.process.pid) for name, part in parts.items()}
        watched["this benchmark"] = psutil.Process()
        return 0 if asyncio.run(measure(hub, app, watched, short)) else 1


if __name__ == "__main__":
    sys.exit(main())
