"""The table of API routes, from which both the router and the OpenAPI document are built."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import AppToolResult, Count, Name, RouteRequest
from soba.core.offers import RuntimeMatchResult
from soba.hub import api, kept_files, openai_api
from soba.hub.machines import PairMachineResponse


class ApiOperation(Struct, frozen=True):
    """One API route: its handler, and what the OpenAPI document says about it."""

    id: str
    """The public `operationId`. Generated clients name a method after it, so it never changes."""
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    status: int = 200
    takes: Any = None
    """The type of the request body."""
    gives: Any = None
    """The type of the JSON response."""
    headers: dict[str, Any] = {}
    streams: bool = False
    public: bool = False
    """Whether the route needs no bearer token."""


_USER_HEADERS = {"Soba-User": Name, "Soba-Accept": str}
_JSON_OBJECT = dict[str, Any]

OPERATIONS = (
    ApiOperation("link", "POST", "/v1/users/{user}/link", api.create_link, gives=api.PairingLink),
    ApiOperation(
        "list_machines",
        "GET",
        "/v1/users/{user}/machines",
        api.list_machines,
        gives=api.MachineList,
    ),
    ApiOperation("delete_machine", "DELETE", "/v1/machines/{id}", api.delete_machine, 204),
    ApiOperation(
        "route",
        "POST",
        "/v1/route",
        api.explain_route,
        takes=RouteRequest,
        gives=RuntimeMatchResult,
    ),
    ApiOperation(
        "create_run",
        "POST",
        "/v1/runs",
        api.create_run,
        201,
        api.CreateRunRequest,
        api.RunState,
        {"Idempotency-Key": Name},
    ),
    ApiOperation("get_run", "GET", "/v1/runs/{id}", api.get_run, gives=api.RunState),
    ApiOperation(
        "run_events",
        "GET",
        "/v1/runs/{id}/events",
        api.stream_run_events,
        headers={"Last-Event-ID": Count},
        streams=True,
    ),
    ApiOperation(
        "read_file", "GET", "/v1/runs/{id}/files/{path:path}", kept_files.download_file, gives=bytes
    ),
    ApiOperation("cancel_run", "POST", "/v1/runs/{id}/cancel", api.cancel_run, gives=api.RunState),
    ApiOperation(
        "tool_results",
        "POST",
        "/v1/runs/{id}/tool-results",
        api.submit_tool_result,
        204,
        AppToolResult,
    ),
    ApiOperation(
        "list_models",
        "GET",
        "/v1/models",
        openai_api.list_models,
        gives=_JSON_OBJECT,
        headers=_USER_HEADERS,
    ),
    ApiOperation(
        "chat_completions",
        "POST",
        "/v1/chat/completions",
        openai_api.chat_completions,
        200,
        openai_api.ChatCompletionRequest,
        _JSON_OBJECT,
        _USER_HEADERS,
        streams=True,
    ),
    ApiOperation(
        "pair",
        "POST",
        "/v1/pair",
        api.pair_machine,
        201,
        api.PairMachineRequest,
        PairMachineResponse,
        public=True,
    ),
    ApiOperation("unpair", "POST", "/v1/unpair", api.unpair_machine, 204),
)
