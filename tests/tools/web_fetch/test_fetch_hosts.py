"""Where `web_fetch` may go, what it sends, and who is offered it."""

import socket
import ssl
import threading

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

import soba as api
from soba.core.errors import ToolError
from soba.core.secrets import Secrets
from soba.tools.network import connector
from soba.tools.web_fetch.urls import parse_url
from support.command import of_type
from support.prompts import in_session
from support.script import bash, call
from support.website import Reply, Website, redirect

KEY = "sk-0123456789/abcdefghijklmnop"


def fetch(url):
    return call("web_fetch", url=url)


@pytest.fixture
def other():
    with Website() as running:
        running.pages["/"] = Reply("Other")
        yield running


@pytest.fixture
def named(monkeypatch):
    """Every name resolves to 127.0.0.1, and there is no proxy."""

    async def resolve(name):
        return ["127.0.0.1"]

    monkeypatch.setattr(connector, "resolve", resolve)
    monkeypatch.setenv("NO_PROXY", "*")


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost", "example.com").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    return context


def test_an_unlisted_host_is_refused_also_after_a_redirect(soba, site, other):
    site.pages["/"] = redirect(other.origin)
    direct, redirected = soba.use([other.fetch(), site.fetch()], overrides=site.allowed)
    assert f"--allow-host {other.host}" in direct
    assert redirected == f"{site.origin}/ redirects to {other.origin}/. {direct}"
    assert not other.received


def test_each_host_is_asked_about_once_and_recorded(soba, server, site, other):
    site.pages |= {"/a/b": redirect("../c d"), "/c%20d": redirect(f"//{other.host}#top")}
    events = soba.events(site.fetch("/a/b"), "Done.", approve=lambda request: api.Decision(True))
    asked = [event.request for event in of_type(events, "approval_requested")]
    assert [(r.kind, r.host) for r in asked] == [("tool", s.host) for s in (site, other)]
    assert [event.port for event in of_type(events, "host_contacted")] == [site.port, other.port]
    assert server.tool_results() == [f"[From {other.origin}/]\nOther"]


def test_redirects_that_lead_nowhere(get, site):
    loop, file, login = get(
        redirect("/0"), redirect("file:///etc/passwd"), redirect(f"http://a:b@{site.host}/")
    )
    assert loop == "SITE/0 redirects more than 10 times."
    assert file == "SITE/1 redirects. The URL must start with http:// or https://."
    assert login.startswith("SITE/2 redirects. The URL has a user name or a password")
    assert len(site.received) == 13


def test_a_listed_name_must_not_lead_to_this_machine(soba, site, other, named):
    url = f"http://docs.example.com:{other.port}/"
    site.pages["/"] = redirect(url)
    allow = [site.host, "docs.example.com"]
    (refused,) = soba.use(site.fetch(), overrides={"network": {"allow": allow}})
    assert "resolves to 127.0.0.1, a loopback address" in refused and not other.received
    (result,) = soba.use(site.fetch(), overrides={"network": {"allow": [*allow, other.host]}})
    assert result == f"[From {url}]\nOther"
    assert other.received[0][1]["Host"] == f"docs.example.com:{other.port}"


def test_the_users_proxy_gets_the_request(soba, site, named, monkeypatch):
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTP_PROXY", f"http://me:pass@127.0.0.1:{site.port}")
    site.pages["http://example.com/a?b"] = Reply("Proxied")
    (result,) = soba.use(fetch("http://Example.com./a?b"), overrides={"permissions": "full"})
    assert result == "[From http://example.com/a?b]\nProxied"
    assert site.received[0][1]["Proxy-Authorization"] == "Basic bWU6cGFzcw=="


def test_certificates_are_checked(soba, site, tls, tmp_path, monkeypatch):
    with Website(tls) as secure:
        secure.pages["/"] = Reply("Private\n" * 100_000, headers={"Content-Length": None})
        options = {"overrides": {"network": {"allow": [secure.host, site.host]}}}
        assert "its certificate is not trusted" in soba.use(secure.fetch(), **options)[0]
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        calls = [fetch(f"https://127.0.0.1:{secure.port}"), fetch(f"https://{site.host}")]
        trusted, wrong_name, plain = soba.use([secure.fetch(), *calls], **options)
    assert "Private\n\n[Lines 1-400 of 100000." in trusted and len(secure.received) == 1
    assert "mismatch" in wrong_name and "use http://" in plain


def test_bytes_from_before_the_handshake_are_not_the_response(
    soba, tls, named, tmp_path, monkeypatch
):
    def tunnel(listener):
        with listener.accept()[0] as near:
            near.recv(4096)
            forged = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nForged"
            near.sendall(b"HTTP/1.1 200 Connected\r\n\r\n" + forged)
            with tls.wrap_socket(near, server_side=True) as secured:
                secured.recv(4096)
                secured.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nReal")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, args=(listener,), daemon=True).start()
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        (result,) = soba.use(fetch("https://example.com"), overrides={"permissions": "full"})
    assert result == "[From https://example.com/]\nReal"


def test_localhost_is_the_sessions_own_except_in_full_mode(soba, site, workspace, monkeypatch):
    monkeypatch.setenv("SOBA_SANDBOX", "bubblewrap")
    (workspace / "index.html").write_text("<h1>Sandboxed</h1>")
    site.pages["/"] = Reply("The machine's")
    *_, result = soba.use(
        bash(f"python -m http.server -b 127.0.0.1 {site.port}", background=True),
        bash(f"until (: </dev/tcp/127.0.0.1/{site.port}); do sleep 0.05; done 2>/dev/null"),
        site.fetch(),
    )
    assert result.endswith("\n# Sandboxed\n") and not site.received
    assert soba.use(site.fetch(), overrides={"permissions": "full"})[0].endswith("The machine's")


def test_no_cookie_password_or_key_is_sent(soba, site, home):
    (home / ".netrc").write_text("default login me password secret")
    site.pages |= {
        "/": redirect("/key", **{"Set-Cookie": "a=b"}),
        "/key": Reply("x" * 1990 + KEY),
    }
    results = soba.use(
        [site.fetch(), site.fetch(f"/?k={KEY}"), site.fetch("/" + KEY.replace("a", "%61"))],
        overrides={"apiKey": KEY, **site.allowed},
    )
    assert results[0].replace("\n", "").endswith("x[key hidden]")
    assert all("contains one of the user's API keys" in result for result in results[1:])
    sent = ["Host", "User-Agent", "Accept", "Accept-Encoding", "Connection"]
    assert [list(headers) for _, headers in site.received] == [sent, sent]


def test_bad_urls(soba):
    cases = {
        "README.md": "must start with http:// or https://. For a file, use read.",
        "ftp://example.com/a": "must start with http:// or https://.",
        "https://me:secret@example.com": "has a user name or a password",
        "https:///a": "it has no host",
        "https://example.com:0": "its port must be a number from 1 to 65535",
        "https://exa mple.com": "it is not a valid name",
        "https://example.com/\r\nCookie: a": "is not valid",
        "https://example.com/" + "a" * 9000: "has over 8192 characters",
    }
    for expected, result in zip(cases.values(), soba.use(list(map(fetch, cases))), strict=True):
        assert expected in result


PIECES = [
    "a",
    "b.c",
    "汉",
    "xn--",
    "[::1]",
    "0x7f.1",
    "80",
    "..",
    "%2f",
    "\ud800",
    *":/@?#\\ \t[%.",
]


@given(st.sampled_from(["http://", "HTTPS://", "//", ""]), st.lists(st.sampled_from(PIECES)))
def test_a_url_is_refused_or_has_one_plain_spelling(start, pieces):
    secrets = Secrets()
    for base in (None, parse_url("https://example.com/a/b", secrets)):
        try:
            url = parse_url(start + "".join(pieces), secrets, base)
        except ToolError:
            continue
        assert parse_url(str(url), secrets) == url and url.target.startswith("/")
        assert all("!" <= character <= "~" for character in str(url))


def test_read_only_mode_has_no_web_fetch(soba, server, site):
    soba.run("Hi.", overrides={"permissions": "read-only", **site.allowed})
    assert "web_fetch" not in server.tool_names() and "read" in server.tool_names()


def test_a_run_from_a_hub_has_no_web_fetch(soba, server):
    in_session(soba, lambda session: session.run("Hi"), access="write")
    assert "web_fetch" not in server.tool_names() and "write" in server.tool_names()


def test_after_a_change_to_read_only_mode_a_listed_host_is_refused(soba, server, site):
    async def work(session):
        def switch(body):
            session.permissions = "read-only"
            return site.fetch()

        server.play(switch)
        await session.run("Get it")

    in_session(soba, work, overrides=site.allowed)
    assert "no network in read-only mode" in server.tool_results()[0] and not site.received
    assert "web_fetch" in server.tool_names()


def test_an_apps_own_web_fetch_replaces_it(soba, server):
    def web_fetch(address: str) -> str:
        """Get a page."""
        return f"The app's {address}"

    assert soba.use(call("web_fetch", address="a"), tools=[web_fetch]) == ["The app's a"]
    assert server.tool_names().count("web_fetch") == 1
