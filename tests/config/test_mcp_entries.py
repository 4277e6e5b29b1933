"""MCP server entries that were written for other clients."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.cli.main import main
from soba.config.loader import load
from soba.core.errors import ConfigError
from support.command import configure


def loaded(entry):
    """The entry as Soba takes it, without its `command` if that is unchanged, and the warnings."""
    servers = {"s": {"command": "run"} | entry, "other": {"command": "run"}}
    config = load(overrides={"mcpServers": servers})
    assert not config.settings.mcp_servers["other"].disabled
    taken = json.loads(msgspec.json.encode(config.settings.mcp_servers["s"]))
    return {k: v for k, v in taken.items() if v != "run"}, " ".join(config.warnings)


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ({"enabled": False}, {"disabled": True}),
        ({"Enabled": "false", "disabled": False}, {"disabled": True}),
        ({"isActive": False}, {"disabled": True}),
        ({"enabled": False, "readOnly": True}, {"disabled": True}),
        ({"enabled": True, "tools": ["*"], "trust": False, "_comment": "Only mine"}, {}),
        ({"autoApprove": True, "required": True, "dev": {"watch": "*"}, "oauth": False}, {}),
        (
            {"enabled_tools": ["a"], "disabled_tools": ["b"]},
            {"includeTools": ["a"], "excludeTools": ["b"]},
        ),
        ({"disabledTools": ["a"], "excludeTools": " b, c"}, {"excludeTools": ["a", "b", "c"]}),
        ({"tools": []}, {"includeTools": []}),
        ({"tools": "*", "allowedTools": ["a"]}, {"includeTools": ["a"]}),
        ({"tools": {"a": False, "b": {"approval_mode": "approve"}}}, {"excludeTools": ["a"]}),
        ({"sandboxEnabled": True, "sandbox": False}, {"sandbox": True}),
        (
            {"command": ["run", "-r"], "environment": {"A": "1"}},
            {"args": ["-r"], "env": {"A": "1"}},
        ),
        ({"command": {"path": "run", "args": ["-r"]}, "source": "custom"}, {"args": ["-r"]}),
        (
            {"startup_timeout_sec": 9, "tool_timeout_sec": 7200},
            {"startupTimeout": 9, "timeout": 7.2e6},
        ),
    ],
    ids=str,
)
def test_a_spelling_is_honoured_with_no_warning(entry, meaning):
    assert loaded(entry) == (meaning, "")


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"exludeTools": ["wipe"]}, "Did you mean `excludeTools`?"),
        ({"disbled": "please"}, "Did you mean `disabled`?"),
        ({"arg": ["--read-only"]}, "Did you mean `args`?"),
        ({"readOnly": True}, "may be a restriction"),
        ({"state": "off"}, "may be a restriction"),
        ({"allowedDirectory": "/src"}, "may be a restriction"),
        ({"omit_tools_from": ["direct"]}, "may be a restriction"),
        ({"autoStart": False}, "may be a restriction"),
        ({"mode": "read-only"}, "may be a restriction"),
        ({"options": {"safety": [{"readOnly": True}]}}, "may be a restriction"),
        ({"config": {"write": False}}, "may be a restriction"),
        ({"debugTools": False}, "may be a restriction"),
        ({"onlyTools": []}, "may be a restriction"),
        ({"enabled": "sometimes"}, "true or false"),
        ({"sandbox": {"network": {"allowedDomains": []}}}, "true or false"),
        ({"excludeTools": [1]}, "a list of tools' names"),
        ({"tools": [{"name": "a", "permission_policy": "always_ask"}]}, "a list of tools' names"),
        ({"tools": {"a": True}}, "Use `includeTools`"),
        ({"tools": {"a": {"approval_mode": "prompt"}}}, "asks before calls"),
        ({"default_tools_approval_mode": "writes"}, "asks before calls"),
        ({"oauth": {"scopes": ["read"]}}, "scopes"),
        ({"scopes": ["read"]}, "scopes"),
        ({"includeTools": ["a"], "enabled_tools": ["b"]}, "disagrees"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_leaves_out_that_server(entry, reason):
    taken, warning = loaded(entry)
    assert taken["disabled"] and f"server s is left out. `{[*entry][-1]}`" in warning
    assert reason in warning and warning.endswith(taken["disabledReason"])


@pytest.mark.parametrize(
    "entry",
    [
        *({"colour": "red"}, {"envFile": ".env"}, {"priority": 2}, {"autoStart": True}),
        *({"debug": False}, {"logLevel": "none"}, {"networkTimeout": 60}, {"retries": 0}),
        *({"tags": ["db"]}, {"metadata": {"tools": 3}}, {"author": {"name": "A"}}),
        *({"iconPath": "a.svg"}, {"model": "m"}, {"mode": "stdio"}, {"workingDirectory": "/"}),
        *({"readOnly": False}, {"blockedTools": []}, {"serverInstructions": True}),
        *({"environment": "production"}, {"startup_timeout_sec": 0}, {"Timeout": "1m"}),
    ],
    ids=str,
)
def test_an_unknown_key_that_restricts_nothing_only_warns(entry):
    taken, warning = loaded(entry)
    assert taken == {} and f"`mcpServers.s.{next(iter(entry))}` is ignored" in warning


def test_sobas_own_spelling_wins_and_null_is_unset():
    entry = {"tool_timeout_sec": 5, "timeout": 9, "environment": {"A": "1"}, "env": {"B": "2"}}
    taken, warning = loaded(entry | {"sandbox": None, "enabled": None})
    assert taken == {"timeout": 9, "env": {"B": "2"}} and warning.count("is ignored") == 2


def test_a_refused_entry_still_replaces_the_users_own_and_is_listed(workspace, capsys):
    here = {"a": {"command": "a", "args": ["--token", "hush-0123456789"], "blockedTools": ["x"]}}
    own = {"a": {"command": "a"}, "b": {"command": "b", "tools": ["x"], "disabledTools": ["y"]}}
    configure(mcpServers=own, workspaces={str(workspace): {"mcpServers": here}})
    assert main(["mcp", "list"]) == 0
    table, errors = capsys.readouterr()
    assert "a (disabled)" in table and "b (only x; without y)" in table and "hush" not in table
    assert "a is left out. `blockedTools`" in errors
    assert main(["mcp", "list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)[1]
    assert (listed["includeTools"], listed["excludeTools"]) == (["x"], ["y"])


KEYS = st.sampled_from(
    [
        *("command", "args", "env", "url", "enabled", "disabled"),
        *("tools", "enabled_tools", "excludeTools", "sandbox", "oauth", "path"),
        *("tool_timeout_sec", "timeout", "approval_mode", "description", "autoApprove", "scopes"),
        *("x"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1.5, "", "a", "*"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True)
@given(entry=st.dictionaries(KEYS, VALUES, max_size=3))
def test_no_other_key_undoes_an_exclusion(entry):
    try:
        taken, _ = loaded(entry | {"disabledTools": ["wipe"]})
    except ConfigError as error:
        assert "`mcpServers.s" in str(error)
    else:
        assert "wipe" in taken["excludeTools"]
