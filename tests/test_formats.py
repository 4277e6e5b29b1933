"""A home as each released version of the formats left it must open whole.

The samples in formats/ are never edited. A new version of any format gets a new folder.
"""

import contextlib
import hashlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

import soba
from soba.config.home import find_home
from soba.core.secrets import Secrets
from soba.models.embedded.download_cache import ModelDownloadCache
from soba.tools.mcp.oauth_tokens import OAuthTokenStore
from soba.tui.history import PromptHistory
from support.command import cli
from support.hub import App, Hub, Party, until
from support.script import call
from support.servers import free_port

PORT = free_port()


@pytest.fixture(params=sorted(Path(__file__).with_name("formats").iterdir()), ids=lambda p: p.name)
def sample(request, home, workspace, tmp_path, server):
    own = shutil.copytree(request.param, home / ".soba")
    places = {
        "/SAMPLE": tmp_path,
        "http://MODEL": server.url,
        "http://HUB": f"http://127.0.0.1:{PORT}",
    }
    for file in own.rglob("*.json*"):
        text = file.read_text()
        for mark, place in places.items():
            text = text.replace(mark, str(place))
        file.write_text(text)
        file.chmod(0o600)
    name = hashlib.sha256(bytes(workspace)).hexdigest()[:16]
    (own / "snapshots/WORKSPACE").rename(own / "snapshots" / name)
    with contextlib.closing(sqlite3.connect(own / "hub.db")) as db:
        db.executescript((own / "hub.sql").read_text())
    return json.loads((own / "sample.json").read_text())


def test_the_agents_files(sample, home, workspace, server):
    shown = json.loads(cli("config", "show", "--json").stdout)
    assert shown["theme"] == {"value": "forest", "source": "user"}
    runs = json.loads(cli("runs", "list", "--json").stdout)
    assert len(runs) == 3 and "notes.txt" in cli("runs", "show", "20261226-1ed3cd6a").stdout

    (workspace / "notes.txt").write_text("after\n")
    assert cli("undo").returncode == 0 and (workspace / "notes.txt").read_text() == "before\n"

    server.play(call("recall", query="1006"), "Going on.")
    assert soba.run("More", session=sample["session"]).text == "Going on."
    assert "aubergine" in json.dumps(server.requests[0])
    assert "1006" in server.tool_results()[-1]

    assert cli("logout", "deepseek").returncode == 0
    assert "sample-key" not in (home / ".soba/credentials.json").read_text()
    history = PromptHistory(home / ".soba/history.jsonl", Secrets())
    assert list(history.load_history_strings()) == ["An earlier prompt"]
    assert OAuthTokenStore(find_home()).forget("https://mcp.example.com/mcp")
    assert ModelDownloadCache(home / ".soba/models", "sample").pin().repo == "owner/repo"


def test_the_hubs_and_the_workers(sample, home, server):
    with Hub(home) as hub, Party(home) as worker:
        hub.port = PORT
        app = App(hub.start("--retention-days", "100000"), sample["app"], sample["key"])
        Path(
            json.loads(worker.command("soba-worker", "grants", "--json").stdout)[0]["folder"]
        ).mkdir(parents=True)
        worker.launch("soba-worker")
        events = app.events(sample["cut_run"])
        assert (events[2]["text"], events[-1]["result"]["error"]["code"]) == (
            "Partly",
            "machine_lost",
        )
        until(lambda: app.machines()[0]["online"])
        server.otherwise = "Going on."
        for session, word in (("machine_session", "plum"), ("hosted_session", "quince")):
            assert (
                app.run(session=sample[session], accept=["own-key", "hosted"]).text == "Going on."
            )
            assert word in json.dumps(server.last)
