"""The policy as a function, and the rule that nothing else interprets a mode."""

import ast
from pathlib import Path
from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

import soba
from soba.config.settings import Mode, Settings
from soba.core.actions import (
    FileEditAction,
    McpCallAction,
    OutsideReadAction,
    ShellCommandAction,
    UnsandboxedToolAction,
)
from soba.policy.command_rules import CommandRules
from soba.policy.decide import decide
from soba.policy.verdicts import Allow, Ask, Deny

SETTINGS = Settings(allow_commands=("make", "git"), deny_commands=("git push",))
WORDS = ["ls", "make all", "git push", "git reset --hard", "rm -rf .git", "$X", "sh -c 'git push'"]
lines = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(" && ".join)
commands = st.builds(ShellCommandAction, st.just("bash"), lines) | st.builds(
    ShellCommandAction, st.just("bash"), lines, st.just("It leaves."), st.booleans()
)
actions = st.one_of(
    commands,
    st.builds(
        FileEditAction, st.just("edit"), st.just("a.py"), protection=st.sampled_from(["", "No."])
    ),
    st.just(McpCallAction("mcp__db__drop", "{}")),
    st.builds(UnsandboxedToolAction, st.just("WebFetch"), st.just("{}"), st.booleans()),
)


def verdict(action, mode, **options):
    return decide(action, mode, CommandRules(SETTINGS, Path.cwd(), **options))


@given(actions)
def test_a_more_permissive_mode_never_gives_a_stricter_verdict(action):
    kinds = [type(verdict(action, mode)) for mode in ("ask", "auto", "full")]
    assert kinds == sorted(kinds, key=[Deny, Ask, Allow].index)


@given(actions)
def test_read_only_mode_allows_nothing_unasked_but_a_sandboxed_command(action):
    if isinstance(verdict(action, "read-only"), Allow):
        assert isinstance(action, ShellCommandAction) and not action.no_sandbox_reason


@given(commands, st.sampled_from(get_args(Mode)))
def test_no_mode_overrides_a_deny_rule_or_a_grants_sandbox(action, mode):
    if "git push" in action.command:
        assert isinstance(verdict(action, mode), Deny)
    if action.no_sandbox_reason:
        assert isinstance(verdict(action, mode, sandbox_only=True), Deny)


@given(st.builds(OutsideReadAction, *map(st.just, ("read", "a", "/a")), *[st.booleans()] * 3))
def test_a_read_outside_gets_the_verdict_of_a_command(action):
    command = ShellCommandAction("bash", "cat /a", None if action.has_sandbox else "No sandbox.")
    for mode in ("read-only", "ask", "auto"):
        is_open = action.has_shell and not action.hidden
        assert type(verdict(action, mode)) is (type(verdict(command, mode)) if is_open else Deny)
        assert isinstance(verdict(action, mode, sandbox_only=True), Deny)


def test_scopes_that_read_alike_are_still_apart():
    first, second = (
        verdict(ShellCommandAction("bash", "ls", "It leaves.", True, (program,)), "auto")
        for program in ("/project/bin/ls", "/project/.venv/bin/ls")
    )
    assert first.request.scope == second.request.scope and first.scope != second.scope


def test_only_the_policy_compares_a_mode_with_a_name():
    source, found = Path(soba.__file__).parent, []
    for path in set(source.rglob("*.py")) - set(source.glob("policy/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare):
                names = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                about_mode = any(word in ast.unparse(node) for word in ("mode ", "permissions"))
                if about_mode and names & set(get_args(Mode)):
                    found.append(f"{path.relative_to(source)}:{node.lineno}")
    assert found == []
