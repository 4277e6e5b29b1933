"""A conversation's messages, in the provider-neutral form that the session log stores."""

from typing import Any, Literal

from msgspec import Struct, field

from soba.core.images import Image

FileVersions = tuple[tuple[str, tuple[int, int, int]], ...]
"""Files by their paths from the workspace, each with a version as in `ToolEffect.version`."""


class PlanStep(Struct, frozen=True):
    """One step of the model's plan for a task, with its progress."""

    text: str
    status: Literal["pending", "active", "done"] = "pending"


class ToolEffect(Struct, frozen=True, omit_defaults=True):
    """What a tool call did, as recorded by code rather than claimed by the model."""

    read: str | None = None
    changed: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """Those of the `changed` paths that git ignores."""
    version: tuple[int, int, int] | None = None
    """Identifies the version of the file, read or changed, that the model now knows."""
    command: str | None = None
    exit_code: int | None = None
    """The exit code of `command`, or of a stage that failed in its final pipeline.

    It is None if the command timed out, was interrupted or was left in the background.
    """
    exit_code_hidden: bool = False
    """Whether `exit_code` is the 0 of a pipeline whose earlier stages may have failed."""
    background: bool = False
    """Whether `command` was left running."""
    job: int | None = None
    """The id of the job that `command` was started as."""
    ended_jobs: tuple[int, ...] = ()
    """The ids of the jobs whose end the call has reported."""
    interrupted: bool = False
    """Whether the run ended during `command`, so that `changed` may lack some of its changes."""
    skipped: bool = False
    """Whether the call was not run, because the user sent a message before it began."""
    plan: tuple[PlanStep, ...] | None = None
    user_message: str | None = field(default=None, name="said")
    """The user's own words in denying the call."""
    by_child: bool = False
    """Whether `changed` only repeats what a child run's calls have added to the receipt."""

    @property
    def was_cut_short(self) -> bool:
        """Whether the run ended before `command` did, not just before its changes were found."""
        return self.interrupted and self.exit_code is None


class ToolCall(Struct, frozen=True):
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: str
    """JSON text as the model wrote it, so possibly invalid."""


class OpaqueProviderState(Struct, frozen=True, omit_defaults=True):
    """Opaque data, such as signed reasoning, that a provider wants back with its own message.

    It is sent only to the `source` that produced it: any other would reject it.
    """

    source: str
    data: Any
    prefix: str = ""
    """For signed data, a digest of the request that produced it."""
    restarts: bool = False
    """Whether the provider had refused all its earlier data, which is then never sent again."""


class AgentThread(Struct, frozen=True, tag_field="type", tag="thread"):
    """A reference to an agent runtime's own session, which holds the conversation so far."""

    runtime: str
    id: str
    totals: dict[str, float] = {}
    """The running totals that the agent last reported, for working out the next run's share."""
    checksums: dict[str, int] = {}
    """Checksums of what the agent was started with and cannot change, such as its tools."""


class UserMessage(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="user"):
    """A message to the model from the user, or from Soba itself."""

    text: str
    author: Literal["user", "soba"] = "user"
    """`soba` marks the notes that Soba itself gives the model, which are not the user's words."""
    images: tuple[Image, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    """For a note on a change of mode, date or the like: each topic that it updates, and to what."""
    from_hook: bool = False
    """Whether it is one of `Conversation.notes`, which stays with the message that it is about."""
    versions: FileVersions = ()
    """The files that a Stop hook has rewritten, and that this note tells the model of."""
    shared_output: bool = False
    """Whether it holds the output of a command that the user ran for the model to see."""
    caught_up_to: str = ""
    """For the note that follows runs which a hub served elsewhere: the id of the last of them."""
    from_app: bool = False
    """Whether it is of the earlier conversation that an app has begun the session with."""


class AssistantMessage(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="assistant"):
    """A message from the model: its text, its reasoning and its tool calls."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    echo: OpaqueProviderState | None = None
    """Data that the provider wants sent back with this message."""
    interim: bool = False
    """Whether an agent wrote this partway through its work: it has no calls, but is no answer."""
    compacts: bool = False
    """Whether `echo` holds the server's own summary of all the earlier messages."""
    interrupted: bool = False
    """Whether the run was stopped during this reply. `text` then ends with a note that says so."""


class ToolMessage(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="tool"):
    """The result of a tool call, as the conversation holds it."""

    call_id: str
    name: str
    text: str
    is_error: bool = False
    effect: ToolEffect | None = None
    images: tuple[Image, ...] = ()


Message = UserMessage | AssistantMessage | ToolMessage


def is_environment_note(message: Message) -> bool:
    """Whether a message updates the system prompt of Soba's own loop, and serves nothing else."""
    return isinstance(message, UserMessage) and bool(message.facts)
