"""A conversation, in the one form that every wire translates from and the session log stores."""

from typing import Any, Literal

from msgspec import Struct

from soba.core.images import Image


class PlanStep(Struct, frozen=True):
    """One line of the plan."""

    text: str
    status: Literal["pending", "active", "done"] = "pending"


class ToolEffect(Struct, frozen=True, omit_defaults=True):
    """What a tool call did, as recorded by code rather than claimed by the model."""

    read: str | None = None
    changed: tuple[str, ...] = ()
    version: tuple[int, int, int] | None = None
    """Tells apart the content that the model now knows, of the file read or changed."""
    command: str | None = None
    exit_code: int | None = None
    """None beside a `command` that timed out or was left running in the background."""
    plan: tuple[PlanStep, ...] | None = None
    said: str | None = None
    """The words with which the user refused it."""


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text as the model wrote it, so possibly invalid."""


class ProviderState(Struct, frozen=True):
    """Opaque data, such as signed reasoning, that a provider wants back with its own message.

    It is sent only to the `source` that produced it: any other would reject it.
    """

    source: str
    data: Any


class AgentThread(Struct, frozen=True, tag_field="type", tag="thread"):
    """An agent runtime's own session, which holds the conversation up to here."""

    runtime: str
    id: str
    totals: dict[str, float] = {}
    """The running totals that it last reported, from which the next run's share is worked out."""
    checksums: dict[str, int] = {}
    """Of what the agent was started with and cannot change, such as its tools."""


class UserMessage(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="user"):
    text: str
    author: Literal["user", "soba"] = "user"
    """`soba` marks the notes that Soba itself gives the model, which are not the user's words."""
    images: tuple[Image, ...] = ()


class AssistantMessage(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="assistant"):
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    echo: ProviderState | None = None
    interim: bool = False
    """An agent said it on its way, so that it is no answer though it has no calls."""
    compacts: bool = False
    """Its echo holds the server's own summary of all that came before."""


class ToolMessage(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="tool"):
    call_id: str
    name: str
    text: str
    is_error: bool = False
    effect: ToolEffect | None = None
    images: tuple[Image, ...] = ()


Message = UserMessage | AssistantMessage | ToolMessage
