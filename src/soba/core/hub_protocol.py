"""The requests that an app sends to a hub, and the messages between a hub and a worker.

Each side ignores messages and fields that it does not know. VERSION changes only when that
would not be enough.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from soba.core.app_messages import AppMessage
from soba.core.input_files import InputFile, summarize
from soba.core.missed_runs import MissedRuns
from soba.core.models import CostClass
from soba.core.offers import (
    CHECK_FEATURE,
    RUN_FEATURES,
    UNMETERED,
    Access,
    MachineOffers,
    Need,
    RuntimeChoice,
    RuntimeRequirements,
)
from soba.core.output_spec import OutputSpec
from soba.core.request_usage import RequestUsage
from soba.core.results import CHECK_COMMAND_PATTERN
from soba.core.run_inputs import RunInputs
from soba.core.run_metadata import RunMetadata
from soba.core.stored_files import StoredFile

VERSION = 1
MAX_BODY_BYTES = 20 << 20
MAX_MESSAGE_BYTES = 48 << 20

REVOKED = 4401
INCOMPATIBLE = 4406
REPLACED = 4409
"""The WebSocket close codes with which a hub tells a worker not to reconnect at once."""

Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$", max_length=64)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]

DEFAULT_USER = "default"
MAX_WAIT_SECONDS = 7 * 86_400
DEFAULT_GRACE_SECONDS = 120

DETECT_FEATURE = "detect"
"""The feature of a worker that answers `DetectOffers`."""

Priority = Literal["interactive", "batch"]
ApiFormatName = Literal["chat", "responses", "messages", "embeddings"]

QUEUE_FEATURE = "queue"
"""The feature of a worker that asks for each run with `TakeRuns`, when it has a slot for it."""


class AppTool(Struct, frozen=True):
    """A tool that the app runs itself. `parameters` is the JSON Schema of its arguments."""

    name: Id
    description: str = ""
    parameters: dict[str, Any] = {}


class RouteRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An app's constraints on which runtime may serve a run.

    Default values are omitted, so that an older hub refuses only a field that is really used.
    """

    user: Name = DEFAULT_USER
    accept: Annotated[tuple[CostClass, ...], Meta(max_length=20)] = UNMETERED
    runtimes: Annotated[tuple[Name, ...], Meta(max_length=100)] | None = None
    model: Name | None = None
    needs: Annotated[tuple[Need, ...], Meta(max_length=20)] = ()
    tools: Annotated[tuple[AppTool, ...], Meta(max_length=128)] = ()
    max_cost: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    check: Annotated[str, Meta(pattern=CHECK_COMMAND_PATTERN, max_length=100_000)] | None = None
    """The command that defines success. It runs on the machine, within the grant."""
    system: str | None = None
    """The system prompt, in place of Soba's own."""
    instructions: str | None = None
    """Text to add to the system prompt."""
    builtin_tools: tuple[Name, ...] | None = None
    """Which of Soba's own tools the run has. By default, all that its grant allows."""
    max_turns: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    """A limit on turns, which can only lower the owner's."""
    messages: tuple[AppMessage, ...] | None = None
    """An earlier conversation, with which a new session begins."""

    images: tuple[bytes | StoredFile, ...] | None = None
    """Images to show the model, each in base64 or as an upload."""
    files: dict[str, bytes | StoredFile] | None = None
    """Files for the run's folder, by name, each in base64 or as an upload."""

    output_schema: dict[str, Any] | None = None
    """The JSON Schema that the result's `output` must meet."""

    keep_files: bool = False
    """Whether the hub keeps the files that the run changes."""

    @property
    def requirements(self) -> RuntimeRequirements:
        """The constraints in the form that is matched against offers."""
        needs = self.needs
        if self.check and "shell" not in needs:
            needs = (*needs, "shell")
        used = tuple(name for name in RUN_FEATURES if self._uses(name))
        if "vision" in needs and "images" not in used:  # an older worker would drop the start
            used = (*used, "images")
        return RuntimeRequirements(
            has_images=bool(self.images),
            files={name: summarize(content) for name, content in (self.files or {}).items()},
            accept=self.accept,
            runtimes=self.runtimes,
            model=self.model,
            needs=needs,
            app_tools=bool(self.tools),
            max_cost=self.max_cost or 0,
            features=(CHECK_FEATURE, *used) if self.check else used,
        )

    def _uses(self, field: str) -> bool:
        """Whether a worker that ignored `field` would run something other than was asked."""
        value = getattr(self, field)
        # An empty list of tools takes them all away, and an empty schema still asks for JSON.
        return value is not None if field in ("builtin_tools", "output_schema") else bool(value)


class RunRequest(RouteRequest, frozen=True, kw_only=True):
    """An app's request to run a prompt, in a new session or in an existing one."""

    prompt: Annotated[str, Meta(pattern=r"\S")]
    session: Id | None = None
    handoff: bool = False
    wait_seconds: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 0
    """How long the run may wait for an accepted machine that is offline."""
    priority: Priority = "interactive"
    """A `batch` run yields its machine's slots to interactive runs and to completions."""
    metadata: RunMetadata | None = None
    """The app's own labels, which the hub gives back with the run."""

    def inputs(self, files: tuple[InputFile, ...]) -> RunInputs:
        """The run's inputs, given the files that have been fetched for it."""
        return RunInputs(
            files=files,
            output=None if self.output_schema is None else OutputSpec(self.output_schema),
            keep_files=self.keep_files,
            metadata=self.metadata or {},
        )


class AppToolResult(Struct, frozen=True):
    """The result of a call to one of the app's tools, which the app posts to the hub."""

    call_id: Name
    text: str
    is_error: bool = False
    images: tuple[bytes, ...] | UnsetType = UNSET
    """PNG, JPEG, GIF or WebP images for the model, each in Base64."""


class GrantSummary(Struct, frozen=True):
    """The terms of a grant and its spending this month, as reported to the hub."""

    access: Access = "write"
    runtimes: tuple[str, ...] = ()
    """The runtimes that the app may use. Empty means every `local` one."""
    monthly_budget: float = 0
    spent: float = 0


# From the worker.


class WorkerStatus(Struct, frozen=True, tag="status"):
    """A worker's offers and grant. It is sent first on a connection, and again on any change."""

    version: int
    report: MachineOffers = MachineOffers()
    grant: GrantSummary = GrantSummary()
    features: tuple[str, ...] = ()
    """The later additions to the protocol that the worker understands."""
    detected: tuple[str, ...] = ()
    """The ids of the latest `DetectOffers` that `report` answers."""
    chosen_models: dict[str, str] | None = None
    """The default model that the owner has chosen, for each offer that has such a choice.

    It may be one that the runtime no longer lists. An older worker does not say, which is None.
    """


class EventBatch(Struct, frozen=True, tag="events"):
    """Consecutive events of one attempt at a run, sent again until they are acknowledged.

    `first` is the number of this attempt's events that came before them.
    """

    run: Id
    attempt: Count
    first: Count
    events: list[Raw]


class CompletionChunk(Struct, frozen=True, tag="piece", omit_defaults=True):
    """Part of a completion: chunks of a stream or, with `status`, a whole answer or an error."""

    id: Id
    data: list[Raw] = []
    status: Annotated[int, Meta(ge=200, le=599)] | None = None
    last: bool = False
    cost: Annotated[float, Meta(ge=0, le=1e9)] = 0
    retry_after: Count | None = None
    used: RequestUsage | None = None
    """In the final message, the tokens and whether `cost` is known. An older worker omits it."""

    @property
    def ends(self) -> bool:
        """Whether this is the completion's final message."""
        return self.last or self.status is not None


class TakeRuns(Struct, frozen=True, tag="take"):
    """Asks for up to `count` queued runs, for which the worker has reserved slots.

    The hub answers with a `StartRun` for each, and then with `RunsQueued`.
    """

    count: Annotated[int, Meta(ge=1, le=1000)]
    lowest_priority: Priority


# From the hub.


class RunsQueued(Struct, frozen=True, tag="queued"):
    """How many runs of each priority are queued for a worker. It is sent on any change."""

    interactive: Count = 0
    batch: Count = 0
    is_answer: bool = False
    """Whether it ends the answer to a `TakeRuns`."""


class StartRun(Struct, frozen=True, tag="start"):
    """Tells a worker to start an attempt at a run.

    It is sent again on each new connection until the run has ended. `received` is the number of
    the attempt's events that the hub already has.
    """

    run: Id
    attempt: Count
    received: Count
    session: Id
    request: RunRequest
    choice: RuntimeChoice
    missed: MissedRuns | None = None
    """The session's runs that took place elsewhere, for a worker with `HISTORY_FEATURE`."""
    grace_seconds: float | None = None
    """How long the hub keeps the run while its machine is out of touch. An older one omits it."""
    traceparent: str | None = None
    """The span that the run's own are children of, in the W3C's format."""


class EventsAck(Struct, frozen=True, tag="ack"):
    """Acknowledges that the hub has stored the first `received` events of an attempt."""

    run: Id
    attempt: Count
    received: Count
    over: bool = False
    """Whether the hub wants no more events from this attempt, even if it has not ended."""
    stop: bool = False
    """Whether the run must stop, and send its remaining events. A `CancelRun` comes first."""


class CancelRun(Struct, frozen=True, tag="cancel"):
    """Tells a worker to cancel every attempt at a run."""

    run: Id


class ToolOrApprovalReply(Struct, frozen=True, tag="reply"):
    """The result of an app's tool, or the owner's answer to an approval request."""

    run: Id
    call_id: str
    kind: Literal["tool", "question"]
    ok: bool
    text: str = ""
    images: tuple[bytes, ...] = ()


class SetDefaultModel(Struct, frozen=True, tag="set_default"):
    """Asks a worker to save a runtime's default model, or to clear it if `model` is None."""

    runtime: str
    model: str | None


class StartCompletion(Struct, frozen=True, tag="complete", omit_defaults=True):
    """Asks a worker to serve one request to a model, which is `body`."""

    id: Id
    choice: RuntimeChoice
    body: dict[str, Any]
    format: ApiFormatName = "chat"
    """Any other is sent only for an offer that has the format's entry of `FORMAT_FEATURES`."""


class CancelCompletion(Struct, frozen=True, tag="drop"):
    """Tells a worker to abandon a completion that nobody is waiting for any more."""

    id: Id


class DetectOffers(Struct, frozen=True, tag="detect"):
    """Asks a worker to detect these runtimes again, or any, and to put `id` in its status."""

    id: Id
    runtimes: tuple[str, ...] | None = None
    family: str | None = None


WorkerMessage = WorkerStatus | EventBatch | CompletionChunk | TakeRuns
HubMessage = (
    StartRun
    | RunsQueued
    | EventsAck
    | CancelRun
    | ToolOrApprovalReply
    | SetDefaultModel
    | StartCompletion
    | CancelCompletion
    | DetectOffers
)
