"""Handlers for listing an app's runs and usage, and for erasing a run or a user.

The docstrings of the handlers are published in the OpenAPI document.
"""

import datetime
from typing import Annotated, Any

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import Id, Name
from soba.hub import erasure, run_list, usage
from soba.hub.api import revoke_machine
from soba.hub.errors import ApiError
from soba.hub.http import authenticate_request, get_hub, json_response, validate
from soba.hub.runs import RunRow
from soba.hub.state import Hub

RUNS_QUERY = {
    "user": Name,
    "state": run_list.State,
    "after": Id,
    "limit": Annotated[int, Meta(ge=1, le=100)],
}
USAGE_QUERY = {"user": Name, "since": datetime.date, "until": datetime.date}

_DEFAULT_LIMIT = 20


async def list_runs(request: Request) -> Response:
    """The app's runs, the newest first, or only those of one `user` or in one `state`."""
    caller, query = await authenticate_request(request), _read_query(request, RUNS_QUERY)
    query["limit"] = query["limit"] or _DEFAULT_LIMIT
    return json_response(await get_hub(request).db.run(run_list.read_page, caller.app_id, **query))


async def get_usage(request: Request) -> Response:
    """Requests, tokens and cost by day, cost class and model, of one `user` or of all."""
    caller, query = await authenticate_request(request), _read_query(request, USAGE_QUERY)
    return json_response(await get_hub(request).db.run(usage.report, caller.app_id, **query))


async def delete_run(request: Request) -> Response:
    """Erase a run's content, and cancel it if it has not ended. Its spending is kept."""
    hub, caller = get_hub(request), await authenticate_request(request)
    run_id = validate(request.path_params["id"], Name, "`id`")
    _announce(hub, await hub.db.run(erasure.erase_run, run_id, caller.app_id))
    await hub.db.overwrite_deleted()
    return Response(status_code=204)


async def delete_user(request: Request) -> Response:
    """Erase a user's runs and sessions, unpair their machines and sign them out.

    Their spending is kept, and still counts against their budget.
    """
    hub, caller = get_hub(request), await authenticate_request(request)
    owner = caller.app_id, _user_to_delete(request)
    machine_ids = await hub.db.run(erasure.sign_out_user, *owner)
    # The runs go first, as those of a revoked machine would move to another.
    until = None
    while True:
        cancelled, until = await hub.db.run(erasure.erase_user_runs, *owner, until)
        _announce(hub, cancelled)
        if until is None:
            break
    await hub.db.run(erasure.delete_user_sessions, *owner)
    for machine_id in machine_ids:
        await revoke_machine(hub, machine_id)
    await hub.db.overwrite_deleted()
    return Response(status_code=204)


def _announce(hub: Hub, cancelled: list[RunRow]) -> None:
    hub.notify_changed(cancelled)
    hub.count_finished(cancelled)


def _user_to_delete(request: Request) -> str:
    if request.scope["raw_path"].removeprefix(b"/v1/users/").endswith((b"/machines", b"/link")):
        message = "This route takes no DELETE. In a user's id, write a slash as %2F."
        raise ApiError(405, "method_not_allowed", message)
    return str(validate(request.path_params["user"], Name, "`user`"))


def _read_query(request: Request, kinds: dict[str, Any]) -> dict[str, Any]:
    """Return each parameter's value, or None. Fails with 400.

    A `user` that is mistyped, empty or repeated is refused, so that it never shows other users.
    """
    values: dict[str, Any] = dict.fromkeys(kinds)
    for name, text in request.query_params.multi_items():
        if name not in kinds or values[name] is not None:
            message = f"`{name}` is unknown or repeated. The parameters are {', '.join(kinds)}."
            raise ApiError(400, "invalid_request", message)
        if text or name == "user":
            values[name] = validate(text, kinds[name], f"`{name}`")
    return values
