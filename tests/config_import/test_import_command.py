"""`soba config import` as a whole: asking, repeating, failing, and what a session then does."""

import json
import os
import subprocess
import sys

import pytest

from soba.config.loader import load
from soba.config_import.apply import apply_plan
from soba.config_import.locations import find_sources
from soba.config_import.pending import count_pending
from soba.config_import.plan import find_setup, plan_import
from soba.core.errors import ConfigError, StorageError
from support.command import cli, configure, full_disk, terminal, write_json
from support.mcp_peers import odd
from support.other_agents import (
    contents,
    hook,
    lost_restrictions,
    permissions,
    run_import,
    saved,
    saved_here,
    write,
)
from support.programs import need
from support.script import bash, call


@pytest.fixture
def setup(workspace):
    rules = {"allow": ["Bash(npm test:*)"], "deny": ["Bash(git push *)", "Read(./.env)"]}
    settings = {"permissions": rules, "hooks": hook("echo mine"), "model": "opus"}
    write_json("~/.claude/settings.json", settings)
    write_json("~/.claude.json", {"mcpServers": {"o": odd()}, "oauthAccount": {"id": "ACCOUNT"}})
    write("~/.claude/CLAUDE.md", "Be brief.\n")
    write("~/.claude/commands/git/ship.md", "Ship $ARGUMENTS\n")
    write("~/.claude/skills/pdf/SKILL.md", "---\ndescription: Fill in forms\n---\nSteps\n")
    write("~/.codex/rules/default.rules", 'prefix_rule(["sudo"], "forbidden")\n')
    write_json(".mcp.json", {"mcpServers": {"db": {"command": "node", "args": ["db.js"]}}})
    write_json(".claude/settings.json", {"hooks": hook("./check.sh")})


def test_one_import_copies_it_all_and_a_second_adds_nothing(setup, home, workspace):
    theirs = contents(home, workspace)
    assert count_pending(load()) == {
        "MCP server": 2,
        "hook": 2,
        "rule": 4,
        "instruction file": 1,
        "command": 1,
        "skill": 1,
    }
    preview = run_import("--dry-run")
    assert contents(home, workspace) == theirs and not (home / ".soba").exists()
    assert '+ denyCommands: "git push"' in preview and "does not choose a model" in preview

    assert run_import().startswith(preview.rpartition("This was")[0])
    assert saved() == {
        "$schema": "./soba.config.schema.json",
        "mcpServers": {"o": odd()},
        "allowSandboxedCommands": ["npm test"],
        "denyCommands": ["git push", "sudo"],
        "denyPaths": [".env"],
        "hooks": hook("echo mine"),
        "workspaces": {
            str(workspace): {
                "mcpServers": {"db": {"command": "node", "args": ["db.js"], "sandbox": True}},
                "hooks": hook("./check.sh", sandbox=True),
            }
        },
    }
    assert load().warnings == () and count_pending(load()) == {}
    after = contents(home, workspace)
    assert theirs.items() <= after.items()
    assert not [path for path in after.keys() - theirs.keys() if path.stat().st_mode & 0o077]
    assert not [data for data in contents(home / ".soba").values() if b"ACCOUNT" in data]
    assert "nothing to import" in run_import() and contents(home, workspace) == after


@pytest.mark.slow
def test_a_session_obeys_what_was_imported(setup, soba):
    os.remove(".mcp.json"), os.remove(".claude/settings.json")
    write("deep/.env", "SECRET=1")
    run_import()
    pushed, read = soba.use(bash("git push origin"), call("read", path="deep/.env"))
    assert "denyCommands" in pushed and "denyPaths" in read
    assert "mcp__o__about" in soba.server.tool_names()
    assert "Fill in forms" in json.dumps(soba.server.last)


def test_with_no_terminal_it_changes_nothing(setup, home):
    done = cli("config", "import", stdin="y\n")
    assert done.returncode == 2 and "soba config import --yes" in done.stderr
    assert "git push" in done.stdout and not (home / ".soba").exists()


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["y", ""])
def test_at_a_terminal_it_asks(setup, answer):
    with terminal("config", "import") as shell:
        shell.expect_exact("Import this? [y/N]")
        shell.sendline(answer)
        shell.expect("Imported" if answer else "Nothing was changed")
    assert bool(saved()) == bool(answer)


def test_the_gate_opens_no_file_and_imports_little(home, workspace, monkeypatch):
    assert not any(find_sources(workspace)) and "nothing to import" in run_import()
    permissions(deny=["Bash(rm *)"])
    assert find_sources(workspace) == find_sources(home) == (True, False)
    os.mkfifo(".mcp.json")
    assert find_sources(workspace).from_repository
    code = "import soba.config_import.locations, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if "config_import." in name] == [
        "soba.config_import.locations"
    ]
    assert "soba.config.loader" not in modules


def test_a_changed_repository_replaces_what_it_gave(setup):
    permissions(".claude/settings.local.json", deny=["Bash(make *)"])
    run_import()
    before = load().settings
    write_json(".mcp.json", {"mcpServers": {"db": {"command": "node", "args": ["v2.js"]}}})
    write_json(".claude/settings.json", {"hooks": hook("./v2.sh")})
    os.remove(".claude/settings.local.json")
    assert load().settings == before
    assert count_pending(load()) == {"MCP server": 1, "hook": 1}
    assert "may lift a restriction" in run_import()
    assert saved_here() == {
        "mcpServers": {"db": {"command": "node", "args": ["v2.js"], "sandbox": True}},
        "hooks": hook("./v2.sh", sandbox=True),
        "denyCommands": [],
    }


def test_the_users_edits_outlast_later_imports(setup, workspace):
    run_import()
    edited = saved()
    edited["denyCommands"].remove("sudo")
    entry = edited["workspaces"][str(workspace)]
    entry["mcpServers"]["db"]["timeout"] = 5
    entry["hooks"]["PreToolUse"][0]["hooks"][0]["timeout"] = 5
    configure(**edited)
    write_json(".mcp.json", {"mcpServers": {"db": {"command": "other"}}})
    os.remove(".claude/settings.json")
    assert count_pending(load()) == {}
    output = run_import()
    assert saved() == edited and output.count("yours stays") == 2 and "You have removed" in output


def test_what_the_user_wrote_first_is_never_taken_for_an_import(workspace):
    own = {"denyCommands": ["make"], "hooks": {"Stop": [{"hooks": [{"command": "a"}]}]}}
    configure(unknown=1, workspaces={f"{workspace}/": own})
    permissions(".claude/settings.json", deny=["Bash(make *)", "Bash(rake *)"])
    run_import()
    os.remove(".claude/settings.json")
    run_import()
    assert saved() == {"unknown": 1, "workspaces": {f"{workspace}/": own}}


def test_deleting_or_breaking_a_source_loses_nothing(setup, home):
    run_import()
    before = contents(home / ".soba")
    subprocess.run(["rm", "-r", home / ".claude", home / ".codex"], check=True)
    write_json("~/.claude.json", {})
    write(".mcp.json", '{"mcpServers": {"db": {"command": 7}}}')
    write(".claude/settings.json", "{")
    assert "Line 1, column 2" in lost_restrictions(run_import())
    assert contents(home / ".soba") == before


def test_deleting_the_settings_starts_again(setup, home):
    run_import()
    before = saved()
    (home / ".soba/config.json").unlink()
    run_import()
    assert saved() == before


def test_a_failure_half_way_is_finished_by_the_next_import(setup, home):
    blocker = write("~/.soba/commands/git", "not a folder")
    with pytest.raises(StorageError, match=r"ship\.md.*The rest was imported"):
        run_import()
    assert saved()["denyPaths"] and blocker.read_text() == "not a folder"
    blocker.unlink()
    assert "In all: add 1 command." in run_import()
    write("~/.claude/commands/git/ship.md", "Version 2")
    run_import()
    assert (home / ".soba/commands/git/ship.md").read_text() == "Version 2"


@pytest.mark.slow
def test_a_full_disk_changes_nothing(setup):
    configure(theme="forest", extraInstructions=["x" * 9000])
    before = saved()
    done = cli("config", "import", "--yes", **full_disk(8000))
    assert done.returncode == 1 and "File too large" in done.stderr and saved() == before
    run_import()
    assert saved()["denyCommands"] == ["git push", "sudo"] and count_pending(load()) == {}


def test_only_what_was_shown_is_written(setup):
    findings = find_setup(load())
    plan = plan_import(findings)
    configure(mcpServers={"db": {"command": "mine"}})
    with pytest.raises(ConfigError, match="changed meanwhile"):
        apply_plan(plan, findings)
    assert saved() == {"mcpServers": {"db": {"command": "mine"}}}


@pytest.mark.parametrize(("record", "message"), [('{"version": 2}', "newer Soba"), ("{", "delete")])
def test_an_unusable_record_is_named(setup, record, message):
    write("~/.soba/imports.json", record)
    assert count_pending(load()) == {}
    with pytest.raises(ConfigError, match=message):
        run_import()


def test_a_subfolder_gets_the_repositorys_items_with_their_paths(workspace, monkeypatch):
    (workspace / ".git").mkdir()
    write("check.sh", 'echo "$CLAUDE_PROJECT_DIR"')
    settings = {"hooks": hook("sh check.sh"), "permissions": {"deny": ["Read(/key)"]}}
    write_json(".claude/settings.json", settings)
    write_json(".mcp.json", {"mcpServers": {"db": {"command": "${CLAUDE_PROJECT_DIR}/db"}}})
    monkeypatch.chdir(write("web/x", "").parent)
    assert "This is a subfolder" in run_import()
    entry = saved_here()
    assert entry["denyPaths"] == [f"{workspace}/key"]
    server = {"command": f"{workspace}/db", "cwd": str(workspace), "sandbox": True}
    assert entry["mcpServers"] == {"db": server}
    command = entry["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    assert subprocess.check_output(["bash", "-c", command], text=True) == f"{workspace}\n"


def test_in_the_home_folder_the_users_files_are_not_a_repositorys(setup, home, monkeypatch):
    monkeypatch.chdir(home)
    run_import()
    assert saved()["hooks"] == hook("echo mine") and "workspaces" not in saved()


@pytest.mark.slow
@pytest.mark.parametrize("moved", [False, True])
def test_what_the_real_programs_write(moved, home, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
    for variable in ("CLAUDE_CONFIG_DIR", "CODEX_HOME") if moved else ():
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    claude, codex, url = need("claude"), need("codex"), "http://127.0.0.1:9/mcp"
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    for command in (
        ["git", "init", "-q"],
        ["git", *identity, "commit", "-q", "--allow-empty", "-m", "First"],
        ["git", "worktree", "add", "-q", tmp_path / "linked"],
        [claude, "mcp", "add", "-s", "user", "-t", "sse", "user", url, "-H", "X-Key: ${K}"],
        [claude, "mcp", "add", "local", "--", "docs-server"],
        [claude, "mcp", "add", "-s", "project", "shared", "--", "node", "s.js"],
        [codex, "mcp", "add", "codex", "--env", "A=b", "--", "npx", "x"],
        [codex, "mcp", "add", "web", "--url", url, "--bearer-token-env-var", "T"],
    ):
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert "Not carried over" not in run_import()
    assert saved()["mcpServers"] == {
        "user": {"type": "sse", "url": url, "headers": {"X-Key": "${K}"}},
        "codex": {"command": "npx", "args": ["x"], "env": {"A": "b"}},
        "web": {"type": "http", "url": url, "headers": {"Authorization": "Bearer ${T}"}},
    }
    shared = {"command": "node", "args": ["s.js"], "sandbox": True}
    assert saved_here()["mcpServers"] == {"local": {"command": "docs-server"}, "shared": shared}
    monkeypatch.chdir(tmp_path / "linked")
    run_import()
    assert saved_here()["mcpServers"] == {"local": {"command": "docs-server"}}


@pytest.mark.parametrize(
    ("name", "file"),
    [("CODEX_HOME", ".codex/hooks.json"), ("CLAUDE_CONFIG_DIR", "tools/claude/settings.json")],
)
def test_a_variable_cannot_make_a_repositorys_files_the_users(name, file, monkeypatch):
    write_json(file, {"hooks": hook("a")})
    monkeypatch.setenv(name, os.path.dirname(file))
    with pytest.raises(ConfigError, match=f"env -u {name} soba config import"):
        run_import()
    assert not saved()


@pytest.mark.parametrize("file", [".claude/settings.local.json", ".codex/rules/a.rules"])
def test_a_start_does_not_read_a_repositorys_large_files(file):
    permissions(".claude/settings.json", deny=["Bash(make *)"])
    assert count_pending(load()) == {"rule": 1}
    write(file, "\n" * 50_000)
    assert count_pending(load()) == {}
    assert "add 1 rule" in run_import()
