"""A session that an editor has open: its prompts, permission requests and history."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import acp
from acp import schema
from msgspec.structs import replace

from soba.acp.available_commands import AvailableCommands
from soba.acp.config_options import SessionConfigOptions
from soba.acp.errors import request_error, translate_errors
from soba.acp.permission_options import decision_for, permission_options
from soba.acp.prompts import PromptBlock, parse_prompt
from soba.acp.tool_calls import ToolCallView
from soba.acp.update_queue import EditorUpdateQueue
from soba.acp.view import View
from soba.config.loader import Config
from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.results import Result
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.session.prompt_commands import ExpandedCommand


class EditorSession:
    """Connects one local session to an editor. Call `open` before anything else."""

    id: str
    session: LocalSession
    config_options: SessionConfigOptions
    _commands: AvailableCommands
    _updates: EditorUpdateQueue
    _view: View
    _workspace: Path

    def __init__(self, client: acp.Client) -> None:
        self._client = client
        self._stack = contextlib.AsyncExitStack()
        self._expansions: set[asyncio.Timeout] = set()

    async def open(self, config: Config, options: SessionOptions, supports_notices: bool) -> None:
        """Open the session, with its approvals and updates going to the editor."""
        opening = open_local(config, replace(options, approve=self._approve))
        self.session = await self._stack.enter_async_context(opening)
        self.id = options.resume or self.session.id
        self._updates = EditorUpdateQueue(self._client, self.id)
        self._workspace = config.workspace
        self._view = View(self._updates.put, config.workspace, supports_notices)
        self.config_options = SessionConfigOptions(self.session, self._updates.put)
        self._commands = AvailableCommands(self.session, self._updates.put)
        self.session.on_change = self._show_notices

    @property
    def log_path(self) -> Path:
        """The session's log file, which exists only once there has been a prompt."""
        return self.session.log_path

    async def aclose(self) -> None:
        """Close the session, and stop sending its updates."""
        self.config_options.close()
        self._commands.close()
        self._cancel_expansions()
        try:
            await self._stack.aclose()
        finally:
            self._updates.close()

    async def response_fields(self) -> dict[str, Any]:
        """Return the fields of the response that opens the session. Await nothing after this."""
        fields = await self.config_options.response_fields()
        self._commands.start()
        return fields

    async def replay(self) -> None:
        """Send the whole history to the editor.

        It is read from the log, which still has the messages that compaction removed.
        """
        with translate_errors(self.session.secrets):
            self._view.replay(self.session.logged_messages())
            self._report_usage()
        await self._updates.flush()

    async def set_option(self, option: str, value: str) -> None:
        """Apply a configuration option, and send the updates and notices that result."""
        with translate_errors(self.session.secrets):
            await self.config_options.set_option(option, value)
        self._show_notices()
        await self._updates.flush()

    async def prompt(self, blocks: list[PromptBlock]) -> schema.PromptResponse:
        """Run a prompt, and return its stop reason and usage. A failure raises RequestError."""
        # Nothing that `cancel` does not end may be awaited before the run begins, or a cancel that
        # follows closely is lost.
        with translate_errors(self.session.secrets):
            words, attached, images = parse_prompt(blocks, self.session.is_private)
            try:
                command = await self._expand(words)
            except TimeoutError:
                return schema.PromptResponse(stop_reason="cancelled")
            task = "\n\n".join(filter(None, [command.message if command else words, attached]))
            with self.session.commands.in_use(command):
                result = await self.session.run(task, self._on_event, images)
            await self._commands.update()
        await self._updates.flush()
        used = result.usage
        usage = schema.Usage(
            total_tokens=used.input_tokens + used.output_tokens,
            input_tokens=used.input_tokens,
            output_tokens=used.output_tokens,
            thought_tokens=used.reasoning_tokens,
            cached_read_tokens=used.cached_tokens,
            cached_write_tokens=used.cache_write_tokens,
        )
        return schema.PromptResponse(stop_reason=_stop_reason(result), usage=usage)

    def cancel(self) -> None:
        """Cancel the run, or the wait for an MCP prompt that comes before it."""
        self._cancel_expansions()
        self.session.cancel()

    async def _expand(self, words: str) -> ExpandedCommand | None:
        """Expand a command. Raises TimeoutError if the editor cancels meanwhile."""
        async with asyncio.timeout(None) as scope:
            self._expansions.add(scope)
            try:
                return await self.session.commands.expand(words, self.session.runtime_id)
            finally:
                self._expansions.discard(scope)

    def _cancel_expansions(self) -> None:
        while self._expansions:
            self._expansions.pop().reschedule(0)

    def _show_notices(self) -> None:
        for notice in self.session.take_notices():
            self._view.show(notice)

    def _on_event(self, event: events.Event) -> None:
        self._view.show(event)
        if isinstance(event, events.UsageReported | events.CompactionFinished):
            self._report_usage()

    def _report_usage(self) -> None:
        session = self.session
        cost = None if session.cost is None else schema.Cost(amount=session.cost, currency="USD")
        used, size = session.runtime_status().tokens, session.context_window
        self._updates.put(schema.UsageUpdate(used=used, size=size, cost=cost))

    async def _approve(self, request: ApprovalRequest) -> Decision:
        if not request.host:
            return await self._request_permission(request, self._view.permission_request(request))
        # It is a call of its own: the command's output would replace the question, and a
        # background command's call has already finished.
        call = ToolCallView(f"Connect to {request.host}", {}, self._workspace)
        self._updates.put(call.started())
        outcome, allowed = "The question no longer needs an answer.", False
        try:
            decision = await self._request_permission(request, call.permission_request(request))
            outcome, allowed = "Allowed." if decision.allow else "Refused.", decision.allow
            return decision
        finally:
            self._updates.put(call.finished(events.ToolFinished("", "", outcome, not allowed)))

    async def _request_permission(
        self, request: ApprovalRequest, call: schema.ToolCallUpdate
    ) -> Decision:
        options = permission_options(request)
        await self._updates.flush()
        outcome = (await self._client.request_permission(self.id, call, options)).outcome
        if isinstance(outcome, schema.AllowedOutcome):  # the SDK's name for any that is selected
            return decision_for(outcome.option_id, options)
        self.session.cancel()
        return Decision(False)


def _stop_reason(result: Result) -> schema.StopReason:
    """Return the protocol's stop reason, or raise for a failed run, for which it has none."""
    if result.status == "cancelled":
        return "cancelled"
    if not result.error:
        return "end_turn"
    if result.error.code == "refused":
        return "refusal"
    if result.status == "failed":
        raise request_error(result.error.code, result.error.message)
    return "max_tokens" if result.error.code == "output_limit" else "max_turn_requests"
