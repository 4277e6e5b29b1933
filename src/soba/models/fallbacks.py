"""Optional parts of a request that are given up, once, when an endpoint rejects them."""

import re

from msgspec.structs import replace

from soba.core.models import ProviderDefault
from soba.models.errors import ProviderError
from soba.models.request_settings import RequestSettings


def lacks_responses(target: RequestSettings, refused: ProviderError) -> bool:
    no_route = refused.status in (404, 405, 501) and "model" not in refused.said
    return target.may_lack_responses and no_route


def drop_rejected_option(
    target: RequestSettings, refused: ProviderError, has_images: bool
) -> tuple[RequestSettings, str, str] | None:
    """A target that avoids what was `refused`, with a notice's code and message, if there is one.

    Each concession removes its own precondition, so none can be made twice.
    """
    said, model = refused.said, target.model
    if lacks_responses(target, refused):
        message = "This endpoint has no Responses route, so Chat Completions is used."
        return replace(target, wire="openai", may_lack_responses=False), "wire", message
    # Servers without an image encoder variously answer 400, 404 and 500.
    blind = (
        refused.code in ("rejected", "not_found", "server")
        and refused.status <= 500
        and re.search("(?<![a-z])(image|vision|multimodal)", said)
    )
    if has_images and target.vision and blind:
        message = f"{model} refused an image, so it gets none in this session ({refused})."
        return replace(target, vision=False), "vision", message
    if refused.code != "rejected":
        return None
    if target.wire == "openai-responses":
        if target.compact_threshold and re.search("context_management|compact", said):
            message = "This endpoint refuses server-side compaction, so it is left out."
            return replace(target, compact_threshold=None), "compatibility", message
        if target.reasoning_summary and re.search("reasoning.summar", said):
            message = "This account gets no summaries of reasoning, so none is shown."
            return replace(target, reasoning_summary=False), "compatibility", message
    # As when a session goes on under another account, for which the reasoning was not sealed.
    if target.echoes and re.search("encrypted.content|invalid `?signature", said):
        message = f"{model} refuses its earlier reasoning, so that is left out."
        return replace(target, echoes=False), "compatibility", message
    if target.temperature is not None and "temperature" in said:
        message = f"{model} refuses a temperature, so it is left out."
        return replace(target, temperature=None), "temperature", message
    if target.reasoning != ProviderDefault() and re.search("reasoning|think|effort", said):
        message = f"{model} rejected reasoning `{target.reasoning}`, so it uses its default."
        return replace(target, reasoning=ProviderDefault()), "reasoning", message
    if target.wire == "openai":
        if not target.dialect.completion_limit and "max_completion_tokens" in said:
            dialect = replace(target.dialect, completion_limit=True)
            message = f"{model} wants `max_completion_tokens`, so that is sent."
            return replace(target, dialect=dialect), "compatibility", message
        if target.stream_usage and re.search("stream_options|include_usage", said):
            message = f"{model} refuses `stream_options`, so its usage may be unknown."
            return replace(target, stream_usage=False), "compatibility", message
    return None
