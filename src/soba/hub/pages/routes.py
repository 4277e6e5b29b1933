"""The table of the pages' routes."""

from pathlib import Path

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from soba.hub.pages import app_pages, machine_pages, rendering, run_pages, sign_in
from soba.hub.pages.page_request import PageRequest


async def _home(page: PageRequest) -> Response:
    return await (app_pages.list_apps if page.viewer.is_operator else run_pages.overview)(page)


async def _not_found(request: Request) -> Response:
    return await rendering.render("error", 404, message="There is no such page.")


class _BrowserOnlyRoute(Route):
    """A route that matches only requests for HTML, so programs still get errors as JSON."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Match only if the request accepts HTML and is outside the API."""
        wants_page = "text/html" in Headers(scope=scope).get("accept", "")
        if wants_page and not scope["path"].startswith("/v1/"):
            return super().matches(scope)
        return Match.NONE, {}


class _Assets(StaticFiles):
    """Static files that a browser revalidates, so that no new page runs an old script."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        """Serve a file, or 304 if the browser has it."""
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


_PAGES: dict[sign_in.Audience, list[tuple[str, str, sign_in.PageHandler]]] = {
    "anyone": [
        ("GET", "/", _home),
        ("POST", "/sign-out", sign_in.sign_out),
        ("GET", "/machines/{id}/runtimes/{runtime}", machine_pages.show_runtime),
        ("POST", "/machines/{id}/runtimes/{runtime}", machine_pages.set_default_model),
        ("GET", "/machines/{id}/revoke", machine_pages.confirm_revoke),
        ("POST", "/machines/{id}/revoke", machine_pages.revoke),
    ],
    # The operator's pages show no user's content.
    "owner": [
        ("GET", "/connect", machine_pages.connect),
        ("GET", "/machines", machine_pages.list_machines),
        ("GET", "/runs", run_pages.list_runs),
        ("GET", "/runs/{id}", run_pages.show_run),
        ("GET", "/runs/{id}/prompt", run_pages.whole_prompt),
        ("GET", "/runs/{id}/steps/{seq}", run_pages.whole_step),
        ("POST", "/runs/{id}/cancel", run_pages.cancel),
        ("POST", "/runs/{id}/answer", run_pages.answer),
    ],
    "operator": [
        ("POST", "/apps", app_pages.create_app),
        ("GET", "/apps/{app}", app_pages.show_app),
        ("POST", "/apps/{app}/limits", app_pages.set_limits),
        ("POST", "/apps/{app}/keys", app_pages.create_key),
        ("GET", "/apps/{app}/connect", machine_pages.connect),
        ("GET", "/apps/{app}/machines", machine_pages.list_machines),
        ("GET", "/keys/{id}/revoke", app_pages.confirm_revoke_key),
        ("POST", "/keys/{id}/revoke", app_pages.revoke_key),
    ],
}

ROUTES = [
    Route("/sign-in/{token}", sign_in.redeem_link),
    *(
        route
        for audience, pages in _PAGES.items()
        for method, path, handler in pages
        for route in sign_in.signed_in_routes(method, path, handler, audience)
    ),
    Mount("/static", _Assets(directory=Path(__file__).with_name("static"))),
    _BrowserOnlyRoute("/{rest:path}", _not_found),
]
