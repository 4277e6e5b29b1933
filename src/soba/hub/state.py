"""The options and shared state of a running hub."""

import asyncio
from collections.abc import Iterable

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from soba.config.loader import Config
from soba.core.hub_protocol import DEFAULT_GRACE_SECONDS
from soba.core.offers import MachineOffers
from soba.hub.bus import MessageBus, machine_subject, run_subject
from soba.hub.database import Database
from soba.hub.ending_classification import ending_of_run
from soba.hub.health_recorder import HealthRecorder
from soba.hub.hosted_budget import HostedBudgets
from soba.hub.offer_refresh import OfferRefresher
from soba.hub.previews import PreviewWriter
from soba.hub.provider_addresses import ProviderAddressMask
from soba.hub.runs import RunRow
from soba.hub.stream_poller import StreamPoller
from soba.hub.usage_metrics import UsageMetrics
from soba.runtimes.model_runtime_pool import ModelRuntimePool


class HubOptions(Struct, frozen=True, kw_only=True):
    """The hub's public URL and time limits, from the flags of `soba hub serve`."""

    url: str
    """Where people and machines reach the hub."""
    retention_seconds: float = 7 * 86_400
    grace_seconds: float = DEFAULT_GRACE_SECONDS
    """How long a run waits for its machine to come back."""
    slot_wait_seconds: float = 3600
    """How long an interactive run waits for a slot on a machine that is online."""
    drain_seconds: float = 30
    """How long a hub that is told to stop waits for the work that would end with it."""

    @property
    def lease_seconds(self) -> float:
        """How long a hosted run outlives the last lease renewal by the replica that runs it."""
        return max(5, min(30, self.grace_seconds))


class Hub:
    """One replica's shared state: its database, bus, settings, shutdown flags and metrics."""

    def __init__(self, database: Database, config: Config, options: HubOptions) -> None:
        self.db = database
        self.config = config
        self.options = options
        self.bus = MessageBus()
        self.budgets = HostedBudgets(database, self.bus)
        self.health = HealthRecorder(database)
        self.previews = PreviewWriter(database, self.bus)
        self.stream_poller = StreamPoller(database)
        self.hosted_offers = MachineOffers()
        self.address_mask = ProviderAddressMask(config.settings)
        self.offer_refresher = OfferRefresher(database, self.bus)
        self.pool = ModelRuntimePool()
        self.draining = asyncio.Event()
        """Set when the hub is told to stop. Work in progress may still finish."""
        self.refusing_work = False
        """Whether the hub is draining, and load balancers have had time to notice."""
        self.closing = asyncio.Event()
        """Set when the hub stops waiting for work in progress."""
        self.active_completions = 0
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
            lambda: self.nats_disconnected
        )
        self.usage_metrics = UsageMetrics(registry)

    @property
    def nats_disconnected(self) -> bool:
        """Whether this replica is configured to use NATS and cannot reach it."""
        return bool(self.bus.transport and not self.bus.transport.connected)

    def notify_changed(self, changed: Iterable[RunRow], *, to_machine: bool = True) -> None:
        """Wake the event streams of these runs, and their machines' connections.

        With `to_machine` false, a machine is woken only for a run that is still to be dispatched.
        """
        for run in changed:
            self.bus.notify(run_subject(run.id))
            if to_machine or not run.dispatched:
                self.bus.notify(machine_subject(run.machine_id))

    def count_finished(self, changed: Iterable[RunRow]) -> None:
        """Add those of these runs that have ended to the metrics and to their apps' health."""
        for run in changed:
            if run.finished is not None:
                self.usage_metrics.count_run(run)
                self.health.count_ending(run.app_id, ending_of_run(run), run.user_id)
