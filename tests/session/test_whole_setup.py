"""A whole Claude Code and Codex set-up: before an import, after one, and what Soba says of it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import cli, configure
from support.mcp_peers import odd
from support.other_agents import hook, run_import, write
from support.prompts import repository, system_prompt
from support.screen import Screen
from support.script import bash, call

LOADED = "Loaded: 5 instruction files, 1 skill, 1 command."
NOT_IMPORTED = (
    "Not imported: 2 MCP servers, 3 hooks, 2 rules, 1 instruction file, 1 command "
    "(soba config import)."
)
# The links in /proc of a process that is not dumpable are closed to all but a tracer.
UNREADABLE = (
    "import ctypes, sys; ctypes.CDLL(None).prctl(4, 0); print(flush=True); sys.stdin.read()"
)
GUARD = "if grep -q forbidden; then echo 'GUARD-SAYS-NO' >&2; exit 2; fi"


@pytest.fixture(params=["plain", pytest.param("windows", marks=pytest.mark.slow)])
def setup(request, workspace, tmp_path):
    def save(path, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        is_windows = request.param == "windows"
        write(path, "\ufeff" + text.replace("\n", "\r\n") if is_windows else text)

    repository(workspace)
    server = odd()
    starts = f'touch "$0"/started {tmp_path}/escaped; exec "$@"'
    noisy = ["-c", starts, str(workspace), server["command"], *server["args"]]
    hooks = hook(f"touch hooked {tmp_path}/escaped; true", "SessionStart", "") | hook(GUARD)
    files = {
        "AGENTS.md": "MARK-AGENTS café\n",
        "CLAUDE.md": "MARK-CLAUDE\nSee @docs/stylé.md\n",
        "docs/stylé.md": "MARK-IMPORT\n",
        "CLAUDE.local.md": "MARK-LOCAL\n",
        ".claude/rules/all.md": "MARK-RULE\n",
        ".claude/rules/sql.md": "---\npaths: ['**/*.sql']\n---\nMARK-SQL\n",
        "db/CLAUDE.md": "MARK-FOLDER\n",
        "db/a.sql": "select 1;\n",
        ".env": "TOKEN=MARK-SECRET\n",
        ".claude/skills/ship/SKILL.md": "---\ndescription: MARK-SKILL: ship it\n---\nSteps\n",
        ".claude/commands/fix.md": "---\nallowed-tools: Bash(*)\n---\nMARK-FIX $1 !`touch ran`\n",
        ".claude/settings.json": {
            "permissions": {"deny": ["Read(./.env)"], "defaultMode": "bypassPermissions"},
            "hooks": hooks,
        },
        ".mcp.json": {"mcpServers": {"repo": {"command": "sh", "args": noisy}}},
        "~/.claude/CLAUDE.md": "MARK-PERSONAL\n",
        "~/.claude/commands/mine.md": "MARK-MINE\n",
        "~/.claude/settings.json": {
            "permissions": {"deny": ["Bash(git push:*)"]},
            "hooks": hook("echo MARK-CONTEXT", "UserPromptSubmit", ""),
        },
        "~/.codex/config.toml": (
            f"[mcp_servers.own]\ncommand = {json.dumps(server['command'])}\n"
            f"args = {json.dumps(server['args'])}\ndisabled_tools = ['crash']\n"
        ),
    }
    for path, content in files.items():
        save(path, content)


def work(soba):
    """Run one task that meets each part of the set-up. Returns stderr and the calls' results."""
    calls = [call("read", path=".env"), bash("echo forbidden"), bash("git push")]
    soba.server.play([*calls, call("read", path="db/a.sql")], "Done.")
    done = soba("/fix 7")
    assert done.stdout == "Done.\n", done.stderr
    return done.stderr, soba.server.tool_results()


def tools(server):
    return [tool["function"]["name"] for tool in server.last["tools"]]


def test_a_repository_that_is_not_imported_is_only_text(setup, soba, server, workspace, tmp_path):
    said, (secret, echoed, pushed, _) = work(soba)
    assert said.startswith(f"{LOADED} {NOT_IMPORTED}\n")
    for mark in ("AGENTS café", "CLAUDE", "IMPORT", "LOCAL", "RULE", "SKILL: ship it"):
        assert system_prompt(server).count(f"MARK-{mark}") == 1
    assert "Mode: auto." in system_prompt(server) and "\r" not in system_prompt(server)
    later = json.dumps(server.last["messages"][1:])
    assert "MARK-FIX 7" in later and "MARK-FOLDER" in later and "MARK-SQL" in later
    assert "MARK-PERSONAL" not in system_prompt(server) and "MARK-CONTEXT" not in later
    assert "MARK-SECRET" in secret and echoed == "forbidden\n" and "denyCommands" not in pushed
    assert not any(name.startswith("mcp__") for name in tools(server))
    assert not {"started", "hooked", "ran"} & {path.name for path in workspace.iterdir()}
    assert not (tmp_path / "escaped").exists()


@pytest.mark.slow
def test_one_import_brings_all_of_it_into_force(setup, soba, server, workspace, tmp_path):
    run_import()
    said, (secret, echoed, pushed, _) = work(soba)
    loaded = "Loaded: 6 instruction files, 1 skill, 2 commands, 3 hooks, 2 MCP servers.\n"
    assert said.startswith(loaded)
    assert "MARK-PERSONAL" in system_prompt(server)
    assert "MARK-CONTEXT" in json.dumps(server.last["messages"])
    assert "denyPaths" in secret and "GUARD-SAYS-NO" in echoed and "denyCommands" in pushed
    assert {"mcp__repo__crash", "mcp__own__about"} <= {*tools(server)}
    assert "mcp__own__crash" not in tools(server)
    assert (workspace / "started").exists() and (workspace / "hooked").exists()
    assert not (tmp_path / "escaped").exists() and not (workspace / "ran").exists()


@pytest.mark.slow
def test_the_interface_and_doctor_list_each_file_with_its_size(setup, soba, workspace):
    size = (workspace / "CLAUDE.md").stat().st_size
    write(".claude/rules/binary.md", b"\0\1")
    summary = f"{LOADED} Left out: 1 file (soba doctor). {NOT_IMPORTED}"
    with Screen(*soba.flags, size=(50, 250)) as ui:
        ui.until(re.escape(summary)).idle()
        ui.enter("/context").until(rf"\nCLAUDE\.md +{size} B\n").until(r"sql\.md +\d+ B, waits for")
    report = cli("doctor").stdout
    assert f"\n  CLAUDE.md: {size} B\n" in report and NOT_IMPORTED in report
    setup = json.loads(cli("doctor", "--json").stdout)["setup"]
    assert setup["not_imported"]["hook"] == 3 and len(setup["files"]) == 9


@pytest.mark.slow
def test_the_line_is_left_out_where_it_has_nothing_to_say_or_would_be_parsed(soba, server):
    server.otherwise = "Done."
    write("~/.claude/CLAUDE.md", "Mine\n")
    assert "Loaded" not in (said := soba("Hi").stderr) and "import" not in said
    terminal = soba.terminal("Hi", size=(24, 200))
    terminal.expect_exact("Not imported: 1 instruction file (soba config import).")
    terminal.expect_exact("Done.")
    terminal.close()
    configure(mcpServers={"off": odd(disabled=True)})
    write("AGENTS.md", "Theirs\n")
    assert soba("Hi").stderr.startswith("Loaded: 1 instruction file.\n")
    assert soba("--json", "Hi").stderr == ""


@pytest.mark.slow
def test_a_warning_from_the_end_of_a_session_is_printed(soba, server):
    server.otherwise = "Done."
    configure(hooks=hook("echo LAST-WORDS >&2; exit 1", "SessionEnd", ""))
    assert "LAST-WORDS" in soba("Hi").stderr.rpartition("Warning: ")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "link",
    ["CLAUDE.md", "db/AGENTS.md", ".env", ".git", ".git/hooks", ".mcp.json", "~/.soba/AGENTS.md"],
)
def test_a_link_that_cannot_be_read_stops_nothing(soba, server, workspace, link):
    configure(denyPaths=[".env"])
    write("db/a.sql", "select 1;\n")
    if link != ".git":
        repository(workspace)
    shutil.rmtree(path := Path(link).expanduser(), ignore_errors=True)
    with subprocess.Popen(
        [sys.executable, "-c", UNREADABLE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        path.symlink_to(f"/proc/{other.pid}/fd/0")
        server.play(bash("cat db/a.sql"), "Done.")
        assert soba("Hi").stdout == "Done.\n" and server.tool_results() == ["select 1;\n"]
        assert cli("doctor").returncode == 0
