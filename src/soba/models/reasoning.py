"""Resolving the reasoning that the user requested into what a model and its wire accept."""

from typing import get_args

from msgspec.structs import replace

from soba.config.settings import WireName
from soba.core.events import Notice
from soba.core.models import (
    DefaultReasoning,
    Effort,
    Reasoning,
    ReasoningBudget,
    ReasoningEffort,
    ReasoningSupport,
    ReasoningToggle,
)
from soba.models.request_settings import ProviderDialect, RequestSettings

# The kinds of reasoning request for which a wire, or a Chat Completions dialect, has no field.
_UNSUPPORTED_KINDS: dict[str, tuple[type, ...]] = {
    "openai-responses": (ReasoningBudget, ReasoningToggle),
    "ollama": (ReasoningBudget,),
    "openai_chat": (ReasoningBudget, ReasoningToggle),
    "deepseek": (ReasoningBudget,),
    "kimi": (ReasoningBudget,),
    "together": (ReasoningBudget,),
}
_MIN_BUDGET = 1024
"""Anthropic's minimum thinking budget, and the least that a budget must leave for the answer."""


def supported_choices(support: ReasoningSupport | None) -> list[Reasoning]:
    """List the reasoning settings that a model accepts, default first and budgets left out."""
    choices: list[Reasoning] = [DefaultReasoning()]
    if support:
        choices += map(ReasoningEffort, support.supported_efforts)
        if support.control == "toggle" or support.supports_toggle:
            choices += [ReasoningToggle(True), ReasoningToggle(False)]
    return choices


def takes_budget(support: ReasoningSupport | None) -> bool:
    """Whether the model accepts a reasoning budget in tokens."""
    return support is not None and (support.control == "budget" or support.supports_budget)


def control_names(support: ReasoningSupport | None) -> list[str]:
    """List the short names of the reasoning settings that a model accepts, besides `default`."""
    names = [str(choice) for choice in supported_choices(support)[1:]]
    if takes_budget(support):
        names.append("budget")
    return names


def unsupported_reason(requested: Reasoning, support: ReasoningSupport | None) -> str:
    """Explain why a model does not accept `requested`, or return "" if it does."""
    if requested in supported_choices(support) or (
        isinstance(requested, ReasoningBudget) and takes_budget(support)
    ):
        return ""
    names = ", ".join(control_names(support))
    return f"the model declares {f'only {names}' if names else 'no reasoning control'}"


def fallback_notice(requested: Reasoning, reason: str) -> Notice:
    """Build the warning that the provider's default reasoning replaces `requested`."""
    message = f"Reasoning is the provider's default, not `{requested}`: {reason}."
    return Notice(code="reasoning", message=message, level="warning")


def resolve_reasoning(
    requested: Reasoning, support: ReasoningSupport | None, wire: WireName, dialect: ProviderDialect
) -> tuple[Reasoning, str]:
    """Return the reasoning to send, and the reason if it is not what was requested.

    The fallback is always the provider's default, never a nearby level.
    """
    if reason := unsupported_reason(requested, support):
        return DefaultReasoning(), reason
    transport = dialect.transport if wire == "openai" else wire
    if isinstance(requested, _UNSUPPORTED_KINDS.get(transport, ())):
        return DefaultReasoning(), f"`{transport}` has no field for it"
    return requested, ""


def with_lowest_reasoning(settings: RequestSettings) -> RequestSettings:
    """Return `settings` with the least reasoning that the model declares and the wire can express.

    If there is none, no reasoning is requested.
    """
    wire, dialect, current = settings.wire, settings.dialect, settings.reasoning
    rising: list[Reasoning] = [ReasoningToggle(False), *map(ReasoningEffort, get_args(Effort))]
    if isinstance(current, ReasoningBudget):
        rising.append(ReasoningBudget(min(current.max_tokens, _MIN_BUDGET)))
    elif wire != "anthropic":  # there, a budget would turn on thinking that is off
        rising.append(ReasoningBudget(_MIN_BUDGET))
    accepted = (
        choice
        for choice in rising
        if not resolve_reasoning(choice, settings.reasoning_support, wire, dialect)[1]
    )
    lowest = next(accepted, DefaultReasoning())
    temperature = None if refuses_temperature(lowest, wire, dialect) else settings.temperature
    return replace(settings, reasoning=lowest, temperature=temperature)


def budget_exceeds_output(budget: ReasoningBudget, output: int) -> bool:
    """Whether the output limit, which covers reasoning too, leaves too little for the answer."""
    return output < budget.max_tokens + _MIN_BUDGET


def least_output_limit(sent: Reasoning) -> int:
    """The lowest output limit that `with_output_limit` can fit this reasoning into."""
    if isinstance(sent, ReasoningBudget):
        return min(sent.max_tokens, _MIN_BUDGET) + _MIN_BUDGET
    return 1


def with_output_limit(settings: RequestSettings, limit: int) -> RequestSettings:
    """Return `settings` with at most this output limit, and any reasoning budget kept under it."""
    if limit >= settings.max_output:
        return settings
    sent = settings.reasoning
    if isinstance(sent, ReasoningBudget) and budget_exceeds_output(sent, limit):
        sent = ReasoningBudget(limit - _MIN_BUDGET)
    return replace(settings, max_output=limit, reasoning=sent)


def budget_error(sent: Reasoning, output: int, wire: WireName) -> str:
    """Explain why the wire would reject this budget with this output limit, or return ""."""
    if wire != "anthropic" or not isinstance(sent, ReasoningBudget):
        return ""
    if sent.max_tokens < _MIN_BUDGET or budget_exceeds_output(sent, output):
        return f"a budget must be at least {_MIN_BUDGET}, and that much under the limit, {output}"
    return ""


def refuses_temperature(sent: Reasoning, wire: WireName, dialect: ProviderDialect) -> bool:
    """Whether a request with this reasoning, wire and dialect must omit the temperature."""
    thinks = sent not in (DefaultReasoning(), ReasoningToggle(False), ReasoningEffort("none"))
    return dialect.fixed_sampling or (wire == "anthropic" and thinks)
