"""The interfaces that the agent loop depends on: a model, tools and an approver."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from msgspec import Struct

from soba.core.actions import Action
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.events import Emit, UsageReported
from soba.core.images import Image
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolEffect
from soba.core.result_extent import ResultExtent, SavedOutput
from soba.core.results import Result, Usage

if TYPE_CHECKING:
    from soba.core.output_spec import NativeSchema


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Struct, frozen=True):
    """One request to a model: the system prompt, the conversation and the available tools."""

    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    lowest_reasoning: bool = False
    """Whether to use the least reasoning that the model declares, in place of the session's."""
    output_schema: "NativeSchema | None" = None
    """What the provider is to hold the model's answer to, if it can."""
    answer_only: bool = False
    """Whether the model has only to correct its answer, and so needs no tool."""


class ModelReply(Struct, frozen=True):
    """A model's whole reply to one request, with its token usage and cost."""

    message: AssistantMessage
    usage: Usage | None = None
    """The token counts, or None if the provider reported none."""
    cost: float | None = None
    truncated: bool = False
    """Whether the output limit cut the reply off, in which case its calls must not run."""
    estimated_usage: Usage | None = None
    """What `cost` is based on, if the provider reported neither usage nor cost."""
    budget_limit: int | None = None
    """The request's output limit, if a budget lowered it."""

    def usage_event(self) -> UsageReported:
        """The event that reports this reply's tokens and cost."""
        usage = self.usage or self.estimated_usage or Usage()
        return UsageReported(usage=usage, cost=self.cost, estimated=bool(self.estimated_usage))


class Model(Protocol):
    """The interface of a language model, or of a wrapper around one."""

    @property
    def context_window(self) -> int:
        """The model's window, in tokens."""

    @property
    def max_output(self) -> int:
        """The limit on one reply, in tokens."""

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Get one whole reply, emitting deltas and notices on the way, or raise ModelError."""


Approver = Callable[[ApprovalRequest], Awaitable[Decision]]
"""A callback that answers approval requests."""


class ToolResult(Struct, frozen=True):
    """What a tool call returns: text and images for the model, and a record of what it did."""

    text: str
    is_error: bool = False
    effect: ToolEffect | None = None
    diff: str = ""
    """The diff of an edit, for people. The model does not see it."""
    images: tuple[Image, ...] = ()
    extent: ResultExtent | None = None
    """The lines that were read, or how much was found, for people."""
    saved_output: SavedOutput | None = None
    """Where people can get the output that was cut from `text`."""


class ChildRunRequest(Struct, frozen=True):
    """A task for a sub-agent, whose run starts with an empty conversation."""

    prompt: str
    agent: str
    """The sub-agent's name."""


class ChildRunResult(Struct, frozen=True):
    """What a child run returns to the tool that started it."""

    result: Result
    user_messages: tuple[str, ...]
    """What the user said to the child in denying its calls and answering its questions."""


def result_byte_limit(room: int, calls: int) -> int:
    """The most bytes for each result of a turn's `calls`, if a request holds `room` tokens.

    A token is three to four bytes: one result can fill a third of the room, a turn's half.
    """
    return min(room, room * 3 // (2 * calls))


class ToolContext(Struct, frozen=True):
    """The limits and callbacks that a tool gets for one call."""

    call_id: str
    max_bytes: int
    """The limit on the result's size. The pipeline truncates to it, but a tool can do so better."""
    emit: Emit
    authorize: Callable[[Action], Awaitable[None]]
    """Applies the policy, asks the user if the policy says so, and takes the snapshot for undo.

    A tool must call it before changing anything. Raises ActionDenied.
    """
    run_child: Callable[[ChildRunRequest], Awaitable[ChildRunResult]]
    """Runs a task under this run's permissions, cost limit and cancellation."""
    keep_output: Callable[[str, SavedOutput | None], None] = lambda text, saved: None
    """Takes the output so far of a call that is being cancelled, to stand in for its result."""
    user_is_waiting: Callable[[], bool] = lambda: False
    """Whether the user has sent a message, so that a call that only waits should return now."""


class ToolProtocol(Protocol):
    """The interface of a tool that the model can call."""

    @property
    def spec(self) -> ToolSpec:
        """The name, description and parameters that the model sees."""

    @property
    def read_only(self) -> bool:
        """Whether calls change nothing, and so may run beside one another."""

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Do one call. Raise ToolError, or msgspec.ValidationError for bad arguments.

        On cancellation, end whatever the call started and let CancelledError through.
        """


@runtime_checkable
class RoutesCalls(Protocol):
    """The interface of a tool that stands in for others, which are not in the model's list."""

    def route(self, call: ToolCall) -> tuple[ToolCall, ToolProtocol] | None:
        """The real call and its tool, if `call` is meant for one of those. It keeps its id."""


@runtime_checkable
class NormalizesArguments(Protocol):
    """The interface of a tool that takes other spellings of its arguments."""

    def normalize_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that hooks, the policy, events and the tool itself are to get."""


class ReadOnlyForSomeCalls(Protocol):
    """The interface of a tool that is not `read_only`, though some of its calls are."""

    def is_read_only_call(self, arguments: dict[str, Any]) -> bool:
        """Whether a call with these arguments changes nothing."""


Toolset = Callable[[], Sequence[ToolProtocol]]
"""Returns the available tools. It is called on every turn, as they can change in a session."""


def find_conflicting_tool_name(names: Iterable[str]) -> str | None:
    """Find the first of an app's tool names that is repeated, or is reserved for MCP tools.

    A built-in tool's name is allowed: the app's tool replaces the built-in.
    """
    seen = set()
    for name in names:
        if name in seen or name.startswith("mcp__"):
            return name
        seen.add(name)
    return None
