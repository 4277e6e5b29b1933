"""The Soba app: pages for a machine's owner, and for the hub's operator."""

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
from soba.core.text import escape_control_characters
from soba.engine.remote.tools import ANSWER_SECONDS
from soba.hub import accounts, dispatch, machines, relay, runs, views
from soba.hub.accounts import Holder
from soba.hub.api import revoke_machine
from soba.hub.errors import ApiError, not_found
from soba.hub.http import checked, hub_of, read

_COOKIE = "soba_session"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_FORM_BYTES = 16 << 10

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("soba.hub"), autoescape=True, undefined=jinja2.StrictUndefined
)
_templates.filters.update(
    dollars=formatting.dollars,
    tokens=formatting.tokens,
    spelled=escape_control_characters,
    ago=views.ago,
    keeping_name=views.keeping_name,
)
_templates.globals["answer_minutes"] = ANSWER_SECONDS // 60

Form = dict[str, str]
Page = Callable[[Request, Holder, Form], Awaitable[Response]]


def _token(request: Request) -> str:
    """What a form must send back. Another site cannot know it, as it cannot read the cookie."""
    return accounts.digest(f"form {request.cookies.get(_COOKIE, '')}")


def _render(
    request: Request, name: str, holder: Holder | None, status: int = 200, **values: Any
) -> Response:
    text = _templates.get_template(f"{name}.html").render(
        holder=holder, token=_token(request), **values
    )
    return HTMLResponse(text, status, _HEADERS)


def _go(path: str) -> Response:
    return RedirectResponse(path, 303, _HEADERS)


def _route(method: str, path: str, page: Page) -> Route:
    async def handle(request: Request) -> Response:
        cookie = request.cookies.get(_COOKIE, "")
        db, holder = hub_of(request).db, None
        try:
            holder = await db.run(accounts.holder_of, "cookie", cookie, use_up=False)
            if not holder:
                raise ApiError(401, "", "You are not signed in. Ask your app for a sign-in link.")
            for value in request.path_params.values():
                checked(value, Name, "The address")
            form = dict(parse_qsl((await read(request, _FORM_BYTES)).decode(errors="replace")))
            if method == "POST" and not hmac.compare_digest(
                form.get("token", "").encode(), _token(request).encode()
            ):
                raise ApiError(403, "", "That form has expired. Load its page again.")
            return await page(request, holder, form)
        except ApiError as error:
            return _render(request, "message", holder, error.status, message=str(error))

    return Route(path, handle, methods=[method])


async def _sign_in(request: Request) -> Response:
    def trade(db: sa.Connection) -> str | None:
        holder = accounts.holder_of(db, "link", request.path_params["token"], use_up=True)
        return accounts.issue(db, "cookie", holder) if holder else None

    hub = hub_of(request)
    if request.method == "HEAD":  # a link checker must not use the link up
        return Response(headers=_HEADERS)
    if not (cookie := await hub.db.run(trade)):
        return _render(request, "message", None, 403, message="This link is used or has expired.")
    response, secure = _go("/"), hub.policy.url.startswith("https:")
    response.set_cookie(_COOKIE, cookie, accounts.LIFETIMES["cookie"], secure=secure, httponly=True)
    return response


async def _sign_out(request: Request, holder: Holder, form: Form) -> Response:
    await hub_of(request).db.run(
        accounts.holder_of, "cookie", request.cookies[_COOKIE], use_up=True
    )
    response = _go("/")
    response.delete_cookie(_COOKIE)
    return response


async def _home(request: Request, holder: Holder, form: Form) -> Response:
    db = hub_of(request).db
    if holder.app_id is None:
        return _render(request, "operator", holder, apps=await db.run(views.for_operator))
    return _render(request, "owner", holder, **await db.run(views.for_owner, holder))


async def _own_machine(request: Request, holder: Holder) -> machines.Machine:
    row = await hub_of(request).db.run(
        machines.owned, request.path_params["id"], holder.app_id, holder.user
    )
    return machines.described(row)


async def _runtime(request: Request, holder: Holder, form: Form) -> Response:
    machine = await _own_machine(request, holder)
    offer = next((one for one in machine.offers if one.id == request.path_params["runtime"]), None)
    if not offer:
        raise not_found("runtime on offer")
    if request.method != "POST":
        return _render(request, "runtime", holder, machine=machine, offer=offer)
    # The choice is saved on the machine, and the operator speaks only for a shared one.
    hub = hub_of(request)
    connection = await hub.db.run(machines.connection_of, machine.id)
    if (holder.app_id is None and not machine.shared) or not connection:
        raise ApiError(409, "", "Only its owner can change this, while the machine is online.")
    order = SetDefaultModel(offer.id, form.get("model"))
    hub.bus.send(relay.of_connection(connection), msgspec.json.encode(order))
    return _go(f"/machines/{machine.id}/runtimes/{quote(offer.id, safe='')}")


async def _revoke_machine(request: Request, holder: Holder, form: Form) -> Response:
    await revoke_machine(hub_of(request), (await _own_machine(request, holder)).id)
    return _go("/")


async def _revoke_key(request: Request, holder: Holder, form: Form) -> Response:
    if holder.app_id is not None:
        raise not_found("page")
    await hub_of(request).db.run(accounts.revoke_key, request.path_params["id"])
    return _go("/")


async def _own_run(request: Request, holder: Holder) -> runs.Run:
    if holder.app_id is None:  # the operator's pages show no user's content
        raise not_found("run")
    return await hub_of(request).db.run(
        runs.find, request.path_params["id"], holder.app_id, holder.user
    )


async def _run(request: Request, holder: Holder, form: Form) -> Response:
    run = await _own_run(request, holder)
    return _render(request, "run", holder, **await hub_of(request).db.run(views.for_run, run))


async def _cancel(request: Request, holder: Holder, form: Form) -> Response:
    hub, run = hub_of(request), await _own_run(request, holder)
    hub.announce([await hub.db.run(dispatch.cancel, run.id, holder.app_id)])
    return _go(f"/runs/{run.id}")


async def _answer(request: Request, holder: Holder, form: Form) -> Response:
    hub, run = hub_of(request), await _own_run(request, holder)
    # On a shared machine, the run's user is not the one whose answer counts.
    await hub.db.run(machines.owned, run.machine_id, holder.app_id, holder.user)
    seq, allowed = checked(form.get("seq"), Count, "The question"), form.get("answer") == "allow"
    await hub.db.run(dispatch.reply, run, "question", seq, allowed, form.get("reason", ""))
    hub.announce([run])
    return _go(f"/runs/{run.id}")


async def _no_page(request: Request) -> Response:
    return _render(request, "message", None, 404, message="There is no such page.")


class _ForBrowsers(Route):
    """A program still gets its errors as JSON."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        wants_page = "text/html" in Headers(scope=scope).get("accept", "")
        if wants_page and not scope["path"].startswith("/v1/"):
            return super().matches(scope)
        return Match.NONE, {}


ROUTES = [
    Route("/sign-in/{token}", _sign_in),
    _route("POST", "/sign-out", _sign_out),
    _route("GET", "/", _home),
    *(_route(method, "/machines/{id}/runtimes/{runtime}", _runtime) for method in ("GET", "POST")),
    _route("POST", "/machines/{id}/revoke", _revoke_machine),
    _route("POST", "/keys/{id}/revoke", _revoke_key),
    _route("GET", "/runs/{id}", _run),
    _route("POST", "/runs/{id}/cancel", _cancel),
    _route("POST", "/runs/{id}/answer", _answer),
    Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    _ForBrowsers("/{rest:path}", _no_page),
]
