"""Matching the reasoning that an app asks for to the control that a model has.

A level is never swapped for another. What a model cannot take becomes its default.
"""

from soba.core.models import (
    DefaultReasoning,
    Reasoning,
    ReasoningBudget,
    ReasoningEffort,
    ReasoningSupport,
    ReasoningToggle,
)
from soba.models.errors import ProviderError
from soba.models.reasoning import least_output_limit, resolve_reasoning
from soba.models.request_settings import RequestSettings

REASONING_OFF = (ReasoningToggle(False), ReasoningEffort("none"))
_LEAST_ANTHROPIC_BUDGET = 1024
_OLLAMA_LEVELS = ReasoningSupport("effort", ("low", "medium", "high"), supports_toggle=True)


def choose_reasoning(
    wanted: Reasoning, support: ReasoningSupport | None, settings: RequestSettings
) -> Reasoning:
    """Return the reasoning to send. If the model's control is unknown, the provider judges it."""
    forms: list[Reasoning] = [wanted]
    if wanted in REASONING_OFF:
        forms += REASONING_OFF
    elif isinstance(wanted, ReasoningBudget):
        forms.append(ReasoningToggle(True))
    if settings.wire == "ollama" and support and support.control == "toggle":
        support = _OLLAMA_LEVELS  # Ollama's listing may not say whether a model has levels
    elif not support:
        efforts = tuple(form.effort for form in forms if isinstance(form, ReasoningEffort))
        support = ReasoningSupport("effort", efforts, supports_budget=True, supports_toggle=True)
    for form in forms:
        if not resolve_reasoning(form, support, settings.wire, settings.dialect)[1]:
            return form
    return DefaultReasoning()


def fit_budget(reasoning: Reasoning, limit: int, settings: RequestSettings) -> Reasoning:
    """Keep a budget under the output limit, which covers the reasoning too."""
    if not isinstance(reasoning, ReasoningBudget):
        return reasoning
    if reasoning.max_tokens >= limit:
        if limit < least_output_limit(reasoning):
            return DefaultReasoning()
        reasoning = ReasoningBudget(limit - _LEAST_ANTHROPIC_BUDGET)
    is_too_low = settings.wire == "anthropic" and reasoning.max_tokens < _LEAST_ANTHROPIC_BUDGET
    return DefaultReasoning() if is_too_low else reasoning


def blames_reasoning(error: ProviderError) -> bool:
    """Whether a refusal names one of the fields that request reasoning."""
    return error.says("reasoning|think|effort|chat_template_kwargs")
