"""`soba doctor` says which sandbox is in force, and where it falls short."""

import json
import os
import re
import shlex

import pytest

from soba.cli.main import main
from support.command import cli, configure
from support.programs import lacking, need


def report(**env):
    done = cli("doctor", "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def unenforced(found):
    return {promise["id"] for promise in found["promises"] if not promise["enforced"]}


@pytest.fixture
def broken_bubblewrap(tmp_path):
    """A PATH whose bwrap fails as it does where user namespaces are forbidden."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: uid map: denied' >&2; exit 1\n")
    (folder / "bwrap").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_bubblewrap_comes_first(workspace):
    need("bwrap")
    found = report()
    if found["backend"] != "bubblewrap":
        lacking(found["others"]["bubblewrap"])
    assert found["others"] == {"landlock": "bubblewrap comes first", "seatbelt": "it needs macOS"}
    assert unenforced(found) == {"writes", "credentials", "authority", "sockets", "controls"}
    assert not any(workspace.iterdir())


def test_landlock_stands_in_and_says_what_it_cannot_do(broken_bubblewrap):
    text = cli("doctor", env={"PATH": broken_bubblewrap}).stdout
    if "does not offer it" in text:
        lacking("this kernel has no Landlock")
    assert text.startswith("Sandbox: landlock (ABI ")
    assert "not bubblewrap: it cannot start a command: bwrap: uid map: denied" in text
    assert ".soba/ are read-only.\n    - Landlock cannot close" in text


def test_nothing_stands_in_for_a_back_end_that_was_asked_for(broken_bubblewrap):
    found = report(PATH=broken_bubblewrap, SOBA_SANDBOX="bubblewrap")
    assert (found["backend"], found["detail"]) == ("none", "every command asks")
    assert len(unenforced(found)) == len(found["promises"])


def test_an_older_kernel_has_more_gaps(monkeypatch, capsys):
    monkeypatch.setenv("SOBA_SANDBOX", "landlock")
    if report()["backend"] != "landlock":
        lacking("this kernel has no Landlock")
    monkeypatch.setattr("soba.sandbox.landlock.kernel_abi", lambda: 1)
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(gap in text for gap in ("can be emptied", "sent signals", "not renamed"))


def test_an_unknown_back_end_is_bad_usage(soba):
    for done in (
        cli("doctor", env={"SOBA_SANDBOX": "jail"}),
        soba("Hi", env={"SOBA_SANDBOX": "x"}),
    ):
        assert done.returncode == 2
        assert "SOBA_SANDBOX" in done.stderr


def test_a_language_server_on_path_is_suggested_with_a_command_that_configures_it():
    program = need("ty")
    configure(languageServers={"own": {"command": "nonesuch", "extensions": [".x"]}})
    text = cli("doctor").stdout
    assert "Language servers:\n  own: nonesuch (not found), for .x\n" in text
    command = re.search(r"soba (config set languageServers.python .*)", text)[1]
    assert cli(*shlex.split(command)).returncode == 0
    text = cli("doctor", env={"SOBA_SANDBOX": "none"}).stdout
    assert f".x\n  python: ty server ({program}), for .py .pyi\n  They do not start" in text
    assert "languageServers.python" not in text
