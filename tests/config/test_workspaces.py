"""The `workspaces` setting: where an entry applies, how it merges, and how it is edited."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from soba.cli.main import main
from soba.config.home import find_home
from soba.config.loader import load
from soba.config.schema import schema_text
from soba.config.user_file import add_to_list
from soba.core.errors import ConfigError
from soba.worker.grant_policy import config_for
from soba.worker.grants import Grant
from support.command import configure, write_json
from support.script import bash

KEY = "sk-test-0123456789abcdefghij"


@pytest.fixture
def config(capsys):
    def run(*arguments, code=0):
        assert main(["config", *map(str, arguments)]) == code
        return "".join(capsys.readouterr())

    return run


def test_lists_and_objects_add_and_other_values_replace(workspace, config):
    own = {
        "denyCommands": ["rm"],
        "limits": {"readLines": 7},
        "network": {"allow": ["a.example.com"]},
        "mcpServers": {"a": {"command": "a"}, "b": {"command": "b", "args": ["-v"]}},
        "reasoning": "high",
        "maxTurns": 3,
    }
    entry = {
        "denyCommands": ["rm", "git push"],
        "limits": {"readBytes": 9},
        "network": {"allow": ["b.example.com"]},
        "mcpServers": {"b": {"url": "http://127.0.0.1:9"}},
        "reasoning": 100,
        "maxAgentIterations": 5,
    }
    file = configure(**own, workspaces={str(workspace): entry})
    jsonschema.validate(json.loads(file.read_text()), json.loads(schema_text()))
    shown = json.loads(config("show", "--json"))
    for key, value in {
        "denyCommands": ["rm", "git push"],
        "limits.readBytes": 9,
        "network.allow": ["a.example.com", "b.example.com"],
        "mcpServers": {"a": {"command": "a"}, "b": {"url": "http://127.0.0.1:9"}},
        "reasoning": {"mode": "budget", "maxTokens": 100},
        "maxTurns": 5,
    }.items():
        assert shown[key] == {"value": value, "source": "workspaces"}
    assert shown["limits.readLines"] == {"value": 7, "source": "user"}


def test_an_entry_outranks_the_repository_and_not_a_given_file_or_a_flag(workspace, tmp_path):
    configure(workspaces={str(workspace): {"model": "mine", "maxTurns": 1, "maxCost": 1}})
    write_json(".soba/config.json", {"model": "theirs"})
    given = {
        "maxTurns": 2,
        "commandEnv": ["A"],
        "workspaces": {str(workspace): {"commandEnv": ["B"]}},
    }
    found = load(".", write_json(tmp_path / "given.json", given), {"maxCost": 3}).settings
    assert (found.model, found.max_turns, found.max_cost) == ("mine", 2, 3)
    assert found.command_env == ("A", "B")


def test_a_key_names_one_folder_however_it_is_spelled(home):
    (project := home / "project").joinpath("sub").mkdir(parents=True)
    (home / "link").symlink_to(project)
    (project / "planted").symlink_to(project)
    for key, applies in {
        **dict.fromkeys([str(project), f"{project}/", "~/project", "~/link", "~//project/."], True),
        **dict.fromkeys(["~", "/", "~/project/sub", "~/proj", "~/project/planted", "~no/x"], False),
    }.items():
        configure(workspaces={key: {"maxTurns": 1}})
        for folder in (project, home / "link"):
            assert (load(folder).settings.max_turns == 1) is applies, key


def test_a_subfolder_warns_of_the_restrictions_that_it_lacks(home, config):
    (sub := home / "shop/web/src").mkdir(parents=True)
    shop = {"denyPaths": [".env"], "permissions": "ask", "denyCommands": [], "maxTurns": 1}
    configure(workspaces={"~": {"permissions": "ask"}, "~/shop": shop})
    [warning] = load(sub).warnings
    assert "entry for ~/shop" in warning and "its `denyPaths`, `permissions`." in warning
    assert not load(home / "shop").warnings
    config("set", "--here", "--workspace", sub, "denyPaths", "[]")
    assert "its `permissions`." in load(sub).warnings[0]
    assert not load(sub, overrides={"permissions": "ask"}).warnings


@pytest.mark.parametrize(
    ("entries", "error"),
    [
        ({"/other": {"maxTurns": "x"}}, "`workspaces` for /other: `maxTurns` must be a whole"),
        ({"/other": {"limits": {"readLines": 0}}}, "/other: `limits.readLines` must be"),
        ({"/other": {"workspaces": {}}}, "cannot be nested"),
        ({"/other": []}, "/other` must be an object"),
        ({"src/shop": {}}, "`src/shop`, which must be a folder's absolute path"),
        ({"": {}}, "absolute path"),
        (["/other"], "`workspaces` must be an object"),
    ],
)
def test_a_bad_entry_is_an_error_in_any_folder(entries, error):
    configure(workspaces=entries)
    with pytest.raises(ConfigError, match=error):
        load()


def test_an_unknown_key_and_a_pattern_are_warnings():
    configure(workspaces={"/other": {"maxTurn": 1}, "~/src/*": {}})
    unknown, pattern = load().warnings
    assert "/other" in unknown and "Did you mean `maxTurns`" in unknown and "pattern" in pattern


def test_the_keys_of_every_entry_are_masked_and_withheld(soba, config, workspace, monkeypatch):
    monkeypatch.setenv("LAB_KEY", f"lab-{KEY[::-1]}")
    other = {
        "apiKey": KEY,
        "baseURL": "http://ann:url-password@127.0.0.1:9",
        "mcpServers": {"a": {"command": "a", "env": {"TOKEN": "server-token"}, "typo": "typo-key"}},
        "registry": {
            "customProviders": [{"id": "a", "baseUrl": "http://a", "apiKeyEnv": "LAB_KEY"}]
        },
    }
    configure(commandEnv=["LAB_KEY"], workspaces={"/other": other})
    (workspace / "notes").write_text(f"{KEY} url-password server-token")
    [seen] = soba.use(bash("cat notes; echo lab=$LAB_KEY."))
    assert seen.count("[key hidden]") == 3 and "lab=." in seen
    shown = config("show")
    assert "/other" in shown
    assert not any(key in shown for key in (KEY, "url-password", "server-token", "typo-key"))


def test_a_given_file_with_a_key_in_an_entry_is_hidden(soba, tmp_path):
    given = write_json(tmp_path / "given.json", {"workspaces": {"/other": {"apiKey": KEY}}})
    assert "/other" not in soba.use(bash(f"cat {given}"), config_path=given)[0]


def test_a_key_stays_with_its_provider(workspace, config):
    configure(provider="openai", apiKey=KEY, workspaces={str(workspace): {"provider": "groq"}})
    assert (load().settings.provider, load().settings.api_key) == ("groq", None)

    file = configure(provider="openai", workspaces={str(workspace): {"apiKey": KEY}})
    before = file.read_text()
    for flags in ([], ["--here"]):
        assert "unset --here apiKey" in config("set", *flags, "provider", "groq", code=2)
    assert main(["provider", "use", "ollama"]) == 2 and file.read_text() == before
    config("set", "--here", "provider", "openai")
    config("set", "provider", "groq")
    assert (load().settings.provider, load().settings.api_key) == ("openai", KEY)


def test_editing_changes_one_place_and_copies_nothing(workspace, home, config):
    (home / "link").symlink_to(workspace)
    file = configure(commandEnv=["A"], workspaces={"~/link/": {"commandEnv": ["B"]}})
    config("set", "--here", "limits.readLines", 5)
    config("set", "--here", "--workspace", home, "maxTurns", 2)
    config("set", "theme", "paper")
    entry = {"commandEnv": ["B"], "limits": {"readLines": 5}}
    entries = {"~/link/": entry, str(home): {"maxTurns": 2}}
    assert json.loads(file.read_text()) == {
        "commandEnv": ["A"],
        "theme": "paper",
        "workspaces": entries,
    }
    assert "must be a whole number" in config("set", "--here", "maxTurns", "x", code=2)
    assert "--here" in config("set", f"workspaces.{workspace}.maxTurns", 1, code=2)
    config("unset", "--here", "limits.readLines")
    config("unset", "--here", "commandEnv")
    left = json.loads(file.read_text())
    assert (left["commandEnv"], list(left["workspaces"])) == (["A"], [str(home)])


def test_commands_without_here_do_not_overlook_the_entry(workspace, config):
    entry = {"mcpServers": {"a": {"command": "here"}}, "permissions": "full", "commandEnv": ["A"]}
    configure(mcpServers={"a": {"command": "own"}}, workspaces={str(workspace): entry})
    assert "unset --here permissions" in config("set", "permissions", "ask")
    assert config("set", "commandEnv", '["B"]') == config("set", "maxTurns", 1) == ""
    assert main(["mcp", "remove", "a"]) == 0 and load().settings.mcp_servers["a"].command == "own"
    assert main(["mcp", "remove", "a"]) == 0 and not load().settings.mcp_servers
    assert main(["mcp", "remove", "a"]) == 2


def test_sessions_that_save_at_once_lose_nothing(workspace):
    prefixes = [f"make t{number}" for number in range(12)]

    def save(prefix):
        add_to_list(find_home(), "allowSandboxedCommands", prefix, workspace)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save, prefixes * 2))
    assert sorted(load().settings.allow_sandboxed_commands) == sorted(prefixes)


def test_a_run_from_a_hub_takes_only_the_restrictions(workspace):
    widening = {"allowCommands": ["a"], "allowSandboxedCommands": ["a"], "commandEnv": ["A"]}
    widening |= {"network": {"allow": ["example.com"]}, "maxTurns": 0, "model": "other"}
    restricting = {"denyCommands": ["b"], "denyPaths": [".env"], "permissions": "ask", "maxCost": 1}
    entry = widening | restricting | {"sessionDir": "logs"}
    entries = {str(workspace): entry, "~": {"maxCost": 0, "model": "home"}}
    configure(denyCommands=["a"], maxCost=2, workspaces=entries)
    grant = Grant(
        id="m", hub="http://127.0.0.1:9", app="A", token="t", folder=str(workspace), access="write"
    )
    config = config_for(grant, "ann")
    found = config.settings
    assert (found.deny_commands, found.deny_paths) == (("a", "b"), (".env",))
    assert (found.permissions, found.max_cost, found.max_turns, found.model) == ("ask", 1, 40, None)
    assert not (found.allow_commands or found.allow_sandboxed_commands or found.command_env)
    assert not found.network.allow and workspace / "logs" in config.hidden_paths
