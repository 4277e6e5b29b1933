"""Every setting, with its type and its default. The JSON Schema is generated from these."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from soba.config.hook_settings import HookSettings
from soba.config.mcp_settings import McpServerSettings
from soba.config.setting_types import (
    Amount,
    Command,
    Count,
    Identifier,
    Name,
    Positive,
    Ratio,
    SettingsSection,
    Size,
    Text,
    Url,
    Variable,
)
from soba.core.models import CostClass, EditToolName, Price, Pricing, Reasoning, ReasoningSupport

Mode = Literal["read-only", "ask", "auto", "full"]
WireName = Literal["openai", "openai-responses", "anthropic", "ollama"]
ReasoningTransport = Literal[
    "openai_chat", "deepseek", "kimi", "qwen", "openrouter", "chat_template"
]
Compatibility = Literal[
    "single_system_message", "prefer_max_completion_tokens", "strict_role_order", "cache_markers"
]
Cloud = Literal["azure", "bedrock", "vertex"]


class ToolLimits(SettingsSection, frozen=True):
    """Limits on the output and duration of one tool call."""

    read_lines: Positive = 400
    read_bytes: Positive = 131072
    search_results: Positive = 200
    command_output_bytes: Positive = 30000
    command_timeout_ms: Positive = 120000


class CompactionSettings(SettingsSection, frozen=True):
    """When old history is compacted into a summary to free the context window."""

    auto: bool = True
    compact_on_turn_complete: bool = True
    compact_on_milestone: bool = True
    min_tokens_for_auto_compact: Count = 32000
    min_reclaimable_tokens: Count = 12000
    min_savings_ratio: Ratio = 0.25
    keep_recent_tokens: Count = 20000
    safety_reserve_tokens: Size = 8192
    auto_compact_threshold_ratio: Ratio = 0.8
    timeout_ms: Positive = 15000


class ModelDefinition(SettingsSection, frozen=True, omit_defaults=True):
    """A model's limits, prices and abilities. Omitted fields come from the next source."""

    id: Name
    name: str | None = None
    context_window: Positive | None = None
    max_output: Positive | None = None
    pricing: Pricing | None = None
    reasoning: ReasoningSupport | None = None
    vision: bool | None = None
    edit_tool: EditToolName | None = None
    compatibility: tuple[Compatibility, ...] = ()


class EmbeddingPricing(SettingsSection, frozen=True):
    """An embedding model's price, in US dollars per million tokens."""

    input: Price


class EmbeddingModelDefinition(SettingsSection, frozen=True, omit_defaults=True):
    """A model that makes embeddings for a hub's apps. Omitted fields come from the next source."""

    id: Name
    context_window: Positive | None = None
    pricing: EmbeddingPricing | None = None
    batch_size: Positive | None = None
    accepts_token_ids: bool | None = None


class ProviderDefinition(SettingsSection, frozen=True, omit_defaults=True):
    """An endpoint that serves models. With no `baseUrl`, it adds to the built-in one of its id."""

    id: Identifier
    base_url: Url = ""
    name: str | None = None
    api_key_env: Variable | None = None
    adapter: WireName = "openai"
    reasoning_transport: ReasoningTransport | None = None
    cost_class: CostClass | None = None
    default_model: Name | None = None
    models: tuple[ModelDefinition, ...] = ()
    compatibility: tuple[Compatibility, ...] = ()
    headers: dict[str, str] = {}
    api_key_command: Command | None = None
    cloud: Cloud | None = None
    embedding_models: tuple[EmbeddingModelDefinition, ...] = ()

    def __hash__(self) -> int:
        return hash((self.id, self.base_url))  # the generated one fails on `headers`


class ProviderRegistry(SettingsSection, frozen=True):
    """The providers that the user defines."""

    active_model_id: Name | None = None
    custom_providers: tuple[ProviderDefinition, ...] = ()


Extension = Annotated[
    str, Meta(pattern=r"^\.[^\s/*]+$", title="a file extension with its dot, such as .py")
]


class LanguageServerSettings(SettingsSection, frozen=True, kw_only=True, omit_defaults=True):
    """A language server that checks changes to the files with some extensions."""

    command: Command
    args: tuple[str, ...] = ()
    extensions: tuple[Extension, ...]

    def __post_init__(self) -> None:
        if not self.extensions:
            raise ValueError('Give at least one of `extensions`, such as [".py"]')


class AcpAgentSettings(SettingsSection, frozen=True, omit_defaults=True):
    """An agent that speaks the Agent Client Protocol. A preset needs no `command`."""

    command: Name | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cost_class: Literal["local", "subscription", "own-key"] = "own-key"


Port = Annotated[int, Meta(ge=1, le=65535)]


class NetworkSettings(SettingsSection, frozen=True):
    """What sandboxed commands may reach, and which of their ports the user may."""

    allow: tuple[Name, ...] = ()
    publish: bool | tuple[Port, ...] = False

    def __post_init__(self) -> None:
        for entry in self.allow:
            from soba.config.host_entries import parse_entry

            parse_entry(entry)


class Settings(SettingsSection, frozen=True):
    """Soba's configuration. None stands for a value that follows from the model or provider."""

    model: Name | None = None
    provider: Identifier | None = None
    registry: ProviderRegistry = ProviderRegistry()
    runtime: Identifier | None = None
    default_models: dict[str, Name] = {}
    base_url: Url | None = None
    api_key: Name | None = None
    max_output_tokens: Size | None = None
    max_completion_tokens: Count = 0
    context_window: Size | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    reasoning: Reasoning | None = None
    max_turns: Count = 40
    max_stalled_iterations: Count = 4
    max_run_minutes: Amount = 0
    max_cost: Amount = 0
    idle_timeout_seconds: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    bash_max_timeout_seconds: Positive = 300
    limits: ToolLimits = ToolLimits()
    check_command: Command | None = None
    check_attempts: Positive = 3
    permissions: Mode = "auto"
    allow_commands: tuple[Text, ...] = ()
    allow_sandboxed_commands: tuple[Text, ...] = ()
    deny_commands: tuple[Text, ...] = ()
    command_env: tuple[Variable, ...] = ()
    deny_paths: tuple[Text, ...] = ()
    network: NetworkSettings = NetworkSettings()
    extra_instructions: tuple[Text, ...] = ()
    hooks: HookSettings = HookSettings()
    mcp_servers: dict[str, McpServerSettings] = {}
    language_servers: dict[str, LanguageServerSettings] = {}
    acp_agents: dict[str, AcpAgentSettings] = {}
    compaction: CompactionSettings = CompactionSettings()
    compact_threshold_tokens: Positive | None = 200000
    session_dir: Text | None = None
    logging: Literal["metadata", "full"] = "metadata"
    lang: Literal["en", "ru", "zh"] = "en"
    theme: Literal["graphite", "forest", "paper", "highContrast"] = "graphite"
    auto_update: bool = True
    workspaces: dict[str, dict[str, Any]] = {}

    @property
    def window_override(self) -> int | None:
        """The configured context window in tokens, or None if it is unset or not positive."""
        return max(0, self.context_window or 0) or None

    @property
    def output_override(self) -> int | None:
        """The configured limit on a reply's tokens, or None if it is unset or not positive."""
        return max(0, self.max_output_tokens or 0) or None
