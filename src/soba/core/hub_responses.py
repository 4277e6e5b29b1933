"""What a hub answers to an app, in the types that the hub and `soba.Hub` share.

The docstrings are published in the OpenAPI document.
"""

from typing import Any, Literal

from msgspec import Struct

from soba.core.hub_protocol import GrantSummary
from soba.core.models import CostClass
from soba.core.offers import RuntimeOffer, UnavailableRuntime
from soba.core.results import Result


class PairingLink(Struct):
    """A pairing code for a user's machine, and a sign-in URL for that user's pages."""

    code: str
    url: str
    expires_at: int


class MachineInfo(Struct, frozen=True):
    """A paired machine, with the runtimes that it offers and those that it withholds."""

    id: str
    name: str
    online: bool
    shared: bool
    offers: tuple[RuntimeOffer, ...]
    withheld: tuple[UnavailableRuntime, ...]
    grant: GrantSummary | None
    last_seen: int | None = None
    """When the hub last heard from it, in Unix seconds. It is null if it has never connected."""


class MachineList(Struct):
    """The machines that can serve a user."""

    data: list[MachineInfo]


class PendingCall(Struct):
    """A call to one of the app's tools that the app has yet to answer."""

    call_id: str
    name: str
    arguments: dict[str, Any]


class RunState(Struct):
    """A run's progress, and its result once it has ended."""

    id: str
    session_id: str
    user: str
    state: str
    """`queued`, `running`, or the result's status."""
    machine: str | None
    runtime: str
    model: str | None
    cost_class: CostClass
    created_at: int
    last_seq: int
    result: Result | None
    waiting_for: Literal["machine", "slot", "tool", "approval"] | None = None
    """An offline `machine`, a `slot` on a busy one, the app's `tool`, or the owner's `approval`."""
    pending_calls: list[PendingCall] = []
    """The calls that wait for the app's answer, among the events up to `last_seq`."""
    metadata: dict[str, str] = {}
    """The labels that the run was started with."""
    content_deleted: bool = False
    """Whether its result, events, files and metadata have expired or were erased."""


class RunList(Struct):
    """A page of runs, the newest first."""

    data: list[RunState]
    has_more: bool
    """Whether older runs match too. To get them, pass the last run's id as `after`."""


class DailyUsage(Struct, kw_only=True):
    """The model requests of one day, cost class and model, from runs and from completions."""

    day: str
    """YYYY-MM-DD, in UTC."""
    cost_class: CostClass
    model: str | None
    """Null if an agent runtime chose the model itself."""
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost: float | None
    """US dollars. Null if the cost of any of the requests is unknown."""
    known_cost: float
    """The cost of the requests whose cost is known, which is what the monthly totals count."""
    cost_estimated: bool
    """Whether part of the cost is an estimate, or a reservation that was charged in full."""
    requests_without_tokens: int
    """How many of the requests have unknown tokens, which the counts leave out."""


class UsageReport(Struct):
    """Usage from the day `since` to the day `until`, both included, the oldest first."""

    data: list[DailyUsage]
    since: str
    until: str
