"""Programs other than commands, when a sandbox is not set up at the first attempt, or at all."""

import os

import pytest

from soba.session import git_status
from soba.tools.diagnostics import reporter
from support.diagnostics import create, edit, reports, scripted_server
from support.pdf import pdf, text
from support.programs import need
from support.prompts import first_prompt, git, repository
from support.sandbox import only_bubblewrap
from support.script import call

pytestmark = only_bubblewrap


@pytest.fixture
def fail(tmp_path, monkeypatch):
    """Make bwrap fail so many times for the program whose command line has a word."""

    def install(word, times):
        (folder := tmp_path / "bin").mkdir()
        (folder / "bwrap").write_text(
            f'#!/bin/sh\ncase "$*" in *{word}*)\n  echo >> {folder}/tries\n'
            f"  [ $(/usr/bin/wc -l < {folder}/tries) -le {times} ] &&"
            " echo 'bwrap: No such socket' >&2 && exit 1\n"
            f'esac\nexec {need("bwrap")} "$@"\n'
        )
        (folder / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        return lambda: len((folder / "tries").read_text())

    return install


def test_git_status_is_tried_again(soba, tmp_path, monkeypatch, fail):
    monkeypatch.setattr(git_status, "TIMEOUT_SECONDS", 30)
    git("clone", "--shared", repository(tmp_path / "origin"), tmp_path / "shared")
    tries = fail("--porcelain", 2)
    assert "Git status at the start: clean." in first_prompt(soba, tmp_path / "shared")
    assert tries() == 3


@pytest.mark.parametrize(
    ("times", "expected"),
    [(2, "a needle"), (99, "The sandbox could not be set up: bwrap: No such socket")],
)
def test_a_search_never_takes_the_failure_for_no_match(soba, tmp_path, fail, times, expected):
    (outside := tmp_path / "outside").mkdir()
    (outside / "a.txt").write_text("a needle\n")
    tries = fail("--no-mmap", times)
    assert expected in soba.use(call("search", pattern="needle", path=str(outside)))[0]
    assert tries() >= 3


def test_a_parser_is_tried_again_with_all_of_its_input(soba, workspace, fail):
    (workspace / "a.pdf").write_bytes(pdf(text("Words")))
    tries = fail("pypdfium2", 2)
    assert soba.use(call("read", path="a.pdf")) == ["[page 1 of 1]\nWords\n"]
    assert tries() == 3


@pytest.mark.parametrize(
    ("times", "expected"), [(2, "BAD1 is wrong"), (99, "language server: it failed")]
)
def test_a_language_server_is_tried_again(soba, monkeypatch, fail, times, expected):
    monkeypatch.setattr(reporter, "TIME_LIMIT_SECONDS", 80)
    create({"a.x": "one\n"})
    fail("pull", times)
    results = soba.use(edit("a.x", "one", "BAD1"), overrides=scripted_server("pull"))
    assert expected in reports(results)[0]


def test_a_reusable_sandbox_is_tried_again(soba, fail):
    tries = fail("--as-pid-1", 2)
    assert soba.use(call("bash", command="cat /proc/1/comm")) == ["soba-sandbox\n"]
    assert tries() == 3
