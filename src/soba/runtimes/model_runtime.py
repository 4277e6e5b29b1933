"""The runtime that runs a provider's model under Soba's own loop."""

import contextlib
import functools
import weakref

from msgspec.structs import replace

from soba.config.credentials import known_secrets
from soba.config.endpoint import ProviderEndpoint, openrouter_hint
from soba.config.loader import Config
from soba.config.provider_traits import traits_of
from soba.config.providers import EMBEDDED
from soba.core.errors import ModelError, SobaError
from soba.core.events import Emit, Notice
from soba.core.models import (
    CostClass,
    DefaultReasoning,
    EditToolName,
    Pricing,
    Reasoning,
    ReasoningBudget,
    ReasoningEffort,
)
from soba.core.protocols import ModelRequest
from soba.core.secrets import Secrets
from soba.engine.compaction.compactor import Compactor
from soba.engine.compaction.handoff import compact_for_handoff
from soba.engine.compaction.limits import CompactionLimits, compaction_limits
from soba.engine.compaction.token_estimator import TokenEstimator
from soba.engine.conversation import Conversation
from soba.engine.loop import run_loop
from soba.engine.run import RunOutcome, stopped
from soba.engine.run_context import RunContext
from soba.engine.runtime import RuntimeStatus
from soba.models import reasoning
from soba.models.client import ModelClient
from soba.models.connection import ProviderHttpClient
from soba.models.metered_model import MeteredModel
from soba.models.model_info import ModelInfo, resolve_model_info
from soba.models.request_settings import (
    RequestSettings,
    dialect_of,
    may_lack_responses,
    takes_output_schema_with_tools,
)
from soba.routing.preset_selection import checked_endpoint
from soba.routing.resolve import configured_model
from soba.runtimes.model_description import describe_embedded_model, describe_served_model

# The choices shown for a model whose only reasoning control is a number of tokens.
_REASONING_BUDGET_CHOICES = (2048, 8192, 16_384)


class ModelRuntime:
    """A provider's model, run under Soba's own loop.

    Create one with `open`. It holds connections, and perhaps a process, until `aclose`.
    """

    def __init__(
        self,
        config: Config,
        endpoint: ProviderEndpoint,
        info: ModelInfo,
        notify: Emit,
        stream: bool,
    ) -> None:
        self._config = config
        self._notify = notify
        self._stream = stream
        self._resources = contextlib.AsyncExitStack()
        self._client: ModelClient | None = None
        self.endpoint = endpoint
        self.info = info
        self.requested: Reasoning = config.settings.reasoning or self._default_reasoning()
        self._initial_settings = self._build_request_settings()
        # One for each conversation, as a child run has its own.
        self._token_estimators = weakref.WeakKeyDictionary[Conversation, TokenEstimator]()
        self.auto_compact = config.settings.compaction.auto
        if self.limits.violations:
            notify(Notice(code="compaction_disabled", message=self.limits.warning, level="warning"))

    @property
    def id(self) -> str:
        """The provider's id."""
        return self.endpoint.provider.id

    @property
    def model(self) -> str:
        """The model's id at its provider."""
        return self.info.id

    @property
    def cost_class(self) -> CostClass:
        """Who pays. A remote model is billed even if a local server relays it."""
        return "own-key" if self.info.remote else self.endpoint.cost_class

    @property
    def pricing(self) -> Pricing | None:
        """The model's prices, if they are known."""
        return self.info.pricing

    @property
    def context_window(self) -> int:
        """The window in tokens, which shrinks if the provider reports a smaller one."""
        return self.request_settings.context_window

    @property
    def supports_images(self) -> bool:
        """Whether requests may include images."""
        return self.request_settings.vision

    @property
    def edit_tool(self) -> EditToolName:
        """The editing tool that the model's definition or profile names."""
        return self.info.edit_tool

    @property
    def request_settings(self) -> RequestSettings:
        """The settings of the next request, with any fallbacks that the client has applied."""
        return self._client.request_settings if self._client else self._initial_settings

    @classmethod
    async def open(
        cls,
        config: Config,
        endpoint: ProviderEndpoint,
        notify: Emit,
        stream: bool = True,
        model: str | None = None,
    ) -> "ModelRuntime":
        """Resolve the model and its limits without spending tokens. Raises ConfigError."""
        endpoint.require_key(openrouter_hint(config, endpoint))
        endpoint = await checked_endpoint(config, endpoint)
        model = model or configured_model(config, endpoint.provider)
        if endpoint.provider.id == EMBEDDED:
            return cls(
                config, endpoint, describe_embedded_model(config, endpoint, model), notify, stream
            )
        if endpoint.provider.cloud:
            from soba.models.clouds import endpoint_for_model

            endpoint, model = endpoint_for_model(config, endpoint, model)
        connection = ProviderHttpClient(endpoint)
        try:
            await connection.sign_in()
            info = await describe_served_model(config, connection, model, notify)
        except BaseException:
            await connection.aclose()
            raise
        runtime = cls(config, endpoint, info, notify, stream)
        runtime._attach_connection(connection)
        return runtime

    def request_reasoning(self, requested: Reasoning) -> None:
        """Set the reasoning from the next request on, even within a run."""
        self.requested = requested
        rebuilt = self._build_request_settings()
        if self.context_window < rebuilt.context_window:  # the provider has named a smaller one
            rebuilt = replace(rebuilt, max_output=self.request_settings.max_output)
        self._initial_settings = replace(
            self.request_settings,
            reasoning=rebuilt.reasoning,
            temperature=rebuilt.temperature,
            max_output=rebuilt.max_output,
        )
        if self._client:
            self._client.request_settings = self._initial_settings

    async def run(self, context: RunContext) -> RunOutcome:
        """Do the task in Soba's loop, compacting the conversation as needed."""
        if self.info.embeds:
            message = f"{self.model} makes embeddings, and cannot do a task. Name another model."
            return stopped("failed", "config", message)
        context = self._adapt_context(context)
        # An agent's history calls tools that this model lacks, so a capsule replaces it.
        if context.conversation.thread:
            compact_for_handoff(
                context.conversation, self.context_window, can_recall=context.can_recall
            )
        try:
            return await run_loop(await self._make_compactor(context), context)
        except ModelError as error:
            await self.recover(error)
            raise

    async def recover(self, error: SobaError) -> None:
        """If the embedded model's process has died, have the next request start another."""
        if self.id == EMBEDDED and error.code == "connection":
            await self.aclose()

    async def compact(self, context: RunContext, focus: str) -> RunOutcome:
        """Compact the conversation now, at the user's request, keeping what `focus` names."""
        compactor = await self._make_compactor(self._adapt_context(context))
        if compactor.limits.violations:
            return stopped("failed", "config", compactor.limits.warning)
        if not await compactor.compact("manual", context.request(), context.emit, focus):
            context.emit(
                Notice(code="nothing_to_compact", message="There is too little to compact.")
            )
        return RunOutcome("completed")

    def status(self, conversation: Conversation, request: ModelRequest) -> RuntimeStatus:
        """Describe the reasoning, size and limits of `request`, the conversation's next one."""
        target = self.request_settings
        choices = [
            choice
            for choice in reasoning.supported_choices(self.info.reasoning)
            if not reasoning.resolve_reasoning(
                choice, self.info.reasoning, target.wire, target.dialect
            )[1]
        ]
        if reasoning.takes_budget(self.info.reasoning) and len(choices) == 1:
            choices += map(ReasoningBudget, _REASONING_BUDGET_CHOICES)
        return RuntimeStatus(
            requested=self.requested,
            effective=target.reasoning,
            choices=choices,
            tokens=self._token_estimator(conversation).current_tokens(request),
            assumed=self.info.assumed,
            limits=self.limits,
        )

    @property
    def limits(self) -> CompactionLimits:
        """The compaction limits for the current window and output size."""
        limits = compaction_limits(
            self._config, self.request_settings.context_window, self.request_settings.max_output
        )
        return replace(limits, settings=replace(limits.settings, auto=self.auto_compact))

    async def aclose(self) -> None:
        """Close the connection, and release the embedded model's process if there is one."""
        self._client = None
        await self._resources.aclose()

    async def client(self, emit: Emit) -> ModelClient:
        """Return the model's client. For the embedded provider, this starts the model if needed."""
        if not self._client:
            await self._start_embedded(emit)
        assert self._client
        return self._client

    @functools.cached_property
    def secrets(self) -> Secrets:
        """The configured keys and other secrets, for scrubbing from error messages."""
        return known_secrets(self._config)

    def _adapt_context(self, context: RunContext) -> RunContext:
        """Have no tool mentioned to a model that cannot call any."""
        if self.request_settings.tools:
            return context
        return replace(context, can_recall=False, can_call_tools=False)

    def _default_reasoning(self) -> Reasoning:
        effort = traits_of(self.id).default_effort
        if effort and ReasoningEffort(effort) in reasoning.supported_choices(self.info.reasoning):
            return ReasoningEffort(effort)
        return DefaultReasoning()

    def _token_estimator(self, conversation: Conversation) -> TokenEstimator:
        return self._token_estimators.setdefault(conversation, TokenEstimator())

    async def _make_compactor(self, context: RunContext) -> Compactor:
        model = MeteredModel(await self.client(context.emit), context.budget, context.before_step)
        tokens = self._token_estimator(context.conversation)
        return Compactor(model, context, tokens, lambda: self.limits)

    def _attach_connection(self, connection: ProviderHttpClient) -> None:
        self.connection = connection
        self._resources.push_async_callback(connection.aclose)
        idle_timeout = self._config.settings.idle_timeout_seconds
        self._client = ModelClient(
            connection, self._initial_settings, self.info.pricing, idle_timeout
        )

    async def _start_embedded(self, emit: Emit) -> None:
        from soba.models.embedded.shared_process import shared_model_process

        window = self._config.settings.window_override
        folder = self._config.home.models
        served = await self._resources.enter_async_context(
            shared_model_process(self.model, folder, window, emit)
        )
        emit(
            Notice(code="progress", message="The model is reading the task, which is slow on a CPU")
        )
        if served.context_window != self.info.context_window:
            self.info = resolve_model_info(self.endpoint, self.model, [], served.context_window)
            self._initial_settings = self._build_request_settings()
        # The socket is private, so a key that was given for another purpose stays out of it.
        self._attach_connection(
            ProviderHttpClient(ProviderEndpoint(self.endpoint.provider), served.socket)
        )

    def _max_output_tokens(self, effective: Reasoning) -> int:
        """Return the output limit, raised where needed to leave room for the reasoning."""
        settings, info = self._config.settings, self.info
        output = settings.output_override or info.default_max_output(effective)
        if isinstance(effective, ReasoningBudget) and (
            not settings.output_override or reasoning.budget_exceeds_output(effective, output)
        ):
            ceiling = info.max_output or info.context_window // 2
            output = max(output, min(output + effective.max_tokens, ceiling))
        return settings.max_completion_tokens or output

    def _build_request_settings(self) -> RequestSettings:
        """Fit the user's settings to the model, with a notice for each that it cannot take."""
        settings, provider, info = self._config.settings, self.endpoint.provider, self.info
        dialect = dialect_of(provider)
        if settings.max_completion_tokens or "prefer_max_completion_tokens" in info.compatibility:
            dialect = replace(dialect, completion_limit=True)
        effective, reason = reasoning.resolve_reasoning(
            self.requested, info.reasoning, provider.adapter, dialect
        )
        output = self._max_output_tokens(effective)
        if reason := reason or reasoning.budget_error(effective, output, provider.adapter):
            effective, output = DefaultReasoning(), self._max_output_tokens(DefaultReasoning())
            self._notify(reasoning.fallback_notice(self.requested, reason))

        temperature = settings.temperature
        refused = reasoning.refuses_temperature(effective, provider.adapter, dialect)
        if temperature is not None and refused:
            temperature = None
            message = f"{info.id} refuses a temperature, so it is left out."
            self._notify(Notice(code="temperature", message=message, level="warning"))
        return RequestSettings(
            provider=provider.id,
            model=info.id,
            wire=provider.adapter,
            dialect=dialect,
            context_window=info.context_window,
            max_output=output,
            temperature=temperature,
            reasoning=effective,
            reasoning_support=info.reasoning,
            thinks_by_default=info.thinks_by_default,
            compatibility=frozenset(info.compatibility),
            stream=self._stream,
            compact_threshold=settings.compact_threshold_tokens,
            tools=info.tools is not False,
            vision=info.vision is not False and provider.id != EMBEDDED,
            may_lack_responses=may_lack_responses(provider),
            output_schema_with_tools=takes_output_schema_with_tools(provider),
        )
