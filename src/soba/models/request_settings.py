"""The settings that shape requests to one model, including its vendor's quirks."""

from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from soba.config.anthropic_gateway import gateway_url
from soba.config.presets import LOCAL_SERVERS, built_in_id
from soba.config.providers import VENDORS
from soba.config.settings import Compatibility, ProviderDefinition, ReasoningTransport, WireName
from soba.core.models import DefaultReasoning, Reasoning, ReasoningSupport

if TYPE_CHECKING:
    from soba.core.output_spec import NativeSchema


class ProviderDialect(Struct, frozen=True):
    """How a vendor departs from plain Chat Completions."""

    transport: ReasoningTransport | Literal["together"] = "chat_template"
    """Which fields request reasoning. The default, for local servers, can express every kind."""
    completion_limit: bool = False
    """The output limit is called `max_completion_tokens`."""
    always_echo_reasoning: bool = False
    """Every past reply needs `reasoning_content`, even an empty one."""
    fixed_sampling: bool = False
    """The vendor rejects a temperature."""
    requires_property_types: bool = False
    """Every property of a schema needs a `type`."""
    requires_call_signatures: bool = False
    """Every past turn of tool calls needs a thought signature."""
    served_with_responses: bool = False
    """The endpoint serves Chat Completions too, for requests that Responses cannot express."""
    only_max_tokens: bool = False
    """The vendor rejects or ignores `max_completion_tokens`."""
    takes_stream_options: bool = True
    """If not, the vendor rejects that field, and reports a stream's usage unasked."""
    reasoning_field: Literal["reasoning", "thinking_part"] | None = None
    """The only field, or part of the content, in which past reasoning may be sent back."""
    nine_character_ids: bool = False
    """A tool call's id must be nine letters and digits."""
    marks_tool_messages: bool = False
    """A cache marker goes on a tool's whole message, and is rejected in its text."""
    may_ignore_top_marker: bool = False
    """A gateway stands in for Anthropic, so the last block needs a cache marker of its own."""

    @property
    def limit_field(self) -> str:
        """The name of the request's output limit."""
        is_newer = self.completion_limit and not self.only_max_tokens
        return "max_completion_tokens" if is_newer else "max_tokens"


_BY_TRANSPORT = {
    "deepseek": ProviderDialect("deepseek", always_echo_reasoning=True),
    "kimi": ProviderDialect(
        "kimi",
        completion_limit=True,
        always_echo_reasoning=True,
        fixed_sampling=True,
        requires_property_types=True,
    ),
}
_BY_PROVIDER = {
    "openai": ProviderDialect("openai_chat", completion_limit=True, served_with_responses=True),
    "gemini": ProviderDialect("openai_chat", requires_call_signatures=True),
    "xai": ProviderDialect("openai_chat", completion_limit=True),
    "groq": ProviderDialect("openai_chat", completion_limit=True, reasoning_field="reasoning"),
    "cerebras": ProviderDialect("openai_chat", completion_limit=True, reasoning_field="reasoning"),
    "mistral": ProviderDialect(
        "openai_chat",
        only_max_tokens=True,
        takes_stream_options=False,
        reasoning_field="thinking_part",
        nine_character_ids=True,
    ),
    "together": ProviderDialect("together"),
    "zai": ProviderDialect("deepseek", only_max_tokens=True),
}


def dialect_of(provider: ProviderDefinition) -> ProviderDialect:
    """Return a provider's Chat Completions dialect, by its reasoning transport or else its id."""
    if transport := provider.reasoning_transport:
        return _BY_TRANSPORT.get(transport, ProviderDialect(transport))
    if provider.id == "anthropic":
        is_gateway = provider.base_url == gateway_url() != VENDORS["anthropic"].base_url
        return ProviderDialect(may_ignore_top_marker=is_gateway)
    vendor = {"azure": "openai", "vertex": "gemini"}.get(
        provider.cloud or "", built_in_id(provider)
    )
    return _BY_PROVIDER.get(vendor, ProviderDialect())


def may_lack_responses(provider: ProviderDefinition) -> bool:
    """Whether this is `openai` at another address, where a gateway may serve only Chat."""
    moved = provider.id == "openai" and provider.base_url != VENDORS["openai"].base_url
    return moved and provider.adapter == "openai-responses"


def takes_output_schema_with_tools(provider: ProviderDefinition) -> bool:
    """Whether a model there can still call tools when its answer is held to a schema."""
    vendor = provider.cloud or built_in_id(provider)
    if provider.adapter == "openai":
        return vendor in ("azure", "xai") or provider.base_url == VENDORS["openai"].base_url
    return provider.adapter != "ollama" and vendor not in LOCAL_SERVERS


class RequestSettings(Struct, frozen=True, kw_only=True):
    """Everything but the conversation that a wire needs to build a request to one model."""

    provider: str
    model: str
    wire: WireName
    dialect: ProviderDialect
    context_window: int
    max_output: int
    temperature: float | None = None
    reasoning: Reasoning = DefaultReasoning()
    """The reasoning to send, which the model supports and the wire can express."""
    thinks_by_default: bool = False
    compatibility: frozenset[Compatibility] = frozenset()
    """The features that the user, a preset or a profile has set, or that an error has shown."""
    stream: bool = True
    compact_threshold: int | None = None
    tools: bool = True
    vision: bool = True
    extra: dict[str, Any] = {}
    """Wire-specific body fields that an app has asked for."""
    strict_tools: frozenset[str] = frozenset()
    """The names of the tools that an app has marked as `strict`."""
    short_call_ids: bool = False
    """Call ids are sent as nine letters and digits, as the endpoint has rejected another form."""
    rejected_tools: frozenset[str] = frozenset()
    """The names of the tools that are left out, as the endpoint has rejected their definitions."""
    output_schema_with_tools: bool = False
    """Whether an output schema leaves the model able to call tools."""
    rejected_output_schema: "NativeSchema | None" = None
    """The latest output schema that the endpoint has refused, which is left out."""
    # The rest are turned off by `fallbacks` if the endpoint rejects them.
    reasoning_support: ReasoningSupport | None = None
    """The controls from which a request for the lowest reasoning chooses."""
    stream_usage: bool = True
    reasoning_summary: bool = True
    send_provider_state: bool = True
    may_lack_responses: bool = False

    @property
    def state_source(self) -> str:
        """The label on this model's `OpaqueProviderState`, which no other model or wire accepts."""
        return f"{self.wire} {self.provider}/{self.model}"
