"""Matchers, conditions, answers and patches, whatever they hold."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.engine.user_hooks import HookedCall
from soba.sandbox.workspace import Workspace
from soba.session.hooks.answers import read_exit
from soba.session.hooks.matchers import HookMatcher, fits_condition
from soba.session.hooks.tool_inputs import tool_inputs

ROOT = Path("/project")
FIELDS = ["decision", "reason", "continue", "hookSpecificOutput", "permissionDecision"]
JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from(["block", "deny", "allow", "ask", "\x1b[2J"]),
    lambda inner: st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("matcher", "name", "fits"),
    [
        ("Edit", "NotebookEdit", False),
        ("Edit$", "NotebookEdit", True),
        (" Edit | Write ", "Write", True),
        ("mcp__my-docs", "mcp__my-docs__find", False),
        ("mcp__my-docs__.*", "mcp__my-docs__find", True),
    ],
)
def test_matchers(matcher, name, fits):
    assert HookMatcher(matcher).fits(name) is fits


@pytest.mark.parametrize(
    ("rule", "tool", "value", "fits"),
    [
        ("Bash(git push *)", "Bash", "npm test && git push", True),
        ("Bash(git push:*)", "Bash", "sh -c 'A=1 git push origin'", True),
        ("Bash(git push *)", "Bash", "git pushed", False),
        ("Bash(git push *)", "Bash", "$GIT push", None),
        ("Bash(/usr/bin/git *)", "Bash", "/usr/bin/git status", True),
        ("Bash(git *)", "Write", "/project/git x", False),
        ("Edit(*.ts)", "MultiEdit", "/project/src/a.ts", True),
        ("Edit(src/**)", "Edit", "/project/lib/a.ts", False),
        ("Read(//etc/**)", "Read", "/etc/hosts", True),
        ("Read(.env)", "Read", "/elsewhere/.env", None),
        ("WebFetch(domain:example.com)", "WebFetch", "", None),
        ("mcp__docs", "mcp__docs__find", "", True),
        ("Bash(git", "Bash", "ls", None),
    ],
)
def test_conditions(rule, tool, value, fits):
    fields = {"command" if tool == "Bash" else "file_path": value} if value else {}
    assert fits_condition(rule, tool, fields, ROOT) is fits


@settings(max_examples=40)
@given(st.text("Bash()*: /~.{},![a", max_size=12), st.text("a *;$'\n/.", max_size=12))
def test_no_condition_raises(pattern, value):
    assert fits_condition(f"Bash({pattern})", "Bash", {"command": value}, ROOT) in (
        True,
        False,
        None,
    )
    path = {"file_path": f"/project/{value}"}
    assert fits_condition(f"Read({pattern})", "Read", path, ROOT) in (True, False, None)


@settings(max_examples=40)
@given(st.binary(max_size=20) | JSON.map(lambda v: json.dumps(v).encode()), st.integers(-2, 3))
def test_no_output_makes_an_exit_other_than_zero_let_a_call_through(output, code):
    reply = read_exit("PreToolUse", code, output, output)
    assert code == 0 or ((reply.block or reply.stop or reply.failure) and not reply.allows)
    assert "\x1b" not in reply.block + reply.stop + reply.ask + reply.failure


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", " ", "\t"]),
            st.sampled_from(["Add File", "Update File", "Delete File", "Move to"]),
            st.sampled_from(["a", "é b", "c/d"]),
            st.sampled_from(["", "\r", "\n+x", "\n@@\n-x\n+y", "\nnonsense"]),
        ),
        max_size=4,
    )
)
def test_every_file_that_a_patch_names_is_shown_once(parts):
    lines = (f"{indent}*** {action}: {path}{rest}" for indent, action, path, rest in parts)
    patch = "\n".join(["*** Begin Patch", *lines, "*** End Patch"])
    call = HookedCall("1", "apply_patch", {"command": patch})
    shown = [one.fields["file_path"] for one in tool_inputs(call, Workspace(ROOT, ROOT))]
    assert sorted(shown) == sorted({f"/project/{path}" for _, _, path, _ in parts})
