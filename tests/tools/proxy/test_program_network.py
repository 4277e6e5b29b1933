"""The network of sandboxed hooks and MCP servers, and the proxies of other local servers."""

import base64
import sys

import pytest

from support.command import notices, of_type
from support.hosts import ADDRESS
from support.mcp_peers import serving
from support.npm import publish_npm_package
from support.programs import need
from support.sandboxed_programs import SOURCE, in_session, run_hook, sh, shell_server, warnings
from support.script import bash

PROXY = "http://ann:s3cret%21word@proxy.example.test:3128"


@pytest.mark.parametrize("mode", [pytest.param("auto", marks=pytest.mark.slow), "full"])
def test_a_hook_reaches_only_the_allowed_hosts(soba, web, lookups, mode):
    async def work(session):
        hosts = (ADDRESS, "other.example.test", "other.example.test")
        pages = [await run_hook(session, f"curl -s http://{h}:{web.port}/page") for h in hosts]
        return pages, warnings(session)

    pages, told = in_session(soba, work, permissions=mode, **{"network.allow": [web.entry]})
    assert pages[0] == "the page\n" and len(web.requests) == 1 and not lookups
    other = f"other.example.test:{web.port}"
    assert told == [
        f"The hook: The connection to {other} was refused. To allow it, use `--allow-host {other}`."
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "reason"), [("full", "which must be listed too"), ("read-only", "read-only mode")]
)
def test_a_listed_name_is_refused_as_for_a_command(soba, web, mode, reason):
    command = f"curl -s http://a.example.test:{web.port}/page"
    settings = {"permissions": mode, "network.allow": ["a.example.test"]}
    assert reason in in_session(soba, lambda session: run_hook(session, command), **settings)
    assert not web.requests


@pytest.mark.slow
def test_a_server_has_the_sessions_localhost_and_the_listed_ports(soba, server, workspace):
    (workspace / "page").write_text("from the job")
    port = server.url.split(":")[2].partition("/")[0]
    *_, page, service = soba.use(
        bash(f"{sys.executable} -m http.server -b 127.0.0.1 8123", background=True),
        sh("curl -s --retry 9 --retry-connrefused localhost:8123/page"),
        sh(f"curl -so /dev/null localhost:{port}/v1/models; echo $?"),
        **serving({"network.allow": [f"localhost:{port}"]}, s=shell_server()),
    )
    assert page == "from the job\ncall 1" and service == "0\ncall 2"


@pytest.mark.slow
def test_npx_works_once_the_registry_is_allowed(soba, secure_web, public, workspace, monkeypatch):
    need("npx")
    origin = f"https://packages.example.test:{secure_web.port}"
    manifest = {"name": "tiny", "version": "1.0.0", "bin": {"tiny": "server.py"}}
    publish_npm_package(public, origin, manifest, {"server.py": f"#!{sys.executable}\n{SOURCE}"})
    monkeypatch.setenv("NPM_CONFIG_CAFILE", str(workspace / "authority.pem"))
    env = {
        "npm_config_registry": origin,
        "npm_config_audit": "false",
        "npm_config_fetch_retries": "0",
    }
    entry = {"command": "npx", "args": ["-y", "tiny"], "env": env, "sandbox": True}

    [message] = notices(soba.events("Done.", **serving(s=entry)), "mcp")
    assert f"`--allow-host packages.example.test:{secure_web.port}`" in message
    allowed = {"network.allow": ["packages.example.test", ADDRESS]}
    events = soba.events(sh("echo hello"), "Done.", **serving(allowed, s=entry))
    assert notices(events, "mcp") == []
    assert of_type(events, "tool_finished")[0].text == "hello\ncall 1"


def variables_of(soba, **entry):
    [text] = soba.use(sh("env"), **serving(s=shell_server(**entry)))
    return dict(line.split("=", 1) for line in text.splitlines() if "=" in line)


@pytest.fixture
def company(monkeypatch):
    variables = {
        **dict.fromkeys(("https_proxy", "ALL_PROXY", "npm_config_proxy", "PIP_PROXY"), PROXY),
        **dict.fromkeys(("SSL_CERT_FILE", "NPM_CONFIG_CAFILE", "PIP_CERT"), "/etc/company.pem"),
        "NO_PROXY": ".example.test",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_a_server_with_no_sandbox_gets_the_users_proxy(soba, company):
    found = variables_of(soba, sandbox=False, cwd=".", env={"all_proxy": "http://own:1"})
    assert (
        found["https_proxy"] == found["PIP_PROXY"] == "http://[key hidden]@proxy.example.test:3128"
    )
    assert found["SSL_CERT_FILE"] == found["NPM_CONFIG_CAFILE"] == "/etc/company.pem"
    assert found["no_proxy"] == found["NO_PROXY"] == ".example.test,localhost,127.0.0.1,::1"
    assert found["all_proxy"] == "http://own:1" and "ALL_PROXY" not in found


@pytest.mark.slow
def test_a_proxys_password_is_masked_in_every_form(soba, company, monkeypatch):
    monkeypatch.setenv("http_proxy", "bo:pw@proxy.example.test:3128")
    header = base64.b64encode(b"ann:s3cret!word").decode()
    script = f"echo s3cret%21word 's3cret!word' {header} http://$http_proxy ${{#https_proxy}}"
    [text] = soba.use(sh(script), **serving(s=shell_server(sandbox=False, cwd=".")))
    assert "s3cret" not in text and header not in text and "bo:pw" not in text
    assert text.endswith(f" {len(PROXY)}\ncall 1")


@pytest.mark.slow
def test_a_sandboxed_server_gets_the_certificates_and_sobas_proxy(soba, company):
    found = variables_of(soba, env={"HTTPS_PROXY": "http://own:1", "SEEN": "${https_proxy}"})
    assert found["SSL_CERT_FILE"] == found["PIP_CERT"] == "/etc/company.pem"
    assert found["HTTPS_PROXY"].startswith("http://127.0.0.1:") and found["SEEN"] == ""
    assert not [value for value in found.values() if "proxy.example.test" in value]
