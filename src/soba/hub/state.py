"""What every part of a running hub shares."""

import asyncio
from collections.abc import Iterable

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from soba.config.loader import Config
from soba.core.offers import MachineOffers
from soba.hub.bus import Bus, of_machine, of_run
from soba.hub.database import Database
from soba.hub.runs import Run
from soba.runtimes.pool import RuntimePool


class HubOptions(Struct, frozen=True, kw_only=True):
    url: str
    """Where people and machines reach the hub."""
    retention: float = 7 * 86_400
    grace: float = 120
    """How long a run waits for its machine to come back."""
    drain: float = 30
    """How long a hub that is told to stop waits for the work that would end with it."""

    @property
    def lease(self) -> float:
        """How long a hosted run waits for the replica that runs it."""
        return max(5, min(30, self.grace))


class Hub:
    def __init__(self, database: Database, config: Config, policy: HubOptions) -> None:
        self.db = database
        self.config = config
        self.policy = policy
        self.bus = Bus()
        self.hosted = MachineOffers()
        self.pool = RuntimePool()
        self.draining = asyncio.Event()
        self.leaving = False
        """It is draining, and load balancers have had time to notice."""
        self.closing = asyncio.Event()
        self.completions = 0
        """How many are under way."""
        # No label names an app or a user, as anyone can read these.
        self.metrics = registry = CollectorRegistry()
        self.requests = Counter(
            "soba_requests", "HTTP requests", ["route", "status"], registry=registry
        )
        self.latency = Histogram(
            "soba_request_seconds", "Time to the first byte", ["route"], registry=registry
        )
        self.workers = Gauge("soba_workers", "Connected workers", registry=registry)
        self.streams = Gauge("soba_streams", "Open event streams", registry=registry)
        Gauge("soba_nats_lost", "1 while NATS cannot be reached", registry=registry).set_function(
            lambda: self.cut_off
        )
        self.endings = Counter(
            "soba_runs", "Runs that have ended", ["status", "cost_class"], registry=registry
        )

    @property
    def cut_off(self) -> bool:
        return bool(self.bus.beyond and not self.bus.beyond.connected)

    def announce(self, changed: Iterable[Run], *, to_machine: bool = True) -> None:
        """Tell whoever follows these runs, and their machines, that there is something new."""
        for run in changed:
            self.bus.nudge(of_run(run.id))
            if to_machine or not run.dispatched:
                self.bus.nudge(of_machine(run.machine_id))

    def count_endings(self, changed: Iterable[Run]) -> None:
        for run in changed:
            if run.finished is not None:
                self.endings.labels(run.status, run.cost_class).inc()
