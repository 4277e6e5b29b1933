"""Converting LiteLLM's table of models (MIT licence) to profiles, trusting none of its values."""

import json
import re
from datetime import date
from typing import Any, get_args

import msgspec
from msgspec import Struct

from soba.config.cloud_providers import CLOUDS_WITHOUT_EMBEDDINGS
from soba.core.models import Effort, ReasoningSupport
from soba.models.catalogue import CatalogueError, supplements
from soba.models.listing import known_efforts
from soba.models.profiles import ANY_PROVIDER, Profile, Profiles

Entry = dict[str, Any]

# Soba's provider for each of LiteLLM's. Where two entries give one id, the earlier provider's wins.
_PROVIDERS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "deepseek": "deepseek",
    "moonshot": "kimi",
    "gemini": "gemini",
    "dashscope": "alibaba",
    "xai": "xai",
    "groq": "groq",
    "mistral": "mistral",
    "cerebras": "cerebras",
    "together_ai": "together",
    "zai": "zai",
    "azure": "azure",
    "bedrock_converse": "bedrock",
    "bedrock": "bedrock",
    "bedrock_mantle": "bedrock",
    "vertex_ai-anthropic_models": "vertex",
    "vertex_ai": "vertex",
    "vertex_ai-language-models": "vertex",
}
# The ids that Soba can call in each cloud. A key with another slash is a region's price.
_CLOUD_IDS = {
    "azure": re.compile("[^/]+"),
    "bedrock": re.compile(r"([a-z-]+\.)?anthropic\.[^/]+"),
    "vertex": re.compile("(claude|gemini)-[^/]+"),
}
_NOT_FOR_AGENTS = re.compile(
    "^ft:|^gemini-gemma|audio|realtime|search|robotics|-exp(-|$)|-tts|learnlm|vision-preview"
)
# The other models of these makers are resold, or are open ones that run elsewhere with less room.
_OWN_FAMILIES = {"alibaba": ("qwen", "qwq"), "gemini": ("gemini",)}
_MODEL_ID = re.compile("[!-~]{1,200}")
_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cacheRead": "cache_read_input_token_cost",
    "cacheWrite": "cache_creation_input_token_cost",
}
_MARKED = Profile(compatibility=("cache_markers",))


class ConvertedTable(Struct, frozen=True):
    """The profiles that a table gives, and why each of its faulty entries gives none."""

    profiles: Profiles
    skipped: dict[str, str]


def convert_table(content: bytes, today: date) -> ConvertedTable:
    """Make profiles of the chat models that call tools, and of the embedding models.

    Raises CatalogueError if there are none.
    """
    try:
        table = json.loads(content)  # unlike msgspec, it reads NaN, which spoils only its own entry
    except (ValueError, RecursionError) as error:
        kind = "a web page" if content.lstrip().startswith(b"<") else "cut off or not JSON"
        raise CatalogueError(f"the answer is {kind}") from error
    if not isinstance(table, dict):
        raise CatalogueError("the answer is not a table of models")

    profiles: Profiles = {provider: {} for provider in _PROVIDERS.values()}
    skipped = {key: "it is not an object" for key in table if not isinstance(table[key], dict)}
    claude_models = []
    for provider, model, key in _candidates(table):
        if model in profiles[provider]:
            continue
        try:
            entry = _with_makers_efforts(provider, model, table[key], table)
            profiles[provider][model] = _profile(provider, model, entry, today)
            if _is_claude(entry) and _flag(entry, "supports_prompt_caching"):
                claude_models.append((provider, model))
        except (ValueError, OverflowError) as error:
            skipped[key] = str(error)
    if not any(profiles.values()):
        example = next((f" ({key[:80]!r}: {reason})" for key, reason in skipped.items()), "")
        raise CatalogueError(f"the answer describes no model that Soba can use{example}")

    # Vertex's Chat Completions route puts the publisher before the id.
    vertex = profiles["vertex"]
    vertex |= {f"google/{model}": vertex[model] for model in vertex if model.startswith("gemini")}
    on_openrouter = supplements.marked_on_openrouter(profiles["alibaba"])
    profiles["openrouter"] = dict.fromkeys(on_openrouter, _MARKED)
    profiles[ANY_PROVIDER] = dict.fromkeys(_gateway_ids(claude_models, table), _MARKED)
    return ConvertedTable(profiles, skipped)


def _candidates(table: dict[str, Any]) -> list[tuple[str, str, str]]:
    """List the provider, id and key of each entry to convert, the most authoritative first."""
    found = []
    for key, entry in table.items():
        origin = entry.get("litellm_provider") if isinstance(entry, dict) else None
        if not (isinstance(origin, str) and (provider := _PROVIDERS.get(origin))):
            continue
        model = key.removeprefix(f"{origin.partition('-')[0]}/")
        chats = entry.get("mode") in ("chat", "responses") and entry.get(
            "supports_function_calling"
        )
        embeds = entry.get("mode") == "embedding" and provider not in CLOUDS_WITHOUT_EMBEDDINGS
        if provider == "azure":  # its users name their deployments, so `ada` may well chat
            embeds = embeds and model.startswith("text-embedding-")
        usable = (chats or embeds) and entry.get("max_input_tokens") is not None
        callable_id = provider not in _CLOUD_IDS or _CLOUD_IDS[provider].fullmatch(model)
        if usable and callable_id and not _NOT_FOR_AGENTS.search(model):
            found.append(((list(_PROVIDERS).index(origin), model == key), (provider, model, key)))
    return [candidate for _, candidate in sorted(found)]


def _is_claude(entry: Entry) -> bool:
    """Whether a candidate is Anthropic's model. Of Bedrock's, only those are candidates."""
    origin = entry["litellm_provider"]
    return "anthropic" in origin or _PROVIDERS[origin] == "bedrock"


def _gateway_ids(claude_models: list[tuple[str, str]], table: dict[str, Any]) -> list[str]:
    """List the ids of Claude at gateways: its own in each cloud, and those that routers give it."""
    ids = [model for _, model in claude_models]
    for provider, model in claude_models:
        if provider == "anthropic":
            ids += supplements.gateway_ids(model)
    for key in table:
        router, _, model = key.partition("/")
        is_routed = router in ("openrouter", "vercel_ai_gateway") and model.startswith("anthropic/")
        if is_routed and _MODEL_ID.fullmatch(model):
            ids.append(model)
    return ids


def _with_makers_efforts(provider: str, model: str, entry: Entry, table: dict[str, Any]) -> Entry:
    """Add the effort flags that the table keeps only in the maker's entry for a cloud's model."""
    key = {"azure": model, "vertex": f"gemini/{model}"}.get(provider)
    if not (key and isinstance(makers := table.get(key), dict)):
        return entry
    return {name: flag for name, flag in makers.items() if "reasoning_effort" in name} | entry


def _profile(provider: str, model: str, entry: Entry, today: date) -> Profile:
    """Convert one entry. Raises ValueError for a value that is mistyped or implausible."""
    if not _MODEL_ID.fullmatch(model):
        raise ValueError("its id is not 1 to 200 visible ASCII characters")
    if entry["mode"] == "embedding":
        limit, price = _count(entry, "max_input_tokens"), _prices(entry).get("input")
        return msgspec.convert({"embedding": {"maxInput": limit, "price": price or None}}, Profile)
    _flag(entry, "supports_function_calling")
    # A retired id often lives on as an alias, so it keeps a profile.
    is_retired = (_field(entry, "deprecation_date", str) or "9") < today.isoformat()
    thinks = _flag(entry, "thinking_always_on") or _flag(entry, "thinking_on_by_default")
    pricing = _pricing(entry)
    fields = {
        "contextWindow": _count(entry, "max_input_tokens"),
        "maxOutput": _count(entry, "max_output_tokens"),
        "vision": _flag(entry, "supports_vision"),
        "reasoning": _reasoning(provider, model, entry),
        "thinksByDefault": thinks or None,
        "pricing": pricing,
        "cheaperOffPeak": bool(pricing and _field(entry, "off_peak_pricing", dict)),
        "vendorOnly": is_retired or not model.startswith(_OWN_FAMILIES.get(provider, "")),
    }
    return msgspec.convert(fields, Profile)


def _reasoning(provider: str, model: str, entry: Entry) -> ReasoningSupport | None:
    if not _flag(entry, "supports_reasoning"):
        return ReasoningSupport("none")
    levels = known_efforts(_field(entry, "reasoning_effort_levels", list) or [])
    levels = levels or supplements.EFFORTS.get((provider, model), ())
    if provider == "alibaba":
        if levels:
            return ReasoningSupport("effort", levels, supports_budget=True, supports_toggle=True)
        return ReasoningSupport("budget", supports_toggle=True)
    if provider == "deepseek":
        return ReasoningSupport("effort", levels or ("low", "high", "max"), supports_toggle=True)
    if _is_claude(entry) and not _flag(entry, "supports_adaptive_thinking"):
        return ReasoningSupport("budget")
    if provider == "gemini" and not model.startswith(_OWN_FAMILIES[provider]):
        return None
    if levels := levels or _flagged_efforts(provider, entry):
        return ReasoningSupport("effort", levels)
    if provider == "zai" or (provider, model) in supplements.TOGGLES:
        return ReasoningSupport("toggle")
    return None


def _flagged_efforts(provider: str, entry: Entry) -> tuple[Effort, ...]:
    """Read the flags that say how a model's levels differ from low, medium and high.

    With no flag, those three hold only at the vendors whose every reasoning model takes them.
    """
    flags = {e: _flag(entry, f"supports_{e}_reasoning_effort") for e in get_args(Effort)}
    flags = {effort: flag for effort, flag in flags.items() if flag is not None}
    if not flags and provider not in ("openai", "anthropic", "gemini", *_CLOUD_IDS):
        return ()
    flags = {"low": True, "medium": True, "high": True} | flags
    return known_efforts([effort for effort, flag in flags.items() if flag])


def _pricing(entry: Entry) -> dict[str, Any] | None:
    """Read an entry's prices and their tiers. The table gives 0 where it knows no price."""
    steps = {}
    for step in _field(entry, "tiered_pricing", list) or ():
        bounds = _field(step, "range", list) if isinstance(step, dict) else None
        if not bounds or type(bounds[0]) not in (int, float) or not bounds[0] >= 0:
            raise ValueError("a step of `tiered_pricing` has no range")
        steps[int(bounds[0])] = _prices(step)
    for key in entry:
        if found := re.fullmatch(r"input_cost_per_token(_above_(\d{1,5})k_tokens)", key):
            steps[int(found[2]) * 1000] = _prices(entry) | _prices(entry, found[1])
    steps[0] = steps.get(0) or _prices(entry)
    if not all(rates.get("input") and rates.get("output") for rates in steps.values()):
        return None
    base, *tiers = (
        {"above": above} | {name: price for name, price in steps[above].items() if price}
        for above in sorted(steps)
    )
    return base | {"tiers": tiers}


def _prices(entry: Entry, suffix: str = "") -> dict[str, float]:
    """The prices that an entry gives, in dollars for a million tokens."""
    found = {name: _field(entry, key + suffix, int, float) for name, key in _PRICES.items()}
    return {name: float(f"{price * 1e6:.9g}") for name, price in found.items() if price is not None}


def _count(entry: Entry, key: str) -> Any:
    count = _field(entry, key, int, float)
    return int(count) if isinstance(count, float) and count.is_integer() else count


def _flag(entry: Entry, key: str) -> Any:
    return _field(entry, key, bool)


def _field(entry: Entry, key: str, *types: type) -> Any:
    value = entry.get(key)
    if value is not None and type(value) not in types:
        raise ValueError(f"`{key}` has the wrong type")
    return value
