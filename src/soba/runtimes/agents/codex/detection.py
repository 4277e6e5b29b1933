"""Detecting what the installed Codex offers, and who pays."""

import re

from soba.core.errors import ModelError
from soba.core.models import Pricing, ReasoningSupport
from soba.core.offers import OfferedModel, RuntimeOffer, UnavailableRuntime
from soba.models.listing import get_path, known_efforts
from soba.models.profiles import find_profile
from soba.runtimes.agents.codex.error_mapping import SIGN_IN_COMMAND
from soba.runtimes.agents.codex.rpc import CodexAppServerClient, CodexRpcError, Json, connect
from soba.runtimes.agents.codex.tool_names import NATIVE_TOOLS
from soba.runtimes.agents.driver import AgentExecutable

# Codex calls any plan that is newer than itself `unknown`, and so that may be billed by use too.
_METERED_PLAN = "usage_based|consumption|^unknown$"


def model_pricing(model: str) -> Pricing | None:
    """Return an OpenAI model's published prices, if Soba has a profile for it."""
    profile = find_profile("openai", model)
    return profile.pricing if profile else None


async def probe(program: AgentExecutable) -> RuntimeOffer | UnavailableRuntime:
    """Ask Codex for its version, account and models. A signed-out one is refused."""
    async with connect(program) as codex:
        config = (await codex.call("config/read"))["config"]
        state = await _call_or_empty(codex, "account/read")
        account = state.get("account") or {}
        if state.get("requiresOpenaiAuth") and not account:
            return UnavailableRuntime("codex", "It is signed out.", SIGN_IN_COMMAND)
        metered = _is_metered(config, account)
        listed = (await _call_or_empty(codex, "model/list")).get("data", [])
        entries = {entry["id"]: entry for entry in listed}
        default = config.get("model") or next((e["id"] for e in listed if e.get("isDefault")), None)
        names = dict.fromkeys(filter(None, [default, *entries]))
        models = tuple(_offered_model(name, entries.get(name, {}), metered) for name in names)
        version = re.search(r"/(\S+)", codex.server_info.get("userAgent", ""))
        return RuntimeOffer(
            id="codex",
            name="Codex",
            version=version[1] if version else None,
            family="agent",
            models=models,
            native_tools=NATIVE_TOOLS,
            cost_class="own-key" if metered else "subscription",
            pricing=models[0].pricing if models else None,
            signed_in=True if account else None,
        )


async def require_subscription(codex: CodexAppServerClient, config: Json) -> None:
    """Raise ModelError if Codex would now charge by use.

    The sign-in or the provider can have changed since the probe.
    """
    if _is_metered(config, (await _call_or_empty(codex, "account/read")).get("account") or {}):
        message = "Codex would no longer use its subscription, and may charge. Start Soba again."
        raise ModelError("auth", message)


def _is_metered(config: Json, account: Json) -> bool:
    return not (
        account.get("type") == "chatgpt"
        and not re.search(_METERED_PLAN, str(account.get("planType") or "unknown"))
        and config.get("model_provider") in (None, "openai")
    )


async def _call_or_empty(codex: CodexAppServerClient, method: str) -> Json:
    """Call a method, and return {} if Codex refuses.

    This is for methods that may ask OpenAI's servers, and so fail with nothing wrong locally.
    """
    try:
        return await codex.call(method)
    except CodexRpcError:
        return {}


def _offered_model(name: str, entry: Json, metered: bool) -> OfferedModel:
    effort_names = [
        get_path(level, "reasoningEffort") for level in entry.get("supportedReasoningEfforts", [])
    ]
    levels = known_efforts(effort_names)
    profile = find_profile("openai", name)
    modalities = entry.get("inputModalities")
    return OfferedModel(
        name,
        name=entry.get("displayName"),
        context_window=profile.context_window if profile else None,
        reasoning=ReasoningSupport("effort", levels) if levels else None,
        pricing=model_pricing(name) if metered else None,
        vision="image" in modalities if modalities else (profile.vision if profile else None),
    )
