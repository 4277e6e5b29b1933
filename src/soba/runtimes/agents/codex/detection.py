"""What the installed Codex can serve, and who pays."""

import re

from soba.core.errors import ModelError
from soba.core.models import Pricing, ReasoningSupport
from soba.core.offers import Offer, OfferedModel, UnavailableRuntime
from soba.models.listing import get_path, known_efforts
from soba.models.profiles import find_profile
from soba.runtimes.agents.codex.errors import SIGN_IN
from soba.runtimes.agents.codex.rpc import CodexConnection, CodexRpcError, Json, connected
from soba.runtimes.agents.driver import AgentProgram

# Codex has no method that lists them.
NATIVE_TOOLS = (
    "exec_command",
    "write_stdin",
    "apply_patch",
    "update_plan",
    "view_image",
    "web_search",
)


def price_of(model: str) -> Pricing | None:
    listed = find_profile("openai", model)
    return listed.pricing if listed else None


async def probe(program: AgentProgram) -> Offer | UnavailableRuntime:
    async with connected(program) as codex:
        config = (await codex.call("config/read"))["config"]
        state = await _if_known(codex, "account/read")
        account = state.get("account") or {}
        if state.get("requiresOpenaiAuth") and not account:
            return UnavailableRuntime("codex", "It is signed out.", SIGN_IN)
        metered = _is_metered(config, account)
        listed = (await _if_known(codex, "model/list")).get("data", [])
        entries = {entry["id"]: entry for entry in listed}
        default = config.get("model") or next((e["id"] for e in listed if e.get("isDefault")), None)
        names = dict.fromkeys(filter(None, [default, *entries]))
        models = tuple(_model(name, entries.get(name, {}), metered) for name in names)
        version = re.search(r"/(\S+)", codex.greeting.get("userAgent", ""))
        return Offer(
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


async def require_subscription(codex: CodexConnection, config: Json) -> None:
    """The sign-in or the provider can have changed since the probe."""
    if _is_metered(config, (await _if_known(codex, "account/read")).get("account") or {}):
        message = "Codex would no longer use its subscription, and may charge. Start Soba again."
        raise ModelError("auth", message)


def _is_metered(config: Json, account: Json) -> bool:
    return not (
        account.get("type") == "chatgpt"
        and "usage_based" not in str(account.get("planType"))
        and config.get("model_provider") in (None, "openai")
    )


async def _if_known(codex: CodexConnection, method: str) -> Json:
    """These can ask OpenAI's servers, and so fail without anything being wrong here."""
    try:
        return await codex.call(method)
    except CodexRpcError:
        return {}


def _model(name: str, entry: Json, metered: bool) -> OfferedModel:
    named = [
        get_path(level, "reasoningEffort") for level in entry.get("supportedReasoningEfforts", [])
    ]
    levels = known_efforts(named)
    listed = find_profile("openai", name)
    return OfferedModel(
        name,
        name=entry.get("displayName"),
        context_window=listed.context_window if listed else None,
        reasoning=ReasoningSupport("effort", levels) if levels else None,
        pricing=price_of(name) if metered else None,
    )
