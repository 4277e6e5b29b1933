"""Builds the OpenAPI document that the hub serves at `/openapi.json`."""

import functools
import inspect
import re
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from soba.core.hub_protocol import Name
from soba.core.offers import RejectedRuntime
from soba.core.version import __version__
from soba.hub.openapi_schemas import EVENT_SCHEMA, build_schemas
from soba.hub.routes import OPERATIONS


class ErrorDetail(Struct):
    """What went wrong, in OpenAI's error format."""

    message: str
    type: str
    code: str
    # It is always null, but openapi-fetch drops a field that can only be null from its types.
    param: str | None = None
    passed_over: tuple[RejectedRuntime, ...] | UnsetType = UNSET


class ErrorResponse(Struct):
    """The body of every error response."""

    error: ErrorDetail


@functools.cache
def build_openapi_document() -> dict[str, Any]:
    """Describe every API route, and the types that it uses, in OpenAPI 3.1."""
    received = (k for o in OPERATIONS for k in (o.takes, *o.headers.values(), *o.query.values()))
    schemas, components = build_schemas(
        [Name, str, *filter(None, received)],
        [ErrorResponse, *(operation.gives for operation in OPERATIONS if operation.gives)],
    )

    def content_of(kind: Any) -> dict[str, Any]:
        if kind is bytes:
            return {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        return {"application/json": {"schema": schemas[kind]}} if kind else {}

    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        parameters = [
            {"name": n, "in": "path", "required": True, "schema": schemas[str if slashes else Name]}
            for n, slashes in re.findall(r"{(\w+)(:path)?}", operation.path)
        ]
        parameters += [
            {
                "name": n,
                "in": "query",
                "required": n in operation.required_query,
                "schema": schemas[k],
            }
            for n, k in operation.query.items()
        ]
        parameters += [
            {"name": n, "in": "header", "schema": schemas[k]} for n, k in operation.headers.items()
        ]
        content = content_of(operation.gives)
        if operation.streams:
            # OpenAPI 3.1 cannot describe a stream, so by convention the schema is one `data`'s.
            is_run = operation.id == "run_events"
            content["text/event-stream"] = {"schema": EVENT_SCHEMA} if is_run else {}
        paths.setdefault(operation.path.replace(":path}", "}"), {})[operation.method.lower()] = {
            "operationId": operation.id,
            "summary": inspect.getdoc(operation.handler),
            "parameters": parameters,
            "security": [] if operation.public else [{"key": []}],
            "responses": {
                str(operation.status): {"description": "Done", "content": content},
                "default": {"description": "An error", "content": content_of(ErrorResponse)},
            },
            **(
                {"requestBody": {"required": True, "content": content_of(operation.takes)}}
                if operation.takes
                else {}
            ),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Soba hub", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
