"""Dropping the optional parts of a request that an endpoint rejects."""

import re

from msgspec.structs import replace

from soba.config.settings import Compatibility
from soba.core.models import DefaultReasoning
from soba.models import error_wordings as wordings
from soba.models.errors import ProviderError
from soba.models.history.image_errors import lacks_vision
from soba.models.reasoning import with_lowest_reasoning
from soba.models.request_settings import RequestSettings


def lacks_responses_route(settings: RequestSettings, error: ProviderError) -> bool:
    """Whether `error` shows that an OpenAI-compatible endpoint has no `/responses` route."""
    no_route = error.status in (404, 405, 501) and "model" not in error.body_text
    return settings.may_lack_responses and no_route


def drop_rejected_option(
    settings: RequestSettings, error: ProviderError, has_images: bool
) -> tuple[RequestSettings, str, str] | None:
    """Return settings that avoid `error`, with a notice's code and message, or else None.

    Each fallback removes its own precondition, so none can apply twice.
    """
    body_text, model = error.body_text, settings.model
    if "-" in (name := model.lower().rpartition("/")[2]):
        body_text = body_text.replace(name, "")  # `kimi-k2-thinking` blames no option
    has_part_markers = settings.wire == "openai" and not settings.dialect.marks_tool_messages
    if has_part_markers and "cache_control" in body_text and "tool_result" in body_text:
        dialect = replace(settings.dialect, marks_tool_messages=True)
        message = f"{model} refuses a cache marker inside a tool's result, so it is moved."
        return replace(settings, dialect=dialect), "compatibility", message
    if lacks_responses_route(settings, error):
        message = "This endpoint has no Responses route, so Chat Completions is used."
        chat = replace(settings, wire="openai", output_schema_with_tools=False)
        return replace(chat, may_lack_responses=False), "wire", message
    if error.code == "rejected" and (adapted := _adapt_history(settings, error)):
        return adapted[0], "compatibility", adapted[1]
    takes_only_text = error.code == "rejected" and error.says(wordings.CONTENT_AS_LIST)
    if has_images and settings.vision and (takes_only_text or lacks_vision(error)):
        message = f"{model} refused an image, so it gets none in this session ({error})."
        return replace(settings, vision=False), "vision", message
    if error.code != "rejected":
        return None
    if settings.wire == "openai-responses":
        if settings.compact_threshold and re.search("context_management|compact", body_text):
            message = "This endpoint refuses server-side compaction, so it is left out."
            return replace(settings, compact_threshold=None), "compatibility", message
        if settings.reasoning_summary and re.search("reasoning.summar", body_text):
            message = "This account gets no summaries of reasoning, so none is shown."
            return replace(settings, reasoning_summary=False), "compatibility", message
    if settings.send_provider_state and re.search("encrypted.content", body_text):
        message = f"{model} has no encrypted reasoning, so none is asked for."
        return replace(settings, send_provider_state=False), "compatibility", message
    if settings.temperature is not None and "temperature" in body_text:
        message = f"{model} refuses a temperature, so it is left out."
        return replace(settings, temperature=None), "temperature", message
    if settings.reasoning != DefaultReasoning() and re.search("reasoning|think|effort", body_text):
        message = f"{model} rejected reasoning `{settings.reasoning}`, so it uses its default."
        return replace(settings, reasoning=DefaultReasoning()), "reasoning", message
    if settings.thinks_by_default and re.search("thinking|adaptive", body_text):
        message = f"{model} refuses a request for summaries of reasoning, so none may be shown."
        return replace(settings, thinks_by_default=False), "compatibility", message
    if settings.wire == "openai":
        wants_field = "max_completion_tokens" in body_text and not error.says(wordings.OUTPUT_LIMIT)
        if wants_field and not settings.dialect.completion_limit:
            dialect = replace(settings.dialect, completion_limit=True)
            learned, advice = _learn(settings, "prefer_max_completion_tokens")
            message = f"{model} wants `max_completion_tokens`, so that is sent. {advice}"
            return replace(learned, dialect=dialect), "compatibility", message
        if settings.stream_usage and re.search("stream_options|include_usage", body_text):
            message = f"{model} refuses `stream_options`, so its usage may be unknown."
            return replace(settings, stream_usage=False), "compatibility", message
    return None


def _adapt_history(
    settings: RequestSettings, error: ProviderError
) -> tuple[RequestSettings, str] | None:
    """Return settings that send the history in a form that avoids `error`, with a message."""
    model, features = settings.model, settings.compatibility
    if "strict_role_order" not in features and error.says(wordings.ROLE_ORDER):
        learned, advice = _learn(settings, "strict_role_order")
        return learned, f"{model} needs roles to alternate, so messages are sent that way. {advice}"
    if "cache_markers" in features and error.says(wordings.CACHE_MARKERS):
        return replace(settings, compatibility=features - {"cache_markers"}), (
            f"{model} refuses cache markers, so they are left out. "
            "If its `compatibility` has `cache_markers`, remove that."
        )
    if not settings.short_call_ids and error.says(wordings.CALL_ID_FORM):
        message = f"{model} refuses the id of an earlier tool call, so shorter ids are sent."
        return replace(settings, short_call_ids=True), message
    if settings.send_provider_state and error.says(wordings.RETURNED_REASONING):
        message = f"{model} does not take its earlier reasoning back, so that is left out."
        return replace(settings, send_provider_state=False), message
    return None


def _learn(settings: RequestSettings, feature: Compatibility) -> tuple[RequestSettings, str]:
    """Return `settings` with a compatibility feature, and advice on making that permanent."""
    advice = f"To start that way, add `{feature}` to its `compatibility`."
    return replace(settings, compatibility=settings.compatibility | {feature}), advice


def drop_for_lowest_reasoning(
    settings: RequestSettings, error: ProviderError, has_images: bool
) -> tuple[RequestSettings, str, str] | None:
    """Do as `drop_rejected_option` does, after a request that used the lowest reasoning.

    The reasoning in `settings` was not sent, so it is kept.
    """
    sent = with_lowest_reasoning(settings)
    if not (fallback := drop_rejected_option(sent, error, has_images)):
        return None
    fixed, code, message = fallback
    if fixed.reasoning != sent.reasoning:
        message = (
            f"{settings.model} rejected reasoning `{sent.reasoning}`, "
            "so it writes compaction notes with its default."
        )
        return replace(settings, reasoning_support=None), code, message
    temperature = settings.temperature if fixed.temperature == sent.temperature else None
    return replace(fixed, reasoning=settings.reasoning, temperature=temperature), code, message
