"""Refusing a request whose output schema is a bad one."""

from soba.core.errors import ConfigError
from soba.core.hub_protocol import RouteRequest
from soba.hub.errors import ApiError


async def require_valid_output_schema(request: RouteRequest) -> None:
    """Fail with 400 if the request has an output schema that no run could use."""
    if request.output_schema is None:
        return
    from soba.engine.output.schema_process import check_foreign_schema

    try:
        await check_foreign_schema(request.output_schema)
    except ConfigError as error:
        raise ApiError(400, "invalid_request", str(error)) from error
