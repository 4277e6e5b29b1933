"""A shop's support back end that holds no connection open, as a serverless function would be.

Each handler makes a few short requests and returns, and all state is in a database. So the
process may stop between any two requests, and several copies of it may run at once.

    soba hub app set APP --webhook http://127.0.0.1:8000/webhook
    SOBA_HUB_URL=... SOBA_HUB_KEY=... SOBA_WEBHOOK_SECRET=... python webhook_backend.py [PORT]
    curl -X POST http://127.0.0.1:8000/customers    # a TOKEN, an order, and a command to run
    curl --oauth2-bearer TOKEN -X PUT -d "Refund order 1, please" http://127.0.0.1:8000/tickets/t1
    curl --oauth2-bearer TOKEN http://127.0.0.1:8000/tickets/t1
"""

import contextlib
import hashlib
import json
import os
import secrets
import shlex
import sqlite3
import sys

import httpx2
import uvicorn
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

HUB_URL = os.environ["SOBA_HUB_URL"]
HUB = httpx2.Client(
    base_url=HUB_URL,
    headers={"Authorization": f"Bearer {os.environ['SOBA_HUB_KEY']}"},
    timeout=10,
)
WEBHOOK = Webhook(os.environ["SOBA_WEBHOOK_SECRET"])
DATABASE = os.environ.get("SHOP_DATABASE", "shop.db")
MAX_BODY_BYTES = 64_000

SCHEMA = """
CREATE TABLE IF NOT EXISTS customers (token_hash PRIMARY KEY, user);
CREATE TABLE IF NOT EXISTS orders (number INTEGER PRIMARY KEY, user, refunded);
CREATE TABLE IF NOT EXISTS calls (run, call, text, is_error, PRIMARY KEY (run, call));
CREATE TABLE IF NOT EXISTS tickets (user, id, state, answer, PRIMARY KEY (user, id));
"""

REFUND_ORDER = {
    "name": "refund_order",
    "description": "Refund one of the customer's orders.",
    "parameters": {
        "type": "object",
        "properties": {"number": {"type": "integer"}},
        "required": ["number"],
    },
}


@contextlib.contextmanager
def transaction():
    with contextlib.closing(sqlite3.connect(DATABASE, isolation_level=None)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        yield db


def refund_order(db, user, arguments):
    """Return the text for the model, and whether it is an error."""
    # A model wrote the arguments: check them, and act only on what this user owns.
    number = arguments.get("number")
    if type(number) is not int or not 0 < number < 2**31:
        return "`number` must be an order's number.", True
    change = "UPDATE orders SET refunded = TRUE WHERE number = ? AND user = ? AND NOT refunded"
    if not db.execute(change, (number, user)).rowcount:
        return f"The customer has no order {number} that can be refunded.", True
    return f"Order {number} is refunded.", False


TOOLS = {"refund_order": refund_order}


def start_ticket(user, ticket, question):
    """Start a ticket's run. Repeating this, as after a timeout, starts no second one."""
    key = hashlib.sha256(json.dumps([user, ticket]).encode()).hexdigest()
    run = {
        "user": user,
        "prompt": question,
        "tools": [REFUND_ORDER],
        "metadata": {"ticket": ticket},
        "wait_seconds": 3600,  # for a machine that is asleep
    }
    response = HUB.post("/v1/runs", json=run, headers={"Idempotency-Key": key})
    if response.status_code in (400, 409, 429):
        raise HTTPException(response.status_code, response.json()["error"]["message"])
    response.raise_for_status()
    with transaction() as db:  # the run's webhooks may have got here first
        db.execute("INSERT OR IGNORE INTO tickets VALUES (?, ?, 'open', NULL)", (user, ticket))


def advance_run(run_id):
    """Do what a run needs now. Webhooks repeat and overtake each other, so ask the hub what."""
    response = HUB.get(f"/v1/runs/{run_id}")
    if response.status_code in (404, 410):  # it has been erased
        return
    run = response.raise_for_status().json()
    if not (ticket := run["metadata"].get("ticket")):  # not a ticket's, or its content is gone
        return
    for call in run["pending_calls"]:
        answer_call(run, call)
    if result := run["result"]:
        answer = result["error"]["message"] if result.get("error") else result["text"]
        with transaction() as db:
            row = (run["user"], ticket, run["state"], answer)
            db.execute("INSERT OR REPLACE INTO tickets VALUES (?, ?, ?, ?)", row)


def answer_call(run, call):
    """Run a tool once, and post its result, however often this is called."""
    key = (run["id"], call["call_id"])
    # The effect and its result are committed together, so a repeat finds either both or neither.
    with transaction() as db:
        query = "SELECT text, is_error FROM calls WHERE run = ? AND call = ?"
        if not (result := db.execute(query, key).fetchone()):
            tool = TOOLS.get(call["name"])  # a run may be older than this deployment
            result = tool(db, run["user"], call["arguments"]) if tool else ("No such tool.", True)
            db.execute("INSERT INTO calls VALUES (?, ?, ?, ?)", (*key, *result))
    body = {"call_id": call["call_id"], "text": result[0], "is_error": bool(result[1])}
    response = HUB.post(f"/v1/runs/{run['id']}/tool-results", json=body)
    if response.status_code != 409:  # the run has its answer already, or has ended
        response.raise_for_status()


async def read_body(request):
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise HTTPException(413)
    return body


async def webhook(request):
    try:  # the bytes as they came: JSON that is parsed and written again has another signature
        event = WEBHOOK.verify(await read_body(request), dict(request.headers))
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401) from None
    # Work first, and answer after: any failure is then a 5xx, and the hub delivers it again.
    if event["type"] in ("tool_requested", "run_finished"):
        await run_in_threadpool(advance_run, event["data"]["run_id"])
    return Response(status_code=204)


def sign_up(request):
    """Create a customer with one order, and say how to connect their machine."""
    user, token = f"customer_{secrets.token_hex(8)}", secrets.token_urlsafe(32)
    code = HUB.post(f"/v1/users/{user}/link").raise_for_status().json()["code"]
    with transaction() as db:
        token_hash = hashlib.sha256(token.encode()).hexdigest()
        db.execute("INSERT INTO customers VALUES (?, ?)", (token_hash, user))
        order = db.execute("INSERT INTO orders VALUES (NULL, ?, FALSE)", (user,)).lastrowid
    command = shlex.join(["soba-worker", "connect", HUB_URL, code, "--access", "none"])
    return JSONResponse({"token": token, "order": order, "command": command}, 201)


def current_user(request):
    # A real app's sign-in goes here. Whoever can name a user can use that user's machine.
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    with transaction() as db:
        query = "SELECT user FROM customers WHERE token_hash = ?"
        if not (row := db.execute(query, (hashlib.sha256(token.encode()).hexdigest(),)).fetchone()):
            raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})
    return row[0]


async def put_ticket(request):
    user = await run_in_threadpool(current_user, request)
    question = (await read_body(request)).decode(errors="replace")
    await run_in_threadpool(start_ticket, user, request.path_params["id"], question)
    return Response(status_code=202)


def get_ticket(request):
    user = current_user(request)
    with transaction() as db:
        query = "SELECT state, answer FROM tickets WHERE user = ? AND id = ?"
        if not (row := db.execute(query, (user, request.path_params["id"])).fetchone()):
            raise HTTPException(404)
    return JSONResponse({"state": row[0], "answer": row[1]})


def hub_failed(request, error):
    print(f"A request to the hub failed: {error}", file=sys.stderr)
    return Response("The hub did not answer as expected. Try again.", 502)


with contextlib.closing(sqlite3.connect(DATABASE)) as setup:
    setup.executescript(SCHEMA)

app = Starlette(
    routes=[
        Route("/webhook", webhook, methods=["POST"]),
        Route("/customers", sign_up, methods=["POST"]),
        Route("/tickets/{id}", put_ticket, methods=["PUT"]),
        Route("/tickets/{id}", get_ticket),
    ],
    exception_handlers={httpx2.HTTPError: hub_failed},
)

if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
