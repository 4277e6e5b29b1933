"""Routes for the web pages of machine owners and of the hub's operator."""

import hmac
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote

import jinja2
import msgspec
import sqlalchemy as sa
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Match, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from soba.core import formatting
from soba.core.hub_protocol import Count, Name, SetDefaultModel
from soba.core.hub_responses import MachineInfo
from soba.core.text import escape_control_characters
from soba.engine.remote.tools import REPLY_TIMEOUT_SECONDS
from soba.hub import (
    accounts,
    completion_relay,
    dispatch,
    machine_leases,
    machines,
    page_data,
    runs,
    tickets,
)
from soba.hub.api import request_cancellation, revoke_machine
from soba.hub.errors import ApiError, not_found
from soba.hub.http import get_hub, read_body, validate
from soba.hub.tickets import TicketOwner

_COOKIE = "soba_session"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_MAX_FORM_BYTES = 16 << 10

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("soba.hub"), autoescape=True, undefined=jinja2.StrictUndefined
)
_templates.filters.update(
    dollars=formatting.dollars,
    tokens=formatting.tokens,
    verdict=formatting.verdict,
    escape_controls=escape_control_characters,
    time_ago=page_data.time_ago,
    with_name_flag=page_data.with_name_flag,
)
_templates.globals["answer_minutes"] = REPLY_TIMEOUT_SECONDS // 60

Form = dict[str, str]
PageHandler = Callable[[Request, TicketOwner, Form], Awaitable[Response]]


def _csrf_token(request: Request) -> str:
    """Return the token that a form must send back. Other sites cannot read its source cookie."""
    return accounts.sha256_hex(f"form {request.cookies.get(_COOKIE, '')}")


def _render(
    request: Request, name: str, viewer: TicketOwner | None, status: int = 200, **values: Any
) -> Response:
    text = _templates.get_template(f"{name}.html").render(
        viewer=viewer, token=_csrf_token(request), **values
    )
    return HTMLResponse(text, status, _HEADERS)


def _redirect(path: str) -> Response:
    return RedirectResponse(path, 303, _HEADERS)


def _signed_in_route(method: str, path: str, page: PageHandler) -> Route:
    """Build a route that requires a sign-in cookie, and a CSRF token for a POST."""

    async def handle(request: Request) -> Response:
        cookie = request.cookies.get(_COOKIE, "")
        db, viewer = get_hub(request).db, None
        try:
            viewer = await db.run(tickets.find_owner, "cookie", cookie, consume=False)
            if not viewer:
                raise ApiError(401, "", "You are not signed in. Ask your app for a sign-in link.")
            for value in request.path_params.values():
                validate(value, Name, "The address")
            form = dict(
                parse_qsl((await read_body(request, _MAX_FORM_BYTES)).decode(errors="replace"))
            )
            if method == "POST" and not hmac.compare_digest(
                form.get("token", "").encode(), _csrf_token(request).encode()
            ):
                raise ApiError(403, "", "That form has expired. Load its page again.")
            return await page(request, viewer, form)
        except ApiError as error:
            return _render(request, "message", viewer, error.status, message=str(error))

    return Route(path, handle, methods=[method])


async def _sign_in(request: Request) -> Response:
    def redeem_link(db: sa.Connection) -> str | None:
        viewer = tickets.find_owner(db, "link", request.path_params["token"], consume=True)
        return tickets.issue(db, "cookie", viewer) if viewer else None

    hub = get_hub(request)
    if request.method == "HEAD":  # a link checker must not use the link up
        return Response(headers=_HEADERS)
    if not (cookie := await hub.db.run(redeem_link)):
        return _render(request, "message", None, 403, message="This link is used or has expired.")
    response, secure = _redirect("/"), hub.options.url.startswith("https:")
    response.set_cookie(
        _COOKIE, cookie, tickets.LIFETIME_SECONDS["cookie"], secure=secure, httponly=True
    )
    return response


async def _sign_out(request: Request, viewer: TicketOwner, form: Form) -> Response:
    await get_hub(request).db.run(
        tickets.find_owner, "cookie", request.cookies[_COOKIE], consume=True
    )
    response = _redirect("/")
    response.delete_cookie(_COOKIE)
    return response


async def _home_page(request: Request, viewer: TicketOwner, form: Form) -> Response:
    db = get_hub(request).db
    if viewer.app_id is None:
        return _render(request, "operator", viewer, apps=await db.run(page_data.operator_page))
    return _render(request, "owner", viewer, **await db.run(page_data.owner_page, viewer))


async def _viewers_machine(request: Request, viewer: TicketOwner) -> MachineInfo:
    row = await get_hub(request).db.run(
        machines.find_owned, request.path_params["id"], viewer.app_id, viewer.user
    )
    return machines.describe(row)


async def _runtime_page(request: Request, viewer: TicketOwner, form: Form) -> Response:
    machine = await _viewers_machine(request, viewer)
    offer = next((one for one in machine.offers if one.id == request.path_params["runtime"]), None)
    if not offer:
        raise not_found("runtime on offer")
    if request.method != "POST":
        return _render(request, "runtime", viewer, machine=machine, offer=offer)
    # The choice is saved on the machine, and the operator may change only a shared one.
    hub = get_hub(request)
    connection = await hub.db.run(machine_leases.live_connection, machine.id)
    if (viewer.app_id is None and not machine.shared) or not connection:
        raise ApiError(409, "", "Only its owner can change this, while the machine is online.")
    message = SetDefaultModel(offer.id, form.get("model"))
    hub.bus.send(completion_relay.connection_subject(connection), msgspec.json.encode(message))
    return _redirect(f"/machines/{machine.id}/runtimes/{quote(offer.id, safe='')}")


async def _revoke_machine(request: Request, viewer: TicketOwner, form: Form) -> Response:
    await revoke_machine(get_hub(request), (await _viewers_machine(request, viewer)).id)
    return _redirect("/")


async def _revoke_key(request: Request, viewer: TicketOwner, form: Form) -> Response:
    if viewer.app_id is not None:
        raise not_found("page")
    await get_hub(request).db.run(accounts.revoke_key, request.path_params["id"])
    return _redirect("/")


async def _viewers_run(request: Request, viewer: TicketOwner) -> runs.RunRow:
    if viewer.app_id is None:  # the operator's pages show no user's content
        raise not_found("run")
    return await get_hub(request).db.run(
        runs.find, request.path_params["id"], viewer.app_id, viewer.user
    )


async def _run_page(request: Request, viewer: TicketOwner, form: Form) -> Response:
    run = await _viewers_run(request, viewer)
    return _render(request, "run", viewer, **await get_hub(request).db.run(page_data.run_page, run))


async def _cancel_run(request: Request, viewer: TicketOwner, form: Form) -> Response:
    hub, run = get_hub(request), await _viewers_run(request, viewer)
    await request_cancellation(hub, run.id, viewer.app_id)
    return _redirect(f"/runs/{run.id}")


async def _answer_question(request: Request, viewer: TicketOwner, form: Form) -> Response:
    hub, run = get_hub(request), await _viewers_run(request, viewer)
    # On a shared machine, the run's user is not the one whose answer counts.
    await hub.db.run(machines.find_owned, run.machine_id, viewer.app_id, viewer.user)
    seq, allowed = validate(form.get("seq"), Count, "The question"), form.get("answer") == "allow"
    await hub.db.run(dispatch.store_reply, run, "question", seq, allowed, form.get("reason", ""))
    hub.notify_changed([run])
    return _redirect(f"/runs/{run.id}")


async def _not_found_page(request: Request) -> Response:
    return _render(request, "message", None, 404, message="There is no such page.")


class _BrowserOnlyRoute(Route):
    """A route that matches only requests for HTML, so programs still get errors as JSON."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Match only if the request accepts HTML and is outside the API."""
        wants_page = "text/html" in Headers(scope=scope).get("accept", "")
        if wants_page and not scope["path"].startswith("/v1/"):
            return super().matches(scope)
        return Match.NONE, {}


ROUTES = [
    Route("/sign-in/{token}", _sign_in),
    _signed_in_route("POST", "/sign-out", _sign_out),
    _signed_in_route("GET", "/", _home_page),
    *(
        _signed_in_route(method, "/machines/{id}/runtimes/{runtime}", _runtime_page)
        for method in ("GET", "POST")
    ),
    _signed_in_route("POST", "/machines/{id}/revoke", _revoke_machine),
    _signed_in_route("POST", "/keys/{id}/revoke", _revoke_key),
    _signed_in_route("GET", "/runs/{id}", _run_page),
    _signed_in_route("POST", "/runs/{id}/cancel", _cancel_run),
    _signed_in_route("POST", "/runs/{id}/answer", _answer_question),
    Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    _BrowserOnlyRoute("/{rest:path}", _not_found_page),
]
