"""Which requests go through the environment's proxy, and proxies that Soba cannot use."""

import sys

import httpx2
import pytest
import trustme

from soba.system.http import UnusableProxy, httpx_proxy, httpx_proxy_options, websocket_proxy
from support.command import notices
from support.mcp_peers import OddOverHttp, everything_over, free_port, serving
from support.script import call
from support.socks_relay import SocksRelay

SOCKS = "socks5://me:hush@127.0.0.1:9"


@pytest.fixture(autouse=True)
def without_python_socks(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_socks", None)
    monkeypatch.delenv("HTTPS_PROXY")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_a_real_server_is_reached_through_a_socks_proxy(soba, monkeypatch, scheme):
    port = free_port()
    with everything_over("streamableHttp", port), SocksRelay(port) as relay:
        monkeypatch.delenv("HTTP_PROXY")
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:hush@{relay.address}")
        servers = serving(
            far={"url": "http://far.invalid:81/mcp"}, near={"url": f"http://127.0.0.1:{port}/mcp"}
        )
        calls = [call(f"mcp__{name}__echo", message=name) for name in ("far", "near")]
        assert soba.use(*calls, **servers) == ["Echo: far", "Echo: near"]
    assert relay.requested == {("far.invalid", 81)}


@pytest.mark.slow
def test_a_socks_proxy_that_refuses_the_password_is_reported(soba, monkeypatch):
    with SocksRelay(9) as relay:
        monkeypatch.setenv("HTTP_PROXY", f"socks5://me:wrong-password@{relay.address}")
        events = soba.events("Done.", **serving(far={"url": "http://far.invalid/mcp"}))
    assert notices(events, "mcp") == [
        "The MCP server far is left out. Cannot reach it: Invalid username/password."
    ]


def test_a_range_in_no_proxy_holds_for_every_client(monkeypatch):
    with OddOverHttp() as proxy, OddOverHttp() as remote:
        monkeypatch.setenv("HTTP_PROXY", proxy.origin)
        monkeypatch.setenv("NO_PROXY", "192.0.2.0/24")
        httpx2.get(remote.url, **httpx_proxy_options("http://192.0.2.7/"))
    assert len(remote.received) == 1


@pytest.mark.parametrize("proxy", ["socks4://me:hush@127.0.0.1:9", "socks://127.0.0.1:9/"])
def test_an_unusable_proxy_costs_only_the_servers_behind_it(soba, server, monkeypatch, proxy):
    with OddOverHttp() as remote:
        monkeypatch.setenv("ALL_PROXY", proxy)
        monkeypatch.setenv("HTTP_PROXY", remote.origin)
        servers = serving(o={"url": remote.url}, far={"url": "https://far.invalid/mcp"})
        events = soba.events(call("mcp__o__a_b"), "Done.", **servers)
    assert server.tool_results() == ["a.b"] and {path for path, _, _ in remote.received} == {"/mcp"}
    [warning] = notices(events, "mcp")
    assert "far is left out. Cannot reach it: ALL_PROXY is " in warning and "hush" not in warning
    assert warning.endswith("To reach far.invalid directly, add it to NO_PROXY.")


@pytest.mark.parametrize(
    ("exempt", "url", "is_direct"),
    [
        ("*", "https://a.test", True),
        ("b.test, A.test", "https://x.a.test/mcp", True),
        (".a.test", "https://x.a.test", True),
        ("*.a.test", "https://x.a.test", True),
        ("a.test", "https://data.test", False),
        ("a.test:443", "https://a.test", True),
        ("a.test:8080", "https://a.test", False),
        ("http://a.test", "https://a.test", False),
        ("192.0.2.0/24", "https://192.0.2.7:8000", True),
        ("192.0.2.0/24", "https://198.51.100.1", False),
        ("2001:db8::1", "https://[2001:db8::1]", True),
        ("[,:,.", "https://a.test", False),
        ("", "https://localhost:8000", True),
    ],
)
def test_no_proxy_holds_beside_a_socks_proxy(monkeypatch, exempt, url, is_direct):
    """Nothing is sent: the clients are only set up."""
    monkeypatch.setenv("HTTPS_PROXY", SOCKS)
    monkeypatch.setenv("NO_PROXY", exempt)
    if is_direct:
        assert httpx_proxy(url) is websocket_proxy(url) is None
        httpx2.Client(**httpx_proxy_options(url) | {"verify": False}).close()
        return
    assert httpx_proxy_options(url) == {"proxy": SOCKS}
    with pytest.raises(UnusableProxy, match=r"HTTPS_PROXY is a SOCKS proxy.*python-socks"):
        websocket_proxy(url)


def test_a_direct_client_still_trusts_the_companys_certificates(monkeypatch, tmp_path):
    trustme.CA(organization_name="Company").cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("ALL_PROXY", SOCKS)
    monkeypatch.setenv("NO_PROXY", "a.test")
    [trusted] = httpx_proxy_options("https://a.test")["verify"].get_ca_certs()
    assert "Company" in str(trusted["subject"])


def test_an_http_proxy_is_used_beside_a_socks_one(monkeypatch):
    with OddOverHttp() as proxy:
        monkeypatch.setenv("ALL_PROXY", SOCKS)
        monkeypatch.setenv("HTTP_PROXY", proxy.origin)
        url = "http://far.invalid/"
        response = httpx2.post(url, **httpx_proxy_options(url), verify=False)
    assert response.headers["Server"].startswith("BaseHTTP")
