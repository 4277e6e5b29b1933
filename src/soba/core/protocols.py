"""The three things that the loop is handed: a model, tools and an approver."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from soba.core.actions import Action
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.events import Emit
from soba.core.images import Image
from soba.core.messages import AssistantMessage, Message, ToolEffect
from soba.core.results import Result, Usage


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


class ChildTask(Struct, frozen=True):
    """A task for a child run, which starts with an empty conversation."""

    prompt: str
    tools: Collection[str] | None = None
    """The names of the parent's tools that the child gets, or None for all.

    An agent runtime keeps its own tools whatever this says.
    """
    listener: Emit | None = None
    """Gets the child's events, which are not part of the parent's stream."""


class ToolContext(Struct, frozen=True):
    """What one call of a tool may use."""

    call_id: str
    max_bytes: int
    """This result's share of the window. The pipeline cuts a longer one; a tool can cut better."""
    emit: Emit
    authorize: Callable[[Action], Awaitable[None]]
    """Call it before changing anything. It applies the policy, asks the user if the policy says
    so, and takes the snapshot for undo. Raises ActionDenied.
    """
    run_child: Callable[[ChildTask], Awaitable[Result]]
    """Runs a task under this run's permissions, cost limit and cancellation."""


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


def taken_name(names: Iterable[str]) -> str | None:
    """The first of an app's tool names that is given twice, or is reserved for MCP tools.

    A built-in tool's name is not taken: the app's tool replaces the built-in.
    """
    seen = set()
    for name in names:
        if name in seen or name.startswith("mcp__"):
            return name
        seen.add(name)
    return None
