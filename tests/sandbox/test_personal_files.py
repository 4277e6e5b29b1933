"""The user's own instructions and commands have the user's rank, so no tool can change them."""

import pytest

from support.authority import MARK, plant, planted
from support.command import configure, notices
from support.instructions import marks, write
from support.script import bash, call


def test_the_users_file_and_its_imports_rank_with_the_setting(soba, server, home):
    configure(extraInstructions=["MARK-setting"], denyPaths=["~/closed.md"])
    mentions = "@~/notes/a.md @~/.claude/CLAUDE.md @more.md @~/.ssh/key @~/closed.md"
    write(
        {
            "~/.soba/AGENTS.md": f"\ufeffMARK-user\r\n{mentions}",
            "~/.soba/more.md": "MARK-more",
            "~/.claude/CLAUDE.md": "MARK-claude",
            "~/notes/a.md": "MARK-notes, says @ada",
            "~/notes/ada": "MARK-unguarded",
            "~/.ssh/key": "MARK-key",
            "~/closed.md": "MARK-closed",
            "AGENTS.md": "MARK-project",
        }
    )
    warnings = notices(soba.events("Hi."), "instructions")
    project, users = server.last["messages"][0]["content"].split("The user's standing instr")
    assert marks(project) == ["project"]
    assert marks(users) == ["user", "notes", "claude", "more", "setting"]
    causes = ("tools could change it", "may hold credentials", "denyPaths")
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


def test_a_long_file_of_the_users_leaves_the_project_half_of_the_room(soba, server):
    write({"~/.soba/AGENTS.md": "u" * 9000, "AGENTS.md": "p" * 9000})
    soba.run("Hi.", overrides={"contextWindow": 8192})
    prompt = server.last["messages"][0]["content"]
    assert "u" * 2048 in prompt and "p" * 2048 in prompt and len(prompt) < 7000


def assert_out_of_reach(soba, root, paths):
    writes = [call("write", path=path, content=MARK) for path in paths]
    *refused, command, ordinary = soba.use(
        writes, plant(paths), bash("touch project/a && echo fine"), workspace=root
    )
    assert all("closed to tools" in text or "is read-only" in text for text in refused), refused
    assert command.startswith("tried\n") and ordinary == "fine\n" and planted(root, paths) == []


@pytest.mark.slow
def test_they_cannot_be_created_from_the_home_folder(soba, home, backend):
    (home / "project").mkdir()
    names = ("AGENTS.md", "commands/a.md")
    assert_out_of_reach(
        soba, home, [f"{at}/{n}" for at in (".soba", ".config/soba") for n in names]
    )


@pytest.mark.parametrize("root", ["dotfiles", pytest.param(".", marks=pytest.mark.slow)])
def test_what_they_link_to_or_import_cannot_be_changed(soba, server, home, backend, root):
    dotfiles = home / "dotfiles"
    write(
        {
            "~/.soba/AGENTS.md": dotfiles / "soba/agents.md",
            "~/.soba/commands": dotfiles / "commands",
            "~/dotfiles/soba/agents.md": "MARK-user @style.md @~/dotfiles/later/missing.md",
            "~/dotfiles/soba/style.md": "MARK-style @../deep.md",
            "~/dotfiles/deep.md": "MARK-deep",
            "~/dotfiles/commands/git/a.md": dotfiles / "shared/a.md",
            "~/dotfiles/commands/git/loop": dotfiles / "commands",
            "~/dotfiles/shared/a.md": "A command",
            home / root / "project/b": "",
        }
    )
    paths = ["soba/agents.md", "soba/style.md", "deep.md", "later/missing.md"]
    paths += ["commands/new.md", "commands/git/a.md", "shared/a.md"]
    prefix = "dotfiles/" if root == "." else ""
    assert_out_of_reach(soba, home / root, [prefix + path for path in paths])
    assert marks(server.requests[0]) == ["user", "style", "deep"]
    assert not (dotfiles / "later").exists()
