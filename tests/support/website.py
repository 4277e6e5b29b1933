"""A web site on loopback, for `web_fetch`."""

import contextlib
import dataclasses
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.script import call


@dataclasses.dataclass
class Reply:
    body: str | bytes = ""
    type: str | None = "text/plain"
    status: int = 200
    headers: dict = dataclasses.field(default_factory=dict)


def redirect(location, **headers):
    return Reply(status=302, headers={"Location": location, **headers})


class Website:
    def __init__(self, tls=None):
        self.pages = {}
        """A request's target to its `Reply`, or to a function that gets the handler."""
        self.received = []
        """The target and the headers of each request."""
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.port = self._http.server_port
        self.host = f"localhost:{self.port}"
        self.origin = f"{'https' if tls else 'http'}://{self.host}"
        self.allowed = {"network": {"allow": [self.host]}}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()

    def fetch(self, path="/", **arguments):
        return call("web_fetch", url=self.origin + path, **arguments)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        site = self.server.owner
        site.received.append((self.path, dict(self.headers)))
        reply = site.pages.get(self.path, Reply(status=404))
        if callable(reply) and not (reply := reply(self)):
            return
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        self.send_response(reply.status)
        usual = {"Content-Type": reply.type, "Content-Length": len(body)}
        for name, value in (usual | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
