"""`soba mcp`, and signing in."""

import json

import pytest

from support.command import cli, configure, notices, write_json
from support.mcp_peers import OddOverHttp, odd, serving
from support.script import call


def saved(home):
    return json.loads((home / ".soba/config.json").read_text())


@pytest.mark.slow
def test_add_list_and_remove(home, workspace):
    assert "No MCP server" in cli("mcp").stdout
    configure(unknown="kept")
    cli("mcp", "add", "a", "--env", "K=v=1", "--", "./run", "--url", "--", ".", check=True)
    url = "http://me:password@127.0.0.1:9/mcp?key=hush"
    cli("mcp", "add", "b", "--url", url, "--header", "X-Key: a: b", check=True)
    assert saved(home)["mcpServers"] == {
        "a": {"command": f"{workspace}/run", "args": ["--url", "--", "."], "env": {"K": "v=1"}},
        "b": {"url": url, "headers": {"X-Key": "a: b"}},
    }
    assert cli("mcp", "list").stdout.endswith("b     http://127.0.0.1:9/mcp\n")
    cli("mcp", "remove", "a", check=True)
    assert [row["name"] for row in json.loads(cli("mcp", "list", "--json").stdout)] == ["b"]
    assert saved(home)["unknown"] == "kept"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("add x", "Give a command or a URL"),
        ("add x --url ftp://x", "must be an http"),
        ("add x --env K -- run", "NAME=VALUE"),
        ("add x --header A:b -- run", "--header goes with --url"),
        ("add local -- run", "soba mcp remove local"),
        ("remove locl", "Did you mean `local`"),
        ("login local", "has no sign-in"),
    ],
)
def test_mistakes_change_nothing(home, arguments, message):
    configure(mcpServers={"local": {"command": "a"}})
    done = cli("mcp", *arguments.split())
    assert done.returncode == 2 and message in done.stderr
    assert saved(home) == {"mcpServers": {"local": {"command": "a"}}}


@pytest.mark.slow
def test_the_interface_shows_each_server(soba):
    configure(mcpServers={"o": odd(), "gone": {"command": "missing"}})
    with soba.terminal() as terminal:
        terminal.expect("scripted")
        terminal.send("/mcp\r")
        terminal.expect("mcp__o__about")
        terminal.expect("gone")


@pytest.fixture
def browser(tmp_path, monkeypatch):
    """A browser that follows redirects. The file that this gives exists once it has been opened."""
    program, opened = tmp_path / "browser", tmp_path / "opened"
    program.write_text(
        "#!/usr/bin/env python\n"
        "import sys, urllib.request as r\n"
        f"open({str(opened)!r}, 'w')\n"
        "r.build_opener(r.ProxyHandler({})).open(sys.argv[1])\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(program))
    return opened


@pytest.mark.slow
def test_signing_in(soba, home, browser):
    def warnings(**options):
        return "".join(notices(soba.events("Done.", **options), "mcp"))

    with OddOverHttp(guarded=True) as remote:
        configure(mcpServers={"o": {"url": remote.url}})
        assert warnings().endswith("soba mcp login o") and not browser.exists()

        done = cli("mcp", "login", "o")
        assert done.stdout == "Signed in to o.\n" and remote.origin in done.stderr
        tokens = home / ".soba/mcp-tokens.json"
        assert tokens.stat().st_mode & 0o777 == 0o600
        assert json.loads(tokens.read_text())["version"] == 1
        browser.unlink()

        def after_expiry(body):
            remote.access.clear()
            return call("mcp__o__a_b")

        assert soba.use(call("mcp__o__a_b"), after_expiry) == ["a.b", "a.b"]
        assert remote.grants == ["authorization_code", "refresh_token"]
        assert warnings() == ""

        assert "soba mcp login o" in warnings(**serving(o={"url": f"{remote.url}2"}))
        assert {sent["Authorization"] for path, _, sent in remote.received if "2" in path} == {None}

        def after_revocation(body):
            remote.refresh.clear()
            return after_expiry(body)

        assert "soba mcp login o" in soba.use(after_revocation)[0] and not browser.exists()

        assert cli("mcp", "logout", "o").stdout == "Signed out of o.\n"
        assert "token" not in tokens.read_text()

        write_json(tokens, {"version": 2})
        assert "newer Soba" in warnings()


@pytest.mark.slow
def test_declining_to_sign_in(browser):
    with OddOverHttp(guarded=True) as remote:
        remote.consents = False
        configure(mcpServers={"o": {"url": remote.url}})
        done = cli("mcp", "login", "o")
    assert done.returncode == 1 and "Cannot sign in" in done.stderr and remote.grants == []
