"""A session that an editor has open: its prompts, permission requests and history."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import acp
from acp import schema
from msgspec.structs import replace

from soba.acp.available_commands import AvailableCommands
from soba.acp.built_in_commands import NAMES, BuiltInCommands
from soba.acp.config_options import SessionConfigOptions
from soba.acp.errors import request_error, translate_errors
from soba.acp.permission_options import decision_for, permission_options
from soba.acp.prompts import PromptBlock, parse_prompt
from soba.acp.questions import EditorQuestions
from soba.acp.tool_calls import ToolCallView
from soba.acp.update_queue import EditorUpdateQueue
from soba.acp.view import View
from soba.config.loader import Config
from soba.core import events
from soba.core.accounting import UsageTotals
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.command_text import split_command_text
from soba.core.errors import SessionError
from soba.core.images import Image
from soba.core.questions import UserQuestion
from soba.core.results import Result
from soba.session.command_catalog import built_in_key
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions

_T = TypeVar("_T")


class EditorSession:
    """Connects one local session to an editor. Call `open` before anything else."""

    id: str
    session: LocalSession
    config_options: SessionConfigOptions
    _built_ins: BuiltInCommands
    _commands: AvailableCommands
    _questions: EditorQuestions
    _updates: EditorUpdateQueue
    _view: View
    _workspace: Path

    def __init__(self, client: acp.Client) -> None:
        self._client = client
        self._stack = contextlib.AsyncExitStack()
        self._waits: set[asyncio.Timeout] = set()

    async def open(
        self, config: Config, options: SessionOptions, can: schema.ClientCapabilities
    ) -> None:
        """Open the session, with its approvals and updates going to the editor."""
        options = replace(options, approve=self._approve, ask_user=self._ask_user)
        self.session = await self._stack.enter_async_context(open_local(config, options))
        self.id = options.resume or self.session.id
        self._updates = EditorUpdateQueue(self._client, self.id)
        self._workspace = config.workspace
        supports_notices = bool(can.session and can.session.notices)
        supports_forms = bool(can.elicitation and can.elicitation.form)
        self._view = View(self._updates.put, config.workspace, supports_notices)
        self._questions = EditorQuestions(
            self._client, self.id, self._updates, supports_forms=supports_forms
        )
        self._built_ins = BuiltInCommands(self.session, self._view, self._on_event, self.rename)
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
        self._cancel_waits()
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
                results = await self._carry_out(words, attached, images)
            except TimeoutError:
                return schema.PromptResponse(stop_reason="cancelled")
            await self._commands.update()
        await self._updates.flush()
        if not results:
            return schema.PromptResponse(stop_reason="end_turn")
        totals = UsageTotals()
        for result in results:
            totals.add(result)
        used = totals.usage
        usage = schema.Usage(
            total_tokens=used.input_tokens + used.output_tokens,
            input_tokens=used.input_tokens,
            output_tokens=used.output_tokens,
            thought_tokens=used.reasoning_tokens,
            cached_read_tokens=used.cached_tokens,
            cached_write_tokens=used.cache_write_tokens,
        )
        return schema.PromptResponse(stop_reason=_stop_reason(results[-1]), usage=usage)

    def rename(self, name: str) -> None:
        """Name the session, and tell the editor. Raises ConfigError."""
        self.session.rename(name)
        self._updates.put(schema.SessionInfoUpdate(title=self.session.name))

    def cancel(self) -> None:
        """Cancel the run, or what a prompt is waiting for outside it."""
        self._cancel_waits()
        self.session.cancel()

    async def _carry_out(self, words: str, attached: str, images: Sequence[Image]) -> list[Result]:
        """Run a prompt's command or task, and then a plan that the user approves.

        Returns the result of each run. Raises TimeoutError if the editor cancels outside a run.
        """
        session = self.session
        typed, arguments = split_command_text(words) or ("", "")
        name = built_in_key(typed) if typed and session.commands.is_built_in(typed) else ""
        if name == "plan":
            if session.running:
                raise SessionError("The session is busy: wait for its run to end, or cancel it.")
            session.planning, words = bool(arguments or attached) or not session.planning, arguments
            self.config_options.send_mode()
            if not (words or attached):
                return []
        elif name in NAMES:
            result = await self._until_cancelled(self._built_ins.run(name, arguments))
            return [result] if result else []
        command = await self._until_cancelled(session.commands.expand(words, session.runtime_id))
        task = "\n\n".join(filter(None, [command.message if command else words, attached]))
        with session.commands.in_use(command):
            results = [await session.run(task, self._on_event, images)]
        if results[0].status == "completed" and (plan := session.proposed_plan):
            asking = self._questions.approves_plan(session.permissions)
            # Another prompt may have replaced the plan while the question waited.
            if await self._until_cancelled(asking) and session.proposed_plan == plan:
                task = session.approve_plan()
                self.config_options.send_mode()
                results.append(await session.run(task, self._on_event))
        return results

    async def _until_cancelled(self, work: Awaitable[_T]) -> _T:
        """Await `work`. Raises TimeoutError if the editor cancels meanwhile."""
        async with asyncio.timeout(None) as scope:
            self._waits.add(scope)
            try:
                return await work
            finally:
                self._waits.discard(scope)

    async def _ask_user(self, question: UserQuestion) -> str | None:
        return await self._questions.ask_user(question)

    def _cancel_waits(self) -> None:
        while self._waits:
            self._waits.pop().reschedule(0)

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
        if cost and session.cost_estimated:
            cost.field_meta = {"estimated": True}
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
