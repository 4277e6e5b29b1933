"""From the reasoning that the user requested to what is sent."""

from soba.config.settings import WireName
from soba.core.events import Notice
from soba.core.models import (
    Budget,
    EffortLevel,
    ProviderDefault,
    Reasoning,
    ReasoningSupport,
    Toggle,
)
from soba.models.request_settings import Dialect

# The kinds of request that have no field, on a wire or on a vendor's Chat Completions.
_NOT_CARRIED: dict[str, tuple[type, ...]] = {
    "openai-responses": (Budget, Toggle),
    "ollama": (Budget,),
    "openai_chat": (Budget, Toggle),
    "deepseek": (Budget,),
    "kimi": (Budget,),
}
_LEAST_BUDGET = 1024
"""Anthropic's minimum. It is also the least that a budget must leave for the answer."""


def supported_choices(support: ReasoningSupport | None) -> list[Reasoning]:
    """Every request that a model takes, budgets aside, starting with the provider's default."""
    choices: list[Reasoning] = [ProviderDefault()]
    if support:
        choices += map(EffortLevel, support.supported_efforts)
        if support.control == "toggle" or support.supports_toggle:
            choices += [Toggle(True), Toggle(False)]
    return choices


def takes_budget(support: ReasoningSupport | None) -> bool:
    return support is not None and (support.control == "budget" or support.supports_budget)


def controls(support: ReasoningSupport | None) -> list[str]:
    """The short forms that a model takes besides `default`."""
    return [*map(str, supported_choices(support)[1:]), *["budget"] * takes_budget(support)]


def unsupported_reason(requested: Reasoning, support: ReasoningSupport | None) -> str:
    """Why a model does not take a request, or nothing if it does."""
    if requested in supported_choices(support) or (
        isinstance(requested, Budget) and takes_budget(support)
    ):
        return ""
    names = ", ".join(controls(support))
    return f"the model declares {f'only {names}' if names else 'no reasoning control'}"


def fallback_notice(requested: Reasoning, reason: str) -> Notice:
    message = f"Reasoning is the provider's default, not `{requested}`: {reason}."
    return Notice(code="reasoning", message=message, level="warning")


def effective(
    requested: Reasoning, support: ReasoningSupport | None, wire: WireName, dialect: Dialect
) -> tuple[Reasoning, str]:
    """What to send, and the reason if it is not what was requested. It is never a nearby level."""
    if reason := unsupported_reason(requested, support):
        return ProviderDefault(), reason
    carrier = dialect.transport if wire == "openai" else wire
    if isinstance(requested, _NOT_CARRIED.get(carrier, ())):
        return ProviderDefault(), f"`{carrier}` has no field for it"
    return requested, ""


def budget_exceeds_output(budget: Budget, output: int) -> bool:
    """Whether an output limit, which covers both, leaves too little for the answer."""
    return output < budget.max_tokens + _LEAST_BUDGET


def budget_error(sent: Reasoning, output: int, wire: WireName) -> str:
    """Why the wire would refuse a budget beside this output limit, if it would."""
    if wire != "anthropic" or not isinstance(sent, Budget):
        return ""
    if sent.max_tokens < _LEAST_BUDGET or budget_exceeds_output(sent, output):
        return f"a budget must be at least {_LEAST_BUDGET}, and that much under the limit, {output}"
    return ""


def refuses_temperature(sent: Reasoning, wire: WireName, dialect: Dialect) -> bool:
    thinks = sent not in (ProviderDefault(), Toggle(False), EffortLevel("none"))
    return dialect.fixed_sampling or (wire == "anthropic" and thinks)
