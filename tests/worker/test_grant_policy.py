"""Which of the owner's settings reach a run from a hub."""

import pytest
from msgspec.structs import fields, replace

from soba.config.mcp_settings import McpServerSettings
from soba.config.settings import Settings
from soba.worker import grant_policy
from soba.worker.grant_policy import INHERITED_SETTINGS, config_for
from soba.worker.grants import Grant
from support.command import notices
from support.hosts import site
from support.hub import Hub, Machine, Party
from support.ports import greeting, service
from support.programs import need
from support.script import bash, call
from support.servers import free_port


@pytest.fixture
def grant(workspace):
    return Grant(id="m", hub="http://127.0.0.1:9", app="App", token="t", folder=str(workspace))


def test_a_setting_outside_the_allow_list_has_its_default(grant, home, monkeypatch):
    names = {field.name for field in fields(Settings)}
    assert names > INHERITED_SETTINGS
    owner = grant_policy.load_owner_config()
    # A marker stands in for any value, so a setting that is added later is covered too.
    marked = Settings(**dict.fromkeys(names - INHERITED_SETTINGS, "the owner's"))
    marked = replace(marked, mcp_servers={"own": McpServerSettings(command="true")})
    monkeypatch.setattr(grant_policy, "load_owner_config", lambda: replace(owner, settings=marked))
    sessions = str(home / ".soba/worker/m/sessions")
    assert config_for(grant, "ann").settings == Settings(session_dir=sessions)


def test_sources_agree_with_the_settings_that_remain(grant, home):
    Party(home).configure(
        maxTurns=3,
        maxCost=1,
        limits={"readLines": 7},
        permissions="full",
        allowCommands=["cat"],
        theme="paper",
        sessionDir="~/mine",
    )
    config = config_for(grant, "ann", max_cost=2)
    settings = config.settings
    assert (settings.max_turns, settings.max_cost, settings.limits.read_lines) == (3, 1, 7)
    assert settings.permissions == "auto"
    assert config.sources == {
        "maxTurns": "user",
        "maxCost": "user",
        "limits.readLines": "user",
        "permissions": "flag",
        "sessionDir": "flag",
    }


@pytest.mark.slow
def test_a_run_from_a_hub_inherits_only_the_allowed_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SOBA_QUESTION_SECONDS", "0.01")
    folder, started, token = tmp_path / "granted", tmp_path / "started", "token-of-an-mcp-server"
    (folder / "sessions").mkdir(parents=True)
    (folder / "sessions/old.jsonl").write_text("PRIVATE session")
    (folder / "notes").write_text(f"It is {token}.")
    settings = {
        "permissions": "ask",
        "denyCommands": ["rm"],
        "maxTurns": 2,
        "allowCommands": ["touch"],
        "mcpServers": {
            "own": {"command": "touch", "args": [str(started)], "env": {"TOKEN": token}}
        },
        "sessionDir": str(folder / "sessions"),
    }
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine", **settings) as machine:
        app, model, events = hub.start().app(), machine.server, []
        machine.pair(app, "--dir", folder)
        calls = [
            bash("rm notes"),
            bash("touch made"),
            call("read", path="notes"),
            call("read", path="sessions/old.jsonl"),
        ]
        model.play(calls, call("read", path="notes"), "Past the limit.")
        result = app.run(on_event=events.append)

    assert (result.status, result.error.code) == ("limit", "max_turns")
    denied, _, notes, session = model.tool_results()
    assert "denyCommands forbids `rm`" in denied
    # The mode is `ask`, and the owner's `allowCommands` does not spare `touch` the question.
    asked = [event.call_id for event in events if event.type == "approval_requested"]
    assert asked == [calls[1].id] and not (folder / "made").exists()
    assert not started.exists()
    assert "It is [key hidden]." in notes and token not in repr(events)
    assert "PRIVATE" not in session


@pytest.mark.slow
def test_a_run_from_a_hub_is_restricted_by_its_folders_entry_and_loses_its_jobs(tmp_path):
    (folder := tmp_path / "granted").mkdir()
    (folder / ".env").write_text("PRIVATE")
    entry = {"denyPaths": [".env"], "denyCommands": ["rm"]}
    entry |= {"mcpServers": {"own": {"command": "touch", "args": [str(tmp_path / "started")]}}}
    settings = {"workspaces": {str(folder): entry}}
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine", **settings) as machine:
        app, model, events = hub.start().app(), machine.server, []
        machine.pair(app, "--dir", folder)
        job = bash("sleep 600", background=True)
        model.play(bash("rm a"), bash("cat .env"), call("read", path=".env"), job, "Done.")
        assert app.run(on_event=events.append).status == "completed"

    denied, printed, read, _ = model.tool_results()
    assert "denyCommands forbids `rm`" in denied and "PRIVATE" not in printed + read
    assert not (tmp_path / "started").exists()
    assert notices(events, "command_stopped") == ["Job 1 (sleep 600) was stopped: the run ended."]


@pytest.mark.slow
def test_a_run_from_a_hub_gets_none_of_the_owners_network(tmp_path):
    need("curl")
    (folder := tmp_path / "granted").mkdir()
    port, events = free_port(), []
    with site(folder) as web, service(port) as peers:
        network = {"allow": [web.entry, f"localhost:{port}"], "publish": True}
        settings = {"network": network, "workspaces": {str(folder): {"network": network}}}
        with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine", **settings) as machine:
            app, model, url = hub.start().app(), machine.server, f"http://{web.entry}/"
            machine.pair(app, "--dir", folder)
            model.play([bash(f"curl -sS {url}"), greeting(port), call("web_fetch", url=url)], "No.")
            assert app.run(on_event=events.append).status == "completed"

    host, local, fetched = model.tool_results()
    assert "[Exit code 7.]" in host and "ConnectionRefusedError" in local
    assert "--allow-host" not in host + local + fetched
    assert not web.requests and not peers
    assert not {"approval_requested", "host_contacted"} & {event.type for event in events}
