"""A signed-in browser's request for a page, and the ways to answer it."""

from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from soba.core.text import strip_control_characters
from soba.hub import accounts
from soba.hub.http import get_hub, validate
from soba.hub.pages import questions, rendering
from soba.hub.tickets import TicketOwner

OPERATOR = "operator"
STATE_HEADER = "Soba-Page-State"
"""Sent by the pages' script with each request: the page's `data-state` inputs, URL-encoded."""

_NOTICE_COOKIE = "soba_notice"
_NOTICE_SECONDS = 30
_MAX_NOTICE_CHARACTERS = 300
_MAX_SEARCH_CHARACTERS = 200


class Viewer(Struct, frozen=True):
    """Who is signed in: one user of one app, or the operator."""

    owner: TicketOwner
    cookie: str
    app_name: str = ""

    @property
    def is_operator(self) -> bool:
        """Whether this is the hub's operator, who has no app and no user."""
        return self.owner.app_id is None

    @property
    def name(self) -> str:
        """What tells this viewer's addresses from another's. It is the same at each sign-in."""
        if self.is_operator:
            return OPERATOR
        return accounts.sha256_hex(f"page {self.owner.app_id} {self.owner.user}")[:12]

    @property
    def base(self) -> str:
        """The path below which all of this viewer's pages are."""
        return f"/as/{self.name}"

    @property
    def csrf_token(self) -> str:
        """What a form must send back. Other sites cannot read the cookie that it is made from."""
        return accounts.sha256_hex(f"form {self.cookie}")


class PageRequest:
    """A request whose sign-in, and whose CSRF token if it is a POST, have been checked."""

    def __init__(self, request: Request, viewer: Viewer, form: dict[str, str]) -> None:
        self.request, self.viewer, self.form = request, viewer, form
        self.hub = get_hub(request)
        self.path: dict[str, str] = request.path_params
        self.is_from_script = STATE_HEADER in request.headers
        self.state = dict(parse_qsl(request.headers.get(STATE_HEADER, "")))
        """What the page in the browser already shows, if this request is to update it."""

    @property
    def search(self) -> str:
        """The text that the page's list is searched for."""
        text = self.request.query_params.get("search", "")[:_MAX_SEARCH_CHARACTERS]
        return strip_control_characters(text).strip()

    def query(self, name: str, kind: Any, default: Any = None) -> Any:
        """Return a query parameter as `kind`, failing with 400 if it is none."""
        value = self.request.query_params.get(name)
        return validate(value, kind, f"`{name}` in the address") if value else default

    def link(self, **changes: object) -> str:
        """Return this page's address with other query parameters. None removes one."""
        merged = dict(self.request.query_params) | changes
        return "?" + urlencode({name: value for name, value in merged.items() if value is not None})

    async def render(self, template: str, run_id: str | None = None, **values: Any) -> Response:
        """Render a page, with the question that waits for an owner: only its own, on a run's."""
        waiting = None
        if not self.viewer.is_operator:
            shown = self.state.get("question", "")
            waiting = await self.hub.db.run(questions.load, self.viewer.owner, run_id, shown)
        notice = "" if self.is_from_script else self.request.cookies.get(_NOTICE_COOKIE, "")
        response = await rendering.render(
            template, page=self, waiting=waiting, notice=unquote(notice), **values
        )
        if notice:
            response.delete_cookie(_NOTICE_COOKIE, self.viewer.base)
        return response

    def done(self, notice: str, path: str) -> Response:
        """Say what a form did: to the script, which stays on its page, or on the page at `path`."""
        if self.is_from_script:
            return rendering.plain_text(notice)
        response = rendering.redirect(self.viewer.base + path)
        value = quote(notice[:_MAX_NOTICE_CHARACTERS], safe="")
        response.set_cookie(
            _NOTICE_COOKIE, value, _NOTICE_SECONDS, path=self.viewer.base, httponly=True
        )
        return response
