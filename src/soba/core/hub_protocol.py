"""What an app asks of a hub, and what a hub and a worker say to each other.

Each side passes over messages and fields that it does not know. VERSION changes only when that
would not be enough.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from soba.core.models import CostClass
from soba.core.offers import UNMETERED, MachineOffers, Need, RuntimeChoice, RuntimeRequirements

VERSION = 1
MAX_BODY_BYTES = 20 << 20
MAX_MESSAGE_BYTES = 48 << 20

REVOKED = 4401
INCOMPATIBLE = 4406
REPLACED = 4409
"""The codes with which a hub closes a connection that should not simply be made again."""

Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$", max_length=64)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Access = Literal["none", "read", "write"]

DEFAULT_USER = "default"


class AppTool(Struct, frozen=True):
    name: Id
    description: str = ""
    parameters: dict[str, Any] = {}


class RouteRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A default is left out, so that an older hub refuses only a field that is really used."""

    user: Name = DEFAULT_USER
    accept: Annotated[tuple[CostClass, ...], Meta(max_length=20)] = UNMETERED
    runtimes: Annotated[tuple[Name, ...], Meta(max_length=100)] | None = None
    model: Name | None = None
    needs: Annotated[tuple[Need, ...], Meta(max_length=20)] = ()
    tools: Annotated[tuple[AppTool, ...], Meta(max_length=128)] = ()
    max_cost: Annotated[float, Meta(ge=0, le=1e9)] | None = None

    @property
    def requirements(self) -> RuntimeRequirements:
        return RuntimeRequirements(
            accept=self.accept,
            runtimes=self.runtimes,
            model=self.model,
            needs=self.needs,
            app_tools=bool(self.tools),
            max_cost=self.max_cost or 0,
        )


class RunRequest(RouteRequest, frozen=True, kw_only=True):
    prompt: Annotated[str, Meta(pattern=r"\S")]
    session: Id | None = None
    handoff: bool = False


class ToolAnswer(Struct, frozen=True):
    call_id: Name
    text: str
    is_error: bool = False


class GrantSummary(Struct, frozen=True):
    access: Access = "write"
    runtimes: tuple[str, ...] = ()
    """With none, every `local` one."""
    monthly_budget: float = 0
    spent: float = 0


# From the worker.


class WorkerStatus(Struct, frozen=True, tag="status"):
    """The first message, and again whenever it changes."""

    version: int
    report: MachineOffers = MachineOffers()
    grant: GrantSummary = GrantSummary()


class EventBatch(Struct, frozen=True, tag="events"):
    """Sent until it is acknowledged. `first` is how many of this attempt's events came before."""

    run: Id
    attempt: Count
    first: Count
    events: list[Raw]


class CompletionChunk(Struct, frozen=True, tag="piece", omit_defaults=True):
    """Part of a completion: chunks of a stream, or with `status` a whole answer or an error."""

    id: Id
    data: list[Raw] = []
    status: Annotated[int, Meta(ge=200, le=599)] | None = None
    last: bool = False
    cost: Annotated[float, Meta(ge=0, le=1e9)] = 0
    retry_after: Count | None = None

    @property
    def ends(self) -> bool:
        return self.last or self.status is not None


# From the hub.


class StartRun(Struct, frozen=True, tag="start"):
    """Sent again on each new connection, until the run has ended."""

    run: Id
    attempt: Count
    received: Count
    session: Id
    request: RunRequest
    choice: RuntimeChoice


class EventsAck(Struct, frozen=True, tag="ack"):
    run: Id
    attempt: Count
    received: Count
    over: bool = False
    """The hub wants no more of this attempt, whether it has ended or not."""


class CancelRun(Struct, frozen=True, tag="cancel"):
    run: Id


class CallReply(Struct, frozen=True, tag="reply"):
    """The result of an app's tool, or the owner's answer to a question."""

    run: Id
    call_id: str
    kind: Literal["tool", "question"]
    ok: bool
    text: str = ""


class SetDefaultModel(Struct, frozen=True, tag="set_default"):
    runtime: str
    model: str | None


class StartCompletion(Struct, frozen=True, tag="complete"):
    id: Id
    choice: RuntimeChoice
    body: dict[str, Any]


class CancelCompletion(Struct, frozen=True, tag="drop"):
    """Nobody is waiting for this completion any more."""

    id: Id


WorkerMessage = WorkerStatus | EventBatch | CompletionChunk
HubMessage = (
    StartRun
    | EventsAck
    | CancelRun
    | CallReply
    | SetDefaultModel
    | StartCompletion
    | CancelCompletion
)
