"""Each line of a session log names itself and its parent."""

import json
from itertools import pairwise

import pytest

from support.command import of_type
from support.long_session import emit
from support.script import call


def log_of(home):
    (path,) = (home / ".soba/sessions").iterdir()
    return path


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_entries_form_one_chain_across_resumes_and_compactions(soba, home):
    options = {"overrides": {"contextWindow": 16_000}, "tools": [emit]}
    events = soba.events(*(call("emit", size=6000, seed=n) for n in range(8)), "One.", **options)
    assert of_type(events, "compaction_finished")
    soba.run("Two.", session=events[0].session_id, **options)
    found = entries(log_of(home).read_text())
    assert len({entry["entry_id"] for entry in found}) == len(found)
    assert found[0]["parent_id"] is None
    assert all(later["parent_id"] == earlier["entry_id"] for earlier, later in pairwise(found))


@pytest.mark.parametrize("ending", ["", '{"type":"user","te'], ids=["whole", "cut off"])
def test_a_log_without_ids_is_continued_from_its_last_readable_line(soba, server, home, ending):
    session = soba.run("One.").session_id
    path = log_of(home)
    lines = [
        json.dumps({key: entry[key] for key in entry if key not in ("entry_id", "parent_id")})
        for entry in entries(path.read_text())
    ]
    path.write_text(old := "\n".join([*lines, ending]))
    assert soba.run("Two.", session=session).text == "Two."
    assert "One." in json.dumps(server.last) and path.read_text().startswith(old)
    first_new = entries(path.read_text()[len(old) :].lstrip())[0]
    assert first_new["parent_id"] == f"@{old.index(lines[-1])}"
