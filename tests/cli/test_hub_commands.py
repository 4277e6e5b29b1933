"""What `soba hub` prints for a person."""

import json
import re
import sqlite3

from soba.cli.main import main
from soba.hub.billing import current_month
from support.hub import Hub


def test_amounts_times_and_addresses(home, capsys):
    def printed(*words):
        assert main(["hub", *words]) == 0
        return capsys.readouterr().out

    with Hub(home).start("--with-worker") as hub:
        assert "no model to offer" in hub.said
        assert printed("link").startswith(f"url: {hub.url}/sign-in/")
    database = sqlite3.connect(home / ".soba/hub.db", isolation_level=None)
    spend = "INSERT INTO spending SELECT id, ?, 'hosted', 0.0006399999999999999, 1 FROM apps"
    database.execute(spend, [current_month()])
    database.close()
    assert printed("app", "list").split()[-3:-1] == ["$0.00", "$0.0006"]
    assert '"spent":0.0006399999999999999' in printed("app", "list", "--json")
    listed = printed("key", "list", "local")
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d +- +soba_\S{4} +-$", listed)
    paired = json.loads(printed("pair", "local", "--json"))
    assert paired["command"] == f"soba-worker connect {hub.url} {paired['code']}"


def test_a_new_app_names_its_key_and_a_duplicate_name(home, capsys):
    def run(*words):
        assert main(["hub", *words, "--json"]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    first, warning = run("app", "create", "Shop")
    assert not warning
    (key,), _ = run("key", "list", "Shop")
    assert (key["id"], key["prefix"]) == (first["key_id"], first["key"][:9])
    second, warning = run("app", "create", "Shop")
    assert "another app is also named Shop" in warning and second["id"] in warning
    assert list(run("pair", first["id"])[0]) == ["code"]  # the hub has never been served
    paired, _ = run("pair", first["id"], "--url", "https://hub.example/a b/")
    assert paired["command"] == f"soba-worker connect 'https://hub.example/a b' {paired['code']}"
