"""What `soba hub` prints for a person."""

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
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d +-$", printed("key", "list", "local"))
