"""What the proxy does with HTTP, and with the user's own proxy."""

import base64
import hashlib
import random
import shlex
import socket
import threading

import pytest

from support.command import configure
from support.hosts import ADDRESS, Served, allowing, users_proxy
from support.script import bash

SEND = """
import os, socket, sys
for request in sys.argv[1:]:
    proxy = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].split(":")[2])))
    proxy.sendall(request.replace("|", "\\r\\n").replace("LONG", "a" * 200_000).encode())
    proxy.shutdown(socket.SHUT_WR)
    print(repr(proxy.makefile("rb").read()))
"""


def raw(*requests):
    """A command that sends each request on a new connection, and prints each reply on a line."""
    return bash(shlex.join(["python", "-S", "-c", SEND, *requests]))


def test_each_request_of_a_kept_connection_is_checked(soba, web):
    allowed = f"GET http://{web.entry}/page HTTP/1.1|Host: other.test|"
    hop_by_hop = "Proxy-Authorization: x|Connection: X-Hop|X-Hop: 1|X-Kept: 1||"
    refused = f"GET http://other.example.test:{web.port}/page HTTP/1.1|Host: {web.entry}||"
    [result] = soba.use(raw((allowed + hop_by_hop) * 2 + refused), **allowing(web.entry))
    assert result.count("the page") == 2 and "HTTP/1.1 403 Forbidden" in result
    assert [(line, dict(headers)) for line, headers in web.requests] == 2 * [
        ("GET /page HTTP/1.1", {"Host": web.entry, "X-Kept": "1", "Connection": "close"})
    ]


def test_bad_requests_get_a_reason_and_ask_nothing(soba, web):
    expected = {
        "GET /page HTTP/1.1|Host: a.test||": "400 Bad Request",
        "GET ftp://a.test/ HTTP/1.1|Host: a.test||": "Give a whole http:// URL",
        "CONNECT a.test HTTP/1.1|Host: a.test||": "it has no port",
        "CONNECT a.test:99999 HTTP/1.1|Host: a.test||": "from 1 to 65535",
        "CONNECT a$(b).test:443 HTTP/1.1|Host: a.test||": "not a valid name",
        f"TRACE http://{web.entry}/ HTTP/1.1|Host: a.test||": "TRACE is not supported",
        "GET http://a.test/ HTTP/1.1|Host: a.test|X: LONG||": "431 Request Header",
        "hello||": "not a valid HTTP/1 request",
        f"GET http://{web.entry}/page HTTP/1.0||": "the page",
        f"CONNECT {web.entry} HTTP/1.0||GET /page HTTP/1.0||": "the page",
    }
    [result] = soba.use(raw(*expected), **allowing(web.entry))
    for wanted, reply in zip(expected.values(), result.splitlines(), strict=True):
        assert wanted in reply


def test_large_bodies_go_both_ways_and_a_cut_one_is_an_error(soba, web, public, workspace):
    data = random.Random(1).randbytes(3 << 20)
    (public / "large").write_bytes(data)
    url = f"http://{web.entry}"
    *sums, cut = soba.use(
        bash(f"curl -sS {url}/large | tee large | sha256sum | head -c 64"),
        bash(f"curl -sS --proxytunnel {url}/large | sha256sum | head -c 64"),
        bash(f"curl -sS -H 'Expect: 100-continue' --data-binary @large {url}"),
        bash(f"curl -sS -X POST -T - {url}/ < large"),
        bash(f"curl -s {url}/cut"),
        **allowing(web.entry),
    )
    assert sums == [hashlib.sha256(data).hexdigest()] * 4
    assert "sent no complete HTTP response" in cut and "[Exit code" in cut


@pytest.mark.slow
@pytest.mark.parametrize("option", ["", "--proxytunnel"])
def test_a_host_is_not_read_faster_than_the_command_reads(soba, workspace, option):
    def flood():
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            connection.settimeout(1)
            try:
                for _ in range(300):
                    connection.sendall(bytes(1 << 20))
            except TimeoutError:
                blocked.set()
            (workspace / "over").touch()

    blocked = threading.Event()
    with socket.create_server((ADDRESS, 0)) as listener:
        threading.Thread(target=flood, daemon=True).start()
        url = f"http://{ADDRESS}:{listener.getsockname()[1]}"
        command = f"curl -s {option} {url} | until [ -e over ]; do sleep 0.05; done"
        soba.use(bash(command), **allowing(ADDRESS))
    assert blocked.is_set()


@pytest.mark.slow
def test_connections_past_the_limit_wait_their_turn(soba, web):
    command = f"curl -sS -Z --parallel-immediate --no-progress-meter --parallel-max 300 'http://{web.entry}/page?[1-400]'"
    [result] = soba.use(bash(f"{command} | grep -c 'the page'", timeout=45), **allowing(web.entry))
    assert result == "400\n"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_chaining_to_the_users_proxy(soba, web, secure_web, monkeypatch, workspace, scheme):
    authorization = f"Basic {base64.b64encode(b'me:hunter@2').decode()}"
    configure(commandEnv=["HTTPS_PROXY", "http_proxy", "NO_PROXY", "PIP_PROXY"])
    with Served(users_proxy(authorization), tls=scheme == "https") as upstream:
        for name in ("HTTPS_PROXY", "http_proxy", "PIP_PROXY"):
            monkeypatch.setenv(name, f"{scheme}://me:hunter%402@{upstream.entry}")
        monkeypatch.setenv("NO_PROXY", "10.0.0.0/8, .direct.example.test")
        monkeypatch.setenv("SSL_CERT_FILE", str(workspace / "authority.pem"))
        tunnel, plain, direct, unlisted, variables = soba.use(
            bash(f"curl -sS --cacert authority.pem https://a.example.test:{secure_web.port}/page"),
            bash("curl -sS http://unknown-here.test/page?q=1"),
            bash(f"curl -sS http://x.direct.example.test:{web.port}/page"),
            bash("curl -sS http://other.test/"),
            bash("env"),
            **allowing("*.example.test", "unknown-here.test", ADDRESS),
        )
    assert tunnel == direct == "the page\n" and plain == "from the user's proxy"
    assert "--allow-host other.test" in unlisted
    assert [line for line, _ in upstream.requests] == [
        f"CONNECT a.example.test:{secure_web.port} HTTP/1.1",
        "GET http://unknown-here.test/page?q=1 HTTP/1.1",
    ]
    assert "hunter" not in variables and upstream.entry not in variables
    assert "\nNO_PROXY=localhost,127.0.0.1,::1\n" in f"\n{variables}"
    assert "Proxy-Authorization" not in web.requests[0][1]


def test_what_the_users_proxy_refuses_and_what_it_is_never_asked(soba, monkeypatch):
    with Served(users_proxy("Basic right")) as upstream:
        monkeypatch.setenv("ALL_PROXY", f"me:hunter2@{upstream.entry}")
        *refused, local = soba.use(
            bash("curl -s https://far.test/"),
            bash("curl -s http://far.test/"),
            bash("curl -s https://local.example.test/"),
            **allowing("far.test", "local.example.test"),
        )
    for result in refused:
        assert "through the user's ALL_PROXY: it answered with status 407" in result
        assert "hunter2" not in result
    assert "a loopback address" in local and len(upstream.requests) == 2
