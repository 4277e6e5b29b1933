"""When a request carries its output schema in the wire's own field, and what if that is refused."""

from typing import Any

from msgspec.structs import replace

from soba.core.output_spec import NativeSchema
from soba.core.protocols import ModelRequest
from soba.models.errors import ProviderError
from soba.models.request_settings import RequestSettings

_NAMES_THE_FIELD = (
    r"response_?format|response_?schema|response mime type|json_schema|json mode|text\.format"
    r"|output_config\.format|output.format|structured.output|grammar|guided.(decoding|json)"
    r"|schema in format|invalid format"
)


def with_usable_output_schema(request: ModelRequest, settings: RequestSettings) -> ModelRequest:
    """Return `request`, without its output schema if that would be refused or would do harm."""
    if not (native := request.output_schema):
        return request
    # Most servers apply the schema as a grammar from the first token on. The model could then
    # call no tool, and would make up its answer.
    blocks_tools = request.tools and not (settings.output_schema_with_tools or request.answer_only)
    is_unsupported = settings.wire == "anthropic" and (native.is_recursive or not native.strict)
    if blocks_tools or is_unsupported or native == settings.rejected_output_schema:
        return replace(request, output_schema=None)
    return request


def openai_format(native: NativeSchema) -> dict[str, Any]:
    """The fields of a `json_schema` format, which Chat Completions and Responses share."""
    return {
        "name": "output",
        "schema": native.strict or native.schema,
        "strict": bool(native.strict),
    }


def blames_output_schema(error: ProviderError) -> bool:
    """Whether an error names the field that holds the output schema, or its grammar."""
    return error.code in ("rejected", "server") and error.says(_NAMES_THE_FIELD)


def drop_output_schema(
    settings: RequestSettings, error: ProviderError, native: NativeSchema
) -> tuple[RequestSettings, str, str]:
    """Return settings that leave this schema out, with a notice's code and message."""
    message = (
        f"{settings.model} refused a request with the output schema, "
        f"so that is only asked for in words ({error})."
    )
    return replace(settings, rejected_output_schema=native), "output_format", message
