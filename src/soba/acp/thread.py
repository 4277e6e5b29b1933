"""One session as an editor holds it: its prompts, its questions and its history."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

import acp
from acp import schema
from soba.acp.choices import Choices
from soba.acp.errors import explained, failure
from soba.acp.outbox import Outbox
from soba.acp.prompts import Block, task_of
from soba.acp.view import View
from soba.config.loader import Config
from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.messages import Message
from soba.core.results import Result
from soba.engine.conversation import pair_tool_results
from soba.session.local import LocalSession, SessionOptions, open_local
from soba.store import sessions

_ALWAYS = {"edit": "every edit", "command": "this exact command", "tool": "this tool"}


class Thread:
    id: str
    session: LocalSession
    choices: Choices
    _outbox: Outbox
    _view: View

    def __init__(self, client: acp.Client) -> None:
        self._client = client
        self._stack = contextlib.AsyncExitStack()

    async def open(self, config: Config, options: SessionOptions, takes_notices: bool) -> None:
        opening = open_local(config, replace(options, approve=self._approve))
        self.session = await self._stack.enter_async_context(opening)
        self.id = options.resume or self.session.id
        self._outbox = Outbox(self._client, self.id)
        self._view = View(self._outbox.put, config.workspace, takes_notices)
        self.choices = Choices(self.session, self._outbox.put)

    @property
    def log(self) -> Path:
        """It is there only from the first prompt on."""
        return self.session.config.session_folder / f"{self.session.id}.jsonl"

    async def aclose(self) -> None:
        self.choices.close()
        try:
            await self._stack.aclose()
        finally:
            self._outbox.close()

    async def replay(self) -> None:
        """From the log, which also has what compaction has taken from the model."""
        with explained(self.session.secrets):
            entries = sessions.all_entries(self.log) if self.log.exists() else ()
            self._view.replay(
                pair_tool_results(entry for entry in entries if isinstance(entry, Message))
            )
            self._report_usage()
        await self._outbox.flush()

    async def choose(self, option: str, value: str) -> None:
        with explained(self.session.secrets):
            await self.choices.choose(option, value)
        for notice in self.session.take_notices():
            self._view.show(notice)
        await self._outbox.flush()

    async def prompt(self, blocks: list[Block]) -> schema.PromptResponse:
        # Nothing may be awaited before the run begins, or a cancel that follows closely is lost.
        with explained(self.session.secrets):
            task, images = task_of(blocks)
            result = await self.session.run(task, self._listen, images)
        await self._outbox.flush()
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

    def _listen(self, event: events.Event) -> None:
        self._view.show(event)
        if isinstance(event, events.UsageReported | events.CompactionFinished):
            self._report_usage()

    def _report_usage(self) -> None:
        session = self.session
        cost = None if session.cost is None else schema.Cost(amount=session.cost, currency="USD")
        used, size = session.standing().tokens, session.runtime.context_window
        self._outbox.put(schema.UsageUpdate(used=used, size=size, cost=cost))

    async def _approve(self, request: ApprovalRequest) -> Decision:
        call = self._view.question(request)
        always = f"Allow {_ALWAYS[request.kind]} in this session"
        options = [
            schema.PermissionOption(option_id="once", name="Allow", kind="allow_once"),
            schema.PermissionOption(option_id="always", name=always, kind="allow_always"),
            schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once"),
        ]
        await self._outbox.flush()
        outcome = (await self._client.request_permission(self.id, call, options)).outcome
        if isinstance(outcome, schema.AllowedOutcome):  # the SDK's name for any that is selected
            chosen = outcome.option_id
            return Decision(chosen in ("once", "always"), remember=chosen == "always")
        self.session.cancel()
        return Decision(False)


def _stop_reason(result: Result) -> schema.StopReason:
    """Raises for a run that failed, as the protocol has no stop reason for that."""
    if result.status == "cancelled":
        return "cancelled"
    if not result.error:
        return "end_turn"
    if result.error.code == "refused":
        return "refusal"
    if result.status == "failed":
        raise failure(result.error.code, result.error.message)
    return "max_tokens" if result.error.code == "output_limit" else "max_turn_requests"
