"""An app's webhook address on loopback, and a test's access to the hub's tables."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import sqlalchemy as sa

from soba.hub.db_engines import open_engine
from support.hub import until


@dataclass
class Posted:
    path: str
    headers: dict
    body: bytes

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def type(self):
        return json.loads(self.body)["type"]

    @property
    def data(self):
        return json.loads(self.body)["data"]


class WebhookReceiver(ThreadingHTTPServer):
    request_queue_size = 100

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []
        self.answers = {}
        """A path to a status and headers, or to a function that gets the handler. Else, 204."""
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def at(self, path):
        return [posted for posted in self.received if posted.path == path]

    def wait(self, path, count=1):
        until(lambda: len(self.at(path)) >= count)
        return self.at(path)

    def hang(self, handler):
        self.closing.wait()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_POST(self):
        path = self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answers.get(path, (204, {}))
        self.server.received.append(Posted(path, dict(self.headers), body))
        if callable(answer):
            answer(self)
            return
        self.send_response(answer[0])
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_POST


def sql(hub, text, values=None):
    """Run a statement on the hub's database, as to move a time that a test cannot wait for."""
    engine = open_engine(hub.database or str(hub.home / ".soba/hub.db"))
    try:
        with engine.begin() as db:
            result = db.execute(sa.text(text), values)
            return result.all() if result.returns_rows else None
    finally:
        engine.dispose()


def wait_until_delivered(hub):
    until(lambda: not sql(hub, "SELECT id FROM webhook_deliveries"))
