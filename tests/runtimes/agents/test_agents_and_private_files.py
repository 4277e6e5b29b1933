"""`denyPaths` under the real Claude Code and Codex."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

import soba
from support import claude_code, codex
from support.command import notices
from support.private_files import (
    PATTERNS,
    SECRET,
    assert_intact,
    commit_all,
    git,
    make_project,
    write_files,
)
from support.script import call

pytestmark = pytest.mark.slow


class Run:
    """Plays `steps` in a project with private files. No request may hold their content."""

    def __init__(self, harness, *steps, mode="auto", allow=False, more=(), **options):
        self.events, self.asked = [], []
        harness.play(*steps, "Done.")
        settings = {"runtime": harness.runtime, "permissions": mode}
        result = soba.run(
            "Go",
            overrides=settings | {"denyPaths": [*PATTERNS, *more]},
            on_event=self.events.append,
            approve=lambda request: self.asked.append(request) or allow,
            **options,
        )
        assert result.status == "completed", result.error
        self.results = harness.server.tool_results()
        self.sent = json.dumps(harness.server.requests)
        assert not re.findall(f".{{,200}}{SECRET}" if SECRET in self.sent else "(?!)", self.sent)
        assert_intact()


@pytest.fixture(autouse=True)
def project(workspace):
    make_project(workspace)


@pytest.mark.parametrize("mode", ["auto", "full"])
def test_claude_codes_file_tools(mode, workspace, monkeypatch, tmp_path):
    write_files({"CLAUDE.md": "@.env", "app/my key.PEM": f"KEY={SECRET}"})
    make_project(tmp_path / "added")
    Path("alias").symlink_to(".env")
    Path("folder").symlink_to("secrets")
    grep = {"pattern": "KEY", "output_mode": "content"}

    def search_after_new_file(body):
        write_files({"app/late.pem": f"KEY={SECRET}"})
        return call("Grep", **grep)

    with claude_code.Harness(monkeypatch) as harness:
        run = Run(
            harness,
            call("Grep", **grep),
            call("Grep", **grep, path="app", glob="*.{py,pem,PEM,local}"),
            call("Grep", **grep, path=str(tmp_path / "added")),
            call("Glob", pattern="**/*", path=str(tmp_path / "added")),
            call("Glob", pattern="**/*"),
            call("Glob", pattern=f"{workspace}/app/**/*"),
            [call("Read", file_path=str(workspace / name)) for name in (".env", "alias")],
            [call("Grep", **grep, path=name) for name in (".env", "alias", "folder")],
            call("Edit", file_path=str(workspace / ".env"), old_string="KEY", new_string="X"),
            call("Write", file_path=str(workspace / "new.pem"), content="x"),
            call("Grep", **grep, path=str(tmp_path)),
            search_after_new_file,
            add_dirs=[tmp_path / "added"],
            mode=mode,
        )
    assert all("main.py" in text for text in run.results[:6]), run.results
    assert not any(word in "".join(run.results[:6]) for word in (".pem", ".local", "a.txt"))
    assert "app/late.pem is private" in run.results[-1] and not Path("new.pem").exists()


def test_claude_codes_commands_are_said_to_expose_them(monkeypatch):
    with claude_code.Harness(monkeypatch) as harness:
        run = Run(harness, harness.shell("grep -r KEY ."))
    assert "can read and change the private files" in run.asked[0].reason
    assert "Claude Code runs commands with no sandbox" in notices(run.events, "private_files")[0]


def test_codexs_commands(monkeypatch):
    commit_all()
    write_files({"untracked.pem": SECRET})
    with codex.Harness(monkeypatch) as harness:
        run = Run(
            harness,
            harness.shell("cat .env app/.env.local; grep -r KEY ."),
            harness.shell("touch app/deep/new; git status -s ':!.soba'; git diff"),
            harness.shell(
                "echo x > .env; rm .env; rm -r secrets; mv app/deep d; mv app b; cat d/*"
            ),
            call("view_image", path=".env"),
        )
    assert "KEY=public" in run.results[0] and "cannot move 'app'" in run.results[2]
    assert run.results[1].endswith("Output:\n?? app/deep/new\n"), run.results[1]
    assert "S " not in git("ls-files", "-t")


def test_codexs_escalation(monkeypatch):
    commit_all()
    write_files({"untracked.pem": SECRET, "x": "x"})
    with codex.Harness(monkeypatch) as harness:
        run = Run(
            harness,
            harness.shell(
                "cat .env|wc -c; git add -A; git -c user.name=a -c user.email=a@b commit -m x",
                sandbox_permissions="require_escalated",
            ),
            allow=True,
        )
    assert "Permission denied" in run.results[0], run.results
    assert git("show", "--name-only", "--format=") == "x\n"


@pytest.mark.parametrize("mode", ["auto", "full"])
def test_codexs_patches_instructions_and_skills(mode, monkeypatch):
    skill = f"---\nname: closed\ndescription: {SECRET}\n---\n"
    write_files({"AGENTS.md": SECRET, ".agents/skills/closed/SKILL.md": skill})

    Image.new("RGB", (2, 2)).save("secrets/p.png")
    with codex.Harness(monkeypatch) as harness:
        run = Run(
            harness,
            harness.patch("*** Delete File: .env"),
            harness.patch("*** Add File: app/new.pem", "+x"),
            harness.edit("secrets/a.txt", "KEY", "X"),
            harness.shell(
                "apply_patch <<'E'\n*** Begin Patch\n*** Delete File: .env\n*** End Patch\nE"
            ),
            call("view_image", path="secrets/p.png"),
            mode=mode,
            more=["AGENTS.md", ".agents/skills/closed"],
        )
    assert all("is private" in text for text in run.results[:4]), run.results
    assert not Path("app/new.pem").exists() and "data:image" not in run.sent
