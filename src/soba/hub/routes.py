"""The table of API routes, from which both the router and the OpenAPI document are built."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import AppToolResult, Count, Name, RouteRequest
from soba.core.hub_responses import MachineList, PairingLink, RunList, RunState, UsageReport
from soba.core.offers import RuntimeMatchResult
from soba.core.stored_files import StoredFile
from soba.gateway.chat.checking import ChatCompletionRequest
from soba.gateway.embeddings.checking import EmbeddingsRequest
from soba.gateway.messages.checking import CountTokensRequest, MessagesRequest
from soba.gateway.responses.checking import ResponsesRequest
from soba.hub import account_api, api, kept_files, model_api, model_list, uploads
from soba.hub.event_pages import EventPage
from soba.hub.machines import PairMachineResponse


class ApiOperation(Struct, frozen=True):
    """One API route: its handler, and what the OpenAPI document says about it."""

    id: str
    """The public `operationId`. Generated clients name a method after it, so it never changes."""
    method: str
    path: str
    """In Starlette's syntax, where `{name:path}` is a parameter that may hold slashes."""
    handler: Callable[[Request], Awaitable[Response]]
    status: int = 200
    takes: Any = None
    """The type of the JSON request body, or `bytes` for a binary one."""
    gives: Any = None
    """The type of the JSON response, or `bytes` for a binary one."""
    headers: dict[str, Any] = {}
    streams: bool = False
    public: bool = False
    """Whether the route needs no bearer token."""
    query: dict[str, Any] = {}
    """The type of each query parameter."""
    required_query: tuple[str, ...] = ()
    """The names in `query` that cannot be left out."""
    starts_work: bool = False
    """Whether it starts a run or a completion, so that its errors count in the app's health."""


_USER_HEADERS = {"Soba-User": Name, "Soba-Accept": str}
_JSON_OBJECT = dict[str, Any]

OPERATIONS = (
    ApiOperation("link", "POST", "/v1/users/{user}/link", api.create_link, gives=PairingLink),
    ApiOperation(
        "list_machines",
        "GET",
        "/v1/users/{user}/machines",
        api.list_machines,
        gives=MachineList,
    ),
    ApiOperation("delete_user", "DELETE", "/v1/users/{user}", account_api.delete_user, 204),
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
        RunState,
        {"Idempotency-Key": Name},
        starts_work=True,
    ),
    ApiOperation(
        "list_runs",
        "GET",
        "/v1/runs",
        account_api.list_runs,
        gives=RunList,
        query=account_api.RUNS_QUERY,
    ),
    ApiOperation(
        "get_usage",
        "GET",
        "/v1/usage",
        account_api.get_usage,
        gives=UsageReport,
        query=account_api.USAGE_QUERY,
    ),
    ApiOperation("delete_run", "DELETE", "/v1/runs/{id}", account_api.delete_run, 204),
    ApiOperation("get_run", "GET", "/v1/runs/{id}", api.get_run, gives=RunState),
    ApiOperation(
        "run_events",
        "GET",
        "/v1/runs/{id}/events",
        api.stream_run_events,
        gives=EventPage,
        headers={"Last-Event-ID": Count},
        query={"after": Count},
        streams=True,
    ),
    ApiOperation(
        "read_file", "GET", "/v1/runs/{id}/files/{path:path}", kept_files.download_file, gives=bytes
    ),
    ApiOperation("cancel_run", "POST", "/v1/runs/{id}/cancel", api.cancel_run, gives=RunState),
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
        model_list.list_models,
        gives=_JSON_OBJECT,
        headers=_USER_HEADERS,
    ),
    ApiOperation(
        "get_model",
        "GET",
        "/v1/models/{id:path}",
        model_list.get_model,
        gives=_JSON_OBJECT,
        headers=_USER_HEADERS,
    ),
    ApiOperation(
        "chat_completions",
        "POST",
        "/v1/chat/completions",
        model_api.chat_completions,
        200,
        ChatCompletionRequest,
        _JSON_OBJECT,
        _USER_HEADERS,
        streams=True,
        starts_work=True,
    ),
    ApiOperation(
        "create_message",
        "POST",
        "/v1/messages",
        model_api.create_message,
        200,
        MessagesRequest,
        _JSON_OBJECT,
        _USER_HEADERS | {"anthropic-beta": str},
        streams=True,
        starts_work=True,
    ),
    ApiOperation(
        "count_message_tokens",
        "POST",
        "/v1/messages/count_tokens",
        model_api.count_message_tokens,
        takes=CountTokensRequest,
        gives=_JSON_OBJECT,
    ),
    ApiOperation(
        "create_response",
        "POST",
        "/v1/responses",
        model_api.create_response,
        200,
        ResponsesRequest,
        _JSON_OBJECT,
        _USER_HEADERS,
        streams=True,
        starts_work=True,
    ),
    ApiOperation(
        "create_embeddings",
        "POST",
        "/v1/embeddings",
        model_api.create_embeddings,
        200,
        EmbeddingsRequest,
        _JSON_OBJECT,
        _USER_HEADERS,
        starts_work=True,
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
    ApiOperation("upload_file", "POST", "/v1/files", uploads.upload_file, 201, bytes, StoredFile),
    ApiOperation("delete_upload", "DELETE", "/v1/files/{id}", uploads.delete_upload, 204),
    ApiOperation(
        "run_input", "GET", "/v1/runs/{id}/inputs/{number}", uploads.download_input, gives=bytes
    ),
    ApiOperation("unpair", "POST", "/v1/unpair", api.unpair_machine, 204),
)
