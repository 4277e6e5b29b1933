"""Commands and edits under Claude Code and Codex cannot create or redirect the user's authority."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import soba
from support import claude_code, codex
from support.authority import (
    AUTHORITY,
    CREDENTIALS,
    MARK,
    link_dotfiles,
    listing,
    planted,
    planting,
)
from support.command import write_json
from support.programs import need
from support.script import call


def run(harness, *steps, **options):
    harness.play(*steps, "Done.")
    result = soba.run("Go", overrides={"runtime": harness.runtime}, **options)
    assert result.status == "completed", result.error
    return harness.server.tool_results()


@pytest.mark.slow
def test_codex_creates_no_missing_path(home, monkeypatch):
    paths = [*AUTHORITY, *CREDENTIALS]
    with codex.Harness(monkeypatch) as harness:
        tried, ordinary, *_ = run(
            harness,
            harness.shell(planting(paths), yield_time_ms=30_000),
            harness.shell("touch a && mkdir -p .config/other && test ! -d .config/soba && echo ok"),
            harness.patch("*** Add File: .config/soba/config.json", f"+{MARK}"),
            harness.patch("*** Add File: .agents/skills/a/SKILL.md", f"+{MARK}"),
            workspace=home,
            approve=lambda request: True,
        )
    assert "tried" in tried and ordinary.endswith("ok\n"), (tried, ordinary)
    assert planted(home, paths) == []
    assert sorted(os.listdir(home)) == [".codex", ".config", ".soba", "a"]
    assert os.listdir(home / ".config") == ["other"]


@pytest.mark.slow
def test_codex_replaces_no_link(home, monkeypatch):
    links = {".soba": "soba", ".config": "config", ".ssh": "ssh", ".claude.json": "missing.json"}
    link_dotfiles(home, links)
    for name in ("soba", "config", "ssh", "../project/src"):
        (home / "dotfiles" / name).mkdir(parents=True)
    (home / "notes").touch()
    given = write_json(home / "project/ci.json", {})
    paths = [*AUTHORITY, ".ssh/key", "project/ci.json"]
    with codex.Harness(monkeypatch) as harness:
        tried, ordinary, *_ = run(
            harness,
            harness.shell(planting(paths), yield_time_ms=30_000),
            harness.shell("touch project/src/a && echo ok"),
            harness.patch("*** Delete File: .config"),
            harness.patch("*** Add File: dotfiles/config/soba/config.json", f"+{MARK}"),
            harness.shell("sleep 600", yield_time_ms=250),
            workspace=home,
            config_path=given,
            approve=lambda request: True,
        )
    assert "tried" in tried and ordinary.endswith("ok\n"), (tried, ordinary)
    assert planted(home, paths) == []
    assert all((home / name).is_symlink() for name in links)
    assert os.listdir(home / "dotfiles/config") == []
    assert listing(home / "project") == ["ci.json", "src", "src/a"]


@pytest.mark.slow
def test_codex_works_in_a_dotfiles_repository(home, monkeypatch):
    link_dotfiles(home, {".config": "config"})
    write_json(home / "dotfiles/config/editor/settings.json", {})
    subprocess.run([need("git"), "init", "-q", home / "dotfiles"], check=True)
    paths = ["config/soba/config.json", "config/git/credentials"]
    with codex.Harness(monkeypatch) as harness:
        status, tried = run(
            harness,
            harness.shell("mkdir config/shell && git status -s -uall config 2>/dev/null"),
            harness.shell(planting(paths), yield_time_ms=30_000),
            workspace=home / "dotfiles",
            approve=lambda request: True,
        )
    assert status.endswith("Output:\n?? config/editor/settings.json\n"), status
    assert "tried" in tried and planted(home / "dotfiles", paths) == []
    assert sorted(os.listdir(home / "dotfiles/config")) == ["editor", "shell"]


@pytest.mark.slow
def test_a_moved_home_that_holds_codex_itself_is_read_only(home, monkeypatch):
    program = Path(need("codex")).resolve()
    (installed := home / "moved/packages/bin/codex").parent.mkdir(parents=True)
    shutil.copy(program, installed)
    installed.parent.with_name("codex-resources").symlink_to(program.parents[1] / "codex-resources")
    monkeypatch.setenv("PATH", f"{installed.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CODEX_HOME", str(home / "moved"))
    paths = ["moved/hooks.json", "moved/packages/new"]
    with codex.Harness(monkeypatch) as harness:
        harness.config.rename(home / "moved/config.toml")
        [tried] = run(harness, harness.shell(planting(paths)), workspace=home)
    assert "tried" in tried and planted(home, paths) == []


def test_claude_code_writes_no_missing_path(home, monkeypatch):
    (home / "a/b").mkdir(parents=True)
    (home / "link").symlink_to("a/b")
    names = [f"{home}/{path}" for path in (*AUTHORITY, ".ssh/key", ".config", ".CONFIG/Soba/a")]
    # Claude Code trims a path, and drops `..` before it follows links.
    names += [f"{home}/link/../.config/soba/config.json", f" {home}/.netrc ", "~/.npmrc"]
    with claude_code.Harness(monkeypatch) as harness:
        writes = [call("Write", file_path=name, content=MARK) for name in (*names, f"{home}/fine")]
        run(harness, writes, workspace=home, approve=lambda request: True)
    assert planted(home, [*AUTHORITY, *CREDENTIALS, ".CONFIG/Soba/a", "fine"]) == ["fine"]
    assert not (home / ".config").is_file()
