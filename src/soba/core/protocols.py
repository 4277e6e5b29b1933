"""The three things that the loop is handed: a model, tools and an approver."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from soba.core.approvals import SAID_NO, ApprovalRequest, Decision
from soba.core.errors import ToolError
from soba.core.events import Emit
from soba.core.images import Image
from soba.core.messages import AssistantMessage, Message, ToolEffect
from soba.core.results import Usage


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Struct, frozen=True):
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()


class ModelReply(Struct, frozen=True):
    message: AssistantMessage
    usage: Usage | None = None
    """None if the provider reported none."""
    cost: float | None = None
    truncated: bool = False
    """The output limit cut the reply off, so its calls must not run."""


class Model(Protocol):
    @property
    def context_window(self) -> int: ...

    @property
    def max_output(self) -> int: ...

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Get one whole reply, emitting deltas and notices on the way, or raise ModelError."""


Approver = Callable[[ApprovalRequest], Awaitable[Decision]]


class ToolResult(Struct, frozen=True):
    text: str
    is_error: bool = False
    effect: ToolEffect | None = None
    diff: str = ""
    """For people; the model does not see it."""
    images: tuple[Image, ...] = ()


class ToolContext(Struct, frozen=True):
    """What one call of a tool may use."""

    call_id: str
    max_bytes: int
    """This result's share of the window. The loop cuts what is longer; a tool can cut better."""
    emit: Emit
    ask: Approver

    async def require(self, request: ApprovalRequest) -> None:
        """Return if the request is allowed, else raise the denial for the model to read."""
        decision = await self.ask(request)
        if not decision.allow:
            raise ToolError(f"Denied, so nothing was done. {decision.reason or SAID_NO}")


class ToolProtocol(Protocol):
    @property
    def spec(self) -> ToolSpec: ...

    @property
    def read_only(self) -> bool:
        """Whether calls change nothing, and so may run beside one another."""

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Do one call. Raise ToolError, or msgspec.ValidationError for bad arguments.

        On cancellation, end whatever the call started and let CancelledError through.
        """


Toolset = Callable[[], Sequence[ToolProtocol]]
"""The tools on offer now. It is asked on every turn, as the answer can change during a session."""

_BUILT_IN = ("read", "write", "edit", "search", "bash", "plan", "recall", "web_search")


def taken_name(names: Iterable[str]) -> str | None:
    """The first of an app's tool names that is Soba's own, or is given twice."""
    taken = set(_BUILT_IN)
    for name in names:
        if name in taken or name.startswith("mcp__"):
            return name
        taken.add(name)
    return None
