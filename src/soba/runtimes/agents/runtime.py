"""An agent's command line as a runtime."""

import asyncio
import itertools

from soba.config.loader import Config
from soba.config.providers import AGENTS
from soba.config.settings import Settings
from soba.core.errors import ConfigError, ModelError
from soba.core.events import Emit, Notice
from soba.core.messages import Message, UserMessage
from soba.core.models import CostClass, EffortLevel, ProviderDefault, Reasoning, ReasoningSupport
from soba.core.offers import METERED, Offer, OfferedModel, UnavailableRuntime
from soba.core.protocols import ModelRequest
from soba.engine.compaction.handoff import hand_over, is_long
from soba.engine.run_context import RunContext, RunOutcome, stopped
from soba.models.profiles import profile
from soba.models.reasoning import fallback_notice, supported_choices, unsupported_reason
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.driver import AgentProgram, AgentTask, driver_of, find_program
from soba.runtimes.base import RuntimeStatus

_PROBE_SECONDS = 15
# Only sizes the instructions and the capsule that Soba hands over.
_WINDOW = 200_000


async def probe(runtime: str, config: Config) -> Offer | UnavailableRuntime:
    if isinstance(program := find_program(runtime, config), UnavailableRuntime):
        return program
    fix = f"{AGENTS[runtime].program} --version"
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            return await driver_of(runtime).probe(program)
    except TimeoutError:
        return UnavailableRuntime(runtime, f"It did not answer in {_PROBE_SECONDS} s.", fix)
    except ModelError as error:
        return UnavailableRuntime(runtime, str(error), fix)


class AgentRuntime:
    context_window = _WINDOW
    supports_images = True
    auto_compact = True

    def __init__(
        self,
        offer: Offer,
        program: AgentProgram,
        model: str | None,
        settings: Settings,
        notify: Emit,
    ) -> None:
        self._offer = offer
        self._settings = settings
        self._facts = _described(offer, model)
        self._program = program
        self._model = model
        self._notify = notify
        self._requested: Reasoning = ProviderDefault()
        self._tokens = 0

    @classmethod
    async def open(
        cls, config: Config, runtime: str, model: str | None, notify: Emit
    ) -> "AgentRuntime":
        offer, program = await probe(runtime, config), find_program(runtime, config)
        if isinstance(offer, UnavailableRuntime):
            raise ConfigError(
                f"{AGENTS[runtime].name} cannot be used. {offer.reason} Run: {offer.fix}"
            )
        assert isinstance(program, AgentProgram)
        model = model or config.settings.default_models.get(runtime)
        opened = cls(offer, program, None if model == "auto" else model, config.settings, notify)
        priced = opened._facts.pricing or AGENTS[runtime].reports_cost
        if config.settings.max_cost and offer.cost_class in METERED and not priced:
            raise ConfigError(
                f"`maxCost` cannot be kept, as the price of {opened._facts.id} is unknown. "
                "Choose another model, or drop the limit."
            )
        opened.request_reasoning(config.settings.reasoning or ProviderDefault())
        return opened

    @property
    def id(self) -> str:
        return self._offer.id

    @property
    def model(self) -> str:
        return self._model or "auto"

    @property
    def cost_class(self) -> CostClass:
        return self._offer.cost_class

    def request_reasoning(self, requested: Reasoning) -> None:
        self._requested = requested
        if reason := unsupported_reason(requested, self._facts.reasoning):
            self._notify(fallback_notice(requested, reason))

    def standing(self, request: ModelRequest) -> RuntimeStatus:
        choices = supported_choices(self._facts.reasoning)
        return RuntimeStatus(
            requested=self._requested,
            effective=self._effective,
            choices=choices,
            tokens=self._tokens,
        )

    async def run(self, job: RunContext) -> RunOutcome:
        assert job.host
        thread = job.host.thread
        if thread and thread.runtime == self.id:
            news = _news(job.conversation.messages)
            if is_long(job.conversation):  # the agent has its own history, and Soba's is for others
                hand_over(job.conversation, _WINDOW)
                job.host.keep_thread(thread)
            try:
                return await self._drive(job, AgentBridge(job, self.id, thread), news)
            except ModelError as error:
                if error.code != "no_thread":
                    raise
            message = (
                f"{self._offer.name} cannot resume its own session, so it goes on from a capsule."
            )
            job.emit(Notice(code="handoff", message=message, level="warning"))
        hand_over(job.conversation, _WINDOW)
        return await self._drive(
            job, AgentBridge(job, self.id, None), _news(job.conversation.messages)
        )

    async def compact(self, job: RunContext) -> RunOutcome:
        return stopped("failed", "config", f"{self._offer.name} compacts by itself.")

    async def aclose(self) -> None:
        """Nothing is left between runs."""

    @property
    def _effective(self) -> Reasoning:
        refused = unsupported_reason(self._requested, self._facts.reasoning)
        return ProviderDefault() if refused else self._requested

    async def _drive(
        self, job: RunContext, relay: AgentBridge, news: list[UserMessage]
    ) -> RunOutcome:
        effective, ceiling = self._effective, 1000 * self._settings.bash_max_timeout_seconds
        task = AgentTask(
            prompt="\n\n".join(message.text for message in news),
            images=tuple(image for message in news for image in message.images),
            model=self._model,
            effort=effective.effort if isinstance(effective, EffortLevel) else None,
            offer=self._offer,
            command_ms=int(min(self._settings.limits.command_timeout_ms, ceiling)),
            most_command_ms=int(ceiling),
        )
        await relay.host.watch()
        try:
            return await driver_of(self.id).run(self._program, task, relay)
        finally:
            relay.close_open_calls()
            self._tokens = relay.context_tokens or self._tokens


def _described(offer: Offer, model: str | None) -> OfferedModel:
    """Auto is the first model, as each program lists its default first. Both take unlisted ids."""
    if listed := next((one for one in offer.models if model in (None, one.id)), None):
        return listed
    if not (model and (known := profile(AGENTS[offer.id].vendor, model))):
        return OfferedModel(model or "auto")
    efforts = known.reasoning and known.reasoning.supported_efforts
    support = ReasoningSupport("effort", efforts) if efforts else None
    return OfferedModel(model, reasoning=support, pricing=known.pricing)


def _news(messages: list[Message]) -> list[UserMessage]:
    """All that was said since the last reply, as a run that failed may not have delivered it."""
    unanswered = itertools.takewhile(lambda m: isinstance(m, UserMessage), reversed(messages))
    return [message for message in reversed(list(unanswered)) if isinstance(message, UserMessage)]
