"""Everything that a wire needs to know to address one model."""

from typing import Any

from msgspec import Struct

from soba.config.settings import ProviderDefinition, ReasoningTransport, WireName
from soba.core.models import ProviderDefault, Reasoning


class Dialect(Struct, frozen=True):
    """How a vendor departs from plain Chat Completions."""

    transport: ReasoningTransport = "chat_template"
    """The default carries every kind of request, in the fields that local servers read."""
    completion_limit: bool = False
    """The output limit is called `max_completion_tokens`."""
    always_echo_reasoning: bool = False
    """Every past reply needs `reasoning_content`, even an empty one."""
    fixed_sampling: bool = False
    typed_properties: bool = False
    """Every property of a schema needs a `type`."""
    signed_calls: bool = False
    """Every past turn of tool calls needs a thought signature."""
    beside_responses: bool = False
    """It is served where the Responses wire is, and takes what cannot be said on that."""


_BY_TRANSPORT = {
    "deepseek": Dialect("deepseek", always_echo_reasoning=True),
    "kimi": Dialect(
        "kimi",
        completion_limit=True,
        always_echo_reasoning=True,
        fixed_sampling=True,
        typed_properties=True,
    ),
}
_BY_PROVIDER = {
    "openai": Dialect("openai_chat", completion_limit=True, beside_responses=True),
    "gemini": Dialect("openai_chat", signed_calls=True),
}


def dialect_of(provider: ProviderDefinition) -> Dialect:
    if transport := provider.reasoning_transport:
        return _BY_TRANSPORT.get(transport, Dialect(transport))
    return _BY_PROVIDER.get(provider.id, Dialect())


class RequestSettings(Struct, frozen=True, kw_only=True):
    provider: str
    model: str
    wire: WireName
    dialect: Dialect
    context_window: int
    max_output: int
    temperature: float | None = None
    reasoning: Reasoning = ProviderDefault()
    """The effective request: one that the model declares and the wire can carry."""
    stream: bool = True
    compact_threshold: int | None = None
    tools: bool = True
    vision: bool = True
    extra: dict[str, Any] = {}
    """Fields of the wire's own, which an app has asked for."""
    # The rest are what an endpoint may turn out to refuse.
    stream_usage: bool = True
    reasoning_summary: bool = True
    echoes: bool = True
    may_lack_responses: bool = False

    @property
    def source(self) -> str:
        """Marks the opaque data that only this model, on this wire, will take back."""
        return f"{self.wire} {self.provider}/{self.model}"
