"""The table of the API's routes, from which both the router and the OpenAPI document are made."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import Count, Name, RouteRequest, ToolAnswer
from soba.core.offers import MatchResult, RejectedRuntime
from soba.core.version import __version__
from soba.hub import api, openai_api
from soba.hub.machines import Paired


class Operation(Struct, frozen=True):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    status: int = 200
    takes: Any = None
    gives: Any = None
    headers: dict[str, Any] = {}
    streams: bool = False
    keyless: bool = False


class Problem(Struct):
    message: str
    type: str
    code: str
    param: None = None
    passed_over: tuple[RejectedRuntime, ...] = ()


class Error(Struct):
    error: Problem


_WHO = {"Soba-User": Name, "Soba-Accept": str}
_JSON = dict[str, Any]

OPERATIONS = (
    Operation("POST", "/v1/users/{user}/link", api.link, gives=api.Link),
    Operation("GET", "/v1/users/{user}/machines", api.list_machines, gives=api.Machines),
    Operation("DELETE", "/v1/machines/{id}", api.delete_machine, 204),
    Operation("POST", "/v1/route", api.route, takes=RouteRequest, gives=MatchResult),
    Operation(
        "POST", "/v1/runs", api.create_run, 201, api.NewRun, api.RunState, {"Idempotency-Key": Name}
    ),
    Operation("GET", "/v1/runs/{id}", api.get_run, gives=api.RunState),
    Operation(
        "GET",
        "/v1/runs/{id}/events",
        api.run_events,
        headers={"Last-Event-ID": Count},
        streams=True,
    ),
    Operation("POST", "/v1/runs/{id}/cancel", api.cancel_run, gives=api.RunState),
    Operation("POST", "/v1/runs/{id}/tool-results", api.tool_results, 204, ToolAnswer),
    Operation("GET", "/v1/models", openai_api.list_models, gives=_JSON, headers=_WHO),
    Operation(
        "POST",
        "/v1/chat/completions",
        openai_api.chat_completions,
        200,
        openai_api.ChatRequest,
        _JSON,
        _WHO,
        streams=True,
    ),
    Operation("POST", "/v1/pair", api.pair, 201, api.Pairing, Paired, keyless=True),
    Operation("POST", "/v1/unpair", api.unpair, 204),
)


@functools.cache
def openapi() -> dict[str, Any]:
    kinds = [Error, Name, Count, str, *(k for o in OPERATIONS for k in (o.takes, o.gives) if k)]
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, found, strict=True))

    def json(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind]}} if kind else {}

    paths: dict[str, dict[str, Any]] = {}
    for one in OPERATIONS:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": schemas[Name]}
            for name in re.findall(r"{(\w+)}", one.path)
        ]
        parameters += [
            {"name": n, "in": "header", "schema": schemas[k]} for n, k in one.headers.items()
        ]
        content: dict[str, Any] = json(one.gives) | (
            {"text/event-stream": {}} if one.streams else {}
        )
        paths.setdefault(one.path, {})[one.method.lower()] = {
            "operationId": one.handler.__name__,
            "summary": inspect.getdoc(one.handler),
            "parameters": parameters,
            "security": [] if one.keyless else [{"key": []}],
            "responses": {
                str(one.status): {"description": "Done", "content": content},
                "default": {"description": "An error", "content": json(Error)},
            },
            **(
                {"requestBody": {"required": True, "content": json(one.takes)}} if one.takes else {}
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
