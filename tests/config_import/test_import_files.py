"""Importing instructions, commands and skills, and reading files that are odd or faulty."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.config.loader import load
from soba.config_import.pending import count_pending
from support.command import configure, write_json
from support.other_agents import (
    contents,
    hook,
    lost_restrictions,
    permissions,
    run_import,
    saved,
    write,
)

SKILL = "---\ndescription: Fill in forms\n---\n"


def test_instructions_are_added_to_what_is_there_and_updated_in_place():
    own = write("~/.soba/AGENTS.md", b"\xef\xbb\xbfMine \xe9, see @./own.md\r\n")
    before = own.read_bytes()
    write("~/.claude/my notes.md", "Notes")
    source = "\ufeffCafé. See @my\\ notes.md, not `@my\\ notes.md` or @ann.\r\n"
    write("~/.claude/CLAUDE.md", source)
    write("~/.claude/rules/all.md", "---\nname: x\n---\nAlways")
    write("~/.claude/rules/py.md", "---\npaths: '*.py'\n---\nSometimes")
    write("~/.codex/AGENTS.md", "Overridden")
    write("~/.codex/AGENTS.override.md", "From Codex")
    assert "only for some paths" in run_import()
    text = own.read_bytes().removeprefix(before).decode()
    assert [line for line in text.split("\r\n") if line and not line.startswith("<!--")] == [
        "Café. See @~/.claude/my\\ notes.md, not `@my\\ notes.md` or @ann.",
        "Always",
        "From Codex",
    ]
    assert "nothing to import" in run_import()

    edited = own.read_bytes().replace(b"Always", b"Mostly") + b"Later"
    own.write_bytes(edited)
    write("~/.claude/rules/all.md", "Never")
    write("~/.codex/AGENTS.override.md", "Changed")
    run_import()
    assert own.read_bytes() == edited.replace(b"From Codex", b"Changed")


def test_commands_and_skills(home):
    write("~/.soba/commands/taken.md", "Mine")
    write("~/.claude/commands/taken.md", "Theirs")
    write("~/.claude/commands/wide.md", "Text".encode("utf-16"))
    write("~/.codex/prompts/é.md", "Fix $1\r\n")
    for folder in (".claude/skills/pdf", ".claude/skills/off", ".codex/skills/.system"):
        write(f"~/{folder}/SKILL.md", SKILL)
    write("~/.claude/skills/pdf/bin/run", "#!/bin/sh").chmod(0o755)
    (home / ".claude/skills/pdf/loop").symlink_to(".")
    (home / ".claude/skills/shared").symlink_to(
        write("~/.agents/skills/shared/SKILL.md", SKILL).parent
    )
    write_json("~/.claude/settings.json", {"skillOverrides": {"off": "off"}})
    write(".claude/commands/theirs.md", "Loads by itself")
    write("~/.claude/agents/reviewer.md", "An agent")
    output = run_import()
    own = home / ".soba"
    copied = contents(own / "commands", own / "skills")
    assert {str(path.relative_to(own)): data for path, data in copied.items()} == {
        "commands/taken.md": b"Mine",
        "commands/é.md": b"Fix $1\r\n",
        "skills/pdf/SKILL.md": SKILL.encode(),
        "skills/pdf/bin/run": b"#!/bin/sh",
    }
    assert os.access(own / "skills/pdf/bin/run", os.X_OK)
    assert "Save it as UTF-8" in output and "reviewer.md" in output and "a different one" in output

    (home / ".claude/skills/pdf/bin/run").unlink()
    assert "update 1 skill" in run_import() and os.listdir(own / "skills/pdf") == ["SKILL.md"]
    write(own / "skills/pdf/notes.md", "Mine")
    write("~/.claude/skills/pdf/SKILL.md", f"{SKILL}New")
    assert "yours stays" in run_import() and (own / "skills/pdf/notes.md").exists()


def test_links_from_sobas_home_do_not_let_it_change_their_files(home):
    (home / ".soba").mkdir()
    (home / ".soba/AGENTS.md").symlink_to(write("~/dotfiles/CLAUDE.md", "Shared"))
    (home / ".soba/commands").symlink_to(write("~/.claude/commands/a.md", "A").parent)
    (home / ".claude/CLAUDE.md").symlink_to(home / "dotfiles/CLAUDE.md")
    write("~/.codex/AGENTS.md", "More")
    write("~/.codex/prompts/b.md", "B")
    before = contents(home)
    assert run_import().count("links to the other agent's files") == 2
    assert contents(home) == before and count_pending(load()) == {}


def test_sign_in_files_are_not_read_through_any_link(home, monkeypatch):
    marked = {"mcpServers": {"TOKEN": {"command": "a"}}, "TOKEN": 1}
    claude = write_json("~/.claude/.credentials.json", marked)
    codex = write_json("~/.codex/auth.json", marked)
    write("~/.claude/skills/a/SKILL.md", SKILL)
    (home / ".claude/skills/a/auth").symlink_to(codex)
    (home / ".claude/CLAUDE.md").symlink_to(claude)
    (home / ".git").mkdir()  # so that the link stays inside the repository
    (home / ".mcp.json").symlink_to(claude)
    monkeypatch.chdir(home)
    output = run_import()
    assert output.count("may hold credentials") == 3 and "TOKEN" not in output
    assert not [data for data in contents(home / ".soba").values() if b"TOKEN" in data]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (".mcp.json", os.mkfifo, "not a regular file"),
        (".mcp.json", lambda path: os.symlink("../outside.json", path), "outside the repository"),
        (".mcp.json", lambda path: os.symlink(path, path), "not a regular file"),
        (".mcp.json", lambda path: os.symlink("private.json", path), "makes it private"),
        (".codex", lambda path: os.symlink("../home/.codex", path), "outside the repository"),
        (".mcp.json", " " * (2 << 20), "over 1 MiB"),
        (".mcp.json", '{"a": 1,}', "Line 1, column"),
        (".mcp.json", '{"a": ' + "[" * 200 + "]" * 200 + "}", "nested too deeply"),
        (".claude/settings.json", '{"permissions": {"deny": "Bash"}}', "must be a list"),
        (".codex/config.toml", "a = ", "not valid TOML"),
        (".codex/config.toml", "a." * 100_000 + "a = 1", "the limit"),
        (".codex/config.toml", "sandbox = 0x" + "f" * 9000, "too large"),
        (".codex/rules/a.rules", "prefix_rule(", "Line 1"),
        (".codex/rules/a.rules", b"# \xe9", "UTF-8"),
        ("~/.claude.json", '{"mcpServers": ', "not valid"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named_and_the_rest_is_imported(name, content, cause):
    configure(denyPaths=["private.json"])
    for unread in ("../outside.json", "private.json"):
        write_json(unread, {"mcpServers": {"unread": {"command": "a"}}})
    write("~/.codex/config.toml", "")
    permissions(deny=["Bash(rm *)"])
    content(name) if callable(content) else write(name, content)
    lost = lost_restrictions(run_import())
    assert name in lost and cause in lost
    assert saved() == {"denyPaths": ["private.json"], "denyCommands": ["rm"]}


def test_files_as_windows_saves_them():
    def as_saved(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    state = '{\n"history": "\\ud83d cut", "mcpServers": {"é": {"command": "a"}}}'
    write("~/.claude.json", as_saved(state))
    write("~/.claude/settings.json", as_saved(json.dumps({"hooks": hook("echo é")}, indent=1)))
    write("~/.codex/config.toml", as_saved('[mcp_servers.b]\ncommand = "é"\n'))
    run_import()
    assert saved()["mcpServers"] == {"é": {"command": "a"}, "b": {"command": "é"}}
    assert saved()["hooks"] == hook("echo é")


KEYS = st.sampled_from(
    [
        *("hooks", "PreToolUse", "matcher", "command", "type", "timeout", "args", "env", "url"),
        *("headers", "cwd", "deny", "allow", "sandbox", "excludeTools", "serverName"),
    ]
)
TEXT = st.sampled_from(["a", "", "\ud800", "\0", "Read(\ud800)", "Bash(a *)", "mcp__a__[", "${A}"])
VALUES = st.recursive(
    TEXT | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=2)


@pytest.mark.slow
@settings(max_examples=100)
@given(FIELDS, VALUES, TEXT)
def test_whatever_a_repository_holds_the_settings_stay_valid(fields, value, name):
    entry = {"command": "a"} | fields
    write_json(".mcp.json", {"mcpServers": {name: entry, "a": value}})
    events = {"PreToolUse": [{"hooks": [entry, value]}, fields, value], name: value}
    rules = {"deny": [value, name], "ask": value}
    write_json(".claude/settings.json", {"hooks": events, "permissions": rules})
    write_json(".claude/settings.local.json", fields | {"deniedMcpServers": value})
    run_import()
    loaded = load()
    assert loaded.warnings == () and count_pending(loaded) == {}
    assert all(server.sandbox for server in loaded.settings.mcp_servers.values())
    assert all(one.sandbox for group in loaded.settings.hooks.pre_tool_use for one in group.hooks)
