"""A shop whose assistant runs on each customer's own machine, with one tool of the shop's.

Usage: SOBA_HUB_URL=... SOBA_HUB_KEY=... python examples/web_app.py [PORT]

Its page is web_app.html, beside this file.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shlex
import sys
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

import soba

HUB_URL = os.environ["SOBA_HUB_URL"]
HUB = soba.Hub(HUB_URL, os.environ["SOBA_HUB_KEY"])
PAGE = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
COOKIE, COOKIE_SECONDS = "shop_visitor", 365 * 24 * 3600
MAX_QUESTION_BYTES = 16_000


def current_user(request):
    """Return the hub's name for the visitor who sent a POST from this site's own page."""
    # Another site's page cannot send a header of its own choosing, as this app allows no CORS.
    if request.headers.get("X-Requested-With") != "fetch":
        raise HTTPException(403, "Only the shop's own page may do this.")
    # A real app's sign-in goes here: return the account's id. Never let a request name the user,
    # because whoever can do that can use that user's machine and read their questions.
    if not (cookie := request.cookies.get(COOKIE)):
        raise HTTPException(401, "Allow cookies, and reload the page.")
    # The cookie is the visitor's password, so the hub gets only its hash.
    return hashlib.sha256(cookie.encode()).hexdigest()[:32]


def home(request):
    response = HTMLResponse(PAGE, headers={"Cache-Control": "no-store", "X-Frame-Options": "DENY"})
    cookie = request.cookies.get(COOKIE) or secrets.token_urlsafe(32)
    secure = request.url.scheme == "https"
    response.set_cookie(COOKIE, cookie, COOKIE_SECONDS, secure=secure, httponly=True)
    return response


def connect(request):  # not async, so Starlette runs it in a thread: `soba.Hub` blocks
    user = current_user(request)
    try:
        link = HUB.link(user)
    except soba.SobaError as error:
        return PlainTextResponse(str(error), 502)
    command = shlex.join(["soba-worker", "connect", HUB_URL, link.code, "--access", "none"])
    return JSONResponse({"command": command, "url": link.url})


def lookup_order(number: int) -> dict:
    """Find one of the customer's orders."""
    return {"number": number, "state": "shipped", "city": "Oslo"}


async def answer_updates(user, question):
    """Yield the page's updates: `append` adds to the answer, and `replace` is all of it so far.

    The last is `done` or `error`.
    """
    try:
        # Closing the stream cancels the run, which happens when the visitor leaves.
        events = soba.stream(question, user=user, tools=[lookup_order])
        async with contextlib.aclosing(events):
            finished = ""  # the whole messages so far
            async for event in events:
                if event.type == "text_delta":
                    yield {"append": event.text}
                elif event.type == "message" and event.text:  # some runtimes send no deltas
                    finished += f"{event.text}\n\n"
                    yield {"replace": finished}
                elif event.type == "routed" or (event.type == "notice" and event.code == "retry"):
                    yield {"replace": finished}  # the message starts again, so its deltas are void
                elif event.type == "run_finished":
                    status, failure = event.result.status, event.result.error
                    problem = failure.message if failure else f"The answer was {status}."
                    yield {"done": True} if status == "completed" else {"error": problem}
    except soba.NoRuntime as error:
        print(error, file=sys.stderr)  # why each runtime was passed over, which is for the shop
        yield {"error": "No machine of yours can answer. Connect one, or check that it is on."}
    except soba.SobaError as error:
        yield {"error": str(error)}


async def ask(request):
    user, question = current_user(request), b""
    async for chunk in request.stream():
        if len(question := question + chunk) > MAX_QUESTION_BYTES:
            raise HTTPException(413, "The question is too long.")
    updates = answer_updates(user, question.decode(errors="replace"))
    lines = (json.dumps(update) + "\n" async for update in updates)
    return StreamingResponse(lines, media_type="application/x-ndjson")


app = Starlette(
    routes=[
        Route("/", home),
        Route("/connect", connect, methods=["POST"]),
        Route("/ask", ask, methods=["POST"]),
    ]
)

if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
