"""Converting a session's events and saved messages into the protocol's updates."""

import contextlib
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
from acp import schema

from soba.acp.tool_calls import ToolCallView
from soba.acp.update_queue import SessionUpdate
from soba.core import events, formatting
from soba.core.approvals import ApprovalRequest
from soba.core.child_progress import describe_in_full, warning_of
from soba.core.command_text import as_typed
from soba.core.markdown import code_span
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.tool_arguments import decode_arguments

_PLAN_STATUSES: dict[str, schema.PlanEntryStatus] = {"active": "in_progress", "done": "completed"}

_Chunk = type[schema.AgentMessageChunk | schema.AgentThoughtChunk]


class View:
    """Shows a session in an editor, by passing the protocol's updates to `send`."""

    def __init__(
        self, send: Callable[[SessionUpdate], None], workspace: Path, supports_notices: bool
    ) -> None:
        self._send = send
        self._workspace = workspace
        self._supports_notices = supports_notices
        self._calls: dict[str, ToolCallView] = {}
        self._approval_call_id = ""
        self._streams: dict[_Chunk, str] = {}
        """The message id of each kind of chunk, text or thought, that is being streamed."""
        self._progress = ""

    def show(self, event: events.Event) -> None:
        """Send the updates for one event. A kind of event that has none is ignored."""
        match event:
            case events.TextDelta():
                self._stream(schema.AgentMessageChunk, event.text)
            case events.ReasoningDelta():
                self._stream(schema.AgentThoughtChunk, event.text)
            case events.MessageFinished():
                if schema.AgentThoughtChunk not in self._streams:
                    self._stream(schema.AgentThoughtChunk, event.reasoning)
                if schema.AgentMessageChunk not in self._streams:
                    self._stream(schema.AgentMessageChunk, event.text)
                self._streams.clear()
            case events.ToolStarted():
                self._start_call(event.call_id, event.name, event.arguments)
            case events.ToolOutput() if call := self._calls.get(event.call_id):
                self._send(call.output_received(event.text))
            case events.ChildEvent() if call := self._calls.get(event.call_id):
                if warning := warning_of(event):
                    self._send_notice("warning", warning)
                elif text := describe_in_full(event.event):
                    self._send(call.output_received(text))
            case events.ApprovalRequested():
                self._approval_call_id = event.call_id
            case events.ApprovalResolved(allowed=True) if call := self._calls.get(event.call_id):
                self._send(call.allowed())
            case events.ToolFinished():
                self._send(self._find_or_start_call(event.call_id, event.name).finished(event))
                del self._calls[event.call_id]
            case events.PlanUpdated():
                entries = [
                    schema.PlanEntry(
                        content=step.text,
                        priority="medium",
                        status=_PLAN_STATUSES.get(step.status, "pending"),
                    )
                    for step in event.steps
                ]
                self._send(schema.AgentPlanUpdate(entries=entries))
            case events.CompactionFinished() if event.method != "none":
                sizes = f"{formatting.tokens(event.before)} to {formatting.tokens(event.after)}"
                self._send_notice("info", f"Compacted from {sizes} tokens.")
            case events.Notice(code="progress"):
                if event.message != self._progress:
                    self._progress = event.message
                    self._send_notice("info", f"{event.message}…")
            case events.Notice():
                if isinstance(event, events.RetryNotice):
                    self._streams.clear()
                self._send_notice(event.level, event.message)
            case events.RunFinished(result=result):
                self._streams.clear()
                self._progress = ""
                receipt = formatting.receipt(result, quote=code_span)
                lines = "\n".join(f"- {line}" for line, _kind in receipt)
                # A Soba that drives this one has a receipt of its own, and leaves this out.
                self.send_message(lines, meta={"soba": "receipt"})
                # A stop reason carries no message. A failure's is sent in the request's error.
                if result.error and result.status in ("limit", "stalled"):
                    self._send_notice("warning", result.error.message)

    def permission_request(self, request: ApprovalRequest) -> schema.ToolCallUpdate:
        """Describe the tool call that `request` is about.

        Requests come one at a time, each just after the event that names its call.
        """
        return self._find_or_start_call(self._approval_call_id, request.tool).permission_request(
            request
        )

    def replay(self, messages: Iterable[Message]) -> None:
        """Send saved messages as the updates that they would have made live."""
        for message in messages:
            match message:
                case UserMessage(author="user"):
                    self._send_user_message(message)
                case AssistantMessage():
                    self.show(events.MessageFinished(message.text, message.reasoning))
                    for call in message.calls:
                        self._start_call(call.id, call.name, _parse_arguments(call.arguments))
                case ToolMessage(effect=effect):
                    code = effect.exit_code if effect else None
                    fields = (message.call_id, message.name, message.text, message.is_error)
                    self.show(events.ToolFinished(*fields, exit_code=code))
                    if effect and effect.plan is not None:
                        self.show(events.PlanUpdated(effect.plan))

    def _send_user_message(self, message: UserMessage) -> None:
        key = uuid.uuid4().hex
        text = schema.TextContentBlock(text=as_typed(message.text))
        self._send(schema.UserMessageChunk(content=text, message_id=key))
        for image in message.images:
            block = schema.ImageContentBlock(data=image.base64, mime_type=image.media_type)
            self._send(schema.UserMessageChunk(content=block, message_id=key))

    def _start_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> ToolCallView:
        call = self._calls[call_id] = ToolCallView(name, arguments, self._workspace)
        self._send(call.started())
        return call

    def _find_or_start_call(self, call_id: str, name: str) -> ToolCallView:
        return self._calls.get(call_id) or self._start_call(call_id, name, {})

    def _stream(self, chunk: _Chunk, text: str) -> None:
        if text:
            key = self._streams.setdefault(chunk, uuid.uuid4().hex)
            self._send(chunk(content=schema.TextContentBlock(text=text), message_id=key))

    def _send_notice(self, level: Literal["info", "warning"], message: str) -> None:
        if self._supports_notices and message:
            self._send(schema.SessionUpdateNotice(severity=level, title=message))
        else:
            label = "**Warning:** " if level == "warning" else ""
            self.send_message(f"> {label}{message}")

    def send_message(self, markdown: str, meta: dict[str, Any] | None = None) -> None:
        """Send a message from Soba itself, padded for editors that run messages together."""
        if markdown:
            text = schema.TextContentBlock(text=f"\n\n{markdown}\n\n")
            key = uuid.uuid4().hex
            self._send(schema.AgentMessageChunk(content=text, message_id=key, field_meta=meta))


def _parse_arguments(text: str) -> dict[str, Any]:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return decode_arguments(text)
    return {}
