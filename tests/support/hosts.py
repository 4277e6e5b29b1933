"""Stand-ins on loopback for other hosts, for DNS, and for the user's own proxy."""

import contextlib
import hashlib
import ipaddress
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import trustme

ADDRESS = "127.0.0.2"
"""It is on loopback but is not localhost, so commands go through the proxy to reach it."""
AUTHORITY = trustme.CA()


class Served(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, handler, tls=False):
        super().__init__((ADDRESS, 0), handler)
        self.port, self.requests = self.server_address[1], []
        self.entry = f"{ADDRESS}:{self.port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            AUTHORITY.issue_cert(ADDRESS, "*.example.test").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def server_bind(self):  # the base class looks its own name up
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


def site(folder, tls=False):
    """Serve a folder's files. A POST gets its body's checksum, and /cut ends too early."""

    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_request(self, *_):
            self.server.requests.append((self.requestline, self.headers))

        def log_message(self, *_):
            pass

        def do_GET(self):
            if self.path == "/cut":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
                self.close_connection = True
            else:
                super().do_GET()

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            while self.headers["Transfer-Encoding"] and (size := int(self.rfile.readline(), 16)):
                body += self.rfile.read(size + 2)[:-2]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(hashlib.sha256(body).hexdigest().encode())
            self.close_connection = True

    return Served(lambda *arguments: Handler(*arguments, directory=folder), tls)


def users_proxy(authorization=None):
    """A proxy that takes every name for ADDRESS, and answers a plain request itself."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def admits(self):
            self.server.requests.append((self.requestline, self.headers))
            is_known = self.headers["Proxy-Authorization"] == authorization
            self.send_response(200 if is_known else 407)
            self.end_headers()
            return is_known

        def do_GET(self):
            if self.admits():
                self.wfile.write(b"from the user's proxy")

        def do_CONNECT(self):
            if self.admits():
                with socket.create_connection((ADDRESS, urlsplit(f"//{self.path}").port)) as far:
                    threading.Thread(target=copy, args=(self.connection, far), daemon=True).start()
                    copy(far, self.connection)

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    return Handler


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """The names that this process has looked up. Those in example.test are all ADDRESS."""
    real, names = socket.getaddrinfo, []

    def getaddrinfo(host, *arguments, **keywords):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            names.append(host)
            if not host.endswith("example.test"):
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
            host = ADDRESS
        return real(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name)
    return names


@pytest.fixture
def public(tmp_path):
    """The folder that `web` and `secure_web` serve."""
    (folder := tmp_path / "public").mkdir()
    (folder / "page").write_text("the page\n")
    return folder


@pytest.fixture
def web(public):
    with site(public) as running:
        yield running


@pytest.fixture
def secure_web(public, workspace):
    """Serves with a certificate from the workspace's `authority.pem`."""
    AUTHORITY.cert_pem.write_to_path(workspace / "authority.pem")
    with site(public, tls=True) as running:
        yield running


def allowing(*entries, **settings):
    """Keywords for the `soba` fixture that add `entries` to network.allow."""
    return {"overrides": {"network.allow": list(entries), **settings}}
