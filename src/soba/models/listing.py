"""Parsing the model lists that endpoints return, tolerating any missing or mistyped field."""

from contextlib import suppress
from typing import Any, get_args

from msgspec import Struct

from soba.config.settings import Compatibility
from soba.core.models import EditToolName, Effort, Pricing, ReasoningSupport

_EFFORTS: tuple[Effort, ...] = get_args(Effort)

# The fields in which servers give a limit, most authoritative first: served, routed, published.
_WINDOW_FIELDS = (
    *("meta.n_ctx", "max_model_len"),
    "top_provider.context_length",
    *("context_window", "context_length", "max_input_tokens", "max_context_length"),
)
_OUTPUT_FIELDS = (
    "top_provider.max_completion_tokens",
    *("max_output_tokens", "max_completion_tokens", "max_tokens"),
)


class ListedModel(Struct, kw_only=True, rename="camel"):
    """One source's facts about one model. A field that the source does not give is None."""

    id: str
    name: str | None = None
    context_window: int | None = None
    max_output: int | None = None
    pricing: Pricing | None = None
    cheaper_off_peak: bool = False
    """The prices are those of the peak hours."""
    reasoning: ReasoningSupport | None = None
    tools: bool | None = None
    may_ignore_tools: bool = False
    """Its chat template has no place for tools. Some builds of llama.cpp then drop them."""
    vision: bool | None = None
    edit_tool: EditToolName | None = None
    compatibility: tuple[Compatibility, ...] = ()
    thinks_by_default: bool | None = None
    """The model reasons even if a request does not ask it to."""
    guessed: bool = False
    """The server did not report the window, so it is that server's usual default."""
    remote: bool = False
    """A local server relays this model to a paid service."""
    embeds: bool = False
    """The model makes embeddings, and so cannot chat."""


def get_path(value: Any, path: str) -> Any:
    """Return the value at a dotted `path` in nested dicts, or None."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def get_list(value: Any, path: str) -> list[Any]:
    """Return the list at a dotted `path`, or an empty list if there is none."""
    found = get_path(value, path)
    return found if isinstance(found, list) else []


def first_positive_int(entry: Any, *paths: str) -> int | None:
    """Return the first positive integer at any of the dotted `paths`, or None."""
    counts = (get_path(entry, path) for path in paths)
    return next((count for count in counts if type(count) is int and count > 0), None)


def known_efforts(names: list[Any]) -> tuple[Effort, ...]:
    """Return the known reasoning efforts among `names`, from lowest to highest."""
    return tuple(effort for effort in _EFFORTS if effort in names)


def parse_listing(entry: dict[str, Any]) -> ListedModel:
    """Parse one entry of `GET /models`, from any vendor."""
    name = entry.get("name") or entry.get("display_name")
    parameters = get_list(entry, "supported_parameters")
    inputs = get_list(entry, "input_modalities") or get_list(entry, "architecture.input_modalities")
    vision_flags = [
        entry.get("supports_image_in"),
        get_path(entry, "capabilities.image_input.supported"),
    ]
    return ListedModel(
        id=entry["id"],
        name=name if isinstance(name, str) else None,
        context_window=first_positive_int(entry, *_WINDOW_FIELDS),
        max_output=first_positive_int(entry, *_OUTPUT_FIELDS),
        pricing=_pricing(entry.get("pricing")),
        reasoning=_reasoning(entry),
        tools="tools" in parameters if parameters else None,
        vision="image" in inputs
        if inputs
        else next((s for s in vision_flags if type(s) is bool), None),
        embeds=entry.get("type") in ("embedding", "embeddings")
        or get_list(entry, "architecture.output_modalities") == ["embeddings"],
    )


def ollama_reasoning(details: Any) -> ReasoningSupport | None:
    """Parse the controls in Ollama's `/api/show`. Before it listed values, it had only a toggle."""
    values = get_list(details, "thinking.values")
    levels = known_efforts(values)
    switches = {value for value in values if isinstance(value, bool)}
    if levels or switches:
        return _support(levels, budget=False, toggle=False in switches and len(values) > 1)
    if capabilities := get_list(details, "capabilities"):
        return ReasoningSupport("toggle" if "thinking" in capabilities else "none")
    return None


def _reasoning(entry: dict[str, Any]) -> ReasoningSupport | None:
    if isinstance(routed := entry.get("reasoning"), dict):  # OpenRouter
        optional = not routed.get("mandatory")
        any_level = routed.get("supported_efforts", ()) is None
        levels = _EFFORTS if any_level else known_efforts(get_list(routed, "supported_efforts"))
        levels = tuple(level for level in levels if optional or level != "none")
        return _support(levels, bool(routed.get("supports_max_tokens")), optional)
    if names := get_list(entry, "effort.supported_levels"):  # DeepSeek
        return _support(known_efforts(names), budget=False, toggle=True)
    if kinds := get_path(entry, "capabilities.thinking.types"):  # Anthropic
        adaptive = bool(get_path(kinds, "adaptive.supported"))
        offered = [e for e in _EFFORTS if get_path(entry, f"capabilities.effort.{e}.supported")]
        return _support(
            known_efforts(offered) if adaptive else (),
            budget=bool(get_path(kinds, "enabled.supported")),
            toggle=adaptive and bool(get_path(kinds, "disabled.supported")),
        )
    return ReasoningSupport("none") if entry.get("supports_reasoning") is False else None


def _support(levels: tuple[Effort, ...], budget: bool, toggle: bool) -> ReasoningSupport:
    if levels:
        return ReasoningSupport("effort", levels, budget, toggle)
    if budget:
        return ReasoningSupport("budget", supports_toggle=toggle)
    return ReasoningSupport("toggle" if toggle else "none")


def _pricing(prices: Any) -> Pricing | None:
    """Parse OpenRouter's prices: strings, in dollars per token, negative if the price varies."""

    def price(key: str) -> float | None:
        with suppress(TypeError, ValueError):
            if 0 <= (per_token := float(get_path(prices, key))) < 1:
                return round(per_token * 1e6, 8)
        return None

    prompt, completion = price("prompt"), price("completion")
    if prompt is None or completion is None:
        return None
    return Pricing(prompt, completion, price("input_cache_read"), price("input_cache_write"))
