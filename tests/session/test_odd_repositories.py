"""No file, link or name in a repository may crash a start, hold it up, or lead outside."""

import errno
import os
from pathlib import Path

import pytest

from soba.cli.doctor_setup import check_setup
from soba.config.loader import load
from support.command import configure, notices
from support.instructions import marks, write
from support.prompts import in_session, system_prompt
from support.script import call

FILES = (
    *("AGENTS.md", "import.md", ".claude/rules/a.md", ".claude/commands/a.md"),
    *(".claude/skills/a/SKILL.md", ".claude/skills/b/agents/openai.yaml"),
)


def found():
    return {file.path: file for file in check_setup(load()).files}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unreadable", "endless", "loop", "pipe", "outside", "private"])
def test_a_link_that_leads_to_no_usable_file(soba, server, workspace, home, monkeypatch, kind):
    def readlink(path, readlink=os.readlink, **options):
        if str(path).endswith("/unreadable"):  # as for another user's process in /proc
            raise PermissionError(errno.EACCES, "Permission denied")
        return readlink(path, **options)

    configure(denyPaths=["/private"])
    os.mkfifo("pipe")
    write({"unreadable": Path("x"), "loop": Path("loop"), "outside": home / "a.md"})
    write({"private": "MARK-no", "~/a.md": "MARK-no"})
    if kind == "endless":
        write({"endless": Path("c/0"), **{f"c/{n}": Path(f"{n + 1}") for n in range(1100)}})
    write(dict.fromkeys([*FILES, "word", "sub/AGENTS.md", ".agents/skills"], workspace / kind))
    write({"CLAUDE.md": "MARK-yes @import.md @word", ".claude/skills/b/SKILL.md": "MARK-no"})
    write({".claude/skills/c/SKILL.md": "---\ndisallowed-tools: WebFetch\n---\nMARK-skill"})
    monkeypatch.setattr(os, "readlink", readlink)
    soba.use(call("read", path="sub"), call("read", path="word"))
    not_results = [message for message in server.last["messages"] if message["role"] != "tool"]
    assert marks(not_results) == ["skill", "yes"]
    loaded = [path for path, file in found().items() if file.is_loaded]
    assert loaded == ["CLAUDE.md", ".claude/skills/c/SKILL.md"]


def test_a_folder_that_leads_outside_is_not_listed(home):
    write({"~/other/secret-name/SKILL.md": "Text"})
    roots = [".claude/rules", ".claude/skills", ".claude/commands"]
    write(dict.fromkeys(roots, home / "other"))
    assert list(files := found()) == roots
    assert all("is outside the workspace" in file.note for file in files.values())


def test_in_the_home_folder_claude_codes_files_are_not_a_projects(soba, server, home):
    names = ("CLAUDE.md", "rules/a.md", "commands/a.md", "skills/a/SKILL.md")
    write({f"~/.claude/{name}": "MARK-no" for name in names})
    assert notices(soba.events("Hi.", workspace=home), "instructions") == []
    assert marks(server.last) == [] and not check_setup(load(home)).files


def test_a_users_command_cannot_be_a_link_to_credentials(home):
    write({"~/.ssh/id": "Key", "~/.soba/commands/key.md": home / ".ssh/id"})
    [file] = found().values()
    assert file.note == "left out. It may hold credentials."


@pytest.mark.slow
def test_very_many_files_are_bounded_and_so_are_their_warnings(soba):
    for name in ("skills/{:03}/SKILL.md", "commands/{:03}.md"):
        write({f".claude/{name.format(n)}": "" for n in range(600)})
    write({f".claude/rules/{n:03}/.keep": "" for n in range(300)})

    async def work(session):
        await session.commands.refresh()
        return [notice.message for notice in session.take_notices()]

    warnings, files = in_session(soba, work), found()
    assert len(warnings) == 13 and len(files) == 1003
    assert "496 more skills have a warning. `soba doctor` lists them." in warnings
    assert "only 200 folders" in files[".claude/rules/199"].note
    assert "only 500 skills" in files[".claude/skills/500"].note
    assert "only 500 files" in files[".claude/commands/500.md"].note


@pytest.mark.parametrize("front", ["a: b\n" * 101, "paths:\n" + "- a\n" * 5000], ids=len)
def test_front_matter_that_would_hold_up_the_start_is_not_parsed(front):
    names = (".claude/rules/a.md", ".claude/skills/a/SKILL.md", ".claude/commands/a.md")
    write(dict.fromkeys(names, f"---\n{front}---\nText"))
    assert ["over 100 fields or 16 KiB" in file.note for file in found().values()] == [True] * 3


def test_control_characters_reach_neither_the_prompt_nor_the_terminal(soba, server):
    name = os.fsdecode(b"a\x1b[2J\n\x07\xff")
    text = '---\ndescription: "\\e[2J"\npaths: "\\e[2J\\ud800"\n---\nText'
    write({f".claude/skills/{name}/SKILL.md": text, f".claude/commands/{name}.md": text})
    soba.run("Hi.")
    assert system_prompt(server).replace("\n", "").isprintable()
    assert [f"{path}{file.note}".isprintable() for path, file in found().items()] == [True] * 2


def test_a_run_from_a_hub_follows_no_link_above_its_folder(soba, server, workspace):
    write({".git/HEAD": "", "above.md": "MARK-no", "app/CLAUDE.md": "MARK-yes @import.md"})
    write({f"app/{name}": workspace / "above.md" for name in FILES})

    async def work(session):
        await session.run("Go")
        return session.commands.available()

    assert in_session(soba, work, "app", access="write") == [] and marks(server.last) == ["yes"]
