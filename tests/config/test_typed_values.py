"""Settings as people type them."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.cli.main import main
from soba.config.loader import load
from soba.core.errors import ConfigError
from soba.core.secrets import MASK
from support.command import configure, write_json

URL = "http://127.0.0.1:9/v1"
CLEAN = {
    "theme": "highContrast",
    "permissions": "read-only",
    "model": "Big-Model",
    "apiKey": "Key",
    "provider": "lab",
    "baseUrl": URL,
    "maxTurns": 12,
    "temperature": 0.5,
    "autoUpdate": False,
    "commandEnv": ["My_Var"],
    "limits": {"readLines": 800},
    "network": {"allow": ["example.com"], "publish": [3000]},
    "reasoning": {"mode": "effort", "effort": "high"},
    "defaultModels": {"codex": "Small"},
    "mcpServers": {"a": {"command": "Run", "timeout": 5, "disabled": True}},
    "registry": {
        "customProviders": [
            {
                "id": "lab",
                "baseUrl": URL,
                "adapter": "openai-responses",
                "models": [{"id": "M", "vision": True, "pricing": {"input": 1.5, "output": 2}}],
            }
        ]
    },
}
CHOICES = {"highContrast", "read-only", "effort", "high", "openai-responses", "True", "False"}
SPACES = st.sampled_from(["", " ", "\t", "\u00a0", "\r\n", "  "])


def typed(value):
    """The ways in which someone may type `value`."""
    if isinstance(value, dict):
        return st.fixed_dictionaries({key: typed(inner) for key, inner in value.items()})
    if isinstance(value, list):
        return st.tuples(*map(typed, value)).map(list)
    text = str(value)
    cases = [text, text.upper(), text.lower(), text.title()] if text in CHOICES else [text]
    return st.just(value) | st.tuples(SPACES, st.sampled_from(cases), SPACES).map("".join)


@settings(max_examples=25, derandomize=True)
@given(written=typed(CLEAN))
def test_typed_settings_mean_what_clean_ones_do(written):
    config = load(overrides=written)
    assert (config.settings, config.warnings) == (load(overrides=CLEAN).settings, ())


def test_every_layer_takes_them(workspace, monkeypatch, capsys):
    entry = {"permissions": " Ask", "maxTurns": "12", "maxAgentIterations": 12}
    configure(version="1", theme="Forest", workspaces={str(workspace): entry})
    write_json(".soba/config.json", {"limits": {"readLines": "9"}})
    named = write_json("ci.json", {"autoUpdate": "No", "runtime": "Codex"})
    monkeypatch.setenv("SOBA_LOGGING", "FULL")
    flags = ["--config", str(named), "--lang", "RU", "--context-window", "1e5"]
    assert main(["config", "show", "--json", *flags]) == 0
    rows = json.loads(capsys.readouterr().out)
    expected = {
        "theme": ("forest", "user"),
        "limits.readLines": (9, "workspace"),
        "permissions": ("ask", "workspaces"),
        "maxTurns": (12, "workspaces"),
        "autoUpdate": (False, "config"),
        "runtime": ("codex", "config"),
        "logging": ("full", "env"),
        "lang": ("ru", "flag"),
        "contextWindow": (100_000, "flag"),
    }
    assert {key: tuple(rows[key].values()) for key in expected} == expected


def test_set_saves_the_canonical_value(workspace):
    file = configure()
    for arguments in (
        ["theme", " High Contrast "],
        ["provider", "OpenAI"],
        ["limits", '{"readLines": "7"}'],
        ["--here", "permissions", "READ_ONLY"],
    ):
        assert main(["config", "set", *arguments]) == 0
    saved = json.loads(file.read_text())
    assert (saved["theme"], saved["provider"]) == ("highContrast", "openai")
    assert saved["limits"] == {"readLines": 7}
    assert saved["workspaces"] == {str(workspace): {"permissions": "read-only"}}


def test_an_id_in_another_case_keeps_its_key_from_another_provider():
    configure(provider="OpenAI", apiKey="k")
    assert load(overrides={"provider": "openai"}).settings.api_key == "k"
    assert load(overrides={"runtime": "DeepSeek"}).settings.api_key is None
    assert main(["config", "set", "runtime", "DeepSeek"]) == 2
    registry = {"customProviders": [{"id": "OpenAI", "baseUrl": URL}]}
    assert load(overrides={"registry": registry}).settings.provider == "OpenAI"


def test_free_text_is_left_alone_when_another_value_is_corrected():
    text = {
        "extraInstructions": ["  Indented. "],
        "checkCommand": " make Test ",
        "denyCommands": ["Git push "],
        "mcpServers": {"a": {"command": "a", "args": [" 1 ", "true"], "env": {"A": " True"}}},
    }
    loaded = json.loads(msgspec.json.encode(load(overrides=text | {"maxTurns": "1"}).settings))
    assert {key: loaded[key] for key in text} == text


@pytest.mark.parametrize(
    "written",
    [
        *({"maxTurns": text} for text in ("1,000", "1.000", "12.5", "", "1 2", "0x10", "١٢", True)),
        *({"maxCost": text} for text in ("0,5", "$5", "nan", "inf", "-1")),
        {"theme": "for"},
        {"autoUpdate": "maybe"},
        {"model": " "},
        {"network": {"publish": "3000"}},
        {"denyCommands": "git push"},
        {"denyPaths": [" .env"]},
    ],
    ids=str,
)
def test_what_has_no_single_meaning_is_refused_by_name(written):
    with pytest.raises(ConfigError, match=f"`{next(iter(written))}"):
        load(overrides=written)


def test_a_flag_with_dotted_thousands_is_refused_only_for_a_whole_number(capsys):
    assert main(["config", "show", "--context-window", "32.000"]) == 2
    assert main(["config", "show", "--json", "--max-cost", "2.000"]) == 0
    assert json.loads(capsys.readouterr().out)["maxCost"]["value"] == 2


def test_hooks_are_set_and_shown_with_their_keys_masked(capsys):
    def hook_rows():
        assert main(["config", "show", "--json"]) == 0
        rows = json.loads(capsys.readouterr().out)
        return {key: row["value"] for key, row in rows.items() if key.startswith("hooks")}

    assert hook_rows() == {"hooks": {}}
    command = "A_TOKEN={0} KEY=$K curl -H 'Authorization: Bearer {0}' --api-key {0} http://me:{0}@h"
    hook = {"type": "command", "command": command.format("s3cret"), "timeout": "5"}
    assert main(["config", "set", "hooks", json.dumps({"Stop": [{"hooks": [hook]}]})]) == 0
    assert main(["config", "set", "hooks.PreToolUse", '[{"hooks": [{"command": "a"}]}]']) == 0
    assert hook_rows() == {
        "hooks.PreToolUse": [{"hooks": [{"command": "a"}]}],
        "hooks.Stop": [{"hooks": [hook | {"command": command.format(MASK), "timeout": 5}]}],
    }


def test_the_arguments_of_hooks_and_servers_are_shown_with_their_keys_masked(capsys):
    def arguments(key):
        return ["--token", key, f"--api-key={key}", f"postgres://me:{key}@db/x", "--key", "./file"]

    program = {"command": "a", "args": arguments("s3cret")}
    configure(hooks={"Stop": [{"hooks": [program]}]}, mcpServers={"a": program})
    assert main(["config", "show", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert rows["hooks.Stop"]["value"][0]["hooks"][0]["args"] == arguments(MASK)
    assert rows["mcpServers"]["value"]["a"]["args"] == arguments(MASK)
