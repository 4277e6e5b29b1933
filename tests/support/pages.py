"""What the tests of the hub's pages share: a reply typed piece by piece, and rows in bulk."""

import queue
import time

import httpx2
import msgspec
import sqlalchemy as sa
from markupsafe import Markup

from soba.hub import tables
from support import chat
from support.hub_health import database_of
from support.script import Raw, Turn


class Dictation(Raw):
    """A step of a script whose text is streamed as the test says it."""

    def __init__(self):
        self._queue = queue.Queue()
        super().__init__(iter(self._queue.get, StopIteration))

    def say(self, text):
        self._queue.put(chat.delta(content=text))

    def end(self):
        for piece in [*chat.stream(Turn())[1], StopIteration]:
            self._queue.put(piece)

    def break_off(self):
        self._queue.put(chat.stream_error())
        self._queue.put(StopIteration)


def copy_run(hub, run, count, title="Old run {}", shift=-1):
    """Store copies of an ended run, each `shift` seconds from the last."""
    with database_of(hub) as db:
        row = db.execute(tables.runs.select().filter_by(id=run)).mappings().one()
        copies = [
            {**row, "id": f"run_{count}_{n}", "title": title.format(n)}
            | {"created": row["created"] + n * shift}
            for n in range(1, count + 1)
        ]
        db.execute(tables.runs.insert(), copies)


def add_machines(app, count, user=None, name="Shared {}", online=False):
    rows = [
        {"id": f"mac_{user}_{n}_{online}", "token_hash": f"{user} {n} {online}"}
        | {"app_id": app.id, "user_id": user, "name": name.format(n), "created": time.time()}
        | {"online_until": time.time() + 3600 if online else 0}
        for n in range(count)
    ]
    with database_of(app.hub) as db:
        db.execute(tables.machines.insert(), rows)


def append_events(app, run, events):
    """Store events as if the run's machine had sent them."""
    last = app.state(run)["last_seq"]
    rows = [
        {"run_id": run, "seq": seq, "data": msgspec.json.encode(event | {"seq": seq})}
        for seq, event in enumerate(events, last + 1)
    ]
    with database_of(app.hub) as db:
        db.execute(sa.insert(tables.events), rows)
        db.execute(tables.runs.update().filter_by(id=run).values(last_seq=last + len(rows)))


def run_to_end(app, prompt="Do the task", **fields):
    """Return the run's state. `soba.run` cannot be used beside Playwright's event loop."""
    return app.ended(app.start(prompt, **fields).json()["id"])


def page_text(app, path):
    """Return the words of one of the user's pages, fetched with no browser."""
    with httpx2.Client(trust_env=False, follow_redirects=True) as client:
        client.get(app.link()["url"])
        page = client.get(f"{app.hub.url}{path}").raise_for_status().text
    return Markup(page.replace("<dd>", " ")).striptags()


def open_run(page, app, run, user="ann"):
    page.goto(app.link(user)["url"])
    page.goto(f"{app.hub.url}/runs/{run}")


def open_as_operator(page, hub):
    page.goto(hub.manage("link", "--url", hub.url)["url"])


def await_updates(page, count=2):
    """Wait until the page has fetched itself so many times, and has applied all but the last."""
    for _ in range(count):
        with page.expect_response(lambda response: response.request.resource_type == "fetch"):
            pass
