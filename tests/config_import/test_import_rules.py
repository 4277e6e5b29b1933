"""Importing rules: no allow rule gets wider, and no denial is lost without a word."""

import json
import os
import shlex
import subprocess
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.config.loader import load
from soba.config_import.plan import find_setup, plan_import
from soba.sandbox.guarded_paths import private_files_for
from support import claude_code
from support.command import configure, write_json
from support.other_agents import (
    lost_restrictions,
    permissions,
    run_import,
    saved,
    saved_here,
    write,
)
from support.programs import need
from support.script import call

REPOSITORY = ".claude/settings.json"


def test_only_prefixes_are_allowed_and_only_in_the_sandbox():
    kept = ["Bash(npm run test:*)", "Bash(git log *)", "Bash(ls*)", 'Bash(grep "a b" *)']
    left = [
        *("Bash", "Bash(*)", "Bash(:*)", "Bash(make)", "Bash(git * main)", "Bash(cd x && make *)"),
        *("Bash(CI=1 make *)", "Bash(find *)", "Bash(a\xa0b *)", "Bash(echo 'a *)"),
        *("WebFetch(domain:example.com)", "Edit", "mcp__docs"),
    ]
    permissions(allow=kept + left, defaultMode="bypassPermissions", additionalDirectories=["/"])
    output = run_import()
    assert saved().keys() == {"$schema", "allowSandboxedCommands"}
    assert saved()["allowSandboxedCommands"] == ["npm run test", "git log", "ls", "grep 'a b'"]
    assert output.count("    allow ") == len(left) and "defaultMode" in output


def test_an_allow_rule_that_another_narrows_is_left_out():
    allow = ["Bash(git *)", "Bash(git status *)", "Bash(npm *)", "Bash(gh pr merge *)"]
    permissions(allow=allow, ask=["Bash(git push *)", "Bash(gh *)"], deny=["Bash(npm * -g)"])
    output = run_import()
    assert saved()["allowSandboxedCommands"] == ["git status"]
    assert "wider without `ask Bash(git push *)`" in output
    assert "ask Bash(gh *)" in lost_restrictions(output)


def test_a_repositorys_ask_rule_holds_back_an_allow_rule_but_does_not_remove_it():
    permissions(allow=["Bash(git *)"])
    permissions(REPOSITORY, ask=["Bash(git push *)"])
    assert "nothing to import" in run_import()
    os.remove(REPOSITORY)
    run_import()
    permissions(REPOSITORY, ask=["Bash(git push *)"])
    assert "ask Bash(git push *)" in lost_restrictions(run_import())
    assert saved()["allowSandboxedCommands"] == ["git"]


def test_a_denial_is_kept_made_stricter_or_listed():
    lost = [
        *("Bash", "Bash(git * --force)", "Bash(curl * | sh)", "Bash(git push --force*)"),
        *("Bash(run_in_background:true)", "Edit(/src/**)", "WebFetch", "Read", "Read(a{b,c})"),
        *("Read(//etc/**)", "Read(**)", "Bash(unclosed", "mcp__absent__tool"),
    ]
    permissions(deny=["Bash(sudo:*)", "Bash(rm -rf /)", *lost, 7])
    output = run_import()
    assert saved()["denyCommands"] == ["sudo", "rm -rf /", "git push --force"]
    assert output.count("Stricter") == 1 and "denyPaths" not in saved()
    assert [rule for rule in [*lost, 7] if f"deny {rule}\n" not in lost_restrictions(output)] == []


WORDS = st.sampled_from(["git", "push", "pu", "-f", "*", "pu*"])
PATTERNS = st.lists(st.lists(WORDS, min_size=1, max_size=3).map(" ".join), max_size=3)
COMMANDS = [
    " ".join(filter(None, (first, second, third)))
    for first in ("git", "pu", "push")
    for second in ("", "push", "pu", "-f", "git")
    for third in ("", "-f", "push")
]


@pytest.mark.slow
@settings(max_examples=200)
@given(allow=PATTERNS, ask=PATTERNS, deny=PATTERNS)
def test_no_command_gains_a_permission_unannounced(allow, ask, deny):
    def fits(command, patterns):
        bare = [one[:-2] for one in patterns if one.endswith(" *") and one.count("*") == 1]
        return command in bare or any(fnmatchcase(command, one) for one in patterns)

    rules = {"allow": allow, "ask": ask, "deny": deny}
    permissions(**{key: [f"Bash({one})" for one in value] for key, value in rules.items()})
    plan = plan_import(find_setup(load()))
    lost = {one.what for one in plan.omissions if one.is_restriction}
    for command in COMMANDS:
        words, items = command.split(), [change.item for change in plan.changes]
        hit = {i.target for i in items if words[: len(i.value.split())] == shlex.split(i.value)}
        if hit == {"allowSandboxedCommands"}:
            assert fits(command, allow) and not fits(command, ask + deny)
        if "denyCommands" not in hit:
            assert all(f"deny Bash({one})" in lost for one in deny if fits(command, [one]))


PATH_RULES = ["./a.txt", "b/**", "./c/**", "/e.txt", "f/g.txt", "n.*", "./h/", "i/*", "~/notes/**"]
HIDDEN = (
    "a.txt d/a.txt b/x d/b/x d/c/x e.txt f/g.txt n.1 d/h/x i/x ~/notes/x ~/.claude/u.txt ../abs"
)
OPEN = "d/e.txt d/f/g.txt d/i/x ~/u.txt other.txt"


@pytest.fixture
def denied_files(tmp_path):
    rules = [*PATH_RULES, f"/{tmp_path}/abs"]
    permissions(REPOSITORY, deny=[f"Read({rule})" for rule in rules])
    permissions(allow=["Read"], deny=["Read(/u.txt)"])
    return {
        write(name, "OPEN").resolve(): name in HIDDEN.split()
        for name in (HIDDEN + " " + OPEN).split()
    }


def test_read_denials_cover_the_same_files(denied_files):
    run_import()
    private = private_files_for(load())
    assert {path: private.covers(path) for path in denied_files} == denied_files


@pytest.mark.slow
def test_those_are_the_files_that_claude_code_refuses(denied_files, monkeypatch):
    with claude_code.Harness(monkeypatch) as agent:
        calls = {path: call("Read", file_path=str(path)) for path in denied_files}
        agent.server.play(list(calls.values()), "Done.")
        subprocess.run([need("claude"), "-p", "Go"], check=True, capture_output=True, input=b"")
        turns = [one["content"] for one in agent.server.last["messages"]]
    blocks = [block for turn in turns if isinstance(turn, list) for block in turn]
    results = {block.get("tool_use_id"): json.dumps(block) for block in blocks}
    assert {path: "OPEN" not in results[one.id] for path, one in calls.items()} == denied_files


def test_a_repositorys_patterns_neither_lift_the_users_nor_stop_soba(workspace):
    configure(denyPaths=[".env"])
    rules = ["!.env", "./!.env", f"/{workspace}", "//**/*.pem", "node_modules/**"]
    permissions(REPOSITORY, deny=[f"Read({rule})" for rule in rules])
    output = run_import()
    assert saved_here()["denyPaths"] == ["\\!.env", "**/*.pem", "**/node_modules/**"]
    assert private_files_for(load()).covers(workspace / ".env")
    assert "covers this whole workspace" in output and "Builds and tests cannot read" in output


@pytest.mark.slow
def test_patterns_past_the_limit_are_listed():
    configure(denyPaths=[f"own{number}" for number in range(499)])
    permissions(deny=["Read(a)", "Read(b)"])
    assert "denyPaths b" in lost_restrictions(run_import())
    assert load().settings.deny_paths[-1] == "a"


CODEX_RULES = """
# A comment, é
READING = ["view", "list"]
prefix_rule(pattern = ["gh", "pr", READING], match = ["gh pr view 1"])
prefix_rule(pattern=["git"], decision="allow")
prefix_rule(pattern=["git", "push"], decision="prompt", justification="Shared")
prefix_rule(["echo", "a b"], "forbidden")
"""


@pytest.mark.parametrize("text", [CODEX_RULES, "\ufeff" + CODEX_RULES.replace("\n", "\r\n")])
def test_codexs_rules(text):
    write("~/.codex/rules/default.rules", text)
    assert "ask git push" in lost_restrictions(run_import())
    assert saved()["allowSandboxedCommands"] == ["gh pr view", "gh pr list"]
    assert saved()["denyCommands"] == ["echo 'a b'"]


@pytest.mark.slow
def test_codex_reads_those_rules_alike():
    path = write("~/.codex/rules/default.rules", CODEX_RULES)
    expected = {"gh pr list -a": "allow", "git push x": "prompt", "echo 'a b' c": "forbidden"}
    for command, decision in expected.items():
        check = [need("codex"), "execpolicy", "check", "-r", path, "--", *shlex.split(command)]
        assert json.loads(subprocess.check_output(check))["decision"] == decision


@pytest.mark.parametrize(
    "line",
    [
        'for x in ["a"]:\n    prefix_rule(["git", x], "forbidden")',
        'prefix_rule(["git", open("ran", "w").name], "forbidden")',
        'prefix_rule(["git"], "deny")',
        'prefix_rule([], "prompt")',
        "prefix_rule([" + '["a", "b"],' * 50 + '], "forbidden")',
    ],
)
def test_a_codex_rule_that_cannot_be_read_holds_back_the_allow_rules(line):
    rules = f'prefix_rule(["git"])\n{line}\nprefix_rule(["rm"], "forbidden")'
    write(".codex/rules/a.rules", rules)
    assert "line 2" in lost_restrictions(run_import())
    assert saved_here() == {"denyCommands": ["rm"]} and not os.path.exists("ran")


def test_a_repositorys_denial_never_becomes_an_exception(workspace, monkeypatch):
    (workspace / ".git").mkdir()
    permissions(".claude/settings.json", deny=["Read(./!config/.env)"])
    monkeypatch.chdir(write("web/x", "").parent)
    run_import()
    assert saved_here()["denyPaths"] == [f"{workspace}/!config/.env", r"\!config/.env"]


def test_a_long_script_that_codex_saved_as_allowed_holds_back_nothing():
    script = json.dumps(["bash", "-lc", "echo a; " * 400])
    write("~/.codex/rules/default.rules", f'prefix_rule({script}, "allow")\nprefix_rule(["make"])')
    assert not lost_restrictions(run_import())
    assert saved()["allowSandboxedCommands"] == ["make"]


def test_comments_are_not_listed():
    notes = {"_comment": "Why", "//": "Why"}
    write_json(".claude/settings.json", notes | {"permissions": notes, "hooks": notes})
    write_json(".mcp.json", notes | {"mcpServers": notes})
    assert run_import() == "There is nothing to import.\n"


def test_a_constant_cannot_multiply_a_repositorys_rules():
    rules = "".join(f'prefix_rule(["{number}", LONG])\n' for number in range(100))
    write(".codex/rules/a.rules", f'LONG = "{"x" * 1900}"\n{rules}')
    assert "128 KiB" in lost_restrictions(run_import()) and not saved()


def test_half_a_character_in_a_tools_name_does_not_stop_the_import():
    write_json(".mcp.json", {"mcpServers": {"a": {"command": "a"}}})
    permissions(".claude/settings.json", deny=["mcp__a__\ud83d", "mcp__a__wipe"])
    assert "cannot be shown" in lost_restrictions(run_import())
    assert saved_here()["mcpServers"]["a"]["excludeTools"] == ["wipe"]
