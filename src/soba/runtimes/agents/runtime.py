"""The runtime that delegates each run to an agent's command-line program."""

import itertools
import weakref

from soba.config.runtime_registry import runtime_entries
from soba.config.settings import Settings
from soba.core.accounting import estimate_tokens
from soba.core.errors import ModelError
from soba.core.events import Emit, Notice
from soba.core.messages import AgentThread, Message, UserMessage
from soba.core.models import (
    CostClass,
    DefaultReasoning,
    EditToolName,
    Pricing,
    Reasoning,
    ReasoningEffort,
    ReasoningSupport,
)
from soba.core.offers import METERED, OfferedModel, RuntimeOffer
from soba.core.protocols import ModelRequest
from soba.engine.agent_meter import AgentMeter
from soba.engine.compaction.handoff import compact_for_handoff, is_long
from soba.engine.conversation import Conversation
from soba.engine.run import RunOutcome, stopped
from soba.engine.run_context import RunContext
from soba.engine.runtime import RuntimeStatus
from soba.models.profiles import find_profile
from soba.models.reasoning import fallback_notice, supported_choices, unsupported_reason
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.driver import AgentDriver, AgentDriverInput, AgentExecutable
from soba.runtimes.agents.interruption_note import interruption_note
from soba.runtimes.agents.transcript import transcript

# Used only to size the instructions and the capsule that Soba hands over.
_ASSUMED_CONTEXT_WINDOW = 200_000


class AgentRuntime:
    """A runtime that has its own loop and tools. It starts the agent's program for each run."""

    context_window = _ASSUMED_CONTEXT_WINDOW
    edit_tool: EditToolName = "edit"
    auto_compact = True

    def __init__(
        self,
        driver: AgentDriver,
        program: AgentExecutable,
        offer: RuntimeOffer,
        model: str | None,
        settings: Settings,
        notify: Emit,
    ) -> None:
        self.model_info = _describe_model(offer, model, driver.vendor)
        self.supports_images = self.model_info.vision is not False
        self._driver = driver
        self._program = program
        self._offer = offer
        self._model = model
        self._settings = settings
        self._notify = notify
        self._requested_reasoning: Reasoning = DefaultReasoning()
        self._context_tokens = weakref.WeakKeyDictionary[Conversation, int]()

    @property
    def id(self) -> str:
        """The agent's id in the runtime registry."""
        return self._offer.id

    @property
    def model(self) -> str:
        """The model's id, or `auto` if the agent chooses."""
        return self._model or "auto"

    @property
    def cost_class(self) -> CostClass:
        """Who pays, as found by the probe."""
        return self._offer.cost_class

    @property
    def pricing(self) -> Pricing | None:
        """The model's prices, or else those of the agent's offer."""
        return self.model_info.pricing or self._offer.pricing

    @property
    def why_cost_is_unlimited(self) -> str | None:
        """Why no limit on cost and no budget can be kept on this runtime, if that is so."""
        if (
            self.cost_class not in METERED
            or runtime_entries(self._settings)[self.id].can_limit_cost
        ):
            return None
        return (
            f"`maxCost` cannot be kept, as {self._offer.name} does not say what it spends until it "
            "has finished. Drop the limit, or if it does not charge by use, set its `costClass`."
        )

    def request_reasoning(self, requested: Reasoning) -> None:
        """Set the reasoning for later runs, with a notice if the model does not support it."""
        self._requested_reasoning = requested
        if reason := unsupported_reason(requested, self.model_info.reasoning):
            self._notify(fallback_notice(requested, reason))

    def status(self, conversation: Conversation, request: ModelRequest) -> RuntimeStatus:
        """Describe the reasoning, and the context size that the agent last reported."""
        choices = supported_choices(self.model_info.reasoning)
        return RuntimeStatus(
            requested=self._requested_reasoning,
            effective=self._effective_reasoning,
            choices=choices,
            tokens=self._context_tokens.get(conversation, 0),
        )

    async def run(self, context: RunContext) -> RunOutcome:
        """Resume the agent's own thread if it has this conversation, or else hand it a capsule."""
        if (context.limits.cost or context.budget) and (reason := self.why_cost_is_unlimited):
            return stopped("failed", "config", reason)
        conversation, thread = context.conversation, context.conversation.thread
        can_recall = context.can_recall and self._offer.app_tools
        if thread and thread.runtime == self.id:
            unanswered = _unanswered_messages(conversation.messages)
            if note := interruption_note(conversation.messages):
                unanswered.insert(0, note)
            # The agent keeps its own history. Soba's copy serves other runtimes, so it can shrink.
            if is_long(conversation):
                compact_for_handoff(conversation, _ASSUMED_CONTEXT_WINDOW, can_recall=can_recall)
                conversation.keep_thread(thread)
            try:
                return await self._run_driver(context, thread, unanswered)
            except ModelError as error:
                if error.code != "no_thread":
                    raise
            message = (
                f"{self._offer.name} cannot resume its own session, so it continues from a capsule."
            )
            context.emit(Notice(code="handoff", message=message, level="warning"))
        if not (quoted := transcript(conversation)):
            compact_for_handoff(conversation, _ASSUMED_CONTEXT_WINDOW, can_recall=can_recall)
        unanswered = _unanswered_messages(conversation.messages)
        return await self._run_driver(
            context, None, [quoted, *unanswered] if quoted else unanswered
        )

    async def compact(self, context: RunContext, focus: str) -> RunOutcome:
        """Refuse to compact, since the agent manages its own history."""
        return stopped("failed", "config", f"{self._offer.name} compacts by itself.")

    async def aclose(self) -> None:
        """Do nothing, since no process or connection stays open between runs."""

    @property
    def _effective_reasoning(self) -> Reasoning:
        refused = unsupported_reason(self._requested_reasoning, self.model_info.reasoning)
        return DefaultReasoning() if refused else self._requested_reasoning

    async def _run_driver(
        self, context: RunContext, thread: AgentThread | None, messages: list[UserMessage]
    ) -> RunOutcome:
        effective, max_timeout_ms = (
            self._effective_reasoning,
            1000 * self._settings.bash_max_timeout_seconds,
        )
        await context.pipeline.track_all_changes()
        texts = [*(message.text for message in messages), *await context.take_steering()]
        task = AgentDriverInput(
            prompt="\n\n".join(texts),
            images=tuple(image for message in messages for image in message.images),
            model=self._model,
            effort=effective.effort if isinstance(effective, ReasoningEffort) else None,
            offer=self._offer,
            command_timeout_ms=int(min(self._settings.limits.command_timeout_ms, max_timeout_ms)),
            max_command_timeout_ms=int(max_timeout_ms),
        )
        meter = AgentMeter(context, self.pricing) if self.cost_class in METERED else None
        bridge = AgentBridge(context, self.id, thread, meter)
        try:
            if meter:
                earlier_tokens = self._context_tokens.get(context.conversation, 0)
                await meter.before_request(earlier_tokens + estimate_tokens(len(task.prompt)))
            return await self._driver.run(self._program, task, bridge)
        finally:
            if meter:
                meter.close(cut_short=context.is_stopping())
            bridge.close_open_calls()
            if bridge.context_tokens:
                self._context_tokens[context.conversation] = bridge.context_tokens


def _describe_model(offer: RuntimeOffer, model: str | None, vendor: str) -> OfferedModel:
    """Describe a model from the offer, or from the vendor's profiles if it is not listed.

    With no model named it is the offer's first, as each agent lists its default first. Agents
    accept ids that they do not list.
    """
    if listed := next((one for one in offer.models if model in (None, one.id)), None):
        return listed
    if not (model and (profile := find_profile(vendor, model))):
        return OfferedModel(model or "auto")
    efforts = profile.reasoning and profile.reasoning.supported_efforts
    support = ReasoningSupport("effort", efforts) if efforts else None
    return OfferedModel(model, reasoning=support, pricing=profile.pricing)


def _unanswered_messages(messages: list[Message]) -> list[UserMessage]:
    """Return the user's messages since the last reply, which a failed run may not have sent."""
    unanswered = itertools.takewhile(lambda m: isinstance(m, UserMessage), reversed(messages))
    # A note on the environment describes Soba's own loop, and would mislead an agent.
    return [m for m in reversed(list(unanswered)) if isinstance(m, UserMessage) and not m.facts]
