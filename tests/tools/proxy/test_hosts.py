"""Which hosts a sandboxed command reaches, and what the model and the user are told."""

import ipaddress
import json
import socket

import pytest

from soba.sandbox.backend import SandboxUnavailable
from soba.sandbox.bubblewrap import Bubblewrap
from soba.tools.network.addresses import non_public_kind
from support.command import cli, configure, notices, of_type
from support.hosts import ADDRESS, allowing
from support.script import bash

HINT = "The sandbox may have caused"


def test_only_a_listed_host_is_reached_or_even_looked_up(soba, web, secure_web, lookups):
    events = soba.events(
        bash(f"curl -sS http://WWW.example.test.:{web.port}/page"),
        bash(f"curl -sS --cacert authority.pem https://a.example.test:{secure_web.port}/page"),
        bash(f"curl -sS https://b.example.test:{secure_web.port}/page"),
        bash(f"curl -sS http://example.test:{web.port}/page"),
        bash("curl -s https://secret.other.test/ || true"),
        "Done.",
        **allowing(f"*.example.test:{web.port}", "a.example.test", ADDRESS),
    )
    plain, secure, other_port, apex, hidden = soba.server.tool_results()
    assert plain == secure == "the page\n"
    assert "403" in other_port and f"`--allow-host b.example.test:{secure_web.port}`" in other_port
    assert apex.startswith(f"Soba's sandbox proxy: The connection to example.test:{web.port} was")
    assert "nobody is there to ask" in hidden and "`--allow-host secret.other.test`" in hidden
    assert "escalate" not in other_port + apex + hidden
    assert lookups == ["www.example.test", "a.example.test"]
    assert len(web.requests) == len(secure_web.requests) == 1
    calls = [event.call_id for event in of_type(events, "tool_started")]
    assert [(e.call_id, e.host, e.port) for e in of_type(events, "host_contacted")] == [
        (calls[0], "www.example.test", web.port),
        (calls[1], "a.example.test", secure_web.port),
    ]
    assert notices(events, "host_refused")[2] == (
        "The connection to secret.other.test:443 was refused. "
        "To allow it, use `--allow-host secret.other.test`."
    )


def test_a_connection_that_ignores_the_proxy_fails_even_to_a_listed_host(soba, web):
    [result] = soba.use(
        bash(f"curl -sS --noproxy '*' http://{web.entry}/page"), **allowing(web.entry)
    )
    assert "[Exit code 7.]" in result and "make the program use that proxy" in result
    assert not web.requests


def test_a_name_for_a_local_address_needs_that_address_listed(soba, web):
    fetch = bash(f"curl -sS http://www.example.test:{web.port}/page")
    [result] = soba.use(fetch, **allowing("www.example.test", f"{ADDRESS}:1"))
    assert f"resolves to {ADDRESS}, a loopback address" in result
    assert f"`--allow-host {web.entry}`" in result and not web.requests


def test_localhost_through_the_proxy_is_the_sessions_own(soba):
    with socket.create_server(("127.0.0.1", 0)) as service:
        port = service.getsockname()[1]
        hosts = ("localhost", "127.0.0.1", "0.0.0.0", "[::ffff:127.0.0.1]", "2130706433")
        results = soba.use(
            *(bash(f"curl -sS --noproxy '' http://{host}:{port}/") for host in hosts),
            bash(
                f"touch mine; python -m http.server {port} -b 127.0.0.1 2> log & "
                f"until curl -sf --noproxy '' http://localhost:{port}/; do sleep 0.02; done"
            ),
            approve=lambda request: True,
        )
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()
    assert all(f"`--allow-host localhost:{port}`" in result for result in results[:-1])
    assert 'href="mine"' in results[-1]


@pytest.mark.parametrize(
    ("kind", "addresses"),
    [
        ("a loopback address", "127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1"),
        ("a link-local address", "169.254.7.7 fe80::1 ::ffff:169.254.7.7 2002:a9fe:707::"),
        ("a private address", "10.1.2.3 172.16.0.1 192.168.1.1 100.64.0.1 224.0.0.1 0.1.2.3"),
        ("a private address", "fd00::1 fec0::1 ff0e::1 ::a01:203 255.255.255.255"),
        (None, "11.22.33.44 ::ffff:11.22.33.44 64:ff9b::b16:212c 2a00::1"),
    ],
)
def test_the_kinds_of_address(kind, addresses):
    assert {non_public_kind(ipaddress.ip_address(one)) for one in addresses.split()} == {kind}


def test_failures_of_an_allowed_host_are_not_put_down_to_the_sandbox(soba, web):
    with socket.socket() as closed:
        closed.bind((ADDRESS, 0))
        unknown, down, missing = soba.use(
            bash("curl -s https://gone.test/"),
            bash(f"curl -s https://{ADDRESS}:{closed.getsockname()[1]}/"),
            bash(f"curl -sf http://{web.entry}/missing | head"),
            **allowing("gone.test", ADDRESS),
        )
    assert "[Cannot reach gone.test:443: the name could not be resolved.]" in unknown
    assert ": connection refused.]" in down
    assert HINT not in unknown + down + missing


def test_a_refusal_is_named_however_many_hosts_have_failed(soba):
    command = bash("curl -s 'https://[1-7].gone.test/' https://other.test/")
    events = soba.events(command, "Done.", **allowing("*.gone.test"))
    [result] = soba.server.tool_results()
    assert result.count("Cannot reach") == 5 and "`--allow-host other.test`" in result
    assert len(notices(events, "host_refused")) == 1


def test_a_name_that_dns_blocks_gets_no_flag_that_would_be_an_error(soba, monkeypatch):
    async def resolve(name):
        return ["0.0.0.0"]

    monkeypatch.setattr("soba.tools.network.connector.resolve", resolve)
    [result] = soba.use(bash("curl -s https://ads.test/"), **allowing("ads.test"))
    assert "resolves to 0.0.0.0, as a name that DNS" in result and "--allow-host" not in result


def test_read_only_mode_opens_no_entry_and_asks_nothing(soba, web):
    events = soba.events(
        bash(f"curl -sS http://{web.entry}/page; curl -s https://other.test/"),
        "Done.",
        approve=lambda request: True,
        **allowing(web.entry, permissions="read-only"),
    )
    [result] = soba.server.tool_results()
    assert "no network in read-only mode" in result and "--allow-host" not in result
    assert not web.requests and not of_type(events, "approval_requested")


def test_under_landlock_the_network_stays_closed(soba, web, monkeypatch):
    monkeypatch.setenv("SOBA_SANDBOX", "landlock")
    [result] = soba.use(bash(f"curl -sS http://{web.entry}/page"), **allowing(web.entry))
    assert "it has no network, " in result and "proxy" not in result.lower()
    assert not web.requests
    configure(network={"publish": [3000, 5173]})
    report = cli("doctor", "--allow-host", web.entry).stdout
    assert "network.publish: 3000, 5173\n  No port is published while" in report
    assert "web_fetch still follows network.allow" in report
    assert "Closed: commands cannot use network.allow, as Landlock has no network" in report


def test_the_check_command_has_the_proxy_too(soba, web):
    result = soba.run("Done.", check=f"curl -f http://{web.entry}/page", **allowing(web.entry))
    assert result.verified and len(web.requests) == 1


@pytest.mark.parametrize("logging", ["metadata", pytest.param("full", marks=pytest.mark.slow)])
def test_the_flag_adds_to_the_setting_and_records_list_the_hosts(soba, web, secure_web, logging):
    configure(network={"allow": [web.entry]}, logging=logging)
    fetch = (
        f"curl -sS --cacert authority.pem http://{web.entry}/page https://{secure_web.entry}/page"
    )
    soba.server.play(bash(f"{fetch}; {fetch}"), "Done.")
    assert soba("--allow-host", secure_web.entry, "Fetch").returncode == 0
    assert soba.server.tool_results() == ["the page\n" * 4]
    record = json.loads(cli("runs", "show", "--json").stdout)
    assert record["hosts"] == [ADDRESS]
    ports = [entry["port"] for entry in record["events"] if entry["type"] == "host_contacted"]
    assert ports == [web.port, secure_web.port]


def test_doctor_names_the_list_the_users_proxy_and_where_the_list_does_not_apply():
    configure(network={"allow": ["Example.COM."]})
    env = {"HTTPS_PROXY": "http://me:hunter2@127.0.0.1:9", "http_proxy": "socks5://127.0.0.1:9"}
    report = cli("--allow-host", "localhost:5432", "doctor", env=env).stdout
    assert "network.allow: example.com, localhost:5432\n" in report
    assert "chains to 127.0.0.1:9 (HTTPS_PROXY)" in report and "hunter2" not in report
    assert "http_proxy is not the URL of an http:// or https:// proxy" in report
    assert "Under Codex, network.allow is not applied" in report
    assert "Under Claude Code, network.allow is not applied" in report


def test_with_no_private_network_the_list_opens_nothing_and_the_model_is_told(
    soba, web, monkeypatch
):
    def fail(self, profile):
        raise SandboxUnavailable("no namespaces are left")

    monkeypatch.setattr(Bubblewrap, "create_network", fail)
    [result] = soba.use(bash(f"curl -sS http://{web.entry}/page"), **allowing(web.entry))
    assert "it has no network, " in result and not web.requests
    note = soba.server.received[-1].body["messages"][-1]["content"]
    assert note.startswith("[Soba: Mode: auto. Commands are sandboxed: no network,")
