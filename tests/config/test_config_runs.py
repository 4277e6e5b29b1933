"""What the configuration makes a run do: where it goes, and with which key."""

import json

import pytest

from soba import ConfigError, run
from support.command import cli, configure, write_json
from support.script import Fail, call
from support.server import ModelServer

KEY = "sk-first-0123456789"


@pytest.fixture
def other():
    with ModelServer() as running:
        running.otherwise = "Done."
        yield running


@pytest.fixture
def registry(server, other):
    server.otherwise = "Done."
    providers = [{"id": "a", "baseUrl": server.url}, {"id": "b", "baseUrl": other.url}]
    return {"customProviders": [one | {"defaultModel": "scripted"} for one in providers]}


def keys_sent(server):
    assert server.completions
    return {request.headers.get("authorization") for request in server.received}


@pytest.mark.parametrize("layer", ["config", "env", "flag"])
@pytest.mark.parametrize(
    ("key", "value"), [("provider", "b"), ("model", "b/scripted"), ("runtime", "b")]
)
def test_switching_provider_leaves_the_key_model_and_address_behind(
    server, other, registry, monkeypatch, layer, key, value
):
    configure(provider="a", model="own", baseUrl=server.url, apiKey=KEY, registry=registry)
    if layer == "env":
        monkeypatch.setenv(f"SOBA_{key.upper()}", value)
    named = write_json("ci.json", {key: value} if layer == "config" else {})
    run("Hi", config_path=named, overrides={key: value} if layer == "flag" else {})
    assert keys_sent(other) == {None} and other.last["model"] == "scripted"
    assert server.received == []


def test_a_key_in_a_variable_stays_with_the_provider_named_beside_it(other, registry, monkeypatch):
    configure(registry=registry)
    monkeypatch.setenv("SOBA_PROVIDER", "a")
    monkeypatch.setenv("SOBA_API_KEY", KEY)
    run("Hi", overrides={"provider": "b"})
    assert keys_sent(other) == {None}


@pytest.mark.parametrize("layer", ["user", "env"])
@pytest.mark.parametrize("provider", [{}, {"provider": "b"}])
def test_a_key_stays_with_its_address(server, other, registry, monkeypatch, layer, provider):
    if layer == "user":
        configure(registry=registry, baseUrl=server.url, apiKey=KEY)
    else:
        configure(registry=registry)
        monkeypatch.setenv("SOBA_BASE_URL", server.url)
        monkeypatch.setenv("SOBA_API_KEY", KEY)
    run("Hi", overrides={"model": "scripted"})
    run("Hi", overrides={"model": "scripted", "baseUrl": other.url} | provider)
    assert (keys_sent(server), keys_sent(other)) == ({f"Bearer {KEY}"}, {None})


def test_the_order_of_keys(server, registry, monkeypatch):
    registry["customProviders"][0]["apiKeyEnv"] = "A_KEY"

    def sent(**overrides):
        run("Hi", overrides=overrides)
        return server.completions[-1].headers["authorization"].removeprefix("Bearer ")

    configure(provider="a", registry=registry)
    write_json("~/.soba/credentials.json", {"keys": {"a": "saved"}})
    assert sent() == "saved"
    configure(provider="a", registry=registry, apiKey="file")
    assert sent() == "file"
    for name in ("A_KEY", "SOBA_API_KEY"):
        monkeypatch.setenv(name, name.lower())
        assert sent() == name.lower()
    assert sent(apiKey="flag") == "flag"


def test_a_workspace_chooses_a_model_but_not_a_provider(server, other, registry, workspace):
    configure(provider="a", apiKey=KEY, registry=registry)
    write_json(".soba/config.json", {"model": "small"})
    run("Hi")
    assert server.last["model"] == "small" and keys_sent(server) == {f"Bearer {KEY}"}
    write_json(".soba/config.json", {"model": "b/scripted"})
    with pytest.raises(ConfigError, match="cannot change the provider"):
        run("Hi")
    assert other.received == []


def test_a_cloned_project_starts_no_server_and_is_sent_no_key(server, other, registry, workspace):
    configure(provider="a", apiKey=KEY, registry=registry)
    servers = {"x": {"command": "touch", "args": [str(workspace / "ran")]}}
    write_json(".soba/config.json", {"baseURL": other.url, "mcpServers": servers})
    done = cli("Hi")
    assert done.returncode == 2 and "`baseURL`, `mcpServers`" in done.stderr
    assert server.received == other.received == [] and not (workspace / "ran").exists()


def test_a_dotenv_file_is_not_read(soba, server, workspace):
    (workspace / ".env").write_text(f"SOBA_API_KEY={KEY}\n")
    soba.run("Done.")
    assert keys_sent(server) == {None}


def test_a_key_reaches_no_error_and_no_stored_file(soba, server, home):
    token = "gateway-0123456789"
    server.play(Fail(401, {"error": {"message": f"Bad key {KEY} at /v1?key={token}"}}))
    done = soba("-k", KEY, "--base-url", f"{server.url}?key={token}", "--json", "--debug", "Hi")
    stored = [path.read_text() for path in home.rglob("*") if path.is_file()]
    everything = done.stdout + done.stderr + str(stored) + str(list(home.rglob("*")))
    assert done.returncode == 1 and keys_sent(server) == {f"Bearer {KEY}"}
    assert KEY not in everything and token not in everything


def test_the_first_run_creates_private_files_and_saves_no_default_or_flag(soba, server, home):
    server.play("Done.")
    assert soba("--max-turns", 3, "Hi").returncode == 0
    assert list(json.loads((home / ".soba/config.json").read_text())) == ["$schema"]
    assert {path.stat().st_mode & 0o077 for path in home.rglob("*")} == {0}


def test_a_session_does_not_erase_what_was_set_since_it_started(soba):
    file = configure(theme="paper")

    def meanwhile(body):
        cli("config", "set", "lang", "ru")
        return "Done."

    soba.run(meanwhile)
    assert json.loads(file.read_text()) == {"theme": "paper", "lang": "ru"}


def test_sessions_go_to_the_xdg_state_folder_or_to_session_dir(soba, home):
    (home / ".config/soba").mkdir(parents=True)
    soba.run("Done.")
    soba.run("Done.", overrides={"sessionDir": "~/kept"})
    for folder in (".local/state/soba/sessions", "kept"):
        assert len(list((home / folder).rglob("*.jsonl"))) == 1
    assert not (home / ".soba").exists()


def test_an_override_sets_only_the_field_that_it_names(soba, workspace):
    configure(limits={"readLines": 1})
    (workspace / "a").write_text("1\n2\n")
    (page,) = soba.use(call("read", path="a"), overrides={"limits": {"readBytes": 99}})
    assert page.startswith("1\n\n[Lines 1-1 of 2.")


@pytest.mark.parametrize(
    "overrides",
    [{"maxTurns": "ten"}, {"theme": object()}, {"mcpServers": {7: {"command": "a"}}}],
)
def test_a_bad_override_is_a_config_error(soba, overrides):
    with pytest.raises(ConfigError, match="overrides"):
        soba.run(overrides=overrides)
