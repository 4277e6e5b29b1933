"""Builds the OpenAPI document that the hub serves at `/openapi.json`."""

import functools
import inspect
import re
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.hub_protocol import Name
from soba.core.offers import RejectedRuntime
from soba.core.version import __version__
from soba.hub.routes import OPERATIONS

_REF_PREFIX = "#/components/schemas/"

# Generated clients name their types after the components, so a released name never changes.
# Each key is a class whose name differs from its component's.
_COMPONENT_NAMES = {
    "AppToolResult": "ToolAnswer",
    "ChatCompletionRequest": "ChatRequest",
    "CreateRunRequest": "NewRun",
    "ErrorDetail": "Problem",
    "ErrorResponse": "Error",
    "MachineInfo": "Machine",
    "MachineList": "Machines",
    "PairMachineRequest": "Pairing",
    "PairMachineResponse": "Paired",
    "PairingLink": "Link",
    "PriceTier": "Tier",
    "ReceiptCheck": "Check",
    "RejectedRuntime": "PassedOver",
    "RuntimeChoice": "Choice",
    "RuntimeMatchResult": "Route",
    "RuntimeOffer": "Offer",
    "UnavailableRuntime": "Withheld",
}


class ErrorDetail(Struct):
    """What went wrong, in OpenAI's error format."""

    message: str
    type: str
    code: str
    param: None = None
    passed_over: tuple[RejectedRuntime, ...] = ()


class ErrorResponse(Struct):
    """The body of every error response."""

    error: ErrorDetail


@functools.cache
def build_openapi_document() -> dict[str, Any]:
    """Describe every API route, and the types that it uses, in OpenAPI 3.1."""
    used = (
        k for o in OPERATIONS for k in (o.takes, o.gives, *o.headers.values(), *o.query.values())
    )
    schemas, components = _schemas_with_public_names(
        [ErrorResponse, Name, str, *filter(None, used)]
    )

    def json_content(kind: Any) -> dict[str, Any]:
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
        content: dict[str, Any] = json_content(operation.gives) | (
            {"text/event-stream": {}} if operation.streams else {}
        )
        paths.setdefault(operation.path.replace(":path}", "}"), {})[operation.method.lower()] = {
            "operationId": operation.id,
            "summary": inspect.getdoc(operation.handler),
            "parameters": parameters,
            "security": [] if operation.public else [{"key": []}],
            "responses": {
                str(operation.status): {"description": "Done", "content": content},
                "default": {"description": "An error", "content": json_content(ErrorResponse)},
            },
            **(
                {"requestBody": {"required": True, "content": json_content(operation.takes)}}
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


def _schemas_with_public_names(kinds: list[Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Return each type's JSON schema, and the components that those schemas refer to."""
    schemas, by_class = msgspec.json.schema_components(kinds, ref_template="{name}")
    components = {
        _component_name(name): _resolve_refs(schema) | {"title": _component_name(name)}
        for name, schema in by_class.items()
    }
    return dict(zip(kinds, map(_resolve_refs, schemas), strict=True)), components


def _component_name(class_name: str) -> str:
    return _COMPONENT_NAMES.get(class_name, class_name)


def _resolve_refs(node: Any) -> Any:
    """Copy part of a schema, turning the class name in each `$ref` into its component's path."""
    if isinstance(node, list):
        return [_resolve_refs(item) for item in node]
    if isinstance(node, dict):
        return {
            key: _REF_PREFIX + _component_name(value) if key == "$ref" else _resolve_refs(value)
            for key, value in node.items()
        }
    return node
