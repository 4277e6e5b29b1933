"""What `soba config` shows, refuses and saves."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.cli.main import main
from soba.config.setting_names import ALIASES, DEFAULTS, OPTIONS, SECTIONS
from support.command import cli, configure, full_disk, write_json

ROOT = Path(__file__).parents[2]
LAB = {"id": "lab", "baseUrl": "http://127.0.0.1:9/v1"}


class Command:
    """`soba config`, in this process, which is much faster than starting one."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.errors = ""

    def attempt(self, *arguments):
        code = main(["config", *map(str, arguments)])
        output, self.errors = self._capsys.readouterr()
        return code, output

    def __call__(self, *arguments):
        code, output = self.attempt(*arguments)
        assert code == 0, self.errors
        return output

    def show(self, *flags):
        rows = json.loads(self("show", "--json", *flags))
        return {key: (row["value"], row["source"]) for key, row in rows.items()}

    def refusal(self, *arguments):
        assert self.attempt(*arguments) == (2, ""), self.errors
        return self.errors


@pytest.fixture
def config(capsys):
    return Command(capsys)


@pytest.fixture
def file():
    return configure()


def saved(file):
    return {key: value for key, value in json.loads(file.read_text()).items() if key != "$schema"}


def test_show_needs_no_key_no_model_and_no_file(config, home):
    rows = config.show()
    assert {source for _, source in rows.values()} == {"default"}
    expected = {"maxTurns": 40, "limits.readLines": 400, "permissions": "auto", "theme": "graphite"}
    assert {key: rows[key][0] for key in expected} == expected
    assert rows["reasoning"][0] == {"mode": "provider_default"}
    assert re.search(r"^maxTurns +default +40$", config("show"), re.MULTILINE)
    assert list(home.iterdir()) == []


def test_each_layer_overrides_those_below(config, monkeypatch):
    configure(model="1")
    assert config.show()["model"] == ("1", "user")
    write_json(".soba/config.json", {"model": "2"})
    assert config.show()["model"] == ("2", "workspace")
    named = ["--config", write_json("ci.json", {"model": "3"})]
    assert config.show(*named)["model"] == ("3", "config")
    monkeypatch.setenv("SOBA_MODEL", "4")
    assert config.show(*named)["model"] == ("4", "env")
    assert config.show(*named, "-m", "5")["model"] == ("5", "flag")
    monkeypatch.setenv("SOBA_MODEL", " ")
    assert config.show(*named)["model"] == ("3", "config")


def test_a_later_file_replaces_an_object_or_an_array_whole(config):
    configure(
        limits={"readLines": 1, "readBytes": 2},
        denyCommands=["a"],
        mcpServers={"a": {"command": "a"}},
        compaction={"timeoutMs": 3},
    )
    later = {"limits": {"readLines": 9}, "denyCommands": ["b"], "mcpServers": {}}
    rows = config.show("--config", write_json("ci.json", later))
    assert rows["limits.readLines"] == (9, "config")
    assert rows["limits.readBytes"] == (131072, "default")
    assert (rows["denyCommands"][0], rows["mcpServers"][0]) == (["b"], {})
    assert rows["compaction.timeoutMs"] == (3, "user")


def test_a_variable_or_a_flag_sets_only_its_field(config, monkeypatch):
    configure(compaction={"timeoutMs": 3})
    by_flag = config.show("--no-auto-compact")
    monkeypatch.setenv("SOBA_AUTO_COMPACT", "False")
    for rows, source in ((by_flag, "flag"), (config.show(), "env")):
        assert rows["compaction.auto"] == (False, source)
        assert rows["compaction.timeoutMs"] == (3, "user")


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.key)
def test_every_variable_and_flag_reaches_its_setting(config, monkeypatch, option):
    texts = {"baseUrl": LAB["baseUrl"], "permissions": "ask", "logging": "full", "lang": "zh"}
    text = (texts | {"theme": "paper"}).get(option.key, "1")
    for flag in option.flags:
        assert config.show(flag, *[text] * (option.const is None))[option.key][1] == "flag"
    if option.variable:
        monkeypatch.setenv(option.variable, text)
        assert config.show()[option.key][1] == "env"


def test_a_bad_variable_or_flag_is_named(config, monkeypatch):
    assert "--temperature: `temperature` must be" in config.refusal("show", "--temperature", "3")
    monkeypatch.setenv("SOBA_MAX_TURNS", "many")
    assert "SOBA_MAX_TURNS: `maxTurns` must be a whole number" in config.refusal("show")


@pytest.mark.parametrize(
    ("first", "second", "value", "other"),
    [
        ("maxTurns", {"maxAgentIterations": 7}, 7, 8),
        ("baseUrl", {"baseURL": LAB["baseUrl"]}, LAB["baseUrl"], "http://localhost:9"),
        ("provider", {"registry": {"activeProvider": "a"}}, "a", "b"),
    ],
)
def test_two_spellings_are_one_setting(config, file, first, second, value, other):
    for written in (second, second | {first: value}):
        configure(**written)
        assert (config.show()[first], config.errors) == ((value, "user"), "")
    assert config.show("--config", write_json("ci.json", {first: other}))[first][0] == other
    configure(**second, **{first: other})
    assert "disagree" in config.refusal("show")
    config("set", first, other)
    assert config.show()[first] == (other, "user")
    configure(**second)
    config("unset", first)
    assert config.show()[first][1] == "default"


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("default", {"mode": "provider_default"}),
        ("xhigh", {"mode": "effort", "effort": "xhigh"}),
        ("none", {"mode": "effort", "effort": "none"}),
        ("off", {"mode": "toggle", "enabled": False}),
        (4096, {"mode": "budget", "maxTokens": 4096}),
    ],
)
def test_short_forms_of_reasoning(config, short, long):
    for written in (short, long):
        configure(reasoning=written)
        assert config.show()["reasoning"] == (long, "user")
    assert config.show("--reasoning", short)["reasoning"] == (long, "flag")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{\n  "theme": "paper",\n}', "line 3, column 1"),
        (b"[]", "one JSON object"),
        (b'{"model": "caf\xe9"}', "Save it as UTF-8"),
        (b'{"model": "\\ud800"}', "not valid Unicode"),
        (b'{"lang": "en", "lang": "ru"}', "`lang` is given twice"),
        (b'{"version": 2}', "Update Soba"),
        (b'{"version": "one"}', "must be 1"),
        (b'{"theme": "dark"}', "`theme` must be one of"),
        (b'{"temperature": NaN}', "`temperature` must be a number from 0 to 2"),
        (b'{"limits": {"readLines": 0}}', "`limits.readLines` must be a whole number above 0"),
        (b'{"maxTurns": "1,200"}', "`maxTurns` must be a whole number from 0, not text"),
        (b'{"limits": 5}', "`limits` must be an object"),
        (b'{"reasoning": "lots"}', "`reasoning` must be one of"),
        (b'{"extraInstructions": ["a", " "]}', "`extraInstructions[1]` must be text"),
        (b'{"defaultModels": {"codex": 5}}', "`defaultModels.codex` must be text"),
        (b'{"mcpServers": {"a": {"command": "a"}, "db": {}}}', "`mcpServers.db`: Give either"),
        (b'{"mcpServers": {"db": {"url": "x"}}}', "`mcpServers.db.url` must be an http"),
        (b'{"mcpServers": {"db": {"command": "a", "env": {"N": 1}}}}', "`mcpServers.db.env.N`"),
        (b'{"languageServers": {"a": {"command": "a"}}}', "`languageServers.a`: Object missing"),
        (b'{"languageServers": {"a": {"command": "a", "extensions": []}}}', "at least one"),
        (b'{"languageServers": {"a": {"command": "a", "extensions": ["py"]}}}', "with its dot"),
        (b'{"registry": {"customProviders": [{"id": "a"}]}}', "customProviders[0]"),
        pytest.param(b"[" * 100_000, "", id="deep"),
        pytest.param(b" " * (1 << 20) + b"{}", "over 1 MiB", id="large"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_fix(config, file, text, message):
    file.write_bytes(text)
    assert str(file) in config.refusal("show") and message in config.errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(config, file, encoding):
    file.write_text('{\r\n"version": 1, "model": "модель"\r\n}\r\n', encoding=encoding)
    assert (config.show()["model"], config.errors) == (("модель", "user"), "")


def test_an_unknown_key_is_ignored_with_a_hint(config):
    configure(**{"maxturn": 1, "limits": {"readLine": 1}, "limits.readBytes": "x", "theme.a": 1})
    assert {source for _, source in config.show().values()} == {"default"}
    for hint in ("mean `maxTurns`?", "mean `readLines`?", 'Nest it: "limits": {"readBytes"'):
        assert hint in config.errors


def test_a_named_file_must_exist(config):
    assert "does not exist" in config.refusal("show", "--config", "~no-such-user/ci.json")


NAMES = {part for key in [*DEFAULTS, *ALIASES] for part in (key, *key.split("."))}
NAMES |= {"version", "command", "url", "env", "args", "id", "models", "mode", "effort"}
KEYS = st.sampled_from(sorted(NAMES))
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 0.5, 10**30, float("inf"), "", "a", "lab/a", LAB]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
HOLDERS = st.sampled_from([*SECTIONS, "mcpServers", "reasoning", "defaultModels"])
FILES = st.dictionaries(KEYS | HOLDERS, VALUES, max_size=2).map(lambda v: json.dumps(v).encode())


@settings(max_examples=300)
@given(data=FILES | FILES.map(lambda data: data[:-2]) | st.binary(max_size=12))
def test_any_file_is_either_loaded_or_refused_by_name(config, file, data):
    file.write_bytes(data)
    code, _ = config.attempt("show")
    assert code == 0 or (code == 2 and str(file) in config.errors), config.errors


@settings(max_examples=25)
@given(value=st.lists(st.text(min_size=1).map("a{}".format), max_size=3), unknown=VALUES)
@pytest.mark.slow
def test_what_is_set_comes_back_and_other_keys_stay(config, file, value, unknown):
    configure(future=unknown)
    config("set", "extraInstructions", json.dumps(value))
    assert config.show()["extraInstructions"] == (value, "user")
    assert saved(file) == {"future": unknown, "extraInstructions": value}


@pytest.mark.parametrize("key", sorted({k.split(".")[0] for k in DEFAULTS} - {"model", "limits"}))
def test_a_workspace_may_set_nothing_else(config, workspace, key):
    path = write_json(workspace / ".soba/config.json", {key: None})
    assert str(path) in config.refusal("show") and f"not `{key}`" in config.errors


def test_a_workspace_cannot_raise_the_timeout_past_the_ceiling(config):
    configure(bashMaxTimeoutSeconds=10)
    write_json(".soba/config.json", {"$schema": "x", "limits": {"commandTimeoutMs": 99_000}})
    assert config.show()["limits.commandTimeoutMs"] == (10_000, "workspace")
    assert "exceeds `bashMaxTimeoutSeconds`" in config.errors


def test_a_workspace_file_that_would_block_is_refused(config):
    os.mkdir(".soba")
    os.mkfifo(".soba/config.json")
    assert "not a regular file" in config.refusal("show")


def test_the_users_file_and_a_named_one_have_authority_wherever_they_are(config, home):
    configure(permissions="ask")
    assert config.show("--workspace", home)["permissions"] == ("ask", "user")
    named = write_json(".soba/config.json", {"permissions": "full"})
    assert config.show("--config", named)["permissions"] == ("full", "config")


def test_show_masks_secrets(config):
    servers = {
        "a": {"command": "a", "args": ["--key=secret-api-key"], "env": {"TOKEN": "secret"}},
        "b": {"url": "http://localhost/?k=secret", "headers": {"Authorization": "secret"}},
    }
    configure(apiKey="secret-api-key", baseUrl="http://me:secret@localhost/v1", mcpServers=servers)
    assert "secret" not in config("show") + config("show", "--json")
    assert config.show("-k", "k")["apiKey"] == ("[key hidden]", "flag")


def test_where_the_file_lives(config, home, tmp_path, monkeypatch):
    assert config("path") == f"{home}/.soba/config.json\n"
    (home / ".config/soba").mkdir(parents=True)
    assert config("path") == f"{home}/.config/soba/config.json\n"
    (tmp_path / "soba").mkdir()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert config("path") == f"{tmp_path}/soba/config.json\n"
    monkeypatch.setenv("SOBA_HOME", "~/own")
    assert config("path") == f"{home}/own/config.json\n"


def test_set_creates_a_private_file_with_only_what_was_chosen(config, home):
    config("set", "limits.readLines", "800")
    config("set", "model", "3.5")
    config("set", "autoUpdate", "off")
    file = home / ".soba/config.json"
    assert saved(file) == {"limits": {"readLines": 800}, "model": "3.5", "autoUpdate": False}
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert (file.parent / json.loads(file.read_text())["$schema"]).read_text() == config("schema")


def test_set_and_unset_keep_other_keys_and_a_link(config, file, home):
    real = write_json(home / "dotfiles.json", {"future": [1], "limits": {"x": 1}, "lang": 5})
    file.unlink()
    file.symlink_to(real)
    config("set", "limits.readLines", "9")
    config("unset", "lang")
    assert file.is_symlink() and saved(real) == {"future": [1], "limits": {"x": 1, "readLines": 9}}


def test_setting_a_section_replaces_the_other_spelling_of_what_it_holds(config):
    configure(provider="a")
    config("set", "registry", '{"activeProvider": "b"}')
    assert config.show()["provider"] == ("b", "user")


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("{}", ["set", "maxTurns", "-1"], "whole number from 0"),
        ("{}", ["set", "them", "paper"], "Did you mean `theme`?"),
        ("{}", ["unset", "them"], "Did you mean `theme`?"),
        ("{}", ["set", "theme"], "soba config set KEY VALUE"),
        ("{}", ["set", "model", "x" * (1 << 20)], "over 1 MiB"),
        ('{"lang": "ru",}', ["set", "theme", "paper"], "line 1"),
        ('{"version": 2}', ["set", "theme", "paper"], "Update Soba"),
    ],
)
def test_a_refused_change_leaves_the_file_alone(config, file, text, arguments, message):
    file.write_text(text)
    assert message in config.refusal(*arguments) and file.read_text() == text


@pytest.mark.parametrize(
    "change",
    [
        ("set", "provider", "b"),
        ("set", "model", "b/m"),
        ("set", "runtime", "b"),
        ("unset", "provider"),
    ],
)
def test_a_change_of_provider_does_not_take_the_files_key_along(config, change):
    configure(provider="lab", apiKey="k", registry={"customProviders": [LAB, LAB | {"id": "b"}]})
    config("set", "model", "lab/m" if change[1] == "model" else "m")
    assert "soba config unset apiKey" in config.refusal(*change)
    config("unset", "apiKey")
    config(*change)
    assert config.show()["provider"][0] != "lab"


@pytest.mark.parametrize("change", [("provider", "b"), ("model", "b/m"), ("runtime", "b")])
def test_a_change_of_provider_does_not_send_its_key_to_the_earlier_address(config, file, change):
    registry = {"customProviders": [LAB, LAB | {"id": "b"}]}
    model = {"model": "lab/m"} if change[0] == "provider" else {}
    configure(provider="lab", baseUrl="http://127.0.0.1:9/old", registry=registry, **model)
    config("set", *change)
    assert "baseUrl" not in saved(file) and "127.0.0.1:9/old" in config.errors
    assert config.show()["provider"][0] == "b"


def test_set_warns_of_a_typo_and_leaves_other_files_alone(config, file, tmp_path):
    config("set", "limits", '{"readLine": 3}')
    assert "Did you mean `readLines`?" in config.errors
    config("set", "defaultModels.codex", "small")
    assert saved(file)["defaultModels"] == {"codex": "small"}
    config("set", "theme", "paper", "--config", "other")
    assert "only your own file" in config.errors
    assert config.refusal("set", "contextWindow", "128k").endswith("a whole number, not text.\n")


def test_concurrent_changes_all_survive(file):
    limits = dict.fromkeys(["readLines", "readBytes", "searchResults", "commandTimeoutMs"], 7)
    # A file that is slow to rewrite makes the changes overlap.
    configure(future=list(range(50_000)))
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda key: cli("config", "set", f"limits.{key}", 7), limits))
    assert [one.returncode for one in done] == [0] * 4 and saved(file)["limits"] == limits


def test_a_full_disk_leaves_the_file_whole(file):
    before = configure(future="x" * 9000).read_text()
    done = cli(
        *("config", "set", "theme", "paper"),
        **full_disk(4096),
    )
    assert done.returncode == 1 and "It is unchanged" in done.stderr
    assert file.read_text() == before and list(file.parent.iterdir()) == [file]


def test_the_committed_schema_is_not_stale(config):
    fix = "Run: soba config schema > soba.config.schema.json"
    assert (ROOT / "soba.config.schema.json").read_text() == config("schema"), fix


def test_the_schema_takes_both_spellings_and_short_forms(config):
    validator = jsonschema.Draft202012Validator(json.loads(config("schema")))
    registry = {"activeProvider": "lab", "customProviders": [LAB]}
    validator.validate({"version": 1, "maxAgentIterations": 1, "reasoning": "low"})
    validator.validate({"registry": registry})
    for wrong in ({"maxAgentIterations": -1}, {"reasoning": "lots"}, {"version": 2}):
        assert not validator.is_valid(wrong)


def test_the_reference_lists_every_key_variable_and_flag():
    rows = re.findall(r"^\|.*", (ROOT / "docs/using/configuration.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`([^`]+)`", "\n".join(rows)))
    names = {*DEFAULTS, *ALIASES, "version", "$schema"}
    names |= {name for option in OPTIONS for name in (option.variable, *option.flags) if name}
    assert names - listed == set()


def test_a_whole_number_may_have_a_point_or_an_exponent(config, tmp_path):
    (file := tmp_path / "typed.json").write_text('{"maxTurns": 12.0, "contextWindow": 1e6}')
    shown = config.show("--config", file)
    assert (shown["maxTurns"][0], shown["contextWindow"][0]) == (12, 1_000_000)
    file.write_text('{"maxTurns": 12.5}')
    assert "whole number" in config.refusal("show", "--config", file)
