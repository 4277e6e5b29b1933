"""Signing in and out, and the routes that require a sign-in.

Each viewer's pages are below a path of their own, with a cookie for that path, so one browser can
hold several sign-ins. An address without that path means the browser's latest sign-in.
"""

import hmac
from collections.abc import Awaitable, Callable
from typing import Literal
from urllib.parse import parse_qsl

import sqlalchemy as sa
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from soba.core.hub_protocol import Name
from soba.hub import accounts, tickets
from soba.hub.errors import ApiError, not_found
from soba.hub.http import get_hub, read_body, validate
from soba.hub.pages import rendering
from soba.hub.pages.page_request import OPERATOR, STATE_HEADER, PageRequest, Viewer

Audience = Literal["anyone", "owner", "operator"]
PageHandler = Callable[[PageRequest], Awaitable[Response]]

_LATEST_COOKIE = "soba_session"
_VIEWER_COOKIE = "soba_viewer"
_MAX_FORM_BYTES = 16 << 10


async def redeem_link(request: Request) -> Response:
    """Use up a sign-in link, and sign the browser in."""

    def redeem(db: sa.Connection) -> Viewer | None:
        owner = tickets.find_owner(db, "link", request.path_params["token"], consume=True)
        return Viewer(owner, tickets.issue(db, "cookie", owner)) if owner else None

    hub = get_hub(request)
    if request.method == "HEAD":  # a link checker must not use the link up
        return Response(headers=rendering.HEADERS)
    if not (viewer := await hub.db.run(redeem)):
        latest = await hub.db.run(_find_viewer, request.cookies, None)
        return await rendering.render("signed_out", 403, used_link=True, role=None, latest=latest)
    response = rendering.redirect(f"{viewer.base}/")
    for name, path in ((_LATEST_COOKIE, "/"), (_VIEWER_COOKIE, viewer.base)):
        response.set_cookie(
            name,
            viewer.cookie,
            tickets.LIFETIME_SECONDS["cookie"],
            path=path,
            secure=hub.options.url.startswith("https:"),
            httponly=True,
        )
    return response


async def sign_out(page: PageRequest) -> Response:
    """End this sign-in, and leave the browser's others as they are."""
    viewer = page.viewer
    await page.hub.db.run(tickets.find_owner, "cookie", viewer.cookie, consume=True)
    response = rendering.redirect(f"{viewer.base}/")
    response.delete_cookie(_VIEWER_COOKIE, viewer.base)
    if page.request.cookies.get(_LATEST_COOKIE) == viewer.cookie:
        response.delete_cookie(_LATEST_COOKIE)
    return response


def signed_in_routes(
    method: str, path: str, handler: PageHandler, audience: Audience
) -> list[Route]:
    """Build a page's routes, with and without the viewer's path. A POST needs a CSRF token."""

    async def handle(request: Request) -> Response:
        name, viewer = request.path_params.get("viewer"), None
        try:
            viewer = await get_hub(request).db.run(_find_viewer, request.cookies, name)
            if not viewer:
                return await _signed_out(name)
            if audience == ("owner" if viewer.is_operator else "operator"):
                raise not_found("page")
            if not name and method == "GET":  # so that this tab stays with this viewer
                return rendering.redirect(viewer.base + _path_and_query(request))
            for value in request.path_params.values():
                validate(value, Name, "The address")
            form = await _read_form(request, viewer) if method == "POST" else {}
            return await handler(PageRequest(request, viewer, form))
        except ApiError as error:
            if STATE_HEADER in request.headers:
                return rendering.plain_text(str(error), error.status)
            return await rendering.render("error", error.status, viewer=viewer, message=str(error))

    return [Route(prefix + path, handle, methods=[method]) for prefix in ("", "/as/{viewer}")]


def _find_viewer(db: sa.Connection, cookies: dict[str, str], name: str | None) -> Viewer | None:
    """Return the browser's sign-in as the viewer `name`, or its latest if there is no name."""
    for cookie in filter(None, map(cookies.get, (_VIEWER_COOKIE, _LATEST_COOKIE))):
        if owner := tickets.find_owner(db, "cookie", cookie, consume=False):
            app_name = accounts.find_app(db, owner.app_id).name if owner.app_id else ""
            if name in (None, (viewer := Viewer(owner, cookie, app_name)).name):
                return viewer
    return None


async def _signed_out(name: str | None) -> Response:
    role = name and ("operator" if name == OPERATOR else "owner")
    return await rendering.render("signed_out", 401, used_link=False, role=role, latest=None)


def _path_and_query(request: Request) -> str:
    path, query = request.scope["raw_path"], request.scope["query_string"]
    return str((path + b"?" + query if query else path).decode("latin-1"))


async def _read_form(request: Request, viewer: Viewer) -> dict[str, str]:
    form = dict(parse_qsl((await read_body(request, _MAX_FORM_BYTES)).decode(errors="replace")))
    if not hmac.compare_digest(form.get("token", "").encode(), viewer.csrf_token.encode()):
        raise ApiError(403, "expired", "That form has expired. Load its page again.")
    return form
