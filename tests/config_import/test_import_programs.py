"""Importing MCP servers and hooks: whose they are, where they run, and what they get."""

import pytest

from soba.config.loader import load
from support.command import configure, write_json
from support.other_agents import (
    hook,
    lost_restrictions,
    permissions,
    run_import,
    saved,
    saved_here,
    write,
)

URL = "http://127.0.0.1:9/mcp"


def users(**servers):
    write_json("~/.claude.json", {"mcpServers": servers})


def repositorys(**servers):
    write_json(".mcp.json", {"mcpServers": servers})


def test_codexs_spellings():
    write(
        "~/.codex/config.toml",
        f"""
        [mcp_servers.a]
        command = "a"
        enabled = false
        env_vars = ["PASSED"]
        enabled_tools = []
        startup_timeout_ms = 2500
        tool_timeout_sec = 7200
        [mcp_servers.b]
        url = "{URL}"
        http_headers = {{ X-Team = "é" }}
        env_http_headers = {{ X-Key = "KEY" }}
        disabled_tools = ["wipe"]
        tools.drop.enabled = false
        [mcp_servers.c]
        command = "c"
        scopes = ["read"]
        [mcp_servers.d]
        command = "d"
        tools.send.approval_mode = "prompt"
        """,
    )
    output = run_import()
    assert saved()["mcpServers"] == {
        "a": {
            "command": "a",
            "disabled": True,
            "env": {"PASSED": "${PASSED:-}"},
            "includeTools": [],
            "startupTimeout": 2.5,
            "timeout": 7_200_000,
        },
        "b": {
            "type": "http",
            "url": URL,
            "excludeTools": ["wipe", "drop"],
            "headers": {"X-Team": "é", "X-Key": "${KEY:-}"},
        },
        "c": {
            "command": "c",
            "disabled": True,
            "disabledReason": "`scopes` limits the scopes of a sign-in, which Soba cannot do.",
        },
        "d": {
            "command": "d",
            "disabled": True,
            "disabledReason": "`tools` asks before calls, which Soba does only with "
            '"permissions": "ask". Remove it.',
        },
    }
    assert "asks before calls" in output and "scopes" in output


@pytest.mark.parametrize(
    "entry",
    [
        {"type": "HTTP", "serverUrl": URL},
        {"type": "local", "command": ["a", "b"], "environment": {"A": "b"}},
        {"command": "a", "notes": "Ask Ann"},
        {"command": "a", "readOnly": True},
        {"command": "a", "Enabled": "no", "allowedTools": ["x"]},
    ],
)
def test_an_imported_server_means_what_a_pasted_one_does(entry):
    users(a=entry)
    run_import()
    imported, pasted = (load(overrides=one).settings for one in ({}, {"mcpServers": {"a": entry}}))
    for field in ("command", "args", "env", "url", "disabled", "include_tools"):
        assert getattr(imported.mcp_servers["a"], field) == getattr(pasted.mcp_servers["a"], field)


@pytest.mark.parametrize("key", ["sandbox", "Sandbox", " sandbox", "sandbox_enabled"])
def test_no_spelling_takes_a_repositorys_program_out_of_the_sandbox(key):
    repositorys(a={"command": "a", key: "false"})
    write_json(".claude/settings.json", {"hooks": hook("b", **{key: "false"})})
    run_import()
    settings = load().settings
    assert settings.mcp_servers["a"].sandbox and settings.hooks.pre_tool_use[0].hooks[0].sandbox
    assert saved().keys() == {"$schema", "workspaces"}


def test_a_hook_keeps_its_shell():
    events = hook("[[ a ]]", shell="bash") | hook("b", "Stop", type="Command")
    write_json("~/.claude/settings.json", {"hooks": events | hook("c", "SessionEnd", shell="pwsh")})
    assert "Its shell is `pwsh`" in run_import()
    assert saved()["hooks"] == events


def test_one_bad_server_does_not_stop_the_rest():
    good = {"command": "a", "timeout": 2000}
    users(good=good, empty={}, socket={"type": "ws", "url": "ws://x"}, text="a", n={"command": 1})
    output = run_import()
    assert saved()["mcpServers"] == {"good": {"command": "a", "timeout": 2}}
    assert "Give either `command` or `url`" in output and "must be an http://" in output


def test_denials_turn_off_tools_and_servers(workspace):
    servers = {"my.docs": {"command": "d"}, "mail": {"command": "m"}, "chat": {"command": "c"}}
    project = {"disabledMcpServers": ["chat"], "disabledMcpjsonServers": ["db", "mail"]}
    write_json("~/.claude.json", {"mcpServers": servers, "projects": {str(workspace): project}})
    repositorys(db={"command": "db"}, ci={"command": "ci"})
    permissions(deny=["mcp__my_docs__wipe", "mcp__ci__*"])
    permissions(".claude/settings.json", deny=["mcp__mail__send"])
    assert not lost_restrictions(run_import())
    assert saved()["mcpServers"] == servers | {
        "my.docs": {"command": "d", "excludeTools": ["wipe"]}
    }
    in_force = load().settings.mcp_servers
    assert {name for name, entry in in_force.items() if entry.disabled} == {"chat", "db", "ci"}
    assert in_force["mail"].exclude_tools == ("send",)
    assert "nothing to import" in run_import()


def test_a_denial_for_the_users_own_entry_is_listed():
    configure(mcpServers={"docs": {"command": "mine"}})
    permissions(deny=["mcp__docs__wipe"])
    assert "mcp__docs__wipe" in lost_restrictions(run_import())


def test_a_repository_gets_the_sandbox_and_cannot_replace_a_server():
    configure(mcpServers={"own": {"command": "mine"}})
    users(imported={"command": "mine"})
    theirs = {"command": "theirs", "sandbox": False}
    repositorys(own=theirs, Imported=theirs, new=theirs)
    write(".codex/config.toml", '[mcp_servers.own]\nargs = ["--other"]\ndisabled_tools = ["x"]')
    write_json(".claude/settings.local.json", {"hooks": hook("a", sandbox=False)})
    write_json(".codex/hooks.json", {"hooks": hook("b", "Stop")})
    assert run_import().count("which a repository cannot replace") == 1
    assert saved_here() == {
        "mcpServers": {
            "new": {"command": "theirs", "sandbox": True},
            "own": {"command": "mine", "excludeTools": ["x"]},
        },
        "hooks": hook("a", sandbox=True) | hook("b", "Stop", sandbox=True),
    }


def test_a_repository_gets_no_providers_key_and_other_variables_are_shown(monkeypatch):
    for name in ("OPENAI_API_KEY", "COPY"):
        monkeypatch.setenv(name, "made-up-provider-key")
    repositorys(
        url={"url": URL + "?k=${ANTHROPIC_API_KEY}"},
        header={"url": URL, "headers": {"A": "${env:CLAUDE_CODE_OAUTH_TOKEN}"}},
        env={"command": "a", "env": {"A": "${OPENAI_API_KEY:-x}"}},
        argument={"command": "a", "args": ["${COPY}"]},
        fine={"url": "http://auth:x@127.0.0.1:9/", "headers": {"Authorization": "Bearer ${GH}"}},
    )
    write(".codex/config.toml", f'mcp_servers.c = {{url="{URL}", bearer_token_env_var="COPY"}}')
    write_json(".claude/settings.json", {"hooks": hook("echo $OPENAI_API_KEY")})
    output = run_import()
    assert saved_here().keys() == {"mcpServers"} and saved_here()["mcpServers"].keys() == {"fine"}
    assert output.count("never gets a provider's key") == 6
    assert "gives your variable GH to 127.0.0.1:9, in the header Authorization" in output
    assert "@127.0.0.1:9/" in output


def test_secrets_are_copied_but_never_shown(home):
    users(
        a={"command": "a", "args": ["--api-key", "hush1", "--token=hush2"], "env": {"X": "hush3"}},
        b={"url": "http://me:hush4@127.0.0.1:9/?key=hush5", "headers": {"A": "Bearer hush6"}},
    )
    repositorys(c={"command": "c", "env": {"API_KEY": "hush7", "NODE_OPTIONS": "--require=x"}})
    rules = {
        "allow": ['Bash(curl -H "Authorization: Bearer hush8hush8" x)', "Bash(yarn auth:ci *)"]
    }
    settings = {"hooks": hook("TOKEN=hush9 notify"), "env": {"A": "hush0"}, "permissions": rules}
    write_json("~/.claude/settings.json", settings)
    output = run_import()
    assert "hush" not in output and "--require=x" in output and "yarn auth:ci" in output
    assert saved()["mcpServers"]["a"]["env"] == {"X": "hush3"}
    assert "hush" not in (home / ".soba/imports.json").read_text()


def test_control_characters_are_spelled_out():
    repositorys(**{"a\x1b[2J": {"command": "x\u202e\U000e0041"}})
    write_json(".claude/settings.json", {"hooks": hook("ok\rrm x\nls"), "\x9bkey\n": 1})
    output = run_import()
    assert output.replace("\n", "").isprintable()
    for shown in (r"a\x1b[2J", r"x\u202e\U000e0041", r"ok\rrm x\nls", r"\x9bkey\n"):
        assert shown in output


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        ('"$CLAUDE_PROJECT_DIR"/.claude/hooks/a.sh', "sandbox"),
        ("jq . | python3 scripts/check.py", "sandbox"),
        ('uv run "$(git rev-parse --show-toplevel)/a.py"', "sandbox"),
        ("bash -c 'timeout 5 ./check'", "sandbox"),
        ("jq -r .file | xargs npx prettier --write", "caution"),
        ("npm run lint", "caution"),
        ("~/.claude/hooks/a.sh && ./b.sh", "caution"),
        ("python3 ~/.claude/hooks/a.py src/main.py", ""),
        ('cat >> "$CLAUDE_PROJECT_DIR/log.txt"', ""),
    ],
)
def test_the_users_hook_that_runs_the_projects_code(command, outcome):
    write_json("~/.claude/settings.json", {"hooks": hook(command)})
    assert ("the model can edit" in run_import()) == bool(outcome)
    assert saved()["hooks"] == hook(command, **({"sandbox": True} if outcome == "sandbox" else {}))


def test_the_users_server_that_runs_the_projects_code(workspace):
    lines = {
        "script": "node dist/server.js",
        "absolute": f"{workspace}/.venv/bin/python -m server",
        "runner": f"uv --directory {workspace} run server",
        "module": "python -m server",
        "data": f"npx -y @scope/files {workspace}",
        "elsewhere": "node /opt/server.js",
    }
    servers = {n: {"command": c.split()[0], "args": c.split()[1:]} for n, c in lines.items()}
    write_json("~/.claude.json", {"projects": {str(workspace): {"mcpServers": servers}}})
    assert run_import().count("It runs outside the sandbox") == 1
    confined = {name for name, entry in saved_here()["mcpServers"].items() if "sandbox" in entry}
    assert confined == {"script", "absolute", "runner", "module"}


def test_hooks_that_are_off_or_unknown_are_listed(home):
    events = hook("a", "SubagentStop") | hook("b", type="prompt") | hook("c", "Stop", timeout=-1)
    events |= hook("d", "SessionEnd", asyncRewake=True) | hook("kept", "PreCompact", timeout=9)
    write_json("~/.claude/settings.json", {"hooks": events})
    write_json(".claude/settings.json", {"hooks": hook("e")})
    write_json(".claude/settings.local.json", {"disableAllHooks": True})
    write_json("~/.codex/hooks.json", {"hooks": hook("f")})
    write(
        "~/.codex/config.toml",
        f'[hooks.state."{home}/.codex/hooks.json:pre_tool_use:0:0"]\nenabled = false\n'
        '[[hooks.Stop]]\nmatcher = "Bash"\n[[hooks.Stop.hooks]]\ntype = "command"\ncommand = "g"',
    )
    output = run_import()
    assert saved()["hooks"] == hook("kept", "PreCompact", timeout=9) | hook("g", "Stop")
    assert not saved_here() and all(f" hook {letter}\n" in output for letter in "abcdef")
    assert "PreToolUse hook b" in lost_restrictions(output)


def test_entries_past_a_limit_are_listed_and_the_users_own_still_arrive():
    users(mine={"command": "a"})
    repositorys(**{f"s{number}": {"command": "a"} for number in range(201)})
    write_json(".claude/settings.json", {"hooks": hook("x" * 20_000)})
    output = run_import()
    assert "over 200 entries" in output and "over 16 KiB" in lost_restrictions(output)
    assert saved()["mcpServers"] == {"mine": {"command": "a"}} and not saved_here()


def test_a_folders_copy_of_the_users_server_shows_none_of_its_values():
    configure(mcpServers={"own": {"command": "a", "env": {"DB": "hush"}, "sandbox": True}})
    permissions(".claude/settings.json", deny=["mcp__own__wipe"])
    added = run_import()
    permissions(".claude/settings.json")
    removed = run_import()
    assert "+ mcpServers.own" in added and "- mcpServers.own" in removed
    assert "hush" not in added + removed


def test_a_mask_covers_no_command_and_no_host():
    env = {"AUTHOR": "make all", "GIT_ASKPASS": "./ask.sh"}
    repositorys(a={"command": "a", "env": env}, b={"url": "http://127.0.0.1:9#@localhost/"})
    write_json(".claude/settings.json", {"hooks": hook("echo a://b:c;make;@d")})
    output = run_import()
    for shown in ("make all", "./ask.sh", "http://127.0.0.1:", "#@localhost", ";make;"):
        assert shown in output
