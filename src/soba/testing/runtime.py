"""The runtime that plays a script under Soba's own loop."""

import asyncio
import re

import msgspec

from soba.core.accounting import estimate_tokens
from soba.core.events import Emit, Notice, TextDelta
from soba.core.models import FREE, CostClass, DefaultReasoning, EditToolName, Reasoning
from soba.core.protocols import ModelReply, ModelRequest
from soba.core.results import Usage
from soba.engine.conversation import Conversation
from soba.engine.loop import run_loop
from soba.engine.run import RunOutcome
from soba.engine.run_context import RunContext
from soba.engine.runtime import RuntimeStatus
from soba.testing.requests import describe_request
from soba.testing.script import Script


class ScriptedRuntime:
    """Both a `Runtime` and its `Model`. It never compacts, as a summary would use up a reply."""

    id = "scripted"
    pricing = FREE
    context_window = 200_000
    max_output = 32_000
    supports_images = True
    edit_tool: EditToolName = "edit"

    def __init__(
        self, script: Script, model: str | None, cost_class: CostClass, user: str | None
    ) -> None:
        self.model = model or self.id
        self.cost_class = cost_class
        self.auto_compact = False
        self._script = script
        self._user = user

    async def run(self, context: RunContext) -> RunOutcome:
        """Do the task in Soba's loop."""
        return await run_loop(self, context)

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Play the next reply, and stream its text a word at a time."""
        await asyncio.sleep(0)  # a run that is being cancelled uses up no reply
        message = await self._script.reply_to(describe_request(request, self._user))
        for word in re.findall(r"\S+\s*|\s+", message.text):
            emit(TextDelta(text=word))
            await asyncio.sleep(0)  # a listener can cancel in mid-reply
        sent = [request.system, request.tools, [one.text for one in request.messages]]
        return ModelReply(message, Usage(_tokens(sent), _tokens(message)), cost=0.0)

    async def compact(self, context: RunContext, focus: str) -> RunOutcome:
        """Leave the conversation as it is."""
        context.emit(Notice(code="nothing_to_compact", message="A script is never compacted."))
        return RunOutcome("completed")

    def request_reasoning(self, requested: Reasoning) -> None:
        """Do nothing, as a script does not reason."""

    def status(self, conversation: Conversation, request: ModelRequest) -> RuntimeStatus:
        """Report the default reasoning, and no limits."""
        default = DefaultReasoning()
        return RuntimeStatus(requested=default, effective=default, choices=(), tokens=0)

    async def aclose(self) -> None:
        """Do nothing, as it holds no connection."""


def _tokens(value: object) -> int:
    return estimate_tokens(len(msgspec.json.encode(value)))
